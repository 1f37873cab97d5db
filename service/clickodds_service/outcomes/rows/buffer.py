"""In-memory FIFO queues whose elements are addressed by a sequence number that never changes."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from clickodds.arrays import HashArray, Int64Array
from clickodds_service.outcomes.rows.block import RowBlock, RowLayout
from clickodds_service.outcomes.rows.kernels import ROW_DTYPE, RecordArray, probe_keys

_MAX_LOAD_FACTOR = 0.7
_SLOTS_PER_KEY = 3


class SlidingArray:
    def __init__(self, dtype: DTypeLike, start: int = 0) -> None:
        self.start = self.end = start
        self._array = np.empty(0, dtype)
        self._array_start = start

    @property
    def values(self) -> NDArray[Any]:
        """A view whose element 0 has sequence number `start`."""
        return self._array[self.start - self._array_start : self.end - self._array_start]

    def append_values(self, values: NDArray[Any]) -> None:
        if self.end + len(values) - self._array_start > len(self._array):
            retained, required_size = self.values, self.end - self.start + len(values)
            if not 1.25 * required_size <= len(self._array) <= 4 * required_size:
                self._array = np.empty(2 * required_size, self._array.dtype)
            self._array[: len(retained)].view(np.uint8)[:] = retained.view(np.uint8)
            self._array_start = self.start
        offset = self.end - self._array_start
        self._array[offset : offset + len(values)].view(np.uint8)[:] = values.view(np.uint8)
        self.end += len(values)

    def drop_before(self, sequence: int) -> None:
        self.start = min(max(self.start, sequence), self.end)


class RowBuffer:
    """Packed rows with an index from a key to the newest row that has it."""

    def __init__(self, start: int = 0) -> None:
        self.rows = SlidingArray(ROW_DTYPE, start)
        self._data = SlidingArray(np.uint8)
        self._layouts: dict[int, RowLayout] = {}
        self._index = np.zeros((1, 2), np.uint64)
        self._indexed_count = 0

    def append_block(self, block: RowBlock) -> Int64Array:
        """Return the sequence number of the previous row with each row's key, or -1."""
        rows, start = self.rows, self.rows.end
        if self._indexed_count + len(block) > _MAX_LOAD_FACTOR * len(self._index):
            # The index never deletes a key, so it is rebuilt from the retained rows when full.
            self._indexed_count = rows.end - rows.start
            size = _SLOTS_PER_KEY * (self._indexed_count + len(block))
            self._index = np.zeros((size, 2), np.uint64)
            self._probe_index(rows.values["key"], rows.start)
        rows.append_values(block.rows)
        rows.values["start"][start - rows.start :] += self._data.end
        self._data.append_values(block.data)
        self._layouts |= block.layouts
        self._indexed_count += len(block)
        return self._probe_index(block.rows["key"], start)

    def find_keys(self, keys: HashArray) -> Int64Array:
        """Return each key's sequence number, or -1."""
        return self._probe_index(keys, -1)

    def get_rows(self, sequences: Int64Array) -> RecordArray:
        return self.rows.values[sequences - self.rows.start]

    def take_rows(self, sequences: Int64Array) -> RowBlock:
        block = RowBlock(self.rows.values, self._data.values, self._layouts)
        return block.take_rows(sequences - self.rows.start, self._data.start)

    def drop_before(self, sequence: int) -> None:
        self.rows.drop_before(sequence)
        data_start = self._data.end
        for row in self.rows.values[:1]:
            data_start = int(row["start"] - row["shared_distance"])
        self._data.drop_before(data_start)

    def _probe_index(self, keys: HashArray, first_sequence: int) -> Int64Array:
        sequences = np.empty(len(keys), np.int64)
        probe_keys(self._index, np.ascontiguousarray(keys), first_sequence, sequences)
        sequences[sequences < self.rows.start] = -1
        return sequences
