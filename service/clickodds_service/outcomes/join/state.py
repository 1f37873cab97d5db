"""The join logic. Planning computes an entry, and only applying a committed entry changes state."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clickodds.arrays import BoolArray, Float32Array, HashArray, Int64Array
from clickodds_service.outcomes.messages import (
    EVENT_DTYPE,
    NO_LABEL,
    SIGNAL_DTYPE,
    JoinEntry,
    OutcomeBatch,
    Stage,
)
from clickodds_service.outcomes.rows.block import RowBlock, concatenate_records
from clickodds_service.outcomes.rows.buffer import RowBuffer, SlidingArray
from clickodds_service.outcomes.rows.kernels import RecordArray

MAX_WAITING_SIGNALS = 200_000
_AMBIGUOUS_POSITION = -1


def _find_first_occurrences(values: NDArray[Any], mask: BoolArray) -> Int64Array:
    """Among the masked elements, return the index of each distinct value's first occurrence."""
    indices = np.flatnonzero(mask)
    return np.sort(indices[np.unique(values[indices], return_index=True)[1]])


def _search_keys(known_keys: HashArray, keys: HashArray) -> Int64Array:
    """Return the index of each of `keys` in `known_keys`, or -1."""
    if not len(known_keys):
        return np.full(len(keys), -1)
    order = np.argsort(known_keys, kind="stable")
    indices = order[np.searchsorted(known_keys[order], keys).clip(max=len(order) - 1)]
    return np.where(known_keys[indices] == keys, indices, -1)


def _build_events(sequences: Int64Array, shown_times: NDArray[Any], stages: Any) -> RecordArray:
    events = np.empty(len(sequences), EVENT_DTYPE)
    events["sequence"], events["shown_time"], events["stage"] = sequences, shown_times, stages
    return events


def _create_missing_delays(count: int) -> Float32Array:
    return np.full(count, np.nan, np.float32)


class JoinState:
    """The scored rows, the shown rows with their labels, and the outcomes that have no row yet."""

    def __init__(self, first_sequence: int) -> None:
        self.scored = RowBuffer()
        self.waiting_signals = np.empty(0, SIGNAL_DTYPE)
        self._reset_shown_rows(first_sequence)

    def _reset_shown_rows(self, first_sequence: int) -> None:
        self._shown = RowBuffer(first_sequence)
        self.shown_times = SlidingArray(np.float64, first_sequence)
        self._delays: dict[int, SlidingArray] = {}

    def add_scored_rows(self, block: RowBlock) -> None:
        """A row replaces an earlier request's row with its key. Within a request, neither wins."""
        start = self.scored.rows.end
        previous_sequences = self.scored.append_block(block)
        repeated = np.flatnonzero(previous_sequences >= 0)
        rows, previous = block.rows[repeated], self.scored.get_rows(previous_sequences[repeated])
        is_ambiguous = (rows["time"] == previous["time"]) & (
            rows["position"] != previous["position"]
        )
        indices = start - self.scored.rows.start + repeated[is_ambiguous]
        self.scored.rows.values["position"][indices] = _AMBIGUOUS_POSITION

    def plan_join(
        self, batch: OutcomeBatch, mature_sequence: int, expiry_time: float
    ) -> tuple[JoinEntry, Counter[str]]:
        """Match the waiting and the new signals, and count what becomes of their outcomes.

        Args:
            expiry_time: An unmatched signal from before this time no longer waits.
        """
        signals = concatenate_records([self.waiting_signals, batch.signals])
        keys, serials = signals["key"], signals["serial"]
        sequences = self._shown.find_keys(keys)
        scored_sequences = np.where(sequences < 0, self.scored.find_keys(keys), -1)
        is_scored = scored_sequences >= 0
        is_ambiguous = is_scored.copy()
        positions = self.scored.get_rows(scored_sequences[is_scored])["position"]
        is_ambiguous[is_scored] = positions == _AMBIGUOUS_POSITION
        is_scored &= ~is_ambiguous
        # The scored row is preferred to the outcome's fields, because it has the probabilities.
        field_rows = _search_keys(batch.block.rows["key"], keys)
        from_scored = _find_first_occurrences(keys, is_scored)
        from_fields = _find_first_occurrences(
            keys, (sequences < 0) & ~is_scored & (field_rows >= 0)
        )
        new_rows = RowBlock.concatenate(
            [
                self.scored.take_rows(scored_sequences[from_scored]),
                batch.block.take_rows(field_rows[from_fields]),
            ]
        )
        first_signals = np.concatenate([from_scored, from_fields])
        new_rows = new_rows.take_rows(np.argsort(first_signals))
        first_signals.sort()
        new_indices = _search_keys(new_rows.rows["key"], keys)
        sequences = np.where(new_indices >= 0, self.shown_times.end + new_indices, sequences)

        entry, positive_signals = self._plan_events(
            signals, sequences, new_rows, signals["time"][first_signals], mature_sequence
        )
        is_matched = sequences >= 0
        is_waiting = ~is_matched & (signals["time"] >= expiry_time)
        if is_waiting.sum() > MAX_WAITING_SIGNALS:
            is_waiting &= serials > serials[is_waiting][-MAX_WAITING_SIGNALS - 1]
        is_old = np.arange(len(signals)) < len(self.waiting_signals)
        entry.waiting_signals = signals[is_waiting & ~is_old]
        entry.resolved_serials = np.unique(serials[~is_waiting & is_old])
        joined_count = len(np.union1d(serials[first_signals], serials[positive_signals]))
        is_dropped = ~is_matched & ~is_waiting
        counts = Counter(
            joined=joined_count,
            duplicate=len(np.unique(serials[is_matched])) - joined_count,
            ambiguous=len(np.unique(serials[is_dropped & is_ambiguous])),
            unmatched=len(np.unique(serials[is_dropped & ~is_ambiguous])),
        )
        return entry, counts

    def _plan_events(
        self,
        signals: RecordArray,
        sequences: Int64Array,
        new_rows: RowBlock,
        new_times: NDArray[Any],
        mature_sequence: int,
    ) -> tuple[JoinEntry, Int64Array]:
        """Release the new rows and the new positives. Also return those positives' signals."""
        start, end = self.shown_times.start, self.shown_times.end
        # Rows mature in sequence order, so their times must not decrease.
        latest_time = self.shown_times.values[-1:].max(initial=0)
        new_times = np.maximum.accumulate(np.maximum(new_times, latest_time))
        signals_by_label = {}
        for label in set(np.unique(signals["label"]).tolist()) - {NO_LABEL}:
            is_new = (signals["label"] == label) & (sequences >= 0)
            was_shown = is_new & (sequences < end)
            is_new[was_shown] = np.isnan(
                self._get_delays(label).values[sequences[was_shown] - start]
            )
            signals_by_label[label] = _find_first_occurrences(sequences, is_new)
        positive_signals = np.concatenate([np.empty(0, np.int64), *signals_by_label.values()])
        positives = np.unique(sequences[positive_signals])
        old, new = positives[positives < end], positives[positives >= end] - end
        shown_times = np.concatenate([self.shown_times.values[old - start], new_times[new]])
        stages = np.where(positives < mature_sequence, Stage.LATE_POSITIVE, Stage.POSITIVE)
        events = [
            _build_events(end + np.arange(len(new_rows)), new_times, Stage.SHOWN),
            _build_events(positives, shown_times, stages),
        ]
        blocks = [new_rows, self._shown.take_rows(old), new_rows.take_rows(new)]
        entry = JoinEntry(0, concatenate_records(events), RowBlock.concatenate(blocks))
        for label, indices in signals_by_label.items():
            rows = np.searchsorted(positives, sequences[indices])
            delays = entry.delays[label] = _create_missing_delays(len(entry.events))
            delays[len(new_rows) + rows] = (signals["time"][indices] - shown_times[rows]).clip(0)
        return entry, positive_signals

    def plan_maturity(self, start: int, end: int) -> JoinEntry:
        """Release the shown rows with sequence numbers from `start` to `end` with their labels."""
        sequences, offset = np.arange(start, end), self.shown_times.start
        events = _build_events(sequences, self.shown_times.values[sequences - offset], Stage.MATURE)
        delays = {label: each.values[sequences - offset] for label, each in self._delays.items()}
        return JoinEntry(0, events, self._shown.take_rows(sequences), delays)

    def apply_entry(self, entry: JoinEntry) -> None:
        events = entry.events
        if len(shown := np.flatnonzero(events["stage"] == Stage.SHOWN)):
            if (sequence := int(events["sequence"][shown[0]])) != self.shown_times.end:
                self._reset_shown_rows(sequence)  # The first shown rows of a replay.
            self._shown.append_block(entry.block.take_rows(shown))
            self.shown_times.append_values(events["shown_time"][shown])
            for delays in self._delays.values():
                delays.append_values(_create_missing_delays(len(shown)))
        indices = events["sequence"] - self.shown_times.start
        for label, values in entry.delays.items():
            is_positive = ~np.isnan(values) & (indices >= 0)
            self._get_delays(label).values[indices[is_positive]] = values[is_positive]
        if len(entry.resolved_serials) or len(entry.waiting_signals):
            is_resolved = np.isin(self.waiting_signals["serial"], entry.resolved_serials)
            retained = self.waiting_signals[~is_resolved]
            self.waiting_signals = concatenate_records([retained, entry.waiting_signals])

    def drop_shown_rows(self, before_sequence: int) -> None:
        self._shown.drop_before(before_sequence)
        for queue in (self.shown_times, *self._delays.values()):
            queue.drop_before(before_sequence)

    def _get_delays(self, label: int) -> SlidingArray:
        if label not in self._delays:
            self._delays[label] = delays = SlidingArray(np.float32, self.shown_times.start)
            delays.append_values(_create_missing_delays(len(self.shown_times.values)))
        return self._delays[label]
