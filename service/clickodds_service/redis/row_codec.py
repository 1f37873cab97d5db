"""Serialization of embedding rows as fixed-size records with a checksum.

The checksum covers the version, the row id and the values. It is always odd, so a zero-filled
record is never valid.
"""

import numpy as np
from numpy.typing import NDArray

from clickodds.arrays import BoolArray, Float32Array, IdArray
from clickodds.kernels.hashing import hash_name, mix_hash
from clickodds.kernels.jit import kernel
from clickodds_service.redis.layout import StorageLayout

UInt32Array = NDArray[np.uint32]

_WORD_BITS = np.uint64(32)


@kernel
def compute_row_checksum(
    words: UInt32Array, word_count: int, row_id: int, seed: np.uint64
) -> np.uint32:
    state = mix_hash(seed, np.uint64(row_id))
    for index in range(0, word_count - 1, 2):
        state = mix_hash(state, np.uint64(words[index]) | np.uint64(words[index + 1]) << _WORD_BITS)
    if word_count % 2:
        state = mix_hash(state, np.uint64(words[word_count - 1]))
    return np.uint32(state >> _WORD_BITS | np.uint64(1))


@kernel
def _write_checksums(records: UInt32Array, first_row_id: int, seed: np.uint64) -> None:
    word_count = records.shape[1] - 1
    for index in range(len(records)):
        checksum = compute_row_checksum(records[index], word_count, first_row_id + index, seed)
        records[index, word_count] = checksum


@kernel
def _verify_checksums(
    records: UInt32Array, ids: IdArray, seed: np.uint64, valid_mask: BoolArray
) -> None:
    word_count = records.shape[1] - 1
    for index in range(len(records)):
        checksum = compute_row_checksum(records[index], word_count, ids[index], seed)
        valid_mask[index] = records[index, word_count] == checksum


class RowCodec:
    def __init__(self, layout: StorageLayout) -> None:
        self._word_count, self._embedding_dim = layout.record_word_count, layout.width
        self._dtype = np.dtype(layout.precision)
        self._seed = np.uint64(hash_name(f"{layout.version}:{layout.precision}"))

    def encode_rows(self, rows: Float32Array, first_row_id: int) -> memoryview:
        """Return a view, because `bytes` would be copied twice while holding the GIL."""
        records = np.zeros((len(rows), self._word_count), np.uint32)
        records.view(self._dtype)[:, : self._embedding_dim] = rows
        _write_checksums(records, first_row_id, self._seed)
        return records.data.cast("B")

    def decode_rows(self, data: bytes, ids: IdArray) -> tuple[Float32Array, BoolArray]:
        """Decode one record per id. Return the rows and a mask of those with a valid checksum."""
        records = np.frombuffer(data, np.uint32).reshape(len(ids), self._word_count)
        valid_mask = np.empty(len(ids), np.bool_)
        _verify_checksums(records, ids, self._seed, valid_mask)
        return records.view(self._dtype)[:, : self._embedding_dim].astype(np.float32), valid_mask
