"""Pre-training against reference implementations on dense one-hot vectors."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

from clickodds.inference.onnx_session import EMBEDDINGS_INPUT
from clickodds_training.config.hyperparameters import Hyperparameters
from clickodds_training.config.paper_preset import get_paper_preset
from clickodds_training.pretraining import dae, rbm
from clickodds_training.pretraining.hidden_layers import TiedLayer, pretrain_hidden_layers
from clickodds_training.pretraining.input_layer import InputLayerParameters, pretrain_input_layer
from clickodds_training.pretraining.negative_sampling import NegativeSampler, SampledUnits
from clickodds_training.trainer.context import TrainerContext
from clickodds_training.trainer.initialization import initialize_model
from tests.support.training_data import (
    generate_interaction_log,
    prepare_training_data,
    train_small_model,
)

CONTEXT = TrainerContext()
SNN = Hyperparameters(model="snn-rbm", start="random", hidden=(16, 12, 6), pretraining_rate=0.05)
HIGH_CORRUPTION = SNN.with_overrides(corruption=0.6)
IDS = np.array([[1, 3, 4, 6, 7, 0], [2, 1, 3, 7, 8, 6]], np.int32)
VALUES = np.array([[1, 0, 0, 1, 0, 0], [1, 0, 0, 0.5, 0.5, 0]], np.float32)


@pytest.fixture(scope="module")
def data():
    """The site determines the publisher, so the inputs have structure to learn without labels."""
    log = generate_interaction_log(3000)[0].with_columns(publisher="of " + pl.col("site"))
    return prepare_training_data(log, list="tags")


def create_random_layer():
    rng = np.random.default_rng(0)
    arrays = (rng.normal(size=size).astype(np.float32) for size in ((10, 5), 5, 10))
    layer = InputLayerParameters(*arrays)
    layer.embedding_table[0] = layer.visible_bias[0] = 0
    return layer


def densify_row(row, values=VALUES):
    """Return the row's input over all ten units, and the mask of its sampled units."""
    inputs, mask = np.zeros(10), np.zeros(10)
    inputs[IDS[row]], mask[IDS[row]] = values[row], IDS[row] > 0
    return inputs, mask


def assert_step_matches(train_step, expected_parameters):
    layer = create_random_layer()
    train_step(layer, SampledUnits(IDS, VALUES), HIGH_CORRUPTION, np.random.default_rng(1))
    for actual, expected in zip(layer, expected_parameters, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    is_changed = (layer.embedding_table != create_random_layer().embedding_table).any(axis=1)
    assert np.flatnonzero(~is_changed).tolist() == [0, 5, 9]


def test_sampled_rbm_step_matches_contrastive_divergence():
    weight, hidden_bias, visible_bias = (array.astype(float) for array in create_random_layer())
    for row, noise in enumerate(np.random.default_rng(1).random((2, 5), np.float32)):
        v0, mask = densify_row(row)
        h0 = expit(v0 @ weight + hidden_bias)
        v1 = mask * expit(weight @ (noise < h0) + visible_bias)
        h1 = expit(v1 @ weight + hidden_bias)
        weight += 0.05 * (np.outer(v0, h0) - np.outer(v1, h1))
        hidden_bias += 0.05 * (h0 - h1)
        visible_bias += 0.05 * (v0 - v1)
    assert_step_matches(rbm.train_input_layer, (weight, hidden_bias, visible_bias))


def test_sampled_dae_step_matches_sgd_on_cross_entropy():
    parameters = [torch.tensor(array, dtype=float) for array in create_random_layer()]
    weight, hidden_bias, visible_bias = parameters
    keep = np.random.default_rng(1).random(IDS.shape, np.float32) >= HIGH_CORRUPTION.corruption
    assert 0 < (VALUES * keep).sum() < VALUES.sum()
    for row in range(2):
        inputs, mask = map(torch.tensor, densify_row(row))
        corrupted = torch.tensor(densify_row(row, VALUES * keep)[0])
        for parameter in parameters:
            parameter.requires_grad_()
        hidden = torch.sigmoid(corrupted @ weight + hidden_bias)
        outputs = torch.sigmoid(weight @ hidden + visible_bias)
        loss = -(mask * (inputs * outputs.log() + (1 - inputs) * (1 - outputs).log())).sum()
        gradients = torch.autograd.grad(loss, parameters)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(False).sub_(0.05 * gradient)
    assert_step_matches(dae.train_input_layer, parameters)


@pytest.mark.parametrize("method", [rbm, dae])
def test_hidden_layer_update_matches_equations(method):
    torch.manual_seed(0)
    layer = TiedLayer(torch.randn(4, 6), torch.randn(4), torch.randn(6), torch.nn.Tanh())
    visible = torch.randn(9, 6)
    weight, hidden_bias, visible_bias = (tensor.numpy() for tensor in layer.parameters())
    v0 = visible.numpy()
    torch.manual_seed(1)
    if method is rbm:  # Hidden units are -1 or 1, and visible units are Gaussian.
        is_active = torch.rand(9, 4).numpy() < expit(2 * (v0 @ weight.T + hidden_bias))
        v1 = (2 * is_active - 1) @ weight + visible_bias
        h0, h1 = np.tanh(v0 @ weight.T + hidden_bias), np.tanh(v1 @ weight.T + hidden_bias)
        expected_sums = h0.T @ v0 - h1.T @ v1, (h0 - h1).sum(0), (v0 - v1).sum(0)
    else:
        corrupted = v0 * (torch.rand(9, 6).numpy() >= SNN.corruption)
        hidden = np.tanh(corrupted @ weight.T + hidden_bias)
        residual = v0 - (hidden @ weight + visible_bias)
        delta = (residual @ weight.T) * (1 - hidden**2)
        expected_sums = hidden.T @ residual + delta.T @ corrupted, delta.sum(0), residual.sum(0)
    torch.manual_seed(1)
    updates = method.compute_updates(layer, visible, SNN)
    for update, expected_sum in zip(updates, expected_sums, strict=True):
        np.testing.assert_allclose(update, expected_sum / 9, atol=1e-4)


@settings(max_examples=15)
@given(negative_count=st.integers(1, 12), seed=st.integers(0, 1000))
def test_sampler_draws_distinct_negatives_from_each_field(data, negative_count, seed):
    all_rows = data.train.take(np.arange(len(data.train))).lookups[EMBEDDINGS_INPUT]
    lookup, offsets = replace(all_rows, ids=all_rows.ids[:30]), all_rows.slot_offsets
    sampler = NegativeSampler(data.train, data, negative_count)
    units = sampler.sample_units(lookup, np.random.default_rng(seed))
    for field in range(len(offsets) - 1):
        slots = slice(*offsets[field : field + 2])
        field_ids = set(all_rows.ids[:, slots].flat) - {0}
        for row_ids, unit_ids, values in zip(lookup.ids, *units, strict=True):
            active_ids, in_field = set(row_ids[slots]) - {0}, np.isin(unit_ids, list(field_ids))
            assert set(unit_ids[in_field & (values > 0)]) == active_ids
            assert values[in_field].sum() == pytest.approx(1)
            expected_count = min(len(active_ids) + negative_count, len(field_ids))
            assert len(set(unit_ids[in_field])) == in_field.sum() == expected_count


def test_sampler_draws_negatives_uniformly(data):
    lookup = data.train.take(np.zeros(9000, int)).lookups[EMBEDDINGS_INPUT]
    units = NegativeSampler(data.train, data, 2).sample_units(lookup, np.random.default_rng(0))
    _, counts = np.unique(units.ids[:, 1:3], return_counts=True)  # The nine other sites.
    np.testing.assert_allclose(counts, [2000] * 9, rtol=0.08)


@pytest.mark.parametrize("method", [rbm, dae])
def test_pretraining_reduces_input_layer_reconstruction_error(method, data):
    state = initialize_model(SNN.with_overrides(pretraining_epochs=8), data, CONTEXT)
    errors = pretrain_input_layer(state, data, method.train_input_layer, 0, CONTEXT.progress)
    assert errors[-1] < 0.6 * errors[0]
    assert not state.embedding_table[0].any()


@pytest.mark.parametrize("activation", ["tanh", "relu", "sigmoid"])
@pytest.mark.parametrize("method", [rbm, dae])
def test_pretraining_reduces_each_hidden_layer_reconstruction_error(method, activation, data):
    hyperparameters = Hyperparameters(
        start="random", hidden=(24, 12), activation=activation, init_scale=0.5, pretraining_epochs=6
    )
    state = initialize_model(hyperparameters, data, CONTEXT)
    initial_table = state.embedding_table.clone()
    errors = pretrain_hidden_layers(state, data, method.compute_updates)
    assert len(errors) == 2
    assert all(after < 0.97 * before for before, after in errors)
    assert torch.equal(state.embedding_table, initial_table)


def test_paper_fnn_starts_from_fm_embeddings_and_learns():
    trained = train_small_model(generate_interaction_log()[0], **get_paper_preset("fnn"), epochs=6)
    assert trained.fit_results[0].state.hyperparameters.start == "fm-table"
    assert trained.metrics["auc"] > 0.72
