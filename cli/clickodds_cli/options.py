"""Arguments and options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from typer import Argument, Option

from clickodds.errors import InputError

if TYPE_CHECKING:
    from clickodds_training.config.data_settings import ParseOptions

OptionsT = TypeVar("OptionsT")
NAME_LIST_METAVAR = "A,B"
_PARSING_PANEL = "Parsing"

ModelArgument = Annotated[
    Path, Argument(help="A model directory, or the directory of one version.")
]
LogsArgument = Annotated[list[Path], Argument(help="Log files, directories or glob patterns.")]
HistoryOption = Annotated[
    list[Path] | None, Option(help="For a history model: a log of the events that precede DATA.")
]
JsonOption = Annotated[bool, Option("--json", help="Print the result as JSON.")]
ModelNameOption = Annotated[
    str | None, Option(help="The model name.", show_default="the model directory's name")
]
EncodingOption = Annotated[
    str, Option(help="The text encoding, such as cp1252 or utf-16.", rich_help_panel=_PARSING_PANEL)
]
DecimalOption = Annotated[
    Literal["point", "comma"] | None,
    Option(help="The decimal separator.", rich_help_panel=_PARSING_PANEL),
]
LabelTimeOption = Annotated[
    list[str] | None,
    Option(
        help="COLUMN has the time at which LABEL became positive. Repeatable.",
        metavar="LABEL=COLUMN",
        rich_help_panel="Delayed labels",
        callback=lambda values: values or None,
    ),
]
LabelWindowOption = Annotated[
    str | None,
    Option(
        help="The attribution window, such as 7d.",
        metavar="DURATION",
        rich_help_panel="Delayed labels",
    ),
]
AsOfOption = Annotated[
    str | None,
    Option(
        help="When the log was cut. Default: its latest time.",
        metavar="TIME",
        rich_help_panel="Delayed labels",
    ),
]
DateOrderOption = Annotated[
    Literal["dmy", "mdy"] | None,
    Option(help="The order of day and month in dates.", rich_help_panel=_PARSING_PANEL),
]


def validate_options(
    options_class: type[OptionsT], option_prefix: str = "", /, **values: Any
) -> OptionsT:
    """Instantiate a pydantic model.

    Raises:
        InputError: A value is invalid. The message names `--<option_prefix><field>`.
    """
    import pydantic

    try:
        return options_class(**values)
    except pydantic.ValidationError as error:
        details = error.errors()[0]
        option = f"--{option_prefix}{details['loc'][0]}".replace("_", "-")
        raise InputError(f"{option}: {details['msg'].removeprefix('Value error, ')}") from None


def build_parse_options(
    encoding: str, decimal: str | None, date_order: str | None
) -> "ParseOptions":
    from clickodds_training.config.data_settings import ParseOptions

    return validate_options(ParseOptions, encoding=encoding, decimal=decimal, date_order=date_order)
