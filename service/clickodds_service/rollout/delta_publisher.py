"""The learner's access to a served model: reading the live version and publishing its deltas."""

import logging
import sys
import uuid
from dataclasses import replace
from pathlib import Path

import numpy as np

from clickodds.artifacts.bundle import EMBEDDING_TABLE_FILE, Bundle, commit_bundle, delete_bundle
from clickodds.artifacts.manifest import Manifest
from clickodds.artifacts.versions import get_next_sequence
from clickodds.errors import (
    BundleError,
    ClickoddsError,
    ConflictError,
    InputError,
    UnavailableError,
)
from clickodds.learning.delta_writer import MAX_CHAIN_LENGTH, DeltaWriter, ModelUpdate
from clickodds_service.redis.layout import Precision, StorageLayout
from clickodds_service.redis.writer import open_writer
from clickodds_service.repository.bundles.cache import BundleCache
from clickodds_service.repository.bundles.published import RedisBundleRepository
from clickodds_service.repository.bundles.replication import is_chain_published
from clickodds_service.repository.interfaces import ModelStorage
from clickodds_service.repository.retention import delete_from_redis, delete_old_deltas
from clickodds_service.repository.rollout_state import Rollout
from clickodds_service.rollout.learning_state import set_pause_reason
from clickodds_service.rollout.publishing import validate_float16_range
from clickodds_service.rollout.version_selection import resolve_initial_rollout

_WRITER_LOCK_TIMEOUT_SECONDS = 120
logger = logging.getLogger(__name__)


class StaleParentError(ConflictError):
    """Another version became live. Call `DeltaPublisher.open_live_bundle` to continue from it."""


class LearningPausedError(ConflictError):
    """No delta version can become live until POST /admin/learning/resume."""


class DeltaPublisher:
    def __init__(
        self,
        storage: ModelStorage,
        runtime_directory: Path,
        max_chain_length: int = MAX_CHAIN_LENGTH,
    ) -> None:
        if storage.writable_directory is None and storage.registry is None:
            raise InputError(
                f"model {storage.name!r} has no storage for delta versions; "
                "pass a writable model directory, not a single version, or --redis URL"
            )
        self._storage = storage
        self._runtime_directory = runtime_directory
        self._max_chain_length = max_chain_length
        self._writer: DeltaWriter | None = None
        self._precision: Precision = "float32"
        self._pruned_snapshot = ""
        self._download_directory = runtime_directory / f"download-{uuid.uuid4().hex}"

    def open_live_bundle(self) -> Bundle:
        """Return the live version, with its whole table, and make it the next delta's parent."""
        storage = self._storage
        version = (storage.rollouts.read_rollout() or resolve_initial_rollout(storage)).live
        directory = storage.writable_directory
        if directory is not None and (directory / version).is_dir():
            bundle = Bundle.open(directory / version)
        else:
            bundle = self._download_bundle(version)
        self._writer = DeltaWriter(bundle, self._max_chain_length)
        return bundle

    def check_can_publish(self) -> None:
        """Raise LearningPausedError or StaleParentError if `publish_update` would."""
        self._check_rollout(self._storage.rollouts.read_rollout())

    def pause_learning(self, reason: str) -> None:
        set_pause_reason(self._storage.rollouts, reason)

    def publish_update(self, update: ModelUpdate) -> Manifest:
        """Store `update` as a delta version and make it live. Replicas apply it asynchronously.

        Raises:
            LearningPausedError, StaleParentError: No version was added.
            UnavailableError: Retry. If the version did become live, the retry raises
                StaleParentError, and the live version's cursor shows that it was learned.
        """
        self.check_can_publish()
        storage, writer = self._storage, self._get_writer()
        is_chain_stored = self._is_chain_stored(writer.manifest)
        if self._precision == "float16":
            # A row must have the same value whether a replica reads a delta or a later snapshot.
            validate_float16_range(update.table.rows)
            rows = update.table.rows.astype(np.float16).astype(np.float32)
            update = replace(update, table=replace(update.table, rows=rows))
        with writer.stage_version(
            storage.writable_directory or self._runtime_directory,
            update,
            get_next_sequence(writer.manifest.version, storage.bundles.list_versions()),
            force_snapshot=not is_chain_stored,
        ) as staged:
            manifest = staged.manifest
            self._store_version(staged)
            try:
                storage.rollouts.update_rollout(
                    lambda stored: self._check_rollout(stored).with_delta(manifest.version)
                )
            except (StaleParentError, LearningPausedError):
                self._delete_version(manifest.version)
                raise
        if manifest.snapshot != self._pruned_snapshot:
            try:
                delete_old_deltas(storage, manifest)
                self._pruned_snapshot = manifest.snapshot
            except (ClickoddsError, OSError) as error:  # The update is live, so it must not fail.
                logger.warning("cannot delete old delta versions: %s", error)
        return manifest

    def _get_writer(self) -> DeltaWriter:
        if self._writer is None:
            raise StaleParentError("no parent version is open; call open_live_bundle first")
        return self._writer

    def _check_rollout(self, rollout: Rollout | None) -> Rollout:
        parent = self._get_writer().manifest.version
        if (reason := self._storage.rollouts.read_learning_state().pause_reason) is not None:
            raise LearningPausedError(f"learning is paused: {reason}")
        if rollout is None:
            raise UnavailableError(f"model {self._storage.name!r} has no stored rollout")
        if rollout.live != parent:
            raise StaleParentError(f"the live version is {rollout.live}; expected {parent}")
        return rollout

    def _is_chain_stored(self, parent: Manifest) -> bool:
        """Whether each storage has the versions that a child of `parent` would depend on."""
        directory, registry = self._storage.writable_directory, self._storage.registry
        if registry is not None:
            if layout := registry.read_layout(parent.version):
                self._precision = layout.precision
            if not is_chain_published(registry, parent):
                return False
        versions = (parent.version, parent.snapshot)
        return directory is None or all((directory / version).is_dir() for version in versions)

    def _store_version(self, staged: Bundle) -> None:
        """Write Redis first, so that retries during an outage do not fill the directory."""
        if (registry := self._storage.registry) is not None:
            layout = StorageLayout.from_bundle(registry.name, staged, self._precision)
            with open_writer(registry, _WRITER_LOCK_TIMEOUT_SECONDS) as redis_writer:
                redis_writer.write_version(layout, staged)
        if self._storage.writable_directory is not None:
            commit_bundle(staged)

    def _delete_version(self, version: str) -> None:
        if (directory := self._storage.writable_directory) is not None:
            delete_bundle(directory / version)
        if (registry := self._storage.registry) is not None:
            delete_from_redis(registry, [version])

    def _download_bundle(self, version: str) -> Bundle:
        if self._storage.registry is None:
            raise BundleError(f"the live version {version} is not in the model directory")
        repository = RedisBundleRepository(self._storage.registry, cache_bytes=sys.maxsize)
        cache = BundleCache(repository, self._download_directory)
        cached = cache.acquire_bundle(version)
        cache.evict_unused([version])
        all_ids = np.arange(cached.manifest.table.rows, dtype=np.int32)
        rows, positions = repository.open_embedding_store(cached).warm_up(all_ids)
        return Bundle(cached.path, cached.manifest, arrays={EMBEDDING_TABLE_FILE: rows[positions]})
