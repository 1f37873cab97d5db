"""Selecting the members of an ensemble, and fitting their weights."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, softmax

from clickodds.arrays import Float32Array, Float64Array
from clickodds_training.config.settings import Settings
from clickodds_training.data.training_data import TrainingData
from clickodds_training.losses import compute_row_log_losses
from clickodds_training.models.fnn import HIGH_LEARNING_RATE_PRESET
from clickodds_training.models.state import ModelState
from clickodds_training.models.statistics import StatisticsNetwork
from clickodds_training.tuning.candidate import Candidate
from clickodds_training.tuning.tuner import Tuner

# A small network that is not initialized from the FM makes different errors, which adds diversity.
RANDOM_INIT_PRESET = {"start": "random", "activation": "relu", "hidden": (128, 64)}
# Up to this size, much of a network's error is variance, which averaging networks reduces.
SMALL_LOG_ROWS = 50_000
# Where the statistics network carries the ensemble, tuning the other members gains little.
MINOR_MEMBER_EFFORT, MAX_SEARCH_BOUND_ROWS = 0.25, 500_000
# The strength of the Dirichlet prior toward equal weights, relative to the summed validation loss.
UNIFORM_PRIOR_STRENGTH = 2.0
# A member with a smaller weight is not worth its serving cost.
MIN_MEMBER_WEIGHT = 0.06


def select_members(tuner: Tuner, settings: Settings) -> tuple[list[Candidate], list[float]]:
    """Tune the candidates for `settings.model`, and return the members and their weights."""
    is_named_model = settings.model == StatisticsNetwork.name
    statistics = []
    if settings.statistics and tuner.data.statistics is not None:
        statistics = [tuner.for_statistics(is_named_model).tune_model(StatisticsNetwork.name)]
        if settings.model == "fnn" and _are_counts_better(statistics[0], tuner):
            tuner = tuner.scale_effort(MINOR_MEMBER_EFFORT)
    others = [] if is_named_model else _tune_embedding_models(tuner, settings)
    named_count = 0 if settings.model == "auto" else 1
    # The statistics network is kept at any weight, because online learning updates its counts.
    required = [*others[:named_count], *statistics]
    candidates = required + others[named_count:]
    if len(candidates) == 1:
        return candidates, [1.0]
    return _prune_candidates(candidates, tuner, len(required))


def _are_counts_better(statistics: Candidate, tuner: Tuner) -> bool:
    """Compare with an untuned FM, on logs whose training time is mostly the search."""
    if not SMALL_LOG_ROWS < len(tuner.data.train) <= MAX_SEARCH_BOUND_ROWS:
        return False
    fm = tuner.scale_effort(0).tune_model("fm")
    logits = np.array(
        [each.fit_result.state.predict_logits(tuner.data.validation) for each in (statistics, fm)]
    )
    weights = tuner.context.distributed.broadcast_object(fit_member_weights(logits, tuner.data))
    return bool(weights[0] > weights[1])


def _tune_embedding_models(tuner: Tuner, settings: Settings) -> list[Candidate]:
    if settings.model == "auto":
        return _tune_auto_candidates(tuner)
    overrides = settings.get_hyperparameter_overrides()
    searches_initialization = settings.effort and not {"start", "pretraining"} & overrides.keys()
    is_small_log = len(tuner.data.train) <= SMALL_LOG_ROWS
    if settings.model == "fnn" and searches_initialization and is_small_log:
        # On few rows an FNN is no better than its FM, but their ensemble is better than both.
        variant = {"start": "fm-table"}
        fnn = tuner.tune_model("fnn", variant, {**variant, **HIGH_LEARNING_RATE_PRESET})
        return [fnn, tuner.tune_model("fm")]
    return [tuner.tune_model(settings.model)]


def _tune_auto_candidates(tuner: Tuner) -> list[Candidate]:
    candidates = [tuner.tune_model(model_name) for model_name in ("lr", "fm", "fnn")]
    fnn_fit = candidates[-1].fit_result
    if fnn_fit.state.hyperparameters.start == "fm" and not fnn_fit.best_record.epoch:
        candidates.pop()  # It still equals the FM, but has the serving cost of a network.
    candidates.append(tuner.tune_model("fnn", RANDOM_INIT_PRESET | HIGH_LEARNING_RATE_PRESET))
    if len(tuner.data.train) <= SMALL_LOG_ROWS:
        fnn = tuner.tune_model("fnn", RANDOM_INIT_PRESET)
        candidates += [fnn, *(tuner.retrain_with_new_seed(fnn, index) for index in (1, 2))]
    return candidates


def _prune_candidates(
    candidates: list[Candidate], tuner: Tuner, required_count: int
) -> tuple[list[Candidate], list[float]]:
    """Drop candidates below `MIN_MEMBER_WEIGHT` one by one, except the first `required_count`."""
    data, distributed = tuner.data, tuner.context.distributed
    logits = np.array(
        [candidate.fit_result.state.predict_logits(data.validation) for candidate in candidates]
    )
    while True:
        member_weights = distributed.broadcast_object(fit_member_weights(logits, data))
        optional_weights = member_weights[required_count:]
        if not (optional_weights < MIN_MEMBER_WEIGHT).any():
            return candidates, member_weights.tolist()
        weakest = required_count + int(optional_weights.argmin())
        candidates.pop(weakest)
        logits = np.delete(logits, weakest, axis=0)


def fit_secondary_weights(members: Sequence[ModelState], data: TrainingData) -> list[list[float]]:
    """Return [member_count, target_count - 1] weights, fitted among the multi-target members."""
    target_counts = np.array([member.model.target_count for member in members])
    indices = np.flatnonzero(target_counts > 1).tolist()
    weights = np.zeros((len(members), target_counts.max()))
    weights[indices] = 1
    if len(indices) > 1:
        logits = np.array([members[i].predict_target_logits(data.validation) for i in indices])
        for target in range(1, weights.shape[1]):
            weights[indices, target] = fit_member_weights(logits[:, :, target], data, target)
    return [row[1:] for row in weights.tolist()]


def fit_member_weights(
    logits: Float32Array, data: TrainingData, target_index: int = 0
) -> Float64Array:
    """Return the MAP weights for [member_count, row_count] validation logits. They sum to 1."""
    labels, weights = (array[:, target_index] for array in data.all_validation_targets)
    weight_unit = data.label_statistics[target_index].weight_unit
    member_logits, sample_weights = logits.astype(np.float64), weights / weight_unit

    def compute_loss_and_gradient(log_weights: Float64Array) -> tuple[float, Float64Array]:
        member_weights = softmax(log_weights)
        ensemble_logits = member_weights @ member_logits
        log_loss = sample_weights @ compute_row_log_losses(labels, ensemble_logits)
        residuals = sample_weights * (expit(ensemble_logits) - labels)
        gradient = member_weights * (member_logits @ residuals) - UNIFORM_PRIOR_STRENGTH
        loss = log_loss - UNIFORM_PRIOR_STRENGTH * np.log(member_weights).sum()
        return loss, gradient - member_weights * gradient.sum()

    initial, bounds = np.zeros(len(logits)), [(-10, 10)] * len(logits)
    solution = minimize(compute_loss_and_gradient, initial, jac=True, bounds=bounds)
    member_weights: Float64Array = softmax(solution.x)
    return member_weights
