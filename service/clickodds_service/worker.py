"""The state of one worker process."""

import secrets
from contextlib import suppress
from pathlib import Path

from pydantic import SecretStr

from clickodds.errors import (
    ClickoddsError,
    ConflictError,
    InputError,
    NotFoundError,
    UnauthorizedError,
)
from clickodds_service.engine.admission import AdmissionController
from clickodds_service.history.factory import get_integrity_monitor
from clickodds_service.history.redis_integrity import IntegrityMonitor
from clickodds_service.learning.status import LearnerStatus, read_learner_status
from clickodds_service.observability.counters import build_series, create_counters
from clickodds_service.observability.prediction_log import PredictionLog
from clickodds_service.outcomes.eraser import OutcomeEraser
from clickodds_service.outcomes.recorder import OutcomeRecorder
from clickodds_service.outcomes.stores.factory import find_joined_log_directory, open_outcome_store
from clickodds_service.outcomes.supervisor import JoinSupervisor
from clickodds_service.repository.factory import open_model_storages
from clickodds_service.rollout.controller import RolloutController
from clickodds_service.rollout.erasure import ErasureCoordinator
from clickodds_service.rollout.reconciler import RolloutReconciler
from clickodds_service.settings import Settings
from clickodds_service.throttling import enable_throttling

_AUTO_RELOAD_INTERVAL_SECONDS = 1
_JOIN_POLL_INTERVAL_SECONDS = 0.5
_ERASURE_INTERVAL_SECONDS = _HISTORY_CHECK_INTERVAL_SECONDS = 0.2


class Worker:
    """Holds a reconciler, an inference engine and a rollout controller per model name."""

    def __init__(self, settings: Settings, runtime_directory: Path) -> None:
        """`runtime_directory` is private to the replica and shared by its workers."""
        self.settings = settings
        self.runtime_directory = runtime_directory
        self.admission_controller = AdmissionController(settings)
        self.reconcilers = {
            storage.name: RolloutReconciler(storage, settings, runtime_directory)
            for storage in open_model_storages(settings, runtime_directory)
        }
        self.engines = {name: reconciler.engine for name, reconciler in self.reconcilers.items()}
        self.controllers = {
            name: RolloutController(reconciler, settings.reload_seconds)
            for name, reconciler in self.reconcilers.items()
        }
        self.join_supervisors: dict[str, JoinSupervisor] = {}
        self.learner_statuses: dict[str, LearnerStatus | None] = {}
        self.erasure_coordinators = {
            name: ErasureCoordinator(
                reconciler.storage, reconciler.worker_id, settings.reload_seconds
            )
            for name, reconciler in self.reconcilers.items()
        }

    def start(self) -> None:
        for name, reconciler in self.reconcilers.items():
            coordinator = self.erasure_coordinators[name]
            if log_directory := self.settings.prediction_log:
                log = PredictionLog(log_directory, name, self.settings, self.runtime_directory)
                reconciler.engine.prediction_log = log
                coordinator.erasers.append(log.erase_users)
            if self.settings.outcome_buffer_bytes:
                with suppress(ConflictError):  # There is no directory for the store.
                    self._start_outcomes(name, reconciler)
            reconciler.start()
            reconciler.run_periodically(
                coordinator.apply_pending_erasures, _ERASURE_INTERVAL_SECONDS
            )
            if monitor := get_integrity_monitor(name, self.settings):
                self._watch_histories(reconciler, monitor)
            if self.settings.follow:
                reconciler.run_periodically(
                    self.controllers[name].activate_newest_version, _AUTO_RELOAD_INTERVAL_SECONDS
                )
        enable_throttling()

    def _start_outcomes(self, name: str, reconciler: RolloutReconciler) -> None:
        settings, store = self.settings, open_outcome_store(name, self.settings)
        recorder = OutcomeRecorder(store, name, settings, self.runtime_directory)
        reconciler.engine.outcome_recorder = recorder
        log_directory = find_joined_log_directory(name, settings)
        eraser = OutcomeEraser(store, recorder, log_directory, settings.joined_log_max_bytes)
        self.erasure_coordinators[name].erasers.append(eraser.erase_users)
        supervisor = self.join_supervisors[name] = JoinSupervisor(store, name, settings)
        reconciler.run_periodically(supervisor.poll_store, _JOIN_POLL_INTERVAL_SECONDS)
        reconciler.run_periodically(
            lambda: self.learner_statuses.update({name: read_learner_status(store)}),
            _JOIN_POLL_INTERVAL_SECONDS,
        )

    def _watch_histories(self, reconciler: RolloutReconciler, monitor: IntegrityMonitor) -> None:
        """Poll even without traffic: a replica that starts after a loss relies on the others."""
        series = build_series("lost_histories_total", model=reconciler.engine.name)
        counters = create_counters(self.runtime_directory / "counters", [series])

        def refresh_monitor() -> None:
            counters[0] = monitor.rejected_count
            if monitor.check_time:  # Otherwise no version has used the history store.
                monitor.refresh_status()

        reconciler.run_periodically(refresh_monitor, _HISTORY_CHECK_INTERVAL_SECONDS)

    def stop(self) -> None:
        for name, reconciler in self.reconcilers.items():
            reconciler.stop()
            if monitor := get_integrity_monitor(name, self.settings):
                with suppress(OSError):
                    monitor.save_revision()
            if reconciler.engine.prediction_log:
                reconciler.engine.prediction_log.close()
            if recorder := reconciler.engine.outcome_recorder:
                self.join_supervisors[name].stop()
                with suppress(ClickoddsError, TimeoutError):
                    recorder.flush_rows()

    def resolve_model_name(self, name: str | None) -> str:
        """Validate a request's model name, which is optional if only one model is served."""
        served_names = ", ".join(self.engines)
        if name is None and len(self.engines) > 1:
            raise InputError(f"a model name is required; served: {served_names}", field="model")
        if name is not None and name not in self.engines:
            raise NotFoundError(f"unknown model {name[:64]!r}; served: {served_names}")
        return name or next(iter(self.engines))

    def check_admin_token(self, authorization_header: str | None) -> None:
        if not _has_token(authorization_header, self.settings.admin_token):
            raise UnauthorizedError("send the admin token as 'Authorization: Bearer TOKEN'")

    def check_ingest_token(self, authorization_header: str | None) -> None:
        """Accept the ingest token or the admin token."""
        tokens = (self.settings.ingest_token, self.settings.admin_token)
        if not any(_has_token(authorization_header, token) for token in tokens):
            raise UnauthorizedError(
                "send the ingest token or the admin token as 'Authorization: Bearer TOKEN'"
            )


def _has_token(authorization_header: str | None, token: SecretStr | None) -> bool:
    """A token that is unset or blank matches no header."""
    scheme, _, credentials = (authorization_header or "").partition(" ")
    # A secret created from a file ends with a newline, which a header cannot contain.
    expected = token.get_secret_value().strip().encode() if token else b""
    actual = credentials.strip().encode()
    return (
        bool(expected) and scheme.lower() == "bearer" and secrets.compare_digest(actual, expected)
    )
