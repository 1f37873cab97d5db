"""An external shuffle: distribute the rows over partitions on disk, then shuffle each one."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from clickodds.arrays import IdArray, Int64Array
from clickodds_training.data.dataset import EncodedRows
from clickodds_training.threads import map_in_order

_PARTITION_BYTES = 16 << 20
_MAX_PARTITIONS = 1024
_ELEMENT_BYTES = 4
_OPTIONAL_DTYPES = {
    "weights": np.float32,
    "log_indices": np.int32,
    "target_labels": np.float32,
    "corrections": np.float32,
}
Array = np.ndarray[Any, Any]
RowShapes = Mapping[str, tuple[int, ...]]


def list_optional_arrays(
    weight_column: str | None, target_count: int, is_corrected: bool
) -> RowShapes:
    """Map the optional attributes of `EncodedRows` that a dataset has to the shape of one row."""
    shapes: dict[str, tuple[int, ...]] = {"log_indices": ()}
    if weight_column is not None:
        shapes["weights"] = ()
    if target_count > 1:
        shapes["target_labels"] = (target_count,)
    if is_corrected:
        shapes["corrections"] = (target_count,)
    return shapes


class ExternalShuffler:
    """Writes the rows of one split, in a seeded random order, as files for `load_rows`.

    Each array has one file, and each partition is a contiguous range of rows in it. Row `i` of the
    split goes to partition `i % partition_count`.
    """

    def __init__(
        self,
        path_prefix: Path,
        row_count: int,
        slot_count: int,
        optional_arrays: RowShapes,
        seed: int,
    ) -> None:
        self.row_count, self._seed = row_count, seed
        total_bytes = row_count * slot_count * _ELEMENT_BYTES
        self._partition_count = min(total_bytes // _PARTITION_BYTES + 1, _MAX_PARTITIONS)
        sizes = (row_count - np.arange(self._partition_count) - 1) // self._partition_count + 1
        self._partition_offsets = [0, *np.cumsum(sizes).tolist()]
        self._column_counts = {"ids": slot_count, "labels": 1} | {
            name: math.prod(shape) for name, shape in optional_arrays.items()
        }
        self._paths = {name: path_prefix.with_suffix(f".{name}") for name in self._column_counts}
        for path in self._paths.values():
            path.touch()

    def partition_rows(
        self, arrays: Mapping[str, Array], row_indices: Int64Array, row_offset: int
    ) -> None:
        """Write the selected rows of `arrays`. Threads may write different chunks concurrently.

        Args:
            row_offset: The number of rows of this split in all earlier chunks.
        """
        row_indices = np.random.default_rng([self._seed, 0, row_offset]).permutation(row_indices)
        partition_count = self._partition_count
        for name, column_count in self._column_counts.items():
            with self._paths[name].open("r+b") as file:
                for start in range(min(partition_count, len(row_indices))):
                    index, partition = divmod(row_offset + start, partition_count)
                    first_row = self._partition_offsets[partition] + index
                    file.seek(first_row * column_count * _ELEMENT_BYTES)
                    file.write(arrays[name].take(row_indices[start::partition_count], axis=0).data)

    def _shuffle_partition(self, partition: int) -> None:
        start, stop = self._partition_offsets[partition : partition + 2]
        row_count = stop - start
        permutation = np.random.default_rng([self._seed, 1, partition]).permutation(row_count)
        for name, column_count in self._column_counts.items():
            byte_offset = start * column_count * _ELEMENT_BYTES
            with self._paths[name].open("r+b") as file:
                values = np.fromfile(file, np.int32, row_count * column_count, offset=byte_offset)
                file.seek(byte_offset)
                file.write(values.reshape(row_count, column_count).take(permutation, axis=0).data)

    def shuffle_partitions(self) -> None:
        """Call once, after all rows are partitioned."""
        list(map_in_order(self._shuffle_partition, range(self._partition_count)))


def load_log_indices(path_prefix: Path) -> IdArray:
    return np.memmap(path_prefix.with_suffix(".log_indices"), np.int32, "c").view(np.ndarray)


def load_rows(
    path_prefix: Path, row_count: int, slot_count: int, optional_arrays: RowShapes
) -> EncodedRows:
    """Memory-map the files copy-on-write. The arrays stay valid after the files are unlinked."""

    def map_array(name: str, dtype: type, *shape: int) -> Array:
        path = path_prefix.with_suffix(f".{name}")
        return np.memmap(path, dtype, "c", shape=shape).view(np.ndarray)

    return EncodedRows(
        ids=map_array("ids", np.int32, row_count, slot_count),
        labels=map_array("labels", np.float32, row_count),
        **{
            name: map_array(name, _OPTIONAL_DTYPES[name], row_count, *shape)
            for name, shape in optional_arrays.items()
        },
    )
