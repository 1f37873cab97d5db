"""Expands grouped rows, so that the later stages see the rows that the weights count."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from clickodds.arrays import Float64Array, HashArray, Int64Array
from clickodds_training.config.data_settings import DataSettings
from clickodds_training.io.weights import WeightUnits
from clickodds_training.preprocessing.encoding.spill import RowMetadata, SpilledLog
from clickodds_training.preprocessing.encoding.split import get_validation_fraction

# The expansion adds about this many rows at most, or `MAX_GROWTH_FACTOR` times the log if that is
# more. Beyond that, each expanded row stands for several observations.
MIN_ROW_BUDGET, MAX_GROWTH_FACTOR = 1_000_000, 4


def find_weight_units(spilled: SpilledLog) -> WeightUnits:
    units = WeightUnits()
    for chunk in spilled.iterate_chunks():
        metadata = spilled.read_metadata(chunk)
        units.add_rows(metadata["label"], metadata["weight"])
    return units


def _compute_group_sizes(observation_counts: Float64Array, row_count: int) -> Int64Array:
    """Return the maximum observations per expanded row by class. The minority has priority."""
    budget = max(MIN_ROW_BUDGET, MAX_GROWTH_FACTOR * row_count)
    majority_budget = budget - min(observation_counts.min(), budget / 2)
    is_majority = np.arange(2) == observation_counts.argmax()
    sizes = np.ceil(observation_counts / np.where(is_majority, majority_budget, budget / 2))
    return np.maximum(sizes, 1).astype(np.int64)


@dataclass(frozen=True)
class _Expander:
    spilled: SpilledLog
    units: WeightUnits
    group_sizes: Int64Array
    validation_fraction: float
    seed: int

    def _divide_rows(self, chunk: slice) -> tuple[RowMetadata, Int64Array, Int64Array]:
        """Return the metadata, and the observations and expanded rows by row and then by split."""
        metadata = self.spilled.read_metadata(chunk)
        labels = metadata["label"].astype(np.int64)
        totals = np.rint(self.units.count_observations(labels, metadata["weight"])).astype(np.int64)
        # Only a binomial draw makes the splits independent, as they are for ungrouped rows.
        rng = np.random.default_rng([self.seed, chunk.start])
        held_out = rng.binomial(totals, self.validation_fraction)
        counts = np.stack([totals - held_out, held_out], axis=1)
        repeats = -(-counts // self.group_sizes[labels, None])
        repeats[totals == 0, 0] = 1
        return metadata, counts.ravel(), repeats.ravel()

    def find_first_indices(self, row_indices: Int64Array) -> Int64Array:
        """Map sorted indices of the log to the index of each row's first expanded row."""
        results, row_offset = [], 0
        for chunk in self.spilled.iterate_chunks():
            repeats = self._divide_rows(chunk)[2]
            selected = row_indices[(chunk.start <= row_indices) & (row_indices < chunk.stop)]
            starts = row_offset + np.cumsum(repeats) - repeats
            results.append(starts[2 * (selected - chunk.start)])
            row_offset += int(repeats.sum())
        return np.concatenate(results)

    def iterate_rows(self) -> Iterator[tuple[HashArray, RowMetadata]]:
        for chunk in self.spilled.iterate_chunks():
            source, counts, repeats = self._divide_rows(chunk)
            hashes, starts = self.spilled.read_hashes(chunk), np.cumsum(repeats) - repeats
            unit_weights = source["weight"] / np.maximum(counts[::2] + counts[1::2], 1)
            for output in replace(self.spilled, row_count=int(repeats.sum())).iterate_chunks():
                indices = np.arange(output.start, output.stop)
                groups = np.searchsorted(starts, indices, "right") - 1
                rows, metadata = groups // 2, source[groups // 2]
                quotients, remainders = np.divmod(counts[groups], repeats[groups])
                metadata["count"] = quotients + (indices - starts[groups] < remainders)
                metadata["weight"] = metadata["count"] * unit_weights[rows]
                metadata["held_out"] = groups % 2
                metadata["log_weight"][indices > starts[2 * rows]] = 0
                yield hashes[rows], metadata


def expand_weighted_rows(
    spilled: SpilledLog, units: WeightUnits, settings: DataSettings
) -> SpilledLog:
    """Replace each row that counts several observations by rows that share its weight."""
    observation_counts, new_count, is_grouped = np.zeros(2), 0.0, False
    for chunk in spilled.iterate_chunks():
        metadata = spilled.read_metadata(chunk)
        counts = units.count_observations(metadata["label"], metadata["weight"])
        observation_counts += np.bincount(metadata["label"] > 0, counts, minlength=2)
        new_count += counts[~metadata["learned"]].sum()
        is_grouped |= bool((counts > 1).any())
    if not is_grouped:
        return spilled
    group_sizes = _compute_group_sizes(observation_counts, spilled.row_count)
    fraction = get_validation_fraction(settings, new_count)
    expander = _Expander(spilled, units, group_sizes, fraction, settings.seed)
    sample_indices = expander.find_first_indices(spilled.sample_indices)
    expanded = spilled.replace_rows(expander.iterate_rows())
    return replace(expanded, sample_indices=sample_indices, is_expanded=True)
