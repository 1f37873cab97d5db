"""Selecting the history store of a model from the settings."""

import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlparse

from clickodds.artifacts.versions import is_bundle, is_version_name
from clickodds.errors import ConflictError, UnavailableError
from clickodds.kernels.hashing import hash_name
from clickodds_service.history.redis_integrity import IntegrityMonitor
from clickodds_service.history.redis_store import RedisHistoryStore
from clickodds_service.history.sqlite_store import SqliteHistoryStore
from clickodds_service.history.store import HistoryStore, RetentionPolicy
from clickodds_service.redis.connection import RedisConnection, get_shared_connection
from clickodds_service.repository.factory import parse_model_directories
from clickodds_service.settings import Settings

_DATABASE_FILE = "history.sqlite"
_SECONDS_PER_DAY = 86_400
_monitors: dict[tuple[RedisConnection, str], IntegrityMonitor] = {}


def open_history_store(model_name: str, settings: Settings) -> HistoryStore:
    """Histories are keyed by model name, so all versions of a model share them. Blocks."""
    retention = RetentionPolicy(settings.history_events, settings.history_days * _SECONDS_PER_DAY)
    if monitor := get_integrity_monitor(model_name, settings):
        with suppress(UnavailableError):  # During an outage, the first request does this.
            monitor.refresh_status()
        return RedisHistoryStore(monitor, retention)
    directory = select_persistent_directory(model_name, settings)
    return SqliteHistoryStore(directory / _DATABASE_FILE, retention)


def get_integrity_monitor(model_name: str, settings: Settings) -> IntegrityMonitor | None:
    """Return the process-wide monitor, or None if the histories are not in Redis."""
    if settings.redis is None or (connection := get_shared_connection(settings)) is None:
        return None
    if (connection, model_name) in _monitors:
        return _monitors[connection, model_name]
    revision_path = None
    with suppress(ConflictError, KeyError):  # The model has no writable directory.
        # Another database is another store, whose histories are not lost but absent.
        database = urlparse(settings.redis.get_secret_value()).path.strip("/") or "0"
        file_name = f"history-{hash_name(f'{connection.address}/{database}'):016x}.json"
        revision_path = select_persistent_directory(model_name, settings) / file_name
    monitor = IntegrityMonitor(connection, model_name, revision_path)
    return _monitors.setdefault((connection, model_name), monitor)


def select_persistent_directory(model_name: str, settings: Settings) -> Path:
    if settings.state_dir:
        return settings.state_dir / model_name
    served_path = parse_model_directories(settings.models)[model_name]
    model_directory = served_path.parent if is_version_name(served_path.name) else served_path
    state_directory = model_directory / ".service"
    existing_directory = state_directory if state_directory.exists() else model_directory
    if is_bundle(model_directory) or not os.access(existing_directory, os.W_OK):
        raise ConflictError(
            f"cannot store the data of model {model_name!r} in {served_path}; "
            "pass --state-dir or --redis"
        )
    return state_directory
