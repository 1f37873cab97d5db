"""Reading the time of each row, by which a log is split."""

import numpy as np

from clickodds.arrays import Int64Array
from clickodds.inputs.arrow_reader import read_arrow_table
from clickodds.inputs.timestamps import parse_timestamp_column
from clickodds.kernels.timestamps import MISSING_TIMESTAMP
from clickodds.schema.fields import TimeFormat
from clickodds_training.io.data_source import ArrowTable

_ORDER_SAMPLE_SIZE = 100
_MIN_SORTED_FRACTION = 0.9


def is_sorted_by_time(times: Int64Array) -> bool:
    """Accept either direction, and the local disorder of a log that several servers wrote."""
    steps = np.diff(times[:: len(times) // _ORDER_SAMPLE_SIZE + 1])
    sorted_count = max((steps > 0).sum(), (steps < 0).sum())
    return bool(sorted_count >= _MIN_SORTED_FRACTION * np.count_nonzero(steps))


def read_times(
    table: ArrowTable, column: str, time_format: TimeFormat, time_of_day: str | None = None
) -> Int64Array:
    """Return epoch milliseconds. In sorted rows, a missing time is that of the preceding row."""
    columns = [column, time_of_day] if time_of_day else [column]
    raw_batch = read_arrow_table(table.select(columns), columns)
    times = parse_timestamp_column(raw_batch, column, time_format, time_of_day)
    present_mask = times != MISSING_TIMESTAMP
    if present_mask.any() and not present_mask.all() and is_sorted_by_time(times[present_mask]):
        times = times[present_mask][np.maximum(np.cumsum(present_mask) - 1, 0)]
    return times
