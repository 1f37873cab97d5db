"""Systematic sampling from a stream of unknown length."""

import numpy as np
import pyarrow as pa

from clickodds.arrays import Int64Array
from clickodds_training.io.data_source import ArrowTable


class SystematicSampler:
    """Keeps evenly spaced rows: all of them up to `max_rows`, then at least half that many."""

    def __init__(self, max_rows: int) -> None:
        self.rows_seen = 0
        self._max_rows, self._stride = max_rows, 1
        self._tables: list[ArrowTable] = []

    def add(self, table: ArrowTable) -> None:
        first_index = -self.rows_seen % self._stride
        self._tables.append(table.take(np.arange(first_index, len(table), self._stride)))
        self.rows_seen += len(table)
        while self.rows_seen > self._stride * self._max_rows:
            sample = self.get_table()
            self._tables, self._stride = (
                [sample.take(np.arange(0, len(sample), 2))],
                2 * self._stride,
            )

    def get_table(self) -> ArrowTable:
        return pa.concat_tables(self._tables)

    def get_row_indices(self) -> Int64Array:
        return np.arange(0, self.rows_seen, self._stride)
