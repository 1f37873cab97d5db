"""A bounded cache of one embedding table, in files that all workers of a replica memory-map.

The most frequent rows, which have the lowest ids, are pinned. If the table does not fit, a quarter
of the capacity is a direct-mapped cache of recently fetched rows. Workers write its slots without a
lock: a reader verifies the checksum of its copy, so a torn write is only a cache miss.

A delta version also pins each row that has changed since its snapshot. All other rows equal those
of the snapshot, so the versions of one snapshot share the direct-mapped cache.
"""

import shutil
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from clickodds.arrays import Float32Array, IdArray
from clickodds.kernels.jit import kernel, prefetch
from clickodds_service.redis.layout import StorageLayout
from clickodds_service.redis.row_codec import UInt32Array, compute_row_checksum
from clickodds_service.row_file import REMOTE_POSITION, RowFile, load_row_map

_PINNED_FILE, _RECENT_FILE = "frequent.rows", "recent.rows"
_PINNED_COUNT_FILE = "frequent.count"  # Delta versions append to the pinned file.
_SLOT_TRAILER_WORDS = 2  # The row id and the checksum.
_CHECKSUM_SEED = np.uint64(1)
_PREFETCH_DISTANCE = 8


@kernel
def _deduplicate_into(
    ids: IdArray, hash_table: IdArray, unique_ids: IdArray, inverse_indices: IdArray
) -> int:
    unique_count, slot_mask = 1, len(hash_table) - 1
    for index in range(len(ids)):
        row_id = ids[index]
        slot = (row_id * 0x9E3779B1 >> 15) & slot_mask
        while hash_table[slot] and unique_ids[hash_table[slot]] != row_id:
            slot = (slot + 1) & slot_mask
        if row_id and not hash_table[slot]:
            hash_table[slot], unique_ids[unique_count] = unique_count, row_id
            unique_count += 1
        inverse_indices[index] = hash_table[slot]
    return unique_count


@kernel
def _gather_into(
    pinned: UInt32Array,
    recent: UInt32Array,
    ids: IdArray,
    positions: IdArray,
    out: UInt32Array,
    miss_indices: IdArray,
) -> int:
    """A row is pinned if its position is an index into `pinned`."""
    embedding_dim, miss_count = out.shape[1], 0
    for index in range(len(ids)):
        prefetch_index = min(index + _PREFETCH_DISTANCE, len(ids) - 1)
        if 0 <= positions[prefetch_index] < len(pinned):
            prefetch(pinned, positions[prefetch_index])
        else:
            prefetch(recent, ids[prefetch_index] % len(recent))
        row_id, target = ids[index], out[index]
        is_pinned = 0 <= positions[index] < len(pinned)
        source = pinned[positions[index]] if is_pinned else recent[row_id % len(recent)]
        for column in range(embedding_dim):
            target[column] = source[column]
        if not is_pinned and (
            source[embedding_dim] != row_id
            or source[embedding_dim + 1]
            != compute_row_checksum(target, embedding_dim, row_id, _CHECKSUM_SEED)
        ):
            miss_indices[miss_count] = index
            miss_count += 1
    return miss_count


@kernel
def _write_slots(recent: UInt32Array, ids: IdArray, rows: UInt32Array) -> None:
    embedding_dim = rows.shape[1]
    for index in range(len(ids)):
        slot = recent[ids[index] % len(recent)]
        for column in range(embedding_dim):
            slot[column] = rows[index, column]
        checksum = compute_row_checksum(rows[index], embedding_dim, ids[index], _CHECKSUM_SEED)
        slot[embedding_dim], slot[embedding_dim + 1] = ids[index], checksum


def deduplicate_ids(ids: IdArray) -> tuple[IdArray, IdArray]:
    """Return the unique ids, starting with the padding id 0, and the index of each id in them."""
    hash_table = np.zeros(2 << ids.size.bit_length(), np.int32)
    unique_ids, inverse_indices = np.zeros(ids.size + 1, np.int32), np.empty(ids.size, np.int32)
    unique_count = _deduplicate_into(ids.ravel(), hash_table, unique_ids, inverse_indices)
    return unique_ids[:unique_count], inverse_indices.reshape(ids.shape)


def create_row_cache(
    directory: Path, blocks: Iterable[Float32Array], row_count: int, capacity_bytes: int
) -> None:
    """Write the cache files from the table's leading `blocks`, consuming only those that fit."""
    blocks = iter(blocks)
    first_block = next(blocks)
    embedding_dim = first_block.shape[1]
    slot_words = embedding_dim + _SLOT_TRAILER_WORDS
    pinned_count, slot_count = row_count, 0
    if 4 * embedding_dim * row_count > capacity_bytes:
        pinned_count = max(1, 3 * capacity_bytes // (16 * embedding_dim))
        slot_count = max(1, capacity_bytes // (16 * slot_words))
    recent, row_offset = np.zeros((slot_count, slot_words), np.uint32), 0
    with (directory / _PINNED_FILE).open("wb") as file:
        for block in chain([first_block], blocks):
            block = block[: pinned_count + slot_count - row_offset]
            split_index = min(max(0, pinned_count - row_offset), len(block))
            file.write(block[:split_index].data)
            ids = np.arange(row_offset + split_index, row_offset + len(block), dtype=np.int32)
            _write_slots(recent, ids, block[split_index:].view(np.uint32))
            row_offset += len(block)
            if row_offset == pinned_count + slot_count:
                break
    if slot_count:
        recent.tofile(directory / _RECENT_FILE)
    (directory / _PINNED_COUNT_FILE).write_text(str(pinned_count))


def _read_pinned_count(directory: Path) -> int:
    return int((directory / _PINNED_COUNT_FILE).read_text())


def _map_recent_slots(directory: Path, embedding_dim: int) -> UInt32Array:
    slots = RowFile(directory / _RECENT_FILE, embedding_dim + _SLOT_TRAILER_WORDS)
    return slots.map_rows(writeable=True).view(np.uint32)


def open_pinned_file(directory: Path, embedding_dim: int) -> RowFile:
    return RowFile(directory / _PINNED_FILE, embedding_dim)


def build_pinned_row_map(directory: Path, row_count: int) -> IdArray:
    """Return the row map that is implicit in the files of `create_row_cache`."""
    row_map = np.arange(row_count, dtype=np.int32)
    row_map[_read_pinned_count(directory) :] = REMOTE_POSITION
    return row_map


def derive_recent_slots(
    source: Path,
    destination: Path,
    snapshot: StorageLayout,
    row_map: IdArray,
    changed_ids: Sequence[IdArray] | None,
) -> None:
    """Pass the direct-mapped cache on to a delta version, which already has its pinned file.

    Args:
        changed_ids: Given if `snapshot` is newer than that of `source`: the rows changed since
            `snapshot`. Other changed rows are unpinned in `row_map`, which bounds the pinned file.
    """
    (destination / _PINNED_COUNT_FILE).hardlink_to(source / _PINNED_COUNT_FILE)
    if not (source / _RECENT_FILE).exists():
        return
    if changed_ids is None:
        (destination / _RECENT_FILE).hardlink_to(source / _RECENT_FILE)
        return
    shutil.copyfile(source / _RECENT_FILE, destination / _RECENT_FILE)
    is_changed = row_map != REMOTE_POSITION
    is_changed[: _read_pinned_count(source)] = False
    for ids in changed_ids:
        is_changed[ids] = False
    unpinned_ids = np.flatnonzero(is_changed[: snapshot.rows]).astype(np.int32)
    rows = open_pinned_file(destination, snapshot.width).map_rows()[row_map[unpinned_ids]]
    # This also overwrites any slot that holds one of these rows from the previous snapshot.
    _write_slots(_map_recent_slots(destination, snapshot.width), unpinned_ids, rows.view(np.uint32))
    row_map[unpinned_ids] = REMOTE_POSITION


class RowCache:
    """If `is_complete`, index `pinned_rows` by `get_positions`; the other methods need misses."""

    def __init__(self, directory: Path, embedding_dim: int) -> None:
        self._row_map = load_row_map(directory)
        self.pinned_rows = open_pinned_file(directory, embedding_dim).map_rows()
        if self._row_map is None:
            self.pinned_rows = self.pinned_rows[: _read_pinned_count(directory)]
        self.is_complete = not (directory / _RECENT_FILE).exists()
        self._pinned_words = self.pinned_rows.view(np.uint32)
        if not self.is_complete:
            self._recent_slots = _map_recent_slots(directory, embedding_dim)

    def get_positions(self, ids: IdArray) -> IdArray:
        return ids if self._row_map is None else self._row_map.take(ids)

    def gather_rows(self, ids: IdArray) -> tuple[Float32Array, IdArray]:
        """Return a new array with a row per id, and the indices of the misses to be filled in."""
        rows = np.empty((len(ids), self.pinned_rows.shape[1]), np.float32)
        miss_indices = np.empty(len(ids), np.int32)
        miss_count = _gather_into(
            self._pinned_words,
            self._recent_slots,
            ids,
            self.get_positions(ids),
            rows.view(np.uint32),
            miss_indices,
        )
        return rows, miss_indices[:miss_count]

    def insert_rows(self, ids: IdArray, rows: Float32Array) -> None:
        _write_slots(self._recent_slots, ids, rows.view(np.uint32))
