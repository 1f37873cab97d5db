"""Embedding lookup with mean pooling by field, for training and inference."""

from typing import Literal

import numpy as np

from clickodds.arrays import Float32Array, IdArray, Int64Array
from clickodds.features.vocabulary import PADDING_ID, PREFETCH_DISTANCE
from clickodds.kernels.jit import kernel, prefetch
from clickodds.schema.fields import Schema

PoolingMode = Literal["fields", "sum"]
"""Whether to keep one embedding per field, or to sum over the fields."""


@kernel
def _pool_rows(
    embedding_table: Float32Array, ids: IdArray, slot_offsets: Int64Array, output: Float32Array
) -> None:
    embedding_dim = output.shape[2]
    sum_fields = output.shape[1] == 1
    for row in range(len(ids)):
        for prefetch_id in ids[min(row + PREFETCH_DISTANCE, len(ids) - 1)]:
            prefetch(embedding_table, np.int64(prefetch_id))
            # The end of the embedding is often in another cache line.
            prefetch(embedding_table, np.int64(prefetch_id) + 1)
        for field in range(len(slot_offsets) - 1):
            start = end = slot_offsets[field]
            while end < slot_offsets[field + 1] and ids[row, end] != PADDING_ID:
                end += 1
            pooled = output[row, 0 if sum_fields else field]
            if end - start == 1 and not sum_fields:
                embedding = embedding_table[ids[row, start]]
                for index in range(embedding_dim):
                    pooled[index] = embedding[index]
                continue
            if field == 0 or not sum_fields:
                for index in range(embedding_dim):
                    pooled[index] = 0
            weight = np.float32(1 / (end - start))
            for slot in range(start, end):
                embedding = embedding_table[ids[row, slot]]
                for index in range(embedding_dim):
                    pooled[index] += weight * embedding[index]


def pool_embeddings(
    embedding_table: Float32Array,
    ids: IdArray,
    slot_offsets: Int64Array,
    mode: PoolingMode,
    count_columns: int = 0,
) -> Float32Array:
    """Look up embeddings and average them within each field.

    Args:
        embedding_table: [id_count, embedding_dim].
        ids: [row_count, slot_count], not bounds-checked. A field ends at its first padding id.
        slot_offsets: [field_count + 1], as in `Schema.slot_offsets`.
        count_columns: The number of trailing table columns that are not part of the embedding.

    Returns:
        [row_count, field_count, embedding_dim], or [row_count, 1, embedding_dim] in mode "sum".
    """
    group_count = len(slot_offsets) - 1 if mode == "fields" else 1
    output = np.empty((len(ids), group_count, embedding_table.shape[1] - count_columns), np.float32)
    _pool_rows(embedding_table, ids, slot_offsets, output)
    return output


class EmbeddingPooler:
    """`pool_embeddings` bound to a schema and a pooling mode."""

    def __init__(self, schema: Schema, mode: PoolingMode, count_columns: int = 0) -> None:
        self._count_columns = count_columns
        self._slot_offsets = np.array(schema.slot_offsets, np.int64)
        self._mode = mode

    def __call__(self, embedding_table: Float32Array, ids: IdArray) -> Float32Array:
        return pool_embeddings(
            embedding_table, ids, self._slot_offsets, self._mode, self._count_columns
        )
