"""Detects timestamps in a sample of rows, and describes them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa

from clickodds.arrays import BoolArray, Int64Array
from clickodds.errors import InputError
from clickodds.inputs.arrow_reader import read_arrow_table
from clickodds.inputs.timestamps import parse_time_of_day_column, parse_timestamp_column
from clickodds.kernels.timestamps import DAY_MS, MISSING_TIMESTAMP
from clickodds.schema.fields import TimeFormat
from clickodds_training.config.data_settings import DataSettings
from clickodds_training.io.data_source import ArrowTable, LogError, to_snake_case
from clickodds_training.io.dates import drop_missing_times
from clickodds_training.io.log_reader import LogReader
from clickodds_training.io.times import is_sorted_by_time

_TIME_NAME = re.compile(r"time|date|stamp|epoch|(^|_)(ts|dt|day|hour|at|ms|when|created)$")
_UTC_OFFSET_PATTERN = r":\d\d(?:\.\d+)? ?(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?"
_MIN_TIMESTAMP_MS = datetime(1990, 1, 1, tzinfo=UTC).timestamp() * 1000
_MAX_TIMESTAMP_MS = datetime(2100, 1, 1, tzinfo=UTC).timestamp() * 1000
_DETECTION_ROW_COUNT = 1000
_MIN_VALID_FRACTION = 0.9
# Two columns of one event differ by less: one may be a date, and in another time zone.
_MAX_DISAGREEMENT_MS = 1.6 * DAY_MS


def _parse_times(table: ArrowTable, column: str, time_format: TimeFormat) -> Int64Array:
    """An invalid value counts as missing here. The encoding pass reports it with its location."""
    raw_batch = read_arrow_table(table.select([column]), [column])
    return parse_timestamp_column(raw_batch, column, time_format, strict=False)


@dataclass(frozen=True, eq=False)
class TimeSample:
    column: str
    time_format: TimeFormat
    texts: pl.Series
    """The non-missing values."""
    times: Int64Array
    """For each sampled row, epoch milliseconds or MISSING_TIMESTAMP."""

    @cached_property
    def present_mask(self) -> BoolArray:
        mask: BoolArray = self.times != MISSING_TIMESTAMP
        return mask

    @cached_property
    def present_times(self) -> Int64Array:
        return self.times[self.present_mask]

    @cached_property
    def is_sorted(self) -> bool:
        return is_sorted_by_time(self.present_times)

    def agrees_with(self, other: "TimeSample") -> bool:
        mask = self.present_mask & other.present_mask
        disagreement_count = (abs(self.times - other.times)[mask] > _MAX_DISAGREEMENT_MS).sum()
        return bool(disagreement_count <= 0.01 * mask.sum())

    def is_date_only(self, log: LogReader) -> bool:
        """Check whether the column lacks a time of day, so that its hour would be a constant."""
        if self.time_format == "yyyymmdd" or not self.texts.str.contains(r"^\d+(\.\d*)?$|:").any():
            return True
        distinct = np.unique(self.present_times)
        if len(distinct) == 1:  # The sample may be the first hour of a large log.
            for batch in log.read_batches({self.column: "time"}):
                times = _parse_times(batch.table, self.column, self.time_format)
                distinct = np.union1d(distinct, times[times != MISSING_TIMESTAMP])
                if len(distinct) > 1:
                    break
        return len(distinct) > 1 and not (np.diff(distinct) % DAY_MS).any()

    def find_utc_offset(self) -> int | None:
        """Return `Field.utc_offset`: the most frequent offset, or 0 if some rows are in UTC."""
        parts = self.texts.str.extract_groups(_UTC_OFFSET_PATTERN).struct.unnest()
        hours, minutes = (pl.col(name).cast(pl.Int32).fill_null(0) for name in parts.columns[1:])
        sign = pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
        offsets = parts.select(sign * (60 * hours + minutes)).to_series().to_numpy()
        if not offsets.any():
            return None
        distinct, counts = np.unique(offsets, return_counts=True)
        return 0 if 0 in distinct else int(distinct[counts.argmax()])


def detect_time_formats(
    name: str, values: pl.Series, *, is_declared: bool = False
) -> list[TimeFormat]:
    """Return the formats in which `values` parse as timestamps between 1990 and 2100.

    Plain numbers qualify only if `name` suggests a time or the column `is_declared` by `--time`.
    """
    values = values.gather_every(len(values) // _DETECTION_ROW_COUNT + 1)
    is_iso = values.str.contains(r"^\d{4}-\d\d-\d\d").sum() > 0.9 * len(values)
    if not (len(values) and (is_iso or is_declared or _TIME_NAME.search(to_snake_case(name)))):
        return []
    has_eight_digits = values.str.contains(r"^\d{8}(\.0*)?$").all()
    candidates: list[TimeFormat] = ["yyyymmdd", "yymmddhh"] if has_eight_digits else ["auto"]
    table, formats = pa.table({name: values.to_arrow()}), []
    for time_format in candidates:
        times = _parse_times(table, name, time_format)
        is_in_range = (times >= _MIN_TIMESTAMP_MS) & (times <= _MAX_TIMESTAMP_MS)
        # The encoding pass reports an invalid epoch time. An 8-digit format must fit every value.
        if is_in_range.mean() >= (1 if has_eight_digits else _MIN_VALID_FRACTION):
            formats.append(time_format)
    return formats or ["auto"] * is_iso


def sample_time_column(
    log: LogReader, table: ArrowTable, name: str, settings: DataSettings, is_declared: bool
) -> TimeSample | None:
    """Return None if the column holds no timestamps. Raise `LogError` if it is ambiguous."""
    values = drop_missing_times(table[name])
    formats = detect_time_formats(name, values, is_declared=is_declared)
    if settings.time_format != "auto" and (is_declared or settings.time_format in formats):
        formats = [settings.time_format]
    if len(formats) > 1:
        message = f"{values[0]!r} could be yyyymmdd or yymmddhh; specify which with --time-format"
        raise LogError(f"{log.name}, column {name!r}: {message}")
    if not formats:
        return None
    return TimeSample(name, formats[0], values, _parse_times(table, name, formats[0]))


def is_time_of_day_column(table: ArrowTable, name: str) -> bool:
    with suppress(InputError):
        raw_batch = read_arrow_table(table.select([name]), [name])
        return bool((parse_time_of_day_column(raw_batch, name) != MISSING_TIMESTAMP).any())
    return False


def find_uncertain_time_columns(table: ArrowTable, candidates: Sequence[str]) -> list[str]:
    """Return the columns of `table` that hold times, if later rows could change their roles.

    That is the case unless there is one timestamp column and it has no missing value.
    """
    values = {name: drop_missing_times(table[name]) for name in candidates}
    names = [name for name in candidates if detect_time_formats(name, values[name])]
    if len(names) < 2 and all(len(values[name]) == len(table) for name in names):
        return []
    return [name for name in candidates if name in names or is_time_of_day_column(table, name)]
