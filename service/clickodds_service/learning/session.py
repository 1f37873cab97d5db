"""Learns from the joined stream, for as long as the live version is the one that it published."""

import math
import time

import numpy as np

from clickodds.learning.guard import RateAnomalyError
from clickodds.learning.learner import OnlineLearner
from clickodds.learning.state import LearnerOptions, TrainerFactory
from clickodds_service.learning.pending_events import PendingEvents
from clickodds_service.learning.position import StreamPosition
from clickodds_service.learning.status import LearnerStatus
from clickodds_service.outcomes.messages import Stage
from clickodds_service.outcomes.reader import parse_cursor, read_joined_rows
from clickodds_service.outcomes.stores.interface import OutcomeStore, get_time_id
from clickodds_service.rollout.delta_publisher import DeltaPublisher
from clickodds_service.settings import Settings

GUARD_PREFIX = "guard: "
"""Starts the reason of a pause during which events are discarded."""
_MAX_ELAPSED_SECONDS = 3600
"""A longer gap without events must not decay the counts to nothing."""


class LearningSession:
    """After any exception, discard the object: it may be ahead of the live version."""

    def __init__(
        self,
        publisher: DeltaPublisher,
        store: OutcomeStore,
        settings: Settings,
        status: LearnerStatus,
        create_trainer: TrainerFactory | None,
    ) -> None:
        self._publisher, self._store, self._status = publisher, store, status
        self._interval_seconds = settings.update_interval_seconds
        self._label_window_seconds = settings.label_window_seconds
        bundle = publisher.open_live_bundle()
        options = LearnerOptions(
            settings.max_learned_values, settings.max_rate_ratio, settings.label_window_seconds
        )
        self._learner = learner = OnlineLearner(bundle, options, create_trainer)
        self._position = position = StreamPosition.load(store)
        position.move_to_version(bundle.manifest, learner.state.stream_cursor)
        position.save(store)
        if position.cursor != learner.state.stream_cursor:
            learner.state.rate_totals = np.zeros_like(learner.state.rate_totals).tolist()
        self._read_cursor, self._next_update_time = position.cursor, 0.0
        self._clear_pending()
        events, final = self._pending.concatenate()
        learner.learn_events(events, final, 0)  # Compiles the kernels.
        status.version, status.gradient_steps = bundle.manifest.version, bool(learner.trainer)
        status.learned_values = learner.table.learned_value_count
        status.state, status.reason = "learning", None

    def run_step(self) -> None:
        """Read the new events, and publish an update if one is due."""
        self._publisher.check_can_publish()
        self._read_events()
        is_due = self._pending.is_full or time.monotonic() >= self._next_update_time
        if self._oldest_id and is_due:
            self._next_update_time = time.monotonic() + self._interval_seconds
            self._learn_pending()
        lag_microseconds = get_time_id() - self._oldest_id if self._oldest_id else 0
        self._status.lag_seconds = max(lag_microseconds, 0) / 1e6

    def _clear_pending(self) -> None:
        self._pending = PendingEvents(self._learner.scorer, self._label_window_seconds)
        self._oldest_id = self._lost_count = 0
        self._held_sequence = math.inf

    def _read_events(self) -> None:
        end_id = get_time_id()
        while not self._pending.is_full and parse_cursor(self._read_cursor)[0] < end_id:
            batch = read_joined_rows(self._store, self._read_cursor)
            if batch.cursor == self._read_cursor:
                return
            for table in batch.tables:
                self._pending.add_table(table)
            self._read_cursor = batch.cursor
            self._oldest_id = self._oldest_id or parse_cursor(batch.cursor)[0]
            self._lost_count += batch.skipped_count

    def _learn_pending(self) -> None:
        learner, pending, status = self._learner, self._pending, self._status
        events, final = pending.concatenate()
        # An impression is evidence of a non-click only while other clicks are arriving.
        if len(events) and not (len(final) or events.increments[:, 1].any() or pending.is_full):
            status.state, status.reason = "waiting", "no click yet, and the label window is open"
            return
        start_id = parse_cursor(self._position.cursor)[0] or self._oldest_id
        elapsed_seconds = (parse_cursor(self._read_cursor)[0] - start_id) / 1e6
        rejected_gradient_count = learner.rejected_gradient_count
        try:
            is_accepted = learner.learn_events(
                events, final, min(elapsed_seconds, _MAX_ELAPSED_SECONDS)
            )
        except RateAnomalyError as error:
            has_matured = final.sequences.max(initial=-1) >= self._held_sequence
            if has_matured or pending.is_full or not error.is_low:
                self._publisher.pause_learning(f"{GUARD_PREFIX}{error}")
            self._held_sequence = min(self._held_sequence, int(events.sequences.max(initial=0)))
            status.state, status.reason = "waiting", str(error)
            return
        if is_accepted:
            learner.record_delays(pending.timely_counts, pending.late_counts)
            self._publish_update()
        else:
            status.updates["rejected"] += 1
        status.updates["gradient_rejected"] += (
            learner.rejected_gradient_count - rejected_gradient_count
        )
        status.events["learned" if is_accepted else "rejected"] += pending.event_count
        status.events["invalid"] += pending.invalid_count
        status.events["lost"] += self._lost_count
        status.state, status.reason = "learning", "; ".join(learner.skipped_labels) or None
        self._position.cursor = self._read_cursor
        self._position.save(self._store)
        self._clear_pending()

    def _publish_update(self) -> None:
        learner, status = self._learner, self._status
        learner.state.stream_cursor = self._read_cursor
        update = learner.take_update()
        if self._pending.event_count or len(update.table.row_ids) or update.files:
            status.version = self._publisher.publish_update(update).version
            status.learned_values = learner.table.learned_value_count
            status.updates["published"] += 1


def skip_events(store: OutcomeStore) -> int:
    """Move the position to the end of the stream. Return the number of skipped events."""
    position, skipped_count, end_id = StreamPosition.load(store), 0, get_time_id()
    while parse_cursor(position.cursor)[0] < end_id:
        batch = read_joined_rows(store, position.cursor, set(Stage) - {Stage.MATURE})
        if batch.cursor == position.cursor:
            break
        skipped_count += sum(len(each.table) for each in batch.tables)
        position.cursor = position.replay_cursor = batch.cursor
        position.save(store)
    return skipped_count
