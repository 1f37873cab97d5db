"""Replica startup: validate the models once, then run the uvicorn workers."""

import json
import multiprocessing
import os
import resource
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from joblib import cpu_count

from clickodds.errors import InputError
from clickodds.learning.state import TrainerFactory
from clickodds_service.http.app import create_app
from clickodds_service.http.uvicorn_protocol.fast_path import FastPathProtocol
from clickodds_service.http.uvicorn_protocol.limits import LimitedHttpProtocol
from clickodds_service.http.uvicorn_protocol.supervisor import WorkerSupervisor
from clickodds_service.learning.supervisor import supervise_learner
from clickodds_service.observability.log_rotation import RotatingLogWriter
from clickodds_service.observability.logging_config import build_logging_config
from clickodds_service.repository.factory import get_temporary_state_directory, open_model_storages
from clickodds_service.rollout.reconciler import RolloutReconciler
from clickodds_service.rollout.version_selection import get_newest_version, resolve_initial_rollout
from clickodds_service.settings import Settings, dump_settings
from clickodds_service.worker import Worker

# uvicorn spawns each worker as a new interpreter, which inherits only the environment.
_WORKER_CONFIG_VARIABLE = "CLICKODDS_WORKER_CONFIG"


def run_server(
    settings: Settings,
    print_message: Callable[[str], None],
    create_trainer: TrainerFactory | None = None,
) -> None:
    """Serve until SIGTERM or SIGINT."""
    _check_listen_address(settings)
    _raise_open_file_limit()
    # uvicorn re-raises SIGTERM after draining; the default handler would skip the cleanup below.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with tempfile.TemporaryDirectory(prefix="clickodds-", dir=settings.runtime_dir) as directory:
        _preload_models(settings, Path(directory), print_message)
        learner = _prepare_learner(settings, Path(directory), create_trainer)
        setting_values = dump_settings(settings)
        if settings.admin_token is None:
            setting_values["admin_token"] = secrets.token_urlsafe(24)
            print_message(f"Admin token (shown once): {setting_values['admin_token']}")
        os.environ[_WORKER_CONFIG_VARIABLE] = json.dumps(
            {"settings": setting_values, "runtime_directory": directory}, default=str
        )
        worker_count = settings.workers or cpu_count()  # Respects the container's CPU quota.
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        print_message(f"Starting {worker_count} worker(s) at http://{host}:{settings.port}")
        config = _build_uvicorn_config(settings, worker_count)
        with learner:
            if worker_count > 1:
                WorkerSupervisor(config, [config.bind_socket()]).run()
            else:
                with suppress(KeyboardInterrupt):
                    uvicorn.Server(config).run()


def _prepare_learner(
    settings: Settings, runtime_directory: Path, create_trainer: TrainerFactory | None
) -> AbstractContextManager[None]:
    if not settings.learn:
        return nullcontext()
    from clickodds_service.learning.runner import LearnerRunner, run_learners  # Loads pyarrow.

    for storage in open_model_storages(settings, runtime_directory):
        LearnerRunner(storage, settings, runtime_directory)  # Fails early without storage.
    # The files of a killed learner are deleted with the replica's.
    settings = settings.model_copy(update={"runtime_dir": runtime_directory})
    return supervise_learner(partial(run_learners, settings, create_trainer))


def create_worker_app() -> FastAPI:
    """The application factory that uvicorn calls in each worker process."""
    config = json.loads(os.environ[_WORKER_CONFIG_VARIABLE])
    if parent := multiprocessing.parent_process():
        threading.Thread(target=_terminate_on_parent_exit, args=(parent,), daemon=True).start()
    return create_app(Worker(Settings(**config["settings"]), Path(config["runtime_directory"])))


def _terminate_on_parent_exit(parent: multiprocessing.process.BaseProcess) -> None:
    """An orphaned worker would keep the port bound."""
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _check_listen_address(settings: Settings) -> None:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        socket.create_server((settings.host, settings.port), family=family).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise InputError(f"cannot listen on {settings.host}:{settings.port}: {reason}") from None


def _raise_open_file_limit() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard_limit != resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _preload_models(
    settings: Settings, runtime_directory: Path, print_message: Callable[[str], None]
) -> None:
    """Load each model in the parent, so that errors are reported once and kernels compiled once."""
    for storage in open_model_storages(settings, runtime_directory):
        if log_directory := settings.prediction_log:  # Fails early if it is not writable.
            RotatingLogWriter(log_directory / storage.name, settings.prediction_log_max_bytes)
        rollout = resolve_initial_rollout(storage)
        RolloutReconciler(storage, settings, runtime_directory).preload_rollout(rollout)
        print_message(f"Model {storage.name}: version {rollout.live}")
        if (newest := get_newest_version(storage)) > rollout.live and not settings.follow:
            print_message(f"  Version {newest} is newer; POST /admin/reload makes it live.")
        has_temporary_state = get_temporary_state_directory(
            storage.name, runtime_directory
        ).exists()
        if has_temporary_state and not settings.redis and len(storage.bundles.list_versions()) > 1:
            print_message(
                "  Its directory is read-only: without --state-dir, a restart reverts a rollback."
            )


def _build_uvicorn_config(settings: Settings, worker_count: int) -> uvicorn.Config:
    return uvicorn.Config(
        f"{__name__}:{create_worker_app.__name__}",
        factory=True,
        host=settings.host,
        port=settings.port,
        workers=worker_count,
        loop="uvloop",
        http=FastPathProtocol if settings.shortcut else LimitedHttpProtocol,
        ws="none",
        lifespan="on",
        log_config=build_logging_config(settings.log_level),
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=settings.idle_seconds,
        timeout_lame_duck=settings.drain_seconds,
        timeout_graceful_shutdown=20,
        timeout_worker_healthcheck=30,
    )
