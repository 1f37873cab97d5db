"""A bounded sample of impressions that wait for their final labels and then for a gradient step."""

from collections import deque
from dataclasses import replace

import numpy as np

from clickodds.arrays import Int64Array
from clickodds.learning.events import FinalLabels, LabelEvents, compute_increments

ROWS_PER_SECOND = 2000
MAX_SAMPLE_BYTES = 128 * 2**20


class GradientSample:
    """It is not stored, so a restart skips the gradient steps of one label window."""

    def __init__(self, row_bytes: int, label_window_seconds: float) -> None:
        self._capacity = MAX_SAMPLE_BYTES // row_bytes
        self._rate = min(ROWS_PER_SECOND, self._capacity / max(label_window_seconds, 1))
        self._waiting: deque[LabelEvents] = deque()
        self._labeled: list[LabelEvents] = []

    def get_row_limit(self, elapsed_seconds: float) -> int:
        """Return how many of the impressions of `elapsed_seconds` may be added."""
        free_count = self._capacity - sum(map(len, self._waiting))
        return max(min(int(self._rate * max(elapsed_seconds, 1)), free_count), 0)

    def add_rows(self, rows: LabelEvents) -> None:
        if len(rows):
            self._waiting.append(rows.select(np.argsort(rows.sequences)))

    def assign_labels(self, final: FinalLabels) -> None:
        while len(final) and self._waiting and self._waiting[0].sequences[0] <= final.sequences[-1]:
            rows = self._waiting.popleft()
            closed_count = int(rows.sequences.searchsorted(final.sequences[-1], "right"))
            if closed_count < len(rows):
                self._waiting.appendleft(rows.select(slice(closed_count, None)))
            rows = rows.select(slice(closed_count))
            indices = final.sequences.searchsorted(rows.sequences)
            is_found = final.sequences[indices] == rows.sequences
            rows, labels = rows.select(is_found), final.labels[indices[is_found]]
            self._labeled.append(replace(rows, increments=compute_increments(labels, rows.weights)))

    def take_labeled_rows(self, excluded_sequences: Int64Array) -> LabelEvents | None:
        """The excluded rows are returned by the next call."""
        if not self._labeled:
            return None
        rows = LabelEvents.concatenate(self._labeled)
        is_excluded = np.isin(rows.sequences, excluded_sequences)
        self._labeled = [rows.select(is_excluded)] if is_excluded.any() else []
        return None if is_excluded.all() else rows.select(~is_excluded)
