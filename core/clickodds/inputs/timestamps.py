"""Parsing of a batch's timestamp column."""

import numpy as np

from clickodds.arrays import ByteArray, Int64Array
from clickodds.errors import InputError
from clickodds.inputs.raw_batch import RawBatch
from clickodds.kernels.jit import kernel
from clickodds.kernels.normalization import trim_span
from clickodds.kernels.timestamps import (
    INVALID_TIMESTAMP_MESSAGE,
    MISSING_TIMESTAMP,
    TIME_FORMATS,
    is_null_time,
    parse_time_of_day,
    parse_timestamp,
)
from clickodds.schema.fields import TimeFormat

_TIME_OF_DAY = len(TIME_FORMATS)


@kernel
def _parse_column(
    data: ByteArray, spans: Int64Array, column: int, time_format: int, output: Int64Array
) -> int:
    """Fill `output`. Return the index of the first invalid row, or -1."""
    invalid_row = -1
    for row in range(len(output)):
        start, end = trim_span(data, spans[row, column, 0], spans[row, column, 1])
        output[row] = MISSING_TIMESTAMP
        if end == start or is_null_time(data, start, end):
            continue
        if time_format == _TIME_OF_DAY:
            time_of_day, utc_offset = parse_time_of_day(data, start, end)
            output[row] = time_of_day - utc_offset
        else:
            output[row] = parse_timestamp(data, start, end, time_format)
        if output[row] == MISSING_TIMESTAMP and invalid_row < 0:
            invalid_row = row
    return invalid_row


def _parse_times(batch: RawBatch, column: str, format_index: int, error_message: str) -> Int64Array:
    """If `error_message` is empty, an invalid value is missing."""
    times, column_index = np.empty(len(batch), np.int64), batch.columns.index(column)
    invalid_row = _parse_column(batch.data, batch.spans, column_index, format_index, times)
    if invalid_row >= 0 and error_message:
        value = batch.quote_value(invalid_row, column_index)
        raise InputError(f"{value} {error_message}", row=invalid_row, field=column)
    return times


def parse_time_of_day_column(batch: RawBatch, column: str) -> Int64Array:
    """Return milliseconds since midnight UTC, with MISSING_TIMESTAMP for a missing value."""
    return _parse_times(batch, column, _TIME_OF_DAY, "is not a time of day; use hh:mm or hh:mm:ss")


def parse_timestamp_column(
    batch: RawBatch,
    column: str,
    time_format: TimeFormat = "auto",
    time_of_day: str | None = None,
    *,
    strict: bool = True,
) -> Int64Array:
    """Return epoch milliseconds for each row, with MISSING_TIMESTAMP for a missing value.

    Args:
        time_of_day: A column whose values are added to the dates in `column`.
        strict: Whether an invalid timestamp is an error. Otherwise it is missing.
    """
    error_message = INVALID_TIMESTAMP_MESSAGE if strict else ""
    times = _parse_times(batch, column, TIME_FORMATS.index(time_format), error_message)
    if time_of_day:
        offsets = parse_time_of_day_column(batch, time_of_day)
        mask = (times != MISSING_TIMESTAMP) & (offsets != MISSING_TIMESTAMP)
        times[mask] += offsets[mask]
    return times
