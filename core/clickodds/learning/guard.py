"""The two tests that an update must pass: a plausible positive rate, and no higher holdout loss."""

from dataclasses import dataclass

import numpy as np

from clickodds.arrays import BoolArray, Float32Array, Float64Array
from clickodds.errors import ClickoddsError

MEMORY_POSITIVES = 40
"""The rate is measured over the latest rows in which about this many positives are expected."""
USUAL_RATE_MEMORY_POSITIVES = 2000
MIN_EXPECTED_POSITIVES = 25
MIN_EXCESS_POSITIVES = 100
"""One popular new campaign must not be mistaken for a flood of clicks."""
MAX_Z_SCORE = 3.0
_MIN_PROBABILITY = 1e-7


class RateAnomalyError(ClickoddsError):
    """The primary target's positives are far from the prediction. Nothing was learned."""

    def __init__(self, message: str, is_low: bool) -> None:
        super().__init__(message)
        self.is_low = is_low
        """A low rate may be transient, because a click arrives after its impression."""


@dataclass(frozen=True)
class RateWindow:
    """Exponentially weighted totals for each target."""

    impressions: Float64Array
    expected: Float64Array
    observed: Float64Array
    usual_rates: Float64Array
    """The long-term mean prediction, which an outage cannot lower as quickly as `expected`."""

    @property
    def _usual_counts(self) -> Float64Array:
        return np.maximum(self.expected, self.usual_rates * self.impressions)

    def add_totals(
        self, impressions: Float64Array, expected: Float64Array, observed: Float64Array
    ) -> "RateWindow":
        rates = expected / np.maximum(impressions, 1e-30)
        usual_rates = np.where(self.usual_rates > 0, self.usual_rates, rates)
        positive_counts = np.maximum(expected, usual_rates * impressions)
        decay = np.exp(-positive_counts / MEMORY_POSITIVES)
        usual_decay = np.exp(-positive_counts / USUAL_RATE_MEMORY_POSITIVES)
        return RateWindow(
            decay * self.impressions + impressions,
            decay * self.expected + expected,
            decay * self.observed + observed,
            usual_decay * usual_rates + (1 - usual_decay) * rates,
        )

    def find_anomalies(self, max_ratio: float) -> tuple[BoolArray, BoolArray]:
        """Return the targets whose rate is too low, and those whose rate is too high."""
        is_low = self._usual_counts > np.maximum(self.observed * max_ratio, MIN_EXPECTED_POSITIVES)
        is_low &= self.observed < self.expected / 2  # Otherwise the model predicted the change.
        # A frequent label cannot become `max_ratio` times as frequent, but its complement as rare.
        is_high = (self.observed > max_ratio * self.expected) | (
            (self.impressions - self.observed) * max_ratio < self.impressions - self.expected
        )
        return is_low, is_high & (self.observed - self.expected >= MIN_EXCESS_POSITIVES)

    def describe_anomaly(self, index: int, label: str) -> str:
        observed, expected = self.observed[index], self.expected[index]
        problem = "arrive far above the usual rate"
        if observed < expected:
            problem, expected = "stopped arriving", self._usual_counts[index]
        return (
            f"positive {label!r} labels {problem}: {observed:,.0f} in the last "
            f"{self.impressions[index]:,.0f} impressions, expected about {expected:,.0f}"
        )


def is_significantly_worse(
    candidate: Float32Array, baseline: Float32Array, increments: Float64Array, max_z_score: float
) -> bool:
    """A paired test of each target's log loss. Probabilities are [row_count, target_count]."""
    new, old = (
        np.clip(each.astype(np.float64), _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        for each in (candidate, baseline)
    )
    negative_losses, positive_losses = np.log1p(-old) - np.log1p(-new), np.log(old / new)
    differences = increments[:, 0] * negative_losses + increments[:, 1] * positive_losses
    # Few rows may have no positive, and then their own variance is far too low.
    rates, weights = (new + old) / 2, increments.sum(axis=1)
    model_variances = rates * (1 - rates) * np.square(weights * (positive_losses - negative_losses))
    variances = np.maximum(np.square(differences).sum(axis=0), model_variances.sum(axis=0))
    return not (differences.sum(axis=0) <= max_z_score * np.sqrt(variances)).all()
