"""A `BundleRepository` backed by a model directory."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from clickodds.arrays import IdArray
from clickodds.artifacts.bundle import Bundle, read_manifest
from clickodds.artifacts.manifest import Manifest
from clickodds.artifacts.versions import MANIFEST_FILE, is_bundle, list_versions
from clickodds.errors import BundleError
from clickodds_service.repository.bundles.copying import read_file_chunks, write_verified_file
from clickodds_service.repository.embedding_store import (
    EmbeddingStore,
    LocalEmbeddingStore,
    open_table_file,
)
from clickodds_service.row_file import load_row_map


class LocalBundleRepository:
    def __init__(self, name: str, directory: Path) -> None:
        """`directory` is a model directory, or the directory of a single version."""
        self.name = name
        self._directory = directory
        self._single_version = read_manifest(directory).version if is_bundle(directory) else None

    def list_versions(self) -> list[str]:
        return [self._single_version] if self._single_version else list_versions(self._directory)

    def has_version(self, version: str) -> bool:
        """Unlike `list_versions`, include the ancestors of a single delta version."""
        return self._get_version_directory(version).is_dir()

    def read_manifest(self, version: str) -> Manifest:
        return read_manifest(self._get_version_directory(version))

    def fetch_bundle(self, version: str, destination: Path) -> None:
        source = self._get_version_directory(version)
        read_manifest(source)  # Validate first, so that an error names the source, not the copy.
        shutil.copyfile(source / MANIFEST_FILE, destination / MANIFEST_FILE)
        manifest = read_manifest(destination)
        for file_name in manifest.stored_files:
            chunks = self.read_file_chunks(version, file_name)
            write_verified_file(chunks, destination / file_name, manifest)

    def read_file_chunks(self, version: str, file_name: str) -> Iterator[bytes]:
        path = self._get_version_directory(version) / file_name
        if not path.is_file():
            raise BundleError(f"version {version} is corrupt: {file_name} is missing")
        return read_file_chunks(path)

    def derive_row_cache(
        self, ancestor: Bundle, bundle: Bundle, row_map: IdArray, changed_ids: Sequence[IdArray]
    ) -> None:
        """Do nothing: a local table has no row cache."""

    def report_corruption(self, version: str) -> None:
        """Do nothing: no other copy exists."""

    def open_embedding_store(self, bundle: Bundle) -> EmbeddingStore:
        if (row_map := load_row_map(bundle.path)) is None:
            return LocalEmbeddingStore(bundle.load_embedding_table())
        row_file = open_table_file(bundle.path, bundle.manifest.table.width)
        return LocalEmbeddingStore(row_file.map_rows(), row_map)

    def replicate_bundles(self, bundles: Collection[Bundle]) -> None:
        """Do nothing: other replicas read the same directory."""

    def _get_version_directory(self, version: str) -> Path:
        if self._single_version is None:
            return self._directory / version
        if version == self._single_version:
            return self._directory
        return self._directory.resolve().with_name(version)
