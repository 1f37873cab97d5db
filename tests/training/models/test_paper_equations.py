"""LR, FM and FNN against reference implementations of Zhang, Du and Wang's equations."""

from itertools import combinations

import numpy as np
import pytest
import torch

from clickodds.schema.fields import Field, Schema
from clickodds_training.config.hyperparameters import Hyperparameters
from clickodds_training.data.batches import EmbeddingLookup, RowSource
from clickodds_training.data.dataset import EncodedRows
from clickodds_training.models.base import Dropout
from clickodds_training.models.state import ModelState
from clickodds_training.optim.kernels import train_fm
from clickodds_training.trainer.initialization import initialize_from_fm

SCHEMA = Schema(fields=[Field(name="a"), Field(name="b", kind="list", slots=2), Field(name="c")])
IDS = np.int32([[4, 6, 7, 9], [5, 8, 0, 3]])


def create_random_state(model_name, schema=SCHEMA, id_count=10, **overrides):
    torch.manual_seed(0)
    hyperparameters = Hyperparameters(model=model_name, init_scale=0.3, **overrides)
    state = ModelState.create_random(hyperparameters, schema, id_count)
    state.model.bias.data.fill_(-0.7)
    return state


def predict_logits(state, ids=IDS, schema=SCHEMA):
    return state.predict_logits(RowSource(EncodedRows(ids, np.zeros(len(ids), np.float32)), schema))


def pool_fields(table, ids):
    list_ids = [value_id for value_id in ids[1:3] if value_id]
    return [table[ids[0]], table[list_ids].mean(0), table[ids[3]]]


def evaluate_equation_6(bias, table, ids):
    fields = pool_fields(table, ids)
    interactions = sum(first[1:] @ second[1:] for first, second in combinations(fields, 2))
    return bias + sum(field[0] for field in fields) + interactions


@pytest.mark.parametrize("model_name", ["lr", "fm"])
def test_shallow_model_matches_equation_6(model_name):
    state = create_random_state(model_name)
    expected = [evaluate_equation_6(-0.7, state.embedding_table.numpy(), ids) for ids in IDS]
    np.testing.assert_allclose(predict_logits(state), expected, atol=1e-6)


def test_fnn_matches_equations_1_to_5():
    state = create_random_state("fnn", hidden=(7, 5))
    b3, w1, b1, w2, b2, w3 = (tensor.detach().numpy() for tensor in state.model.parameters())
    for ids, logit in zip(IDS, predict_logits(state), strict=True):
        z = np.concatenate(pool_fields(state.embedding_table.numpy(), ids))
        assert logit == pytest.approx((w3 @ np.tanh(w2 @ np.tanh(w1 @ z + b1) + b2) + b3)[0])


@pytest.mark.parametrize("model_name", ["lr", "fm"])
@pytest.mark.parametrize("row", [0, 1])
def test_fm_kernel_applies_adagrad_to_gradient_of_equation_6(model_name, row):
    initial = create_random_state(model_name).embedding_table
    table, bias = initial.clone().requires_grad_(), torch.tensor([-0.7], requires_grad=True)
    loss = -2 * torch.log(torch.sigmoid(evaluate_equation_6(bias, table, IDS[row].tolist())))
    ids = [value_id for value_id in IDS[row].tolist() if value_id]
    penalty = 0.1 * table[ids, 0].square().sum() + 0.2 * table[ids, 1:].square().sum()
    (loss + penalty / 2).backward()
    linear, factors = table.grad[:, :1], table.grad[:, 1:]
    squares = [linear.square(), factors.square().mean(1, keepdim=True).expand_as(factors)]
    expected = initial - 0.5 * table.grad / (1 + torch.cat(squares, 1)).sqrt()

    actual, actual_bias = initial.numpy().copy(), np.float32([-0.7])
    optimizer_state = np.tile(np.float32([1, 1, 0.1, 0.2]), (10, 1))
    batch = IDS[row : row + 1], np.array(SCHEMA.slot_offsets), np.float32([1]), np.float32([2])
    scratch = np.empty((4, initial.shape[1]), np.float32), np.empty(3, np.float32)
    actual_loss = train_fm(actual, optimizer_state, actual_bias, *batch, np.float32(0.5), *scratch)
    assert actual_loss == pytest.approx(loss.item(), rel=1e-5)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    gradient = bias.grad.item()
    expected_bias = -0.7 - 0.5 * gradient / np.sqrt(1 + gradient**2)
    assert actual_bias[0] == pytest.approx(expected_bias, abs=1e-6)


@pytest.mark.parametrize("slot_count", [1, 3])
@pytest.mark.parametrize(
    ("activation", "hidden", "tolerance"),
    [("tanh", (300, 100), 0.03), ("tanh", (200, 300, 100), 0.03), ("relu", (300, 100), 0.25)],
)
def test_fnn_initialized_from_fm_approximates_its_logits(activation, hidden, tolerance, slot_count):
    schema = Schema(fields=[Field(name=name, kind="list", slots=slot_count) for name in "abcd"])
    ids = np.random.default_rng(0).integers(1, 500, (2000, 4 * slot_count), np.int32)
    fm = create_random_state("fm", schema, 500)
    fnn = create_random_state("fnn", schema, 500, activation=activation, hidden=hidden)
    fnn.embedding_table.copy_(fm.embedding_table)
    with torch.no_grad():
        initialize_from_fm(fnn, EmbeddingLookup.from_schema(ids, schema))
    expected = predict_logits(fm, ids, schema)
    if slot_count > 1:
        tolerance = 0.4  # The approximation omits the interactions within a list field.
    rmse = np.sqrt(np.square(predict_logits(fnn, ids, schema) - expected).mean())
    assert rmse < tolerance * expected.std()


@pytest.mark.parametrize("row_count", [128, 100])
def test_dropout_preserves_mean_and_never_drops_reserved_units(row_count):
    torch.manual_seed(0)
    dropout = Dropout(0.25)
    dropout.spared.fill_(3)
    outputs = dropout(torch.ones(row_count, 400))
    assert (outputs[:, :3] == 1).all()
    assert (outputs == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert outputs.mean() == pytest.approx(1, abs=0.02)
    assert (dropout.eval()(torch.ones(row_count, 400)) == 1).all()
