"""Background threads that keep one worker's deployment in sync with the stored rollout."""

import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from clickodds.artifacts.bundle import Bundle
from clickodds.artifacts.versions import get_origin
from clickodds.errors import ClickoddsError
from clickodds.filesystem import write_atomically
from clickodds_service.engine.canary import CanaryRouter
from clickodds_service.engine.deployment import Deployment
from clickodds_service.engine.inference_engine import InferenceEngine
from clickodds_service.engine.loaded_model import LoadedModel
from clickodds_service.repository.bundles.cache import BundleCache
from clickodds_service.repository.interfaces import ModelStorage
from clickodds_service.repository.rollout_state import Rollout, WorkerStatus
from clickodds_service.settings import Settings
from clickodds_service.throttling import acquire_load_lock

_POLL_INTERVAL_SECONDS = 0.1
_HEARTBEAT_INTERVAL_SECONDS = 0.5
_REPLICATION_INTERVAL_SECONDS = 1
logger = logging.getLogger(__name__)


class RolloutReconciler:
    def __init__(self, storage: ModelStorage, settings: Settings, runtime_directory: Path) -> None:
        self.storage = storage
        self.engine = InferenceEngine(storage.name)
        self._settings = settings
        self._bundle_cache = BundleCache(storage.bundles, runtime_directory)
        self._last_applied_path = self._bundle_cache.directory / "rollout.json"
        self._loaded_models: WeakValueDictionary[str, LoadedModel] = WeakValueDictionary()
        self.worker_id = uuid.uuid4().hex
        self._status = WorkerStatus(
            worker=self.worker_id,
            replica=f"{socket.gethostname()}:{settings.port}",
            pid=os.getpid(),
        )
        self._replicated_bundles: dict[str, Bundle] = {}
        self._next_retry_time = 0.0
        self._load_lock, self._status_lock = threading.RLock(), threading.Lock()
        self._stop_event = threading.Event()

    def preload_rollout(self, rollout: Rollout) -> None:
        """Cache `rollout` and its bundles, so that workers can start even if storage then fails."""
        bundles = [model.bundle for model in map(self.load_model, rollout.versions)]
        self._save_last_applied(rollout)
        self._run_logging_errors(lambda: self.storage.bundles.replicate_bundles(bundles))

    def start(self) -> None:
        # Register before reading the rollout, so that a concurrent update waits for this worker.
        self._run_logging_errors(self._send_heartbeat)
        self.run_periodically(self._send_heartbeat, _HEARTBEAT_INTERVAL_SECONDS)
        self._run_logging_errors(self.reconcile)
        self.run_periodically(self.reconcile, _POLL_INTERVAL_SECONDS)
        if self._settings.redis:
            self.run_periodically(self._replicate_bundles, _REPLICATION_INTERVAL_SECONDS)

    def stop(self) -> None:
        self._stop_event.set()
        with self._status_lock, suppress(ClickoddsError, OSError):
            self.storage.workers.deregister_worker(self._status.worker)

    def run_periodically(self, task: Callable[[], object], interval_seconds: float) -> None:
        """Run `task` in a dedicated thread until `stop` is called."""

        def run_loop() -> None:
            last_error = None
            while not self._stop_event.wait(interval_seconds):
                last_error = self._run_logging_errors(task, last_error)

        threading.Thread(target=run_loop, daemon=True).start()

    def load_model(self, version: str) -> LoadedModel:
        """Load, verify and warm up `version`. It stays loaded while it is referenced."""
        with self._load_lock:
            model = self._loaded_models.get(version)
            if model is None:
                bundle = self._bundle_cache.acquire_bundle(version)
                with acquire_load_lock(self._bundle_cache.directory / "loading"):
                    embedding_store = self.storage.bundles.open_embedding_store(bundle)
                    model = LoadedModel(
                        bundle,
                        embedding_store,
                        self.storage.name,
                        self._settings,
                        self._bundle_cache.get_counters_directory(version),
                        self._find_related_model(version),
                    )
                self._loaded_models[version] = model
            return model

    def reconcile(self) -> None:
        """Apply the stored rollout if it differs from the served one, and evict unused bundles."""
        with self._load_lock:
            rollout = self._read_desired_rollout()
            if rollout is None:
                return
            is_backing_off = (
                rollout.revision == self._status.failed_revision
                and time.monotonic() < self._next_retry_time
            )
            if rollout != self._status.serving and not is_backing_off:
                self._apply_rollout(rollout)
            self._bundle_cache.evict_unused(self._get_retained_versions(rollout))

    def _find_related_model(self, version: str) -> LoadedModel | None:
        """Return the newest loaded version that has the same origin."""
        models = [
            model
            for model in self._loaded_models.values()
            if get_origin(model.version) == get_origin(version)
        ]
        return max(models, key=lambda model: model.version, default=None)

    def _run_logging_errors(
        self, task: Callable[[], object], last_error: str | None = None
    ) -> str | None:
        """Return the message of the exception that `task` raised, if any."""
        try:
            task()
        except Exception as error:
            if str(error) != last_error:  # Log once per outage, not once per poll.
                unexpected = not isinstance(error, ClickoddsError | OSError)
                logger.warning("%s", error, extra={"model": self.engine.name}, exc_info=unexpected)
            return str(error)
        return None

    def _get_retained_versions(self, rollout: Rollout) -> set[str]:
        """With Redis, include the rollback target, so that a rollback still works after a flush."""
        return rollout.versions | set(rollout.earlier[-1:] if self._settings.redis else ())

    def _replicate_bundles(self) -> None:
        if rollout := self._status.serving:
            cache = self._bundle_cache
            versions = self._get_retained_versions(rollout).intersection(cache.list_versions())
            self._replicated_bundles = {
                version: self._replicated_bundles.get(version) or cache.acquire_bundle(version)
                for version in sorted(versions, key=lambda version: version != rollout.live)
            }
            self.storage.bundles.replicate_bundles(self._replicated_bundles.values())

    def _read_desired_rollout(self) -> Rollout | None:
        rollouts, last_applied = self.storage.rollouts, self._status.serving
        if last_applied is None and self._last_applied_path.exists():
            last_applied = Rollout.model_validate_json(self._last_applied_path.read_bytes())
        if last_applied is None:
            return rollouts.read_rollout()
        try:
            stored = rollouts.read_rollout()
            if stored is not None and stored.revision >= last_applied.revision:
                return stored
            # The store lost its state or reverted to an older revision: restore the rollout.
            return rollouts.update_rollout(
                lambda current: (
                    current
                    if current and current.revision >= last_applied.revision
                    else last_applied
                )
            )
        except (ClickoddsError, OSError):
            if self.engine.deployment is None:
                return last_applied  # During an outage, a new worker matches the replica's others.
            raise

    def _apply_rollout(self, rollout: Rollout) -> None:
        start_time = time.monotonic()
        try:
            canary = rollout.canary
            deployment = Deployment(
                rollout,
                self.load_model(rollout.live),
                CanaryRouter(canary, self.load_model(canary.version)) if canary else None,
                self.load_model(rollout.shadow) if rollout.shadow else None,
            )
            self.engine.set_deployment(deployment)
        except Exception as error:
            # Back off in proportion to the failed load, so that retries do not occupy a core.
            self._next_retry_time = time.monotonic() + 0.25 + 4 * (time.monotonic() - start_time)
            self._send_heartbeat(failed_revision=rollout.revision, error=str(error))
            raise
        served = self._status.serving
        level = logging.DEBUG if served and rollout.has_only_learned_since(served) else logging.INFO
        logger.log(level, "serving", extra={"model": self.engine.name, "version": rollout.live})
        self._save_last_applied(rollout)
        self._send_heartbeat(serving=rollout, failed_revision=None, error=None)

    def _save_last_applied(self, rollout: Rollout) -> None:
        with write_atomically(self._last_applied_path) as temporary_path:
            temporary_path.write_text(rollout.model_dump_json())

    def _send_heartbeat(self, **status_changes: object) -> None:
        with self._status_lock:
            self._status = self._status.model_copy(update=status_changes)
            if not self._stop_event.is_set():
                self.storage.workers.send_heartbeat(self._status)
