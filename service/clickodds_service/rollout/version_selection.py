"""Selecting the default version, and the rollout that a replica starts with."""

from clickodds.errors import BundleError, NotFoundError
from clickodds_service.redis.connection import RedisDownError
from clickodds_service.repository.interfaces import ModelStorage
from clickodds_service.repository.rollout_state import Rollout


def get_newest_version(storage: ModelStorage) -> str:
    versions = storage.bundles.list_versions()
    if not versions:
        raise NotFoundError(f"model {storage.name!r} has no versions")
    return versions[-1]


def resolve_initial_rollout(storage: ModelStorage) -> Rollout:
    """Keep the stored rollout if it was set explicitly or is being served; else use the newest."""

    def select_rollout(stored: Rollout | None) -> Rollout:
        if stored and has_running_workers:
            return stored
        if stored and (stored.chosen or not _is_superseded(stored.live, storage)):
            return _drop_deleted_versions(stored, storage)
        return Rollout.create_initial(get_newest_version(storage), chosen=False)

    try:
        has_running_workers = bool(storage.workers.list_workers())
        return storage.rollouts.update_rollout(select_rollout)
    except RedisDownError:
        # A replica with a model directory has a local backup, so it can start without Redis.
        if backup := storage.rollouts.read_rollout():
            return backup
        raise


def _is_superseded(live: str, storage: ModelStorage) -> bool:
    """Whether the newest version replaces a default one. A restart never changes the label."""
    newest, read_manifest = get_newest_version(storage), storage.bundles.read_manifest
    try:
        return newest != live and read_manifest(newest).label == read_manifest(live).label
    except (BundleError, NotFoundError):
        return True


def _drop_deleted_versions(rollout: Rollout, storage: ModelStorage) -> Rollout:
    """Repair the rollout here, because the admin API is unavailable if startup fails."""
    versions = storage.bundles.list_versions()
    if rollout.live not in versions:
        newest = get_newest_version(storage)
        if versions[0] > max(rollout.newest, rollout.live):  # All were added after the last update.
            return Rollout.create_initial(newest, chosen=False)
        # The newest version is not a safe default: it may be one that was rolled back.
        raise NotFoundError(
            f"the live version {rollout.live} of model {storage.name!r} is missing; restore it, or "
            "reset the rollout: delete rollout.json from the model's .service directory or from "
            "--state-dir or, with Redis, run `clickodds publish --activate`"
        )
    if rollout.canary and rollout.canary.version not in versions:
        rollout = rollout.with_changes(canary=None)
    if rollout.shadow and rollout.shadow not in versions:
        rollout = rollout.with_changes(shadow=None)
    return rollout
