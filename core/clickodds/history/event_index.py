"""A sorted index of events, in which a row's history is a window: a start and an end offset."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from clickodds.arrays import BoolArray, Float32Array, HashArray, IdArray, Int64Array
from clickodds.features.vocabulary import Vocabulary
from clickodds.history.events import EventBatch, EventReader
from clickodds.kernels.jit import kernel

PRESENCE_SIGNAL, AGE_SIGNAL, FIRST_FEEDBACK_SIGNAL = range(3)
"""Indices on the last axis of `signals`: the padding mask, the event's age, its feedback flags."""
_LOG_SECONDS_PER_YEAR = 17.0


@dataclass(frozen=True, slots=True)
class HistoryBatch:
    """Padded event sequences, most recent event first, with deduplicated items."""

    item_ids: IdArray
    """[distinct_item_count, item_slot_count]: embedding ids."""
    item_indices: Int64Array
    """[history_count, history_length]: indices into `item_ids`."""
    signals: Float32Array
    """[history_count, history_length, signal_count]"""


@kernel
def _bisect_left(users: HashArray, times: Int64Array, user: np.uint64, time: int) -> int:
    low, high = 0, len(users)
    while low < high:
        middle = (low + high) // 2
        if users[middle] < user or (users[middle] == user and times[middle] < time):
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def _fill_windows(
    users: HashArray,
    times: Int64Array,
    query_users: HashArray,
    query_times: Int64Array,
    windows: Int64Array,
) -> None:
    for row in range(len(windows)):
        windows[row, 0] = _bisect_left(users, times, query_users[row], -(2**63))
        windows[row, 1] = _bisect_left(users, times, query_users[row], query_times[row])


@kernel
def _rank_item(item_hashes: HashArray, missing_hashes: HashArray) -> tuple[int, np.uint64]:
    """The item with more features outranks the other, and their hashes break a tie."""
    present_count, hash_sum = 0, np.uint64(0)
    for slot in range(len(item_hashes)):
        present_count += item_hashes[slot] != missing_hashes[slot]
        hash_sum += item_hashes[slot]
    return present_count, hash_sum


@kernel
def _merge_duplicates(
    identities: tuple[HashArray, Int64Array, HashArray],
    flags: BoolArray,
    item_indices: Int64Array,
    item_hashes: HashArray,
    missing_hashes: HashArray,
    order: Int64Array,
) -> int:
    """Compact `order` in place to one event per identity, and return its length.

    That event gets every flag that one of its duplicates has.
    """
    users, times, items = identities
    count = 0
    for event in order:
        previous = order[max(count - 1, 0)]
        if not (
            count
            and users[previous] == users[event]
            and times[previous] == times[event]
            and items[previous] == items[event]
        ):
            order[count] = event
            count += 1
            continue
        for flag in range(flags.shape[1]):
            flags[event, flag] = flags[previous, flag] = flags[event, flag] or flags[previous, flag]
        previous_rank = _rank_item(item_hashes[item_indices[previous]], missing_hashes)
        if _rank_item(item_hashes[item_indices[event]], missing_hashes) >= previous_rank:
            order[count - 1] = event
    return count


@kernel
def _fill_sequences(
    times: Int64Array,
    flags: BoolArray,
    event_item_indices: Int64Array,
    windows: Int64Array,
    item_indices: Int64Array,
    signals: Float32Array,
) -> None:
    for row in range(len(windows)):
        latest = windows[row, 1] - 1
        for position in range(min(item_indices.shape[1], windows[row, 1] - windows[row, 0])):
            event = latest - position
            item_indices[row, position] = event_item_indices[event]
            signals[row, position, PRESENCE_SIGNAL] = 1
            # Relative to the latest event, so that no score depends on the server's clock.
            age_seconds = (times[latest] - times[event]) / 1000
            signals[row, position, AGE_SIGNAL] = np.log1p(age_seconds) / _LOG_SECONDS_PER_YEAR
            for flag in range(flags.shape[1]):
                signals[row, position, FIRST_FEEDBACK_SIGNAL + flag] = flags[event, flag]


def _deduplicate_rows(hashes: HashArray) -> tuple[HashArray, Int64Array]:
    """Return the distinct rows and the inverse indices. A row's hash sum identifies it."""
    _, first_rows, inverse = np.unique(hashes.sum(axis=1), return_index=True, return_inverse=True)
    return hashes[first_rows], inverse


class EventIndex:
    """Events sorted by user, time and item hash.

    The history stores use the same order, so the arrival order never affects a score. Duplicates
    (same user, time and item) are merged: a flag is set if any of them sets it.
    """

    def __init__(
        self, batches: Iterable[EventBatch], reader: EventReader, vocabulary: Vocabulary
    ) -> None:
        encoder, slots = reader.encoder, reader.feature_slots
        # Padding uses item 0, whose features are all missing.
        feature_chunks, item_offset = [encoder.missing_hashes[None, slots]], 1
        no_hashes, no_integers = np.empty(0, np.uint64), np.empty(0, np.int64)
        no_flags = np.empty((0, len(reader.interaction_schema.feedback)), bool)
        chunks = [(no_hashes, no_integers, no_hashes, no_flags, no_integers)]
        for events in batches:
            distinct, inverse = _deduplicate_rows(events.features)
            feature_chunks.append(distinct)
            chunks.append(
                (events.users, events.times, events.items, events.flags, inverse + item_offset)
            )
            item_offset += len(distinct)
        users, times, items, flags, item_indices = map(np.concatenate, zip(*chunks, strict=True))
        item_hashes = np.concatenate(feature_chunks)
        if len(feature_chunks) > 2:
            item_hashes, inverse = _deduplicate_rows(item_hashes)
            item_indices = inverse[item_indices]
        self.item_ids: IdArray = vocabulary.lookup_ids(item_hashes, encoder.oov_ids[slots])

        order = np.lexsort((items, times, users))
        event_count = _merge_duplicates(
            (users, times, items), flags, item_indices, item_hashes, feature_chunks[0][0], order
        )
        self.order: Int64Array = order[:event_count]
        """For each indexed event, its position in the input."""
        self._users, self._times = users[self.order], times[self.order]
        self.flags, self._item_indices = flags[self.order], item_indices[self.order]

    def find_windows(self, users: HashArray, times: Int64Array) -> Int64Array:
        """Return [row_count, 2] offsets of each user's events strictly before the row's time."""
        windows = np.empty((len(users), 2), np.int64)
        _fill_windows(self._users, self._times, users, times, windows)
        return windows

    def gather_histories(self, windows: Int64Array, length: int) -> HistoryBatch:
        """Return the last `length` events of each window."""
        indices = np.zeros((len(windows), length), np.int64)
        signal_count = FIRST_FEEDBACK_SIGNAL + self.flags.shape[1]
        signals = np.zeros((*indices.shape, signal_count), np.float32)
        _fill_sequences(self._times, self.flags, self._item_indices, windows, indices, signals)
        if len(self.item_ids) > 8 * indices.size:
            used_items, indices = np.unique(indices, return_inverse=True)
            return HistoryBatch(self.item_ids[used_items], indices, signals)
        is_used = np.zeros(len(self.item_ids), np.bool_)  # Faster than sorting for few items.
        is_used[indices] = True
        return HistoryBatch(self.item_ids[is_used], (np.cumsum(is_used) - 1)[indices], signals)
