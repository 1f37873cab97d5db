"""A bundle is the immutable directory that holds all files of one model version."""

import hashlib
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import numpy as np

from clickodds.arrays import Float32Array
from clickodds.artifacts.delta import DELTA_FILE, TableDelta, find_storing_version, read_chain
from clickodds.artifacts.lookup_files import load_lookup_tables
from clickodds.artifacts.manifest import (
    FORMAT_VERSION,
    BundleMetadata,
    Checksum,
    DeltaInfo,
    Manifest,
)
from clickodds.artifacts.upgrade import upgrade_manifest
from clickodds.artifacts.versions import MANIFEST_FILE, compute_version_name, find_bundle
from clickodds.errors import BundleError
from clickodds.features.lookup_table import LookupTable
from clickodds.features.vocabulary import Vocabulary, is_valid_hash_table
from clickodds.filesystem import commit_directory, create_staging_directory, link_or_copy

NETWORK_FILE = "network.onnx"
RANKING_FILE = "ranking.onnx"
VOCABULARY_FILE = "index.npy"
EMBEDDING_TABLE_FILE = "table.npy"
WEIGHTS_FILE = "weights.npz"
SAMPLES_FILE = "samples.json"
"""{"rows": [...], "probabilities": [...]}: sample requests and their scores from PyTorch."""
TABLE_FILES = frozenset({VOCABULARY_FILE, EMBEDDING_TABLE_FILE, DELTA_FILE})
"""The files that a delta version never inherits."""


def compute_checksum(path: Path) -> Checksum:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        return Checksum(size=file.tell(), sha256=digest)


def parse_manifest(text: bytes) -> Manifest:
    """Parse manifest.json and verify it against the digest in its version name."""
    try:
        content = json.loads(text)
        if content["format_version"] > FORMAT_VERSION:
            raise BundleError(
                f"the bundle has format_version {content['format_version']}, from a later "
                f"release; this release reads up to {FORMAT_VERSION}, so upgrade clickodds"
            )
        if content["version"] != compute_version_name(content):
            raise BundleError(f"{MANIFEST_FILE} was altered after it was written")
        manifest = upgrade_manifest(Manifest.model_validate(content))
    except (ValueError, KeyError, TypeError) as error:
        raise BundleError(f"{MANIFEST_FILE} is corrupt: {error}") from error
    if any(Path(name).name != name for name in manifest.files):
        raise BundleError(f"{MANIFEST_FILE} lists a file outside the bundle")
    return manifest


def read_manifest(directory: Path) -> Manifest:
    try:
        return parse_manifest((directory / MANIFEST_FILE).read_bytes())
    except (OSError, BundleError) as error:
        raise BundleError(f"{directory}: {error}") from error


def _verify_file(directory: Path, manifest: Manifest, name: str) -> None:
    if not (directory / name).is_file():
        raise BundleError(f"version {manifest.version} is corrupt: {name} is missing")
    if compute_checksum(directory / name) != manifest.files[name]:
        raise BundleError(f"version {manifest.version} is corrupt: {name} fails its checksum")


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest
    memory_mapped: bool = False
    """Memory-map arrays instead of reading them. Safe only for a private copy: overwriting a
    mapped file changes scores, and truncating it crashes the process."""
    arrays: Mapping[str, np.ndarray[Any, Any]] = field(
        default_factory=dict, compare=False, repr=False
    )
    """By file name: arrays that were computed from a chain of deltas and are not in `path`."""

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Open a version directory, or a model directory's latest version, and verify checksums."""
        directory = find_bundle(Path(path))
        manifest = read_manifest(directory)
        if manifest.delta is not None:
            return cls._open_delta(directory, manifest)
        for name in manifest.files:
            _verify_file(directory, manifest, name)
        return cls(directory, manifest)

    @classmethod
    def _open_delta(cls, directory: Path, manifest: Manifest) -> Self:
        """Collect the files in a temporary directory, so the result outlives a pruned chain."""

        def get_directory(version: str) -> Path:
            is_opened_version = version == manifest.version
            return directory if is_opened_version else directory.resolve().with_name(version)

        chain = read_chain(manifest, lambda version: read_manifest(get_directory(version)))
        snapshot = cls(get_directory(chain[0].version), chain[0])
        for name in (VOCABULARY_FILE, EMBEDDING_TABLE_FILE):
            _verify_file(snapshot.path, snapshot.manifest, name)
        entries, table = snapshot.load_vocabulary().entries, snapshot.load_embedding_table()
        deltas = []
        for each in chain[1:]:
            _verify_file(get_directory(each.version), each, DELTA_FILE)
            deltas.append(TableDelta.load(get_directory(each.version) / DELTA_FILE, each.table))
        if deltas:
            delta = TableDelta.merge(deltas)
            entries = delta.update_vocabulary(entries.copy())
            table = np.pad(table, ((0, manifest.table.rows - len(table)), (0, 0)))
            table[delta.row_ids] = delta.rows
        arrays = {VOCABULARY_FILE: entries, EMBEDDING_TABLE_FILE: table}
        bundle = cls(Path(tempfile.mkdtemp(prefix="clickodds-")), manifest, arrays=arrays)
        weakref.finalize(bundle, shutil.rmtree, bundle.path, ignore_errors=True)
        for name in manifest.files.keys() - TABLE_FILES:
            source_directory = get_directory(find_storing_version(chain, name))
            _verify_file(source_directory, manifest, name)
            link_or_copy(source_directory / name, bundle.path / name)
        return bundle

    def load_array(self, name: str) -> np.ndarray[Any, Any]:
        """Load a .npy file of the bundle as a read-only array."""
        loaded = self.arrays.get(name)
        if loaded is None:
            loaded = np.load(self.path / name, mmap_mode="r" if self.memory_mapped else None)
        array: np.ndarray[Any, Any] = loaded.view(np.ndarray)
        array.flags.writeable = False
        return array

    def load_vocabulary(self) -> Vocabulary:
        entries = self.load_array(VOCABULARY_FILE)
        if not is_valid_hash_table(entries, self.manifest.table.rows):
            raise BundleError(f"{VOCABULARY_FILE} is inconsistent with the embedding table")
        return Vocabulary(entries)

    def load_embedding_table(self) -> Float32Array:
        table = self.load_array(EMBEDDING_TABLE_FILE)
        expected_shape = (self.manifest.table.rows, self.manifest.table.width)
        if table.dtype != np.float32 or table.shape != expected_shape:
            raise BundleError(
                f"{EMBEDDING_TABLE_FILE} has dtype {table.dtype} and shape {table.shape}; "
                f"expected float32 and {expected_shape}"
            )
        return table

    def load_lookup_tables(self, *, with_values: bool = False) -> tuple[LookupTable, ...]:
        """Load the item catalog and the other lookup tables, and optionally their raw values."""
        values_directory = self.path if with_values else None
        return load_lookup_tables(self.manifest.inputs, self.load_array, values_directory)


def write_manifest(
    staging_directory: Path,
    metadata: BundleMetadata,
    delta: DeltaInfo | None = None,
    inherited_files: Mapping[str, Checksum] | None = None,
) -> Bundle:
    """Checksum the staged files and write their manifest. Call `commit_bundle` on the result."""
    files = {path.name: compute_checksum(path) for path in sorted(staging_directory.iterdir())}
    files.update(inherited_files or {})
    content = metadata.model_dump(mode="json") | {
        "format_version": FORMAT_VERSION,
        "created": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "files": {name: checksum.model_dump() for name, checksum in files.items()},
    }
    if delta is not None:
        content["delta"] = delta.model_dump(mode="json")
    text = json.dumps({"version": compute_version_name(content)} | content, indent=1).encode()
    (staging_directory / MANIFEST_FILE).write_bytes(text)
    return Bundle(staging_directory, parse_manifest(text))


def commit_bundle(staged: Bundle) -> Bundle:
    """Make a staged bundle read-only and rename its directory to its version name."""
    for path in staged.path.iterdir():
        path.chmod(path.stat().st_mode & 0o444)
    directory = staged.path.with_name(staged.manifest.version)
    commit_directory(staged.path, directory, durable=True)
    return Bundle(directory, staged.manifest)


def delete_bundle(directory: Path) -> None:
    """Rename a version's directory before deleting it, so that a crash leaves no partial copy."""
    with create_staging_directory(directory.parent) as hidden_path, suppress(FileNotFoundError):
        directory.rename(hidden_path / directory.name)
