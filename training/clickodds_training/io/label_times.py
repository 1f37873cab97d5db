"""Reading when each label became positive, and the labels as they were known at a cutoff."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from clickodds.arrays import Float32Array, Float64Array, Int64Array
from clickodds.errors import InputError
from clickodds.inputs.arrow_reader import read_arrow_table
from clickodds.inputs.timestamps import parse_timestamp_column
from clickodds.kernels.timestamps import DAY_MS, MISSING_TIMESTAMP
from clickodds.schema.fields import TimeFormat
from clickodds_training.io.data_source import ArrowTable, find_column
from clickodds_training.io.log_reader import LogReader

# A label time may precede its impression by clock skew, or by being a date without a time.
MAX_EARLY_MS, _MAX_EARLY_FRACTION = DAY_MS, 0.05
# Fewer label times after the last impression are outliers, not evidence of a later cutoff.
_MIN_LATER_LABELS = 3


def resolve_label_time_columns(
    log: LogReader, option: Mapping[str, str], labels: Sequence[str]
) -> dict[int, str]:
    """Map the target index of each label in `option` to the log's name for its time column."""
    columns = {}
    for name, column in option.items():
        if not (label := find_column(name, labels)):
            raise InputError(
                f"--label-time names {name!r}, which is not a label; the labels are "
                f"{', '.join(labels)}"
            )
        columns[labels.index(label)] = log.require_column(column, "named in --label-time")
    return columns


def parse_times(
    table: ArrowTable, column: str, time_format: TimeFormat, *, strict: bool = True
) -> Int64Array:
    """`time_format` is that of the impressions, and applies only to values of eight digits."""
    texts = pl.Series(table[column]).cast(pl.String)
    has_eight_digits = texts.str.contains(r"^\d{8}(\.0*)?$").any()
    raw_batch = read_arrow_table(table.select([column]), [column])
    return parse_timestamp_column(
        raw_batch, column, time_format if has_eight_digits else "auto", strict=strict
    )


def parse_as_of(text: str, time_format: TimeFormat) -> int:
    time = parse_times(pa.table({"as_of": [text]}), "as_of", time_format, strict=False)[0]
    if time == MISSING_TIMESTAMP:
        raise InputError(f"--as-of cannot be {text!r}; expected a time like 2026-03-01T12:00:00Z")
    return int(time)


def read_label_times(
    table: ArrowTable,
    columns: Mapping[int, str],
    labels: Float32Array,
    time_format: TimeFormat,
    *,
    strict: bool = True,
) -> Int64Array:
    """Return [row_count, target_count] times. Those of negatives are not parsed."""
    times = np.full(labels.shape, MISSING_TIMESTAMP, np.int64)
    for target, column in columns.items():
        texts = (
            pl.Series(table[column]).cast(pl.String).set(pl.Series(labels[:, target] != 1), None)
        )
        masked = pa.table({column: texts.to_arrow()})
        times[:, target] = parse_times(masked, column, time_format, strict=strict)
    return times


def compute_delays(times: Int64Array, label_times: Int64Array) -> Float64Array:
    """Return [row_count, target_count] seconds, NaN without both times."""
    is_known = (label_times != MISSING_TIMESTAMP) & (times != MISSING_TIMESTAMP)[:, None]
    return np.where(is_known, (label_times - times[:, None].astype(np.float64)) / 1000, np.nan)


def compute_ages(times: Int64Array, as_of: int) -> Float64Array:
    """Return seconds. A row without a time is mature."""
    return np.where(times == MISSING_TIMESTAMP, np.inf, (as_of - times.astype(np.float64)) / 1000)


def validate_delays(delays: Float64Array, column: str) -> None:
    """`delays` are those of one target's positives."""
    known = delays[~np.isnan(delays)]
    if len(delays) and not len(known):
        raise InputError(f"--label-time: {column!r} is empty on every positive row")
    if (early_count := (known < -MAX_EARLY_MS / 1000).sum()) > _MAX_EARLY_FRACTION * len(known):
        raise InputError(
            f"--label-time: {column!r} precedes the impression on {early_count:,} of "
            f"{len(known):,} positive rows; it must hold timestamps, not durations"
        )


def find_latest_time(
    latest_impression: int, times: Int64Array, label_times: Int64Array, window: float | None
) -> int:
    """Return the default of `--as-of`. The arrays need to contain the positive rows only."""
    later = label_times[compute_delays(times, label_times) <= (window or np.inf)]
    later = np.sort(later[later > latest_impression])
    return int(later[-_MIN_LATER_LABELS]) if len(later) >= _MIN_LATER_LABELS else latest_impression


@dataclass(frozen=True)
class LabelCutoff:
    """Which positives count: those within the window, and known when the log was cut."""

    as_of: int
    """Milliseconds since the epoch."""
    window: float | None
    """Seconds."""
    funnel: bool

    def censor_labels(
        self, labels: Float32Array, times: Int64Array, label_times: Int64Array
    ) -> Float32Array:
        is_late = compute_delays(times, label_times) > (self.window or np.inf)
        is_late |= label_times > self.as_of
        if self.funnel:
            is_late = np.logical_or.accumulate(is_late, axis=1)
        return np.where(is_late, np.float32(0), labels)
