"""A `BundleRepository` backed by Redis, for a replica without a model directory."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from clickodds.arrays import Float32Array, IdArray
from clickodds.artifacts.bundle import Bundle, parse_manifest
from clickodds.artifacts.manifest import Manifest
from clickodds.artifacts.versions import MANIFEST_FILE
from clickodds.errors import BundleError, NotFoundError
from clickodds_service.redis.embedding_store import RedisEmbeddingStore
from clickodds_service.redis.layout import CHUNK_BYTES, StorageLayout
from clickodds_service.redis.model_registry import RedisModelRegistry
from clickodds_service.redis.row_cache import create_row_cache, derive_recent_slots
from clickodds_service.redis.row_codec import RowCodec
from clickodds_service.repository.bundles.copying import write_verified_file
from clickodds_service.repository.embedding_store import EmbeddingStore
from clickodds_service.throttling import throttle_iteration

_LAYOUT_FILE = "redis-layout.json"


class RedisBundleRepository:
    def __init__(self, registry: RedisModelRegistry, cache_bytes: int) -> None:
        self.name = registry.name
        self._registry = registry
        self._cache_bytes = cache_bytes
        self._open_stores: WeakValueDictionary[str, RedisEmbeddingStore] = WeakValueDictionary()

    def list_versions(self) -> list[str]:
        return self._registry.list_versions()

    def read_manifest(self, version: str) -> Manifest:
        return parse_manifest(b"".join(self.read_file_chunks(version, MANIFEST_FILE)))

    def read_file_chunks(self, version: str, file_name: str) -> Iterator[bytes]:
        layout = self._require_layout(version)
        if file_name not in layout.files:
            raise BundleError(f"the layout of version {version} does not match its manifest")
        return self._read_file_chunks(layout, file_name)

    def derive_row_cache(
        self, ancestor: Bundle, bundle: Bundle, row_map: IdArray, changed_ids: Sequence[IdArray]
    ) -> None:
        layout = self._require_layout(bundle.manifest.snapshot)
        (bundle.path / _LAYOUT_FILE).write_text(layout.model_dump_json())
        is_new_snapshot = bundle.manifest.snapshot != ancestor.manifest.snapshot
        derive_recent_slots(
            ancestor.path, bundle.path, layout, row_map, changed_ids if is_new_snapshot else None
        )

    def report_corruption(self, version: str) -> None:
        self._registry.report_corruption(version)

    def fetch_bundle(self, version: str, destination: Path) -> None:
        """The embedding table stays in Redis, except for the rows that prefill the row cache."""
        layout = self._registry.read_layout(version)
        if layout is None:
            raise NotFoundError(f"model {self.name!r} has no version {version!r}")
        try:
            manifest_json = b"".join(self._read_file_chunks(layout, MANIFEST_FILE))
            manifest = parse_manifest(manifest_json)
            (destination / MANIFEST_FILE).write_bytes(manifest_json)
            bundle = Bundle(destination, manifest)
            if layout != StorageLayout.from_bundle(self.name, bundle, layout.precision):
                raise BundleError(f"the layout of version {version} does not match its manifest")
            for file_name in layout.files.keys() - {MANIFEST_FILE}:
                chunks = self._read_file_chunks(layout, file_name)
                write_verified_file(chunks, destination / file_name, manifest)
            blocks = throttle_iteration(self._read_embedding_rows(layout))
            create_row_cache(destination, blocks, layout.rows, self._cache_bytes)
        except BundleError as error:
            self._registry.report_corruption(version)
            raise BundleError(f"in Redis, {error}; publish it again") from None
        (destination / _LAYOUT_FILE).write_text(layout.model_dump_json())

    def open_embedding_store(self, bundle: Bundle) -> EmbeddingStore:
        layout = StorageLayout.model_validate_json((bundle.path / _LAYOUT_FILE).read_bytes())
        store = RedisEmbeddingStore(self._registry, layout, bundle.path)
        self._open_stores[layout.version] = store
        return store

    def replicate_bundles(self, bundles: Collection[Bundle]) -> None:
        """Report corrupt tables, which only a replica with the model directory can repair."""
        for version, store in list(self._open_stores.items()):
            if store.is_corrupt and (layout := self._registry.read_layout(version)):
                store.is_corrupt = False
                store.set_layout(layout)
                if self._registry.has_all_keys(layout):  # Missing keys are detected unreported.
                    self._registry.report_corruption(version)

    def _require_layout(self, version: str) -> StorageLayout:
        layout = self._registry.read_layout(version)
        if layout is None:
            raise BundleError(f"version {version} is not in Redis")
        return layout

    def _read_file_chunks(self, layout: StorageLayout, file_name: str) -> Iterator[bytes]:
        for key in layout.get_chunk_keys(file_name):
            with self._registry.sync_client() as client:
                chunk = client.get(key)
            if chunk is None:
                raise BundleError(f"version {layout.version} is corrupt: {file_name} is missing")
            yield chunk

    def _read_embedding_rows(self, layout: StorageLayout) -> Iterator[Float32Array]:
        """Yield the table in order, in chunks: an entire block would hold the GIL for too long."""
        codec, record_bytes = RowCodec(layout), 4 * layout.record_word_count
        chunk_rows = max(1, CHUNK_BYTES // record_bytes)
        for block_index, key in enumerate(layout.block_keys):
            first_id = block_index * layout.block_rows
            row_count = min(layout.block_rows, layout.rows - first_id)
            for start in range(0, row_count, chunk_rows):
                stop = min(start + chunk_rows, row_count)
                ids = np.arange(first_id + start, first_id + stop, dtype=np.int32)
                with self._registry.sync_client() as client:
                    data = client.getrange(key, start * record_bytes, stop * record_bytes - 1)
                rows, valid_mask = codec.decode_rows(
                    data.ljust(len(ids) * record_bytes, b"\0"), ids
                )
                if not valid_mask.all():
                    raise BundleError(
                        f"version {layout.version} is corrupt: embedding rows fail their checksum"
                    )
                yield rows
