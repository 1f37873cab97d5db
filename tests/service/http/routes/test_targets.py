"""Every scoring route, metric and log of a model with several targets."""

import json

import jsonschema_rs
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from clickodds import Client, Predictor
from clickodds.client.arrow_stream import encode_arrow_stream
from clickodds.inference.batches import ModelOutputs
from clickodds.schema.openrtb.mapping import ColumnMapping, RequestMapping
from clickodds_service.codecs.probabilities import encode_probabilities
from clickodds_training.evaluation.load_generator import ReplayOptions
from clickodds_training.evaluation.replay import replay_log
from clickodds_training.evaluation.scoring import score_batches
from tests.support.processes import Server, wait_until
from tests.support.random_model import SCHEMA, add_version, generate_rows

LABELS = ("click", "conversion", 'hide "5%s"')
ROWS = generate_rows(600, seed=3)
BID_REQUEST = {"id": "1", "imp": [{"id": "1", "banner": {"w": 300}}]}


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("targets") / "ads"


@pytest.fixture(scope="module")
def versions(model_directory):
    schema = SCHEMA.model_copy(
        update={
            "openrtb": RequestMapping(columns={"slotwidth": ColumnMapping(paths=("imp.banner.w",))})
        }
    )
    return {
        "one target": add_version(model_directory, 1, schema=schema),
        "reordered": add_version(model_directory, 2, labels=("conversion", "click")),
        "live": add_version(model_directory, schema=schema, labels=LABELS),
    }


@pytest.fixture(scope="module")
def predictor(model_directory, versions):
    return Predictor.load(model_directory / versions["live"])


@pytest.fixture(scope="module")
def expected(predictor):
    return predictor.predict_targets(ROWS)


@pytest.fixture(scope="module")
def server(model_directory, versions):
    log_directory = model_directory.with_name("log")
    with Server(model_directory, prediction_log=log_directory, prediction_log_share=1) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url) as client:
        yield client


def assert_targets_match(actual, expected, rows=slice(None)):
    assert tuple(actual) == LABELS
    for label in LABELS:
        np.testing.assert_allclose(actual[label], expected[label][rows], atol=1e-6)


def test_predictor_returns_each_column_of_the_graph(predictor, expected, model_directory):
    samples = json.loads((model_directory / predictor.version / "samples.json").read_text())
    columns = dict(zip(LABELS, np.transpose(samples["probabilities"]), strict=True))
    assert_targets_match(predictor.predict_targets(samples["rows"]), columns)
    np.testing.assert_array_equal(predictor.predict(ROWS), expected["click"])
    assert_targets_match(predictor.predict_targets([]), expected, slice(0))


def test_predict_returns_all_targets(client, expected):
    response = client.predict(ROWS[0])
    assert response.probability == response.targets["click"]
    assert_targets_match(response.targets, expected, 0)


@pytest.mark.parametrize("row_count", [0, 3, 600])
def test_batch_returns_all_targets(client, expected, row_count):
    response = client.batch(ROWS[:row_count])
    assert response.probabilities == response.targets["click"]
    assert_targets_match(response.targets, expected, slice(row_count))


def test_arrow_response_has_a_column_per_target(server, expected):
    response = server.post("/v1/predict/batch", content=encode_arrow_stream(pl.DataFrame(ROWS)))
    columns = pa.ipc.open_stream(response.content).read_all().to_pydict()
    assert columns["probability"] == columns["probability_click"]
    assert_targets_match({label: columns[f"probability_{label}"] for label in LABELS}, expected)


def test_encoded_probabilities_round_trip_and_never_round_up():
    bits = np.random.default_rng(0).integers(0x3F800000, size=20_000, dtype=np.uint32)
    powers = np.float32(10.0 ** -np.arange(46))
    values = np.concatenate([bits.view(np.float32), powers, np.nextafter(powers, np.float32(0))])
    _, targets = encode_probabilities(ModelOutputs.from_tensor(np.c_[values, values]), "ab")
    decoded = np.array(json.loads(bytes(targets["b"])))
    np.testing.assert_array_equal(decoded.astype(np.float32), values)
    assert (decoded <= values.astype(np.float64)).all()


def test_rank_orders_by_the_objective(client, expected):
    bids = np.random.default_rng(0).uniform(0, 3, len(ROWS))
    objective = {"conversion": bids.tolist(), LABELS[2]: -2}
    response = client.rank({}, ROWS, objective=objective, value_per_click=0.2)
    values = 0.2 * expected["click"] + bids * expected["conversion"] - 2 * expected[LABELS[2]]
    assert values.min() < 0 < values.max()
    np.testing.assert_allclose(response.ecpm, 1000 * values, atol=0.01)
    assert response.order == np.argsort(-np.array(response.ecpm), kind="stable").tolist()
    assert_targets_match(response.targets, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": {"sale": 1}}, "unknown label 'sale'; the model predicts click, conversion"),
        ({"objective": {}}, "at least one label"),
        ({"objective": [1]}, "expected an object"),
        ({"objective": {"click": "1"}}, "the value of 'click'"),
        ({"objective": {"click": 1e16}}, "the value of 'click'"),
        ({"objective": {"click": [1]}}, "1 values for 2 candidates"),
        ({"objective": {"click": 1}, "value_per_click": 1}, "use only one"),
        ({"objective": dict.fromkeys(range(300), 1)}, "at most 256 labels"),
    ],
)
@pytest.mark.parametrize("route", ["rank", "openrtb"])
def test_invalid_objective_is_rejected(server, route, options, message):
    body = {"candidates": ROWS[:2], **options, **(BID_REQUEST if route == "openrtb" else {})}
    response = server.post(f"/v1/{route}", json=body)
    assert (response.status_code, response.json()["field"]) == (422, "objective")
    assert message in response.json()["error"]


def test_openrtb_applies_the_objective_with_and_without_candidates(client, expected):
    (scores,) = client.openrtb(BID_REQUEST, ROWS[:20], objective={"conversion": 2}, top_k=3).imp
    assert_targets_match(scores.targets, expected, slice(20))
    assert scores.order == np.argsort(-expected["conversion"][:20])[:3].tolist()
    (scores,) = client.openrtb(BID_REQUEST, objective={"conversion": 2}).imp
    assert scores.ecpm == pytest.approx([2000 * scores.targets["conversion"][0]])
    assert client.openrtb(BID_REQUEST | {"ext": {"objective": "awareness"}}).imp[0].ecpm is None


def test_v2_returns_the_requested_outputs(server, predictor):
    names = ["probability", *(f"probability_{label}" for label in LABELS)]
    assert [each["name"] for each in server.get("/v2/models/ads").json()["outputs"]] == names
    cities = [row["city"] for row in ROWS[:20]]
    expected = predictor.predict_targets([{"city": city} for city in cities])
    body = {"inputs": [{"name": "city", "shape": [20], "datatype": "BYTES", "data": cities}]}
    outputs = server.post("/v2/models/ads/infer", json=body).json()["outputs"]
    assert [each["name"] for each in outputs] == names
    assert_targets_match(
        dict(zip(LABELS, [each["data"] for each in outputs[1:]], strict=True)), expected
    )
    body["outputs"] = [{"name": names[2], "parameters": {"binary_data": True}}, {"name": names[0]}]
    response = server.post("/v2/models/ads/infer", json=body)
    payload = response.content[int(response.headers["inference-header-content-length"]) :]
    np.testing.assert_allclose(np.frombuffer(payload, "<f4"), expected["conversion"], atol=1e-6)
    body["outputs"] = [{"name": "probability_sale"}]
    assert server.post("/v2/models/ads/infer", json=body).status_code == 422


def test_contributions_sum_to_each_target_logit(client, expected):
    explanation = client.explain(ROWS[0])
    assert_targets_match(explanation.targets, expected, 0)
    for label in LABELS:
        probabilities = np.array([explanation.baselines[label], explanation.targets[label]])
        (difference,) = np.diff(np.log(probabilities / (1 - probabilities)))
        total = sum(entry.targets[label] for entry in explanation.contributions)
        assert total == pytest.approx(difference, abs=1e-5)


@pytest.mark.parametrize("route", ["predict", "predict/batch", "rank", "openrtb", "explain"])
def test_openapi_describes_the_targets(server, route):
    operation = server.get("/openapi.json").json()["paths"][f"/v1/{route}"]["post"]
    example = operation["requestBody"]["content"]["application/json"]["example"]
    schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
    jsonschema_rs.validate(schema, server.post(f"/v1/{route}", json=example).json())
    assert '"conversion"' in json.dumps(schema)


def test_metrics_and_overview_are_per_target(server, client, expected):
    before = server.get_metric("target_probability_sum", target="conversion")
    client.batch(ROWS)
    total = server.get_metric("target_probability_sum", target="conversion")
    assert total - before == pytest.approx(expected["conversion"].sum(), rel=1e-5)
    assert server.get("/v1/models/ads/overview").json()["targets"]["conversion"]["sum"] == total
    assert server.get_metric("target_base_rate", target="conversion") == 0.25
    assert client.model().targets["conversion"].metrics == {"auc": 0.51}


def test_prediction_log_has_a_column_per_target(client, model_directory):
    response = client.predict({"city": "logged"})

    def find_lines():
        texts = (path.read_text() for path in model_directory.with_name("log").rglob("*.jsonl"))
        return [line for text in texts for line in text.splitlines() if '"logged"' in line]

    wait_until(find_lines)
    record = json.loads(find_lines()[0])
    assert {label: record[f"clickodds_probability_{label}"] for label in LABELS} == response.targets


@pytest.mark.parametrize("batch", [1, 20])
def test_replay_compares_every_target(client, model_directory, monkeypatch, batch):
    frame, options = (
        pl.DataFrame(ROWS[:40]).drop("tags").with_columns(tags=pl.lit("t1")),
        ReplayOptions(batch=batch),
    )
    report = replay_log(client, model_directory, frame, options)
    assert (report["rows"], report["differing"]) == (40, 0)
    monkeypatch.setattr(
        "clickodds_training.evaluation.replay.score_batches",
        lambda *arguments: (
            (rows, scores * [1, 1, 2]) for rows, scores in score_batches(*arguments)
        ),
    )
    assert replay_log(client, model_directory, frame, options)["differing"] == 40


def test_shadow_gaps_match_targets_by_label(server, client, versions, model_directory, expected):
    server.post_admin("shadow", version=versions["reordered"]).raise_for_status()
    client.batch(ROWS)
    wait_until(lambda: server.get_metric("target_shadow_relative_gap_count", target="click"))
    shadow = Predictor.load(model_directory / versions["reordered"]).predict_targets(ROWS)
    for label in ("click", "conversion"):
        gap_sum = (np.abs(shadow[label] - expected[label]) / expected[label]).sum()
        actual = server.get_metric("target_shadow_relative_gap_sum", target=label)
        assert actual == pytest.approx(gap_sum, rel=1e-4)


def test_canary_without_a_target_gets_no_request_that_names_it(server, client, versions):
    server.post_admin("canary", version=versions["one target"], share=1).raise_for_status()
    response = server.post("/v1/rank", json={"candidates": ROWS[:2], "objective": {"click": 1}})
    assert list(response.json()) == ["probabilities", "ecpm", "order", "version"]
    assert client.rank({}, ROWS[:2], objective={"conversion": 1}).version == versions["live"]
