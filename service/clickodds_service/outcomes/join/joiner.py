"""Runs the join over an `OutcomeStore`, exactly once per outcome.

Each step commits its result, the checkpoint and the removal of its input in one transaction, on
the condition that the checkpoint is unchanged. A crash therefore loses and repeats nothing, and a
process that has lost its lease cannot commit over its successor.
"""

import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from clickodds.errors import ConflictError
from clickodds_service.outcomes.join.quality import QualityWindow
from clickodds_service.outcomes.join.state import JoinState
from clickodds_service.outcomes.messages import (
    SIGNAL_DTYPE,
    Checkpoint,
    JoinEntry,
    OutcomeBatch,
    Stage,
    decode_message,
    encode_message,
)
from clickodds_service.outcomes.rows.block import RowBlock, concatenate_records
from clickodds_service.outcomes.status import JOIN_RESULTS, RELEASE_RESULTS, JoinStatus
from clickodds_service.outcomes.stores.interface import (
    Entry,
    OutcomeStore,
    get_time_id,
    iterate_entries,
)
from clickodds_service.settings import Settings

_MATURITY_CHUNK_SIZE = 16_384


class _RetainedEntry(NamedTuple):
    id: int
    size_bytes: int
    end_sequence: int
    """The sequence number after its last SHOWN event, or 0."""
    waiting_time: float
    """The time of the last signal that began to wait in it, or 0."""


class Joiner:
    """After any exception, discard the object: its state may differ from the store's."""

    def __init__(self, store: OutcomeStore, settings: Settings) -> None:
        """Rebuild the state from the store."""
        self._store, self._settings = store, settings
        self._stored_checkpoint = store.read_value("checkpoint")
        self._checkpoint = Checkpoint.decode(self._stored_checkpoint)
        self._state = JoinState(self._checkpoint.next_sequence)
        self._quality = QualityWindow(
            settings.quality_window_seconds, settings.label_window_seconds
        )
        self._retained: deque[_RetainedEntry] = deque()
        self._retained_bytes = self._last_scored_id = 0
        self._scored_ends: deque[tuple[int, int]] = deque()
        """Each scored entry's id, and the sequence number after its last row."""
        while entries := store.read_entries(
            "joined", self._retained[-1].id if self._retained else 0
        ):
            for stored in entries:
                self._apply_entry(decode_message(stored.payload, JoinEntry), stored)

    def join_outcomes(self, entries: Sequence[Entry], now: float) -> None:
        """Process the result of `claim_outcomes`, and release the rows whose window has closed.

        Args:
            now: A time before `claim_outcomes` was called.
        """
        if self._store.read_value("checkpoint") != self._stored_checkpoint:
            raise ConflictError("the join's checkpoint was changed by another process")
        self._load_scored_rows()
        self._commit_outcomes(entries, now - self._settings.outcome_wait_seconds)
        # A click that is still in the backlog arrived in time, so its row must not mature yet.
        if first_id := self._store.get_extent("outcomes").first_id:
            now = min(now, first_id / 1e6)
        shown_times = self._state.shown_times
        closed_count = shown_times.values.searchsorted(now - self._settings.label_window_seconds)
        self._commit_maturity(shown_times.start + int(closed_count), is_early=False)

    def select_expired_entries(self) -> int:
        """Release everything that the entries beyond the size and time limits hold.

        Returns:
            The `before_id` for `trim_entries`, or 0 if no entry has expired.
        """
        settings = self._settings
        retention = max(settings.attribution_window_seconds, settings.outcome_wait_seconds)
        oldest_id = get_time_id(max(retention, 2 * settings.label_window_seconds))
        excess_bytes = self._retained_bytes - settings.outcome_buffer_bytes
        before_id, end_sequence, waiting_time = 0, 0, 0.0
        for entry in self._retained:
            if excess_bytes <= 0 and entry.id >= oldest_id:
                break
            before_id, excess_bytes = entry.id + 1, excess_bytes - entry.size_bytes
            end_sequence = max(end_sequence, entry.end_sequence)
            waiting_time = max(waiting_time, entry.waiting_time)
        if waiting_time:
            self._commit_outcomes([], float(np.nextafter(waiting_time, np.inf)))
        self._commit_maturity(end_sequence, is_early=True)
        return before_id

    def trim_entries(self, before_id: int) -> None:
        self._store.trim_stream("joined", before_id)
        while self._retained and self._retained[0].id < before_id:
            entry = self._retained.popleft()
            self._retained_bytes -= entry.size_bytes
            self._state.drop_shown_rows(entry.end_sequence)

    def compute_status(self) -> JoinStatus:
        counts = self._checkpoint.counts
        return JoinStatus(
            outcomes={name: counts.get(name, 0) for name in JOIN_RESULTS},
            rows={name: counts.get(name, 0) for name in RELEASE_RESULTS},
            waiting_outcomes=len(np.unique(self._state.waiting_signals["serial"])),
            quality=self._quality.compute_quality(time.time()),
        )

    def _load_scored_rows(self) -> None:
        """Mirror the scored stream, which the workers limit in size and age."""
        scored = self._state.scored
        for entry in iterate_entries(self._store, "scored", self._last_scored_id):
            self._state.add_scored_rows(decode_message(entry.payload, RowBlock))
            self._scored_ends.append((entry.id, scored.rows.end))
            self._last_scored_id = entry.id
        first_id = self._store.get_extent("scored").first_id or self._last_scored_id + 1
        while self._scored_ends and self._scored_ends[0][0] < first_id:
            scored.drop_before(self._scored_ends.popleft()[1])

    def _commit_outcomes(self, entries: Sequence[Entry], expiry_time: float) -> None:
        if not entries and not len(self._state.waiting_signals):
            return
        batches = [
            batch
            for entry in entries
            for batch in decode_message(entry.payload, list[OutcomeBatch])
        ]
        checkpoint = self._checkpoint
        for batch in batches:
            batch.signals["serial"] += checkpoint.outcome_count
            checkpoint.outcome_count = int(batch.signals["serial"][-1]) + 1
        merged = OutcomeBatch(
            concatenate_records([np.empty(0, SIGNAL_DTYPE), *(batch.signals for batch in batches)]),
            RowBlock.concatenate([batch.block for batch in batches if len(batch.block)]),
        )
        entry, counts = self._state.plan_join(merged, checkpoint.mature_sequence, expiry_time)
        if entries or len(entry.resolved_serials):
            self._commit_entry(entry, counts, [each.id for each in entries])

    def _commit_maturity(self, end_sequence: int, is_early: bool) -> None:
        while (start := self._checkpoint.mature_sequence) < end_sequence:
            end = self._checkpoint.mature_sequence = min(start + _MATURITY_CHUNK_SIZE, end_sequence)
            counts = Counter(closed_early=is_early * (end - start))
            self._commit_entry(self._state.plan_maturity(start, end), counts, [])

    def _commit_entry(self, entry: JoinEntry, counts: Counter[str], outcome_ids: list[int]) -> None:
        checkpoint = self._checkpoint
        stage_counts = np.bincount(entry.events["stage"], minlength=len(Stage)).tolist()
        counts.update({stage.name.lower(): stage_counts[stage] for stage in Stage})
        counts.update(checkpoint.counts)
        entry.first_event, checkpoint.counts = checkpoint.event_count, dict(counts)
        checkpoint.event_count += len(entry.events)
        checkpoint.next_sequence += stage_counts[Stage.SHOWN]
        encoded_checkpoint, payload = msgspec.msgpack.encode(checkpoint), encode_message(entry)
        previous = self._stored_checkpoint
        entry_id = self._store.commit_join(previous, encoded_checkpoint, payload, outcome_ids)
        if entry_id is None:
            raise ConflictError("the join's checkpoint was changed by another process")
        self._stored_checkpoint = encoded_checkpoint
        self._apply_entry(entry, Entry(entry_id, payload))

    def _apply_entry(self, entry: JoinEntry, stored: Entry) -> None:
        self._state.apply_entry(entry)
        self._quality.add_entry(entry)
        shown_sequences = entry.events["sequence"][entry.events["stage"] == Stage.SHOWN]
        end_sequence = int(shown_sequences.max(initial=-1)) + 1
        waiting_time = float(entry.waiting_signals["time"].max(initial=0))
        size_bytes = len(stored.payload)
        self._retained.append(_RetainedEntry(stored.id, size_bytes, end_sequence, waiting_time))
        self._retained_bytes += size_bytes
