"""Hyperparameter search, ensemble selection and refitting."""

import numpy as np
import pytest
import torch

from clickodds_training.trainer.loop import fit_model
from clickodds_training.tuning import candidate, selection, tuner
from clickodds_training.tuning.selection import fit_member_weights
from tests.support.training_data import (
    are_states_equal,
    generate_interaction_log,
    train_small_model,
)

LOG, _ = generate_interaction_log()


def test_seed_determines_model_and_global_rng_is_unchanged():
    rng_state = torch.get_rng_state()
    first, second, other = (
        train_small_model(LOG, seed=seed, refit=True).final_ensemble.members[0]
        for seed in (1, 1, 2)
    )
    assert are_states_equal(first, second)
    assert not are_states_equal(first, other)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_search_improves_on_defaults_and_keeps_overrides():
    overrides = {"model": "fm", "epochs": 1, "fm_l2": 0.002}
    default, tuned = (
        train_small_model(LOG, effort=effort, **overrides).fit_results[0] for effort in (0, 1)
    )
    assert tuned.validation_loss < default.validation_loss - 0.01
    assert (tuned.state.hyperparameters.fm_l2, tuned.state.hyperparameters.factors) == (0.002, 4)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"statistics": False}, ["fnn", "fm"]), ({"start": "fm-table"}, ["fnn", "statistics"])],
)
def test_fnn_on_small_log_is_ensembled_with_fm_unless_start_is_set(options, expected):
    ensemble = train_small_model(LOG, effort=0.05, **options).final_ensemble
    assert [member.hyperparameters.model for member in ensemble.members] == expected


def test_large_log_is_searched_on_sample_and_refitted_by_fine_tuning(monkeypatch):
    row_counts = []

    def record_fit(state, data, context, epochs=None):
        row_counts.append(len(data.train))
        return fit_model(state, data, context, epochs)

    monkeypatch.setattr(tuner, "MAX_SAMPLE_ROWS", 1000)
    monkeypatch.setattr(candidate, "MAX_REFIT_ROWS", 1000)
    monkeypatch.setattr(selection, "SMALL_LOG_ROWS", 1000)
    for module in (tuner, candidate):
        monkeypatch.setattr(module, "fit_model", record_fit)
    trained = train_small_model(LOG, effort=0.2, refit=True, statistics=False)
    assert row_counts.count(1000) > 3
    # The FM, the FNN that the search selected, the high-learning-rate FNN, and the fine-tuning.
    assert [count for count in row_counts if count != 1000] == [3400, 3400, 3400, 600]
    final, holdout = trained.final_ensemble.members[0], trained.holdout_ensemble.members[0]
    assert not are_states_equal(final, holdout)


def test_member_weights_favor_accurate_members():
    trained = train_small_model(LOG, model="fm", epochs=4, fm_prior=1)
    accurate = trained.holdout_ensemble.predict_logits(trained.data.validation)
    inverted = 2 * accurate.mean() - accurate
    weights = fit_member_weights(np.array([accurate, accurate, inverted]), trained.data)
    assert weights.sum() == pytest.approx(1)
    assert weights[0] == pytest.approx(weights[1])
    assert weights[2] < 0.1
