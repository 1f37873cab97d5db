"""The train/validation split, time-based or stratified, and negative downsampling."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from clickodds.arrays import BoolArray, ByteArray, Float64Array, Int64Array
from clickodds.errors import InputError
from clickodds.kernels.timestamps import MISSING_TIMESTAMP
from clickodds_training.config.data_settings import DataSettings
from clickodds_training.preprocessing.encoding.spill import RowMetadata, SpilledLog

TRAIN, VALIDATION, DROPPED = range(3)
MIN_ROWS, MIN_ROWS_PER_CLASS = 50, 3

# Increments of two Weyl sequences: the fractional parts of the golden ratio and of sqrt(2).
# Such a sequence is equidistributed, and cannot alias with a periodic pattern in the log.
_SPLIT_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_DOWNSAMPLING_INCREMENT = np.uint64(0x6A09E667F3BCC909)
_TIME_SAMPLE_SIZE = 200_000
_MIN_CLASS_ROWS_FOR_TIME_SPLIT = 10
_MIN_RELIABLE_CLASS_ROWS = 30
_MAX_DROPPED_UNTIMED_FRACTION = 0.1


@dataclass(frozen=True)
class Splitter:
    """Assigns each row to `TRAIN`, `VALIDATION` or `DROPPED`, identically on every pass."""

    spilled: SpilledLog
    settings: DataSettings
    validation_fraction: float
    cutoff_time: int | None = None
    """The first validation timestamp, in milliseconds. None selects a stratified split."""
    drop_untimed: bool = False
    """Whether to drop the rows without a time, which may belong to the validation period."""

    def _sample_mask(
        self, ordinals: Int64Array, increment: np.uint64, fraction: float
    ) -> BoolArray:
        random = np.random.default_rng([self.settings.seed, int(increment)])
        start = random.integers(2**64, dtype=np.uint64)
        threshold = np.uint64(fraction * (2**64 - 2048))  # The largest float64 below 2**64.
        mask: BoolArray = ordinals.astype(np.uint64) * increment + start <= threshold
        return mask

    def iterate_assignments(self) -> Iterator[tuple[slice, ByteArray]]:
        """Yield each chunk with the split of each of its rows."""
        positive_count = negative_count = 0
        for chunk in self.spilled.iterate_chunks():
            metadata = self.spilled.read_metadata(chunk)
            is_positive, is_eligible = metadata["label"] > 0, _find_eligible(self.spilled, metadata)
            positives = positive_count + np.cumsum(is_positive & is_eligible)
            negatives = negative_count + np.cumsum(~is_positive & is_eligible)
            positive_count, negative_count = int(positives[-1]), int(negatives[-1])
            # Numbering the rows within each class stratifies the split by label.
            ordinals = np.where(is_positive, positives, negatives) - 1
            if self.cutoff_time is None:
                sampled = (
                    metadata["held_out"]
                    if self.spilled.is_expanded
                    else self._sample_mask(ordinals, _SPLIT_INCREMENT, self.validation_fraction)
                )
                # The first rows of a class are fixed, so that both splits contain it.
                is_validation = np.where(ordinals < MIN_ROWS_PER_CLASS, ordinals == 1, sampled)
            else:
                is_validation = metadata["time"] >= self.cutoff_time
            assignments = (is_validation & is_eligible).astype(np.uint8)
            if (rate := self.settings.keep_negatives) < 1:
                ordinals = np.where(is_eligible, ordinals, np.arange(chunk.start, chunk.stop))
                keep_mask = self._sample_mask(ordinals, _DOWNSAMPLING_INCREMENT, rate)
                assignments[(metadata["labels"][:, 0] == 0) & ~keep_mask] = DROPPED
            if self.drop_untimed:
                assignments[metadata["time"] == MISSING_TIMESTAMP] = DROPPED
            assignments[metadata["weight"] == 0] = DROPPED
            yield chunk, assignments

    def count_classes(
        self, get_weights: Callable[[RowMetadata], Float64Array] | None = None
    ) -> Int64Array:
        """Return row counts of shape [2, 2], indexed by split and then by label."""
        counts = np.zeros(6)
        for chunk, assignments in self.iterate_assignments():
            metadata = self.spilled.read_metadata(chunk)
            weights = get_weights(metadata) if get_weights else None
            counts += np.bincount(2 * assignments + (metadata["label"] > 0), weights, minlength=6)
        return np.rint(counts).astype(np.int64).reshape(3, 2)[:DROPPED]

    def count_training_classes(self) -> Int64Array:
        """Return [target_count, 2]: the negative and positive training rows of each target."""
        counts = np.zeros((self.spilled.target_count, 2), np.int64)
        for chunk, assignments in self.iterate_assignments():
            labels = self.spilled.read_stage_labels(chunk)[assignments == TRAIN]
            for label in range(2):
                counts[:, label] += np.count_nonzero(labels == label, axis=0)
        return counts


def validate_target_classes(class_counts: Int64Array, labels: Sequence[str], funnel: bool) -> None:
    """Raise `InputError` unless the result of `count_training_classes` has no zero."""
    for index, (negative_count, positive_count) in enumerate(class_counts.tolist()):
        if not (negative_count and positive_count):
            condition = f" with a positive {labels[index - 1]!r}" if funnel and index else ""
            raise InputError(
                f"the label {labels[index]!r} has {positive_count:,} positives and "
                f"{negative_count:,} negatives in the training rows{condition}, and training needs "
                "both; an empty label is unknown, not negative"
            )


def _find_eligible(spilled: SpilledLog, metadata: RowMetadata) -> BoolArray:
    """Return the mask of the rows that may be validated on."""
    mask: BoolArray = metadata["weight"] > 0
    return mask & ~(metadata["learned"] | metadata["revisited"]) if spilled.has_new_rows else mask


def _count_eligible(spilled: SpilledLog) -> tuple[int, float]:
    """Return the numbers of rows and of observations that may be validated on."""
    row_count, observation_count = 0, 0.0
    for metadata in map(spilled.read_metadata, spilled.iterate_chunks()):
        counts = metadata["count"][_find_eligible(spilled, metadata)]
        row_count += len(counts)
        observation_count += counts.sum(dtype=float)
    return row_count, observation_count


def _count_untimed(spilled: SpilledLog) -> int:
    chunks = map(spilled.read_metadata, spilled.iterate_chunks())
    return sum(int((rows["time"] == MISSING_TIMESTAMP).sum()) for rows in chunks)


def get_validation_fraction(settings: DataSettings, row_count: float) -> float:
    return settings.validation_share or float(np.clip(500_000 / max(row_count, 1), 0.05, 0.15))


def _find_cutoff_time(spilled: SpilledLog, validation_fraction: float, eligible_count: int) -> int:
    """Return the cutoff closest to `validation_fraction`. Tied timestamps share one split."""
    stride = eligible_count // _TIME_SAMPLE_SIZE + 1
    chunks = map(spilled.read_metadata, spilled.iterate_chunks())
    sample = np.concatenate(
        [rows["time"][_find_eligible(spilled, rows)][::stride].copy() for rows in chunks]
    )
    times, counts = np.unique(sample, return_counts=True)
    tail_fractions = np.cumsum(counts[::-1])[::-1] / len(sample)
    return int(times[np.abs(np.log(tail_fractions / validation_fraction)).argmin()])


def _validate_class_counts(class_counts: Int64Array, label: str) -> None:
    negative_count, positive_count = class_counts.sum(axis=0).tolist()
    if (row_count := negative_count + positive_count) < MIN_ROWS:
        raise InputError(f"has only {row_count} usable rows; training needs at least {MIN_ROWS}")
    if not (negative_count and positive_count):
        problem = "no row is a click" if negative_count else "every row is a click"
        raise InputError(
            f"{problem}; the label {label!r} has one class only, and training needs both"
        )
    if min(negative_count, positive_count) < MIN_ROWS_PER_CLASS or not class_counts.all():
        raise InputError(
            f"too few of one class (clicks: {positive_count:,}; non-clicks: {negative_count:,}) "
            "for a train/validation split"
        )


def select_splitter(
    spilled: SpilledLog, settings: DataSettings, label: str, *, has_time: bool
) -> tuple[Splitter, Int64Array, list[str]]:
    """Choose a time-based split if it is usable, and a stratified split otherwise.

    Returns:
        The splitter, the result of its `count_classes`, and warnings for the user.

    Raises:
        InputError: The log has too few rows, or too few of one class.
    """
    eligible_count, observation_count = _count_eligible(spilled)
    fraction, notes = get_validation_fraction(settings, observation_count), []
    if has_time := has_time and eligible_count > 0:
        cutoff_time = _find_cutoff_time(spilled, fraction, eligible_count)
        untimed_count = _count_untimed(spilled)
        drop_untimed = 0 < untimed_count <= _MAX_DROPPED_UNTIMED_FRACTION * spilled.row_count
        splitter = Splitter(spilled, settings, fraction, cutoff_time, drop_untimed)
        counts = splitter.count_classes()
        actual_fraction = counts[VALIDATION].sum() / max(min(counts.sum(), eligible_count), 1)
        if not fraction / 4 <= actual_fraction <= max(0.55, fraction):
            notes.append("Too many timestamps are equal for a time-based split.")
        elif counts.min() < _MIN_CLASS_ROWS_FOR_TIME_SPLIT:
            notes.append("A time-based split would leave one split with too few clicks.")
    if notes or not has_time:
        splitter = Splitter(spilled, settings, fraction)
        counts = splitter.count_classes()
    elif untimed_count:
        use = "are not used" if splitter.drop_untimed else "are used for training only"
        notes.append(f"{untimed_count:,} rows have no time, and {use}.")
    _validate_class_counts(counts, label)
    if (minority_count := counts[VALIDATION].min()) < _MIN_RELIABLE_CLASS_ROWS:
        noun = ("non-click", "click")[counts[VALIDATION].argmin()] + "s" * int(minority_count > 1)
        notes.append(f"Validation has only {minority_count} {noun}, so its metrics are unreliable.")
    return splitter, counts, notes
