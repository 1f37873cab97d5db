"""Platt scaling: fitting the scale and shift that calibrate a model's logits."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import expit

from clickodds.arrays import Float32Array, Float64Array
from clickodds.artifacts.manifest import Calibration
from clickodds_training.data.batches import BatchSource, read_targets
from clickodds_training.data.training_data import TrainingData
from clickodds_training.losses import compute_row_log_losses
from clickodds_training.models.ensemble import Ensemble

# Gaussian priors on a trained model's error in scale, and in mean logit on later rows. They
# dominate when the validation rows have few clicks.
SCALE_PRIOR_STD, SHIFT_PRIOR_STD = 0.1, 0.1
MAX_SCALE = 10.0


Calibrations = tuple[Calibration, ...]
"""One per target. Only the primary target's has a negative rate; see `data.targets`."""


def create_identity_calibrations(target_count: int, negative_rate: float) -> Calibrations:
    return (Calibration(negative_rate=negative_rate), *[Calibration()] * (target_count - 1))


def apply_calibrations(
    calibrations: Sequence[Calibration], logits: Float32Array, negative_rate: float | None = None
) -> Float64Array:
    """Calibrate [row_count, target_count] logits. `negative_rate` overrides the stored rates."""
    columns = zip(calibrations, logits.astype(np.float64).T, strict=True)
    return np.column_stack([each.apply(column, negative_rate) for each, column in columns])


def calibrate_ensemble(
    ensemble: Ensemble,
    data: TrainingData,
    negative_rate: float,
    split_by_time: bool,
    max_scale: float = MAX_SCALE,
) -> Calibrations:
    """Fit the calibration of each target of `ensemble` on the validation rows."""
    calibrations = list(create_identity_calibrations(ensemble.target_count, negative_rate))
    for index, logits in enumerate(ensemble.predict_target_logits(data.validation).T):
        labels, weights = (array[:, index] for array in data.all_validation_targets)
        if not weights.any():
            continue
        statistics, known_rate = data.label_statistics[index], None
        if not split_by_time:
            positive_weight = statistics.rate * statistics.total_weight + float(labels @ weights)
            known_rate = positive_weight / (statistics.total_weight + float(weights.sum()))
        scale, shift = fit_scale_and_shift(
            logits, labels, weights / statistics.weight_unit, known_rate, max_scale
        )
        calibrations[index] = calibrations[index].model_copy(
            update={"scale": scale, "shift": shift}
        )
    return tuple(calibrations)


def transfer_calibrations(
    calibrations: Calibrations,
    holdout: Ensemble,
    refitted: Ensemble,
    source: BatchSource,
    refit_source: BatchSource,
) -> Calibrations:
    """Calibrate `refitted`, which has no held-out rows, from the `calibrations` of `holdout`.

    The scale is kept, and the shift makes both ensembles predict the same mean on `source`.
    `refit_source` has the same rows, with the count statistics of the refit.
    """
    holdout_logits = apply_calibrations(calibrations, holdout.predict_target_logits(source), 1.0)
    refitted_logits, transferred = refitted.predict_target_logits(refit_source), []
    all_weights = read_targets(source)[1]
    for index, calibration in enumerate(calibrations):
        weights = all_weights[:, index]
        weights = weights if weights.any() else np.ones_like(weights)
        rate = compute_mean_probability(holdout_logits[:, index], weights)
        shift = solve_shift_for_rate(calibration.scale * refitted_logits[:, index], weights, rate)
        transferred.append(calibration.model_copy(update={"shift": shift}))
    return tuple(transferred)


def fit_scale_and_shift(
    logits: Float32Array,
    labels: Float32Array,
    weights: Float32Array,
    known_rate: float | None,
    max_scale: float = MAX_SCALE,
) -> tuple[float, float]:
    """Fit Platt scaling on held-out rows, regularized toward the identity.

    Args:
        known_rate: The click rate of the whole log, if the rows are a random sample of it. It is
            estimated from many more clicks than the rows have, so it sets the mean prediction.
    """
    sample_weights = weights.astype(np.float64)
    center = np.average(logits, weights=sample_weights * expit(logits))
    centered, prior_stds = logits - center, np.array([SCALE_PRIOR_STD, SHIFT_PRIOR_STD])

    def compute_loss_and_gradient(deltas: Float64Array) -> tuple[float, Float64Array]:
        adjusted = logits + deltas[0] * centered + deltas[1]
        residuals = sample_weights * (expit(adjusted) - labels)
        log_loss = sample_weights @ compute_row_log_losses(labels, adjusted)
        gradient = np.array([residuals @ centered, residuals.sum()]) + deltas / prior_stds**2
        return log_loss + ((deltas / prior_stds) ** 2).sum() / 2, gradient

    bounds = [(-0.9, max_scale - 1), (None, None)]
    solution = minimize(compute_loss_and_gradient, np.zeros(2), jac=True, bounds=bounds)
    scale_delta, shift_delta = solution.x
    scale = float(1 + scale_delta)
    if known_rate is None:
        return scale, float(shift_delta - scale_delta * center)
    return scale, solve_shift_for_rate(scale * logits, weights, known_rate)


def solve_shift_for_rate(
    logits: Float32Array | Float64Array, weights: Float32Array, rate: float
) -> float:
    """Return the constant to add to `logits` so that their mean probability is `rate`."""
    float64_logits, bound = logits.astype(np.float64), 50 + float(np.abs(logits).max())

    def compute_error(shift: float) -> float:
        return compute_mean_probability(float64_logits + shift, weights) - rate

    return float(brentq(compute_error, -bound, bound))


def compute_mean_probability(logits: Float32Array | Float64Array, weights: Float32Array) -> float:
    return float(np.average(expit(logits, dtype=np.float64), weights=weights))
