"""One model's data for the HTML report. It is small, so the model itself can be freed."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from clickodds.arrays import Float64Array
from clickodds_training.config.hyperparameters import Hyperparameters
from clickodds_training.evaluation.metrics import compute_metrics
from clickodds_training.models.registry import get_model_class
from clickodds_training.reporting.importance import compute_permutation_importance
from clickodds_training.trainer.loop import ValidationRecord
from clickodds_training.tuning.trained_model import TrainedModel

_MAX_ROC_POINTS = 400
_MAX_BINS = 10
_MIN_CLICKS_PER_BIN = 20
_NETWORK_KEYS = ("hidden", "activation", "dropout", "start", "pretraining")


class MemberSummary(NamedTuple):
    """One member of an ensemble."""

    model_name: str
    weight: float
    hyperparameters: dict[str, Any]
    learning_curve: list[ValidationRecord]
    best_record: ValidationRecord


@dataclass(frozen=True)
class ModelSummary:
    name: str
    metrics: dict[str, float]
    """The result of `compute_metrics`, plus cost metrics such as "multiplications"."""
    members: list[MemberSummary]
    roc: Float64Array
    """[2, point_count]: the false positive rate and the true positive rate."""
    reliability: Float64Array
    """[3, bin_count]: the predicted rate, the observed rate, and its standard error."""
    importance: dict[str, float]

    @classmethod
    def from_trained_model(
        cls,
        name: str,
        trained: TrainedModel,
        predictions: tuple[ArrayLike, ...],
        log_weights: ArrayLike | None = None,
        **costs: float,
    ) -> Self:
        """`predictions` are the labels, probabilities and weights of held-out rows."""
        arrays = np.array(predictions, np.float64)
        sorted_arrays = arrays[:, np.argsort(-arrays[1], kind="stable")]
        member_weights = trained.holdout_ensemble.member_weights
        members = [
            MemberSummary(
                result.state.hyperparameters.model,
                weight,
                _select_hyperparameters(result.state.hyperparameters),
                result.learning_curve,
                result.best_record,
            )
            for result, weight in zip(trained.fit_results, member_weights, strict=True)
        ]
        costs = {"multiplications": trained.final_ensemble.count_multiplications(), **costs}
        return cls(
            name,
            compute_metrics(arrays[0], arrays[1], arrays[2], log_weights) | costs,
            members,
            _compute_roc_curve(*sorted_arrays),
            _compute_reliability_curve(*sorted_arrays),
            compute_permutation_importance(trained),
        )


def _select_hyperparameters(hyperparameters: Hyperparameters) -> dict[str, Any]:
    network_keys = () if hyperparameters.model in ("lr", "fm") else _NETWORK_KEYS
    keys = (*network_keys, *get_model_class(hyperparameters.model).search_grid)
    return {key: value for key in keys if (value := getattr(hyperparameters, key)) != ()}


def _compute_roc_curve(
    labels: Float64Array, probabilities: Float64Array, weights: Float64Array
) -> Float64Array:
    """The rows are sorted by descending probability."""
    thresholds = np.flatnonzero(np.diff(probabilities, append=-1))  # The last row of each tie.
    point_count = min(_MAX_ROC_POINTS, len(thresholds))
    thresholds = thresholds[np.linspace(0, len(thresholds) - 1, point_count).round().astype(int)]
    counts = np.cumsum([weights * (1 - labels), weights * labels], axis=1)[:, thresholds]
    return np.pad(counts / np.maximum(counts[:, -1:], 1e-300), ((0, 0), (1, 0)))


def _compute_reliability_curve(
    labels: Float64Array, probabilities: Float64Array, weights: Float64Array
) -> Float64Array:
    """The rows are sorted by descending probability.

    The bins have equal expected click counts, so their rates have similar relative errors.
    """
    bin_count = int(np.clip(labels.sum() // _MIN_CLICKS_PER_BIN, 2, _MAX_BINS))
    expected_clicks = np.cumsum(weights * probabilities)
    # Ties stay in one bin; otherwise the row order would appear as miscalibration.
    tie_starts = np.searchsorted(-probabilities, -probabilities)
    positions = bin_count * expected_clicks[tie_starts] / expected_clicks[-1]
    bins = np.minimum(positions, bin_count - 1).astype(int)
    terms = (weights, weights * probabilities, weights * labels, weights**2 * labels)
    total, predicted, observed, squares = (np.bincount(bins, term) for term in terms)
    sums, is_nonempty = np.array([predicted, observed, np.sqrt(squares)]), total > 0
    rates: Float64Array = sums[:, is_nonempty] / total[is_nonempty]
    rates[2] *= np.sqrt(1 - rates[1])
    return rates
