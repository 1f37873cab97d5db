"""Ranking and calibration metrics. Labels are 0 or 1, and a row of weight w counts as w rows."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from clickodds.arrays import Float64Array
from clickodds_training.io.weights import WeightUnits
from clickodds_training.losses import compute_row_log_losses

_MAX_ROW_LOSS = -math.log(1e-9)  # A wrong prediction of exactly 0 or 1 costs 20.7, not infinity.
_Z_SCORE_95 = 1.959964


def _convert_to_arrays(
    labels: ArrayLike, probabilities: ArrayLike, weights: ArrayLike | None
) -> tuple[Float64Array, Float64Array, Float64Array]:
    labels = np.asarray(labels, np.float64)
    weights = np.ones_like(labels) if weights is None else np.asarray(weights, np.float64)
    return labels, np.asarray(probabilities, np.float64), weights


def _divide_or_nan(numerator: Any, denominator: Any) -> float:
    return float(numerator / denominator) if denominator > 0 else float("nan")


def _compute_auc_and_error(
    labels: Float64Array,
    scores: Float64Array,
    weights: Float64Array,
    observation_counts: Float64Array | float = 1.0,
) -> tuple[float, float]:
    """Return the AUC and its standard error by DeLong's method."""
    positive, negative = weights * labels, weights * (1 - labels)
    if not (positive.any() and negative.any()):
        return float("nan"), float("nan")
    positive, negative = positive / positive.sum(), negative / negative.sum()
    ranks = np.unique(scores, return_inverse=True)[1]
    positive_by_rank, negative_by_rank = np.bincount(ranks, positive), np.bincount(ranks, negative)
    # The fraction of the other class that each row is ordered correctly against; ties count half.
    negatives_below = (np.cumsum(negative_by_rank) - negative_by_rank / 2)[ranks]
    positives_above = (1 - np.cumsum(positive_by_rank) + positive_by_rank / 2)[ranks]
    auc = float((positive * negatives_below).sum())
    squares = (positive * (negatives_below - auc)) ** 2 + (negative * (positives_above - auc)) ** 2
    return auc, float(np.sqrt((squares / np.maximum(observation_counts, 1)).sum()))


def _compute_interval(auc: float, standard_error: float) -> tuple[float, float]:
    margin = _Z_SCORE_95 * standard_error
    return max(auc - margin, 0.0), min(auc + margin, 1.0)


def compute_auc(
    labels: ArrayLike, probabilities: ArrayLike, weights: ArrayLike | None = None
) -> float:
    """Compute the ROC AUC of any real-valued scores. It is NaN if a class is absent."""
    return _compute_auc_and_error(*_convert_to_arrays(labels, probabilities, weights))[0]


def compute_auc_interval(
    labels: ArrayLike, probabilities: ArrayLike, weights: ArrayLike | None = None
) -> tuple[float, float]:
    """Compute the 95% confidence interval of the AUC."""
    arrays = _convert_to_arrays(labels, probabilities, weights)
    return _compute_interval(*_compute_auc_and_error(*arrays))


def compute_clipped_log_losses(labels: ArrayLike, probabilities: ArrayLike) -> Float64Array:
    """Compute each row's unweighted log loss from probabilities. Every loss is finite."""
    probabilities = np.asarray(probabilities, np.float64)
    with np.errstate(divide="ignore"):
        logits: Float64Array = np.log(probabilities) - np.log1p(-probabilities)
    return np.minimum(compute_row_log_losses(np.asarray(labels), logits), _MAX_ROW_LOSS)


def compute_log_loss(
    labels: ArrayLike, probabilities: ArrayLike, weights: ArrayLike | None = None
) -> float:
    labels, probabilities, weights = _convert_to_arrays(labels, probabilities, weights)
    losses = compute_clipped_log_losses(labels, probabilities)
    return _divide_or_nan((weights * losses).sum(), weights.sum())


def compute_normalized_entropy(
    labels: ArrayLike, probabilities: ArrayLike, weights: ArrayLike | None = None
) -> float:
    """Divide the log loss by that of a constant prediction of the observed click rate."""
    labels, probabilities, weights = _convert_to_arrays(labels, probabilities, weights)
    click_rate = _divide_or_nan((weights * labels).sum(), weights.sum())
    baseline_loss = compute_log_loss([1, 0], click_rate, [click_rate, 1 - click_rate])
    return _divide_or_nan(compute_log_loss(labels, probabilities, weights), baseline_loss)


def compute_calibration_ratio(
    labels: ArrayLike, probabilities: ArrayLike, weights: ArrayLike | None = None
) -> float:
    """Divide the predicted click count by the observed click count."""
    labels, probabilities, weights = _convert_to_arrays(labels, probabilities, weights)
    return _divide_or_nan((weights * probabilities).sum(), (weights * labels).sum())


def compute_calibration_error(
    labels: ArrayLike,
    probabilities: ArrayLike,
    weights: ArrayLike | None = None,
    bin_count: int = 10,
) -> float:
    """Compute the expected calibration error over bins of equal weight."""
    labels, probabilities, weights = _convert_to_arrays(labels, probabilities, weights)
    order = np.argsort(probabilities)
    cumulative = np.cumsum(weights[order])
    ranks = np.searchsorted(cumulative, cumulative[-1] * np.arange(1, bin_count) / bin_count)
    boundaries = probabilities[order[ranks]]
    bins = np.searchsorted(boundaries, probabilities)
    errors = np.bincount(bins, weights * (probabilities - labels))
    return _divide_or_nan(np.abs(errors).sum(), weights.sum())


def compute_metrics(
    labels: ArrayLike,
    probabilities: ArrayLike,
    weights: ArrayLike | None = None,
    log_weights: ArrayLike | None = None,
) -> dict[str, float]:
    """Compute all metrics. An undefined one, such as the AUC without a click, is omitted.

    Args:
        log_weights: The weight column, without the correction for downsampling that `weights`
            has. It determines the row and click counts, and the sample size of the AUC.
    """
    arrays = labels, probabilities, weights = _convert_to_arrays(labels, probabilities, weights)
    log_weights = np.ones_like(labels) if log_weights is None else np.asarray(log_weights)
    units = WeightUnits()
    units.add_rows(labels, log_weights)
    impressions = units.count_impressions(log_weights)
    observation_counts = units.count_observations(labels, log_weights)
    auc, standard_error = _compute_auc_and_error(*arrays, observation_counts)
    auc_low, auc_high = _compute_interval(auc, standard_error)
    metrics = {
        "rows": int(impressions.sum()),
        "clicks": int(impressions @ labels),
        "auc": auc,
        "auc_low": auc_low,
        "auc_high": auc_high,
        "log_loss": compute_log_loss(*arrays),
        "normalised_entropy": compute_normalized_entropy(*arrays),
        "predicted_rate": _divide_or_nan((weights * probabilities).sum(), weights.sum()),
        "observed_rate": _divide_or_nan((weights * labels).sum(), weights.sum()),
        "predicted_over_observed": compute_calibration_ratio(*arrays),
        "calibration_error": compute_calibration_error(*arrays),
    }
    return {name: value for name, value in metrics.items() if np.isfinite(value)}
