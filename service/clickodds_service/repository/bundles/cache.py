"""A replica's private, verified copies of bundles.

Workers memory-map the copies and share their pages. Changes to the source cannot affect scores.
"""

import fcntl
import os
import shutil
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from clickodds.artifacts.bundle import Bundle, delete_bundle, read_manifest
from clickodds.artifacts.delta import read_chain
from clickodds.artifacts.manifest import Manifest
from clickodds.artifacts.versions import (
    get_metrics_label,
    get_origin,
    is_delta_version,
    list_versions,
)
from clickodds.errors import BundleError, NotFoundError
from clickodds.filesystem import (
    commit_directory,
    create_staging_directory,
    list_staging_directories,
)
from clickodds_service.repository.bundles.incremental import apply_deltas
from clickodds_service.repository.file_locks import acquire_file_lock, is_file_locked
from clickodds_service.repository.interfaces import BundleRepository


class BundleCache:
    def __init__(self, repository: BundleRepository, runtime_directory: Path) -> None:
        self._repository = repository
        self.directory = runtime_directory / "models" / repository.name
        self.directory.mkdir(parents=True, exist_ok=True)

    def list_versions(self) -> list[str]:
        return list_versions(self.directory)

    def get_counters_directory(self, version: str) -> Path:
        """The directory exists while a version with the same metrics label is cached."""
        return self.directory / get_metrics_label(version) / "counters"

    def acquire_bundle(self, version: str) -> Bundle:
        """Fetch `version` unless it is cached. It is not evicted while the result is referenced."""
        with FileLock(self.directory / "lock"):
            if version not in self.list_versions():
                self._fetch_bundle(version)
            path = self.directory / version
            bundle = Bundle(path, read_manifest(path), memory_mapped=True)
            weakref.finalize(bundle, os.close, acquire_file_lock(path, fcntl.LOCK_SH))
        return bundle

    def evict_unused(self, retained_versions: Collection[str]) -> None:
        """Delete the other copies that no process references. Does not wait for the cache lock."""
        if set(self.list_versions()) <= set(retained_versions):
            return
        with suppress(Timeout), FileLock(self.directory / "lock", timeout=0):
            for version in self.list_versions():
                path = self.directory / version
                if version not in retained_versions and not is_file_locked(path, fcntl.LOCK_EX):
                    delete_bundle(path)
                    label = get_metrics_label(version)
                    if label not in map(get_metrics_label, self.list_versions()):
                        delete_bundle(self.directory / label)

    def _fetch_bundle(self, version: str) -> None:
        if version not in self._repository.list_versions():
            raise NotFoundError(f"model {self._repository.name!r} has no version {version!r}")
        for path in list_staging_directories(self.directory):  # Under the lock, none is in use.
            shutil.rmtree(path, ignore_errors=True)
        if not is_delta_version(version):
            self._copy_snapshot(version)
            return
        with suppress(BundleError):  # The versions since the cached ancestor may have been pruned.
            if chain := self._read_chain_from_cache(version):
                self._apply_chain(chain)
                return
        try:
            chain = read_chain(self._read_manifest(version), self._read_manifest)
            if chain[0].version not in self.list_versions():
                self._copy_snapshot(chain[0].version)
            if len(chain) > 1:
                self._apply_chain(chain)
        except BundleError:
            self._repository.report_corruption(version)
            raise

    def _read_manifest(self, version: str) -> Manifest:
        manifest = self._repository.read_manifest(version)
        _check_version(manifest, version)
        return manifest

    def _read_chain_from_cache(self, version: str) -> list[Manifest] | None:
        """Return the versions from the nearest cached ancestor to `version`, if there is one."""
        cached = [each for each in self.list_versions() if get_origin(each) == get_origin(version)]
        chain = []
        while version not in cached:
            if not cached or version < cached[0]:
                return None
            chain.append(manifest := self._read_manifest(version))
            if manifest.delta is None:
                return None
            version = manifest.delta.parent
        return [read_manifest(self.directory / version), *reversed(chain)]

    def _copy_snapshot(self, version: str) -> None:
        with self._stage_version(version) as staging_path:
            self._repository.fetch_bundle(version, staging_path)

    def _apply_chain(self, chain: list[Manifest]) -> None:
        """The first version of `chain` is cached."""
        ancestor = Bundle(self.directory / chain[0].version, chain[0])
        cached_directories = [self.directory / version for version in self.list_versions()]
        with self._stage_version(chain[-1].version) as staging_path:
            apply_deltas(self._repository, ancestor, chain[1:], staging_path, cached_directories)

    @contextmanager
    def _stage_version(self, version: str) -> Iterator[Path]:
        with create_staging_directory(self.directory) as staging_path:
            yield staging_path
            _check_version(read_manifest(staging_path), version)
            commit_directory(staging_path, self.directory / version)


def _check_version(manifest: Manifest, expected_version: str) -> None:
    if manifest.version != expected_version:
        raise BundleError(f"version {expected_version} contains the files of {manifest.version}")
