"""An on-disk LRU cache of encoded datasets, which concurrent processes can share."""

import errno
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

import clickodds
from clickodds.artifacts.bundle import compute_checksum
from clickodds.errors import ClickoddsError, InputError
from clickodds.filesystem import commit_directory
from clickodds_training.data.dataset import Dataset
from clickodds_training.preprocessing.encoding.dataset_files import load_dataset

MIN_CACHED_BYTES = 64 << 20
MAX_ENTRIES = 4
BuildFunction = Callable[[Path], None]
"""Writes the files of a dataset into a directory."""


def get_cache_directory() -> Path:
    if directory := os.environ.get("CLICKODDS_CACHE_DIR"):
        return Path(directory) / "encoded"
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache_home) / "clickodds" / "encoded"


def _get_capacity_bytes() -> float:
    gigabytes = os.environ.get("CLICKODDS_CACHE_GB", "10")
    try:
        return float(gigabytes) * 1e9
    except ValueError:
        raise InputError(f"CLICKODDS_CACHE_GB must be a number, got {gigabytes!r}") from None


def compute_cache_key(files: Sequence[Path], parameters: object) -> str:
    """Hash the metadata of `files`, the JSON-serializable `parameters` and the source code."""
    stats = [(str(path.resolve()), path.stat()) for path in files]
    # Unlike mtime, ctime cannot be restored after a modification.
    fingerprints = [
        (name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for name, stat in stats
    ]
    packages = (Path(clickodds.__file__).parent, Path(__file__).parents[1])
    code_checksums = [
        compute_checksum(path).sha256 for root in packages for path in sorted(root.rglob("*.py"))
    ]
    content = json.dumps([fingerprints, parameters, code_checksums])
    return hashlib.sha256(content.encode()).hexdigest()[:32]


def _is_write_error(error: OSError, directory: Path) -> bool:
    """Tell a failure in `directory` from a failure to read an input file."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
        return True
    if error.filename is None:
        return str(error).endswith(" written")  # NumPy reports a short write without an errno.
    path = Path(str(error.filename))
    return path.is_relative_to(directory) or directory.is_relative_to(path)


@contextmanager
def _translate_os_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not _is_write_error(error, directory):
            raise
        raise ClickoddsError(
            f"cannot write the encoded rows to {directory}: {error.strerror or error}; "
            "set CLICKODDS_CACHE_DIR (TMPDIR for a small log) to a directory with free space"
        ) from error


def build_in_temporary_directory(build_files: BuildFunction) -> Dataset:
    """Build a small dataset. Its files are unlinked once they are memory-mapped."""
    with tempfile.TemporaryDirectory() as directory, _translate_os_errors(Path(directory)):
        build_files(Path(directory))
        return load_dataset(Path(directory))


def _evict_entries(root: Path) -> None:
    """Remove orphaned staging directories and LRU entries. The caller must hold the cache lock."""
    for staging in root.glob(".staging-*"):
        with suppress(filelock.Timeout), filelock.FileLock(staging / "lock", timeout=0):
            shutil.rmtree(staging, ignore_errors=True)
    available_bytes = _get_capacity_bytes()
    entries = sorted(root.glob("[0-9a-f]" * 32), key=lambda entry: -entry.stat().st_mtime_ns)
    for index, entry in enumerate(entries):
        available_bytes -= sum(path.stat().st_size for path in entry.iterdir())
        if available_bytes < 0 or index >= MAX_ENTRIES:
            shutil.rmtree(entry)


def load_or_build(build_files: BuildFunction, compute_key: Callable[[], str] | None) -> Dataset:
    """Load a dataset from the cache, or build and store it on a miss.

    If `compute_key` is None, the cache directory serves only as scratch space.
    """
    root = get_cache_directory()
    staging = root / f".staging-{uuid.uuid4().hex}"
    staging_lock, output_directory = filelock.FileLock(staging / "lock"), staging / "rows"
    key = compute_key and compute_key()
    with _translate_os_errors(root):
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            with filelock.FileLock(root / "lock"):
                if key and (root / key).is_dir():
                    try:
                        os.utime(root / key)
                        return load_dataset(root / key)
                    except (OSError, ValueError):  # The entry is corrupt.
                        shutil.rmtree(root / key)
                _evict_entries(root)
                output_directory.mkdir(parents=True)
                staging_lock.acquire()
            build_files(output_directory)
            dataset = load_dataset(output_directory)
            # A different key means that an input file changed while it was read.
            if compute_key and key and compute_key() == key:
                try:
                    commit_directory(output_directory, root / key, durable=True)
                except OSError:
                    if not (root / key).is_dir():  # Otherwise a concurrent run stored it first.
                        raise
                with filelock.FileLock(root / "lock"):
                    _evict_entries(root)
            return dataset
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            staging_lock.release()
