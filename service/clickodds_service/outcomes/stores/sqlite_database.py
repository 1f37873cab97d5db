"""A thread-safe, lazy connection to a SQLite file that several processes share."""

import sqlite3
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from clickodds.errors import UnavailableError

_BUSY_TIMEOUT_SECONDS = 5


class Database:
    """One file, which the first write creates."""

    def __init__(self, path: Path, schema: str) -> None:
        """`schema` is an idempotent script, which runs on connecting."""
        self._path, self._schema = path, schema
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.Lock()

    def exists(self) -> bool:
        return self._connection is not None or self._path.exists()

    def query_rows(self, query: str, *arguments: object) -> list[Any]:
        if not self.exists():
            return []
        with self.open_connection() as connection:
            return connection.execute(query, arguments).fetchall()

    @contextmanager
    def open_connection(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                yield self._connection or self._connect()
        except (sqlite3.Error, OSError) as error:
            raise UnavailableError(f"the outcome store {self._path} failed: {error}") from None

    @contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        with self.open_connection() as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # Changing the journal mode ignores the busy timeout, so processes must not race here.
        with FileLock(self._path.with_suffix(".lock")):
            if not self._path.exists():  # Closing a descriptor releases the process's file locks.
                self._path.touch(mode=0o600)
            connection = sqlite3.connect(
                self._path, _BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
            )
            weakref.finalize(self, connection.close)
            connection.executescript(self._schema)
        self._connection = connection
        return connection
