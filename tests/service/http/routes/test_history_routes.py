"""Serving a history model. Tests that share a server use distinct users."""

import shutil
import sqlite3
import subprocess
from contextlib import closing
from functools import partial

import httpx
import numpy as np
import pyarrow as pa
import pytest

from clickodds import Client
from clickodds_training.evaluation.load_generator import ReplayOptions
from clickodds_training.evaluation.replay import format_replay_report, replay_log
from tests.support.concurrency import post_simultaneously
from tests.support.processes import ADMIN_HEADERS, CLICKODDS, TOKEN, Redis, Server, wait_until
from tests.support.random_model import add_version

ITEMS = [{"item": item} for item in range(600)]


def run_cli(*arguments):
    subprocess.run([CLICKODDS, *map(str, arguments)], check=True, capture_output=True)


def copy_model(training_result, parent_directory):
    model_directory = parent_directory / "ranker"
    shutil.copytree(training_result.path, model_directory / training_result.version)
    return model_directory


@pytest.fixture(scope="module")
def sqlite_server(attention_result, interaction_directory, tmp_path_factory):
    model_directory = copy_model(attention_result, tmp_path_factory.mktemp("served"))
    run_cli("load-history", model_directory, interaction_directory / "train.csv")
    with Server(model_directory) as server:
        yield server


@pytest.fixture(scope="module")
def redis_server(attention_result, interaction_directory):
    """Keeps both the histories and the embedding table in Redis."""
    with Redis() as redis:
        log = interaction_directory / "train.csv"
        run_cli("publish", attention_result.path, "--redis", redis.url)
        run_cli("load-history", attention_result.path, log, "--redis", redis.url)
        with Server("--redis", redis.url, redis_seconds=5) as server:
            yield server


@pytest.fixture(params=["sqlite_server", "redis_server"])
def server(request):
    return request.getfixturevalue(request.param)


def post_json(server, route, **body):
    response = server.post(f"/v1/{route}", json=body, headers=ADMIN_HEADERS)
    assert response.status_code == 200, response.text
    return response.json()


def rank_items(server, user, candidates=ITEMS[:5], **body):
    response = post_json(server, "rank", context={"user": user}, candidates=candidates, **body)
    return response["probabilities"]


def create_likes(user, event_count=4):
    return [
        {"user": user, "item": index, "timestamp": 1000 * index, "like": 1}
        for index in range(event_count)
    ]


def test_replayed_events_get_the_offline_scores(
    server, attention_predictor, train_events, test_events
):
    events, probabilities = test_events.head(200), []
    for event in events.iter_rows(named=True):
        context = {"user": event["user"], "timestamp": event["timestamp"]}
        # Stored before it is scored, to check that an event is not in its own history.
        post_json(server, "feedback", events=[event])
        response = post_json(server, "rank", context=context, candidates=[{"item": event["item"]}])
        probabilities += response["probabilities"]
    assert events.select("user", "timestamp").is_duplicated().sum() > 50
    expected = attention_predictor.predict(events, history=train_events)
    assert probabilities == pytest.approx(expected, abs=1e-5)


def test_client_sends_inline_history_and_feedback(sqlite_server):
    row, likes = {"user": "client", "item": 3}, create_likes("client")
    with Client(sqlite_server.url, token=TOKEN) as client:
        expected = client.predict(row, history=likes).probability
        assert client.rank(row, [{}], history=likes).probabilities == [expected]
        assert client.predict(row).probability != expected
        assert client.feedback(likes).stored == 4
        assert client.predict(row).probability == pytest.approx(expected)


def test_replay_does_not_compare_scores_of_a_history_model(
    sqlite_server, attention_result, interaction_directory
):
    log = interaction_directory / "test.csv"
    with Client(sqlite_server.url) as client:
        report = replay_log(client, attention_result.path.parent, log, ReplayOptions(rows=20))
    assert (report["rows"], report["failed"]) == (20, 0)
    assert "not compared" in format_replay_report(report)


def test_all_scoring_routes_use_the_stored_history(server, attention_predictor, train_events):
    frame = train_events.tail(150)
    rows = frame.to_dicts()
    expected = pytest.approx(attention_predictor.predict(train_events)[-150:], abs=1e-5)
    assert post_json(server, "predict/batch", rows=rows)["probabilities"] == expected
    with Client(server.url, token=TOKEN) as client:
        assert list(client.batch(pa.table(frame)).probabilities) == expected
        assert client.explain(rows[-1]).attention
    assert [post_json(server, "predict", fields=row)["probability"] for row in rows] == expected
    tensors = [
        {"name": name, "shape": [150], "datatype": "BYTES", "data": frame[name].cast(str).to_list()}
        for name in ("user", "item", "timestamp")
    ]
    response = server.post("/v2/models/ranker/infer", json={"inputs": tensors})
    assert response.json()["outputs"][0]["data"] == expected


def test_feedback_is_idempotent_matches_inline_history_and_can_be_deleted(
    server, attention_predictor
):
    events, cold_start = create_likes("ann"), rank_items(server, "ann", ITEMS)
    assert post_json(server, "feedback", events=events[::-1]) == {"stored": 4, "repeated": 0}
    assert post_json(server, "feedback", events=events[:1]) == {"stored": 0, "repeated": 1}
    expected = attention_predictor.predict([{"user": "ann"} | item for item in ITEMS], events)
    assert rank_items(server, "ann", ITEMS) == pytest.approx(expected, abs=1e-5)
    assert expected.mean() > np.mean(cold_start) + 0.1
    assert rank_items(server, "bob", ITEMS, history=events) == pytest.approx(expected, abs=1e-5)
    single = post_json(server, "predict", fields={"user": "bob", "item": 0}, history=events)
    assert single["probability"] == pytest.approx(expected[0], abs=1e-5)
    assert rank_items(server, "ann", ITEMS, history=None) == pytest.approx(expected, abs=1e-5)
    assert rank_items(server, "ann", ITEMS, history=[]) == cold_start
    assert post_json(server, "forget", user="ann") == {"deleted": 4}
    assert rank_items(server, "ann", ITEMS) == cold_start


def test_late_retry_of_an_impression_keeps_the_like(server):
    likes = create_likes("hal")
    for events in (likes, [event | {"like": 0} for event in likes]):
        post_json(server, "feedback", events=events)
    assert rank_items(server, "hal") == pytest.approx(rank_items(server, "hal", history=likes))


def test_features_of_a_new_item_are_stored_with_its_event(sqlite_server, attention_predictor):
    user = 987654321  # Not in the log, whose histories the server has loaded.
    event = {"user": user, "item": "new", "timestamp": 1, "like": 1}
    features = {"tags": ["music"], "title": "歌"}
    post_json(sqlite_server, "feedback", events=[event | features])
    candidate = {"item": "newer", "title": "song", "tags": "music"}
    expected, without_features = (
        attention_predictor.predict([{"user": user} | candidate], [past_event])[0]
        for past_event in (event | features, event)
    )
    actual = rank_items(sqlite_server, f"{user}.0", [candidate])
    assert actual == pytest.approx([expected], abs=1e-5)
    assert abs(expected - without_features) > 1e-4


def test_stored_history_requires_the_admin_token(sqlite_server):
    post_json(sqlite_server, "feedback", events=create_likes("cy"))
    fields = {"user": "cy", "item": 0}
    explanation = post_json(sqlite_server, "explain", fields=fields)
    assert [event["item"] for event in explanation["attention"]] == ["3", "2", "1", "0"]
    assert explanation["probability"] == pytest.approx(rank_items(sqlite_server, "cy")[0], abs=1e-6)
    bodies = {"explain": {"fields": fields}, "feedback": {"events": []}, "forget": {"user": "cy"}}
    for route, body in bodies.items():
        assert sqlite_server.post(f"/v1/{route}", json=body).status_code == 401
    body = {"fields": fields, "history": [{"item": 8}, {"item": 9}]}
    explanation = sqlite_server.post("/v1/explain", json=body).json()
    assert [event["item"] for event in explanation["attention"]] == ["9", "8"]


@pytest.mark.parametrize(
    ("overrides", "status", "message"),
    [
        ({"user": None}, 422, "row 1, field 'user'"),
        ({"item": ""}, 422, "row 1, field 'item'"),
        ({"timestamp": None}, 422, "row 1, field 'timestamp'"),
        ({"timestamp": "noon"}, 422, "ISO 8601"),
        ({"like": 5}, 422, "is not a feedback flag"),
        ({"is_hide": 1}, 422, "row 1, field 'is_hide'"),
        ({"hidde": 1}, 422, "did you mean 'hide'"),
        ({"note": "x" * 5000}, 413, "4096 bytes"),
    ],
)
def test_feedback_with_an_invalid_event_stores_nothing(sqlite_server, overrides, status, message):
    first, second = create_likes("dee", 2)
    body = {"events": [first, second | overrides]}
    response = sqlite_server.post("/v1/feedback", json=body, headers=ADMIN_HEADERS)
    assert response.status_code == status
    assert message in response.json()["error"]
    assert post_json(sqlite_server, "forget", user="dee") == {"deleted": 0}


def test_workers_share_histories_and_a_corrupt_one_fails_only_its_user(attention_result, tmp_path):
    model_directory = copy_model(attention_result, tmp_path)
    with Server(model_directory, workers=2) as server:
        post_json(server, "feedback", events=create_likes("fay"))
        database_path = model_directory / ".service/history.sqlite"
        with closing(sqlite3.connect(database_path)) as database, database:
            database.execute("UPDATE events SET body = ?", (b'{"renamed": 1}',))
        post_json(server, "feedback", events=create_likes("gus"))
        (expected,) = rank_items(server, "gus", [{"item": 1}], history=create_likes("gus"))
        assert [expected] != pytest.approx(rank_items(server, "new", [{"item": 1}]), abs=1e-3)
        bodies = [{"fields": {"user": user, "item": 1}} for user in ["fay", "gus"] * 40]
        responses = post_simultaneously(server, [("/v1/predict", body) for body in bodies])
    assert {status for status, _ in responses[::2]} == {409}
    probabilities = [body["probability"] for _, body in responses[1::2]]
    assert probabilities == pytest.approx([expected] * 40, abs=1e-6)


def test_histories_survive_a_restart_and_serve_a_shadow_and_a_canary(attention_result, tmp_path):
    model_directory, version = copy_model(attention_result, tmp_path), attention_result.version
    likes = create_likes("eve")
    with Server(model_directory) as server:
        post_json(server, "feedback", events=likes)
        expected = rank_items(server, "eve")
        server.stop()
        server.start()
        server.wait_until_ready(
            lambda: server.get("/health/ready").is_success, [httpx.TransportError]
        )
        assert rank_items(server, "eve") == expected

        server.post_admin(
            "reload", version=add_version(model_directory), force=True
        ).raise_for_status()
        response = server.post("/v1/feedback", json={"events": []}, headers=ADMIN_HEADERS)
        assert response.status_code == 409
        server.post_admin("shadow", version=version).raise_for_status()
        assert post_json(server, "feedback", events=likes) == {"stored": 0, "repeated": 4}
        fields = {"user": "eve", "item": 0, "city": 1}
        get_score_sum = partial(server.get_metric, "probability_sum", version=version)
        sum_before = get_score_sum()
        post_json(server, "predict", fields=fields)
        shadow_score = wait_until(lambda: get_score_sum() - sum_before)
        assert shadow_score == pytest.approx(expected[0], abs=1e-4)

        server.client.delete("/admin/shadow", headers=ADMIN_HEADERS)
        server.post_admin("canary", version=version, share=1, force=True).raise_for_status()
        canary_score = post_json(server, "predict", fields=fields)["probability"]
        assert canary_score == pytest.approx(expected[0])


def check_history_loss(server, redis):
    """One history is evicted, and then its loss is accepted."""
    cold_start = rank_items(server, "ida")
    post_json(server, "feedback", events=create_likes("ida"))
    redis.client.delete(*redis.client.keys("*:history:*"))
    bodies = [{"fields": {"user": user, "item": 1}} for user in ["ida", "new"] * 5]
    responses = post_simultaneously(server, [("/v1/predict", body) for body in bodies])
    assert [status for status, _ in responses] == [503, 200] * 5
    assert "load-history" in responses[0][1]["error"]
    assert "lost user histories" in server.log
    wait_until(lambda: server.get_metric("lost_histories_total"))
    server.post_admin("accept-history-loss").raise_for_status()
    assert rank_items(server, "ida") == cold_start


def test_routes_return_503_for_a_lost_history_and_while_the_store_is_down(attention_result):
    row = {"user": "fay", "item": 1}
    bodies = {
        "predict": {"fields": row},
        "predict/batch": {"rows": [row]},
        "rank": {"candidates": [row]},
        "explain": {"fields": row},
        "feedback": {"events": create_likes("fay")},
    }
    with Redis() as redis:
        run_cli("publish", attention_result.path, "--redis", redis.url)
        with Server("--redis", redis.url, redis_seconds=5) as server:
            post_json(server, "predict", fields=row)  # Caches the row's embeddings.
            check_history_loss(server, redis)
            redis.stop()
            for route, body in bodies.items():
                response = server.post(f"/v1/{route}", json=body, headers=ADMIN_HEADERS)
                assert response.status_code == 503
