"""Hashes of rows and of row sequences. Bundles store them, so their definition must not change."""

import numpy as np

from clickodds.arrays import Float32Array, HashArray
from clickodds.schema.fields import Schema

SEQUENCE_LENGTH = 32
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def _mix_bits(values: HashArray) -> HashArray:
    values = (values ^ (values >> np.uint64(32))) * _MULTIPLIER
    return values ^ (values >> np.uint64(29))


def hash_rows(schema: Schema, hashes: HashArray) -> HashArray:
    """Combine the value hashes of each row, except joined attributes, which may be updated."""
    field_mask = [field.column not in schema.attribute_columns for field in schema.fields]
    slot_mask = np.repeat(field_mask, np.diff(schema.slot_offsets)).astype(np.uint64)
    return _mix_bits(hashes[:, : len(slot_mask)] @ slot_mask)


class SequenceHasher:
    """Hashes every `SEQUENCE_LENGTH` consecutive rows of a stream of chunks."""

    def __init__(self) -> None:
        self._tail = np.zeros(SEQUENCE_LENGTH - 1, np.uint64)

    def hash_sequences(
        self, row_hashes: HashArray, labels: Float32Array, weights: Float32Array
    ) -> HashArray:
        """Return the hash of the sequence that ends at each row."""
        signed_weights = np.where(labels > 0, weights, -weights).view(np.uint32)
        hashes = np.concatenate([self._tail, row_hashes + signed_weights])
        self._tail = hashes[1 - SEQUENCE_LENGTH :]
        length = 1
        while length < SEQUENCE_LENGTH:
            hashes = _mix_bits(hashes[:-length]) + hashes[length:]
            length *= 2
        return _mix_bits(hashes)
