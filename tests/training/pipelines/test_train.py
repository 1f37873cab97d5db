"""`train`, from a frame to a version: accuracy, warm starts and invalid settings."""

import subprocess
import sys

import numpy as np
import onnx
import polars as pl
import pytest

from clickodds import Predictor
from clickodds.artifacts.versions import list_versions
from clickodds.errors import InputError
from clickodds_training import train
from clickodds_training.evaluation.metrics import compute_log_loss
from tests.support.training_data import SMALL_MODEL_OPTIONS, generate_interaction_log

LOG, _ = generate_interaction_log()
TEST_ROWS, TRUE_PROBABILITIES = generate_interaction_log(2000, seed=1)


@pytest.fixture(scope="module")
def fnn_result(tmp_path_factory):
    options = SMALL_MODEL_OPTIONS | {"epochs": 20, "refit": True}
    return train(LOG, tmp_path_factory.mktemp("fnn"), **options)


def test_default_model_learns_interactions(fnn_result):
    predictor = Predictor.load(fnn_result)
    errors = np.abs(predictor.predict(TEST_ROWS) - TRUE_PROBABILITIES)
    assert errors.mean() < 0.06  # A linear model reaches 0.15.
    unseen = predictor.predict([dict.fromkeys(["site", "ad", "device", "tags"], "new")])
    assert unseen[0] == pytest.approx(LOG["click"].mean(), rel=0.25)


def test_default_graph_is_compact_and_has_no_local_paths(fnn_result):
    model = onnx.load(fnn_result.path / "network.onnx")
    assert [node.op_type for node in model.graph.node].count("Tanh") == 2
    assert len(model.graph.node) <= 40
    assert b"site-packages" not in model.SerializeToString()


def test_reported_metrics_come_from_holdout_model(fnn_result):
    trained = fnn_result.trained
    labels, holdout, _ = trained.validation_predictions
    refitted = trained.predict_probabilities(trained.data.validation)
    assert fnn_result.metrics["log_loss"] == compute_log_loss(labels, holdout)
    assert compute_log_loss(labels, refitted) < fnn_result.metrics["log_loss"]
    assert refitted.mean() == pytest.approx(holdout.mean(), rel=0.02)


def test_warm_start_keeps_old_values_and_learns_new_values(fnn_result, tmp_path):
    new_log, _ = generate_interaction_log(3000, seed=2, ad_count=12)
    new_log = new_log.filter(~pl.col("ad").is_in(["a0", "a1"]))
    result = train(new_log, tmp_path, warm_start=fnn_result, report=False)
    rows, probabilities = generate_interaction_log(3000, seed=3, ad_count=12)
    errors_before, errors_after = (
        np.abs(Predictor.load(version).predict(rows) - probabilities)
        for version in (fnn_result, result)
    )
    is_new, is_retired = (
        rows["ad"].is_in(ads).to_numpy() for ads in (["a10", "a11"], ["a0", "a1"])
    )
    assert errors_after[is_new].mean() < 0.6 * errors_before[is_new].mean()
    assert errors_after[is_retired].mean() < 0.06
    assert result.bundle.manifest.training.warm_start == fnn_result.version


def test_warm_start_keeps_ensemble_at_different_negative_rate(tmp_path):
    first = train(LOG, tmp_path, model="auto", **SMALL_MODEL_OPTIONS | {"epochs": 4})
    member_weights = first.trained.final_ensemble.member_weights
    assert len(member_weights) > 1
    new_log, _ = generate_interaction_log(4000, seed=2)
    new_log = new_log.filter((pl.col("click") == 1) | (pl.int_range(pl.len()) % 4 == 0))
    options = {"effort": 0, "epochs": 1, "calibrate": False, "report": False}
    second = train(new_log, tmp_path, warm_start=tmp_path, negative_rate=0.25, **options)
    assert list_versions(tmp_path) == [first.version, second.version]
    assert second.trained.final_ensemble.member_weights == member_weights
    before, after = (Predictor.load(version).predict(TEST_ROWS) for version in (first, second))
    assert after.mean() == pytest.approx(before.mean(), rel=0.1)
    assert np.corrcoef(before, after)[0, 1] > 0.95


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "fmm"}, "no model 'fmm'; choose from auto, "),
        ({"learning_rat": 0.1}, "did you mean 'learning_rate'"),
        ({"epochs": 0}, "epochs cannot be 0"),
        ({"negative_rate": 10}, "negative_rate cannot be 10"),
        ({"pretraining": ["rmb"]}, "no pre-training 'rmb'"),
        ({"device": "cuda:99"}, "no device cuda:99"),
    ],
)
def test_invalid_setting_is_named_and_nothing_is_written(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(LOG, tmp_path / "model", **SMALL_MODEL_OPTIONS | options)
    assert not (tmp_path / "model").exists()


def test_version_directory_is_rejected_as_output(fnn_result):
    with pytest.raises(InputError, match="is a version, which is immutable"):
        train(LOG, fnn_result.path)


def test_warm_start_rejects_architecture_change(fnn_result, tmp_path):
    with pytest.raises(InputError, match="factors = 4, which a warm start cannot change"):
        train(LOG, tmp_path, warm_start=fnn_result, factors=8)


def test_importing_package_does_not_import_torch():
    code = "import sys, clickodds_training; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
