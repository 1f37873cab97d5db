"""Count statistics: the last columns of a table row count the labels observed with its value.

For each target there are a negative and a positive count, all negatives first. Their square
roots are stored, so that a float16 copy of the table holds counts of up to 4e9.
"""

from collections.abc import Sequence

import numpy as np

from clickodds.arrays import Float32Array, Float64Array, IdArray, Int64Array
from clickodds.features.vocabulary import PADDING_ID
from clickodds.kernels.jit import kernel
from clickodds.schema.fields import Schema

ITEM_WEIGHT_PRIOR = 10.0
"""A list item has weight 1 / (impressions + this), so frequent items do not hide rare ones."""


def encode_counts(counts: Float64Array) -> Float32Array:
    """Convert [id_count, 2, target_count] counts to table columns."""
    return np.sqrt(np.maximum(counts, 0)).astype(np.float32).reshape(len(counts), -1)


def decode_counts(table: Float32Array, target_count: int) -> Float64Array:
    """Return the [id_count, 2, target_count] counts of table rows."""
    columns = table[:, table.shape[1] - 2 * target_count :]
    return np.square(columns, dtype=np.float64).reshape(len(table), 2, target_count)


def get_group_offsets(schema: Schema, crosses: Sequence[object] | None = None) -> Int64Array:
    """Return the offsets of the count groups in a row of ids: the fields, then the crosses."""
    cross_count = len(schema.crosses if crosses is None else crosses)
    cross_offsets = schema.slot_count + 1 + np.arange(cross_count)
    return np.concatenate([schema.slot_offsets, cross_offsets]).astype(np.int64)


@kernel
def _pool_rows(
    table: Float32Array, ids: IdArray, group_offsets: Int64Array, output: Float32Array
) -> None:
    target_count = output.shape[3]
    first = table.shape[1] - 2 * target_count
    for row in range(len(ids)):
        for group in range(len(group_offsets) - 1):
            start, end = group_offsets[group], group_offsets[group + 1]
            if end - start == 1:
                stored = table[ids[row, start]]
                for target in range(target_count):
                    output[row, 0, group, target] = stored[first + target] ** 2
                    output[row, 1, group, target] = stored[first + target_count + target] ** 2
                continue
            for target in range(target_count):
                negatives = positives = total_weight = np.float32(0)
                for slot in range(start, end):
                    if ids[row, slot] == PADDING_ID:
                        break
                    item_negatives = table[ids[row, slot], first + target] ** 2
                    item_positives = table[ids[row, slot], first + target_count + target] ** 2
                    weight = 1 / (item_negatives + item_positives + np.float32(ITEM_WEIGHT_PRIOR))
                    negatives += weight * item_negatives
                    positives += weight * item_positives
                    total_weight += weight
                output[row, 0, group, target] = negatives / total_weight
                output[row, 1, group, target] = positives / total_weight


def pool_counts(
    table: Float32Array, ids: IdArray, group_offsets: Int64Array, target_count: int
) -> Float32Array:
    """Look up the counts of each field and cross. A list gets a weighted mean of its items'.

    Args:
        table: [id_count, width], ending with the count columns.
        ids: [row_count, slot_count + cross_count], not bounds-checked.

    Returns:
        [row_count, 2, group_count, target_count]: negatives, then positives.
    """
    output = np.empty((len(ids), 2, len(group_offsets) - 1, target_count), np.float32)
    _pool_rows(table, ids, group_offsets, output)
    return output
