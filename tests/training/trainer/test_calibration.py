"""Platt scaling, and the correction for negative downsampling."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

from clickodds import Predictor
from clickodds_training import train
from clickodds_training.trainer.calibration import fit_scale_and_shift
from tests.support.training_data import SMALL_MODEL_OPTIONS, generate_interaction_log

TEST_ROWS, TRUE_PROBABILITIES = generate_interaction_log(5000, seed=1, bias=-5)
FM_OPTIONS = SMALL_MODEL_OPTIONS | {"model": "fm", "epochs": 10, "refit": True}


def generate_validation_rows(row_count, scale, shift):
    rng = np.random.default_rng(0)
    logits = rng.normal(-3, 1, row_count).astype(np.float32)
    labels = (rng.random(row_count) < expit(scale * logits + shift)).astype(np.float32)
    return logits, labels, np.ones(row_count, np.float32)


def test_calibration_recovers_true_scale_and_shift_from_many_clicks():
    fitted = fit_scale_and_shift(*generate_validation_rows(300_000, 0.7, -0.4), None)
    assert fitted == pytest.approx((0.7, -0.4), abs=0.05)


def test_calibration_stays_near_identity_without_clicks():
    logits, labels, weights = generate_validation_rows(60, 1, -50)
    scale, shift = fit_scale_and_shift(logits, labels, weights, None)
    assert expit(scale * logits + shift) == pytest.approx(expit(logits), rel=0.1)


def test_known_rate_sets_mean_prediction():
    logits, labels, weights = generate_validation_rows(500, 1, 0)
    scale, shift = fit_scale_and_shift(logits, labels, weights, 0.02)
    assert expit(scale * logits + shift).mean() == pytest.approx(0.02, rel=1e-4)


@pytest.fixture(scope="module")
def full_log():
    return generate_interaction_log(150_000, bias=-5)[0]


@pytest.mark.parametrize("option", ["negative_rate", "keep_negatives", "weight"])
def test_predictions_are_corrected_for_negative_downsampling(full_log, option, tmp_path):
    downsampled = full_log.filter((pl.col("click") == 1) | (pl.int_range(pl.len()) % 10 == 0))
    log, value = {
        "negative_rate": (downsampled, 0.1),
        "keep_negatives": (full_log, 0.1),
        "weight": (downsampled.with_columns(row_weight=1000 - 900 * pl.col("click")), "row_weight"),
    }[option]
    result = train(log, tmp_path, **FM_OPTIONS, **{option: value})
    scores, click_rate = Predictor.load(result).predict(TEST_ROWS), full_log["click"].mean()
    assert scores.mean() == pytest.approx(click_rate, rel=0.05)
    assert np.corrcoef(scores, TRUE_PROBABILITIES)[0, 1] > 0.9
    assert result.bundle.manifest.base_rate == pytest.approx(click_rate, rel=0.05)
    assert result.metrics["predicted_over_observed"] == pytest.approx(1, abs=0.2)


def test_unseen_values_score_near_base_rate_on_real_data(shared_data, tmp_path):
    log_path = shared_data / "ipinyou" / "train.csv"
    predictor = Predictor.load(train(log_path, tmp_path, effort=0, report=False))
    row = dict.fromkeys(predictor.manifest.inputs.columns, "987654321")
    assert predictor.predict([row])[0] == pytest.approx(predictor.manifest.base_rate, rel=0.35)
    baseline = predictor.explain(row).baseline
    assert baseline == pytest.approx(predictor.manifest.base_rate, rel=0.02)
