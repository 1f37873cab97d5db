"""`train` on an interaction log with an item catalog."""

import numpy as np
import polars as pl
import pytest

from clickodds import InputError, Predictor
from clickodds_training import train
from clickodds_training.config.settings import Settings
from clickodds_training.preprocessing.prepare import prepare_dataset


def test_schema_has_inferred_catalog_columns_and_no_feedback(attention_predictor):
    kinds = {field.name: field.kind for field in attention_predictor.manifest.inputs.fields}
    id_kinds = dict.fromkeys(("user", "item"), "category")
    assert kinds == id_kinds | {"title": "text", "tags": "list", "price": "number"}


def test_feedback_column_is_never_a_feature(train_events):
    # Schema inference has no other reason to exclude this column.
    log = train_events.with_columns(share=pl.int_range(pl.len()) % 2)
    with_feedback = prepare_dataset(log, Settings.load(label="like", feedback="share"))
    assert "share" not in with_feedback.schema.columns
    assert "share" in prepare_dataset(log, Settings.load(label="like")).schema.columns


def test_model_without_history_accepts_catalog(
    interaction_directory, train_events, attention_options, tmp_path
):
    items = pl.read_csv(interaction_directory / "items.csv")
    overrides = {"items": items, "categorical": "title", "ignore": "price", "epochs": 1}
    result = train(train_events, tmp_path, model="lr", **attention_options | overrides)
    predictor, rows = Predictor.load(result), train_events.head(50)
    assert predictor.manifest.inputs.columns == ("user", "item", "title", "tags")
    joined = rows.join(items, on="item", maintain_order="left")
    assert np.array_equal(predictor.predict(rows), predictor.predict(joined))


def test_warm_start_keeps_column_roles_and_catalog(
    attention_result, attention_predictor, train_events, test_events, tmp_path
):
    options = {"effort": 0, "epochs": 1, "quiet": True, "report": False}
    updated = Predictor.load(train(test_events, tmp_path, warm_start=attention_result, **options))
    assert updated.manifest.inputs == attention_predictor.manifest.inputs
    before, after = attention_predictor.predict(train_events), updated.predict(train_events)
    assert np.corrcoef(before, after)[0, 1] > 0.95


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"user": None}, "--user and --item must be set together"),
        ({"user": None, "item": None, "items": None}, "needs --user and --item"),
        ({"feedback": "lik"}, "did you mean 'like'"),
        ({"categorical": "hide"}, "conflicting roles"),
        ({"negative_rate": 0.5}, "--keep-negatives"),
        ({"field_sizes": {"usr": 2}}, "field_sizes names 'usr'"),
    ],
)
def test_invalid_option_is_named(train_events, attention_options, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        train(train_events, tmp_path, model="attention", **attention_options | overrides)


def test_log_without_time_column_is_rejected(train_events, attention_options, tmp_path):
    with pytest.raises(InputError, match="--time"):
        train(train_events.drop("timestamp"), tmp_path, model="attention", **attention_options)


def test_catalog_with_conflicting_duplicates_is_rejected(train_events, attention_options, tmp_path):
    items = tmp_path / "items.csv"
    items.write_text("item,color\n1,red\n1.0,blue\n")
    with pytest.raises(InputError, match=r"item '1\.0' is listed twice"):
        train(train_events, tmp_path, model="attention", **attention_options | {"items": items})
