import json
import subprocess

import pytest

from clickodds import Client, errors
from clickodds_training.evaluation.load_generator import ReplayOptions
from clickodds_training.evaluation.replay import format_replay_report, replay_log
from tests.support.bid_requests import write_json_lines
from tests.support.processes import CLICKODDS
from tests.support.random_model import add_version, generate_rows

ROWS = generate_rows(60, seed=4)


@pytest.fixture
def client(server):
    with Client(server.url) as client:
        yield client


@pytest.fixture
def log_path(tmp_path):
    return write_json_lines(tmp_path / "log.jsonl", ROWS)


def test_replay_command_reports_no_differences(server, model_directory, log_path):
    options = ["--url", server.url, "--rows", "50", "--batch", "7", "--connections", "2", "--json"]
    result = subprocess.run(
        [CLICKODDS, "replay", model_directory, log_path, *options], capture_output=True
    )
    report = json.loads(result.stdout)
    assert result.returncode == 0
    assert (report["requests"], report["rows"], report["differing"]) == (8, 50, 0)
    assert 0 < report["latency_ms"]["p50"] <= report["latency_ms"]["max"]


def test_replay_reports_the_row_that_a_gateway_modified(server, model_directory, log_path):
    class ModifyingClient(Client):
        def predict(self, fields):
            is_target_row = all(fields[name] == ROWS[9][name] for name in ("city", "creative"))
            return super().predict(fields | {"city": "modified"} if is_target_row else fields)

    with ModifyingClient(server.url) as client:
        report = replay_log(client, model_directory, log_path, ReplayOptions())
    assert (report["rows"], report["differing"]) == (len(ROWS), 1)
    assert "line 10" in format_replay_report(report)


def test_replay_respects_rate_and_duration(client, model_directory, log_path):
    report = replay_log(client, model_directory, log_path, ReplayOptions(rate=20, seconds=0.5))
    assert 0 < report["requests"] <= 11


def test_replay_requires_the_served_version_locally(client, log_path, tmp_path):
    add_version(tmp_path / "other", seed=5)
    with pytest.raises(errors.InputError, match="which is not in"):
        replay_log(client, tmp_path / "other", log_path, ReplayOptions())
