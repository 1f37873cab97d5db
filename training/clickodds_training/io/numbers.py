"""Parsing numbers, including localized ones such as 1,234.5 and 1.234,5."""

from typing import Any

import numpy as np
import polars as pl

from clickodds.arrays import ByteArray, Float64Array, Int64Array
from clickodds.features.deferred_values import rewrite_values
from clickodds.inputs.arrow_reader import read_arrow_table
from clickodds.kernels.jit import kernel
from clickodds.kernels.normalization import NOT_A_NUMBER, parse_number, trim_span
from clickodds.schema.fields import Field
from clickodds.schema.normalization import NULL_TOKENS
from clickodds_training.io.delimited import may_contain_byte

_COMMON_SEPARATORS = "\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}' "
# Both tables are keyed by the decimal mark.
_THOUSANDS_SEPARATORS = {"point": f"[,{_COMMON_SEPARATORS}]", "comma": f"[.{_COMMON_SEPARATORS}]"}
_NUMBER_PATTERNS = {
    name: rf"^\s*[+-]?(\d+|[1-9]\d?\d?({_THOUSANDS_SEPARATORS[name]}\d\d\d)+)"
    rf"([{mark}]\d+)?([eE][+-]?\d+)?\s*$"
    for name, mark in (("point", "."), ("comma", ","))
}


def drop_missing(values: Any) -> pl.Series:
    """Strip whitespace from a string column, and drop empty values and null tokens."""
    stripped = pl.Series(values).str.strip_chars()
    return stripped.filter(~stripped.is_in(["", *NULL_TOKENS]))


def may_contain_separators(values: Any) -> bool:
    """Search quickly for a comma, or for the last UTF-8 byte of another thousands separator."""
    return any(may_contain_byte(values, mark.encode()[-1:]) for mark in f",{_COMMON_SEPARATORS}")


def match_numbers(values: pl.Series) -> pl.Series:
    """Return the mask of the values that are numbers with either decimal mark."""
    point_pattern, comma_pattern = _NUMBER_PATTERNS.values()
    return values.str.contains(point_pattern) | values.str.contains(comma_pattern)


def find_decimal_marks(values: pl.Series) -> set[str]:
    """Return the subset of {"point", "comma"} with which every value parses as a number."""
    return {mark for mark, regex in _NUMBER_PATTERNS.items() if values.str.contains(regex).all()}


def normalize_numbers(values: Any, decimal_mark: str) -> Any:
    """Rewrite numbers with a decimal point and no thousands separators; keep other values."""
    has_separators = may_contain_separators(values)
    if not (has_separators or (decimal_mark == "comma" and may_contain_byte(values, b"."))):
        return values
    text = pl.Series(values)
    ungrouped = text.str.replace_all(_THOUSANDS_SEPARATORS[decimal_mark], "")
    normalized = ungrouped.str.replace(",", ".", literal=True)
    return normalized.zip_with(text.str.contains(_NUMBER_PATTERNS[decimal_mark]), text).to_arrow()


@kernel
def _parse_numbers(data: ByteArray, spans: Int64Array, out: Float64Array) -> None:
    for row in range(len(out)):
        start, end = trim_span(data, spans[row, 0, 0], spans[row, 0, 1])
        out[row] = np.nan
        if end > start:
            status, _, value = parse_number(data, start, end, True)
            out[row] = np.inf if status == NOT_A_NUMBER else value


def parse_number_column(table: Any, column: str) -> Float64Array:
    """Parse as the encoder does. A missing value gives NaN, and an invalid one infinity."""
    raw_batch = read_arrow_table(table.select([column]), [column])
    values = np.empty(len(raw_batch))
    _parse_numbers(raw_batch.data, raw_batch.spans, values)
    return values


def parse_field_numbers(table: Any, field: Field) -> Float64Array:
    """As `parse_number_column`, with the field's placeholders and Unicode normalization."""
    values = parse_number_column(table, field.column)
    if len(rows := np.flatnonzero(np.isinf(values))):
        raw_batch = read_arrow_table(table.select([field.column]), [field.column])
        rewritten, indices = rewrite_values(raw_batch, field, rows)
        _parse_numbers(rewritten.data, rewritten.spans, numbers := np.empty(len(rewritten)))
        values[rows] = numbers[indices]
    return values
