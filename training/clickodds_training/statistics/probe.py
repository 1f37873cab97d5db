"""A logistic regression on count features: a fast proxy for the network that will use them."""

import numpy as np
from scipy.special import expit

from clickodds.arrays import Float32Array, Float64Array
from clickodds_training.losses import compute_row_log_losses

_RIDGE = 2.0
_MAX_NEWTON_STEPS, _MAX_STEP_HALVINGS = 12, 8
_CONVERGED_LOSS_CHANGE = 0.5
FEATURES_PER_GROUP = 2


def compute_features(counts: Float32Array, prior_counts: Float64Array) -> Float32Array:
    """Map [row_count, 2, group_count] counts to each group's log-odds ratio and log count."""
    negatives, positives = counts[:, 0], counts[:, 1]
    prior_negatives, prior_positives = prior_counts.astype(np.float32)
    log_odds = np.log((1 + positives / prior_positives) / (1 + negatives / prior_negatives))
    features = np.stack([log_odds, np.log1p(negatives + positives) / 2], axis=2)
    centered: Float32Array = features - features.mean(axis=0)
    return centered.reshape(len(counts), -1)


class LogisticProbe:
    """Fitted on the first `train_count` rows, and validated on the others."""

    def __init__(self, labels: Float32Array, weights: Float32Array, train_count: int) -> None:
        self._labels, self._weights = labels, weights
        self._train, self._validation = slice(train_count), slice(train_count, None)
        self._features = np.ones((len(labels), 1), np.float32)
        rate = np.clip(np.average(labels, weights=weights), 1e-6, 1 - 1e-6)
        self._coefficients = np.array([np.log(rate / (1 - rate))])

    def add_features(self, features: Float32Array) -> float:
        """Refit with more features, and return the log loss summed over all rows.

        A training row's features exclude its label and the coefficients are few, so these rows
        are nearly held out too. On a small log, the validation rows alone are too noisy.
        """
        self._features = np.hstack([self._features, features])
        coefficients = np.pad(self._coefficients, (0, features.shape[1]))
        loss = self._compute_objective(coefficients)
        for _ in range(_MAX_NEWTON_STEPS):
            residuals, curvatures = self._compute_derivatives(coefficients)
            gradient = residuals @ self._features[self._train] - self._get_ridge() * coefficients
            step = np.linalg.solve(self._compute_hessian(curvatures), gradient)
            for _ in range(_MAX_STEP_HALVINGS):
                if (new_loss := self._compute_objective(coefficients + step)) <= loss:
                    break
                step /= 2
            else:
                break
            coefficients, change, loss = coefficients + step, loss - new_loss, new_loss
            if change < _CONVERGED_LOSS_CHANGE:
                break
        self._coefficients = coefficients
        return loss + self._compute_loss(coefficients, self._validation)

    def predict_probabilities(self) -> Float32Array:
        probabilities: Float32Array = expit(self._compute_logits(self._coefficients, slice(None)))
        return probabilities

    def estimate_gains(self, candidates: Float32Array) -> Float64Array:
        """Return the score statistic of each group of features, given the fitted features.

        A candidate that duplicates fitted features has no gain, however predictive it is alone.
        """
        candidates = candidates[self._train]
        residuals, curvatures = self._compute_derivatives(self._coefficients)
        weighted = candidates * curvatures[:, None]
        covariances = self._features[self._train].T @ weighted
        projections = np.linalg.solve(self._compute_hessian(curvatures), covariances)
        variances = np.einsum("ij,ij->j", candidates, weighted) - (covariances * projections).sum(0)
        gains: Float64Array = (residuals @ candidates) ** 2 / (np.maximum(variances, 0) + _RIDGE)
        group_gains: Float64Array = gains.reshape(-1, FEATURES_PER_GROUP).sum(axis=1)
        return group_gains

    def _get_ridge(self) -> Float64Array:
        return np.array([1e-6] + [_RIDGE] * (self._features.shape[1] - 1), np.float64)

    def _compute_logits(self, coefficients: Float64Array, rows: slice) -> Float32Array:
        return self._features[rows] @ coefficients.astype(np.float32)

    def _compute_loss(self, coefficients: Float64Array, rows: slice) -> float:
        losses = compute_row_log_losses(
            self._labels[rows], self._compute_logits(coefficients, rows)
        )
        return float((self._weights[rows] * losses).sum(dtype=np.float64))

    def _compute_objective(self, coefficients: Float64Array) -> float:
        penalty = float(self._get_ridge() @ coefficients**2) / 2
        return self._compute_loss(coefficients, self._train) + penalty

    def _compute_derivatives(self, coefficients: Float64Array) -> tuple[Float32Array, Float32Array]:
        probabilities = expit(self._compute_logits(coefficients, self._train))
        weights = self._weights[self._train]
        residuals = weights * (self._labels[self._train] - probabilities)
        return residuals, weights * probabilities * (1 - probabilities)

    def _compute_hessian(self, curvatures: Float32Array) -> Float64Array:
        scaled = self._features[self._train] * np.sqrt(curvatures)[:, None]
        hessian: Float64Array = scaled.T @ scaled + np.diag(self._get_ridge())
        return hessian
