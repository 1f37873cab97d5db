"""Insertion into and deletion from a vocabulary. The ids of all other hashes are unchanged."""

import numpy as np

from clickodds.arrays import HashArray, IdArray
from clickodds.features.vocabulary import PADDING_ID, Entries, _find_slot, get_initial_slot
from clickodds.kernels.jit import kernel

_HALF_BITS = np.uint64(32)
_MAX_LOAD_FACTOR = 0.6
_LOAD_FACTOR_AFTER_GROWTH = 0.45


@kernel
def _delete_slot(entries: Entries, empty_slot: int) -> None:
    """Backward-shift deletion, which leaves no tombstones to lengthen later probes."""
    capacity = len(entries)
    slot = (empty_slot + 1) % capacity
    while entries[slot, 2]:
        initial_slot = get_initial_slot(np.uint64(entries[slot, 0]) << _HALF_BITS, capacity)
        if (slot - initial_slot) % capacity >= (slot - empty_slot) % capacity:
            for column in range(3):
                entries[empty_slot, column] = entries[slot, column]
            empty_slot = slot
        slot = (slot + 1) % capacity
    for column in range(3):
        entries[empty_slot, column] = 0


@kernel
def _assign_ids(entries: Entries, hashes: HashArray, ids: IdArray) -> None:
    for index, value_hash in enumerate(hashes):
        slot = _find_slot(entries, value_hash)
        if ids[index] != PADDING_ID:
            entries[slot, 0], entries[slot, 1] = value_hash >> _HALF_BITS, np.uint32(value_hash)
            entries[slot, 2] = ids[index]
        elif entries[slot, 2]:
            _delete_slot(entries, slot)


def list_entries(entries: Entries) -> tuple[HashArray, IdArray]:
    """Return every hash and its id, in slot order. After deletions, ids are not consecutive."""
    occupied = entries[entries[:, 2] > 0]
    hashes = occupied[:, 0].astype(np.uint64) << _HALF_BITS | occupied[:, 1]
    return hashes, occupied[:, 2].astype(np.int32)


def update_entries(entries: Entries, hashes: HashArray, ids: IdArray) -> Entries:
    """Assign `ids` to `hashes`, in order. `PADDING_ID` deletes a hash.

    Returns:
        `entries`, modified in place, or a larger array if the load factor requires one.
    """
    max_entry_count = np.count_nonzero(entries[:, 2]) + np.count_nonzero(ids)
    if max_entry_count > _MAX_LOAD_FACTOR * len(entries):
        existing = list_entries(entries)
        entries = np.zeros((int(max_entry_count / _LOAD_FACTOR_AFTER_GROWTH), 3), np.uint32)
        _assign_ids(entries, *existing)
    _assign_ids(entries, hashes, ids)
    return entries
