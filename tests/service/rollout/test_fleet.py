"""Two replicas on one Redis: `mirrored` has the model directory, `redis_only` a small row cache."""

import os
import signal
import subprocess
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

import httpx
import pytest

from clickodds import Predictor
from tests.support.processes import (
    ADMIN_HEADERS,
    CLICKODDS,
    Redis,
    Server,
    find_free_port,
    wait_until,
)
from tests.support.publishing import publish_model
from tests.support.random_model import add_version, generate_rows

ROWS = generate_rows(400)  # More distinct values than the row cache holds.
SEEDS = count(1)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fleet") / "ctr"
    add_version(directory)
    with (
        Redis() as redis,
        Server(directory, "--redis", redis.url) as mirrored,
        Server("--redis", redis.url, workers=2, cache_bytes=2000, redis_seconds=1) as redis_only,
    ):
        yield SimpleNamespace(
            model_directory=directory, redis=redis, mirrored=mirrored, redis_only=redis_only
        )


@pytest.fixture
def live_version(fleet):
    version = add_version(fleet.model_directory, next(SEEDS))
    assert fleet.mirrored.post_admin("reload").json()["version"] == version
    return version


def get_served_version(server, model_directory):
    """Score ROWS and compare them with offline scores. Return the version, or None for a 503."""
    headers = {"Connection": "close"}
    response = server.post("/v1/predict/batch", json={"rows": ROWS}, headers=headers)
    if response.status_code == 503:
        assert "Redis" in response.json()["error"]
        return None
    body = response.raise_for_status().json()
    expected = Predictor.load(model_directory / body["version"]).predict(ROWS).tolist()
    assert body["probabilities"] == expected
    return body["version"]


def get_served_versions(fleet):
    servers = (fleet.mirrored, *[fleet.redis_only] * 4)
    return {get_served_version(server, fleet.model_directory) for server in servers}


def get_status(server):
    return server.get("/admin/status", headers=ADMIN_HEADERS).json()[0]


@contextmanager
def stop_redis(redis):
    redis.stop()
    try:
        yield
    finally:
        redis.start()


@contextmanager
def pause_redis(redis):
    redis.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        redis.process.send_signal(signal.SIGCONT)


def test_rollout_update_on_either_replica_reaches_all_workers(fleet, live_version):
    new_version = add_version(fleet.model_directory, next(SEEDS))
    assert get_served_versions(fleet) == {live_version}
    for server, action, expected in [
        (fleet.mirrored, "reload", new_version),
        (fleet.redis_only, "rollback", live_version),
    ]:
        assert server.post_admin(action).json()["version"] == expected
        workers = get_status(server)["workers"]
        assert [worker["serving"]["live"] for worker in workers] == [expected] * 3
        assert get_served_versions(fleet) == {expected}
    fleet.redis_only.post_admin("canary", version=new_version, share=1).raise_for_status()
    assert get_served_versions(fleet) == {new_version}
    fleet.mirrored.client.delete("/admin/canary", headers=ADMIN_HEADERS).raise_for_status()
    assert get_served_versions(fleet) == {live_version}
    assert fleet.redis_only.get_metric("cache_hits_total", model="ctr") > 0
    assert fleet.redis_only.get_metric("cache_misses_total", model="ctr") > 0


def test_externally_published_version_is_served_by_both_replicas(fleet, tmp_path):
    version = add_version(tmp_path)
    publish_model(tmp_path, fleet.redis.url, name="ctr", activate=True)
    assert get_served_version(fleet.mirrored, tmp_path) == version
    assert get_served_version(fleet.redis_only, tmp_path) == version


@pytest.mark.parametrize("simulate_outage", [stop_redis, pause_redis])
def test_outage_fails_only_requests_with_uncached_rows(fleet, live_version, simulate_outage):
    error_count = fleet.redis_only.get_metric("redis_errors_total", model="ctr")
    with simulate_outage(fleet.redis):
        assert get_served_version(fleet.mirrored, fleet.model_directory) == live_version
        assert get_served_version(fleet.redis_only, fleet.model_directory) is None
        response = fleet.redis_only.post("/v1/predict", json={"fields": {"slotwidth": 300}})
        assert response.json()["version"] == live_version
        assert fleet.redis_only.get("/health/ready").is_success
    wait_until(lambda: get_served_versions(fleet) == {live_version}, 10)
    assert fleet.redis_only.get_metric("redis_errors_total", model="ctr") > error_count


@pytest.mark.parametrize("fault", ["flushed", "evicted", "corrupted"])
def test_mirrored_replica_repairs_redis(fleet, live_version, fault):
    client = fleet.redis.client
    key = max(client.keys(f"*{live_version}*float32:0"))
    block = client.get(key)
    if fault == "flushed":
        client.flushall()
    elif fault == "evicted":
        client.delete(key)
    else:
        client.set(key, block[::-1])
    wait_until(lambda: get_served_versions(fleet) == {live_version}, 10)
    assert client.get(key) == block
    if fault == "flushed":
        rollback_target = get_status(fleet.redis_only)["rollout"]["earlier"][-1]
        wait_until(lambda: rollback_target in get_status(fleet.redis_only)["versions"], 10)
        assert fleet.redis_only.post_admin("rollback").json()["version"] == rollback_target


def test_rollback_persists_across_restarts_during_outage(fleet, live_version):
    add_version(fleet.model_directory, next(SEEDS))
    fleet.mirrored.post_admin("reload").raise_for_status()
    assert fleet.redis_only.post_admin("rollback").json()["version"] == live_version
    worker_pids = fleet.redis_only.get_worker_pids()
    with stop_redis(fleet.redis):
        assert fleet.mirrored.post_admin("reload").status_code == 503
        fleet.mirrored.stop()
        for pid in worker_pids:
            os.kill(pid, signal.SIGKILL)
        fleet.mirrored.start()
        for server in (fleet.mirrored, fleet.redis_only):
            wait_until(
                lambda server=server: server.get("/health/ready").is_success, 60, [httpx.HTTPError]
            )
            assert server.get("/v1/model").json()["version"] == live_version
    wait_until(lambda: get_served_versions(fleet) == {live_version}, 10)


def test_name_option_selects_published_models(redis_server, tmp_path):
    url, port = redis_server.url, redis_server.port

    def get_startup_error(*arguments):
        command = [CLICKODDS, "serve", "--redis", url, "--port", str(find_free_port()), *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=60).stderr

    assert get_startup_error().startswith(f"error: Redis at 127.0.0.1:{port} has no published")
    for seed, name in enumerate("abc"):
        add_version(tmp_path / name, seed)
        publish_model(tmp_path / name, url)
    expected_error = "error: Redis has no model 'd'; published models: a, b, c\n"
    assert get_startup_error("--name", "d") == expected_error
    with Server("--redis", url, "--name", "a", "--name", "c") as server:
        redis_server.client.flushall()  # These tables fit entirely in the default row cache.
        assert [model["name"] for model in server.get("/v1/models").json()] == ["a", "c"]
        for name in "ac":
            body = server.post(f"/v1/models/{name}/predict/batch", json={"rows": ROWS}).json()
            assert body["probabilities"] == Predictor.load(tmp_path / name).predict(ROWS).tolist()
