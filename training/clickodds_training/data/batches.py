"""Training batches, and the sources that produce them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from clickodds.arrays import Float32Array, IdArray, Int64Array
from clickodds.features.vocabulary import PADDING_ID, get_oov_id
from clickodds.inference.onnx_session import DENSE_INPUT, EMBEDDINGS_INPUT
from clickodds.schema.fields import Schema
from clickodds_training.data.dataset import EncodedRows
from clickodds_training.data.targets import TargetEncoder

SCORING_BATCH_SIZE = 4096
# The fraction of rows in which feature dropout replaces every id.
ALL_OOV_ROW_RATE = 1 / 256


@dataclass(frozen=True)
class EmbeddingLookup:
    """Ids to look up. A model receives them pooled, as [..., field_count, embedding_dim]."""

    ids: IdArray
    """[..., slot_count]"""
    slot_offsets: Int64Array
    """[field_count + 1]. A field is the mean of its non-padding slots, or zero if it has none."""
    oov_ids: IdArray
    """[slot_count]: the out-of-vocabulary id of each slot's field."""

    @classmethod
    def from_schema(cls, ids: IdArray, schema: Schema) -> Self:
        slot_offsets = np.array(schema.slot_offsets, np.int64)
        oov_ids = get_oov_id(0) + np.arange(len(schema.fields), dtype=np.int32)
        return cls(ids, slot_offsets, np.repeat(oov_ids, np.diff(slot_offsets)))

    def replace_with_oov(self, rate: float, rng: np.random.Generator) -> None:
        """Replace a random fraction `rate` of the non-padding ids with OOV ids, in place."""
        flat_ids = self.ids.reshape(-1)
        indices = rng.integers(len(flat_ids), size=rng.binomial(len(flat_ids), rate))
        indices = indices[flat_ids[indices] != PADDING_ID]
        flat_ids[indices] = self.oov_ids[indices % len(self.oov_ids)]


@dataclass(frozen=True)
class TrainingBatch:
    """Model inputs with labels. The arrays are C-contiguous copies, so they may be modified.

    The keys of `lookups` and `tensors` are argument names of `Model.forward`.
    """

    lookups: dict[str, EmbeddingLookup]
    """`EMBEDDINGS_INPUT` holds the row's fields, and the optional `HISTORY_INPUT` past items."""
    target_labels: Float32Array
    """[row_count, target_count]; see `TargetEncoder`."""
    target_weights: Float32Array
    """[row_count, target_count]. An unknown label has the weight 0."""
    tensors: dict[str, NDArray[Any]] = field(default_factory=dict)
    """Inputs that need no embedding lookup, each with one entry per row."""

    def __len__(self) -> int:
        return len(self.target_labels)

    @property
    def labels(self) -> Float32Array:
        """The primary target's."""
        return np.ascontiguousarray(self.target_labels[:, 0])

    @property
    def weights(self) -> Float32Array:
        """The primary target's."""
        return np.ascontiguousarray(self.target_weights[:, 0])

    def apply_feature_dropout(
        self, rate: float, base_rates: Sequence[float], rng: np.random.Generator
    ) -> None:
        """Replace random ids with OOV ids in place, so that the OOV embeddings are trained.

        A few rows lose every id and get `base_rates` as their labels, so that a request with
        only unseen values is scored at the base rate.
        """
        if not rate:
            return
        for lookup in self.lookups.values():
            lookup.replace_with_oov(rate, rng)
        rows = rng.integers(len(self), size=rng.binomial(len(self), ALL_OOV_ROW_RATE))
        self.replace_rows_with_oov(rows)
        self.target_labels[rows] = base_rates

    def replace_rows_with_oov(self, rows: Int64Array) -> None:
        """Give `rows` the inputs of a request whose values are all unseen, in place."""
        lookup = self.lookups[EMBEDDINGS_INPUT]
        lookup.ids[rows] = np.where(lookup.ids[rows] == PADDING_ID, PADDING_ID, lookup.oov_ids)
        for name, tensor in self.tensors.items():
            tensor[rows] = np.nan if name == DENSE_INPUT else 0


class BatchSource(Protocol):
    """Random access to shuffled rows, so that any prefix is a uniform sample."""

    def __len__(self) -> int: ...

    def take(self, indices: Int64Array, /) -> TrainingBatch: ...


def iterate_batches(source: BatchSource) -> Iterator[TrainingBatch]:
    for start in range(0, len(source), SCORING_BATCH_SIZE):
        yield source.take(np.arange(start, min(start + SCORING_BATCH_SIZE, len(source))))


def map_batches(
    source: BatchSource, function: Callable[[TrainingBatch], Float32Array], *row_shape: int
) -> Float32Array:
    """Apply `function` to each batch, and return its results, [row_count, *row_shape]."""
    # Preallocated: small arrays retained among a network's large ones would fragment the heap.
    results, row_offset = np.empty((len(source), *row_shape), np.float32), 0
    for batch in iterate_batches(source):
        results[row_offset : row_offset + len(batch)] = function(batch)
        row_offset += len(batch)
    return results


def read_targets(source: BatchSource) -> tuple[Float32Array, Float32Array]:
    """Return the labels and weights of all rows, each [row_count, target_count]."""
    chunks = [(batch.target_labels, batch.target_weights) for batch in iterate_batches(source)]
    labels, weights = map(np.concatenate, zip(*chunks, strict=True))
    return labels, weights


class RowSource:
    """The batches of one split of a dataset."""

    def __init__(
        self, rows: EncodedRows, schema: Schema, targets: TargetEncoder | None = None
    ) -> None:
        self._rows, self._targets = rows, targets or TargetEncoder()
        self._lookup = EmbeddingLookup.from_schema(np.asarray(rows.ids), schema)

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, indices: Int64Array) -> TrainingBatch:
        rows, ids = self._rows, self._lookup.ids.take(indices, axis=0)
        lookups = {EMBEDDINGS_INPUT: replace(self._lookup, ids=ids)}
        weights = np.ones(len(ids), np.float32) if rows.weights is None else rows.weights[indices]
        if rows.target_labels is None:
            labels, weights = rows.labels[indices][:, None], weights[:, None]
        else:
            labels = rows.target_labels.take(indices, axis=0)
            labels, weights = self._targets.encode_labels(labels, weights)
        if rows.corrections is not None:
            weights *= rows.corrections.take(indices, axis=0)
        return TrainingBatch(lookups, labels, weights)


@dataclass(frozen=True)
class TensorSource:
    """The rows of `source` at `row_indices`, with more inputs."""

    source: BatchSource
    row_indices: Int64Array
    tensors: dict[str, Float32Array]
    """Each has one entry for each of `row_indices`."""

    def __len__(self) -> int:
        return len(self.row_indices)

    def take(self, indices: Int64Array) -> TrainingBatch:
        batch = self.source.take(self.row_indices[indices])
        for name, tensor in self.tensors.items():
            batch.tensors[name] = tensor.take(indices, axis=0)
        return batch


@dataclass(frozen=True)
class Subset:
    """At most the first `max_rows` rows of a source."""

    source: BatchSource
    max_rows: int

    def __len__(self) -> int:
        return min(self.max_rows, len(self.source))

    def take(self, indices: Int64Array) -> TrainingBatch:
        return self.source.take(indices)


@dataclass(frozen=True)
class ConcatSource:
    """The rows of `first` followed by those of `second`. Each input has one entry per row."""

    first: BatchSource
    second: BatchSource

    def __len__(self) -> int:
        return len(self.first) + len(self.second)

    def take(self, indices: Int64Array) -> TrainingBatch:
        in_first = indices < len(self.first)
        first = self.first.take(indices[in_first])
        second = self.second.take(indices[~in_first] - len(self.first))

        def merge_rows(first_rows: NDArray[Any], second_rows: NDArray[Any]) -> NDArray[Any]:
            merged = np.empty((len(indices), *first_rows.shape[1:]), first_rows.dtype)
            merged[in_first], merged[~in_first] = first_rows, second_rows
            return merged

        return TrainingBatch(
            {
                name: replace(lookup, ids=merge_rows(lookup.ids, second.lookups[name].ids))
                for name, lookup in first.lookups.items()
            },
            merge_rows(first.target_labels, second.target_labels),
            merge_rows(first.target_weights, second.target_weights),
            {name: merge_rows(rows, second.tensors[name]) for name, rows in first.tensors.items()},
        )
