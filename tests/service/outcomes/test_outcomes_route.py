"""Outcomes through real servers."""

from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clickodds import Client, Predictor
from clickodds.errors import UnauthorizedError
from clickodds.schema.openrtb.mapping import RequestMapping
from clickodds_training.evaluation.evaluator import EvaluationOptions, evaluate_model
from clickodds_training.evaluation.metrics import compute_metrics
from tests.support.processes import ADMIN_HEADERS, Server, wait_until
from tests.support.random_model import SCHEMA, add_version, generate_rows


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("outcomes") / "ctr"
    add_version(directory, schema=SCHEMA.model_copy(update={"openrtb": RequestMapping(columns={})}))
    return directory


def score_on_every_route(client, rows):
    """Return the probability of each row, which has a request id."""
    probabilities = [client.predict(row).probability for row in rows[:10]]
    probabilities += client.batch(rows[10:1200]).probabilities
    probabilities += client.batch(pa.Table.from_pylist(rows[1200:1300])).probabilities
    probabilities += client.rank({"city": 1}, rows[1300:1400]).probabilities
    response = client.openrtb({"id": "1", "imp": [{"id": "1"}]}, rows[1400:])
    return probabilities + response.imp[0].probabilities


def test_outcomes_are_joined_measured_exported_and_erased(model_directory):
    rows = [row | {"request_id": f"r{index}"} for index, row in enumerate(generate_rows(1500))]
    rows[0]["city"] = "user-to-erase"
    labels = [int(index % 3 == 0) for index in range(0, len(rows), 2)]
    outcomes = [
        {"request_id": row["request_id"], "click": label}
        for row, label in zip(rows[::2], labels, strict=True)
    ]
    state_directory = model_directory / ".service"
    with (
        Server(model_directory, label_window_seconds=0.1, ingest_token="ingest") as server,
        Client(server.url, token="ingest") as client,
    ):
        client.batch(generate_rows(10))
        assert server.get("/v1/models/ctr/overview").json()["join"] is None
        assert not list(state_directory.glob("*.sqlite"))
        with Client(server.url) as anonymous, pytest.raises(UnauthorizedError):
            anonymous.outcomes(outcomes)

        assert client.outcomes([]).accepted == 0
        probabilities = score_on_every_route(client, rows)
        assert client.outcomes(outcomes[:500]).accepted == 500
        wait_until(lambda: server.get_metric("outcomes_total", result="joined"), 60)
        for child in psutil.Process(server.process.pid).children():
            child.kill()
        client.outcomes(outcomes[400:])
        wait_until(lambda: server.get_metric("live_rows", target="click") == len(outcomes), 60)

        expected = compute_metrics(labels, probabilities[::2])
        assert server.get_metric("live_log_loss") == pytest.approx(expected["log_loss"])
        assert server.get_metric("live_auc") == pytest.approx(expected["auc"], abs=2e-3)
        assert server.get_metric("kept_rows_total", result="written") == len(rows)
        join = server.get("/v1/models/ctr/overview").json()["join"]
        assert join["outcomes"] == {"joined": 750, "duplicate": 100, "unmatched": 0, "ambiguous": 0}
        assert join["quality"][0]["version"] == client.model().version

        def read_joined_ids():
            return pq.read_table(state_directory / "joined").to_pydict().get("clickodds_id", [])

        wait_until(lambda: len(read_joined_ids()) == len(outcomes))
        predictor, options = (
            Predictor.load(model_directory),
            EvaluationOptions(by="clickodds_version"),
        )
        report = evaluate_model(predictor, state_directory / "joined", options)
        assert report["groups"][predictor.version]["log_loss"] == pytest.approx(
            expected["log_loss"]
        )
        response = server.post("/v1/forget", json={"user": "user-to-erase"}, headers=ADMIN_HEADERS)
        assert response.status_code == 200
        assert read_joined_ids() == [outcome["request_id"] for outcome in outcomes[1:]]
        for path in filter(Path.is_file, state_directory.rglob("*")):
            assert b"user-to-erase" not in path.read_bytes(), path
