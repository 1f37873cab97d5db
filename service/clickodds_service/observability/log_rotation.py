"""Rotating JSON Lines files in a directory that all workers share, with a total size limit."""

import fcntl
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Literal

from clickodds.errors import InputError

_TARGET_FILE_COUNT = 64
# Only matching files are deleted, because users may keep labels or joined logs in the directory.
FILE_PATTERN = f"predictions-{'[0-9]' * 8}-{'[0-9]' * 6}-{'[0-9a-f]' * 12}.jsonl"


class RotatingLogWriter:
    """Starts a new file every hour, and after writing `max_bytes / _TARGET_FILE_COUNT` bytes."""

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self._directory = directory
        self._max_bytes = max_bytes
        self._file_path, self._file_hour, self._file_bytes = directory, -1, 0
        try:
            directory.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot create the prediction log directory: {error}") from None
        if not os.access(directory, os.W_OK):
            raise InputError(f"the prediction log directory {directory} is not writable")

    def append_lines(self, lines: bytes) -> None:
        """Write all of `lines` or nothing. The file may be moved between calls."""
        hour = int(time.time() // 3600)
        if hour != self._file_hour or self._file_bytes >= self._max_bytes // _TARGET_FILE_COUNT:
            timestamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
            file_name = f"predictions-{timestamp}-{uuid.uuid4().hex[:12]}.jsonl"
            self._file_path = self._directory / file_name
            self._file_hour, self._file_bytes = hour, 0
            self._delete_oldest_files()
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        with open_locked(self._file_path, "ab") as file:
            start_offset = file.seek(0, os.SEEK_END)
            if file.write(lines) < len(lines):
                file.truncate(start_offset)
                raise OSError(f"no space left for the prediction log in {self._directory}")
        self._file_bytes += len(lines)

    def _delete_oldest_files(self) -> None:
        """Enforce `max_bytes`. Each worker's current file can then grow beyond that total."""
        files = []
        for path in self._directory.glob(FILE_PATTERN):
            with suppress(FileNotFoundError):  # Another worker deleted it.
                stat = path.stat()
                files.append((stat.st_mtime_ns, stat.st_size, path))
        total_bytes = 0
        for _, size_bytes, path in sorted(files, reverse=True):
            total_bytes += size_bytes
            if total_bytes > self._max_bytes:
                path.unlink(missing_ok=True)


def open_owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


@contextmanager
def open_locked(path: Path, mode: Literal["ab", "r+b"]) -> Iterator[FileIO]:
    """Open and lock a log file. An erasure replaces the file while it holds this lock."""
    while True:
        with open(path, mode, 0, opener=open_owner_only) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat()):
                yield file
                return
