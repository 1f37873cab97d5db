"""The ablation study of the user-item models: each step's log loss gain over the previous one."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
from rich.table import Table

from clickodds.arrays import Float32Array, Float64Array
from clickodds_training.evaluation.evaluator import LabeledPredictions
from clickodds_training.evaluation.metrics import compute_clipped_log_losses
from clickodds_training.reporting.column_tables import create_table

ABLATION_MODELS = {
    "mf": "matrix factorization",
    "perceptron": "MLP",
    "perceptron-features": "item features",
    "attention-mean": "history",
    "attention": "word weights",
}
"""The model of each step, and the component that it adds."""
MetricsByModel = Mapping[str, Mapping[str, float]]


def _compute_mean_and_error(values: Float64Array, weights: Float32Array) -> tuple[float, float]:
    normalized_weights = weights / weights.sum(dtype=np.float64)
    mean = float(normalized_weights @ values)
    return mean, float(np.linalg.norm(normalized_weights * (values - mean)))


def compute_ablation_metrics(predictions: Mapping[str, LabeledPredictions]) -> MetricsByModel:
    """All models score the same rows, so the standard error of a gain is a paired one."""
    losses = {
        name: compute_clipped_log_losses(predictions[name].labels, predictions[name].probabilities)
        for name in ABLATION_MODELS
        if name in predictions
    }
    metrics = {
        name: {"log_loss_error": _compute_mean_and_error(row_losses, predictions[name].weights)[1]}
        for name, row_losses in losses.items()
    }
    for previous_name, name in pairwise(losses):
        row_gains = losses[previous_name] - losses[name]
        gain, standard_error = _compute_mean_and_error(row_gains, predictions[name].weights)
        metrics[name] |= {"gain": gain, "gain_error": standard_error}
    return metrics


def build_ablation_table(metrics_by_model: MetricsByModel) -> Table:
    table = create_table("Step", "Adds", "Log loss", "Gain", "Seconds", numeric_columns=range(2, 5))
    for step, (name, component) in enumerate(ABLATION_MODELS.items(), 1):
        if metrics := metrics_by_model.get(name):
            loss, gain = f"{metrics['log_loss']:.4f} ± {metrics['log_loss_error']:.4f}", ""
            if "gain" in metrics:
                gain = f"{metrics['gain']:.4f} ± {metrics['gain_error']:.4f}"
            table.add_row(str(step), component, loss, gain, f"{metrics['seconds']:.1f}")
    return table
