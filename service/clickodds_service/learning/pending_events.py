"""Converts joined rows to the learner's events, and holds them until the next update."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from clickodds.arrays import BoolArray, Float64Array, Int64Array
from clickodds.errors import InputError
from clickodds.inference.scorer import Scorer
from clickodds.learning.corrections import compute_maturity, list_delayed_targets
from clickodds.learning.events import FinalLabels, LabelEvents
from clickodds.schema.log_columns import (
    LOGGED_SEQUENCE,
    LOGGED_STAGE,
    LOGGED_TIME,
    get_label_time_column,
)
from clickodds_service.learning.position import get_creation_time, get_training_cutoff
from clickodds_service.outcomes.messages import Stage
from clickodds_service.outcomes.reader import JoinedTable

MAX_PENDING_BYTES = 128 * 2**20
_MAX_INVALID_ROWS = 100


def _read_milliseconds(column: Any) -> Int64Array:
    times: Int64Array = column.cast(pa.int64()).fill_null(0).to_numpy()
    return times


class PendingEvents:
    """An impression counts as a negative at once, and its click later turns it into a positive."""

    def __init__(self, scorer: Scorer, label_window_seconds: float) -> None:
        self._label_window_seconds = label_window_seconds
        self._scorer, self._manifest = scorer, scorer.manifest
        target_count, dense_count = len(scorer.labels), scorer.manifest.inputs.dense_count
        sequences, hashes = np.empty(0, np.int64), np.empty((0, len(scorer.oov_ids)), np.uint64)
        dense = np.empty((0, dense_count), np.float32) if scorer.has_dense else None
        self._events = [LabelEvents(sequences, hashes, dense, np.empty((0, 2, target_count)))]
        self._final = [FinalLabels(sequences, np.empty((0, target_count), np.float32))]
        self.timely_counts: Float64Array = np.zeros(target_count)
        self.late_counts: Float64Array = np.zeros(target_count)
        self.event_count = self.invalid_count = self._size_bytes = 0

    @property
    def is_full(self) -> bool:
        return self._size_bytes >= MAX_PENDING_BYTES

    def concatenate(self) -> tuple[LabelEvents, FinalLabels]:
        self._events = [LabelEvents.concatenate(self._events)]
        final = FinalLabels.concatenate(self._final)
        self._final = [final.select(np.argsort(final.sequences, kind="stable"))]
        events = self._events[0]
        ages = np.full(len(events), self._label_window_seconds)
        maturity = compute_maturity(self._manifest, events.hashes, ages)
        return replace(events, maturity=maturity), self._final[0]

    def add_table(self, joined: JoinedTable) -> None:
        table = joined.table
        stages, sequences = table[LOGGED_STAGE].to_numpy(), table[LOGGED_SEQUENCE].to_numpy()
        labels = np.full((len(table), len(self._scorer.labels)), np.nan, np.float32)
        for index, label in enumerate(self._scorer.labels):
            if label in joined.labels:
                labels[:, index] = table[label].to_numpy()
        is_new, is_mature = self._find_new_rows(joined), stages == Stage.MATURE
        self._final.append(FinalLabels(sequences, labels).select(is_mature & is_new))
        positives = np.nan_to_num(labels).astype(np.float64)
        # The maturity accounts for these, so that a new campaign's rate is not underestimated.
        positives[
            (stages == Stage.LATE_POSITIVE)[:, None] & list_delayed_targets(self._manifest)
        ] = 0
        impressions = (stages == Stage.SHOWN)[:, None] & ~np.isnan(labels)
        increments = np.stack([impressions - positives, positives], axis=1)
        rows = np.flatnonzero(is_new & ~is_mature)
        rows = self._encode_rows(table, rows, sequences, increments)
        self.timely_counts += positives[rows[stages[rows] == Stage.POSITIVE]].sum(axis=0)
        self.late_counts += positives[rows[stages[rows] == Stage.LATE_POSITIVE]].sum(axis=0)
        self.event_count += len(rows)
        self._size_bytes += increments.nbytes + 8 * len(rows) * len(self._scorer.oov_ids)

    def _find_new_rows(self, joined: JoinedTable) -> BoolArray:
        """Exclude what the training log can have contained."""
        is_new = _read_milliseconds(joined.table[LOGGED_TIME]) > (
            get_training_cutoff(self._manifest) or -1
        )
        for label in joined.labels:
            label_times = _read_milliseconds(joined.table[get_label_time_column(label)])
            is_new |= label_times > get_creation_time(self._manifest)
        return is_new

    def _encode_rows(
        self, table: Any, rows: Int64Array, sequences: Int64Array, increments: Float64Array
    ) -> Int64Array:
        """Return the valid rows. One that an earlier version accepted may be invalid now."""
        encoder, row_count = self._scorer.input_encoder, len(rows)
        names = [name for name in encoder.schema.columns if name in table.schema.names]
        table = table.select([n for n in names if table[n].null_count < len(table)] or names)
        while len(rows):
            try:
                raw_batch = encoder.read_table(
                    table.take(rows) if len(rows) < len(table) else table
                )
                self._events.append(
                    LabelEvents.encode_rows(
                        self._scorer, raw_batch, sequences[rows], increments[rows]
                    )
                )
                break
            except InputError as error:
                is_isolated = error.row is not None and row_count - len(rows) < _MAX_INVALID_ROWS
                rows = np.delete(rows, error.row or 0) if is_isolated else rows[:0]
        self.invalid_count += row_count - len(rows)
        return rows
