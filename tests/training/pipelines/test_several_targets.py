"""Training on several labels, checked against the true probabilities of synthetic logs."""

import numpy as np
import polars as pl
import pytest

from clickodds.errors import InputError
from clickodds.inference.predictor import Predictor
from clickodds_training.config.settings import Settings
from clickodds_training.data.synthetic_campaigns import CampaignLogGenerator, CampaignScenario
from clickodds_training.data.targets import TargetEncoder
from clickodds_training.export.bundle_writer import write_bundle
from clickodds_training.history.synthetic import generate_interactions
from clickodds_training.pipelines.comparison import build_model_configs
from clickodds_training.pipelines.training import train
from clickodds_training.preprocessing.prepare import prepare_dataset
from clickodds_training.tuning.trained_model import train_model
from tests.support.logs import build_dataset
from tests.support.training_data import SMALL_MODEL_OPTIONS, train_small_model

STAGES = ("click", "cart", "purchase")
NAN = np.nan


def generate_log(row_count, seed=0, funnel=True):
    scenario = CampaignScenario(labels=STAGES, funnel=funnel, click_rate=0.3, site_count=20)
    rows, truth = CampaignLogGenerator(scenario).generate_log(row_count, seed)
    return rows.drop("time"), truth.select(f"probability_{label}" for label in STAGES).to_numpy()


def hide_labels(rows, label, mask):
    return rows.with_columns(pl.when(~pl.Series(mask)).then(pl.col(label)).alias(label))


def sample_negatives(rows, rate):
    is_kept = np.random.default_rng(0).random(len(rows)) < rate
    return rows.filter(pl.col("click").ne_missing(0) | is_kept)


def predict_targets(model, rows):
    probabilities = Predictor.load(model).predict_targets(rows.drop(STAGES))
    return np.column_stack([probabilities[label] for label in STAGES])


@pytest.fixture(scope="module")
def funnel_model(tmp_path_factory):
    rows, _ = generate_log(40_000)
    rows = hide_labels(rows, "purchase", np.arange(len(rows)) % 4 == 0)
    options = SMALL_MODEL_OPTIONS | {"refit": True, "report": True, "epochs": 2, "max_crosses": 1}
    options |= {"label": STAGES, "funnel": True, "negative_rate": 0.2, "quiet": True}
    return train(sample_negatives(rows, 0.2), tmp_path_factory.mktemp("funnel"), **options)


def test_funnel_is_calibrated_and_ordered(funnel_model):
    rows, truth = generate_log(4000, seed=1)
    predicted = predict_targets(funnel_model, rows)
    assert (np.diff(predicted, axis=1) <= 0).all()
    np.testing.assert_allclose(predicted.mean(axis=0), truth.mean(axis=0), rtol=0.08)
    assert all(np.corrcoef(pair)[0, 1] > 0.8 for pair in zip(predicted.T, truth.T, strict=True))


def test_manifest_and_report_describe_each_target(funnel_model):
    manifest, (_, truth) = funnel_model.bundle.manifest, generate_log(4000, seed=1)
    assert (manifest.labels, manifest.funnel) == (STAGES, True)
    assert not set(STAGES) & set(manifest.inputs.columns)
    base_rates = [target.base_rate for target in manifest.targets]
    np.testing.assert_allclose(base_rates, truth.mean(axis=0), rtol=0.08)
    ratios = [target.metrics["predicted_over_observed"] for target in manifest.targets]
    np.testing.assert_allclose(ratios, 1, rtol=0.25)
    assert "purchase" in funnel_model.report.read_text()
    assert "Target 'purchase'" in funnel_model.format_summary()


@pytest.mark.parametrize("row_count", [600, 6000], ids=["conservative", "full"])
def test_warm_start_keeps_targets_under_another_negative_rate(funnel_model, row_count):
    settings = Settings(negative_rate=1, effort=0, epochs=1, refit=False)
    dataset = prepare_dataset(generate_log(row_count, seed=2)[0], settings, funnel_model.bundle)
    trained = train_model(dataset, settings, previous=funnel_model.bundle)
    predicted = trained.predict_probabilities(trained.data.with_counts().train)
    assert [target.label for target in trained.targets] == list(STAGES)
    np.testing.assert_allclose(predicted.mean(0), generate_log(4000)[1].mean(0), rtol=0.2)


def test_warm_start_accepts_a_log_without_a_secondary_positive(funnel_model):
    settings, parent = Settings(negative_rate=1, effort=0, epochs=1), funnel_model.bundle
    rows = generate_log(200, seed=3)[0].with_columns(purchase=0)
    trained = train_model(prepare_dataset(rows, settings, parent), settings, previous=parent)
    predicted = trained.predict_probabilities(trained.data.with_counts().train)
    assert predicted[:, 2].mean() > parent.manifest.targets[2].base_rate / 3


@pytest.mark.parametrize(
    "options", [{"label": "click"}, {"label": "click,purchase,cart"}, {"funnel": False}]
)
def test_warm_start_rejects_other_targets(funnel_model, options):
    with pytest.raises(InputError, match="a warm start cannot change"):
        build_dataset(generate_log(300)[0], funnel_model.bundle, negative_rate=1, **options)


def test_independent_targets_with_unknown_labels_and_sampling():
    rows, _ = generate_log(24_000, funnel=False)
    rows = rows.with_columns(cart=pl.col("click") * pl.col("cart"))  # Biased by the sampling.
    for index, label in enumerate(STAGES):
        rows = hide_labels(rows, label, np.arange(len(rows)) % 3 == index)
    expected = rows.select(STAGES).mean().row(0)
    options = {"label": STAGES, "model": "statistics", "experts": 3, "max_crosses": 0}
    trained = train_small_model(rows, keep_negatives=0.25, **options)
    source = trained.data.with_counts().train
    weights = source.take(np.arange(len(source))).target_weights[:, 2]
    means = np.average(trained.predict_probabilities(source), axis=0, weights=weights)
    np.testing.assert_allclose(means, expected, rtol=0.07)


def test_attention_model_predicts_every_target(tmp_path):
    events, _ = generate_interactions(3000, 100, 20)
    options = {"label": "like,hide", "user": "user", "item": "item", "history_length": 10}
    trained = train_small_model(events, model="attention", max_crosses=0, **options)
    predictor = Predictor(write_bundle(trained, tmp_path))
    assert [len(member.secondary_weights) for member in predictor.manifest.training.members] == [
        1,
        1,
    ]
    row, hide_rates = {"user": "new", "item": 1, "timestamp": 1_800_000_100}, []
    for is_hidden in (0, 1):
        event = row | {"timestamp": 1_800_000_000, "like": 1 - is_hidden, "hide": is_hidden}
        history = [event | {"item": item} for item in range(10)]
        hide_rates.append(predictor.predict_targets([row], history)["hide"][0])
    assert hide_rates[1] > 1.5 * hide_rates[0]


def test_target_encoder_masks_unreached_stages_and_undoes_sampling():
    labels, weights = np.float32([[0, 0], [1, 0], [1, NAN], [NAN, 0]]), np.float32([1, 2, 3, 4])
    _, funnel_weights = TargetEncoder(True, 0.5).encode_labels(labels, weights)
    assert funnel_weights.tolist() == [[1, 0], [2, 2], [3, 0], [0, 0]]
    _, independent_weights = TargetEncoder(False, 0.5).encode_labels(labels, weights)
    assert independent_weights.tolist() == [[1, 2], [2, 2], [3, 0], [0, 4]]


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        (pl.lit(1), {"funnel": True}, "row .*'purchase'.*contradicts the funnel"),
        (pl.col("purchase").replace(0, None), {}, "'purchase' has .* 0 negatives.*unknown"),
        (pl.col("purchase"), {"label": "click,Click"}, "twice"),
        (pl.col("purchase"), {"label": "click", "funnel": True}, "two or more labels"),
        (pl.col("purchase"), {"categorical": "cart"}, "conflicting roles"),
        (pl.col("purchase"), {"statistics": False}, "predicts one target"),
    ],
)
def test_invalid_targets_are_rejected(tmp_path, column, options, message):
    rows = generate_log(1000)[0].with_columns(purchase=column)
    with pytest.raises(InputError, match=message):
        train(rows, tmp_path, **{"label": STAGES, "quiet": True} | options)


def test_column_that_leaks_a_secondary_label_is_excluded():
    rows = generate_log(2000, funnel=False)[0]
    rows = rows.with_columns(payment=pl.when(pl.col("purchase") == 1).then(pl.lit("card")))
    schema = build_dataset(rows, label=STAGES, statistics=False).schema
    assert schema.left_out["payment"].startswith("leaks the label 'purchase'")


def test_only_compare_keeps_a_baseline_without_the_statistics_network():
    assert Settings(model="lr", label=STAGES).statistics
    configs = build_model_configs(["fnn"], label=STAGES)
    assert [settings.statistics for settings in configs.values()] == [False, True]
