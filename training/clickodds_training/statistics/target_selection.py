"""Selecting the count statistics for every target of a model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from clickodds.arrays import HashArray, Int64Array
from clickodds.schema.fields import Cross, Schema
from clickodds_training.statistics.counting import Observations
from clickodds_training.statistics.selection import (
    SMOOTHING_GRID,
    StatisticsSelection,
    StatisticsSelector,
)

# A secondary target with fewer rows of a class keeps the default smoothing, and adds no cross.
MIN_CLASS_ROWS = 300
SECONDARY_CROSS_FRACTION = 1 / 3
"""The part of `max_crosses` that is reserved for the secondary targets."""
# The search scores every pair of fields, so this keeps it cheaper than the primary target's.
MAX_SECONDARY_CROSSED_FIELDS = 16


def select_statistics(
    schema: Schema,
    encoded: HashArray,
    rows: Observations,
    train_count: int,
    named_crosses: Sequence[Cross],
    max_crosses: int,
) -> tuple[StatisticsSelection, tuple[float, ...]]:
    """The primary target selects the time decay. Each target selects a smoothing, and adds crosses.

    Returns:
        The primary target's selection with all crosses, and each secondary target's smoothing.
    """
    labels = rows.labels[:train_count]
    class_counts = np.minimum((labels == 0).sum(axis=0), (labels == 1).sum(axis=0))
    targets = [
        index for index, count in enumerate(class_counts) if index and count >= MIN_CLASS_ROWS
    ]
    reserved_count = int(max_crosses * SECONDARY_CROSS_FRACTION) if targets else 0
    primary = StatisticsSelector(
        schema, encoded, replace(rows, labels=rows.labels[:, :1]), train_count
    ).select(named_crosses, max_crosses - reserved_count)

    crosses, smoothings = primary.crosses, [SMOOTHING_GRID[0]] * len(class_counts)
    for order, target in enumerate(targets):
        indices, target_rows = _select_labeled_rows(rows, target)
        selector = StatisticsSelector(
            schema,
            encoded[indices],
            target_rows,
            int((indices < train_count).sum()),
            half_lives=[primary.half_life],
            max_crossed_fields=MAX_SECONDARY_CROSSED_FIELDS,
        )
        added_count = (max_crosses - len(crosses)) // (len(targets) - order)
        selection = selector.select(crosses, len(crosses) + added_count)
        crosses, smoothings[target] = selection.crosses, selection.smoothing
    return replace(primary, crosses=crosses), tuple(smoothings[1:])


def _select_labeled_rows(rows: Observations, target: int) -> tuple[Int64Array, Observations]:
    """Return the rows that have the label of `target`, weighted to undo negative sampling."""
    weights = rows.target_weights[:, target]
    weights = np.where(rows.labels[:, 0] == 0, weights / rows.negative_rate, weights)
    indices = np.flatnonzero(~np.isnan(rows.labels[:, target]))
    target_rows = Observations(rows.labels[:, [target]], weights, rows.ages)
    return indices, target_rows.select(indices)
