"""Every name that a release has documented, checked against the running product.

Users depend on these spellings. Add to the lists, but never rename or remove an entry.
"""

import inspect
import json
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import onnxruntime
import polars as pl
import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.main import get_command
from typer.testing import CliRunner

from clickodds import Client, InputError, Predictor
from clickodds_cli.main import app
from clickodds_training import train
from tests.support.processes import ADMIN_HEADERS, TOKEN, Redis, Server, wait_until

STORED_DIRECTORY = Path(__file__).parent / "stored" / "format-1"

TRAINING_OPTIONS = """label preset epochs effort seed device negative-rate keep-negatives weight
    config numeric categorical list text ignore time time-format encoding date-order decimal
    columns-of"""
HISTORY_OPTIONS = "user item feedback items history-length"
COMMAND_OPTIONS = {
    "demo": "",
    "generate": "out rows seed click-rate negative-rate",
    "train": f"out model warm-start no-report {TRAINING_OPTIONS} {HISTORY_OPTIONS}",
    "evaluate": "by json weight negative-rate history",
    "score": "out keep history",
    "inspect": "",
    "compare": f"test models out json test-negative-rate {TRAINING_OPTIONS} {HISTORY_OPTIONS}",
    "paper-table": "test advertisers json keep-negatives effort",
    "export": "out",
    "serve": "host port workers follow state-dir redis name",
    "publish": "redis name activate float16 keep",
    "replay": "url rows seconds batch connections rate tolerance name json",
    "openrtb": "json",
    "load-history": "redis state-dir",
    "neighbours": "word item",
}

# Each key, with its documented values or one valid value.
CONFIGURATION_VALUES = {
    "model": """auto lr fm fnn snn-rbm snn-dae deepfm dcnv2 pnn finalmlp
        mf perceptron perceptron-features attention-mean attention""".split(),  # noqa: SIM905
    "preset": ["paper"],
    "device": ["cpu"],
    "precision": ["auto", "float32", "bfloat16"],
    "activation": ["tanh", "relu", "sigmoid"],
    "start": ["fm", "fm-table", "random"],
    "pretraining": [[], ["rbm"], ["dae"]],
    "hidden": [[64, 32]],
    "field_sizes": [{"user": 4}],
    "encoding": ["cp1252", "utf-16"],
    "decimal": ["point", "comma"],
    "date_order": ["dmy", "mdy"],
    "time_format": ["yyyymmdd", "yymmddhh"],
    "columns_of": ["none"],
    "warm_start": [STORED_DIRECTORY / "feed"],
    "openrtb": [
        {"utc_offset": -5, "time": "timestamp", "inherit": False},
        {"columns": {"city": {"paths": ["device.geo.city"], "values": {"1": "a"}, "scale": 2}}},
        {"columns": {"day": "@weekday", "hour": "@hour", "when": "@time"}},
    ],
} | {
    key: [value]
    for value, keys in [
        (True, "refit calibrate report quiet averaging cache"),
        ("name", "label weight numeric categorical list text ignore time user item feedback items"),
        (2, "epochs effort seed checkpoint_seconds factors patience batch_size min_count"),
        (2, "pretraining_rows pretraining_epochs negatives cross_layers"),
        (2, "history_length attention_heads head_size"),
        (0.1, "negative_rate keep_negatives validation_share dropout user_dropout unknown_rate"),
        (0.1, "learning_rate weight_decay table_rate damping l2 prior init_scale"),
        (0.1, "fm_rate fm_l2 fm_prior linear_prior pretraining_rate corruption"),
    ]
    for key in keys.split()
}

# Variables that reject arbitrary text. The others are tested by their effect.
TYPED_VARIABLES = """MODELS NAMES PORT WORKERS FOLLOW RELOAD_SECONDS DRAIN_SECONDS LOG_LEVEL
    SHORTCUT CACHE_BYTES REDIS_SECONDS HISTORY_EVENTS HISTORY_DAYS PREDICTION_LOG_SHARE
    PREDICTION_LOG_EXTRAS PREDICTION_LOG_MAX_BYTES MAX_BODY_BYTES MAX_ROWS MAX_PENDING_BYTES
    MAX_PENDING_REQUESTS MAX_CONNECTIONS READ_SECONDS IDLE_SECONDS"""

PYTHON_NAMES = {
    "clickodds": "Client Predictor",
    "clickodds.errors": """InputError MalformedError TooLargeError UnauthorizedError NotFoundError
        ConflictError UnavailableError""",
    "clickodds_training": "train",
    "clickodds_training.history.synthetic": "write_feed",
}
PARAMETERS = {
    Client: "url model token",
    Client.predict: "fields history",
    Client.batch: "rows",
    Client.rank: "context candidates top_k value_per_click history",
    Client.openrtb: "request candidates top_k value_per_click",
    Client.explain: "fields history",
    Client.feedback: "events",
    Client.reload: "version",
    Predictor.predict: "history",
    Predictor.explain: "history",
    train: "data",
}

# Each family's type, and its labels other than `model`.
METRICS = {
    "requests_total": "counter route status",
    "request_seconds": "histogram route",
    "batch_rows": "histogram version",
    "probability": "histogram version",
    "unseen_values_total": "counter version field",
    "missing_values_total": "counter version field",
    "training_unseen_share": "gauge version field",
    "training_missing_share": "gauge version field",
    "base_rate": "gauge version",
    "extra_names_total": "counter version",
    "shadow_relative_gap": "histogram version",
    "shadow_skipped_total": "counter version",
    "cache_hits_total": "counter",
    "cache_misses_total": "counter",
    "redis_errors_total": "counter",
    "logged_rows_total": "counter outcome",
    "version_info": "gauge version role",
    "ready": "gauge",
}

ROW = {"city": "1", "slotwidth": 300, "trace_id": "t1", "campaign": "c1"}
CANDIDATES = [{"creative": 7301}, {"creative": 7302}]
RANKING = {"candidates": CANDIDATES, "value_per_click": [0.4, 0.9], "top_k": 1}
BID_REQUEST = {"id": "a1", "tmax": 0, "imp": [{"id": "1", "banner": {"w": 300, "h": 250}}]}
TENSORS = {"inputs": [{"name": "city", "shape": [1], "datatype": "BYTES", "data": ["1"]}]}
EVENT = {"user": "ann", "item": 3, "timestamp": 1_700_200_000, "like": 1}
MODEL_KEYS = "name version fields metrics example"
# Each route's request body (None for GET) and response keys. A dot separates nested keys.
MODEL_ROUTES = {
    "predict": ({"fields": ROW}, "probability version"),
    "predict/batch": ({"rows": [ROW]}, "probabilities version"),
    "rank": ({"context": ROW} | RANKING, "probabilities ecpm order version"),
    "openrtb": (
        {"request": BID_REQUEST, "timestamp": 1_700_000_000} | RANKING,
        "id version imp.id imp.probabilities imp.order imp.ecpm",
    ),
    "explain": (
        {"fields": ROW},
        """probability version baseline ignored contributions.field contributions.column
        contributions.contribution contributions.status contributions.value
        contributions.derived""",
    ),
    "model": (None, MODEL_KEYS),
}
ROUTES = {
    f"{prefix}/{route}": exchange
    for prefix in ("/v1", "/v1/models/ctr")
    for route, exchange in MODEL_ROUTES.items()
} | {
    "/v1/models": (None, MODEL_KEYS),
    "/v2/models/ctr": (None, "inputs versions"),
    "/v2/models/ctr/infer": (TENSORS, "outputs.name outputs.datatype outputs.shape"),
    "/admin/status": (
        None,
        "rollout versions workers.replica workers.pid workers.serving workers.error",
    ),
}
STATUS_ROUTES = """/ /docs /metrics /health/live /health/ready /v1/models/ctr/overview /v2
    /v2/health/live /v2/health/ready /v2/models/ctr/ready"""
QUALITY_KEYS = """rows clicks auc auc_low auc_high log_loss normalised_entropy predicted_rate
    observed_rate predicted_over_observed calibration_error"""


def collect_key_paths(value):
    if isinstance(value, list):
        return {path for item in value for path in collect_key_paths(item)}
    if not isinstance(value, dict):
        return set()
    return {*value, *(f"{key}.{path}" for key in value for path in collect_key_paths(value[key]))}


def assert_has_keys(value, expected_keys):
    assert set(expected_keys.split()) - collect_key_paths(value) == set()


def assert_has_attributes(value, expected_names):
    assert [name for name in expected_names.split() if not hasattr(value, name)] == []


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A log, and copies of the stored models."""
    directory = shutil.copytree(STORED_DIRECTORY, tmp_path_factory.mktemp("names") / "work")
    run_command("generate", "--out", directory / "log.csv", "--rows", 600, "--values", 600)
    return directory


@pytest.fixture(scope="module")
def training_result(directory):
    options = {"model": "lr", "effort": 0, "epochs": 1, "report": False, "quiet": True}
    return train(directory / "log.csv", directory / "ctr", **options)


@pytest.fixture(scope="module")
def server(directory, training_result):
    (directory / "runtime").mkdir()
    with Server(
        directory / "ctr",
        host="localhost",
        state_dir=directory / "state",
        runtime_dir=directory / "runtime",
        prediction_log=directory / "predictions",
        prediction_log_share=1,
        prediction_log_id="trace_id",
        prediction_log_extras='["campaign"]',
    ) as server:
        yield server


@pytest.fixture(scope="module")
def history_server(directory):
    with Redis() as redis:
        run_command("publish", directory / "feed", "--redis", redis.url)
        with Server(redis=redis.url) as server:
            yield server


@pytest.mark.parametrize("command", COMMAND_OPTIONS)
def test_command_accepts_released_options(command):
    parameters = get_command(app).commands[command].params
    options = {name for option in parameters for name in (*option.opts, *option.secondary_opts)}
    assert {f"--{name}" for name in COMMAND_OPTIONS[command].split()} - options == set()


def test_train_accepts_released_configuration_keys(tmp_path):
    """`train` validates its configuration before it opens the log."""
    with pytest.raises(InputError, match="unreleased_key"):
        train(tmp_path / "absent.csv", tmp_path / "model", unreleased_key=1)
    for key, values in CONFIGURATION_VALUES.items():
        for value in values:
            with pytest.raises(InputError, match=r"absent\.csv"):
                train(tmp_path / "absent.csv", tmp_path / "model", **{"quiet": True, key: value})


@pytest.mark.parametrize("name", TYPED_VARIABLES.split())
def test_serve_validates_released_environment_variable(name):
    result = CliRunner().invoke(app, ["serve"], env={f"CLICKODDS_{name}": "invalid"})
    assert isinstance(result.exception, InputError)
    assert name.lower() in str(result.exception).lower()
    assert str(result.exception) != str(CliRunner().invoke(app, ["serve"]).exception)


def test_cache_environment_variables_take_effect(directory, tmp_path, monkeypatch):
    log_path = tmp_path / "large.csv"  # Only a log of 64 MB or more is cached.
    pl.read_csv(directory / "log.csv").with_columns(pad=pl.lit("x" * 115_000)).write_csv(log_path)
    monkeypatch.setenv("CLICKODDS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CLICKODDS_CACHE_GB", "invalid")
    with pytest.raises(InputError, match="CLICKODDS_CACHE_GB"):
        train(log_path, tmp_path / "model", ignore="pad", quiet=True)
    assert (tmp_path / "cache").is_dir()


def test_text_environment_variables_take_effect(server, directory):
    assert "http://localhost:" in server.log
    assert list((directory / "state").iterdir())
    assert list((directory / "runtime").iterdir())


def test_python_names_and_parameters_exist():
    for module, names in PYTHON_NAMES.items():
        assert_has_attributes(import_module(module), names)
    for function, names in PARAMETERS.items():
        assert set(names.split()) <= set(inspect.signature(function).parameters), function


@pytest.mark.parametrize("path", ROUTES)
def test_route_returns_released_keys(server, path):
    body, expected_keys = ROUTES[path]
    response = server.client.request(
        "POST" if body else "GET", path, json=body, headers=ADMIN_HEADERS
    )
    assert_has_keys(response.raise_for_status().json(), expected_keys)


@pytest.mark.parametrize("path", STATUS_ROUTES.split())
def test_status_route_exists(server, path):
    assert server.get(path).status_code == 200


def test_bare_bid_request_and_error_use_released_keys(server):
    assert_has_keys(server.post("/v1/openrtb", json=BID_REQUEST).json(), "imp.probability")
    response = server.post("/v1/predict/batch", json={"rows": [{"slotprice": "text"}]})
    assert_has_keys(response.json(), "error row field")


def test_arrow_and_tensor_responses_use_released_names(server):
    version = server.get("/v1/model").json()["version"]
    body = pl.DataFrame([ROW]).write_ipc_stream(None).getvalue()
    for media_type in ("application/vnd.apache.arrow.file", "application/vnd.apache.arrow.stream"):
        response = server.post("/v1/predict/batch", content=body, headers={"Accept": media_type})
        assert response.headers["content-type"] == media_type
        assert response.headers["clickodds-version"] == version
    assert pl.read_ipc_stream(response.content).columns == ["probability"]
    response = server.post(f"/v2/models/ctr/versions/{version}/infer", json=TENSORS)
    assert response.json()["outputs"][0]["name"] == "probability"


def test_admin_routes_and_metrics_use_released_names(server, directory):
    oldest, newest = sorted(path.parent.name for path in directory.glob("ctr/*/manifest.json"))
    with Client(server.url, token=TOKEN) as client:
        assert client.reload(newest) == newest
        assert client.rollback() == oldest
    for route, body in {"canary": {"share": 0.1, "sticky": "city"}, "shadow": {}}.items():
        path, body = f"/admin/{route}", body | {"model": "ctr", "version": newest}
        assert server.post(path, json=body, headers=ADMIN_HEADERS).json()[route]
        assert f'role="{route}"' in server.get("/metrics").text
        assert server.client.delete(path, headers=ADMIN_HEADERS).json()[route] is None

    server.post("/v1/predict", json={"fields": ROW}).raise_for_status()
    text = server.get("/metrics").text
    families = {family.name: family for family in text_string_to_metric_families(text)}
    for name, description in METRICS.items():
        metric_type, *labels = description.split()
        assert f"# TYPE clickodds_{name} {metric_type}\n" in text
        for sample in families[f"clickodds_{name.removesuffix('_total')}"].samples:
            assert set(sample.labels) >= {"model", *labels}


def test_logs_use_released_keys(server, directory):
    def read_logged_rows():
        texts = [path.read_text() for path in directory.glob("predictions/ctr/*.jsonl")]
        return [line for text in texts for line in text.splitlines() if '"t1"' in line]

    server.post("/v1/predict", json={"fields": ROW}).raise_for_status()
    row = json.loads(wait_until(read_logged_rows)[0])
    assert row["clickodds_id"] == "t1"
    assert_has_keys(row, "clickodds_time clickodds_version clickodds_probability campaign")
    records = [json.loads(line) for line in server.log.splitlines() if line.startswith("{")]
    assert_has_keys(records, "timestamp level logger pid message model version")


def test_history_routes_return_released_keys(history_server):
    def post_json(route, body):
        return (
            history_server.post(route, json=body, headers=ADMIN_HEADERS).raise_for_status().json()
        )

    fields = {"user": "ann", "item": 4, "title": "best soup"}
    for prefix in ("/v1", "/v1/models/feed"):
        assert post_json(f"{prefix}/feedback", {"events": [EVENT]}) == {"stored": 1, "repeated": 0}
        assert_has_keys(
            post_json(f"{prefix}/explain", {"fields": fields}),
            """attention.item attention.weight attention.time attention.feedback
            contributions.items.value contributions.items.unseen""",
        )
        assert post_json(f"{prefix}/forget", {"user": "ann"}) == {"deleted": 1}
        assert post_json(f"{prefix}/explain", {"fields": fields, "history": [EVENT]})["attention"]


def test_client_results_have_released_attributes(server, history_server):
    with Client(server.url, model="ctr") as client:
        assert_has_attributes(client.predict(ROW), "probability version")
        assert_has_attributes(client.batch([ROW]), "probabilities version")
        assert_has_attributes(client.rank(ROW, **RANKING), "probabilities order ecpm version")
        assert_has_attributes(client.openrtb(BID_REQUEST, **RANKING), "id imp version")
        assert_has_attributes(client.explain(ROW), "probability baseline contributions")
        assert_has_attributes(client.model(), MODEL_KEYS)
    with Client(history_server.url, token=TOKEN) as client:
        assert_has_attributes(client.feedback([EVENT | {"user": "bob"}]), "stored repeated")


def test_training_result_and_predictor_have_released_attributes(directory, training_result):
    assert_has_attributes(training_result, "version metrics")
    assert_has_keys(training_result.metrics, QUALITY_KEYS)
    contribution = Predictor.load(training_result).explain(ROW).contributions[0]
    assert_has_attributes(contribution, "field status derived contribution")
    explanation = Predictor.load(directory / "feed").explain(EVENT | {"timestamp": None}, [EVENT])
    assert explanation.attention


def test_offline_commands_write_released_names(directory):
    arguments = directory / "ctr", directory / "log.csv"
    metrics = json.loads(run_command("evaluate", *arguments, "--json", "--negative-rate", 1))
    assert_has_keys(metrics, QUALITY_KEYS)
    run_command("score", *arguments, "--out", directory / "once.csv")
    run_command("score", directory / "ctr", directory / "once.csv", "--out", directory / "2.csv")
    assert {"probability", "earlier_probability"} <= set(pl.read_csv(directory / "2.csv").columns)


@pytest.mark.parametrize(
    ("model", "inputs", "outputs", "schema_keys"),
    [
        ("ctr", "keys", "probability", "fields.name fields.kind fields.edges fields.derive"),
        (
            "feed",
            "keys history_keys signals",
            "probability attention",
            "fields.slots feed.item feed.item_columns feed.feedback",
        ),
    ],
)
def test_exported_graph_uses_released_names(model, inputs, outputs, schema_keys, tmp_path):
    run_command("export", STORED_DIRECTORY / model, "--out", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert {tensor.name for tensor in session.get_inputs()} == set(inputs.split())
    assert {tensor.name for tensor in session.get_outputs()} == set(outputs.split())
    metadata = session.get_modelmeta().custom_metadata_map
    assert metadata["version"]
    assert_has_keys(json.loads(metadata["schema"]), schema_keys)


def test_encoder_is_reachable_from_predictor():
    encoder = Predictor.load(STORED_DIRECTORY / "ctr").scorer.encoder
    assert_has_attributes(encoder, "keys read_table")
    keys = encoder.keys(encoder.read_table(pl.DataFrame([ROW])))
    assert (keys.dtype, len(keys)) == (np.uint64, 1)
