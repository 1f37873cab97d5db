"""Throttled copying of bundle files, with checksum verification."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from clickodds.artifacts.manifest import Checksum, Manifest
from clickodds.errors import BundleError
from clickodds_service.throttling import throttle_iteration

_READ_CHUNK_BYTES = 2**17


def read_file_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_READ_CHUNK_BYTES):
            yield chunk


def write_verified_file(chunks: Iterable[bytes], path: Path, manifest: Manifest) -> None:
    """Write a file listed in `manifest`, hashing in the same pass the exact bytes written."""
    expected, digest = manifest.files[path.name], hashlib.sha256()
    with path.open("wb") as file:
        for chunk in throttle_iteration(chunks):
            digest.update(chunk)
            file.write(chunk)
            if file.tell() > expected.size:
                break
        actual = Checksum(size=file.tell(), sha256=digest.hexdigest())
    if actual != expected:
        raise BundleError(f"version {manifest.version} is corrupt: {path.name} fails its checksum")
