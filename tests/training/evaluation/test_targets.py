"""Scoring, evaluating, inspecting and exporting a model with several targets."""

import numpy as np
import onnxruntime
import polars as pl
import pytest

from clickodds import Predictor
from clickodds.artifacts.bundle import Bundle
from clickodds.errors import ClickoddsError
from clickodds_training.evaluation.evaluator import EvaluationOptions, evaluate_model
from clickodds_training.evaluation.metrics import compute_auc
from clickodds_training.evaluation.scoring import open_log_for_model, score_to_file
from clickodds_training.export.standalone import build_standalone_graph
from clickodds_training.reporting.inspection import print_model
from clickodds_training.reporting.metric_tables import print_evaluation_report
from tests.support.logs import build_dataset
from tests.support.random_model import add_version, generate_rows

LABELS = ("click", "conversion")
FEATURES = pl.DataFrame(generate_rows(400)).with_columns(pl.col("tags").list.join(","))
ROW = pl.int_range(400)
LOG = FEATURES.with_columns(click=(ROW % 4 == 0).cast(int), conversion=(ROW % 20 == 0).cast(int))


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    add_version(directory := tmp_path_factory.mktemp("targets"), labels=LABELS)
    return directory


@pytest.fixture(scope="module")
def predictor(model_directory):
    return Predictor.load(model_directory)


@pytest.fixture(scope="module")
def funnel_predictor(tmp_path_factory):
    add_version(directory := tmp_path_factory.mktemp("funnel"), labels=LABELS, funnel=True)
    return Predictor.load(directory)


def test_score_writes_a_column_per_target(predictor, tmp_path):
    log = open_log_for_model(predictor.manifest, FEATURES.with_columns(probability_conversion=7))
    score_to_file(predictor, log, tmp_path / "scores.csv")
    scores = pl.read_csv(tmp_path / "scores.csv")
    assert scores["probability"].equals(scores["probability_click"])
    assert scores["earlier_probability_conversion"][0] == 7
    for label, expected in predictor.predict_targets(FEATURES).items():
        np.testing.assert_allclose(scores[f"probability_{label}"], expected, atol=1e-6)


def test_evaluate_skips_unknown_labels_per_target(predictor, capsys):
    log = LOG.with_columns(conversion=pl.when(ROW < 300).then("conversion"))
    report = evaluate_model(predictor, log, EvaluationOptions(by="slotwidth"))
    conversion = report["targets"]["conversion"]
    assert (report["rows"], conversion["rows"]) == (400, 300)
    probabilities = predictor.predict_targets(FEATURES)["conversion"]
    assert conversion["auc"] == pytest.approx(
        compute_auc(LOG["conversion"][:300], probabilities[:300])
    )
    assert sum(group["rows"] for group in conversion["groups"].values()) == 300
    print_evaluation_report(report)
    assert "conversion" in capsys.readouterr().out


def test_evaluate_reports_no_rows_for_a_target_without_a_column(predictor):
    conversion = evaluate_model(predictor, LOG.drop("conversion"))["targets"]["conversion"]
    assert (conversion["rows"], conversion["auc"]) == (0, None)


def test_evaluate_undoes_negative_sampling_for_each_target(predictor):
    sampled = LOG.filter(ROW % 4 < 2)  # One third of the non-clicks.
    targets = evaluate_model(predictor, sampled, EvaluationOptions(negative_rate=1 / 3))["targets"]
    assert [targets[label]["observed_rate"] for label in LABELS] == pytest.approx([0.25, 0.05])


def test_unknown_funnel_labels_do_not_bias_the_observed_rate(funnel_predictor):
    log = LOG.with_columns(conversion=pl.when(pl.col("click") == 1, ROW < 200).then("conversion"))
    conversion = evaluate_model(funnel_predictor, log)["targets"]["conversion"]
    assert (conversion["rows"], conversion["observed_rate"]) == (350, pytest.approx(0.05))


def test_evaluate_rejects_a_row_that_contradicts_the_funnel(funnel_predictor):
    with pytest.raises(ClickoddsError, match=r"conversion.*'click' is not"):
        evaluate_model(funnel_predictor, LOG.with_columns(conversion=(ROW == 1).cast(int)))


def test_label_option_renames_targets_in_order(predictor):
    renamed = LOG.rename({"click": "a", "conversion": "b"})
    report = evaluate_model(predictor, renamed, EvaluationOptions(label="a,b"))
    assert report["targets"] == evaluate_model(predictor, LOG)["targets"]
    with pytest.raises(ClickoddsError, match="click, conversion in that order"):
        evaluate_model(predictor, LOG, EvaluationOptions(label="conversion"))


def test_inspect_lists_the_targets(model_directory, capsys):
    print_model(model_directory)
    assert "conversion (0.25)" in capsys.readouterr().out


def test_exported_graph_returns_a_column_per_target(model_directory, predictor):
    graph = build_standalone_graph(Bundle.open(model_directory))
    session, encoder = (
        onnxruntime.InferenceSession(graph.SerializeToString()),
        predictor.scorer.encoder,
    )
    keys = encoder.hash_batch(encoder.read_table(FEATURES)).view(np.int64)
    expected = np.column_stack(list(predictor.predict_targets(FEATURES).values()))
    np.testing.assert_allclose(session.run(None, {"keys": keys})[0], expected, atol=1e-6)
    assert session.get_modelmeta().custom_metadata_map["labels"] == '["click", "conversion"]'


def test_logged_target_probabilities_are_not_features():
    log = LOG.drop("conversion").with_columns(clickodds_probability_conversion=ROW % 7 / 10)
    assert "clickodds_probability_conversion" in build_dataset(log).schema.left_out
