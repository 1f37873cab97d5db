import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from clickodds import Predictor
from clickodds.errors import InputError
from clickodds.learning.delta_writer import DeltaWriter
from clickodds_cli.commands.backtest import run_backtest
from clickodds_training import train
from clickodds_training.data.synthetic_campaigns import CampaignLogGenerator, CampaignScenario
from clickodds_training.evaluation.evaluator import EvaluationOptions
from clickodds_training.evaluation.scoring import open_log_for_model
from clickodds_training.export.module import ExportModule
from clickodds_training.online.backtest import Backtest, parse_interval
from clickodds_training.trainer.warm_start import load_ensemble

INTERVAL_SECONDS = 6 * 3600


@pytest.fixture(scope="module")
def logs():
    """The second log has two new campaigns."""
    scenario = CampaignScenario(
        funnel=True, click_rate=0.2, days=6, site_count=20, mean_delay_hours=4
    )
    rows = CampaignLogGenerator(scenario).generate_log(18_000, seed=0).rows
    return rows[:11_500], rows[11_500:]


@pytest.fixture(scope="module")
def predictor(logs, tmp_path_factory):
    options = {"label": "click,conversion", "funnel": True, "effort": 0, "hidden": (16,)}
    options |= {"label_time": {"conversion": "conversion_time"}, "label_window": "7d"}
    directory = tmp_path_factory.mktemp("backtest")
    return Predictor.load(train(logs[0], directory, quiet=True, report=False, **options))


def run_intervals(predictor, rows, time_column=None):
    log = open_log_for_model(predictor.manifest, rows)
    backtest = Backtest(predictor, log, EvaluationOptions(negative_rate=1), time_column)
    return backtest, backtest.run_intervals(INTERVAL_SECONDS)


def test_no_score_depends_on_a_label_of_its_own_or_a_later_interval(predictor, logs):
    rows = logs[1].sample(fraction=1, shuffle=True, seed=0)
    numbers = rows["time"].str.to_datetime(time_zone="UTC").dt.epoch("s") // INTERVAL_SECONDS
    is_changed = numbers == (changed_number := numbers.min() + 4)
    end_time = (changed_number + 1) * INTERVAL_SECONDS
    is_late = rows["conversion_time"].str.to_datetime(time_zone="UTC").dt.epoch("s") >= end_time
    assert (is_late & (numbers < changed_number)).any()
    labels = {"click": pl.col("click").reverse(), "conversion": 0, "conversion_time": None}
    changed_rows = rows.with_columns(
        pl.when(is_changed if name == "click" else is_changed | is_late)
        .then(value)
        .otherwise(name)
        .alias(name)
        for name, value in labels.items()
    )
    expected, actual = (run_intervals(predictor, each)[1] for each in (rows, changed_rows))
    is_equal = (actual.probabilities == expected.probabilities).all(axis=1)
    assert (
        is_equal[numbers <= changed_number].all() and not is_equal[numbers > changed_number].any()
    )


def test_command_reports_a_gain_and_writes_scores_in_log_order(predictor, logs, tmp_path, capsys):
    rows, out, plot = logs[1].reverse(), tmp_path / "scores.csv", tmp_path / "plot.svg"
    rows.write_csv(tmp_path / "log.csv")
    run_backtest(predictor.bundle.path, [tmp_path / "log.csv"], "6h", out, plot, as_json=True)
    report, scores = json.loads(capsys.readouterr().out), pl.read_csv(out)
    assert report["updated"]["log_loss"] < report["frozen"]["log_loss"]
    assert 0.8 < report["targets"]["conversion"]["updated"]["predicted_over_observed"] < 1.25
    assert not report["skipped_intervals"] and "<svg" in plot.read_text()
    assert scores.select(rows.columns).equals(rows)
    assert (scores["probability_conversion"] <= scores["probability"]).all()
    np.testing.assert_allclose(scores["probability"][-9:], predictor.predict(rows[-9:]), atol=1e-6)
    assert len(list(predictor.bundle.path.parent.glob("2*"))) == 1


def test_published_graph_equals_the_learner_and_its_stored_parameters(predictor, logs, tmp_path):
    shutil.copytree(predictor.bundle.path, tmp_path / predictor.version)
    backtest, _ = run_intervals(predictor, logs[1])
    DeltaWriter(predictor.bundle).write_version(tmp_path, backtest.learner.take_update())
    updated = Predictor.load(tmp_path)
    trained, learned = (load_ensemble(each.bundle) for each in (predictor, updated))
    for before, after in zip(trained.members, learned.members, strict=True):
        for old, new in zip(before.model.parameters(), after.model.parameters(), strict=True):
            assert old.ndim < 2 or not old.equal(new)
    scorer, manifest = updated.scorer, updated.manifest
    features = scorer.encode(scorer.encoder.read_table(logs[1][-50:]))
    inputs = scorer.build_inputs(updated.embedding_table, features.ids, dense=features.dense)
    module = ExportModule(learned, [each.calibration for each in manifest.targets], funnel=True)
    expected = module(**{name: torch.tensor(array) for name, array in inputs.tensors.items()})
    np.testing.assert_allclose(scorer.forward(inputs).tensor, expected.detach(), atol=1e-5)


def test_version_of_format_1_learns_by_gradient(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "stored/format-1/ctr", tmp_path / "ctr")
    predictor = Predictor.load(tmp_path / "ctr")
    samples = json.loads((predictor.bundle.path / "samples.json").read_text())["rows"]
    field = next(
        f for f in predictor.manifest.inputs.fields if f.kind == "category" and not f.derive
    )
    rows = [row | {field.column: value} for row in samples for value in ("good", "bad")]
    before, indices = predictor.predict(rows), np.arange(4000) % len(rows)
    rates = before[indices] * np.where(indices % 2, 0.3, 1.7)
    log = pl.DataFrame([rows[index] for index in indices]).with_columns(
        shown=1_800_000_000 + 60 * np.arange(4000),
        **{predictor.manifest.label: 1 * (np.random.default_rng(0).random(4000) < rates)},
    )
    update = run_intervals(predictor, log, "shown")[0].learner.take_update()
    DeltaWriter(predictor.bundle).write_version(tmp_path / "ctr", update)
    after = Predictor.load(tmp_path / "ctr").predict(rows)
    assert (before[::2] == before[1::2]).all() and after[::2].sum() > 2 * after[1::2].sum()


def test_history_model_learns_counts(attention_predictor, test_events):
    report = run_intervals(attention_predictor, test_events[:600])[1].report
    assert report["learned_values"] and not report["gradient_steps"]


@pytest.mark.parametrize("text", ["", "0h", "1w", "-1h", "60", "1e999d"])
def test_invalid_interval_is_rejected(text):
    with pytest.raises(InputError, match="--interval"):
        parse_interval(text)
