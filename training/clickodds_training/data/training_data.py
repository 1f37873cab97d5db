"""The batch sources and label statistics that a model is fitted on."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.special import entr

from clickodds.arrays import Float32Array, Float64Array, Int64Array
from clickodds.artifacts.manifest import Manifest
from clickodds.errors import InputError
from clickodds.inference.onnx_session import COUNTS_INPUT, DENSE_INPUT
from clickodds.schema.fields import Schema
from clickodds_training.data.batches import (
    BatchSource,
    ConcatSource,
    RowSource,
    Subset,
    TensorSource,
    iterate_batches,
    read_targets,
)
from clickodds_training.data.calendar_fields import (
    PartialCalendarField,
    find_partial_calendar_fields,
)
from clickodds_training.data.count_statistics import CountStatistics
from clickodds_training.data.dataset import Dataset
from clickodds_training.data.history_batches import HistorySource, index_events
from clickodds_training.data.targets import TargetEncoder
from clickodds_training.statistics.counting import compute_prior_counts

MAX_VALIDATION_ROWS = 1 << 20
# A target's loss is divided by this power of its entropy relative to the primary target's. At 0,
# early stopping would ignore rare targets; at 1, their noise would harm the frequent ones.
LOSS_BALANCING_EXPONENT = 0.5
PARENT_RATE_POSITIVES = 20
"""In a warm start, a secondary target's rate has a prior at its parent's, worth this many
positives. A small log may have none of a rare target."""


class LabelStatistics(NamedTuple):
    """One target's labels in the training rows, with the weights of the loss."""

    rate: float
    total_weight: float
    weight_unit: float
    """The mean weight of the minority class, whose rows carry most of the information."""


@dataclass(frozen=True)
class TrainingData:
    schema: Schema
    id_counts: Int64Array
    """[id_count]: occurrences of each id in the training rows."""
    train: BatchSource
    validation: BatchSource
    label_statistics: tuple[LabelStatistics, ...]
    """One for each target."""
    negative_rate: float = 1.0
    previous_id_counts: Float32Array | float = 0.0
    """In a warm start, the decayed `id_counts` of earlier versions."""
    statistics: CountStatistics | None = None
    prior_counts: Float64Array | None = None
    """[2, target_count]: the pseudo-counts that smooth the count statistics."""

    @property
    def target_count(self) -> int:
        return len(self.label_statistics)

    @property
    def click_rate(self) -> float:
        """The primary target's weighted positive rate, not corrected for downsampling."""
        return self.label_statistics[0].rate

    @property
    def base_rates(self) -> list[float]:
        """Each target's mean label in the loss."""
        return [statistics.rate for statistics in self.label_statistics]

    @property
    def traffic_rates(self) -> Float64Array:
        """`base_rates`, with the primary target's corrected for negative downsampling."""
        rates, positives = np.array(self.base_rates), self.click_rate * self.negative_rate
        rates[0] = positives / (positives + 1 - self.click_rate)
        return rates

    @cached_property
    def loss_divisors(self) -> Float32Array:
        """Divides each target's weights, so that their scale does not affect step sizes."""
        rates, totals, units = np.array(self.label_statistics).T
        entropies = (entr(rates) + entr(1 - rates)) * totals / units
        return np.asarray(units * (entropies / entropies[0]) ** LOSS_BALANCING_EXPONENT, np.float32)

    @cached_property
    def total_id_counts(self) -> Float32Array:
        """Current plus previous occurrences of each id, at least 1."""
        return np.asarray(np.maximum(self.id_counts + self.previous_id_counts, 1), np.float32)

    @cached_property
    def partial_calendar_fields(self) -> list[PartialCalendarField]:
        return find_partial_calendar_fields(self.schema, self.train)

    @property
    def accumulator_scale(self) -> Float32Array | float:
        """Multiplies Adagrad's initial accumulator, so a warm start moves frequent ids less."""
        return 1 + self.previous_id_counts * (self.click_rate * (1 - self.click_rate))

    @cached_property
    def all_validation_targets(self) -> tuple[Float32Array, Float32Array]:
        """The labels and weights of the validation rows, each [row_count, target_count]."""
        labels, weights = read_targets(self.validation)
        if not weights[:, 0].any():
            raise InputError("every validation row has the weight 0 or no primary label")
        return labels, weights

    @property
    def validation_targets(self) -> tuple[Float32Array, Float32Array]:
        """The primary target's labels and weights of the validation rows."""
        labels, weights = self.all_validation_targets
        return labels[:, 0], weights[:, 0]

    def subsample(self, max_rows: int) -> Self:
        """Limit both splits to `max_rows`. Return `self` if the training split is no larger."""
        if len(self.train) <= max_rows:
            return self
        # Per-epoch regularization is divided by an id's count, so unscaled counts would weaken it.
        id_counts = -(-self.id_counts * max_rows // len(self.train))
        train, validation = Subset(self.train, max_rows), Subset(self.validation, max_rows)
        return replace(self, id_counts=id_counts, train=train, validation=validation)

    def with_counts(self, refit: bool = False) -> Self:
        """Restrict both splits to the rows that have count statistics, and add those as inputs.

        Args:
            refit: Use the counts to which the validation rows contribute.
        """
        if (statistics := self.statistics) is None:
            return self
        tensors = {COUNTS_INPUT: statistics.refit_counts if refit else statistics.holdout_counts}
        if self.schema.dense_count:
            tensors[DENSE_INPUT] = statistics.dense
        train_count = len(statistics.train_indices)
        train, validation = (
            _add_tensors(source, indices, {name: array[rows] for name, array in tensors.items()})
            for source, indices, rows in (
                (self.train, statistics.train_indices, slice(train_count)),
                (self.validation, np.arange(statistics.validation_count), slice(train_count, None)),
            )
        )
        return replace(self, train=train, validation=validation)

    def without_history(self) -> Self:
        if isinstance(self.train, HistorySource) and isinstance(self.validation, HistorySource):
            return replace(self, train=self.train.rows, validation=self.validation.rows)
        return self

    def with_validation_rows(self) -> Self:
        """Append the validation rows to the training rows, for a refit."""
        if isinstance(self.train, HistorySource) and isinstance(self.validation, HistorySource):
            return replace(self, train=self.train.concatenate(self.validation))
        return replace(self, train=ConcatSource(self.train, self.validation))


def _add_tensors(
    source: BatchSource, indices: Int64Array, tensors: dict[str, Float32Array]
) -> BatchSource:
    if isinstance(source, HistorySource):  # It stays outermost, for `with_validation_rows`.
        rows = TensorSource(source.rows, indices, tensors)
        return replace(source, rows=rows, windows=source.windows[indices])
    return TensorSource(source, indices, tensors)


def build_training_data(
    dataset: Dataset, history_length: int = 0, parent: Manifest | None = None
) -> TrainingData:
    """Wrap a dataset's splits as batch sources, with histories if `history_length` is not 0.

    Args:
        parent: The version that a warm start continues from.
    """
    schema, targets = dataset.schema, TargetEncoder(dataset.funnel, dataset.negative_rate)
    train: BatchSource = RowSource(dataset.train, schema, targets)
    validation: BatchSource = Subset(
        RowSource(dataset.validation, schema, targets), MAX_VALIDATION_ROWS
    )
    label_statistics = _compute_label_statistics(train, len(dataset.labels), parent)
    if history_length:
        event_index, windows = index_events(dataset)
        train, validation = (
            HistorySource(source, windows[rows.log_indices], event_index, history_length, schema)
            for source, rows in ((train, dataset.train), (validation, dataset.validation))
        )
    data = TrainingData(
        schema, dataset.id_counts, train, validation, label_statistics, dataset.negative_rate
    )
    if dataset.statistics is None or (counting := dataset.preprocessing.counting) is None:
        return data
    smoothing = np.array([counting.smoothing, *counting.secondary_smoothing])
    prior_counts = compute_prior_counts(data.traffic_rates, 1.0) * smoothing
    data = replace(data, statistics=dataset.statistics, prior_counts=prior_counts)
    # All members share the validation rows. Only the statistics network trains on the sample.
    return replace(data, validation=data.with_counts().validation)


def _compute_label_statistics(
    source: BatchSource, target_count: int, parent: Manifest | None
) -> tuple[LabelStatistics, ...]:
    class_counts, class_weights = np.zeros((2, target_count, 2))
    for batch in iterate_batches(source):
        classes = (batch.target_labels.astype(np.int64) + 2 * np.arange(target_count)).ravel()
        weights = batch.target_weights.ravel()
        class_counts += np.bincount(classes, weights > 0, 2 * target_count).reshape(-1, 2)
        class_weights += np.bincount(classes, weights, 2 * target_count).reshape(-1, 2)
    if parent and parent.targets:
        rates = np.array([target.base_rate for target in parent.targets])
        rates = rates[1:] / rates[:-1] if parent.funnel else rates[1:]
        prior_counts = compute_prior_counts(rates, 2 * PARENT_RATE_POSITIVES).T
        class_weights[1:] += prior_counts * class_weights[0, 1] / max(class_counts[0, 1], 1)
        class_counts[1:] += prior_counts
    if not class_weights.all():
        raise InputError("the training rows need both clicks and non-clicks with a positive weight")
    return tuple(
        LabelStatistics(
            float(weights[1] / weights.sum()),
            float(weights.sum()),
            float(weights.min() / counts[weights.argmin()]),
        )
        for counts, weights in zip(class_counts, class_weights, strict=True)
    )
