"""Selecting a model's outcome store and Parquet directory from the settings."""

from pathlib import Path

from clickodds.errors import ConflictError
from clickodds_service.history.factory import select_persistent_directory
from clickodds_service.outcomes.stores.interface import OutcomeStore
from clickodds_service.outcomes.stores.redis_store import RedisOutcomeStore
from clickodds_service.outcomes.stores.sqlite_store import SqliteOutcomeStore
from clickodds_service.redis.connection import get_shared_connection
from clickodds_service.settings import Settings


def open_outcome_store(model_name: str, settings: Settings) -> OutcomeStore:
    """Raises ConflictError if there is neither Redis nor a writable directory."""
    if connection := get_shared_connection(settings):
        return RedisOutcomeStore(connection, model_name)
    return SqliteOutcomeStore(select_persistent_directory(model_name, settings))


def find_joined_log_directory(model_name: str, settings: Settings) -> Path | None:
    if settings.joined_log:
        return settings.joined_log / model_name
    try:
        return select_persistent_directory(model_name, settings) / "joined"
    except (ConflictError, KeyError):  # The model directory is read-only, or there is none.
        return None
