"""Grouping equal rows with a weight changes no metric beyond noise. The logs are synthetic."""

import numpy as np
import pytest

from clickodds.features.encoder import Encoder
from clickodds_training.data.batches import RowSource
from clickodds_training.data.dataset import EncodedRows
from clickodds_training.evaluation.metrics import compute_metrics
from clickodds_training.preprocessing.observations import expansion
from tests.support.training_data import generate_interaction_log, train_small_model


def predict_rows(trained, rows):
    dataset, encoder = trained.dataset, Encoder(trained.dataset.schema)
    ids = encoder.lookup_ids(encoder.hash_batch(encoder.read_table(rows)), dataset.vocabulary)
    source = RowSource(EncodedRows(ids, np.zeros(len(ids), np.float32)), dataset.schema)
    return trained.predict_probabilities(source)


@pytest.mark.parametrize("row_budget", [1_000_000, 8000])
@pytest.mark.parametrize("seed", range(3))
def test_grouped_log_trains_same_model_as_expanded_log(seed, row_budget, monkeypatch):
    monkeypatch.setattr(expansion, "MIN_ROW_BUDGET", row_budget)
    log, test_log = (
        generate_interaction_log(30_000, seed + offset, bias=-2.5)[0] for offset in (0, 100)
    )
    grouped_log = log.group_by(log.columns, maintain_order=True).len("n")
    options = {"model": "fm", "epochs": 10, "refit": True, "statistics": False, "seed": seed}
    expanded = train_small_model(log, **options)
    grouped = train_small_model(grouped_log, weight="n", **options)
    assert grouped.metrics["rows"] == pytest.approx(expanded.metrics["rows"], rel=0.05)
    assert grouped.metrics["clicks"] == pytest.approx(expanded.metrics["clicks"], rel=0.15)
    assert grouped.metrics["auc"] == pytest.approx(expanded.metrics["auc"], abs=0.04)
    actual, expected = (
        compute_metrics(test_log["click"], predict_rows(trained, test_log))
        for trained in (grouped, expanded)
    )
    assert actual["auc"] == pytest.approx(expected["auc"], abs=0.005)
    assert actual["log_loss"] == pytest.approx(expected["log_loss"], rel=0.005)
    assert actual["predicted_rate"] == pytest.approx(expected["predicted_rate"], rel=0.04)


@pytest.mark.parametrize("seed", range(3))
def test_metrics_of_weighted_rows_equal_those_of_repeated_rows(seed):
    rng = np.random.default_rng(seed)
    probabilities, weights = rng.random(300), rng.integers(0, 20, 300)
    labels = rng.random(300) < probabilities
    expected = compute_metrics(labels.repeat(weights), probabilities.repeat(weights))
    assert compute_metrics(labels, probabilities, weights, weights) == pytest.approx(expected)
