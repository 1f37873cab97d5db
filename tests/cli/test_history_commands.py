"""`score`, `evaluate`, `compare` and `neighbours` with user-item models."""

import json

import numpy as np
import polars as pl
import pytest


def test_score_and_evaluate_use_history_file(
    run_cli, attention_result, attention_predictor, interaction_directory, tmp_path
):
    history_path, test_path = (interaction_directory / name for name in ("train.csv", "test.csv"))
    arguments = (attention_result.path, test_path, "--history", history_path)
    run_cli("score", *arguments, "--out", tmp_path / "scores.csv")
    scores = pl.read_csv(tmp_path / "scores.csv")["probability"].to_numpy()
    rows = pl.read_csv(test_path)
    expected = attention_predictor.predict(rows, history=pl.read_csv(history_path))
    assert scores == pytest.approx(expected, abs=1e-6)
    assert np.abs(scores - attention_predictor.predict(rows)).max() > 0.01
    assert json.loads(run_cli("evaluate", *arguments, "--json"))["log_loss"] < 0.62


def test_compare_reports_significant_gain_from_history(run_cli, interaction_directory, tmp_path):
    output = run_cli(
        *("compare", interaction_directory / "train.csv"),
        *("--test", interaction_directory / "test.csv"),
        *("--items", interaction_directory / "items.csv"),
        *("--label", "like", "--user", "user", "--item", "item"),
        *("--effort", 0, "--epochs", 4, "--history-length", 12, "--out", tmp_path / "a.html"),
        *("--models", "mf,perceptron-features,attention-mean"),
    )
    (cells,) = (
        line.split() for line in output.splitlines() if line.split()[:2] == ["4", "history"]
    )
    log_loss, gain, standard_error = float(cells[2]), float(cells[5]), float(cells[7])
    assert gain > max(0.06 * (log_loss + gain), 3 * standard_error)


def test_nearest_neighbors_share_topic(run_cli, attention_result, interaction_directory):
    def find_neighbors(*arguments):
        output = run_cli("neighbours", attention_result.path, *arguments, "--json")
        return [neighbor["name"] for neighbor in json.loads(output)["neighbours"]]

    items = [int(name) for name in find_neighbors("--item", "07", "--count", 299)]
    assert sorted(items) == [*range(7), *range(8, 300)]
    catalog = pl.read_csv(interaction_directory / "items.csv")
    topics = dict(catalog.select("item", pl.col("tags").str.head(4)).rows())
    assert sum(topics[item] == topics[7] for item in items[:40]) >= 18  # 10 expected by chance.
    assert len(find_neighbors("--word", "СУП", "--count", 100)) == 24


def test_neighbor_search_rejects_unknown_word(run_failing_cli, attention_result):
    message = run_failing_cli("neighbours", attention_result.path, "--word", "zebra")
    assert "no word 'zebra'" in message
