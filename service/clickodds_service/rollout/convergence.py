"""Waiting for all workers to apply a rollout update, and reverting it if one cannot."""

import time

from clickodds.errors import ConflictError, UnavailableError
from clickodds_service.repository.interfaces import RolloutStore, WorkerRegistry
from clickodds_service.repository.rollout_state import Rollout

_POLL_INTERVAL_SECONDS = 0.03


def wait_for_workers(
    rollouts: RolloutStore,
    workers: WorkerRegistry,
    previous: Rollout,
    updated: Rollout,
    timeout_seconds: float,
) -> None:
    """Block until every worker serves `updated`. On failure, restore `previous` and raise.

    Raises:
        ConflictError: If a worker fails to load `updated`.
        UnavailableError: If a worker has not applied it after `timeout_seconds`.
    """
    deadline = time.monotonic() + timeout_seconds
    while pending := [
        status
        for status in workers.list_workers()
        if status.serving is None or status.serving.revision < updated.revision
    ]:
        # Each delta version advances the revision, so a worker may have failed at a later one.
        failed = [status for status in pending if (status.failed_revision or 0) >= updated.revision]
        if failed or time.monotonic() > deadline:
            _revert_update(rollouts, previous, updated)
            status = (failed or pending)[0]
            reason = status.error if failed else f"timed out after {timeout_seconds:g} seconds"
            raise (ConflictError if failed else UnavailableError)(
                f"worker {status.pid} of {status.replica} did not apply the rollout ({reason}), "
                f"so version {previous.live} stays live"
            )
        time.sleep(_POLL_INTERVAL_SECONDS)


def _revert_update(rollouts: RolloutStore, previous: Rollout, updated: Rollout) -> None:
    """Has no effect if a later update, other than a delta version, has replaced `updated`."""

    def restore_previous(stored: Rollout | None) -> Rollout:
        stored = stored or updated
        if not stored.has_only_learned_since(updated):
            return stored
        live = stored.live if previous.live == updated.live else previous.live
        return stored.with_changes(**dict(previous) | {"newest": updated.newest, "live": live})

    rollouts.update_rollout(restore_previous)
