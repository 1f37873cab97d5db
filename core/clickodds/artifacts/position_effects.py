"""The effect of the position in which an item is shown. A stored format."""

import numpy as np

from clickodds.arrays import Float32Array, Float64Array, Int64Array
from clickodds.schema.base import FrozenModel
from clickodds.schema.fields import Schema


class PositionEffects(FrozenModel):
    """At a position, each target's probability is min(factor * sigmoid(logit + offset), 1).

    Both tables have a row for each of `Field.positions`, one for any other position, and one for a
    row without a position. They have a column for each target, which in a funnel is a stage.
    """

    reference: str
    """The position that the logit, the counts and the metrics describe."""
    offsets: tuple[tuple[float, ...], ...]
    factors: tuple[tuple[float, ...], ...]

    def get_row_effects(
        self, schema: Schema, dense: Float32Array | Float64Array
    ) -> tuple[Float64Array, Float64Array]:
        """Return the offsets and the factors for `dense`, each [row_count, target_count]."""
        indices = get_position_indices(schema, dense)
        return np.array(self.offsets)[indices], np.array(self.factors)[indices]

    def adjust_increments(
        self, schema: Schema, dense: Float32Array, increments: Float64Array
    ) -> Float64Array:
        """Convert count changes, [row_count, 2, target_count], to the reference position."""
        offsets, factors = self.get_row_effects(schema, dense)
        positives = increments[:, 1]
        negatives = (factors * increments.sum(axis=1) - positives) * np.exp(offsets)
        return np.stack([negatives, positives], axis=1)


def get_position_indices(schema: Schema, dense: Float32Array | Float64Array) -> Int64Array:
    """Map [row_count, dense_count] values to rows of the tables of `PositionEffects`."""
    assert schema.position_field is not None
    missing_index = len(schema.position_field.positions) + 1
    return np.nan_to_num(dense[:, schema.position_dense_index], nan=missing_index).astype(np.int64)
