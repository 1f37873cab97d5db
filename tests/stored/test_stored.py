"""Models and histories in every released storage format load and give the recorded scores."""

import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest

from tests.support.processes import Redis, Server


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name)
def stored_directory(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def assert_same_scores(server, stored_directory):
    for name, (rows, expected) in json.loads(
        (stored_directory / "expected.json").read_text()
    ).items():
        response = server.post(f"/v1/models/{name}/predict/batch", json={"rows": rows})
        np.testing.assert_allclose(response.json()["probabilities"], expected, rtol=0, atol=1e-5)


def test_model_directories_and_sqlite_history_give_recorded_scores(stored_directory):
    with Server(stored_directory / "ctr", stored_directory / "feed") as server:
        assert_same_scores(server, stored_directory)
        for path in ("/v1/models", "/openapi.json"):
            assert "162.251.181" not in server.get(path).text  # From the manifest's example row.


def test_redis_models_and_history_give_recorded_scores(stored_directory):
    with Redis() as redis:
        for command in msgspec.msgpack.decode((stored_directory / "redis.msgpack").read_bytes()):
            redis.client.execute_command(*command)
        with Server("--redis", redis.url, cache_bytes=1024) as server:
            assert_same_scores(server, stored_directory)
