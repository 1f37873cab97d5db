"""Warm starts on repeated rows and on small logs. All logs are synthetic."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

from clickodds import InputError, Predictor
from clickodds_training import train
from clickodds_training.config.hyperparameters import ArchitectureConfig
from clickodds_training.evaluation.metrics import compute_auc

VALUE_COUNTS = {"site": 50, "ad": 200, "user": 5000, "device": 4}
EFFECTS = {
    name: np.random.default_rng(count).normal(0, 0.5, count) for name, count in VALUE_COUNTS.items()
}
OPTIONS = {"quiet": True, "report": False}


def generate_log(row_count, seed, bias=-3.0, new_ad_fraction=0.0):
    """Return a frame and its true probabilities. The ad "new" has the probability 0.7."""
    rng = np.random.default_rng(seed)
    values = {name: rng.zipf(1.2, row_count) % count for name, count in VALUE_COUNTS.items()}
    probabilities = expit(bias + sum(EFFECTS[name][column] for name, column in values.items()))
    columns = {name: np.char.add(name, column.astype(str)) for name, column in values.items()}
    is_new = rng.random(row_count) < new_ad_fraction
    probabilities[is_new], columns["ad"][is_new] = 0.7, "new"
    return pl.DataFrame(columns | {"click": rng.random(row_count) < probabilities}), probabilities


OLD_LOG, _ = generate_log(20_000, seed=0)
TEST_ROWS, TRUE_PROBABILITIES = generate_log(20_000, seed=1)


def predict_test_rows(result, rows=TEST_ROWS):
    return Predictor.load(result).predict(rows).astype(float)


def compute_expected_loss(result):
    predicted, true = predict_test_rows(result), TRUE_PROBABILITIES
    return -(true * np.log(predicted) + (1 - true) * np.log1p(-predicted)).mean()


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return train(OLD_LOG, tmp_path_factory.mktemp("parent"), model="fm", effort=0, **OPTIONS)


def test_hourly_updates_are_no_worse_than_frozen_model(parent, tmp_path):
    result, frozen_loss = parent, compute_expected_loss(parent)
    for hour in range(3):
        result = train(
            generate_log(1650, seed=10 + hour)[0], tmp_path, warm_start=result, **OPTIONS
        )
        assert compute_expected_loss(result) <= frozen_loss
    assert predict_test_rows(result).mean() == pytest.approx(TRUE_PROBABILITIES.mean(), rel=0.1)


def test_old_log_with_new_rows_reports_honest_auc_and_learns_new_ad(parent, tmp_path):
    new_log, _ = generate_log(3000, seed=2, new_ad_fraction=0.1)
    result = train(pl.concat([OLD_LOG, new_log]), tmp_path, warm_start=parent, **OPTIONS)
    assert result.metrics["rows"] == pytest.approx(450, abs=3)
    fresh_log, _ = generate_log(20_000, seed=3, new_ad_fraction=0.1)
    predicted = predict_test_rows(result, fresh_log)
    fresh_auc = compute_auc(fresh_log["click"], predicted)
    assert result.metrics["auc"] == pytest.approx(fresh_auc, abs=0.06)  # 3 standard errors.
    assert predicted[fresh_log["ad"] == "new"].mean() == pytest.approx(0.7, abs=0.08)
    assert predict_test_rows(result).mean() == pytest.approx(TRUE_PROBABILITIES.mean(), rel=0.15)


def test_small_update_follows_significant_change_in_click_rate(parent, tmp_path):
    log, probabilities = generate_log(3000, seed=4, bias=-2.0)
    result = train(log, tmp_path, warm_start=parent, **OPTIONS)
    assert predict_test_rows(result).mean() == pytest.approx(probabilities.mean(), rel=0.15)


def test_log_without_new_rows_reproduces_parent(parent, tmp_path):
    result = train(OLD_LOG, tmp_path, warm_start=parent, **OPTIONS)
    assert result.metrics == parent.metrics
    np.testing.assert_allclose(predict_test_rows(result), predict_test_rows(parent), rtol=1e-4)


@pytest.mark.parametrize("key", sorted(ArchitectureConfig.model_fields))
def test_every_architecture_change_is_rejected(parent, key, tmp_path):
    values = {"model": "lr", "hidden": (3,), "activation": "sigmoid", "start": "random"}
    values |= {"field_sizes": {"ad": 3}} | dict.fromkeys(("dropout", "user_dropout"), 0.125)
    with pytest.raises(InputError, match=f"has {key} = .*, which a warm start cannot change"):
        train(OLD_LOG, tmp_path, warm_start=parent, **{key: values.get(key, 3)})


def test_model_that_is_no_better_than_chance_has_a_warning(parent, tmp_path):
    noise = OLD_LOG.head(1499).with_columns(OLD_LOG["click"].tail(1499))
    result = train(noise, tmp_path, model="lr", effort=0, statistics=False, quiet=True)
    assert "better than chance" in result.report.read_text()
    assert "better than chance" not in " ".join(parent.bundle.manifest.reading.notes)
