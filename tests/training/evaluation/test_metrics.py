import numpy as np
import pytest
from sklearn import metrics as reference

from clickodds_training.evaluation import metrics

RANDOM = np.random.default_rng(0)
SCORES = RANDOM.uniform(0.01, 0.6, 2000).round(2)
LABELS = RANDOM.random(2000) < SCORES
WEIGHTS = RANDOM.integers(1, 5, 2000)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_metrics_match_scikit_learn(weights):
    actual = metrics.compute_metrics(LABELS, SCORES, weights)
    rate = np.average(LABELS, weights=weights)
    loss, constant_loss = (
        reference.log_loss(LABELS, scores, sample_weight=weights)
        for scores in (SCORES, np.full(2000, rate))
    )
    assert actual["auc"] == pytest.approx(
        reference.roc_auc_score(LABELS, SCORES, sample_weight=weights)
    )
    assert actual["log_loss"] == pytest.approx(loss)
    assert actual["normalised_entropy"] == pytest.approx(loss / constant_loss)
    assert actual["predicted_over_observed"] == pytest.approx(
        np.average(SCORES, weights=weights) / rate
    )


def test_auc_interval_width_matches_bootstrap():
    resampled = np.random.default_rng(1).integers(2000, size=(300, 2000))
    bootstrap_aucs = [
        metrics.compute_auc(LABELS[rows], SCORES[rows], WEIGHTS[rows]) for rows in resampled
    ]
    low, high = metrics.compute_auc_interval(LABELS, SCORES, WEIGHTS)
    assert high - low == pytest.approx(2 * 1.96 * np.std(bootstrap_aucs), rel=0.15)


def test_calibration_errors_of_opposite_sign_do_not_cancel():
    assert metrics.compute_calibration_error([1, 1, 0, 0], [0.2, 0.2, 0.8, 0.8]) == pytest.approx(
        0.8
    )


def test_undefined_metrics_are_omitted_for_one_class():
    actual = metrics.compute_metrics([0, 0], [0.5, 1.0])
    assert not {"auc", "auc_low", "normalised_entropy", "predicted_over_observed"} & set(actual)
    assert np.isfinite(actual["log_loss"])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_row_log_losses_keep_dtype_and_accept_extreme_logits(dtype):
    logits = np.array([0, 1000, 1000, -np.inf], dtype)
    losses = metrics.compute_row_log_losses(np.array([1, 1, 0, 0]), logits)
    assert losses.dtype == dtype
    assert losses == pytest.approx([np.log(2), 0, 1000, 0])
