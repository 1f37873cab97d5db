"""The retention policies for trained versions in Redis, and for delta versions everywhere."""

import shutil
from collections.abc import Collection
from contextlib import suppress

from clickodds.artifacts.bundle import delete_bundle
from clickodds.artifacts.delta import DELTA_FILE
from clickodds.artifacts.manifest import Manifest
from clickodds.artifacts.versions import get_origin, is_delta_version, list_versions
from clickodds.errors import BundleError, ConflictError
from clickodds.filesystem import list_staging_directories
from clickodds_service.redis.model_registry import RedisModelRegistry
from clickodds_service.redis.writer import VersionWriter, open_writer
from clickodds_service.repository.interfaces import ModelStorage, WorkerRegistry
from clickodds_service.repository.rollout_state import Rollout
from clickodds_service.repository.rollout_stores import RedisRolloutStore
from clickodds_service.repository.worker_registries import RedisWorkerRegistry

DEFAULT_RETAINED_VERSION_COUNT = 3
_WRITER_LOCK_TIMEOUT_SECONDS = 10


def _list_used_versions(rollout: Rollout, workers: WorkerRegistry, versions: list[str]) -> set[str]:
    """Return the versions in the rollout or served by a worker, and the rollback target."""
    used_versions = {*rollout.versions, *rollout.earlier[-1:]}
    with suppress(ConflictError):
        used_versions.add(rollout.with_rollback(versions).live)
    for status in workers.list_workers():
        if status.serving:
            used_versions |= status.serving.versions
    return used_versions


def delete_old_versions(
    registry: RedisModelRegistry,
    writer: VersionWriter,
    versions: list[str],
    required_versions: Collection[str],
    retained_count: int = DEFAULT_RETAINED_VERSION_COUNT,
) -> list[str]:
    """Delete unused `versions`, given oldest first, from Redis and return their names.

    Retains the newest `retained_count` trained versions, `required_versions` and the versions in
    use. A trained version and its deltas are retained or deleted together.
    """
    rollouts = RedisRolloutStore(registry)
    rollout = rollouts.read_rollout()
    origins = sorted(set(map(get_origin, versions)))
    if rollout is None or len(origins) <= retained_count:
        return []
    used_versions = _list_used_versions(rollout, RedisWorkerRegistry(registry), versions)
    retained = set(
        map(get_origin, (*required_versions, *used_versions, *origins[-retained_count:]))
    )
    deleted_versions = [
        version
        for version in versions
        if get_origin(version) not in retained and rollouts.unlist_version(version, rollout)
    ]
    writer.delete_orphaned_keys()
    return deleted_versions


def delete_from_redis(registry: RedisModelRegistry, versions: Collection[str]) -> None:
    """Delete those of `versions` that are published and are not in the rollout."""
    rollouts = RedisRolloutStore(registry)
    with open_writer(registry, _WRITER_LOCK_TIMEOUT_SECONDS) as writer:
        if rollout := rollouts.read_rollout():
            for version in sorted(set(versions) - rollout.versions, reverse=True):
                rollouts.unlist_version(version, rollout)
        writer.delete_orphaned_keys()


def delete_old_deltas(storage: ModelStorage, live: Manifest) -> None:
    """Delete delta versions from the model directory and from Redis.

    Retains the chains of the versions in use, and the live origin's versions since the snapshot
    before the live version's snapshot. Trained versions are never deleted.
    """
    versions, rollout = storage.bundles.list_versions(), storage.rollouts.read_rollout()
    if rollout is None or rollout.live != live.version:
        return
    snapshot = storage.bundles.read_manifest(live.snapshot)
    # Inclusive ranges of names: a version's ancestors sort between its snapshot and itself.
    ranges = [(snapshot.delta.parent_snapshot if snapshot.delta else live.snapshot, live.version)]
    for version in filter(
        is_delta_version, _list_used_versions(rollout, storage.workers, versions)
    ):
        with suppress(BundleError):
            ranges.append((storage.bundles.read_manifest(version).snapshot, version))
    unused_versions = {
        version
        for version in filter(is_delta_version, versions)
        if not any(first <= version <= last for first, last in ranges)
    }
    if unused_versions and storage.registry is not None:
        delete_from_redis(storage.registry, unused_versions)
    if (directory := storage.writable_directory) is not None:
        # Newest first, so that an interruption leaves no version without its parent.
        for version in sorted(unused_versions.intersection(list_versions(directory)), reverse=True):
            delete_bundle(directory / version)
        # The caller is the only active learner, so any staged delta is left from a killed one.
        for path in list_staging_directories(directory):
            if any(path.rglob(DELTA_FILE)):
                shutil.rmtree(path, ignore_errors=True)
