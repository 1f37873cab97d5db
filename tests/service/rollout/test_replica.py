"""Rollouts on one replica that serves a model directory."""

import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from clickodds import Predictor
from tests.support.processes import ADMIN_HEADERS, TOKEN, Server, wait_until
from tests.support.random_model import add_version, generate_rows

ROW = generate_rows(1)[0]


def predict_offline(model_directory, version):
    return pytest.approx(Predictor.load(model_directory / version).predict([ROW])[0], abs=1e-6)


def send_predictions(server, request_count=20):
    """Use a new connection per request, so that the requests are spread over the workers."""
    request = {"json": {"fields": ROW}, "headers": {"Connection": "close"}}
    responses = [server.post("/v1/predict", **request) for _ in range(request_count)]
    return [response.raise_for_status().json() for response in responses]


def get_served_versions(server):
    return {prediction["version"] for prediction in send_predictions(server)}


def overwrite_file(path, content):
    path.chmod(0o644)
    path.write_bytes(content)


def wait_for_replacement_worker(server, old_pids, timeout_seconds=30):
    wait_until(
        lambda: len(server.get_worker_pids() - old_pids) == 1,
        timeout_seconds,
        [httpx.TransportError],
    )


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("rollouts") / "ctr"


@pytest.fixture(scope="module")
def replica(model_directory):
    add_version(model_directory)
    with Server(model_directory, workers=2) as server:
        yield server


@pytest.fixture
def live_version(replica, model_directory):
    """A new version that is live on both workers, with no canary or shadow."""
    for role in ("canary", "shadow"):
        replica.client.delete(f"/admin/{role}", headers=ADMIN_HEADERS).raise_for_status()
    version = add_version(model_directory, seed=1)
    assert replica.post_admin("reload").json()["version"] == version
    return version


@pytest.mark.parametrize("header", [None, "Bearer wrong", TOKEN, "Bearer "])
def test_admin_routes_require_token(replica, header):
    headers = {"Authorization": header.strip()} if header else {}
    assert replica.post("/admin/reload", content=b"{", headers=headers).status_code == 401
    assert replica.get("/admin/status", headers=headers).status_code == 401


def test_requests_succeed_with_consistent_scores_during_reloads(
    replica, model_directory, live_version
):
    new_version = add_version(model_directory, seed=2)
    assert get_served_versions(replica) == {live_version}
    stop_event = threading.Event()

    def send_traffic():
        predictions = []
        while not stop_event.is_set() and len(predictions) < 20_000:
            predictions += send_predictions(replica, 5)
        return predictions

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(send_traffic) for _ in range(2)]
        try:
            for action, expected in [("reload", new_version), ("rollback", live_version)] * 2:
                assert replica.post_admin(action).json()["version"] == expected
                workers = replica.get("/admin/status", headers=ADMIN_HEADERS).json()[0]["workers"]
                assert [worker["serving"]["live"] for worker in workers] == [expected] * 2
                assert get_served_versions(replica) == {expected}
        finally:
            stop_event.set()
    expected_scores = {
        version: predict_offline(model_directory, version)
        for version in (live_version, new_version)
    }
    predictions = [prediction for future in futures for prediction in future.result()]
    assert {prediction["version"] for prediction in predictions} == {live_version, new_version}
    for prediction in predictions:
        assert prediction["probability"] == expected_scores[prediction["version"]]


@pytest.mark.parametrize(
    ("file_name", "corrupt_content"),
    [
        ("table.npy", lambda content: content[:-9]),
        ("network.onnx", lambda content: content[:500] + b"x" + content[501:]),
        ("manifest.json", lambda content: content.replace(b"50.0", b"60.0")),
        ("manifest.json", lambda content: b""),
    ],
)
def test_reload_rejects_corrupt_bundle(
    replica, model_directory, live_version, file_name, corrupt_content
):
    path = model_directory / add_version(model_directory, seed=3) / file_name
    overwrite_file(path, corrupt_content(path.read_bytes()))
    response = replica.post_admin("reload")
    assert response.status_code == 409
    assert file_name in response.json()["error"]
    assert get_served_versions(replica) == {live_version}


@pytest.mark.parametrize(
    ("version", "status"), [("../ctr", 422), ("/etc", 422), ("20200101-000000-000-00000000", 404)]
)
def test_reload_rejects_version_outside_model_directory(replica, version, status):
    assert replica.post_admin("reload", version=version).status_code == status


def test_restarted_worker_serves_live_version_from_bundle_cache(
    replica, model_directory, live_version
):
    expected = predict_offline(model_directory, live_version)
    add_version(model_directory, seed=4)
    for path in (model_directory / live_version).iterdir():
        overwrite_file(path, b"")
    old_pids = replica.get_worker_pids()
    os.kill(min(old_pids), signal.SIGKILL)
    wait_for_replacement_worker(replica, old_pids)
    assert send_predictions(replica) == [{"probability": expected, "version": live_version}] * 20


def test_worker_killed_during_health_check_is_replaced_before_its_timeout(replica):
    old_pids = replica.get_worker_pids()
    os.kill(min(old_pids), signal.SIGSTOP)
    time.sleep(1)  # The supervisor's next ping gets no response.
    os.kill(min(old_pids), signal.SIGKILL)
    wait_for_replacement_worker(replica, old_pids, timeout_seconds=20)


def test_canary_receives_its_traffic_fraction_with_sticky_routing(
    replica, model_directory, live_version
):
    canary_version = add_version(model_directory, seed=5)
    replica.post_admin("canary", share=0.25, sticky="user").raise_for_status()

    def get_version_for_user(user):
        return replica.post("/v1/predict", json={"fields": ROW | {"user": user}}).json()["version"]

    with ThreadPoolExecutor(8) as pool:
        assignments = list(pool.map(get_version_for_user, range(400)))
    assert 55 < assignments.count(canary_version) < 145
    assert assignments.count(canary_version) + assignments.count(live_version) == 400
    for user, version in enumerate(assignments[:40]):
        request = {"context": {"user": f"{user}.0"}, "candidates": [ROW]}
        assert replica.post("/v1/rank", json=request).json()["version"] == version
    promoted = replica.post_admin("reload", version=canary_version).json()
    assert (promoted["version"], promoted["canary"]) == (canary_version, None)


def test_shadow_is_scored_but_never_served(replica, model_directory, live_version):
    shadow_version = add_version(model_directory, seed=6)
    replica.post_admin("shadow").raise_for_status()
    assert get_served_versions(replica) == {live_version}
    labels = {"version": shadow_version}
    wait_until(lambda: replica.get_metric("shadow_relative_gap_count", **labels) == 20, 5)
    live_score = predict_offline(model_directory, live_version).expected
    shadow_score = predict_offline(model_directory, shadow_version).expected
    expected_sum = pytest.approx(20 * abs(shadow_score - live_score) / live_score, rel=1e-4)
    assert replica.get_metric("shadow_relative_gap_sum", **labels) == expected_sum


def test_metrics_aggregate_over_workers_and_logs_omit_token(replica):
    def get_request_count():
        return replica.get_metric("requests_total", route="predict", status="200")

    initial_count = get_request_count()
    send_predictions(replica, 30)
    wait_until(lambda: get_request_count() == initial_count + 30, 2)
    assert '"message": "serving"' in replica.log
    assert TOKEN not in replica.log


def test_automatic_reload_activates_new_versions_and_preserves_rollback(tmp_path):
    version_a, version_b = add_version(tmp_path / "a"), add_version(tmp_path / "b", seed=1)

    def get_live_version(server, name):
        return server.post(f"/v1/models/{name}/predict", json={"fields": ROW}).json()["version"]

    arguments = (tmp_path / "a", f"second={tmp_path / 'b'}", "--follow")
    with Server(*arguments) as server:
        assert server.post("/v1/predict", json={"fields": ROW}).status_code == 404
        assert server.post_admin("rollback").status_code == 422
        assert server.post_admin("rollback", model="second").status_code == 409
        new_version_a = add_version(tmp_path / "a", seed=2)
        wait_until(lambda: get_live_version(server, "a") == new_version_a)
        assert server.post_admin("rollback", model="a").json()["version"] == version_a
        assert get_live_version(server, "second") == version_b
    with Server(*arguments) as server:
        new_version_b = add_version(tmp_path / "source", seed=3)
        (tmp_path / "b" / new_version_b).mkdir()  # Simulates the start of a `cp -r`.
        wait_until(lambda: "manifest.json" in server.log)
        shutil.copytree(tmp_path / "source", tmp_path / "b", dirs_exist_ok=True)
        wait_until(lambda: get_live_version(server, "second") == new_version_b)
        add_version(tmp_path / "a", labels=("conversion",))
        wait_until(lambda: "incompatible" in server.log)
        assert get_live_version(server, "a") == version_a


def test_version_with_another_label_serves_only_if_forced(replica, model_directory, live_version):
    version = add_version(model_directory, labels=("conversion",))
    for action, options in [("reload", {}), ("canary", {"share": 1}), ("rollback", {})]:
        response = replica.post_admin(action, version=version, **options)
        assert response.status_code == 409
        assert "predicts conversion instead of click" in response.json()["error"]
    assert get_served_versions(replica) == {live_version}
    replica.post_admin("shadow").raise_for_status()
    replica.post_admin("reload", force=True).raise_for_status()
    assert get_served_versions(replica) == {version}
    assert replica.post_admin("reload", version=live_version).status_code == 409
    assert replica.post_admin("rollback").json()["version"] == live_version
