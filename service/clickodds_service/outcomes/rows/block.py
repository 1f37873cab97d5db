"""`RowBlock`: packed rows with the column names that are needed to read them."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from clickodds.arrays import ByteArray, Int64Array
from clickodds_service.outcomes.rows.kernels import ROW_DTYPE, RecordArray, copy_ranges

ERASED_LAYOUT = 0
"""The layout id of a row that has no values. It retains its key, so duplicates are detected."""


class RowLayout(msgspec.Struct, frozen=True):
    columns: tuple[str, ...]
    """The first is the request id."""
    list_columns: tuple[str, ...]
    labels: tuple[str, ...]

    def compute_id(self) -> int:
        return zlib.crc32(msgspec.json.encode(self)) | 1


def gather_bytes(data: ByteArray, starts: Int64Array, sizes: Int64Array) -> ByteArray:
    output = np.empty(sizes.sum(), np.uint8)
    copy_ranges(data, starts.ravel(), sizes.ravel(), output)
    return output


@dataclass
class RowBlock:
    rows: RecordArray = field(default_factory=lambda: np.empty(0, ROW_DTYPE))
    data: ByteArray = field(default_factory=lambda: np.empty(0, np.uint8))
    layouts: dict[int, RowLayout] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    def take_rows(self, indices: NDArray[Any], data_offset: int = 0) -> "RowBlock":
        """Copy rows, each with its shared record. `data_offset` is the `start` of `data[0]`."""
        rows = self.rows[indices]
        starts = np.stack([rows["start"] - rows["shared_distance"], rows["start"]], axis=1)
        sizes = np.stack([rows["shared_size"], rows["size"]], axis=1).astype(np.int64)
        data = gather_bytes(self.data, starts - data_offset, sizes)
        rows["size"] += rows["shared_size"]
        rows["start"] = np.cumsum(rows["size"], dtype=np.int64) - rows["size"]
        rows["shared_distance"] = rows["shared_size"] = 0
        layout_ids = set(np.unique(rows["layout"]).tolist()) - {ERASED_LAYOUT}
        return RowBlock(rows, data, {each: self.layouts[each] for each in layout_ids})

    def erase_rows(self, indices: NDArray[Any]) -> "RowBlock":
        """Return a copy without the values of the rows at `indices`."""
        rows = self.rows.copy()
        rows["size"][indices] = rows["shared_size"][indices] = 0
        rows["layout"][indices] = ERASED_LAYOUT
        return RowBlock(rows, self.data, self.layouts).take_rows(np.arange(len(rows)))

    @classmethod
    def concatenate(cls, blocks: Sequence[Self]) -> Self:
        blocks = [cls(), *blocks]
        rows = concatenate_records([block.rows for block in blocks])
        data_offsets = np.cumsum([len(block.data) for block in blocks[:-1]], dtype=np.int64)
        rows["start"] += np.repeat(data_offsets, [len(block) for block in blocks[1:]])
        layouts = {key: layout for block in blocks for key, layout in block.layouts.items()}
        return cls(rows, np.concatenate([block.data for block in blocks]), layouts)


def concatenate_records(arrays: Sequence[RecordArray]) -> RecordArray:
    """Copy as bytes: NumPy concatenates structured arrays field by field, many times slower."""
    return np.concatenate([array.view(np.uint8) for array in arrays]).view(arrays[0].dtype)
