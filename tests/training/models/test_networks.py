"""SNN, DeepFM, PNN, DCN-V2 and FinalMLP against numpy implementations of their papers."""

from itertools import combinations_with_replacement

import numpy as np
import pytest
import torch
from scipy.special import expit

from clickodds.errors import InputError
from clickodds.schema.fields import Field, Schema
from clickodds_training.config.hyperparameters import ArchitectureConfig
from clickodds_training.models.registry import get_model_class
from tests.support.training_data import generate_interaction_log, train_small_model

SCHEMA = Schema(fields=tuple(Field(name=name) for name in "abc"))
EMBEDDINGS = np.random.default_rng(0).normal(0, 0.5, (5, 3, 4)).astype(np.float32)


def create_random_model(model_name, **overrides):
    """Return a model with random values in every parameter, and those values by name."""
    torch.manual_seed(0)
    values = {"factors": 3, "hidden": (6, 8), "activation": "tanh"} | overrides
    model = get_model_class(model_name)(SCHEMA, ArchitectureConfig(model=model_name, **values))
    for parameter in model.eval().requires_grad_(False).parameters():
        parameter.normal_(0, 0.4)
    return model, {name: parameter.numpy() for name, parameter in model.named_parameters()}


def evaluate_mlp(params, prefix, inputs):
    for index in (0, 3):
        weight, bias = params[f"{prefix}.{index}.weight"], params[f"{prefix}.{index}.bias"]
        inputs = np.tanh(weight @ inputs + bias)
    return inputs


def evaluate_fm(row):
    return row[:, 0].sum() + sum(row[i, 1:] @ row[j, 1:] for i in range(3) for j in range(i))


def evaluate_deepfm(params, row):
    hidden = evaluate_mlp(params, "hidden", row.ravel())
    return evaluate_fm(row) + params["output.weight"][0] @ hidden


def evaluate_pnn(params, row):
    products = [row[i, 1:] @ row[j, 1:] for i, j in combinations_with_replacement(range(3), 2)]
    return params["output.weight"][0] @ evaluate_mlp(params, "hidden", np.append(row, products))


def evaluate_dcnv2(params, row):
    crossed = inputs = row.ravel()
    for index in range(2):
        weight, bias = params[f"cross.{index}.weight"], params[f"cross.{index}.bias"]
        crossed = inputs * (weight @ crossed + bias) + crossed
    return params["output.weight"][0] @ np.append(crossed, evaluate_mlp(params, "hidden", inputs))


def evaluate_finalmlp(params, row):
    first, second = (
        evaluate_mlp(params, f"streams.{index}", 2 * expit(params["gates"][index]) * row.ravel())
        for index in (0, 1)
    )
    heads = zip(np.split(first, 4), params["heads"], np.split(second, 4), strict=True)
    bilinear = sum(left @ weight @ right for left, weight, right in heads)
    return params["output.weight"][0] @ np.append(first, second) + bilinear


REFERENCES = {
    "deepfm": evaluate_deepfm,
    "pnn": evaluate_pnn,
    "dcnv2": evaluate_dcnv2,
    "finalmlp": evaluate_finalmlp,
}


@pytest.mark.parametrize("model_name", REFERENCES)
def test_network_matches_reference_implementation(model_name):
    model, params = create_random_model(model_name)
    expected = [params["bias"][0] + REFERENCES[model_name](params, row) for row in EMBEDDINGS]
    np.testing.assert_allclose(model(torch.tensor(EMBEDDINGS)), expected, atol=1e-5)


def test_snn_matches_equation_10_followed_by_mlp():
    model, params = create_random_model("snn-rbm", start="random", hidden=(4, 6, 8))
    table = EMBEDDINGS.reshape(15, 4)
    one_hot = np.isin(np.arange(15), [2, 7, 11])
    activations = expit(table.T @ one_hot + params["bottom_bias"])
    # The model centers the activations, which is equivalent to this bias.
    params["hidden.0.bias"] = params["hidden.0.bias"] - params["hidden.0.weight"].sum(1) / 2
    hidden = evaluate_mlp(params, "hidden", activations)
    expected = params["bias"] + params["output.weight"] @ hidden
    pooled = torch.tensor(table[[2, 7, 11]].sum(0))[None, None]
    np.testing.assert_allclose(model(pooled), expected, atol=1e-5)


@pytest.mark.parametrize("model_name", ["deepfm", "dcnv2"])
def test_network_initialized_from_fm_reproduces_its_logits(model_name):
    model, params = create_random_model(model_name)
    model.initialize_from_fm(torch.zeros(1, 4), torch.tensor(EMBEDDINGS), torch.ones(1))
    expected = [params["bias"][0] + evaluate_fm(row) for row in EMBEDDINGS]
    np.testing.assert_allclose(model(torch.tensor(EMBEDDINGS)), expected, atol=1e-5)


@pytest.mark.parametrize("model_name", ["snn-rbm", "snn-dae", *REFERENCES])
def test_network_learns_interaction_that_lr_cannot(model_name):
    log, _ = generate_interaction_log()
    network, linear = (train_small_model(log, model=name, epochs=15) for name in (model_name, "lr"))
    assert network.metrics["auc"] > linear.metrics["auc"] + 0.08


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "snn-rbm", "start": "fm"}, "cannot be initialized from an FM"),
        ({"model": "finalmlp", "pretraining": ["dae"]}, "no single stack"),
        ({"pretraining": ["layers"]}, "choose from dae, rbm"),
    ],
)
def test_settings_incompatible_with_model_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        train_small_model(generate_interaction_log(500)[0], **options)
