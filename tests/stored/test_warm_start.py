"""Warm starts from the bundles of every released format.

The keys of `weights.npz` are torch attribute names, so renaming an attribute breaks these tests.
"""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.special import logit

from clickodds import Predictor
from clickodds_training import train
from clickodds_training.history.synthetic import write_feed

STORED_MODELS = sorted(
    {path.parents[1] for path in Path(__file__).parent.glob("format-*/*/*/manifest.json")}
)
# With these learning rates, the new version must reproduce its parent.
FROZEN_OPTIONS = {"learning_rate": 1e-12, "table_rate": 1e-12, "effort": 0, "epochs": 1}


def read_manifest(version_directory):
    return json.loads((version_directory / "manifest.json").read_text())


def predict_uncalibrated_logits(version_directory, rows, history):
    calibration = read_manifest(version_directory)["calibration"]
    probabilities = Predictor.load(version_directory).predict(rows, history=history)
    offset = calibration["shift"] + np.log(calibration["negative_rate"])
    return (logit(probabilities.astype(float)) - offset) / calibration["scale"]


@pytest.mark.parametrize(
    "model_directory", STORED_MODELS, ids=lambda path: f"{path.parent.name}-{path.name}"
)
def test_warm_start_loads_parent_weights_and_embeddings(model_directory, tmp_path):
    (parent,) = (path.parent for path in model_directory.glob("*/manifest.json"))
    manifest = read_manifest(parent)
    expected = json.loads((model_directory.parent / "expected.json").read_text())
    rows = expected[model_directory.name][0]
    if manifest["history_length"]:
        write_feed(tmp_path, row_count=400, user_count=10, item_count=20)
        log = history = pl.read_csv(tmp_path / "train.csv")
    else:
        log = pl.DataFrame(rows * 30).with_columns(click=pl.int_range(pl.len()) % 7 == 0)
        history = ()

    child = Path(
        train(
            log,
            tmp_path / "child",
            warm_start=parent,
            negative_rate=manifest["calibration"]["negative_rate"],
            seed=1,
            report=False,
            quiet=True,
            **FROZEN_OPTIONS,
        )
    )

    assert read_manifest(child)["training"]["warm_start"] == manifest["version"]
    with np.load(parent / "weights.npz") as before, np.load(child / "weights.npz") as after:
        assert set(before) <= set(after)
        for key in set(before) - {"uses"}:
            np.testing.assert_allclose(after[key], before[key], atol=1e-6, err_msg=key)
    parent_logits = predict_uncalibrated_logits(parent, rows, history)
    child_logits = predict_uncalibrated_logits(child, rows, history)
    assert np.ptp(parent_logits) > 1e-3
    np.testing.assert_allclose(child_logits, parent_logits, rtol=0, atol=2e-5)
