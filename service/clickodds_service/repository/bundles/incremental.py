"""Deriving the cached copy of a delta version from the cached copy of an ancestor."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from clickodds.arrays import IdArray
from clickodds.artifacts.bundle import (
    EMBEDDING_TABLE_FILE,
    TABLE_FILES,
    VOCABULARY_FILE,
    Bundle,
    read_manifest,
)
from clickodds.artifacts.delta import DELTA_FILE, TableDelta, find_storing_version
from clickodds.artifacts.manifest import Manifest
from clickodds.artifacts.versions import MANIFEST_FILE
from clickodds.features.vocabulary import PADDING_ID
from clickodds_service.redis.row_cache import build_pinned_row_map, open_pinned_file
from clickodds_service.repository.bundles.copying import write_verified_file
from clickodds_service.repository.embedding_store import open_table_file
from clickodds_service.repository.interfaces import BundleRepository
from clickodds_service.row_file import ROW_MAP_FILE, RowFile, load_row_map


def apply_deltas(
    repository: BundleRepository,
    ancestor: Bundle,
    chain: Sequence[Manifest],
    destination: Path,
    cached_directories: Sequence[Path],
) -> None:
    """Build the copy of the last version of `chain` in an empty directory.

    Args:
        chain: The versions after `ancestor`, oldest first.
        cached_directories: All cached versions, whose rows must not be overwritten.
    """
    manifest, deltas = chain[-1], []
    with (destination / MANIFEST_FILE).open("wb") as file:
        file.writelines(repository.read_file_chunks(manifest.version, MANIFEST_FILE))
    for name in manifest.files.keys() - TABLE_FILES:
        if manifest.files[name] == ancestor.manifest.files.get(name):
            (destination / name).hardlink_to(ancestor.path / name)
        else:
            chunks = repository.read_file_chunks(find_storing_version(chain, name), name)
            write_verified_file(chunks, destination / name, manifest)
    for each in chain:
        chunks = repository.read_file_chunks(each.version, DELTA_FILE)
        write_verified_file(chunks, destination / DELTA_FILE, each)
        deltas.append(TableDelta.load(destination / DELTA_FILE, each.table))
        (destination / DELTA_FILE).unlink()
    delta = TableDelta.merge(deltas)
    _write_vocabulary(ancestor.path / VOCABULARY_FILE, destination / VOCABULARY_FILE, delta)

    row_file = _open_row_file(ancestor.path, manifest)
    (destination / row_file.path.name).hardlink_to(row_file.path)
    referenced_row_maps = (
        _get_row_map(directory)
        for directory in cached_directories
        if (path := directory / row_file.path.name).exists() and path.samefile(row_file.path)
    )
    # An added row that no delta has written is zero, like the padding row.
    row_map = np.full(manifest.table.rows, PADDING_ID, np.int32)
    row_map[: ancestor.manifest.table.rows] = _get_row_map(ancestor.path)
    row_map[delta.row_ids] = row_file.write_rows(delta.rows, referenced_row_maps)
    if row_file.path.name != EMBEDDING_TABLE_FILE:
        # Redis has a snapshot's own rows, so only later changes must stay in the row file.
        snapshot_index = next(
            (index for index, each in enumerate(chain) if each.version == manifest.snapshot), -1
        )
        changed_ids = [each.row_ids for each in deltas[snapshot_index + 1 :]]
        repository.derive_row_cache(ancestor, Bundle(destination, manifest), row_map, changed_ids)
    np.save(destination / ROW_MAP_FILE, row_map)


def _write_vocabulary(source: Path, destination: Path, delta: TableDelta) -> None:
    if not delta.changes_vocabulary:
        destination.hardlink_to(source)
        return
    shutil.copyfile(source, destination)
    entries = np.load(destination, mmap_mode="r+").view(np.ndarray)
    if (updated := delta.update_vocabulary(entries)) is not entries:
        destination.unlink()
        np.save(destination, updated)


def _open_row_file(directory: Path, manifest: Manifest) -> RowFile:
    has_local_table = (directory / EMBEDDING_TABLE_FILE).exists()
    return (open_table_file if has_local_table else open_pinned_file)(
        directory, manifest.table.width
    )


def _get_row_map(directory: Path) -> IdArray:
    if (row_map := load_row_map(directory)) is not None:
        return row_map
    row_count = read_manifest(directory).table.rows
    if (directory / EMBEDDING_TABLE_FILE).exists():
        return np.arange(row_count, dtype=np.int32)
    return build_pinned_row_map(directory, row_count)
