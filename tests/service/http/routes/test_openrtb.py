import gzip
import json
import shutil
import subprocess
import time

import numpy as np
import polars as pl
import pytest

from clickodds import Client, InputError, Predictor
from clickodds_training import train
from clickodds_training.evaluation.evaluator import EvaluationOptions, evaluate_model
from clickodds_training.evaluation.load_generator import ReplayOptions
from clickodds_training.evaluation.replay import replay_log
from clickodds_training.evaluation.request_coverage import compute_coverage
from clickodds_training.evaluation.scoring import open_log_for_model, score_to_file
from tests.support.bid_requests import generate_log_records, write_json_lines
from tests.support.processes import CLICKODDS, Server

RECORDS = generate_log_records(300, seed=1)
REQUEST = RECORDS[0]["request"] | {"timestamp": 1_700_000_000}
CANDIDATES = [{"creative": "c1"}, {"creative": "c0"}, {"creative": "c1", "width": 728}]
FAST_TRAINING_OPTIONS = {"model": "lr", "effort": 0, "refit": False, "quiet": True, "report": False}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("openrtb")
    train(
        write_json_lines(directory / "train.jsonl", generate_log_records(4000)),
        directory / "bids",
        **FAST_TRAINING_OPTIONS,
    )
    write_json_lines(directory / "test.jsonl", RECORDS)
    return directory


@pytest.fixture(scope="module")
def bid_server(directory):
    with Server(directory / "bids") as server:
        yield server


def fetch_scores(server, body):
    response = server.post("/v1/openrtb", json=body).raise_for_status().json()
    return [imp["probabilities"] for imp in response["imp"]]


def test_served_predictions_match_offline_scoring_of_the_log(bid_server, directory):
    predictor = Predictor.load(directory / "bids")
    assert evaluate_model(predictor, directory / "test.jsonl")["auc"] > 0.7
    log = open_log_for_model(predictor.manifest, directory / "test.jsonl")
    score_to_file(predictor, log, directory / "scores.csv")
    offline = pl.read_csv(directory / "scores.csv")["probability"]
    for line, expected in zip(RECORDS, offline, strict=True):
        body = line["request"] | {"timestamp": line["timestamp"], "candidates": [line["candidate"]]}
        assert fetch_scores(bid_server, body)[int(line["impid"]) - 1] == [
            pytest.approx(expected, abs=1e-6)
        ]


def test_single_label_for_several_impressions_is_rejected(directory, tmp_path):
    log = write_json_lines(tmp_path / "log.jsonl", [REQUEST | {"won": 1}])
    with pytest.raises(InputError, match="which impression"):
        evaluate_model(Predictor.load(directory / "bids"), log, EvaluationOptions(label="won"))


def test_request_without_timestamp_uses_the_current_time(bid_server):
    request, before = RECORDS[0]["request"], time.time()
    compressed = gzip.compress(json.dumps(request).encode())
    response = bid_server.post(
        "/v1/openrtb", content=compressed, headers={"Content-Encoding": "gzip"}
    ).json()
    assert (response["id"], [imp["id"] for imp in response["imp"]]) == (request["id"], ["1", "2"])
    live = [[imp["probability"]] for imp in response["imp"]]
    assert live in [
        fetch_scores(bid_server, request | {"timestamp": now}) for now in (before, time.time())
    ]
    assert live != fetch_scores(bid_server, request | {"timestamp": before + 5 * 3600})


def test_candidates_are_read_from_each_supported_location(bid_server):
    expected = fetch_scores(bid_server, REQUEST | {"candidates": CANDIDATES})
    assert all(other < best for other, best, _ in expected)
    options = {"candidates": CANDIDATES}
    for body in (
        REQUEST | {"ext": options},
        {"request": REQUEST} | options,
        REQUEST | {"imp": [imp | {"ext": options} for imp in REQUEST["imp"]]},
    ):
        assert fetch_scores(bid_server, body) == expected
    first, second = REQUEST["imp"]
    mixed = fetch_scores(
        bid_server, REQUEST | options | {"imp": [first | {"candidates": []}, second]}
    )
    np.testing.assert_allclose(
        mixed[0] + mixed[1], fetch_scores(bid_server, REQUEST)[0] + expected[1], 1e-5
    )


def test_request_level_options_apply_to_impression_level_candidates(bid_server):
    impressions = [imp | {"candidates": CANDIDATES} for imp in REQUEST["imp"]]
    body = REQUEST | {"imp": impressions, "top_k": 2, "value_per_click": [1, 0, 100]}
    response = bid_server.post("/v1/openrtb", json=body).json()
    assert [imp["order"] for imp in response["imp"]] == [[2, 0], [2, 0]]


def test_client_ranks_candidates_for_a_raw_bid_request(bid_server):
    with Client(bid_server.url) as client:
        body = json.dumps(REQUEST).encode()
        response = client.openrtb(body, CANDIDATES, value_per_click=[1, 0, 100], top_k=2)
    assert [imp.order for imp in response.imp] == [[2, 0], [2, 0]]
    assert response.imp[0].ecpm[0] == pytest.approx(1000 * response.imp[0].probabilities[0])


def test_client_sends_options_for_candidates_inside_the_request(bid_server):
    request = REQUEST | {"candidates": CANDIDATES}
    with Client(bid_server.url) as client:
        for body in (request, json.dumps(request).encode(), {"request": request}):
            response = client.openrtb(body, value_per_click=[1, 0, 100], top_k=2)
            assert [imp.order for imp in response.imp] == [[2, 0], [2, 0]]
        impression = client.openrtb(REQUEST, value_per_click=2).imp[0]
    assert impression.ecpm == [pytest.approx(2000 * impression.probability)]


@pytest.mark.parametrize("name", ["candidate_s", "topk", "valuePerClick", "history", "tmax"])
def test_unknown_key_beside_the_request_is_rejected(bid_server, name):
    response = bid_server.post("/v1/openrtb", json={"request": REQUEST, name: 1})
    assert (response.status_code, response.json()["field"]) == (422, name)


def test_column_beside_the_request_is_read_and_nan_is_missing(bid_server):
    expected = fetch_scores(bid_server, REQUEST | {"candidates": [{"creative": "c0"}]})
    body = {"request": REQUEST, "creative": "c0", "width": float("nan")}
    response = bid_server.post("/v1/openrtb", content=json.dumps(body)).json()
    np.testing.assert_allclose([imp["probabilities"] for imp in response["imp"]], expected, 1e-5)


def test_unusual_but_valid_requests_are_scored(bid_server):
    minimal = {"id": 7, "imp": [{"id": 1}]}
    unusual = {"tmax": "5000", "ext": [], "device": [], "site": {"cat": "IAB1"}, "user": None}
    for body in (minimal, minimal | unusual, minimal | {"tmax": 0, "request": "text"}):
        assert bid_server.post("/v1/openrtb", json=body).json()["imp"][0]["id"] == 1


def test_expired_tmax_returns_503_without_scoring(bid_server):
    body, before = (
        REQUEST | {"candidates": CANDIDATES * 8000},
        bid_server.get_metric("probability_count"),
    )
    response = bid_server.post("/v1/openrtb", json=body | {"tmax": 1})
    assert (response.status_code, "tmax" in response.json()["error"]) == (503, True)
    assert bid_server.get_metric("probability_count") == before
    assert len(fetch_scores(bid_server, body | {"tmax": 60_000})[1]) == 24_000


@pytest.mark.parametrize(
    ("overrides", "status", "message"),
    [
        ({"imp": []}, 422, "at least one impression"),
        ({"id": None}, 422, "needs an id"),
        ({"imp": [{}]}, 422, "`id`"),
        ({"tmax": "soon"}, 422, "tmax"),
        ({"timestamp": "noon"}, 422, "not a time"),
        ({"imp": [{"id": "1"}, {"id": "2", "bidfloor": "low"}]}, 422, "'floor'.*imp[1]"),
        ({"candidates": [*CANDIDATES * 200, {"creativ": 1}]}, 422, "row 600.*'creative'"),
        ({"candidates": [*CANDIDATES * 200, 5]}, 422, "row 600.*must be an object"),
        (
            {"imp": [{"id": "1"}] * 200, "candidates": [{"os": "x" * 2**20}]},
            413,
            "impression count",
        ),
        ({"candidates": CANDIDATES * 20_000}, 413, "impressions times candidates"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_request_returns_a_descriptive_4xx(bid_server, overrides, status, message):
    response = bid_server.post("/v1/openrtb", json=REQUEST | overrides)
    assert response.status_code == status
    assert all(part in response.json()["error"] for part in message.split(".*"))


def test_corrupt_request_never_returns_5xx(bid_server):
    rng, statuses = np.random.default_rng(0), set()
    valid_body = np.frombuffer(json.dumps(REQUEST | {"candidates": CANDIDATES}).encode(), np.uint8)
    for _ in range(400):
        body = valid_body.copy()
        body[rng.integers(len(body))] = rng.choice(list(b'\\"u{}[],e0 \0\xff'))
        statuses.add(bid_server.post("/v1/openrtb", content=body.tobytes()).status_code)
    assert statuses == {200, 400, 422}


def test_model_without_a_mapping_returns_422(server):
    response = server.post("/v1/openrtb", json=REQUEST)
    assert (response.status_code, "no OpenRTB mapping" in response.json()["error"]) == (422, True)


def test_openrtb_command_reports_field_coverage(directory, tmp_path):
    request = {
        "id": "1",
        "imp": [{"id": "1", "banner": {"w": 300}}, {"id": "2", "video": {"w": 1}}],
    }
    (tmp_path / "one.json").write_text(json.dumps(request, indent=1))
    command = [CLICKODDS, "openrtb", directory / "bids", tmp_path]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [line.split()[-3:] for line in lines if line.startswith("width")] == [["2", "1", "1"]]


def test_replay_compares_bid_requests_per_version(directory, tmp_path):
    """Uses a copy of the model, because it adds a version and starts a canary."""
    model_directory = shutil.copytree(
        directory / "bids", tmp_path / "bids", ignore=shutil.ignore_patterns(".service")
    )
    with Server(model_directory) as server, Client(server.url) as client:
        train(
            directory / "test.jsonl",
            model_directory,
            warm_start=model_directory,
            **FAST_TRAINING_OPTIONS,
        )
        server.post_admin("canary", share=0.5, sticky="user_id").raise_for_status()
        reports = [
            replay_log(client, model_directory, directory / "test.jsonl", ReplayOptions())
            for _ in range(2)
        ]
    first, second = (
        [version["rows"] for version in report["versions"].values()] for report in reports
    )
    assert (len(first), sum(first), first) == (2, len(RECORDS), second)
    assert (reports[0]["failed"], reports[0]["differing"]) == (0, 0)


def test_ipinyou_model_scores_real_bid_requests(shared_data, tmp_path):
    model = train(shared_data / "ipinyou/train.csv", tmp_path / "ipinyou", **FAST_TRAINING_OPTIONS)
    with Server(tmp_path / "ipinyou") as server:
        paths = sorted((shared_data / "openrtb").iterdir())
        responses = [server.post("/v1/openrtb", content=path.read_bytes()).json() for path in paths]
    probabilities = [imp["probability"] for response in responses for imp in response["imp"]]
    assert (len(probabilities), len(set(probabilities)) > 4) == (11, True)
    fields = compute_coverage(Predictor.load(model), shared_data / "openrtb")["fields"]
    known = {field["field"]: field["known"] for field in fields}
    assert (known["slotprice"], known["useragent"], known["region"]) == (11, 9, 0)
