import asyncio
from urllib.parse import quote

import numpy as np
import pytest

from clickodds.artifacts.bundle import Bundle
from clickodds.errors import InputError, UnavailableError
from clickodds_service.redis.connection import RedisConnection, RedisDownError
from tests.support.processes import ADMIN_HEADERS, Redis, Server, find_free_port, wait_until
from tests.support.publishing import RedisModelReader, publish_model
from tests.support.random_model import add_version, generate_rows
from tests.support.redis_deployments import migrate_slot, start_tls_redis

PASSWORD = "hunter/2@secret"


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("connection") / "ctr"
    add_version(directory)
    return directory


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:secret",
        "http://:secret@127.0.0.1",
        "redis://:sec/secret@127.0.0.1",
        "redis://:secret#1@127.0.0.1",
        "redis://127.0.0.1:1/secret@127.0.0.1",
        "redis://:pass@127.0.0.1?secret=1",
        "redis://:secret@127.0.0.1?ssl_ca_certs=file",
    ],
)
def test_invalid_url_error_does_not_quote_url(url):
    with pytest.raises(InputError, match="Redis URL") as error:
        RedisConnection(url)
    assert "secret" not in str(error.value)


def test_unreachable_server_raises_redis_down_error(model_directory):
    with pytest.raises(RedisDownError, match="is unavailable"):
        publish_model(model_directory, f"redis://127.0.0.1:{find_free_port()}")


def test_authentication_failure_is_not_reported_as_outage(model_directory):
    with Redis("--requirepass", PASSWORD) as redis_server:
        for credentials in ("", ":wrong-secret@"):
            with pytest.raises(UnavailableError, match="rejected the request") as error:
                publish_model(
                    model_directory, f"redis://{credentials}127.0.0.1:{redis_server.port}"
                )
            assert not isinstance(error.value, RedisDownError)
            assert "secret" not in str(error.value)


def test_server_uses_tls_and_never_exposes_password(model_directory, tmp_path):
    request = {"rows": generate_rows(200)}
    with start_tls_redis(tmp_path, "--requirepass", PASSWORD) as (port, certificate):
        url_without_ca = f"rediss://:{quote(PASSWORD, safe='')}@127.0.0.1:{port}/3"
        with pytest.raises(UnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
            publish_model(model_directory, url_without_ca)
        url = f"{url_without_ca}?ssl_ca_certs={certificate}"
        publish_model(model_directory, url)
        server = Server("--redis", url, cache_bytes=500, redis_seconds=5)
        response = server.post("/v1/predict/batch", json=request)
        output = server.get("/admin/status", headers=ADMIN_HEADERS).text
    with server:
        assert response.is_success
        outage_response = server.post("/v1/predict/batch", json=request)
        assert outage_response.status_code == 503
        assert f"127.0.0.1:{port}" in outage_response.text
        output += server.get("/admin/status", headers=ADMIN_HEADERS).text
        output += server.get("/metrics").text
        wait_until(lambda: "is unavailable" in server.log)
        server.stop()
        assert "secret" not in output + outage_response.text + server.log
        assert "Traceback" not in server.log


def test_cluster_reads_succeed_after_slot_migration(model_directory, cluster_nodes):
    version = publish_model(model_directory, cluster_nodes[0].url)
    expected = Bundle.open(model_directory).load_embedding_table()
    ids = np.arange(len(expected), dtype=np.int32)[None]
    with RedisModelReader(cluster_nodes[2].url, cache_bytes=200) as reader:
        store = reader.open_embedding_store(version)
        assert np.array_equal(reader.fetch_embeddings(store, ids)[0], expected)
        key = reader.registry.read_layout(version).block_keys[0]
        source = next(node for node in cluster_nodes if node.client.keys(key))
        target = next(node for node in cluster_nodes if node is not source)
        # Migrate back too, because other tests share the cluster.
        for direction in [(source, target), (target, source)]:
            migrate_slot(key, *direction, cluster_nodes)
            assert np.array_equal(reader.fetch_embeddings(store, ids)[0], expected)


def test_queued_calls_time_out_when_redis_is_slow(redis_server):
    with RedisModelReader(redis_server.url, timeout_seconds=0.1) as reader:
        reader.registry.list_versions()  # Connects.

        async def run_concurrent_calls():
            run_async = reader.connection.run_async
            calls = [run_async(lambda _: asyncio.sleep(0.02, "done")) for _ in range(800)]
            return await asyncio.gather(*calls, return_exceptions=True)

        results = reader.run(run_concurrent_calls())
    assert results[0] == "done"
    assert "too many requests are waiting" in str(results[-1])
