import subprocess

import numpy as np
import pytest

from clickodds import Predictor
from clickodds.errors import BundleError, ConflictError, InputError, NotFoundError, UnavailableError
from clickodds_service.redis import writer
from clickodds_service.repository.rollout_state import Canary, Rollout, WorkerStatus
from tests.support.processes import CLICKODDS, Server
from tests.support.publishing import RedisModelReader, publish_model
from tests.support.random_model import add_version, generate_rows


@pytest.fixture
def model_directory(tmp_path):
    return tmp_path / "ctr"


@pytest.fixture
def storage(redis_server):
    with RedisModelReader(redis_server.url) as reader:
        yield reader.storage


def get_versions_with_keys(redis_server):
    return {key.decode().split(":")[2] for key in redis_server.client.keys("clickodds:ctr:*")}


def test_first_version_is_live_and_later_version_requires_activate(
    model_directory, redis_server, storage
):
    first_version = add_version(model_directory)
    command = [CLICKODDS, "publish", model_directory, "--redis", redis_server.url]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.stderr, result.stdout.splitlines()[-1]) == ("", "It is live.")
    second_version = add_version(model_directory, seed=1)
    publish_model(model_directory, redis_server.url)
    assert storage.bundles.list_versions() == [first_version, second_version]
    assert storage.rollouts.read_rollout().live == first_version
    publish_model(model_directory, redis_server.url, activate=True)
    rollout = storage.rollouts.read_rollout()
    assert (rollout.live, rollout.earlier) == (second_version, (first_version,))


@pytest.mark.parametrize("name", ["", "a b", "../x", "{a}", "a:b"])
def test_invalid_model_name_is_rejected(model_directory, redis_server, name):
    add_version(model_directory)
    with pytest.raises(InputError, match="invalid model name"):
        publish_model(model_directory, redis_server.url, name=name)


def test_corrupt_bundle_is_not_published(model_directory, redis_server):
    table_path = model_directory / add_version(model_directory) / "table.npy"
    table_path.chmod(0o644)
    table_path.write_bytes(table_path.read_bytes()[:-4] + b"oops")
    with pytest.raises(BundleError, match=r"table\.npy"):
        publish_model(model_directory, redis_server.url)
    assert redis_server.client.keys() == []


def test_interrupted_publish_is_unlisted_cleaned_up_and_retryable(
    model_directory, redis_server, storage, monkeypatch
):
    first, abandoned, retried = (add_version(model_directory, seed) for seed in range(3))
    publish_model(model_directory / first, redis_server.url)

    def interrupt_before_last_item(items):
        yield from list(items)[:-1]
        raise KeyboardInterrupt

    for version in (abandoned, retried):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(writer, "throttle_iteration", interrupt_before_last_item)
            publish_model(model_directory / version, redis_server.url, activate=True)
        assert get_versions_with_keys(redis_server) == {first, version}
        assert storage.bundles.list_versions() == [first]
        assert storage.rollouts.read_rollout().live == first
    publish_model(model_directory / retried, redis_server.url, activate=True)
    assert storage.rollouts.read_rollout().live == retried


@pytest.mark.parametrize("policy", ["noeviction", "allkeys-lru"])
def test_version_exceeding_maxmemory_is_not_listed(model_directory, redis_server, storage, policy):
    add_version(model_directory, extra_value_count=100_000)
    client = redis_server.client
    client.config_set("maxmemory-policy", policy)
    client.config_set("maxmemory", client.info()["used_memory"] + 2_000_000)
    with pytest.raises(UnavailableError, match="maxmemory"):
        publish_model(model_directory, redis_server.url)
    assert (storage.bundles.list_versions(), storage.rollouts.read_rollout()) == ([], None)
    assert policy != "noeviction" or client.keys() == []


def test_retention_deletes_only_unused_versions(model_directory, redis_server, storage):
    versions = [add_version(model_directory, seed) for seed in range(8)]
    rollback_target, unused, live, canary, shadow, served, also_unused, newest = versions
    for version in versions[:-1]:
        publish_model(model_directory / version, redis_server.url, retained_version_count=10)
    roles = {"live": live, "shadow": shadow, "canary": Canary(version=canary, share=0.5)}
    storage.rollouts.update_rollout(
        lambda rollout: rollout.with_changes(**roles, earlier=(rollback_target,))
    )
    storage.workers.send_heartbeat(
        WorkerStatus(worker="w", replica="r", pid=1, serving=Rollout.create_initial(served))
    )
    publish_model(model_directory / newest, redis_server.url, retained_version_count=1)
    expected = set(versions) - {unused, also_unused}
    assert set(storage.bundles.list_versions()) == get_versions_with_keys(redis_server) == expected
    with pytest.raises(NotFoundError):  # A reload that loaded the version just before its deletion.
        storage.rollouts.update_rollout(lambda rollout: rollout.with_live_version(unused))


@pytest.mark.parametrize("embedding_dim", [1, 11, 200])
def test_redis_memory_overhead_is_below_30_percent(model_directory, redis_server, embedding_dim):
    value_count = 600_000 // (embedding_dim + 6)
    version = add_version(
        model_directory, extra_value_count=value_count, embedding_dim=embedding_dim
    )
    publish_model(model_directory, redis_server.url)
    redis_bytes = sum(map(redis_server.client.memory_usage, redis_server.client.keys()))
    bundle_bytes = sum(file.stat().st_size for file in (model_directory / version).iterdir())
    assert 1 < redis_bytes / bundle_bytes < 1.3


def test_float16_halves_row_size_with_small_score_error(model_directory, redis_server):
    add_version(model_directory, extra_value_count=20_000, embedding_dim=11)
    publish_model(model_directory, redis_server.url, precision="float16")
    predictor, rows, client = (
        Predictor.load(model_directory),
        generate_rows(300),
        redis_server.client,
    )
    table_bytes = sum(map(client.strlen, client.keys("*:float16:*")))
    assert table_bytes == predictor.manifest.table.rows * (24 + 4)
    with Server("--redis", redis_server.url, cache_bytes=4096, redis_seconds=5) as server:
        probabilities = server.post("/v1/predict/batch", json={"rows": rows}).json()[
            "probabilities"
        ]
    assert 0 < np.abs(np.float32(probabilities) - predictor.predict(rows)).max() < 1e-3


def test_published_version_keeps_its_precision(model_directory, redis_server):
    add_version(model_directory)
    publish_model(model_directory, redis_server.url, precision="float16")
    publish_model(model_directory, redis_server.url)
    assert redis_server.client.keys("*:float32:*") == []
    with pytest.raises(ConflictError, match="already published with float16"):
        publish_model(model_directory, redis_server.url, precision="float32")


def test_cluster_distributes_blocks_and_deletes_old_versions(model_directory, cluster_nodes):
    for seed in range(3):
        version = add_version(model_directory, seed, extra_value_count=20_000)
        publish_model(
            model_directory, cluster_nodes[1].url, activate=True, retained_version_count=1
        )
    block_counts = [len(node.client.keys(f"*{version}*float32*")) for node in cluster_nodes]
    assert min(block_counts) > sum(block_counts) / 4
    assert len(set().union(*map(get_versions_with_keys, cluster_nodes))) == 2


def test_activating_another_label_requires_force(model_directory, redis_server, storage):
    live = add_version(model_directory)
    publish_model(model_directory, redis_server.url)
    version = add_version(model_directory, labels=("conversion",))
    with pytest.raises(ConflictError, match=r"conversion instead of click.*--force"):
        publish_model(model_directory, redis_server.url, activate=True)
    assert storage.bundles.list_versions() == [live]
    publish_model(model_directory, redis_server.url, activate=True, force=True)
    assert storage.rollouts.read_rollout().live == version
