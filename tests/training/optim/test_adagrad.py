"""Embedding lookups and sparse updates: the CPU kernels, and the torch code that a GPU runs."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from clickodds.schema.fields import Field, Schema
from clickodds_training.data.batches import EmbeddingLookup
from clickodds_training.optim.adagrad import CompiledRowAdagrad, RowAdagrad
from clickodds_training.optim.lookup import gather_embeddings, gather_embeddings_in_torch
from clickodds_training.optim.weighted_pooling import (
    WeightedPoolingOptimizer,
    compute_weighted_mean,
)

ID_COUNT = 40
given_lookup_shapes = given(
    slot_counts=st.lists(st.integers(1, 4), min_size=1, max_size=4),
    embedding_dim=st.integers(1, 20),
    mode=st.sampled_from(["fields", "sum"]),
    seed=st.integers(0, 1000),
)


def generate_lookup_and_table(slot_counts, embedding_dim, seed):
    rng = np.random.default_rng(seed)
    fields = [
        Field(name=f"f{index}", kind="list", slots=count) for index, count in enumerate(slot_counts)
    ]
    ids = [
        rng.integers(1, ID_COUNT // 2, (9, count))
        * (np.arange(count) <= rng.integers(count, size=(9, 1)))
        for count in slot_counts
    ]
    table = torch.from_numpy(rng.normal(size=(ID_COUNT, embedding_dim)).astype(np.float32))
    table[0] = 0
    lookup = EmbeddingLookup.from_schema(np.hstack(ids).astype(np.int32), Schema(fields=fields))
    return lookup, table


@settings(max_examples=30)
@given_lookup_shapes
def test_torch_pooling_matches_serving_kernel(slot_counts, embedding_dim, mode, seed):
    lookup, table = generate_lookup_and_table(slot_counts, embedding_dim, seed)
    expected = gather_embeddings(table, lookup, mode)
    np.testing.assert_allclose(gather_embeddings_in_torch(table, lookup, mode), expected, atol=1e-5)


@pytest.mark.parametrize("optimizer_class", [CompiledRowAdagrad, RowAdagrad])
@settings(max_examples=20)
@given_lookup_shapes
def test_sparse_update_matches_dense_adagrad_and_skips_unused_ids(
    optimizer_class, slot_counts, embedding_dim, mode, seed
):
    lookup, table = generate_lookup_and_table(slot_counts, embedding_dim, seed)
    unused_ids = np.setdiff1d(np.arange(ID_COUNT), lookup.ids[lookup.ids > 0])
    initial, expected, accumulators = table.clone(), table.clone(), torch.full((ID_COUNT, 1), 0.5)
    optimizer = optimizer_class(table, 0.1, 0.5, 0.01)
    for _ in range(2):
        dense = expected.clone().requires_grad_()
        pooled = gather_embeddings_in_torch(dense, lookup, mode)
        penalty = gather_embeddings_in_torch(dense.square(), lookup, mode).sum() * 0.01 / 2
        (pooled.sin().sum() + penalty).backward()
        accumulators += dense.grad.square().mean(1, keepdim=True)
        expected -= 0.1 * dense.grad / accumulators.sqrt()
        gradient = gather_embeddings(table, lookup, mode).cos()
        optimizer.apply_gradients(*optimizer.accumulate_gradients([(lookup, gradient)]))
    np.testing.assert_allclose(table, expected, atol=1e-5)
    assert torch.equal(table[unused_ids], initial[unused_ids])
    assert not torch.equal(table, initial)


def test_weighted_pooling_applies_adagrad_to_vectors_and_log_weights():
    torch.manual_seed(0)
    parameters = torch.randn(5, 4)  # Each row is a vector and its log weight.
    parameters[0] = 0
    weights = parameters[:, -1:].exp()
    table = torch.cat([parameters[:, :-1] * weights, weights - 1], dim=1)
    lookup = EmbeddingLookup(np.int32([[1, 2, 4, 0]]), np.array([0, 4]), np.ones(4, np.int32))
    pooled = gather_embeddings(table, lookup).requires_grad_()
    tokens = parameters[[1, 2, 4]].requires_grad_()
    expected_mean = tokens[:, -1].softmax(0) @ tokens[:, :-1]
    torch.testing.assert_close(compute_weighted_mean(pooled)[0, 0], expected_mean)

    compute_weighted_mean(pooled).square().sum().backward()
    expected_mean.square().sum().backward()
    optimizer = WeightedPoolingOptimizer(CompiledRowAdagrad(table, 0.1, 1.0, torch.zeros(5)))
    optimizer.apply_gradients(*optimizer.accumulate_gradients([(lookup, pooled.grad)]))
    expected = tokens - 0.1 * tokens.grad / (1 + tokens.grad.square().mean(1, keepdim=True)).sqrt()
    torch.testing.assert_close(compute_weighted_mean(table[[1, 2, 4]]), expected[:, :-1])
    torch.testing.assert_close(table[[1, 2, 4], -1].log1p(), expected[:, -1])
