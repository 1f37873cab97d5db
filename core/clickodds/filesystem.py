"""Atomic file writes and directory commits: readers never see partial content."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from clickodds.errors import InputError

_STAGING_PREFIX = ".staging-"


def validate_local_path(path: Path) -> None:
    """Reject a URL, which `Path` would treat as a relative directory such as `s3:`."""
    if scheme := re.match(r"([A-Za-z][A-Za-z0-9+.-]+):(/|$)", str(path)):
        raise InputError(f"{scheme[1]}:// URLs are not supported; use a local or mounted path")


def _sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def write_atomically(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success and is removed on failure.

    The caller creates the temporary file and closes it before the block ends. With `durable`,
    the content is synced before the rename, so a power failure cannot leave `path` truncated.
    """
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        if durable:
            _sync_to_disk(temporary_path)
        temporary_path.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary_path.unlink()
        raise


def link_or_copy(source: Path, destination: Path) -> None:
    """Hard-link an immutable file, or copy it where the file system does not allow a link."""
    try:
        destination.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, destination)


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a new hidden directory in `parent`, which is removed unless it is committed."""
    validate_local_path(parent)
    directory = parent / f"{_STAGING_PREFIX}{uuid.uuid4().hex}"
    directory.mkdir(parents=True)
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def list_staging_directories(parent: Path) -> list[Path]:
    """Return those in use, and those that a killed process left behind."""
    return list(parent.glob(f"{_STAGING_PREFIX}*"))


def commit_directory(staging_directory: Path, destination: Path, *, durable: bool = False) -> None:
    """Rename `staging_directory` to `destination`. With `durable`, sync its files and the rename.

    Raises:
        OSError: `destination` exists and is not empty.
    """
    if durable:
        for path in staging_directory.iterdir():
            _sync_to_disk(path)
    staging_directory.rename(destination)
    if durable:
        _sync_to_disk(destination.parent)
