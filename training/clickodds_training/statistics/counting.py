"""Accumulating label counts, and computing each training row's counts without its own label."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from clickodds.arrays import Float32Array, Float64Array, IdArray, Int64Array
from clickodds.features.counts import encode_counts, pool_counts
from clickodds.kernels.jit import kernel

FOLD_COUNT = 20
TIME_BLOCK_COUNT = 64
# With fewer distinct timestamps, too many rows would have no earlier rows, so folds are used.
MIN_TIME_BLOCK_COUNT = 8


@kernel
def _add_rows(
    counts: Float64Array, table: Float32Array, ids: IdArray, increments: Float64Array, first_id: int
) -> None:
    for row in range(len(ids)):
        for column in range(increments.shape[1]):
            increment = increments[row, column]
            if increment:
                for value_id in ids[row]:
                    if value_id >= first_id:
                        counts[value_id, column] += increment
                        table[value_id, column] = np.sqrt(max(counts[value_id, column], 0.0))


class CountTable:
    """Running counts in float64, mirrored in `columns` as a bundle's table stores them."""

    def __init__(self, counts: Float64Array, first_value_id: int) -> None:
        """`counts`, [id_count, 2, target_count], is copied. Padding and OOV ids stay at zero."""
        self.target_count = counts.shape[2]
        self._counts, self._first_value_id = counts.reshape(len(counts), -1).copy(), first_value_id
        self.columns = encode_counts(counts)

    def copy(self) -> "CountTable":
        return CountTable(self._counts.reshape(-1, 2, self.target_count), self._first_value_id)

    def add_rows(self, ids: IdArray, increments: Float64Array) -> None:
        """Add `increments`, [row_count, 2, target_count], to every id of their rows."""
        flat = increments.reshape(len(ids), 2 * self.target_count)
        _add_rows(self._counts, self.columns, ids, flat, self._first_value_id)

    def pool_rows(self, ids: IdArray, group_offsets: Int64Array) -> Float32Array:
        return pool_counts(self.columns, ids, group_offsets, self.target_count)


@dataclass(frozen=True)
class Observations:
    """The labels of some rows, in random order."""

    labels: Float32Array
    """[row_count, target_count]. NaN is unknown."""
    weights: Float32Array
    ages: Float64Array | None
    """Seconds before the log's latest timestamp, or None if the log is not split by time."""
    negative_rate: float = 1.0
    """The sampling rate of rows whose first label is negative."""
    corrections: Float32Array | None = None
    """[row_count, target_count or more]: each label's weight factor for delay and position."""

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, rows: slice | Int64Array) -> Self:
        ages = None if self.ages is None else self.ages[rows]
        corrections = None if self.corrections is None else self.corrections[rows]
        return replace(
            self,
            labels=self.labels[rows],
            weights=self.weights[rows],
            ages=ages,
            corrections=corrections,
        )

    @property
    def target_weights(self) -> Float32Array:
        """[row_count, target_count], with the corrections."""
        weights = np.broadcast_to(self.weights[:, None], self.labels.shape)
        if self.corrections is None:
            return weights
        return weights * self.corrections[:, : weights.shape[1]]

    def compute_decay(self, half_life: float | None) -> Float64Array:
        if self.ages is None or half_life is None:
            return np.ones(len(self))
        return np.exp2(-self.ages / half_life)

    def compute_increments(self, half_life: float | None) -> Float64Array:
        """Return [row_count, 2, target_count] counts of traffic: negative sampling is undone."""
        weights = self.target_weights * self.compute_decay(half_life)[:, None]
        weights[self.labels[:, 0] == 0] /= self.negative_rate
        outcomes = np.nan_to_num(np.stack([1 - self.labels, self.labels], axis=1))
        increments: Float64Array = outcomes * weights[:, None]
        return increments


class HoldoutCounter:
    """Gives each of the first `train_count` rows the counts of other rows among them.

    Those are the rows of earlier time blocks or, without timestamps, of the other folds. The
    remaining rows get the counts of all `train_count` rows, as a request would.
    """

    def __init__(self, rows: Observations, train_count: int, half_life: float | None) -> None:
        self._train_count = train_count
        self._increments = rows.compute_increments(half_life)
        self._blocks = np.array_split(np.arange(train_count), FOLD_COUNT)
        self._is_sequential = False
        # Increments are decayed to the end of the log; this restores their value at a row's time.
        decay = rows.compute_decay(half_life)
        latest_decay = decay[:train_count].max()
        self._scales = np.full(len(rows), 1 / latest_decay, np.float32)
        if rows.ages is not None:
            times = -rows.ages[:train_count]
            quantiles = np.linspace(0, 1, TIME_BLOCK_COUNT, endpoint=False)
            starts = np.unique(np.quantile(times, quantiles, method="lower"))
            if len(starts) >= MIN_TIME_BLOCK_COUNT:
                order = np.argsort(times, kind="stable")
                self._blocks = np.split(order, np.searchsorted(times[order], starts[1:]))
                self._is_sequential = True
                self._scales[:train_count] = 1 / np.maximum(decay[:train_count], 1e-30)

    def compute_counts(
        self, table: CountTable, ids: IdArray, group_offsets: Int64Array
    ) -> Float32Array:
        """Return [row_count, 2, group_count, target_count], and add the rows to `table`."""
        increments, train_count = self._increments, self._train_count
        counts = np.empty((len(ids), 2, len(group_offsets) - 1, table.target_count), np.float32)
        if not self._is_sequential:
            table.add_rows(ids[:train_count], increments[:train_count])
        for block in self._blocks:
            block_ids = ids.take(block, axis=0)
            if not self._is_sequential:
                table.add_rows(block_ids, -increments[block])
            counts[block] = table.pool_rows(block_ids, group_offsets)
            table.add_rows(block_ids, increments[block])
        counts[train_count:] = table.pool_rows(ids[train_count:], group_offsets)
        counts *= self._scales[:, None, None, None]
        return counts


def compute_prior_counts(positive_rates: Float64Array, smoothing: float) -> Float64Array:
    """Return [2, target_count] pseudo-counts at the base rates.

    `smoothing` is twice the pseudo-count of the rarer label, so it suits any base rate.
    """
    rates = np.stack([1 - positive_rates, positive_rates])
    priors: Float64Array = smoothing * rates / (2 * rates.min(axis=0))
    return priors
