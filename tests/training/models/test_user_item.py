"""User-item models, and the predictions of a trained attention model."""

import numpy as np
import polars as pl
import pytest
import torch

from clickodds_training.config.settings import Settings
from clickodds_training.preprocessing.prepare import prepare_dataset
from clickodds_training.tuning.trained_model import train_model


def train_without_refit(events, **options):
    settings = Settings.load(**options, refit=False)
    return train_model(prepare_dataset(events, settings), settings)


def test_score_ignores_own_and_later_feedback(attention_predictor, train_events, test_events):
    cutoff = test_events["timestamp"][len(test_events) // 2]
    flipped = test_events.with_columns(
        pl.when(pl.col("timestamp") >= cutoff).then(1 - pl.col(name)).otherwise(name).alias(name)
        for name in ("like", "hide")
    )
    before, after = (
        attention_predictor.predict(rows, history=train_events) for rows in (test_events, flipped)
    )
    is_unaffected = (test_events["timestamp"] <= cutoff).to_numpy()
    assert np.array_equal(before[is_unaffected], after[is_unaffected])
    assert np.abs(before - after)[~is_unaffected].mean() > 0.05


def test_shared_history_scores_like_per_row_histories(attention_predictor, train_events):
    rows = [{"user": train_events["user"][-1], "item": item} for item in range(100)]
    mixed_rows = [*rows, {"user": "other", "item": 1}]
    expected = attention_predictor.predict(mixed_rows, history=train_events)[:-1]
    actual = attention_predictor.predict(rows, history=train_events)
    assert actual == pytest.approx(expected, abs=1e-6)
    assert np.abs(expected - attention_predictor.predict(rows)).mean() > 0.02


def test_cold_start_scores_are_near_base_rate(attention_predictor):
    rows = [{"user": "new", "item": item} for item in (*range(300), "brand-new")]
    base_rate = attention_predictor.manifest.base_rate
    assert attention_predictor.predict(rows).mean() == pytest.approx(base_rate, abs=0.1)
    assert attention_predictor.explain(rows[-1]).attention == []


def test_inline_item_features_override_catalog(
    attention_predictor, interaction_directory, train_events
):
    item = pl.read_csv(interaction_directory / "items.csv").row(7, named=True)
    changed = item | {"title": "汤 суп", "tags": ["cooking"]}
    items = [{"item": 7}, item, changed, item | {"item": "x"}, changed | {"item": "x"}]
    rows = [row | {"user": train_events["user"][-1]} for row in items]
    scores = attention_predictor.predict(rows, history=train_events)
    assert scores[0] == pytest.approx(scores[1], abs=1e-6)
    assert len(set(scores[1:].round(5))) == 4


def test_attention_weights_cover_past_events_without_padding(attention_predictor):
    events = [
        {"user": 1, "item": index, "timestamp": index, "like": index % 2} for index in range(1, 6)
    ]
    row = {"user": 1, "item": 9, "timestamp": 5}
    explanation = attention_predictor.explain(row, history=events)
    latest = [(event.item, event.feedback) for event in explanation.attention[:2]]
    assert latest == [("4", []), ("3", ["like"])]
    assert sum(event.weight for event in explanation.attention) == pytest.approx(1, abs=1e-5)
    expected = attention_predictor.predict([row], events)[0]
    assert explanation.probability == pytest.approx(expected, abs=1e-6)


def test_attention_model_trains_in_bfloat16(train_events, attention_options):
    options = attention_options | {"precision": "bfloat16", "epochs": 3}
    assert train_without_refit(train_events, model="attention", **options).metrics["auc"] > 0.65


def test_field_sizes_limit_the_dimensions_that_each_field_uses(train_events, attention_options):
    options = attention_options | {"field_sizes": {"user": 2, "item": 20}, "epochs": 1}
    trained = train_without_refit(train_events, model="perceptron", **options)
    model = trained.final_ensemble.members[0].model
    embeddings = torch.randn(3, model.field_count, 21, requires_grad=True)
    model.eval()(embeddings).sum().backward()
    assert (embeddings.grad != 0).any(0).sum(1).tolist() == [3, 21, 0, 0, 0]
