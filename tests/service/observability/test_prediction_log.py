import asyncio
import json
import subprocess
import threading
from types import SimpleNamespace

import msgspec
import numpy as np
import polars as pl
import pytest

from clickodds import Predictor
from clickodds.schema.fields import Schema
from clickodds.schema.log_columns import LOGGED_COLUMNS
from clickodds.schema.openrtb.mapping import RequestMapping
from clickodds_service.observability import prediction_log
from clickodds_service.observability.counters import aggregate_counters
from clickodds_service.observability.log_rotation import RotatingLogWriter
from clickodds_service.settings import Settings
from tests.support.processes import CLICKODDS, Server, find_free_port, wait_until
from tests.support.random_model import SCHEMA, add_version, generate_rows

ROWS = [row | {"request_id": f"r{index}"} for index, row in enumerate(generate_rows(1500, seed=3))]
CONTEXT = {"request_id": 12345678901234567890, "city": 7, "tags": "t1,t2", "email": "a@b.example"}
CANDIDATES = [{"creative": 'q"\n鞋', "slotprice": 1e21}, {"city": None, "tags": [], "deal": "d"}]


def read_records(directory):
    return [
        json.loads(line) for path in directory.glob("*") for line in path.read_bytes().splitlines()
    ]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models") / "ctr"
    mapping = RequestMapping().with_default_columns(
        {"slotwidth": "imp.banner.w", "request_id": "id"}
    )
    add_version(directory, schema=Schema(fields=SCHEMA.fields, openrtb=mapping))
    return directory


@pytest.fixture(scope="module")
def predictor(model_directory):
    return Predictor.load(model_directory)


@pytest.fixture(scope="module")
def log_directory(model_directory, tmp_path_factory):
    """The log of a server that was stopped immediately after its last response."""
    directory = tmp_path_factory.mktemp("log")
    options = {"prediction_log_share": 1, "prediction_log_extras": '["deal"]'}
    with Server(model_directory, prediction_log=directory, **options) as server:
        for path, body in [
            ("predict", {"fields": ROWS[0]}),
            ("predict", {"fields": {"city": "x" * 70_000}}),
            ("predict", {"fields": {"city": 1, "request_id": {}}}),
            ("explain", {"fields": ROWS[0]}),
            ("rank", {"context": CONTEXT, "candidates": CANDIDATES}),
            ("openrtb", {"id": "rtb", "imp": [{"id": "1", "banner": {"w": 728}}]}),
        ]:
            server.post(f"/v1/{path}", json=body).raise_for_status()
        tensors = [
            {"name": name, "shape": [1], "datatype": "BYTES", "data": [ROWS[1][name]]}
            for name in ("city", "request_id")
        ]
        versioned_path = (
            f"/v2/models/ctr/versions/{server.get('/v1/model').json()['version']}/infer"
        )
        server.post(versioned_path, json={"inputs": tensors}).raise_for_status()
        arrow_body = pl.DataFrame(ROWS[2:700]).write_ipc_stream(None).getvalue()
        server.post("/v1/predict/batch", content=arrow_body).raise_for_status()
        wait_until(lambda: server.get_metric("logged_rows_total", outcome="written") == 703)
        assert server.get_metric("logged_rows_total", outcome="dropped") == 2
        server.post("/v1/predict/batch", json={"rows": ROWS[700:]}).raise_for_status()
    return directory / "ctr"


def test_logged_rows_reproduce_the_served_probabilities(log_directory, predictor):
    records = read_records(log_directory)
    ids = [row["request_id"] for row in ROWS] + [str(CONTEXT["request_id"])] * 2
    assert sorted(line["clickodds_id"] for line in records) == sorted([*ids, "rtb"])
    assert {line["clickodds_version"] for line in records} == {predictor.version}
    served = [line["clickodds_probability"] for line in records]
    np.testing.assert_allclose(predictor.predict(records), served, atol=1e-6)


def test_candidate_is_merged_with_context_and_only_listed_extras_are_logged(log_directory):
    first, second = (line for line in read_records(log_directory) if line["clickodds_id"][0] != "r")
    assert (first["city"], first["creative"], first["deal"]) == ("7", 'q"\n鞋', None)
    assert (second["city"], second["tags"], second["deal"]) == (None, [], "d")
    assert "email" not in first


def test_log_files_are_accessible_only_to_the_owner(log_directory):
    assert {path.stat().st_mode & 0o077 for path in [log_directory, *log_directory.iterdir()]} == {
        0
    }


def test_train_reads_the_log_after_joining_labels(log_directory, predictor, tmp_path):
    from clickodds_training import train

    clicked = pl.Series([row["request_id"] for row in ROWS if row["slotwidth"] == 300])
    log = pl.read_ndjson(log_directory / "*.jsonl", infer_schema_length=None)
    joined = log.with_columns(click=pl.col("clickodds_id").is_in(clicked.implode()))
    joined.write_ndjson(tmp_path / "joined.jsonl")
    options = {
        "model": "lr",
        "categorical": "slotwidth",  # It determines the label, so leakage detection would drop it.
        "effort": 0,
        "epochs": 2,
        "refit": False,
        "quiet": True,
        "report": False,
    }
    manifest = Predictor.load(
        train(tmp_path / "joined.jsonl", tmp_path / "model", **options)
    ).manifest
    assert set(manifest.inputs.columns) - {"deal"} == set(predictor.manifest.inputs.columns)
    assert set(LOGGED_COLUMNS) <= set(manifest.inputs.left_out)
    assert manifest.reading.time == "clickodds_time"
    assert manifest.metrics["auc"] > 0.95


def test_prediction_log_is_disabled_by_default():
    assert Settings().prediction_log is None


def test_startup_fails_if_the_log_directory_cannot_be_created(
    model_directory, tmp_path, monkeypatch
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CLICKODDS_PREDICTION_LOG", str(tmp_path / "file"))
    command = [CLICKODDS, "serve", model_directory, "--port", str(find_free_port())]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode
    assert "cannot create the prediction log directory" in result.stderr


def log_requests(directory, predictor, request_count, sample_rate=1, before_close=lambda: None):
    """Log `request_count` batches of 10 rows, and return the row counts by outcome."""
    settings = Settings(prediction_log_share=sample_rate)
    model = type("FakeModel", (), {"manifest": predictor.manifest})()
    rows = [msgspec.Raw(json.dumps(row).encode()) for row in ROWS[:10]]

    def read_chunks(encoder):
        return [(encoder.json_reader.read_objects(rows), None)]

    async def record_requests():
        log = prediction_log.PredictionLog(directory, "ctr", settings, directory)
        for _ in range(request_count):
            log.record_predictions(model, read_chunks, np.zeros(10, np.float32))
            for _ in range(4):
                await asyncio.sleep(0)
        before_close()
        await asyncio.to_thread(log.close)

    asyncio.run(record_requests())
    counts = aggregate_counters([directory / "counters"])
    return SimpleNamespace(
        **{dict(labels)["outcome"]: count for (_, labels), count in counts.items()}
    )


def test_sampling_logs_the_configured_fraction(tmp_path, predictor):
    rows = log_requests(tmp_path, predictor, 2000, sample_rate=0.1)
    assert 1200 < rows.written == len(read_records(tmp_path / "ctr")) < 2800


def test_blocked_disk_drops_rows_and_bounds_memory(tmp_path, predictor, monkeypatch):
    unblocked, append = threading.Event(), RotatingLogWriter.append_lines
    monkeypatch.setattr(
        RotatingLogWriter, "append_lines", lambda *args: unblocked.wait() and append(*args)
    )
    monkeypatch.setattr(prediction_log, "MAX_BUFFERED_BYTES", 100_000)
    rows = log_requests(tmp_path, predictor, 300, before_close=unblocked.set)
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "ctr").iterdir()) <= 100_000
    assert rows.dropped > 0
    assert rows.written + rows.dropped == 3000
