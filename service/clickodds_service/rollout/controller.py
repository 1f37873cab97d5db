"""Updating a model's rollout. Each update blocks until all workers of all replicas apply it."""

import time
from collections.abc import Callable

from clickodds.artifacts.versions import get_origin, is_delta_version
from clickodds.errors import BundleError, ConflictError, NotFoundError
from clickodds_service.repository.rollout_state import Canary, LearningState, Rollout
from clickodds_service.rollout.compatibility import IncompatibleVersionError, check_compatibility
from clickodds_service.rollout.convergence import wait_for_workers
from clickodds_service.rollout.learning_state import set_pause_reason
from clickodds_service.rollout.reconciler import RolloutReconciler
from clickodds_service.rollout.version_selection import get_newest_version

_MAX_BACKOFF_SECONDS = 300


class RolloutController:
    def __init__(self, reconciler: RolloutReconciler, timeout_seconds: float) -> None:
        self._reconciler = reconciler
        self._storage = reconciler.storage
        self._timeout_seconds = timeout_seconds
        self._failed_version = ""
        self._first_failure_time = self._next_retry_time = 0.0

    def activate_version(self, version: str, force: bool = False) -> Rollout:
        return self._apply_update(lambda rollout: rollout.with_live_version(version), force)

    def roll_back(self, version: str | None = None) -> Rollout:
        """Pause learning and activate `version`, by default the previously live one."""
        previous_reason = self._storage.rollouts.read_learning_state().pause_reason
        self.set_pause_reason(previous_reason or "the live version was rolled back")
        try:
            if version is not None:
                return self._apply_update(lambda rollout: rollout.with_rollback_to(version))
            available_versions = self._storage.bundles.list_versions()
            return self._apply_update(lambda rollout: rollout.with_rollback(available_versions))
        except (ConflictError, NotFoundError):
            self.set_pause_reason(previous_reason)
            raise

    def set_pause_reason(self, reason: str | None) -> LearningState:
        return set_pause_reason(self._storage.rollouts, reason)

    def set_canary(self, canary: Canary | None, force: bool = False) -> Rollout:
        self._check_metrics_are_separate(canary.version if canary else None)
        return self._apply_update(lambda rollout: rollout.with_changes(canary=canary), force)

    def set_shadow(self, version: str | None) -> Rollout:
        self._check_metrics_are_separate(version)
        return self._apply_update(lambda rollout: rollout.with_changes(shadow=version))

    def activate_newest_version(self) -> None:
        """Automatic reload: activate the newest version if it was trained after the last update."""
        newest = get_newest_version(self._storage)
        rollout = self._storage.rollouts.read_rollout()
        if (
            rollout is None
            or get_origin(newest) <= max(rollout.newest, rollout.live)
            or (newest == self._failed_version and time.monotonic() < self._next_retry_time)
        ):
            return
        try:
            self._apply_update(
                lambda stored: (
                    stored
                    if get_origin(newest) <= stored.newest
                    else stored.with_live_version(newest)
                )
            )
        except (BundleError, IncompatibleVersionError):
            # The bundle may still be being copied, so retry with exponential backoff.
            now = time.monotonic()
            if newest != self._failed_version:
                self._failed_version, self._first_failure_time = newest, now
            self._next_retry_time = now + min(now - self._first_failure_time, _MAX_BACKOFF_SECONDS)
            raise

    def _check_metrics_are_separate(self, version: str | None) -> None:
        """A canary or shadow must not have the metrics label of the live version's deltas."""
        if version and is_delta_version(version):
            origin = get_origin(self._reconciler.engine.get_deployment().live.version)
            if get_origin(version) == origin:
                raise ConflictError(
                    f"version {version} would share its metrics with the live version's deltas; "
                    f"deploy their origin {origin} instead"
                )

    def _check_new_versions(self, previous: Rollout, planned: Rollout) -> None:
        """Check the versions that begin to serve. A rollback to an earlier one is exempt."""
        load_model, deployment = self._reconciler.load_model, self._reconciler.engine.deployment
        if deployment is None:
            return
        is_rollback = planned.live in previous.earlier and planned.earlier[-1:] != (previous.live,)
        if planned.live != previous.live and not is_rollback:
            check_compatibility(deployment.live.manifest, load_model(planned.live).manifest)
        if planned.canary and planned.canary.version != (
            previous.canary and previous.canary.version
        ):
            candidate = load_model(planned.canary.version).manifest
            check_compatibility(deployment.live.manifest, candidate, is_canary=True)

    def _apply_update(self, update: Callable[[Rollout], Rollout], force: bool = False) -> Rollout:
        storage, reconciler = self._storage, self._reconciler
        previous = storage.rollouts.read_rollout() or reconciler.engine.get_deployment().rollout
        newest = max(get_newest_version(storage), previous.newest)
        initial = previous
        planned = update(previous).model_copy(update={"newest": newest})
        # Load in this worker first, so that a corrupt bundle is rejected before others see it.
        loaded_models = [reconciler.load_model(version) for version in planned.versions]
        if not force:
            self._check_new_versions(previous, planned)
        storage.bundles.replicate_bundles([model.bundle for model in loaded_models])

        def replace_if_unchanged(stored: Rollout | None) -> Rollout:
            """Deltas that became live while the versions were loading are not a conflict."""
            nonlocal previous
            if stored is not None and not stored.has_only_learned_since(previous):
                raise ConflictError(
                    f"concurrent rollout update for model {storage.name!r}: expected revision "
                    f"{previous.revision}, found {stored.revision}; retry the request"
                )
            if stored is None or stored == initial:
                return planned
            previous = stored
            if planned.live != initial.live:
                return update(previous).model_copy(update={"newest": newest})
            return previous.with_changes(**dict(planned) | {"live": previous.live})

        updated = storage.rollouts.update_rollout(replace_if_unchanged)
        try:
            reconciler.reconcile()
            del loaded_models
            wait_for_workers(
                storage.rollouts, storage.workers, previous, updated, self._timeout_seconds
            )
        finally:
            reconciler.reconcile()  # The update may have been reverted.
        return updated
