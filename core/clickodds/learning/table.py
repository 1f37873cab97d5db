"""The learner's mutable embedding table and vocabulary, which record what changed."""

import numpy as np
from numpy.typing import NDArray

from clickodds.arrays import BoolArray, Float32Array, Float64Array, HashArray, IdArray
from clickodds.artifacts.bundle import Bundle
from clickodds.artifacts.delta import TableDelta
from clickodds.features.vocabulary import PADDING_ID, Vocabulary, get_first_value_id
from clickodds.features.vocabulary_updates import list_entries, update_entries
from clickodds.kernels.jit import kernel

_SKETCH_BITS = 21
_EVICTION_FRACTION = 0.02
_DECAY_PHASE_COUNT, _DECAY_STEPS_PER_HALF_LIFE = 4096, 16


@kernel
def _sum_increments(
    ids: IdArray, increments: Float64Array, sums: Float64Array, is_touched: BoolArray
) -> None:
    for row in range(len(ids)):
        for column in range(increments.shape[1]):
            increment = increments[row, column]
            if increment:
                for value_id in ids[row]:
                    sums[value_id, column] += increment
                    is_touched[value_id] = True


@kernel
def _mark_ids(ids: IdArray, last_used_times: Float64Array, time: float) -> None:
    for row in range(len(ids)):
        for value_id in ids[row]:
            last_used_times[value_id] = time


class OnlineTable:
    """Ids below `trained_row_count` are permanent. At most `max_value_count` others are in use."""

    def __init__(
        self, bundle: Bundle, oov_ids: IdArray, trained_row_count: int, max_value_count: int
    ) -> None:
        manifest = bundle.manifest
        self.rows: Float32Array = bundle.load_embedding_table().copy()
        """Write through `write_rows`. The array is replaced when it grows."""
        self._entries = bundle.load_vocabulary().entries.copy()
        self._oov_ids, self._count_columns = oov_ids, manifest.table.count_columns
        self._first_value_id = get_first_value_id(len(manifest.inputs.fields))
        self._first_learned_id, self._max_value_count = trained_row_count, max_value_count
        self._hashes: HashArray = np.zeros(len(self.rows), np.uint64)
        hashes, ids = list_entries(self._entries)
        self._hashes[ids] = hashes
        self._published_hashes = self._hashes.copy()
        self._last_used_times = np.full(len(self.rows), -np.inf)
        self._is_changed = np.zeros(len(self.rows), np.bool_)
        self._sums = np.zeros((len(self.rows), self._count_columns))
        self._sighted_hashes = np.zeros(1 << _SKETCH_BITS, np.uint32)

    @property
    def learned_value_count(self) -> int:
        return int(np.count_nonzero(self._hashes[self._first_learned_id :]))

    def get_read_only_rows(self) -> Float32Array:
        """Kernels are compiled for a read-only table, which is what a replica passes."""
        rows = self.rows.view()
        rows.flags.writeable = False
        return rows

    def lookup_ids(self, hashes: HashArray) -> IdArray:
        return Vocabulary(self._entries).lookup_ids(hashes, self._oov_ids)

    def write_rows(self, ids: IdArray, rows: Float32Array) -> None:
        self.rows[ids], self._is_changed[ids] = rows, True

    def admit_values(self, hashes: HashArray, time: float) -> IdArray:
        """Give new values a copy of their field's OOV row, which leaves every score unchanged.

        Returns:
            The ids of `hashes`.
        """
        ids = self.lookup_ids(hashes)
        _mark_ids(ids, self._last_used_times, time)
        flat_ids, flat_hashes = ids.reshape(-1), hashes.reshape(-1)
        unknown = np.flatnonzero((flat_ids < self._first_value_id) & (flat_hashes != 0))
        if not len(unknown):
            return ids
        distinct, inverse, counts = np.unique(
            flat_hashes[unknown], return_inverse=True, return_counts=True
        )
        distinct_ids = np.empty(len(distinct), np.int32)
        distinct_ids[inverse] = flat_ids[unknown]
        selected = np.flatnonzero(self._select_frequent(distinct, counts))
        new_ids = self._allocate_ids(len(selected), time)
        if len(new_ids) < len(selected):
            selected = selected[np.argsort(-counts[selected], kind="stable")[: len(new_ids)]]
        self.write_rows(new_ids, self.rows[distinct_ids[selected]])
        self._hashes[new_ids], self._last_used_times[new_ids] = distinct[selected], time
        self._entries = update_entries(self._entries, distinct[selected], new_ids)
        distinct_ids[selected] = new_ids
        flat_ids[unknown] = distinct_ids[inverse]
        return ids

    def add_counts(self, ids: IdArray, increments: Float64Array) -> tuple[IdArray, Float32Array]:
        """Add [row_count, 2, target_count] `increments`. Return the rows' ids and old values."""
        is_touched = np.zeros(len(self.rows), np.bool_)
        if self._count_columns:
            flat_increments = increments.reshape(len(ids), self._count_columns)
            _sum_increments(ids, flat_increments, self._sums, is_touched)
        is_touched[: self._first_value_id] = False  # Padding and OOV rows have no counts.
        touched_ids = np.flatnonzero(is_touched).astype(np.int32)
        previous_rows = self.rows[touched_ids]
        columns = slice(self.rows.shape[1] - self._count_columns, None)
        counts = np.square(previous_rows[:, columns], dtype=np.float64) + self._sums[touched_ids]
        self.rows[touched_ids, columns] = np.sqrt(np.maximum(counts, 0))
        self._sums[touched_ids], self._is_changed[touched_ids] = 0, True
        return touched_ids, previous_rows

    def decay_counts(self, start_time: float, end_time: float, half_life: float) -> None:
        """Each row decays in steps at its own phase, so a short update changes few rows."""
        phases = np.arange(_DECAY_PHASE_COUNT) / _DECAY_PHASE_COUNT
        step_seconds = half_life / _DECAY_STEPS_PER_HALF_LIFE
        steps = np.floor(end_time / step_seconds - phases)
        steps -= np.floor(start_time / step_seconds - phases)
        factors = np.exp2(-steps / _DECAY_STEPS_PER_HALF_LIFE / 2)  # Square roots are stored.
        grid = np.arange(0, len(self.rows), _DECAY_PHASE_COUNT)[:, None] + np.flatnonzero(steps)
        ids, columns = grid[grid < len(self.rows)], slice(-self._count_columns, None)
        ids = ids[self.rows[ids, columns].any(axis=1)]
        self.rows[ids, columns] *= factors[ids % _DECAY_PHASE_COUNT, None].astype(np.float32)
        self._is_changed[ids] = True

    def take_delta(self) -> TableDelta:
        """Return the changes since the previous call."""
        ids = np.flatnonzero(self._is_changed).astype(np.int32)
        hashes, published = self._hashes[ids], self._published_hashes[ids]
        is_reassigned = hashes != published
        is_added, is_used = is_reassigned & (hashes != 0), ids < self._first_value_id
        row_ids = ids[is_used | (hashes != 0)]
        self._published_hashes[ids], self._is_changed[ids] = hashes, False
        expired_hashes = published[is_reassigned & (published != 0)]
        return TableDelta(
            row_ids, self.rows[row_ids], hashes[is_added], ids[is_added], expired_hashes
        )

    def _select_frequent(self, hashes: HashArray, counts: NDArray[np.intp]) -> BoolArray:
        """Once half of the budget is used, a value needs a second occurrence to be admitted."""
        if 2 * (self.learned_value_count + len(hashes)) <= self._max_value_count:
            return np.ones(len(hashes), np.bool_)
        slots, fingerprints = hashes >> np.uint64(64 - _SKETCH_BITS), hashes.astype(np.uint32)
        is_frequent: BoolArray = (counts > 1) | (self._sighted_hashes[slots] == fingerprints)
        self._sighted_hashes[slots] = fingerprints
        return is_frequent

    def _allocate_ids(self, count: int, time: float) -> IdArray:
        """Return up to `count` unused ids, after expiring idle values if the budget is used."""
        first_id = self._first_learned_id
        if (excess_count := self.learned_value_count + count - self._max_value_count) > 0:
            self._expire_values(
                max(excess_count, int(_EVICTION_FRACTION * self._max_value_count)), time
            )
        used_count = self.learned_value_count
        count = max(min(count, self._max_value_count - used_count), 0)
        if (missing_count := first_id + used_count + count - len(self.rows)) > 0:
            self._append_rows(missing_count + used_count // 2)
        return (first_id + np.flatnonzero(self._hashes[first_id:] == 0)[:count]).astype(np.int32)

    def _expire_values(self, count: int, time: float) -> None:
        """Delete the least recently used values; among equals, those with the lowest counts."""
        is_idle = (self._hashes != 0) & (self._last_used_times < time)
        ids = self._first_learned_id + np.flatnonzero(is_idle[self._first_learned_id :])
        totals = self.rows[ids, self.rows.shape[1] - self._count_columns :].sum(axis=1)
        ids = ids[np.lexsort((totals, self._last_used_times[ids]))[:count]]
        deleted_ids = np.full(len(ids), PADDING_ID, np.int32)
        self._entries = update_entries(self._entries, self._hashes[ids], deleted_ids)
        self._hashes[ids], self._is_changed[ids] = 0, True

    def _append_rows(self, count: int) -> None:
        self.rows, self._sums = (
            np.pad(self.rows, ((0, count), (0, 0))),
            np.pad(self._sums, ((0, count), (0, 0))),
        )
        self._hashes = np.pad(self._hashes, (0, count))
        self._published_hashes = np.pad(self._published_hashes, (0, count))
        self._last_used_times = np.pad(self._last_used_times, (0, count))
        self._is_changed = np.pad(self._is_changed, (0, count))
