"""The interface that every file format and data frame provides to the log reader."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from clickodds.arrays import Int64Array
from clickodds.errors import InputError
from clickodds.schema.fields import Field
from clickodds.schema.openrtb.mapping import RequestMapping

ArrowTable = Any
"""A `pyarrow.Table`."""
TableChunk = tuple[ArrowTable, Int64Array]
"""Rows with string columns, and each row's 1-based row or line number in the source."""
ColumnSpec = Field | str
"""The field that a column becomes, or the reason for excluding the column."""

UNNAMED_COLUMN_FORMAT = "(column {})"
MAX_COLUMNS = 1024
NESTED_COLUMN_REASON = "contains nested values"


class LogError(InputError):
    """An input error whose message already includes its location."""

    column: str | None = None
    """The column, if the error is about one value."""


@contextmanager
def add_error_location(source_name: str, row_unit: str, row_numbers: Int64Array) -> Iterator[None]:
    """Convert an `InputError` to a `LogError` that names the source, row number and column."""
    try:
        yield
    except LogError:
        raise
    except InputError as error:
        location = [source_name]
        if error.row is not None:
            location.append(f"{row_unit} {row_numbers[error.row]}")
        if error.field is not None:
            location.append(f"column {error.field!r}")
        log_error = LogError(f"{', '.join(location)}: {error.message}")
        log_error.column = error.field
        raise log_error from None


@dataclass(frozen=True)
class TypedAccess:
    """Reads the columns of a format that stores types, without converting them to strings."""

    find_types: Callable[[], Mapping[str, Sequence[Any]]]
    """Returns the Arrow types that occur in each column; None for values of mixed types."""
    read_arrays: Callable[[Sequence[str]], Iterator[dict[str, Any]]]
    """Streams the rows of `DataSource.read_chunks`, as one Arrow array per column."""


@dataclass(frozen=True)
class DataSource:
    """One file or data frame whose format has been detected."""

    name: str
    format_name: str
    columns: tuple[str, ...]
    read_chunks: Callable[[Sequence[str]], Iterator[TableChunk]]
    """Streams the given columns in the given order. Each call starts from the first row."""
    row_unit: str = "row"
    """What error messages call a record: "row" or "line"."""
    delimiter: str = ""
    column_specs: Mapping[str, ColumnSpec] = field(default_factory=dict)
    """The column types and exclusions that the format itself implies."""
    companion_files: tuple[Path, ...] = ()
    """Other files that this source reads, such as a feature index."""
    missing_column_hint: str = ""
    """Appended to the error for a column that the source lacks."""
    openrtb: RequestMapping | None = None
    """The mapping that produces the columns, if the source contains bid requests."""
    find_empty_columns: Callable[[], frozenset[str]] = frozenset
    """Scans for the columns that the format defines and this file never populates."""
    implicit_columns: re.Pattern[str] | None = None
    """In a sparse format, the names that can be read even if `columns` omits them."""
    typed_access: TypedAccess | None = None

    exact_integer_limits: Mapping[str, float] = field(default_factory=dict)
    """For each float16 or float32 column, the magnitude from which it rounds integers."""

    def __post_init__(self) -> None:
        if len(self.columns) > MAX_COLUMNS:
            raise LogError(f"{self.name}: has more than {MAX_COLUMNS} columns")
        for name, count in Counter(self.columns).items():
            if count > 1:
                raise LogError(f"{self.name}: {count} columns are named {name!r}")

    def find_column(self, name: str) -> str | None:
        """Return the name by which `read_chunks` reads a column, or None if there is none."""
        if self.implicit_columns and self.implicit_columns.fullmatch(name):
            return name
        return find_column(name, self.columns)


def normalize_header(header: Sequence[str]) -> tuple[str, ...]:
    """Strip whitespace from column names, and name the blank ones by their position."""
    return tuple(
        name.strip() or UNNAMED_COLUMN_FORMAT.format(position)
        for position, name in enumerate(header, 1)
    )


def to_snake_case(name: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", re.sub("([a-z])([A-Z])", r"\1_\2", name).lower()))


@lru_cache(maxsize=4096)
def _normalize_name(name: str) -> str:
    return "".join(character for character in name.casefold() if character not in " _-\xa0")


def find_column(name: str, columns: Sequence[str]) -> str | None:
    """Find the unique match for `name`, ignoring case, spaces, hyphens and underscores."""
    if name in columns:
        return name
    matches = [column for column in columns if _normalize_name(column) == _normalize_name(name)]
    return matches[0] if len(matches) == 1 else None
