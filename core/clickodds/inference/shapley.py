"""Estimates Shapley values by permutation sampling.

Players are added one at a time in seeded random orders, and each is assigned its marginal
contribution, so the values sum exactly to the total difference. Each permutation is also used in
reverse (antithetic sampling), which makes the estimate exact for models with at most pairwise
interactions, such as LR and FM.
"""

import numpy as np

from clickodds.arrays import BoolArray, Float32Array, Float64Array

_COALITION_BUDGET = 2048
_MAX_PERMUTATION_PAIRS = 64
_PROBABILITY_RANGE = (float(np.finfo(np.float32).tiny), 1 - float(np.finfo(np.float32).epsneg))


def compute_logits(probabilities: Float32Array) -> Float64Array:
    """Return logits that are finite even where float32 rounded a probability to 0 or 1."""
    clipped = np.clip(probabilities.astype(np.float64), *_PROBABILITY_RANGE)
    logits: Float64Array = np.log(clipped) - np.log1p(-clipped)
    return logits


class PermutationSampler:
    def __init__(self, player_count: int) -> None:
        pair_count = _COALITION_BUDGET // (2 * player_count + 2)
        pair_count = min(max(pair_count, 1), _MAX_PERMUTATION_PAIRS)
        identity = np.tile(np.arange(player_count), (pair_count, 1))
        ranks = np.random.default_rng(0).permuted(identity, axis=1)
        self._ranks = np.concatenate([ranks, player_count - 1 - ranks])
        """[permutation_count, player_count]: the step at which each player is added."""

    def build_coalitions(self) -> BoolArray:
        """Return [coalition_count, player_count] masks. The first is empty and the last full."""
        permutation_count, player_count = self._ranks.shape
        masks = self._ranks[:, None, :] < np.arange(player_count + 1)[:, None]
        return masks.reshape(permutation_count * (player_count + 1), player_count)

    def compute_shapley_values(self, logits: Float64Array) -> Float64Array:
        """Return each player's mean marginal contribution, given each coalition's logit."""
        marginals = np.diff(logits.reshape(len(self._ranks), -1))
        values: Float64Array = np.take_along_axis(marginals, self._ranks, axis=1).mean(axis=0)
        return values
