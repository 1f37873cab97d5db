"""The learner's input: encoded rows with changes to their label counts, and final labels."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from clickodds.arrays import BoolArray, Float32Array, Float64Array, HashArray, Int64Array
from clickodds.inference.scorer import Scorer
from clickodds.inputs.raw_batch import RawBatch

_FIBONACCI_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class _Rows:
    """Every field is an array with one entry per row, or None."""

    sequences: Int64Array
    """Identifies an impression across its events. It increases with the time of showing."""

    def __len__(self) -> int:
        return len(self.sequences)

    def select(self, rows: BoolArray | Int64Array | slice) -> Self:
        arrays = {name: array[rows] for name, array in vars(self).items() if array is not None}
        return replace(self, **arrays)

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        arrays: dict[str, Any] = {
            field.name: np.concatenate([getattr(batch, field.name) for batch in batches])
            for field in fields(cls)
            if len(batches) > 1 and getattr(batches[0], field.name) is not None
        }
        return replace(batches[0], **arrays)


@dataclass(frozen=True)
class FinalLabels(_Rows):
    """The labels of impressions whose label window has closed, in order of `sequences`."""

    labels: Float32Array
    """[row_count, target_count], NaN where unknown."""


@dataclass(frozen=True)
class LabelEvents(_Rows):
    """An impression adds a negative or a positive. A later click moves one between the two."""

    hashes: HashArray
    """[row_count, slot_count + cross_count]"""
    dense: Float32Array | None
    increments: Float64Array
    """[row_count, 2, target_count]: the changes to the negative and the positive counts."""
    maturity: Float64Array | None = None
    """[row_count, target_count]: the fraction of a delayed target's positives that are reported."""
    counts: Float32Array | None = None
    """The graph's count input before the row was learned. Set only on the gradient sample."""

    @classmethod
    def encode_rows(
        cls, scorer: Scorer, raw_batch: RawBatch, sequences: Int64Array, increments: Float64Array
    ) -> Self:
        hashes, dense, _ = scorer.hash_rows(raw_batch)
        return cls(sequences, hashes, dense, increments)

    @property
    def weights(self) -> Float64Array:
        """[row_count, target_count] impressions: 0 for a later click or an unknown label."""
        return self.increments[:, 0] + self.increments[:, 1]

    def draw_uniform(self) -> Float64Array:
        """Return a number in [0, 1) that is the same for all events of an impression."""
        return (self.sequences.astype(np.uint64) * _FIBONACCI_MULTIPLIER >> np.uint64(11)) / 2.0**53


def condition_increments(increments: Float64Array) -> Float64Array:
    """Convert a funnel's increments per impression to those given the preceding stage."""
    weights, conditional = increments.sum(axis=1), increments.copy()
    is_unknown = (weights[:, :1] > 0) & (weights[:, 1:] == 0)
    conditional[:, 0, 1:] = (increments[:, 1, :-1] - increments[:, 1, 1:]) * ~is_unknown
    return conditional


def compute_increments(labels: Float32Array, weights: Float32Array | Float64Array) -> Float64Array:
    """Convert [row_count, target_count] labels, NaN where unknown, and their weights to counts."""
    outcomes: Float64Array = np.nan_to_num(np.stack([1 - labels, labels], axis=1)).astype(
        np.float64
    )
    return outcomes * weights[:, None]
