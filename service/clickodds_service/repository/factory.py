"""Resolving the configured models to their names, directories and storage backends."""

import os
import re
from pathlib import Path

from clickodds.artifacts.versions import find_bundle, is_bundle, is_version_name
from clickodds.errors import InputError, NotFoundError
from clickodds_service.redis.connection import RedisConnection, get_shared_connection
from clickodds_service.redis.model_registry import RedisModelRegistry, list_published_models
from clickodds_service.repository.bundles.local import LocalBundleRepository
from clickodds_service.repository.bundles.mirrored import MirroredBundleRepository
from clickodds_service.repository.bundles.published import RedisBundleRepository
from clickodds_service.repository.erasure_journals import LocalErasureJournal, RedisErasureJournal
from clickodds_service.repository.interfaces import ModelStorage
from clickodds_service.repository.rollout_stores import (
    LocalRolloutStore,
    MirroredRolloutStore,
    RedisRolloutStore,
)
from clickodds_service.repository.worker_registries import LocalWorkerRegistry, RedisWorkerRegistry
from clickodds_service.settings import Settings

# Model names appear in paths, URLs and Redis keys.
MODEL_NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"


def derive_model_name(directory: Path) -> str:
    """Return the default name for a model directory, or for one of its version directories."""
    directory = Path(os.path.normpath(directory.absolute()))
    name = directory.parent.name if is_version_name(directory.name) else directory.name
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name).lstrip("_.-")[:64] or "model"


def parse_model_directories(arguments: list[str]) -> dict[str, Path]:
    """Parse each argument as DIRECTORY or NAME=DIRECTORY, and check that it contains a bundle."""
    directories: dict[str, Path] = {}
    for argument in arguments:
        is_path = Path(argument).exists()
        match = None if is_path else re.fullmatch(f"({MODEL_NAME_PATTERN})=(.+)", argument)
        directory = Path(match[2] if match else argument).absolute()
        name = match[1] if match else derive_model_name(directory)
        if name in directories:
            raise InputError(f"duplicate model name {name!r}; pass each model as NAME=DIRECTORY")
        find_bundle(directory)
        directories[name] = directory
    return directories


def create_local_storage(name: str, model_directory: Path, state_directory: Path) -> ModelStorage:
    return ModelStorage(
        LocalBundleRepository(name, model_directory),
        LocalRolloutStore(state_directory),
        LocalWorkerRegistry(state_directory),
        LocalErasureJournal(state_directory),
        _select_writable_directory(model_directory),
    )


def create_redis_storage(registry: RedisModelRegistry, cache_bytes: int) -> ModelStorage:
    return ModelStorage(
        RedisBundleRepository(registry, cache_bytes),
        RedisRolloutStore(registry),
        RedisWorkerRegistry(registry),
        RedisErasureJournal(registry),
        registry=registry,
    )


def create_mirrored_storage(
    registry: RedisModelRegistry, model_directory: Path, state_directory: Path, cache_bytes: int
) -> ModelStorage:
    local_bundles = LocalBundleRepository(registry.name, model_directory)
    return ModelStorage(
        MirroredBundleRepository(local_bundles, registry, cache_bytes),
        MirroredRolloutStore(
            RedisRolloutStore(registry), LocalRolloutStore(state_directory), local_bundles
        ),
        RedisWorkerRegistry(registry),
        RedisErasureJournal(registry),
        _select_writable_directory(model_directory),
        registry,
    )


def open_model_storages(settings: Settings, runtime_directory: Path) -> list[ModelStorage]:
    """Return the storage of every model that `settings` selects."""
    connection = get_shared_connection(settings)
    directories = parse_model_directories(settings.models)
    state_directories = {
        name: _select_state_directory(name, directory, settings, runtime_directory)
        for name, directory in directories.items()
    }
    if connection is None:
        if settings.names:
            raise InputError("--name selects a published model, so it requires --redis URL")
        if not directories:
            raise InputError("no model to serve; pass a model directory or --redis URL")
        return [
            create_local_storage(name, directory, state_directories[name])
            for name, directory in directories.items()
        ]
    published_names = _select_published_models(connection, settings, runtime_directory)
    storages = []
    for name in dict.fromkeys([*directories, *published_names]):
        registry = RedisModelRegistry(connection, name, runtime_directory)
        if name in directories:
            storage = create_mirrored_storage(
                registry, directories[name], state_directories[name], settings.cache_bytes
            )
        else:
            storage = create_redis_storage(registry, settings.cache_bytes)
        storages.append(storage)
    return storages


def get_temporary_state_directory(name: str, runtime_directory: Path) -> Path:
    """The fallback for a model with no writable state directory. It is deleted at shutdown."""
    return runtime_directory / "state" / name


def _select_writable_directory(model_directory: Path) -> Path | None:
    is_writable = os.access(model_directory, os.W_OK) and not is_bundle(model_directory)
    return model_directory if is_writable else None


def _select_state_directory(
    name: str, model_directory: Path, settings: Settings, runtime_directory: Path
) -> Path:
    if not is_bundle(model_directory):
        if settings.state_dir:
            return settings.state_dir / name
        state_directory = model_directory / ".service"
        if os.access(state_directory if state_directory.exists() else model_directory, os.W_OK):
            return state_directory
    return get_temporary_state_directory(name, runtime_directory)


def _select_published_models(
    connection: RedisConnection, settings: Settings, runtime_directory: Path
) -> list[str]:
    """The result is cached in a file, so that all workers agree and can start during an outage."""
    if settings.models and not settings.names:
        return []
    cache_path = runtime_directory / "published"
    if not cache_path.exists():
        names = [
            name
            for name in list_published_models(connection)
            if re.fullmatch(MODEL_NAME_PATTERN, name)
        ]
        if not names:
            raise NotFoundError(
                f"Redis at {connection.address} has no published models; run `clickodds publish`"
            )
        if unknown_names := set(settings.names) - set(names):
            raise NotFoundError(
                f"Redis has no model {min(unknown_names)!r}; published models: {', '.join(names)}"
            )
        cache_path.write_text(" ".join(dict.fromkeys(settings.names or names)))
    return cache_path.read_text().split()
