"""Counts value hashes in bounded memory, and selects the ones that get an embedding.

The counter is a hash table with linear probing. An entry is two uint64 values: the hash (0 marks an
empty slot) and a priority. The high 32 bits of the priority are the count. The low 32 bits are the
inverted insertion order, which breaks ties in favor of the earlier value.
"""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from clickodds.arrays import BoolArray, HashArray
from clickodds.features.vocabulary import PREFETCH_DISTANCE, get_initial_slot
from clickodds.kernels.jit import kernel, prefetch

# Training holds a value's embedding, its optimizer state and a checkpoint for each model.
_MEMORY_BYTES_PER_VALUE = 512
_CGROUP_LIMIT_FILES = ("memory.max", "memory/memory.limit_in_bytes")  # Versions 2 and 1.

_COUNT_SHIFT = np.uint64(32)
_COUNT_INCREMENT = np.uint64(1 << 32)
_SATURATED_COUNT = np.uint64(2**64 - 2**32)
_ORDER_MASK = np.uint64(2**32 - 1)


@kernel
def _find_entry(entries: HashArray, key: np.uint64) -> int:
    index = get_initial_slot(key, len(entries))
    while entries[index, 0] and entries[index, 0] != key:
        index = index + 1 if index + 1 < len(entries) else 0
    return index


@kernel
def _count_hashes(
    entries: HashArray,
    hashes: HashArray,
    row_mask: BoolArray,
    row: int,
    free_capacity: int,
    insertion_count: int,
) -> tuple[int, int]:
    """Count from `row` until the table is full. Return the next row and the new entry count."""
    new_count = 0
    while row < len(hashes) and new_count + hashes.shape[1] <= free_capacity:
        if row + PREFETCH_DISTANCE < len(hashes):
            for slot in range(hashes.shape[1]):
                upcoming_key = hashes[row + PREFETCH_DISTANCE, slot]
                prefetch(entries, get_initial_slot(upcoming_key, len(entries)))
        if row_mask[row]:
            for slot in range(hashes.shape[1]):
                key = hashes[row, slot]
                if key:
                    index = _find_entry(entries, key)
                    if not entries[index, 0]:
                        order = np.uint64(insertion_count + new_count) & _ORDER_MASK
                        entries[index, 0] = key
                        entries[index, 1] = _ORDER_MASK - order
                        new_count += 1
                    if entries[index, 1] < _SATURATED_COUNT:
                        entries[index, 1] += _COUNT_INCREMENT
        row += 1
    return row, new_count


@kernel
def _rehash_entries(source: HashArray, destination: HashArray, min_count: np.uint64) -> int:
    """Copy the entries with a count of at least `min_count`, and return their number."""
    entry_count = 0
    for source_index in range(len(source)):
        key, priority = source[source_index, 0], source[source_index, 1]
        if priority >> _COUNT_SHIFT >= min_count:
            index = _find_entry(destination, key)
            destination[index, 0], destination[index, 1] = key, priority
            entry_count += 1
    return entry_count


def compute_vocabulary_limit(cgroup_directory: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the number of values that fit in the memory of this machine or container."""
    memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for name in _CGROUP_LIMIT_FILES:
        with suppress(OSError, ValueError):  # The file is absent, or contains "max".
            memory_bytes = min(memory_bytes, int((cgroup_directory / name).read_text()))
    return min(memory_bytes // _MEMORY_BYTES_PER_VALUE, 2**30)


class VocabularyBuilder:
    """Counts are exact up to `2 * max_size` distinct values. Beyond that, rare ones are evicted."""

    def __init__(self, max_size: int) -> None:
        self.is_truncated = False
        """Whether `max_size` has excluded a value, or restarted its count."""
        self._max_size = max_size
        self._entries = np.zeros((min(1 << 15, 4 * max_size), 2), np.uint64)
        self._entry_count = self._insertion_count = 0

    def add_rows(self, hashes: HashArray, row_mask: BoolArray) -> None:
        """Count the rows of `hashes`, [row_count, slot_count], where `row_mask` is true."""
        row = 0
        while True:
            free_capacity = len(self._entries) // 2 - self._entry_count
            row, new_count = _count_hashes(
                self._entries, hashes, row_mask, row, free_capacity, self._insertion_count
            )
            self._entry_count += new_count
            self._insertion_count += new_count
            if row == len(hashes):
                return
            self._grow_or_evict(hashes.shape[1])

    def _grow_or_evict(self, slot_count: int) -> None:
        """Grow the table. At its maximum size, evict the entries at or below the median count."""
        entries, min_count = self._entries, np.uint64(1)
        size = max(min(4 * len(entries), 4 * self._max_size), len(entries), 8 * slot_count)
        if size == len(entries):
            self.is_truncated = True
            counts = entries[:, 1][entries[:, 0] > 0] >> _COUNT_SHIFT
            min_count += np.partition(counts, len(counts) // 2)[len(counts) // 2]
        self._entries = np.zeros((size, 2), np.uint64)
        self._entry_count = _rehash_entries(entries, self._entries, min_count)

    def select_hashes(self, min_count: int, known_hashes: HashArray) -> HashArray:
        """Return the hashes by decreasing count. `known_hashes` are exempt from `min_count`."""
        hashes, priorities = self._entries[self._entries[:, 0] > 0].T
        mask = priorities >> _COUNT_SHIFT >= min_count
        if len(known_hashes):
            mask |= np.isin(hashes, known_hashes, assume_unique=True)
        selected: HashArray = hashes[mask][np.argsort(~priorities[mask])]
        if len(known_hashes):
            absent = known_hashes[~np.isin(known_hashes, selected, assume_unique=True)]
            selected = np.concatenate([selected, absent])
        self.is_truncated |= len(selected) > self._max_size
        return selected[: self._max_size]
