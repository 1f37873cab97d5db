"""Feature crosses: derived features whose hash combines the hashes of several fields."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from clickodds.arrays import Float32Array, Float64Array, HashArray, Int64Array
from clickodds.kernels.jit import kernel
from clickodds.schema.fields import Cross, Schema

DENSE_MULTIPLIER = np.uint64(0x1E3779B97F4A7C15)
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@kernel
def _expand_rows(
    encoded: HashArray,
    values: Float64Array,
    parent_columns: Int64Array,
    parent_offsets: Int64Array,
    hashes: HashArray,
    dense: Float32Array,
) -> None:
    slot_count = encoded.shape[1] - dense.shape[1]
    for row in range(len(encoded)):
        for slot in range(slot_count):
            hashes[row, slot] = encoded[row, slot]
        for cross in range(len(parent_offsets) - 1):
            total = np.uint64(0)
            for index in range(parent_offsets[cross], parent_offsets[cross + 1]):
                column = parent_columns[index]
                total += encoded[row, column] * (
                    DENSE_MULTIPLIER if column >= slot_count else np.uint64(1)
                )
            hashes[row, slot_count + cross] = total | np.uint64(1)
        for index in range(dense.shape[1]):
            value = values[row, slot_count + index]
            dense[row, index] = (
                np.sign(value) * _FLOAT32_MAX if abs(value) > _FLOAT32_MAX else value
            )


class CrossHasher:
    """A cross's hash is the sum of its fields' hashes modulo 2^64, with the lowest bit set.

    Hashes are seeded by field, so the sum needs no further mixing. It does not depend on the order
    of a list's items, and an exported graph can compute it with standard operators.

    A cross of one numeric field counts its exact values, which its buckets merge. Its sum also
    has the value's bits times `DENSE_MULTIPLIER`.

    Attributes:
        parent_columns: For each cross, the columns of an encoded row that it adds.
    """

    def __init__(self, schema: Schema, crosses: Sequence[Cross] | None = None) -> None:
        """`crosses` overrides those of the schema."""
        self._slot_count, self._dense_count = schema.slot_count, schema.dense_count
        self.parent_columns = [
            [slot for name in cross for slot in schema.get_slots(name)]
            if len(cross) > 1
            else schema.get_row_columns(*cross)
            for cross in (schema.crosses if crosses is None else crosses)
        ]
        self._columns = np.array(list(chain(*self.parent_columns)), np.int64)
        self._offsets = np.cumsum([0, *map(len, self.parent_columns)])

    def expand_rows(self, encoded: HashArray) -> tuple[HashArray, Float32Array]:
        """Split the encoder's output into hashes, with the crosses' appended, and dense values.

        Returns:
            [row_count, slot_count + cross_count] and [row_count, dense_count].
        """
        hashes = np.empty((len(encoded), self._slot_count + len(self.parent_columns)), np.uint64)
        dense = np.empty((len(encoded), self._dense_count), np.float32)
        _expand_rows(encoded, encoded.view(np.float64), self._columns, self._offsets, hashes, dense)
        return hashes, dense
