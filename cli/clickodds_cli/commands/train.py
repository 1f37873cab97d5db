from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from clickodds_cli.options import NAME_LIST_METAVAR, AsOfOption, LabelTimeOption, LabelWindowOption
from clickodds_cli.startup import suspend_garbage_collection


def _column_option(help_text: str, metavar: str = NAME_LIST_METAVAR) -> Any:
    return Option(help=help_text, metavar=metavar, rich_help_panel="Columns")


def _history_option(help_text: str, metavar: str = NAME_LIST_METAVAR) -> Any:
    return Option(help=help_text, metavar=metavar, rich_help_panel="Personalization")


def _input_option(help_text: str, metavar: str) -> Any:
    return Option(help=help_text, metavar=metavar, rich_help_panel="Input data")


def _model_option(help_text: str, metavar: str) -> Any:
    return Option(help=help_text, metavar=metavar, rich_help_panel="Training")


# Every option defaults to None, so that an omitted one falls back to the configuration file and
# then to the default in `Settings`.
def run_train(
    context: typer.Context,
    data: Annotated[list[Path], Argument(help="Training files, directories or glob patterns.")],
    out: Annotated[Path, Option(help="The model directory to add the new version to.")],
    config: Annotated[Path | None, Option(help="A TOML file of training settings.")] = None,
    label: Annotated[
        str | None, _column_option("The labels to predict, the primary one first. Default: click.")
    ] = None,
    funnel: Annotated[
        bool | None, Option("--funnel", help="A label is positive only if the preceding one is.")
    ] = None,
    label_time: LabelTimeOption = None,
    label_window: LabelWindowOption = None,
    as_of: AsOfOption = None,
    position: Annotated[
        str | None,
        _column_option("The slot that an item was shown in. A request may omit it.", "COLUMN"),
    ] = None,
    numeric: Annotated[str | None, _column_option("Numeric features, to be bucketized.")] = None,
    categorical: Annotated[str | None, _column_option("Categorical features.")] = None,
    list: Annotated[str | None, _column_option("Multi-valued categorical features.")] = None,
    text: Annotated[str | None, _column_option("Text features, to be tokenized.")] = None,
    ignore: Annotated[str | None, _column_option("Columns to exclude.")] = None,
    time: Annotated[
        str | None, _column_option("The timestamp for the time-based validation split.", "COLUMN")
    ] = None,
    weight: Annotated[str | None, _column_option("The sample weight.", "COLUMN")] = None,
    lookup: Annotated[
        list[str] | None,
        Option(
            help="Join FILE's attributes on COLUMN, in training and in serving. Repeatable.",
            metavar="COLUMN=FILE",
            rich_help_panel="Columns",
            callback=lambda values: values or None,
        ),
    ] = None,
    user: Annotated[str | None, _history_option("The user id.", "COLUMN")] = None,
    item: Annotated[str | None, _history_option("The item id.", "COLUMN")] = None,
    feedback: Annotated[
        str | None, _history_option("Binary feedback columns. Default: the labels.")
    ] = None,
    items: Annotated[
        Path | None, _history_option("The item catalog, with one row of features per item.", "FILE")
    ] = None,
    history_length: Annotated[
        int | None, _history_option("The maximum number of past events. Default: 50.", "N")
    ] = None,
    negative_rate: Annotated[
        float | None, _input_option("The negative sampling rate already applied to DATA.", "RATE")
    ] = None,
    keep_negatives: Annotated[
        float | None, _input_option("The fraction of DATA's non-clicks to train on.", "RATE")
    ] = None,
    columns_of: Annotated[
        str | None,
        _input_option("The column preset: auto, none, ipinyou, criteo or avazu.", "NAME"),
    ] = None,
    encoding: Annotated[str | None, _input_option("Text encoding. Default: utf-8.", "NAME")] = None,
    decimal: Annotated[str | None, _input_option("The decimal separator.", "point|comma")] = None,
    date_order: Annotated[str | None, _input_option("The day and month order.", "dmy|mdy")] = None,
    time_format: Annotated[
        str | None, _input_option("The format of 8-digit timestamps.", "yymmddhh|yyyymmdd")
    ] = None,
    model: Annotated[
        str | None,
        _model_option("The architecture: fnn (default), auto, lr, fm, snn-rbm, ...", "NAME"),
    ] = None,
    preset: Annotated[
        str | None, _model_option("Use the hyperparameters of the FNN and SNN paper.", "paper")
    ] = None,
    warm_start: Annotated[
        Path | None, _model_option("Initialize from this model.", "MODEL")
    ] = None,
    epochs: Annotated[int | None, _model_option("Maximum epochs. Default: 30.", "N")] = None,
    effort: Annotated[
        float | None,
        _model_option("The hyperparameter search budget; 0 disables the search. Default: 1.", "X"),
    ] = None,
    seed: Annotated[int | None, _model_option("The random seed.", "N")] = None,
    device: Annotated[str | None, _model_option("cpu (default) or cuda.", "NAME")] = None,
    report: Annotated[
        bool | None, Option(help="Write an HTML report to MODEL/VERSION.html. Default: on.")
    ] = None,
) -> None:
    """Train a model on a click log, and save it as a new version in a model directory."""
    with suspend_garbage_collection():
        from clickodds_training.pipelines.training import train

    options = {name: value for name, value in context.params.items() if name not in ("data", "out")}
    if result := train(data, out, **options):
        typer.echo(result.format_summary())
