import json
import subprocess

import numpy as np
import pytest

from clickodds_training.evaluation.metrics import compute_log_loss, compute_metrics
from tests.support.logs import (
    build_dataset,
    create_random_bundle,
    format_csv,
    map_column,
    write_file,
)


@pytest.fixture
def labels(rows):
    return np.array([row["click"] for row in rows])


def test_evaluate_corrects_for_downsampling_and_needs_no_torch(
    base_install_command, model_directory, log_path, labels, expected_scores
):
    command = [*base_install_command, "evaluate", model_directory, log_path, "--json"]
    report = json.loads(subprocess.check_output([*command, "--negative-rate", "0.1"]))
    assert report["negative_rate"] == 0.1
    for name, value in compute_metrics(labels, expected_scores, np.where(labels, 1, 10)).items():
        assert report[name] == pytest.approx(value, rel=1e-5)


def test_evaluate_knows_sampling_rate_of_training_file_only(
    run_cli, run_failing_cli, rows, log_path, tmp_path
):
    model = create_random_bundle(tmp_path / "model", build_dataset(log_path, negative_rate=0.25))
    renamed_path = write_file(tmp_path / "renamed.csv", log_path.read_bytes())
    report = json.loads(run_cli("evaluate", model.path, renamed_path, "--json"))
    assert (report["negative_rate"], report["rows"]) == (0.25, len(rows))

    # The same name, size and click rate, but other content.
    write_file(log_path, format_csv(rows[::-1]))
    assert "specify --negative-rate" in run_failing_cli("evaluate", model.path, log_path)
    assert "--negative-rate" in run_failing_cli("evaluate", model.path, renamed_path, log_path)
    output = " ".join(run_cli("evaluate", model.path, log_path, "--negative-rate", 0.5).split())
    assert "each counts 2 times (as given)" in output


def test_evaluate_groups_weighted_metrics_by_column(
    run_cli, model_directory, rows, log_path, labels, expected_scores
):
    weights = 1 + np.arange(len(rows)) % 3
    # A leading zero must not create a new ad_id group.
    weighted_rows = [
        row | {"weight": weights[index], "ad_id": f"{index % 2 * '0'}{row['ad_id']}"}
        for index, row in enumerate(rows)
    ]
    write_file(log_path, format_csv(weighted_rows))
    command = ("evaluate", model_directory, log_path, "--weight", "weight", "--negative-rate", 1)

    def get_groups(column):
        return json.loads(run_cli(*command, "--json", "--by", column))["groups"]

    mask = np.array([row["city"] == "" for row in rows])
    expected_loss = compute_log_loss(labels[mask], expected_scores[mask], weights[mask])
    assert get_groups("city")["(missing)"]["log_loss"] == pytest.approx(expected_loss, rel=1e-5)
    assert len(get_groups("ad_id")) == 5
    assert set(get_groups("time_weekday")) == set("0123456")
    assert any(name.endswith(", inf)") for name in get_groups("price"))
    assert len(groups := get_groups("request_id")) == 51
    assert sum(group["rows"] for group in groups.values()) == weights.sum()
    assert "Zürich" in run_cli(*command, "--by", "city")


def test_evaluate_reports_no_auc_for_single_class(run_cli, model_directory, rows, log_path):
    write_file(log_path, format_csv(map_column(rows, "click", lambda _: 0)))
    command = ("evaluate", model_directory, log_path, "--negative-rate", 1)
    assert json.loads(run_cli(*command, "--json"))["auc"] is None
    assert "one class only" in run_cli(*command)


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--negative-rate", 0, "error: --negative-rate:"),
        ("--encoding", "klingon", "error: --encoding:"),
        ("--by", "citty", "did you mean 'city'"),
    ],
)
def test_evaluate_rejects_invalid_option(
    run_failing_cli, model_directory, log_path, option, value, message
):
    assert message in run_failing_cli("evaluate", model_directory, log_path, option, value)
