"""One funnel model with a delayed label and a position, from training to every kind of scoring."""

import numpy as np
import onnxruntime
import polars as pl
import pytest

from clickodds import Client, Predictor
from clickodds.learning.events import compute_increments
from clickodds_training import train
from clickodds_training.config.settings import Settings
from clickodds_training.data.synthetic_campaigns import CampaignLogGenerator, CampaignScenario
from clickodds_training.evaluation.evaluator import EvaluationOptions, evaluate_model
from clickodds_training.export.standalone import build_standalone_graph
from clickodds_training.preprocessing.prepare import prepare_dataset
from tests.support.processes import Server

SCENARIO = CampaignScenario(
    funnel=True, click_rate=0.6, mean_delay_hours=36, positions=4, site_count=5
)
CUTOFF = "2026-01-13T00:00:00Z"


@pytest.fixture(scope="module")
def log():
    return CampaignLogGenerator(SCENARIO).generate_log(40_000)


@pytest.fixture(scope="module")
def result(log, tmp_path_factory):
    return train(
        log.rows,
        tmp_path_factory.mktemp("model"),
        label="click,conversion",
        funnel=True,
        label_time={"conversion": "conversion_time"},
        label_window="7d",
        as_of=CUTOFF,
        position="position",
        model="statistics",
        effort=0,
        epochs=3,
        quiet=True,
        report=False,
    )


@pytest.fixture(scope="module")
def predictor(result):
    return Predictor.load(result)


def test_predictions_match_truth_at_reference_and_shown_position(log, result, predictor):
    for rows, prefix in ((log.rows.drop("position"), "reference"), (log.rows, "probability")):
        for label, predicted in predictor.predict_targets(rows).items():
            assert predicted.mean() == pytest.approx(log.truth[f"{prefix}_{label}"].mean(), rel=0.1)
    manifest = result.bundle.manifest
    assert manifest.targets[1].metrics["predicted_over_observed"] == pytest.approx(1, abs=0.1)
    assert not any("position" in cross for cross in manifest.inputs.crosses)


def test_position_changes_only_its_own_effect(log, result, predictor):
    row = log.rows.drop("position").row(0, named=True)
    rows = [row, *(row | {"position": value} for value in (1, "2", 4.0, 99, None))]
    reference, first, second, last, unseen, missing = predictor.predict(rows)
    assert reference == first == missing > second > last == unseen
    for each, expected in ((rows[0], "missing"), (rows[3], "known")):
        entries = {entry.field: entry for entry in predictor.explain(each).contributions}
        assert entries["position"].status == expected

    encoder = predictor.scorer.encoder
    keys = encoder.keys(encoder.read_table(log.rows[:50]))
    session = onnxruntime.InferenceSession(
        build_standalone_graph(result.bundle).SerializeToString()
    )
    exported = session.run(None, {"keys": keys.view(np.int64)})[0]
    np.testing.assert_allclose(exported[:, 0], predictor.predict(log.rows[:50]), atol=1e-5)


def test_routes_use_a_position_from_the_row_or_the_context(log, result, predictor):
    frame = log.rows[:80].select(*predictor.manifest.inputs.columns)
    rows = frame.drop("position").to_dicts()
    with Server(result.path.parent) as server, Client(server.url) as client:
        responses = [
            (client.batch(frame), frame),
            (client.batch(frame.drop("position")), rows),
            (client.rank({}, rows), rows),
            (client.rank({"position": 3}, rows), frame.with_columns(position=3)),
            (client.rank({"position": 3}, frame.to_dicts()), frame),
        ]
        assert client.predict(rows[0]).probability == pytest.approx(predictor.predict(rows)[0])
    for response, expected in responses:
        np.testing.assert_allclose(response.probabilities, predictor.predict(expected), rtol=1e-4)


def test_online_counts_are_at_the_reference_position(log, predictor):
    scorer, manifest = predictor.scorer, predictor.manifest
    dense = scorer.encode(scorer.encoder.read_table(log.rows)).dense
    increments = compute_increments(
        log.rows.select("click", "conversion").to_numpy(), np.ones((1, 1))
    )
    counts = manifest.reading.position.adjust_increments(manifest.inputs, dense, increments).sum(0)
    expected = log.truth["reference_click"].mean()
    assert counts[1, 0] / counts[:, 0].sum() == pytest.approx(expected, rel=0.03)


def test_evaluate_corrects_immature_rows_and_trusts_final_labels(log, predictor):
    is_recent = log.rows["time"] >= CUTOFF
    rows = log.rows.filter(is_recent)
    final = rows.drop("conversion_time").with_columns(
        conversion=log.truth["final_conversion"].filter(is_recent)
    )
    corrected, mature = (
        evaluate_model(predictor, each, EvaluationOptions(by="position")) for each in (rows, final)
    )
    expected = mature["targets"]["conversion"]["observed_rate"]
    assert rows["conversion"].mean() < 0.6 * expected
    assert corrected["targets"]["conversion"]["observed_rate"] == pytest.approx(expected, rel=0.15)
    assert corrected["pending_fraction"]["conversion"] > 0.4
    assert "pending_fraction" not in mature
    assert corrected["log_loss"] == mature["log_loss"]
    assert set(corrected["groups"]) == {"1", "2", "3", "4"}


def test_warm_start_learns_each_late_conversion_once(log, result):
    dataset = prepare_dataset(log.rows, Settings.load(), result.bundle)
    assert dataset.preprocessing.position == result.bundle.manifest.reading.position
    weights = np.zeros((len(log.rows), 2))
    for rows in (dataset.train, dataset.validation):
        weights[rows.log_indices] = rows.corrections
    is_old = (log.rows["time"] <= CUTOFF).to_numpy()
    is_late = (log.rows["conversion_time"] > CUTOFF).fill_null(False).to_numpy()
    converted, clicked = (log.rows[name].to_numpy() == 1 for name in ("conversion", "click"))
    np.testing.assert_array_equal(weights[converted, 1], is_late[converted])
    assert not weights[is_old, 0].any() and not is_old[dataset.validation.log_indices].any()
    truth = log.truth.select(pl.col("probability_conversion") / pl.col("probability_click"))
    mask = is_old & clicked
    expected = weights[mask, 1] @ truth.to_series().to_numpy()[mask]
    assert weights[mask, 1] @ converted[mask] == pytest.approx(expected, rel=0.12)
