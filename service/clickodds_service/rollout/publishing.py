"""`clickodds publish`: write a version to Redis and optionally activate it."""

import re
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clickodds.arrays import Float32Array
from clickodds.artifacts.bundle import Bundle
from clickodds.artifacts.manifest import Manifest
from clickodds.artifacts.versions import find_bundle, is_delta_version
from clickodds.errors import BundleError, ConflictError, InputError, NotFoundError
from clickodds.inference.scorer import Scorer
from clickodds_service.redis.connection import RedisConnection
from clickodds_service.redis.embedding_store import SCORE_TOLERANCES
from clickodds_service.redis.layout import Precision, StorageLayout
from clickodds_service.redis.model_registry import RedisModelRegistry
from clickodds_service.redis.row_cache import deduplicate_ids
from clickodds_service.redis.writer import open_writer
from clickodds_service.repository.bundles.cache import BundleCache
from clickodds_service.repository.bundles.local import LocalBundleRepository
from clickodds_service.repository.bundles.published import RedisBundleRepository
from clickodds_service.repository.bundles.replication import write_chain
from clickodds_service.repository.factory import MODEL_NAME_PATTERN, derive_model_name
from clickodds_service.repository.retention import (
    DEFAULT_RETAINED_VERSION_COUNT,
    delete_old_versions,
)
from clickodds_service.repository.rollout_state import Rollout
from clickodds_service.repository.rollout_stores import RedisRolloutStore
from clickodds_service.repository.worker_registries import RedisWorkerRegistry
from clickodds_service.rollout.compatibility import check_compatibility
from clickodds_service.rollout.convergence import wait_for_workers

_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class PublishOptions:
    name: str | None = None
    activate: bool = False
    precision: Precision | None = None
    """Defaults to the precision that the version is already published with, or float32."""
    retained_version_count: int = DEFAULT_RETAINED_VERSION_COUNT
    force: bool = False
    """Activate a version whose labels or required inputs differ from the live version's."""


def publish_version(
    model_directory: Path,
    redis_url: str,
    options: PublishOptions,
    print_message: Callable[[str], None],
) -> str:
    """Publish the newest version in `model_directory` and return the version's name."""
    name = derive_model_name(model_directory) if options.name is None else options.name
    if not re.fullmatch(MODEL_NAME_PATTERN, name):
        raise InputError(
            f"invalid model name {name!r}: expected 1 to 64 letters, digits, '_', '.' or '-', "
            "starting with a letter or digit"
        )
    bundle_directory = find_bundle(model_directory)
    with (
        closing(RedisConnection(redis_url)) as connection,
        tempfile.TemporaryDirectory() as temporary_directory,
    ):
        runtime_directory = Path(temporary_directory)
        registry = RedisModelRegistry(connection, name, runtime_directory)
        source = LocalBundleRepository(name, bundle_directory)
        [version] = source.list_versions()
        manifest = source.read_manifest(version)
        precision = _resolve_precision(registry, manifest.snapshot, options.precision)
        if options.activate and not options.force:
            _check_against_live_version(registry, manifest)
        if is_delta_version(version):
            bundle = Bundle.open(bundle_directory)
        else:
            bundle = BundleCache(source, runtime_directory).acquire_bundle(version)
        _validate_bundle(bundle, precision)
        with open_writer(registry, _TIMEOUT_SECONDS) as writer:
            if is_delta_version(version):
                write_chain(source, bundle.manifest, registry, writer, precision)
            else:
                writer.write_version(StorageLayout.from_bundle(name, bundle, precision), bundle)
        print_message(
            f"Published {name} version {version} to {connection.address}, with {precision} rows."
        )
        live_version = _update_rollout(registry, version, options.activate).live
        if live_version == version:
            print_message("It is live.")
        else:
            print_message(
                f"Version {live_version} stays live; "
                "use --activate or POST /admin/reload to switch."
            )
        with open_writer(registry, _TIMEOUT_SECONDS) as writer:
            for deleted_version in delete_old_versions(
                registry,
                writer,
                registry.list_versions(),
                [version],
                options.retained_version_count,
            ):
                print_message(f"Removed version {deleted_version}.")
    return version


def _check_against_live_version(registry: RedisModelRegistry, manifest: Manifest) -> None:
    if rollout := RedisRolloutStore(registry).read_rollout():
        repository = RedisBundleRepository(registry, cache_bytes=0)
        # Activation is also how a lost or corrupt live version is replaced.
        with suppress(BundleError, NotFoundError):
            check_compatibility(repository.read_manifest(rollout.live), manifest)


def _resolve_precision(
    registry: RedisModelRegistry, version: str, requested: Precision | None
) -> Precision:
    stored_layout = registry.read_layout(version)
    if stored_layout and requested and stored_layout.precision != requested:
        raise ConflictError(
            f"version {version} is already published with {stored_layout.precision} rows, and a "
            "version's scores must not change; publish it under another --name"
        )
    return stored_layout.precision if stored_layout else requested or "float32"


def validate_float16_range(rows: Float32Array) -> None:
    if max(rows.max(initial=0), -rows.min(initial=0)) > np.finfo(np.float16).max:
        raise BundleError("the embedding table has values outside the range of float16")


def _validate_bundle(bundle: Bundle, precision: Precision) -> None:
    """Run the checks that replicas run on load, before anything is written to Redis."""
    scorer, embedding_table = Scorer(bundle), bundle.load_embedding_table()
    ids = scorer.encode_samples()
    scorer.verify_samples(embedding_table, ids)
    if precision == "float16":
        validate_float16_range(embedding_table)
        unique_ids, inverse_indices = deduplicate_ids(ids)
        rounded_rows = embedding_table[unique_ids].astype(np.float16).astype(np.float32)
        try:
            scorer.verify_samples(rounded_rows, inverse_indices, SCORE_TOLERANCES[precision])
        except BundleError as error:
            raise BundleError(f"with float16 rows, {error}") from None


def _update_rollout(registry: RedisModelRegistry, version: str, activate: bool) -> Rollout:
    rollouts = RedisRolloutStore(registry)
    newest = max(registry.list_versions(), default=version)
    previous: Rollout | None = None

    def compute_rollout(stored: Rollout | None) -> Rollout:
        nonlocal previous
        previous = stored
        if stored is None:
            return Rollout.create_initial(version)
        if activate:
            return stored.with_live_version(version).model_copy(update={"newest": newest})
        # Pin the live version, or a replica that starts later would default to the newest one.
        return stored if stored.chosen else stored.with_changes(chosen=True)

    updated = rollouts.update_rollout(compute_rollout)
    if activate and previous is not None:
        workers = RedisWorkerRegistry(registry)
        wait_for_workers(rollouts, workers, previous, updated, _TIMEOUT_SECONDS)
    return updated
