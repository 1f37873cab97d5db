"""The learner process: for each model, it holds the lease or stands by to take it over."""

import logging
import logging.config
import signal
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from clickodds.errors import ClickoddsError, ConflictError, InputError
from clickodds.learning.state import TrainerFactory
from clickodds_service.learning.session import GUARD_PREFIX, LearningSession, skip_events
from clickodds_service.learning.status import STATUS_VALUE, LearnerStatus, read_learner_status
from clickodds_service.observability.logging_config import build_logging_config
from clickodds_service.outcomes.stores.factory import open_outcome_store
from clickodds_service.outcomes.stores.interface import Lease
from clickodds_service.repository.factory import open_model_storages
from clickodds_service.repository.interfaces import ModelStorage
from clickodds_service.rollout.delta_publisher import DeltaPublisher
from clickodds_service.settings import Settings

_POLL_SECONDS, _HEARTBEAT_SECONDS, _RETRY_SECONDS = 0.2, 0.5, 1.0
logger = logging.getLogger(__name__)


class LearnerRunner:
    """The lease only saves work: a delta goes live by a compare-and-set on its parent."""

    def __init__(
        self,
        storage: ModelStorage,
        settings: Settings,
        runtime_directory: Path,
        create_trainer: TrainerFactory | None = None,
    ) -> None:
        """Raises ClickoddsError if the model has no storage for outcomes or delta versions."""
        if not settings.outcome_buffer_bytes:
            raise InputError("learning requires outcomes, but CLICKODDS_OUTCOME_BUFFER_BYTES is 0")
        self._storage, self._settings, self._create_trainer = storage, settings, create_trainer
        self._publisher = DeltaPublisher(storage, runtime_directory)
        self._store = open_outcome_store(storage.name, settings)
        self._lease = Lease(self._store, "learner")
        self._is_active = False
        self._session: LearningSession | None = None
        self._logged_reason: str | None = None
        self.status = LearnerStatus()

    def send_heartbeat(self) -> None:
        """Acquire or renew the lease, and store the status. Another thread may run `run_step`."""
        with suppress(ClickoddsError):
            if is_active := self._lease.try_acquire():
                if not self._is_active and (stored := read_learner_status(self._store)):
                    self.status.events, self.status.updates = stored.events, stored.updates
                self.status.heartbeat_time = time.time()
                self._store.swap_value(STATUS_VALUE, None, self.status.model_dump_json().encode())
            self._is_active = is_active

    def release_lease(self) -> None:
        with suppress(ClickoddsError):
            self._lease.release()

    def run_step(self) -> bool:
        """Return False after an error. The next step then starts again from the live version."""
        session, self._session, status = self._session, None, self.status
        if not self._is_active:
            return True
        try:
            reason = self._storage.rollouts.read_learning_state().pause_reason
            if reason is None:
                session = session or LearningSession(
                    self._publisher, self._store, self._settings, status, self._create_trainer
                )
                session.run_step()
                self._session = session
            else:
                if reason.startswith(GUARD_PREFIX):
                    status.events["skipped"] += skip_events(self._store)
                status.state, status.reason, status.lag_seconds = "paused", reason, 0
        except ConflictError:
            pass  # A pause, or another live version.
        except (ClickoddsError, OSError) as error:
            status.state, status.reason = "failing", str(error)
        if status.state in ("paused", "failing") and status.reason != self._logged_reason:
            extra = {"model": self._storage.name}
            logger.warning("learning is %s: %s", status.state, status.reason, extra=extra)
        self._logged_reason = status.reason if status.state != "waiting" else None
        return status.state != "failing"


def run_learners(settings: Settings, create_trainer: TrainerFactory | None = None) -> None:
    """Learn until SIGTERM or SIGINT."""
    logging.config.dictConfig(build_logging_config(settings.log_level))
    pa.set_cpu_count(1)
    stop_event = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop_event.set())
    with tempfile.TemporaryDirectory(prefix="clickodds-", dir=settings.runtime_dir) as directory:
        runners = []
        for storage in open_model_storages(settings, Path(directory)):
            runners.append(LearnerRunner(storage, settings, Path(directory), create_trainer))
            logger.info("the learner started", extra={"model": storage.name})

        def send_heartbeats() -> None:
            while not stop_event.is_set():
                for runner in runners:
                    runner.send_heartbeat()
                stop_event.wait(_HEARTBEAT_SECONDS)

        heartbeat_thread = threading.Thread(target=send_heartbeats, daemon=True)
        heartbeat_thread.start()
        try:
            while not stop_event.is_set():
                results = [runner.run_step() for runner in runners]
                poll_seconds = min(_POLL_SECONDS, settings.update_interval_seconds)
                time.sleep(poll_seconds if any(results) else _RETRY_SECONDS)
        finally:
            stop_event.set()
            heartbeat_thread.join()
            for runner in runners:
                runner.release_lease()
