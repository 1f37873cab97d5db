"""The distribution of the time from an impression to its positive label. A stored format."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from clickodds.arrays import Float64Array, HashArray, Int64Array
from clickodds.schema.base import FrozenModel
from clickodds.schema.fields import Schema


def find_hash_indices(sorted_hashes: HashArray, hashes: HashArray) -> Int64Array:
    """Return the index of each of `hashes` in `sorted_hashes`, or its length if absent."""
    indices = np.searchsorted(sorted_hashes, hashes)
    is_found = np.append(sorted_hashes, np.uint64(0))[indices] == hashes
    return np.where(is_found, indices, len(sorted_hashes))


class DelayEffects(FrozenModel):
    """What the values of one field add to `DelayModel.logits`. Other values add nothing."""

    field: str
    hashes: tuple[int, ...]
    """Sorted."""
    logits: tuple[tuple[float, ...], ...]


class DelayModel(FrozenModel):
    """A discrete hazard in reverse time, with additive field effects. It fits any shape."""

    column: str
    """The label time column."""
    window: float | None
    """The attribution window in seconds. None is unlimited."""
    as_of: int
    """When the training log was cut, in milliseconds since the epoch."""
    edges: tuple[float, ...]
    """Increasing delays in seconds. No label is expected after the last."""
    logits: tuple[float, ...]
    """Entry i is the log-odds that a delay exceeds `edges[i]`, given at most `edges[i + 1]`."""
    effects: tuple[DelayEffects, ...] = ()

    def compute_maturity(
        self, schema: Schema, hashes: HashArray, ages: Float64Array
    ) -> Float64Array:
        """Return the probability that a row's label, if positive, has arrived at its age.

        Args:
            hashes: [row_count, slot_count or more], as `Encoder.hash_batch` returns them.
            ages: Seconds since each impression.
        """
        maturity = (ages >= 0).astype(np.float64)
        rows = np.flatnonzero((ages >= 0) & (ages < self.edges[-1]))
        logits = np.tile(np.array(self.logits), (len(rows), 1))
        for effects in self.effects:
            values = hashes[rows, schema.get_slots(effects.field).start]
            indices = find_hash_indices(np.array(effects.hashes, np.uint64), values)
            logits += np.pad(np.array(effects.logits), ((0, 1), (0, 0)))[indices]
        cumulative = np.pad(compute_cumulative_probabilities(logits), ((0, 0), (1, 0)))
        edges, indices = np.array([0.0, *self.edges]), np.arange(len(rows))
        bins = np.searchsorted(edges, ages[rows], "right") - 1
        fractions = (ages[rows] - edges[bins]) / np.diff(edges)[bins]
        lower, upper = cumulative[indices, bins], cumulative[indices, bins + 1]
        maturity[rows] = lower + fractions * (upper - lower)
        return maturity


def compute_cumulative_probabilities(logits: Float64Array) -> Float64Array:
    """Map [row_count, edge_count - 1] logits to the distribution function at each edge."""
    products = np.cumprod(1 / (1 + np.exp(logits[:, ::-1])), axis=1)[:, ::-1]
    return np.pad(products, ((0, 0), (0, 1)), constant_values=1)


def compute_negative_weights(probabilities: NDArray[Any], maturity: Float64Array) -> Float64Array:
    """Return the weight of a row that is negative so far. A positive keeps the weight 1.

    With these weights, the gradient of the log loss is that of the censored likelihood, so the
    weighted positive rate of any group of rows is its final rate.
    """
    complements = np.maximum(1 - probabilities.astype(np.float64), 1e-9)
    # The bound applies only to a `maturity` that a position factor has raised above 1.
    weights = maturity * complements / np.maximum(1 - maturity * probabilities, complements / 5)
    return np.where(maturity == 1, 1.0, weights)
