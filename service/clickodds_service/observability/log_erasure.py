"""Deletes users' rows from a prediction log directory, while workers append to it."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from filelock import FileLock

from clickodds.filesystem import write_atomically
from clickodds_service.observability.erasure import Erasure, find_erased_rows
from clickodds_service.observability.log_rotation import FILE_PATTERN, open_locked, open_owner_only

_PROGRESS_FILE = ".erasures"
_LINE_CHUNK_SIZE = 128


class _Progress(msgspec.Struct):
    """The last scan of the directory. Other workers need not repeat it on unchanged files."""

    first_sequence: int = 0
    last_sequence: int = 0
    file_sizes: dict[str, int] = {}


def _read_progress(directory: Path) -> _Progress:
    try:
        return msgspec.json.decode((directory / _PROGRESS_FILE).read_bytes(), type=_Progress)
    except (FileNotFoundError, msgspec.DecodeError):
        return _Progress()


def read_erased_sequence(directory: Path) -> int:
    """Return the sequence number of the last erasure that was applied to `directory`."""
    return _read_progress(directory).last_sequence


def _remove_erased_lines(lines: list[bytes], erasures: Sequence[Erasure]) -> list[bytes]:
    rows, valid_lines = [], []
    for line in lines:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):  # Cut by a crash, so it is removed.
            rows.append(msgspec.json.decode(line, type=dict))
            valid_lines.append(line)
    erased_rows = find_erased_rows(rows, erasures)
    return [line for index, line in enumerate(valid_lines) if index not in erased_rows]


def _erase_from_file(path: Path, erasures: Sequence[Erasure]) -> int:
    """Return the file's size afterwards."""
    with open_locked(path, "r+b") as file:
        stat, lines = os.fstat(file.fileno()), file.read().splitlines(keepends=True)
        retained_lines = []
        for start in range(0, len(lines), _LINE_CHUNK_SIZE):
            retained_lines += _remove_erased_lines(
                lines[start : start + _LINE_CHUNK_SIZE], erasures
            )
            time.sleep(0)  # Releases the GIL, so that requests do not wait for the scan.
        if len(retained_lines) < len(lines):
            with write_atomically(path, durable=True) as temporary_path:
                with open(temporary_path, "wb", opener=open_owner_only) as output:
                    output.writelines(retained_lines)
                # Rotation deletes files in the order of their modification times.
                os.utime(temporary_path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        return sum(map(len, retained_lines))


def erase_logged_rows(directory: Path, erasures: Sequence[Erasure]) -> None:
    """`erasures` are consecutive entries of the journal."""
    directory.mkdir(0o700, parents=True, exist_ok=True)
    progress = _Progress(erasures[0].sequence, erasures[-1].sequence)
    with FileLock(directory / f"{_PROGRESS_FILE}.lock"):
        previous = _read_progress(directory)
        is_repeated = (
            previous.first_sequence <= progress.first_sequence
            and previous.last_sequence >= progress.last_sequence
        )
        for path in directory.glob(".*.partial"):  # Left by a crash during an earlier scan.
            path.unlink(missing_ok=True)
        for path in directory.glob(FILE_PATTERN):
            with suppress(FileNotFoundError):  # Rotation deleted it.
                size_bytes = path.stat().st_size
                if not is_repeated or previous.file_sizes.get(path.name) != size_bytes:
                    size_bytes = _erase_from_file(path, erasures)
                progress.file_sizes[path.name] = size_bytes
        with write_atomically(directory / _PROGRESS_FILE) as temporary_path:
            temporary_path.write_bytes(msgspec.json.encode(progress))
