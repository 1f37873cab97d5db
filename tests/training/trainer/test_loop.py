"""The training loop: row order, early stopping, precision and checkpoints."""

import numpy as np
import polars as pl
import pytest
import torch

from clickodds_training.config.hyperparameters import Hyperparameters
from clickodds_training.models.fnn import HIGH_LEARNING_RATE_PRESET
from clickodds_training.trainer import schedule as schedule_module
from clickodds_training.trainer.checkpoints import Checkpoint, CheckpointManager
from clickodds_training.trainer.context import TrainerContext
from clickodds_training.trainer.initialization import initialize_model
from clickodds_training.trainer.loop import fit_model
from clickodds_training.trainer.objective import compute_validation_loss
from clickodds_training.trainer.schedule import EpochSchedule
from tests.support.training_data import (
    are_states_equal,
    generate_interaction_log,
    prepare_training_data,
)

LOG, _ = generate_interaction_log()
CONTEXT = TrainerContext()
NETWORK = Hyperparameters(
    start="random", hidden=(32, 8), epochs=20, **HIGH_LEARNING_RATE_PRESET | {"prior": 1}
)
FM = Hyperparameters(model="fm", epochs=4, fm_prior=1, damping=0.1)


@pytest.fixture(scope="module")
def data():
    return prepare_training_data(LOG)


def initialize_and_fit(hyperparameters, data, context=CONTEXT, epochs=None):
    return fit_model(initialize_model(hyperparameters, data, context), data, context, epochs)


@pytest.mark.parametrize("row_count", [1, 3, 99, 100, 101, 1234])
def test_epoch_visits_each_row_once_in_intervals_of_at_most_one_block(row_count, monkeypatch):
    monkeypatch.setattr(schedule_module, "SHUFFLE_BLOCK_ROWS", 100)
    schedule = EpochSchedule(row_count, seed=0)
    second_epoch = range(schedule.intervals_per_epoch, 2 * schedule.intervals_per_epoch)
    intervals = [schedule.get_row_indices(interval) for interval in second_epoch]
    assert sorted(np.concatenate(intervals)) == list(range(row_count))
    assert all(0 < len(indices) <= 100 for indices in intervals)


@pytest.mark.parametrize("hyperparameters", [NETWORK, FM], ids=["network", "fm"])
def test_fit_learns_interaction_and_trains_every_oov_embedding(data, hyperparameters):
    initial_state = initialize_model(hyperparameters, data, CONTEXT)
    result = fit_model(initial_state, data, CONTEXT)
    linear = initialize_and_fit(FM.with_overrides(model="lr"), data)
    assert result.validation_loss < linear.validation_loss - 0.03
    assert not result.state.embedding_table[0].any()
    assert (result.state.embedding_table[1:5] != initial_state.embedding_table[1:5]).all()


def test_early_stopping_returns_best_parameters():
    noise = prepare_training_data(LOG.head(400).with_columns(LOG["click"].tail(400)))
    result = initialize_and_fit(NETWORK.with_overrides(epochs=200, dropout=0, l2=0), noise)
    # The validation split has few clicks, so the first epoch is never selected.
    losses = [record.validation_loss for record in result.learning_curve if record.epoch >= 1]
    assert result.trained_epochs < 200
    final_loss = compute_validation_loss(noise, result.state.predict_logits(noise.validation))
    assert final_loss == min(losses) < losses[-1]


@pytest.mark.parametrize("seed", range(8))
def test_fit_with_few_validation_clicks_is_not_constant(seed):
    data = prepare_training_data(generate_interaction_log(1499, seed, bias=-5)[0], seed=seed)
    result = initialize_and_fit(Hyperparameters(model="lr", damping=0.1), data)
    assert result.best_record.epoch >= 1
    assert np.ptp(result.state.predict_logits(data.validation)) > 0.01


def test_fit_uses_no_more_threads_than_cpu_quota(data, monkeypatch):
    thread_counts = []
    monkeypatch.setattr(pl, "thread_pool_size", lambda: 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    initialize_and_fit(NETWORK.with_overrides(batch_size=4096), data, epochs=1)
    assert thread_counts == [3, 64]


def test_diverged_fit_returns_finite_parameters(data):
    result = initialize_and_fit(FM.with_overrides(fm_rate=1e30), data)
    assert all(tensor.isfinite().all() for tensor in result.state.get_tensors())


def test_bfloat16_reaches_float32_loss(data):
    bfloat16 = initialize_and_fit(NETWORK, data, TrainerContext(precision="bfloat16"))
    float32 = initialize_and_fit(NETWORK, data)
    assert bfloat16.validation_loss == pytest.approx(float32.validation_loss, abs=0.005)
    assert not are_states_equal(bfloat16.state, float32.state)


@pytest.mark.parametrize("hyperparameters", [NETWORK, FM], ids=["network", "fm"])
@pytest.mark.parametrize("epochs", [None, 3])
def test_resumed_fit_equals_uninterrupted_fit(data, hyperparameters, epochs, tmp_path, monkeypatch):
    hyperparameters = hyperparameters.with_overrides(epochs=4)
    expected = initialize_and_fit(hyperparameters, data, epochs=epochs)
    save_if_due, save_count = Checkpoint.save_if_due, 0

    def save_and_interrupt_once(checkpoint, get_state, is_final):
        nonlocal save_count
        save_if_due(checkpoint, get_state, True)
        save_count += 1
        if save_count == 5:
            raise KeyboardInterrupt

    def fit_with_checkpoints():
        context = TrainerContext(checkpoints=CheckpointManager(tmp_path))
        return initialize_and_fit(hyperparameters, data, context, epochs)

    monkeypatch.setattr(Checkpoint, "save_if_due", save_and_interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        fit_with_checkpoints()
    for _ in range(2):  # Resumes from the middle of the fit, and then from its end.
        assert are_states_equal(fit_with_checkpoints().state, expected.state)
    assert save_count == len(expected.learning_curve) - 1
