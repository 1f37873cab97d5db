"""Large payloads of scored rows are files, which cost a fifth as much CPU to write as SQLite blobs.

The entry's row then holds the payload's size. Call the writing methods inside a transaction.
"""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from clickodds.filesystem import write_atomically

_MIN_FILE_BYTES = 65_536


class PayloadFiles:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def write_payload(self, entry_id: int, payload: bytes) -> bytes | int:
        """Return the value for the entry's row."""
        if len(payload) < _MIN_FILE_BYTES:
            return payload
        self._directory.mkdir(0o700, exist_ok=True)
        with write_atomically(self._directory / str(entry_id)) as temporary_path:
            temporary_path.write_bytes(payload)
        return len(payload)

    def read_payload(self, entry_id: int, value: bytes | int) -> bytes | None:
        """Return None if the file was deleted, or truncated by a power failure."""
        if isinstance(value, bytes):
            return value
        with suppress(FileNotFoundError):
            if len(payload := (self._directory / str(entry_id)).read_bytes()) == value:
                return payload
        return None

    def delete_payload(self, entry_id: int, value: bytes | int) -> None:
        if isinstance(value, int):
            (self._directory / str(entry_id)).unlink(missing_ok=True)

    def delete_orphans(self, entry_ids: Collection[int]) -> None:
        """Delete the files of transactions that a crash rolled back."""
        names = set(map(str, entry_ids))
        for path in self._directory.glob("*"):
            if path.name not in names:
                path.unlink()
