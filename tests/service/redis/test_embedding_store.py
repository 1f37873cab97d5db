import asyncio
import signal
import time

import numpy as np
import pytest

from clickodds.artifacts.bundle import Bundle
from clickodds.errors import BundleError, UnavailableError
from clickodds_service.redis.model_registry import REDIS_ERRORS
from tests.support.publishing import RedisModelReader, publish_model
from tests.support.random_model import add_version

UNCACHED_ID = 4000
IDS = np.array([[UNCACHED_ID, 2, 0]], np.int32)
EMBEDDING_DIM = 11
RECORD_BYTES = 4 * (EMBEDDING_DIM + 1)

FAULTS = {
    "evicted": lambda client, key, offset: client.delete(key),
    "flushed": lambda client, key, offset: client.flushall(),
    "truncated": lambda client, key, offset: client.set(key, client.getrange(key, 0, offset + 20)),
    "bit flip": lambda client, key, offset: (
        client.bitfield(key).incrby("u1", 8 * offset + 3, 1).execute()
    ),
    "zeroed": lambda client, key, offset: client.setrange(key, offset, bytes(RECORD_BYTES)),
    "shifted": lambda client, key, offset: client.set(key, bytes(RECORD_BYTES) + client.get(key)),
    "wrong type": lambda client, key, offset: client.delete(key) and client.rpush(key, "x"),
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    directory = tmp_path_factory.mktemp("embeddings") / "ctr"
    add_version(directory, extra_value_count=5000, embedding_dim=EMBEDDING_DIM)
    return Bundle.open(directory)


@pytest.fixture
def reader(bundle, redis_server):
    publish_model(bundle.path, redis_server.url)
    with RedisModelReader(redis_server.url, cache_bytes=20_000, timeout_seconds=0.2) as reader:
        yield reader


@pytest.fixture
def store(reader, bundle):
    return reader.open_embedding_store(bundle.manifest.version)


def test_workers_share_cached_rows_and_torn_write_is_cache_miss(reader, store, bundle):
    other_store = reader.open_embedding_store(bundle.manifest.version)
    assert not other_store.get_cached_mask(IDS)[0]
    reader.fetch_embeddings(store, IDS)
    assert other_store.get_cached_mask(IDS)[0]
    [cache_path] = reader.runtime_directory.glob("models/ctr/*/recent.rows")
    np.memmap(cache_path, np.float32, "r+").reshape(-1, EMBEDDING_DIM + 2)[:, 4] = 1
    assert not other_store.get_cached_mask(IDS)[0]
    expected = bundle.load_embedding_table()[IDS]
    assert np.array_equal(reader.fetch_embeddings(other_store, IDS), expected)


def test_cache_misses_of_one_batch_are_fetched_in_one_command(reader, store, redis_server):
    ids = np.arange(1000, 5000, 4, dtype=np.int32).reshape(-1, 10)
    redis_server.client.config_resetstat()
    reader.fetch_embeddings(store, np.concatenate([ids, ids]))
    assert redis_server.client.info("commandstats")["cmdstat_eval"]["calls"] == 1
    assert reader.registry.counters.tolist() == [1000, 1000, 0]


@pytest.mark.parametrize("fault", FAULTS)
def test_corrupt_row_raises_until_republished(reader, store, bundle, redis_server, fault):
    layout = reader.registry.read_layout(bundle.manifest.version)
    block_index, row_offset = divmod(UNCACHED_ID, layout.block_rows)
    FAULTS[fault](redis_server.client, layout.block_keys[block_index], RECORD_BYTES * row_offset)
    for _ in range(2):
        with pytest.raises(UnavailableError):
            reader.fetch_embeddings(store, IDS)
    assert reader.registry.counters[REDIS_ERRORS] == 2
    publish_model(bundle.path, redis_server.url)
    assert np.array_equal(reader.fetch_embeddings(store, IDS), bundle.load_embedding_table()[IDS])


@pytest.mark.parametrize("key_name", ["manifest.json", "index.npy", "network.onnx", "float32"])
@pytest.mark.parametrize("fault", ["evicted", "bit flip"])
def test_version_with_corrupt_key_fails_to_load(reader, bundle, redis_server, key_name, fault):
    [key] = redis_server.client.keys(f"*:{key_name}:0")
    FAULTS[fault](redis_server.client, key, 300)
    with pytest.raises(BundleError, match="publish it again"):
        reader.open_embedding_store(bundle.manifest.version)


def test_hung_redis_times_out_once_without_blocking_event_loop(reader, store, bundle, redis_server):
    async def count_loop_iterations_until_timeout():
        fetch, iteration_count = asyncio.ensure_future(store.fetch_embeddings(IDS)), 0
        while not fetch.done():
            await asyncio.sleep(0.001)
            iteration_count += 1
        assert "timed out" in str(fetch.exception())
        return iteration_count

    redis_server.process.send_signal(signal.SIGSTOP)
    try:
        assert reader.run(count_loop_iterations_until_timeout()) > 5
        start_time = time.monotonic()
        for _ in range(20):
            with pytest.raises(UnavailableError):
                reader.fetch_embeddings(store, IDS)
        assert time.monotonic() - start_time < 1
    finally:
        redis_server.process.send_signal(signal.SIGCONT)
    reader.storage.rollouts.read_rollout()  # Resets the circuit breaker, like a reconciler's poll.
    # A late response to the timed-out call must not be mistaken for the response to this one.
    other_ids = IDS[:, :1] + 1
    expected = bundle.load_embedding_table()[other_ids]
    assert np.array_equal(reader.fetch_embeddings(store, other_ids), expected)
