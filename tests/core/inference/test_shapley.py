from itertools import permutations

import numpy as np
import pytest

from clickodds.inference.shapley import PermutationSampler, compute_logits


@pytest.mark.parametrize("player_count", [1, 2, 17, 1100])
def test_shapley_values_are_exact_for_pairwise_interactions(player_count):
    rng = np.random.default_rng(player_count)
    linear = rng.normal(size=player_count)
    pairwise = np.triu(rng.normal(size=(player_count, player_count)), 1)
    sampler = PermutationSampler(player_count)
    coalitions = sampler.build_coalitions().astype(float)
    logits = coalitions @ linear + ((coalitions @ pairwise) * coalitions).sum(1)
    expected = linear + (pairwise.sum(0) + pairwise.sum(1)) / 2
    np.testing.assert_allclose(sampler.compute_shapley_values(logits), expected, atol=1e-8)


def test_shapley_values_of_an_mlp_are_close_to_exact():
    rng = np.random.default_rng(0)
    hidden_weights, output_weights = rng.normal(size=(6, 8)), rng.normal(size=8)

    def run_mlp(coalitions):
        return np.tanh(coalitions @ hidden_weights) @ output_weights

    expected = np.zeros(6)
    for order in map(list, permutations(range(6))):
        expected[order] += np.diff(run_mlp(np.tri(7, 6, -1) @ np.eye(6)[order])) / 720
    sampler = PermutationSampler(6)
    actual = sampler.compute_shapley_values(run_mlp(sampler.build_coalitions()))
    assert np.abs(actual - expected).max() < 0.1 * np.abs(expected).max()


def test_saturated_probabilities_have_finite_logits():
    assert np.isfinite(compute_logits(np.float32([0, 1]))).all()
