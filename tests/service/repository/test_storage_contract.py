"""Contract tests that every storage backend must pass."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from clickodds.artifacts.bundle import Bundle
from clickodds.artifacts.versions import list_versions
from clickodds.errors import NotFoundError
from clickodds_service.repository.bundles.cache import BundleCache
from clickodds_service.repository.factory import create_local_storage, create_mirrored_storage
from clickodds_service.repository.rollout_state import Rollout, WorkerStatus
from tests.support.publishing import RedisModelReader, publish_model
from tests.support.random_model import add_version


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("contract") / "ctr"
    for seed in range(2):
        add_version(directory, seed, extra_value_count=5000, embedding_dim=11)
    return directory


@pytest.fixture(params=["local", "mirrored", "redis", "redis, small cache", "cluster, small cache"])
def backend(request):
    return request.param


@pytest.fixture
def redis_url(request, backend, redis_server):
    if "cluster" in backend:
        return request.getfixturevalue("cluster_nodes")[0].url
    return redis_server.url


@pytest.fixture
def reader(backend, redis_url):
    with RedisModelReader(redis_url, cache_bytes=4096 if "small" in backend else 2**20) as reader:
        yield reader


@pytest.fixture
def storage(backend, reader, redis_url, model_directory, tmp_path):
    if backend == "local":
        return create_local_storage("ctr", model_directory, tmp_path)
    for version in list_versions(model_directory):
        publish_model(model_directory / version, redis_url)
    if backend == "mirrored":
        return create_mirrored_storage(reader.registry, model_directory, tmp_path, 4096)
    return reader.storage


@pytest.fixture
def bundle_cache(storage, reader):
    return BundleCache(storage.bundles, reader.runtime_directory)


def test_versions_are_listed_oldest_first_and_unknown_version_raises(
    storage, bundle_cache, model_directory
):
    expected = list_versions(model_directory)
    assert storage.bundles.list_versions() == expected
    assert [storage.bundles.read_manifest(version).version for version in expected] == expected
    with pytest.raises(NotFoundError):
        bundle_cache.acquire_bundle("20200101-000000-000-00000000")


def test_embedding_store_returns_rows_of_its_version(
    storage, bundle_cache, reader, model_directory
):
    for version in list_versions(model_directory):
        table = Bundle.open(model_directory / version).load_embedding_table()
        store = storage.bundles.open_embedding_store(bundle_cache.acquire_bundle(version))
        all_ids = np.arange(len(table), dtype=np.int32)[None]
        random_ids = np.random.default_rng(0).integers(len(table), size=(40, 9), dtype=np.int32)
        random_ids[::3, 5:] = 0
        for ids in (random_ids, random_ids, all_ids, random_ids[:0]):
            for rows, indices in (reader.run(store.fetch_embeddings(ids)), store.warm_up(ids)):
                assert np.array_equal(rows[indices], table[ids])
                assert np.array_equal(indices == 0, ids == 0)
        assert store.get_cached_mask(np.array([[1, 2, 0]], np.int32)).tolist() == [True]


def test_concurrent_rollout_updates_are_not_lost(storage, model_directory):
    rollouts, live_version = storage.rollouts, list_versions(model_directory)[0]
    initial = rollouts.update_rollout(lambda _: Rollout(revision=1, live=live_version))
    assert rollouts.read_rollout() == initial

    def increment_revision(rollout):
        return rollout.model_copy(update={"revision": rollout.revision + 1})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(rollouts.update_rollout, [increment_revision] * 20))
    assert rollouts.read_rollout().revision == 21


def test_workers_are_listed_from_first_heartbeat_until_deregistered(storage):
    statuses = [WorkerStatus(worker=worker_id, replica="host:1", pid=1) for worker_id in "ab"]
    updated_status = statuses[1].model_copy(update={"error": "first line\nsecond line"})
    for status in (*statuses, updated_status):
        storage.workers.send_heartbeat(status)
    assert set(storage.workers.list_workers()) == {statuses[0], updated_status}
    for status in statuses:
        storage.workers.deregister_worker(status.worker)
    assert storage.workers.list_workers() == []
