"""The interpretation of sample weights as counts of impressions and of observations."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from clickodds.arrays import Float64Array


class WeightUnits:
    """Finds, in a stream of weights, the weight of one observation of each class.

    Integer weights count repeated rows. A factor that all weights of a class share only rescales
    it, as when 1 non-click in 10 is kept with the weight 10, so it adds no observations.
    """

    def __init__(self) -> None:
        self.are_integers = True
        self._divisors = np.zeros(2, np.int64)

    def add_rows(self, labels: NDArray[Any], weights: NDArray[Any]) -> None:
        integers = weights.astype(np.int64)
        self.are_integers &= bool((integers == weights).all())
        for label, divisor in enumerate(self._divisors):
            if self.are_integers and divisor != 1:
                self._divisors[label] = np.gcd.reduce(integers[labels == label], initial=divisor)

    def count_observations(self, labels: NDArray[Any], weights: NDArray[Any]) -> Float64Array:
        """A row with a fractional weight, such as an inverse propensity, is one observation."""
        if not self.are_integers:
            return self.count_impressions(weights)
        counts: Float64Array = weights / np.maximum(self._divisors, 1)[labels.astype(np.int64)]
        return counts

    def count_impressions(self, weights: NDArray[Any]) -> Float64Array:
        """Return what each row adds to a reported row count."""
        counts: Float64Array = weights.astype(np.float64)
        return counts if self.are_integers else np.sign(counts)
