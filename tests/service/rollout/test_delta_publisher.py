"""Publishing deltas and applying them to a bundle cache, in the test process."""

from contextlib import ExitStack

import numpy as np
import pytest

from clickodds.artifacts.bundle import Bundle
from clickodds.artifacts.versions import list_versions
from clickodds_service.repository.bundles.cache import BundleCache
from clickodds_service.repository.factory import create_local_storage, create_mirrored_storage
from clickodds_service.repository.rollout_state import Rollout
from clickodds_service.rollout.delta_publisher import (
    DeltaPublisher,
    LearningPausedError,
    StaleParentError,
)
from clickodds_service.rollout.learning_state import set_pause_reason
from tests.support.publishing import RedisModelReader, publish_model
from tests.support.random_model import add_version
from tests.support.random_updates import RandomLearner

CHAIN_LENGTH = 5


class Fixture(ExitStack):
    """A publisher and a replica's cache on the same storage."""

    def __init__(self, backend, directory, url, precision=None):
        super().__init__()
        self.model_directory = directory / "ctr"
        self.origin = add_version(self.model_directory)
        cache_bytes = 2048 if backend == "redis-partial-cache" else 2**20
        self.reader = self.enter_context(RedisModelReader(url, cache_bytes=cache_bytes))
        if backend == "directory":
            self.storage = create_local_storage("ctr", self.model_directory, directory / "state")
        else:
            publish_model(self.model_directory, url, precision=precision)
            self.storage = self.reader.storage
        if backend == "mirrored":
            self.storage = create_mirrored_storage(
                self.reader.registry, self.model_directory, directory / "state", cache_bytes
            )
        self.cache = BundleCache(self.storage.bundles, directory / "replica")
        self.publisher = DeltaPublisher(self.storage, directory, CHAIN_LENGTH)
        self.learner = RandomLearner(self.publisher.open_live_bundle())

    def publish_update(self, **options):
        return self.publisher.publish_update(self.learner.generate_update(**options)).version

    def read_table(self, bundle):
        store = self.storage.bundles.open_embedding_store(bundle)
        ids = np.arange(bundle.manifest.table.rows, dtype=np.int32)
        return self.reader.fetch_embeddings(store, ids)


@pytest.fixture
def create_fixture(tmp_path, redis_server):
    with ExitStack() as stack:
        yield lambda backend, **options: stack.enter_context(
            Fixture(backend, tmp_path, redis_server.url, **options)
        )


@pytest.mark.parametrize("backend", ["directory", "redis", "redis-partial-cache", "mirrored"])
def test_replica_applies_deltas_in_bounded_space_without_changing_held_versions(
    backend, create_fixture, tmp_path
):
    fixture = create_fixture(backend)
    held = [(fixture.cache.acquire_bundle(fixture.origin), fixture.learner.table.copy())]
    [row_path] = [
        path for path in held[0][0].path.iterdir() if path.name in ("table.npy", "frequent.rows")
    ]
    inode = row_path.stat().st_ino
    for step in range(1, 41):
        version = fixture.publish_update(changed_count=30, added_count=60 if step == 2 else 3)
        if step % 7 in (3, 4):  # The replica lags, sometimes across a snapshot.
            continue
        held = [*held[-1:], (fixture.cache.acquire_bundle(version), fixture.learner.table.copy())]
        fixture.cache.evict_unused([])
        for bundle, expected in held:
            assert np.array_equal(fixture.read_table(bundle), expected)
        fixture.learner.assert_vocabulary_equals(bundle.load_vocabulary())
    status = (bundle.path / row_path.name).stat()
    assert status.st_ino == inode and status.st_size < 1.6 * fixture.learner.table.nbytes
    assert len(fixture.cache.list_versions()) == 2
    versions = fixture.storage.bundles.list_versions()
    assert versions[0] == fixture.origin and len(versions) == 2 + CHAIN_LENGTH
    if backend != "directory":
        layouts = map(fixture.reader.registry.read_layout, versions)
        with fixture.reader.registry.sync_client() as client:
            keys = set(client.keys("clickodds:ctr:*"))
        assert keys == {key for layout in layouts for key in layout.keys}

    version = [fixture.publish_update(cursor=str(index)) for index in range(3)][-1]
    new_replica = BundleCache(fixture.storage.bundles, tmp_path / "new")
    bundle = new_replica.acquire_bundle(version)
    assert np.array_equal(fixture.read_table(bundle), fixture.learner.table)
    reopened = DeltaPublisher(fixture.storage, tmp_path).open_live_bundle()
    assert reopened.manifest.delta.cursor == "2"
    assert np.array_equal(reopened.load_embedding_table(), fixture.learner.table)


def test_row_cache_stays_warm_across_deltas_and_a_snapshot(create_fixture, redis_server):
    fixture = create_fixture("redis-partial-cache")
    bundle, ids = fixture.cache.acquire_bundle(fixture.origin), np.array([[300, 301]], np.int32)
    store = fixture.storage.bundles.open_embedding_store(bundle)
    assert not store.get_cached_mask(ids).any()
    fixture.reader.fetch_embeddings(store, ids)
    for _ in range(CHAIN_LENGTH + 1):
        version = fixture.publish_update(changed_count=1, added_count=0, expired_count=0)
        store = fixture.storage.bundles.open_embedding_store(fixture.cache.acquire_bundle(version))
        assert store.get_cached_mask(ids).all()


def test_float16_rows_are_equal_in_running_and_new_replicas(create_fixture, tmp_path):
    fixture = create_fixture("redis", precision="float16")
    for _ in range(CHAIN_LENGTH):
        bundle = fixture.cache.acquire_bundle(fixture.publish_update())
    new_replica = BundleCache(fixture.storage.bundles, tmp_path / "new")
    snapshot = new_replica.acquire_bundle(bundle.manifest.version)
    assert np.array_equal(fixture.read_table(bundle), fixture.read_table(snapshot))


@pytest.mark.parametrize("backend", ["directory", "mirrored"])
@pytest.mark.parametrize("error_type", [StaleParentError, LearningPausedError])
def test_delta_is_discarded_if_the_rollout_changes_while_it_is_written(
    backend, error_type, create_fixture, monkeypatch
):
    fixture = create_fixture(backend)
    parent, rollouts = fixture.publish_update(), fixture.storage.rollouts
    monkeypatch.setattr(fixture.publisher, "check_can_publish", lambda: None)
    if error_type is StaleParentError:
        rollouts.update_rollout(lambda rollout: rollout.with_rollback_to(fixture.origin))
    else:
        set_pause_reason(rollouts, "no clicks")
    expected = rollouts.read_rollout()
    with pytest.raises(error_type):
        fixture.publish_update()
    assert rollouts.read_rollout() == expected
    assert fixture.storage.bundles.list_versions() == [fixture.origin, parent]


def test_staging_directories_of_killed_processes_are_deleted(create_fixture):
    fixture = create_fixture("directory")
    training_path = fixture.model_directory / ".staging-training" / "table.npy"
    abandoned_paths = [
        directory / ".staging-killed" / "delta.npz"
        for directory in (fixture.model_directory, fixture.cache.directory)
    ]
    for path in (training_path, *abandoned_paths):
        path.parent.mkdir()
        path.touch()
    fixture.cache.acquire_bundle(fixture.publish_update())
    assert training_path.exists() and not any(path.parent.exists() for path in abandoned_paths)


def test_pruning_keeps_the_chain_of_a_shadow(create_fixture):
    fixture = create_fixture("directory")
    shadow = [fixture.publish_update() for _ in range(3)][-1]
    expected = fixture.learner.table.copy()
    fixture.storage.rollouts.update_rollout(lambda rollout: rollout.with_changes(shadow=shadow))
    versions = [fixture.publish_update() for _ in range(3 * CHAIN_LENGTH)]
    assert versions[0] not in list_versions(fixture.model_directory)
    opened = Bundle.open(fixture.model_directory / shadow)
    assert np.array_equal(opened.load_embedding_table(), expected)


@pytest.mark.parametrize("repair", ["replica", "publisher", "command"])
def test_chain_is_restored_after_a_redis_flush(repair, create_fixture, redis_server):
    fixture = create_fixture("mirrored")
    version = [fixture.publish_update() for _ in range(3)][-1]
    rollout = fixture.storage.rollouts.read_rollout()
    redis_server.client.flushall()
    fixture.storage.rollouts.update_rollout(lambda _: rollout)
    if repair == "replica":
        fixture.storage.bundles.replicate_bundles([fixture.cache.acquire_bundle(version)])
    elif repair == "publisher":
        version = fixture.publish_update()
    else:
        assert publish_model(fixture.model_directory, redis_server.url) == version
    store = fixture.reader.open_embedding_store(version)
    ids = np.arange(len(fixture.learner.table), dtype=np.int32)
    assert np.array_equal(fixture.reader.fetch_embeddings(store, ids), fixture.learner.table)


def test_rollout_record_has_only_the_keys_that_older_replicas_accept():
    expected = {"revision", "live", "earlier", "canary", "shadow", "chosen", "newest"}
    assert Rollout.model_fields.keys() == expected
