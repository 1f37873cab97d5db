"""numba kernels that update the embedding table on the CPU."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np

from clickodds.arrays import Float32Array, IdArray, Int64Array
from clickodds.features.vocabulary import PADDING_ID, PREFETCH_DISTANCE
from clickodds.kernels.jit import kernel, prefetch

Function = TypeVar("Function", bound=Callable[..., Any])

# The columns of an FM's optimizer state, [id_count, 4].
LINEAR_ACCUMULATOR, FACTOR_ACCUMULATOR, LINEAR_L2, FACTOR_L2 = range(4)
_ZERO, _ONE = np.float32(0), np.float32(1)


def fastmath_kernel(function: Function) -> Function:
    """Compile like `kernel`, but allow sums to be reassociated so that they vectorize."""
    compiled = numba.njit(
        nogil=True, error_model="numpy", _nrt=False, fastmath={"reassoc", "contract", "nsz"}
    )(function)
    with suppress(RuntimeError):  # No cache directory is writable.
        compiled.enable_caching()
    return cast(Function, compiled)


@kernel
def _prefetch_rows(table: Float32Array, ids: IdArray, row: int) -> None:
    for upcoming_id in ids[min(row + PREFETCH_DISTANCE, len(ids) - 1)]:
        prefetch(table, np.int64(upcoming_id))
        prefetch(table, np.int64(upcoming_id) + 1)  # The row often ends in the next cache line.


@kernel
def _compute_pooling_weight(ids: IdArray, row: int, start: int, end: int) -> np.float32:
    """Return 1 / the number of non-padding ids in the slots from `start` to `end`."""
    if end - start == 1:
        return _ONE
    length = 0
    for slot in range(start, end):
        length += ids[row, slot] != PADDING_ID
    return _ONE / np.float32(max(length, 1))


@fastmath_kernel
def accumulate_gradients(
    ids: IdArray,
    slot_offsets: Int64Array,
    pooled_gradients: Float32Array,
    index_by_id: IdArray,
    unique_ids: IdArray,
    gradients: Float32Array,
    unique_count: int,
) -> int:
    """Backpropagate through mean pooling, summing by id. Return the new `unique_count`.

    Args:
        pooled_gradients: [row_count, field_count or 1, embedding_dim].
        index_by_id: Each id's index in `unique_ids[:unique_count]`, or -1.
        gradients: The output, aligned with `unique_ids`. The last column counts occurrences.
    """
    embedding_dim = pooled_gradients.shape[2]
    for row in range(len(ids)):
        for upcoming_id in ids[min(row + PREFETCH_DISTANCE, len(ids) - 1)]:
            prefetch(index_by_id, np.int64(upcoming_id))
        for field in range(len(slot_offsets) - 1):
            weight = _compute_pooling_weight(ids, row, slot_offsets[field], slot_offsets[field + 1])
            pooled_gradient = pooled_gradients[row, min(field, pooled_gradients.shape[1] - 1)]
            for slot in range(slot_offsets[field], slot_offsets[field + 1]):
                value_id = ids[row, slot]
                if value_id == PADDING_ID:
                    continue
                if index_by_id[value_id] < 0:
                    index_by_id[value_id], unique_ids[unique_count] = unique_count, value_id
                    for dim in range(embedding_dim + 1):
                        gradients[unique_count, dim] = 0
                    unique_count += 1
                gradient = gradients[index_by_id[value_id]]
                for dim in range(embedding_dim):
                    gradient[dim] += weight * pooled_gradient[dim]
                gradient[embedding_dim] += weight
    return unique_count


@fastmath_kernel
def apply_adagrad(
    embedding_table: Float32Array,
    accumulators: Float32Array,
    ids: IdArray,
    gradients: Float32Array,
    learning_rate: np.float32,
    l2: Float32Array,
) -> None:
    embedding_dim = embedding_table.shape[1]
    for index, value_id in enumerate(ids):
        upcoming_id = np.int64(ids[min(index + 4 * PREFETCH_DISTANCE, len(ids) - 1)])
        prefetch(embedding_table, upcoming_id)
        prefetch(embedding_table, upcoming_id + 1)
        prefetch(accumulators, upcoming_id)
        prefetch(l2, upcoming_id)
        embedding, gradient = embedding_table[value_id], gradients[index]
        penalty, squared_norm = l2[value_id] * gradient[embedding_dim], _ZERO
        for dim in range(embedding_dim):
            gradient[dim] += penalty * embedding[dim]
            squared_norm += gradient[dim] * gradient[dim]
        accumulators[value_id] += squared_norm / np.float32(embedding_dim)
        step_size = learning_rate / np.sqrt(accumulators[value_id])
        for dim in range(embedding_dim):
            embedding[dim] -= step_size * gradient[dim]


@fastmath_kernel
def train_fm(
    embedding_table: Float32Array,
    optimizer_state: Float32Array,
    bias: Float32Array,
    ids: IdArray,
    slot_offsets: Int64Array,
    labels: Float32Array,
    weights: Float32Array,
    learning_rate: np.float32,
    pooled: Float32Array,
    pooling_weights: Float32Array,
) -> float:
    """Take one Adagrad step of an FM per row, and return the weighted sum of the log losses.

    Pooling, the loss and the update are fused for speed. With an `embedding_dim` of 1 this is
    logistic regression.

    Args:
        optimizer_state: [id_count, 4]. The padding id's row holds the accumulator of `bias`.
        pooled: Scratch buffer, [field_count + 1, embedding_dim].
        pooling_weights: Scratch buffer, [field_count].
    """
    field_count, factor_count = len(pooling_weights), embedding_table.shape[1] - 1
    vector_sum, loss = pooled[field_count], 0.0
    for row in range(len(ids)):
        _prefetch_rows(embedding_table, ids, row)
        _prefetch_rows(optimizer_state, ids, row)
        logit, interactions = bias[0], _ZERO
        for dim in range(factor_count):
            vector_sum[dim] = 0
        for field in range(field_count):
            start = end = slot_offsets[field]
            while end < slot_offsets[field + 1] and ids[row, end] != PADDING_ID:
                end += 1
            weight = pooling_weights[field] = _ONE / np.float32(end - start)
            vector = pooled[field]
            for slot in range(start, end):
                embedding = embedding_table[ids[row, slot]]
                logit += weight * embedding[0]
                for dim in range(factor_count):
                    previous = vector[dim] if slot > start else _ZERO
                    vector[dim] = weight * embedding[dim + 1] + previous
            for dim in range(factor_count):
                interactions += vector_sum[dim] * vector[dim]
                vector_sum[dim] += vector[dim]
        logit += interactions
        odds = np.exp(-abs(logit))
        loss += weights[row] * (max(logit, _ZERO) - labels[row] * logit + np.log(_ONE + odds))
        error = weights[row] * ((_ONE if logit > 0 else odds) / (_ONE + odds) - labels[row])

        optimizer_state[PADDING_ID, LINEAR_ACCUMULATOR] += error * error
        bias[0] -= learning_rate * error / np.sqrt(optimizer_state[PADDING_ID, LINEAR_ACCUMULATOR])
        for field in range(field_count):
            vector, field_error = pooled[field], error * pooling_weights[field]
            for slot in range(slot_offsets[field], slot_offsets[field + 1]):
                if ids[row, slot] == PADDING_ID:
                    break
                embedding, state = embedding_table[ids[row, slot]], optimizer_state[ids[row, slot]]
                gradient = field_error + state[LINEAR_L2] * embedding[0]
                state[LINEAR_ACCUMULATOR] += gradient * gradient
                embedding[0] -= learning_rate * gradient / np.sqrt(state[LINEAR_ACCUMULATOR])
                if not factor_count:
                    continue
                l2, squared_norm = state[FACTOR_L2], _ZERO
                for dim in range(factor_count):
                    other_fields = vector_sum[dim] - vector[dim]
                    gradient = field_error * other_fields + l2 * embedding[dim + 1]
                    squared_norm += gradient * gradient
                state[FACTOR_ACCUMULATOR] += squared_norm / np.float32(factor_count)
                step_size = learning_rate / np.sqrt(state[FACTOR_ACCUMULATOR])
                for dim in range(factor_count):
                    other_fields = vector_sum[dim] - vector[dim]
                    gradient = field_error * other_fields + l2 * embedding[dim + 1]
                    embedding[dim + 1] -= step_size * gradient
    return loss
