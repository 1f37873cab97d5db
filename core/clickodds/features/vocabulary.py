"""The vocabulary maps a value's hash to its id, the row index in the embedding table.

Id 0 is padding, ids 1 to `field_count` are the fields' out-of-vocabulary (OOV) ids, and the ids
of known values follow.
"""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from clickodds.arrays import HashArray, IdArray
from clickodds.kernels.jit import kernel, prefetch

Entries = NDArray[np.uint32]
"""[capacity, 3]: a hash's high and low 32 bits, and its id. Id 0 marks an empty slot."""

PADDING_ID = 0
PREFETCH_DISTANCE = 4
"""The number of rows by which a prefetch precedes the memory access."""
_HALF_BITS = np.uint64(32)


def get_oov_id(field_index: int) -> int:
    return 1 + field_index


def get_first_value_id(field_count: int) -> int:
    return 1 + field_count


def is_valid_hash_table(entries: Entries, id_count: int) -> bool:
    """Validate stored entries: kernels check no bounds, and probing needs an empty slot to stop."""
    if entries.dtype != np.uint32 or entries.shape[1:] != (3,):
        return False
    return bool(entries[:, 2].max() < id_count and not entries[:, 2].all())


@kernel
def get_initial_slot(value_hash: np.uint64, capacity: int) -> int:
    """Return the slot at which linear probing for `value_hash` starts."""
    return np.int64(((value_hash >> _HALF_BITS) * np.uint64(capacity)) >> _HALF_BITS)  # type: ignore[return-value]


@kernel
def _find_slot(entries: Entries, value_hash: np.uint64) -> int:
    """Return the slot that holds `value_hash`, or the empty slot where it would be inserted."""
    high, low = np.uint32(value_hash >> _HALF_BITS), np.uint32(value_hash)
    slot = get_initial_slot(value_hash, len(entries))
    while entries[slot, 2] and (entries[slot, 0] != high or entries[slot, 1] != low):
        slot = slot + 1 if slot + 1 < len(entries) else 0
    return slot


@kernel
def _insert_hashes(entries: Entries, hashes: HashArray, first_id: int) -> None:
    for index, value_hash in enumerate(hashes):
        slot = _find_slot(entries, value_hash)
        entries[slot, 0], entries[slot, 1] = value_hash >> _HALF_BITS, np.uint32(value_hash)
        entries[slot, 2] = first_id + index


@kernel
def _lookup_ids(entries: Entries, hashes: HashArray, oov_ids: IdArray, ids: IdArray) -> None:
    for row in range(hashes.shape[0]):
        prefetch_row = min(row + PREFETCH_DISTANCE, len(hashes) - 1)
        for slot in range(len(oov_ids)):
            prefetch(entries, get_initial_slot(hashes[prefetch_row, slot], len(entries)))
            value_hash = hashes[row, slot]
            if value_hash:
                value_id = entries[_find_slot(entries, value_hash), 2]
                ids[row, slot] = value_id if value_id else oov_ids[slot]
            else:
                ids[row, slot] = PADDING_ID


class Vocabulary:
    """An open-addressing hash table in one flat array, which can be memory-mapped."""

    def __init__(self, entries: Entries) -> None:
        self.entries = entries.view(np.ndarray)
        self.entries.flags.writeable = False

    @classmethod
    def build(cls, hashes: HashArray, field_count: int) -> Self:
        """Assign consecutive ids to distinct hashes. Caches assume descending frequency order."""
        entries = np.zeros((2 * len(hashes) + 1, 3), np.uint32)
        _insert_hashes(entries, hashes, get_first_value_id(field_count))
        return cls(entries)

    def get_hashes(self) -> HashArray:
        """Return the hashes in id order."""
        occupied = self.entries[self.entries[:, 2] > 0].astype(np.uint64)
        hashes: HashArray = occupied[:, 0] << _HALF_BITS | occupied[:, 1]
        return hashes[np.argsort(occupied[:, 2])]

    def lookup_ids(self, hashes: HashArray, oov_ids: IdArray) -> IdArray:
        """Map the first `len(oov_ids)` columns to ids. An unknown hash gets `oov_ids[slot]`."""
        ids = np.empty((len(hashes), len(oov_ids)), np.int32)
        _lookup_ids(self.entries, hashes, oov_ids, ids)
        return ids
