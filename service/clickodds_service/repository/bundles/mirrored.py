"""A `BundleRepository` backed by a model directory and replicated to Redis.

Embeddings of local versions are read from the replica's copy of the bundle, so their scores do not
depend on Redis. The served versions are written to Redis for replicas without the directory.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from clickodds.arrays import IdArray
from clickodds.artifacts.bundle import EMBEDDING_TABLE_FILE, Bundle
from clickodds.artifacts.manifest import Manifest
from clickodds.artifacts.versions import get_origin
from clickodds.errors import UnavailableError
from clickodds_service.redis.layout import Precision, StorageLayout
from clickodds_service.redis.model_registry import RedisModelRegistry
from clickodds_service.redis.writer import open_writer
from clickodds_service.repository.bundles.local import LocalBundleRepository
from clickodds_service.repository.bundles.published import RedisBundleRepository
from clickodds_service.repository.bundles.replication import is_chain_published, write_chain
from clickodds_service.repository.embedding_store import EmbeddingStore
from clickodds_service.repository.interfaces import BundleRepository
from clickodds_service.repository.retention import delete_old_versions

_WRITER_LOCK_TIMEOUT_SECONDS = 60


class _WritePlan(NamedTuple):
    layout: StorageLayout
    only_missing: bool


class MirroredBundleRepository:
    def __init__(
        self, local: LocalBundleRepository, registry: RedisModelRegistry, cache_bytes: int
    ) -> None:
        self.name = local.name
        self._local = local
        self._remote = RedisBundleRepository(registry, cache_bytes)
        self._registry = registry
        self._layouts: dict[str, StorageLayout] = {}
        self._precisions_by_origin: dict[str, Precision] = {}

    def list_versions(self) -> list[str]:
        versions = set(self._local.list_versions())
        with suppress(UnavailableError):
            versions.update(self._remote.list_versions())
        return sorted(versions)

    def read_manifest(self, version: str) -> Manifest:
        return self._select_source(version).read_manifest(version)

    def fetch_bundle(self, version: str, destination: Path) -> None:
        self._select_source(version).fetch_bundle(version, destination)

    def read_file_chunks(self, version: str, file_name: str) -> Iterator[bytes]:
        return self._select_source(version).read_file_chunks(version, file_name)

    def derive_row_cache(
        self, ancestor: Bundle, bundle: Bundle, row_map: IdArray, changed_ids: Sequence[IdArray]
    ) -> None:
        self._remote.derive_row_cache(ancestor, bundle, row_map, changed_ids)

    def report_corruption(self, version: str) -> None:
        self._select_source(version).report_corruption(version)

    def open_embedding_store(self, bundle: Bundle) -> EmbeddingStore:
        source = self._local if _has_local_table(bundle) else self._remote
        return source.open_embedding_store(bundle)

    def replicate_bundles(self, bundles: Collection[Bundle]) -> None:
        """Write each bundle that is missing, incomplete or corrupt in Redis."""
        self._remote.replicate_bundles(bundles)
        versions = [bundle.manifest.version for bundle in bundles]
        self._layouts = {
            version: layout
            for version, layout in dict(self._layouts).items()
            if version in versions
        }
        for bundle in filter(_has_local_table, bundles):
            if bundle.manifest.delta is not None:
                self._replicate_chain(bundle.manifest)
                continue
            if not self._plan_write(bundle):
                continue
            with open_writer(self._registry, _WRITER_LOCK_TIMEOUT_SECONDS) as writer:
                # Check again under the lock: another worker may have written it meanwhile.
                if plan := self._plan_write(bundle):
                    writer.write_version(plan.layout, bundle, only_missing=plan.only_missing)
                    delete_old_versions(self._registry, writer, self.list_versions(), versions)

    def _replicate_chain(self, manifest: Manifest) -> None:
        """Read the model directory, because the cache holds only the result of a chain."""
        registry, origin = self._registry, get_origin(manifest.version)
        if layout := registry.read_layout(manifest.snapshot):
            self._precisions_by_origin[origin] = layout.precision
        if not self._local.has_version(manifest.version) or is_chain_published(registry, manifest):
            return
        with open_writer(registry, _WRITER_LOCK_TIMEOUT_SECONDS) as writer:
            if not is_chain_published(registry, manifest):
                precision = self._precisions_by_origin.get(origin, "float32")
                write_chain(self._local, manifest, registry, writer, precision)

    def _select_source(self, version: str) -> BundleRepository:
        return self._local if self._local.has_version(version) else self._remote

    def _plan_write(self, bundle: Bundle) -> _WritePlan | None:
        """Return None if Redis already has a complete copy of `bundle`."""
        registry, version = self._registry, bundle.manifest.version
        stored_layout, layout = registry.read_layout(version), self._layouts.get(version)
        # Reuse the precision last seen in Redis, so that rewriting a version changes no score.
        if layout is None or (stored_layout and stored_layout.precision != layout.precision):
            precision = stored_layout.precision if stored_layout else "float32"
            layout = StorageLayout.from_bundle(self.name, bundle, precision)
            self._layouts[version] = layout
        if registry.is_reported_corrupt(version):
            return _WritePlan(layout, only_missing=False)
        if stored_layout == layout and registry.has_all_keys(layout) and registry.is_model_listed():
            return None
        return _WritePlan(layout, only_missing=True)


def _has_local_table(bundle: Bundle) -> bool:
    return (bundle.path / EMBEDDING_TABLE_FILE).exists()
