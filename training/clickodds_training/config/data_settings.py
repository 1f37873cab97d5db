"""Settings for parsing, splitting and encoding a log."""

import codecs
from typing import Annotated, Any, Literal

import pydantic

from clickodds.schema.base import FrozenModel
from clickodds.schema.fields import TimeFormat
from clickodds.schema.openrtb.mapping import RequestMapping
from clickodds_training.config.label_times import LabelTimeOptions
from clickodds_training.config.lookups import Lookups, TableInput


def parse_name_list(names: Any) -> Any:
    """Split a comma-separated string into a tuple. Return any other value unchanged."""
    if isinstance(names, str):
        return tuple(name.strip() for name in names.split(",") if name.strip())
    return names


def _join_name_list(names: Any) -> Any:
    return ",".join(map(str, names)) if isinstance(names, list | tuple) else names


def _normalize_encoding(name: str) -> str:
    try:
        "text".encode(name)  # Unlike codecs.lookup, this rejects binary codecs such as hex.
    except LookupError:
        raise ValueError("no such text encoding; try cp1252 or utf-16") from None
    return codecs.lookup(name).name


def _validate_cross(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(names)) < 2:
        raise ValueError('a cross needs two or more fields, as in crosses = [["user", "site"]]')
    return names


ColumnNames = Annotated[tuple[str, ...], pydantic.BeforeValidator(parse_name_list)]
"""Column names, as a sequence or as "A,B"."""
PositiveFraction = Annotated[float, pydantic.Field(gt=0, le=1)]


class ParseOptions(FrozenModel):
    """Options for properties of a file that cannot always be detected from its content."""

    encoding: Annotated[str, pydantic.AfterValidator(_normalize_encoding)] = "utf-8"
    decimal: Literal["point", "comma"] | None = None
    """The decimal separator: "1,234" is 1234 with `point` and 1.234 with `comma`."""
    date_order: Literal["dmy", "mdy"] | None = None
    """Whether 01/02/2024 is in February (`dmy`) or January (`mdy`)."""
    label: Annotated[str, pydantic.BeforeValidator(_join_name_list)] = "click"
    """One column, or several as "A,B". The first is the primary target."""
    openrtb: RequestMapping | None = None
    """The mapping from bid request paths to columns."""

    @property
    def labels(self) -> tuple[str, ...]:
        return parse_name_list(self.label) or (self.label,)


class DataSettings(ParseOptions, LabelTimeOptions):
    funnel: bool = False
    """Each label can be positive only if the preceding one is."""
    numeric: ColumnNames = ()
    categorical: ColumnNames = ()
    list: ColumnNames = ()
    text: ColumnNames = ()
    ignore: ColumnNames = ()
    time: str | None = None
    """The column for the time-based validation split. Detected by default."""
    time_format: TimeFormat = "auto"
    weight: str | None = None
    position: str | None = None
    """The slot that an item was shown in. It gets a separate effect on the logit."""
    reference_position: Annotated[str, pydantic.BeforeValidator(str)] | None = None
    """Where a request without a position is scored. Default: the first position."""
    user: str | None = None
    item: str | None = None
    feedback: ColumnNames = ()
    """Binary feedback columns. They are history inputs, never features of their own row."""
    lookup: Lookups = {}
    """By key column, a file or data frame with one row of attributes per key."""
    items: TableInput = None
    """The item catalog: a file or data frame with one row of features per item."""
    negative_rate: PositiveFraction | None = None
    """The negative sampling rate that was already applied to the log. Default: 1."""
    keep_negatives: PositiveFraction = 1.0
    """An additional negative sampling rate to apply during preprocessing."""
    validation_share: Annotated[float, pydantic.Field(gt=0, le=0.5)] | None = None
    """The validation fraction. Default: 0.15, decreasing to 0.05 at ten million rows."""
    min_count: pydantic.PositiveInt | None = None
    """Less frequent values are out of vocabulary. Default: 2, or 5 above a million rows."""
    max_values: Annotated[int, pydantic.Field(gt=0, le=2**30)] | None = None
    """The maximum vocabulary size. Default: one value per 512 bytes of memory."""
    statistics: bool = True
    """Count the labels of each value, and add the statistics network to the model."""
    crosses: tuple[Annotated[ColumnNames, pydantic.AfterValidator(_validate_cross)], ...] = ()
    """Crosses to keep, beside those selected automatically."""
    max_crosses: int = pydantic.Field(default=24, ge=0, le=256)
    """The serving budget: automatic selection stops at this many crosses, each one lookup."""
    columns_of: Literal["auto", "none", "ipinyou", "criteo", "avazu"] = "auto"
    """The column preset of a public dataset."""
    cache: bool = True
    """Cache the encoded rows of a large log on disk."""
    seed: Annotated[int, pydantic.Field(ge=0, lt=2**63)] = 0
