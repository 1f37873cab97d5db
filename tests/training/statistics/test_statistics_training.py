"""Count statistics, crosses and dense inputs from a synthetic log to every way of scoring."""

import numpy as np
import onnxruntime
import polars as pl
import pytest

from clickodds import InputError, Predictor
from clickodds.features.counts import decode_counts
from clickodds_training import train
from clickodds_training.config.settings import Settings
from clickodds_training.evaluation.metrics import compute_auc
from clickodds_training.export.standalone import build_standalone_graph
from clickodds_training.preprocessing import statistics as statistics_stage
from clickodds_training.preprocessing.prepare import prepare_dataset
from clickodds_training.tuning.trained_model import train_model
from tests.support.processes import Server

OPTIONS = {"model": "statistics", "effort": 0, "quiet": True, "report": False}


def generate_log(row_count, seed):
    """Clicks depend on a three-way cross, on a price and on the direction of a vector."""
    rng = np.random.default_rng(seed)
    a, b, c, noise = rng.integers(7, size=(4, row_count))
    effects = np.random.default_rng(0).normal(size=(2, 7, 7, 7))
    price, vector = rng.random(row_count), rng.normal(size=(row_count, 4))
    logits = effects[0, a, b, 0] + 1.5 * effects[1, a, b, c] + 2 * price + vector[:, 0] - 2
    columns = {
        name: [f"v{v}" for v in values]
        for name, values in zip("abcd", (a, b, c, noise), strict=True)
    }
    return pl.DataFrame(
        columns
        | {
            "tags": [
                [f"t{tag}" for tag in rng.choice(9, size, replace=False)] for size in noise % 3 + 1
            ],
            "price": price,
            "vector": vector.tolist(),
            "click": (rng.random(row_count) < 1 / (1 + np.exp(-logits))).astype(int),
        }
    )


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    options = OPTIONS | {"crosses": [["tags", "d"]], "epochs": 8}
    return train(generate_log(8000, 1), tmp_path_factory.mktemp("statistics") / "ctr", **options)


@pytest.fixture(scope="module")
def test_rows():
    rows = generate_log(1500, 2)
    return rows.with_columns(price=pl.when(pl.int_range(pl.len()) > 3).then(pl.col("price")))


def get_counts(predictor, row):
    encoder = predictor.scorer.encoder
    ids = predictor.scorer.encode(encoder.read_table(row.drop("click"))).ids
    return decode_counts(predictor.embedding_table[ids[0, :1]], 1)[0, :, 0]


def test_selects_the_planted_cross_and_keeps_the_named_one(result):
    crosses = result.bundle.manifest.inputs.crosses
    assert crosses[0] == ("d", "tags")
    assert ("a", "b", "c") in crosses
    assert not [cross for cross in crosses[1:] if "d" in cross]


def test_learns_the_cross_the_number_and_the_vector(result, test_rows):
    predictor, labels = Predictor.load(result), test_rows["click"]
    auc = compute_auc(labels, predictor.predict(test_rows))
    assert auc > 0.83
    for column, minimum_loss in {"c": 0.05, "vector": 0.02, "price": 0.005}.items():
        permuted = test_rows.with_columns(pl.col(column).reverse())
        assert compute_auc(labels, predictor.predict(permuted)) < auc - minimum_loss


def test_routes_export_and_explanations_match_the_predictor(result, test_rows):
    predictor, frame = Predictor.load(result), test_rows.drop("click")[:200]
    expected, rows, encoder = predictor.predict(frame), frame.to_dicts(), predictor.scorer.encoder
    session = onnxruntime.InferenceSession(
        build_standalone_graph(result.bundle).SerializeToString()
    )
    keys = encoder.keys(encoder.read_table(frame)).view(np.int64)
    np.testing.assert_allclose(session.run(None, {"keys": keys})[0], expected, atol=1e-5)
    explanation = predictor.explain(rows[9])
    assert explanation.probability == pytest.approx(expected[9], abs=1e-5)
    assert all(item.contribution for item in explanation.contributions)
    context = {name: rows[9][name] for name in ("a", "price", "vector", "tags")}
    candidates = frame.drop(*context).to_dicts()
    with Server(result.path) as server:
        batch = server.post("/v1/predict/batch", json={"rows": rows}).json()
        single = server.post("/v1/predict", json={"fields": rows[0]}).json()
        ranked = server.post("/v1/rank", json={"context": context, "candidates": candidates}).json()
    np.testing.assert_allclose(batch["probabilities"], expected, atol=1e-5)
    assert single["probability"] == pytest.approx(expected[0], abs=1e-5)
    merged = predictor.predict([context | candidate for candidate in candidates])
    np.testing.assert_allclose(ranked["probabilities"], merged, atol=1e-5)


def test_warm_start_counts_each_row_once(result, tmp_path):
    log = pl.concat([generate_log(8000, 1), generate_log(3000, 3)])
    child = train(log, tmp_path / "ctr", warm_start=result, epochs=1, **OPTIONS)
    assert child.bundle.manifest.inputs.crosses == result.bundle.manifest.inputs.crosses
    labels = log.filter(pl.col("a") == log["a"][0])["click"]
    expected = [len(labels) - labels.sum(), labels.sum()]
    np.testing.assert_allclose(get_counts(Predictor.load(child), log[:1]), expected, atol=4)


@pytest.mark.parametrize("has_time", [False, True])
def test_random_labels_with_high_cardinality_ids_give_chance_auc(has_time):
    rng, row_count = np.random.default_rng(0), 12_000
    columns = {f"id{size}": rng.integers(size, size=row_count) for size in (5, 60, 1000, 5000)}
    log = pl.DataFrame(columns | {"click": rng.integers(2, size=row_count)})
    if has_time:
        log = log.with_columns(timestamp=1_700_000_000 + 30 * pl.int_range(pl.len()))
    options = {
        "categorical": tuple(columns),
        "crosses": [["id5", "id1000"]],
        "validation_share": 0.4,
    }
    settings = Settings(**OPTIONS, **options, refit=False)
    trained = train_model(prepare_dataset(log, settings), settings)
    assert trained.metrics["auc"] == pytest.approx(0.5, abs=0.03)
    # Leaked labels would show as a training loss below that of a coin flip.
    assert trained.fit_results[0].learning_curve[-1].train_loss > 0.67


@pytest.mark.parametrize("has_time", [False, True])
def test_rows_outside_the_training_sample_are_counted(monkeypatch, has_time):
    log = generate_log(3000, 4).drop("vector")
    if has_time:
        log = log.with_columns(timestamp=1_700_000_000 + 30 * pl.int_range(pl.len()))
    complete = prepare_dataset(log, Settings()).statistics
    monkeypatch.setattr(statistics_stage, "MAX_SAMPLE_ROWS", 200)
    sampled = prepare_dataset(log, Settings()).statistics
    assert len(sampled.train_indices) == sampled.validation_count == 200
    np.testing.assert_allclose(sampled.holdout_columns, complete.holdout_columns, atol=1e-4)
    np.testing.assert_allclose(sampled.refit_columns, complete.refit_columns, atol=1e-4)


def test_baselines_and_the_paper_preset_have_no_statistics():
    assert Settings.load().statistics
    for options in ({"model": "lr"}, {"model": "fm"}, {"preset": "paper"}):
        assert not Settings.load(**options).statistics


def test_cross_of_an_unknown_field_is_rejected():
    with pytest.raises(InputError, match="'e', which is not a field"):
        prepare_dataset(generate_log(300, 0), Settings(crosses=[["a", "e"]]))
