"""Finds the rows of a warm start's log that the parent version or its ancestors have learned."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from clickodds.arrays import BoolArray, HashArray, Int64Array
from clickodds_training.data.learned_rows import REPEATED, SINGLE_POSITIVE, LearnedRows
from clickodds_training.preprocessing.encoding.spill import RowMetadata, SpilledLog
from clickodds_training.preprocessing.observations.row_hashes import (
    SEQUENCE_LENGTH,
    SequenceHasher,
    hash_rows,
)
from clickodds_training.preprocessing.planning.feature_plan import FeaturePlan

# A new impression can have the feature values of a learned row, but only a copy of that row
# reliably has its label too. These bound the Dice coefficient of the two labels, and its support.
_MIN_LABEL_AGREEMENT, _MIN_AGREEING_POSITIVES = 0.8, 3


@dataclass(frozen=True)
class _OverlapDetector:
    spilled: SpilledLog
    plan: FeaturePlan
    record: LearnedRows

    def _iterate_chunks(self) -> Iterator[tuple[Int64Array, HashArray, RowMetadata]]:
        for chunk in self.spilled.iterate_chunks():
            row_hashes = hash_rows(self.plan.schema, self.spilled.read_hashes(chunk))
            yield np.arange(chunk.start, chunk.stop), row_hashes, self.spilled.read_metadata(chunk)

    def find_repeated_ranges(self) -> Int64Array:
        """Return the sorted boundaries (start, stop, start, ...) of learned sequences of rows.

        A range extends to the nearest sampled sequences that were not learned.
        """
        hasher, sketch = SequenceHasher(), self.record.sequences
        starts, stops, previous_end, was_learned = [], [], -1, False
        for indices, row_hashes, metadata in self._iterate_chunks():
            mask = metadata["weight"] > 0
            labels, weights = metadata["label"][mask], metadata["weight"][mask]
            hashes = hasher.hash_sequences(row_hashes[mask], labels, weights)
            is_sampled = sketch.get_sampled_mask(hashes)
            ends = np.append(previous_end, indices[mask][is_sampled])
            is_learned = np.append(was_learned, sketch.lookup_states(hashes[is_sampled]) >= 0)
            starts += (ends[:-1][is_learned[1:] > is_learned[:-1]] + 2 - SEQUENCE_LENGTH).tolist()
            stops += ends[1:][is_learned[1:] < is_learned[:-1]].tolist()
            previous_end, was_learned = ends[-1], is_learned[-1]
        stops += [self.spilled.row_count] * int(was_learned)
        boundaries: Int64Array = np.array([starts, stops], np.int64).T.ravel()
        # A sequence at the start of a log is padded, so a single equal row would match it.
        if len(boundaries) and boundaries[1] < min(SEQUENCE_LENGTH, self.spilled.row_count):
            boundaries = boundaries[2:]
        return np.maximum.accumulate(boundaries)

    def iterate_matches(
        self, boundaries: Int64Array
    ) -> Iterator[tuple[RowMetadata, BoolArray, BoolArray, Int64Array]]:
        """Yield metadata, the masks of rows in a range and of unsampled rows, and row states."""
        record = self.record
        for indices, row_hashes, metadata in self._iterate_chunks():
            may_be_learned = metadata["weight"] > 0
            if record.time_column == self.plan.time:
                may_be_learned &= metadata["time"] <= record.latest_time
            in_range = may_be_learned & (np.searchsorted(boundaries, indices, "right") % 2 == 1)
            may_be_learned &= ~in_range
            is_unsampled = may_be_learned & ~record.rows.get_sampled_mask(row_hashes)
            states = np.where(may_be_learned, record.rows.lookup_states(row_hashes), -1)
            yield metadata, in_range, is_unsampled, states

    def has_reordered_rows(self, boundaries: Int64Array) -> bool:
        """Return whether the rows outside the ranges that match a learned row are copies of it."""
        agreeing_count = positive_count = 0
        for metadata, _, _, states in self.iterate_matches(boundaries):
            is_positive = (metadata["label"] > 0) & (states >= 0) & (states != REPEATED)
            was_positive = states == SINGLE_POSITIVE
            agreeing_count += int(np.count_nonzero(is_positive & was_positive))
            positive_count += int(np.count_nonzero(is_positive) + np.count_nonzero(was_positive))
        min_count = max(_MIN_AGREEING_POSITIVES, _MIN_LABEL_AGREEMENT * positive_count / 2)
        return agreeing_count >= min_count


def mark_learned_rows(spilled: SpilledLog, plan: FeaturePlan, record: LearnedRows) -> SpilledLog:
    """Return a view in which each row that may have been learned has `learned` set.

    A row that was certainly learned also gets the weight 0, since repeating it would overfit.
    """
    detector = _OverlapDetector(spilled, plan, record)
    if 0 in plan.label_times and record.time_column == plan.time:
        # Late positives change the labels of learned rows, and matching would keep just those.
        boundaries = np.array([0, spilled.row_count])
    else:
        boundaries = detector.find_repeated_ranges()
    has_reordered_rows = detector.has_reordered_rows(boundaries)

    def iterate_metadata() -> Iterator[RowMetadata]:
        for metadata, is_copy, is_unsampled, states in detector.iterate_matches(boundaries):
            metadata["learned"] = is_copy
            if has_reordered_rows:
                metadata["learned"] |= is_unsampled | (states >= 0)
                is_copy |= (states >= 0) & (states != REPEATED)
            for name in ("weight", "log_weight", "count"):
                metadata[name][is_copy] = 0
            yield metadata

    return spilled.replace_metadata(iterate_metadata())
