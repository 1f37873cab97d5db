"""An `OutcomeStore` in SQLite, shared by the processes of one machine."""

import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from clickodds_service.outcomes.stores.interface import (
    READ_BATCH_BYTES,
    READ_BATCH_ENTRY_COUNT,
    Entry,
    Stream,
    StreamExtent,
    get_time_id,
)
from clickodds_service.outcomes.stores.payload_files import PayloadFiles
from clickodds_service.outcomes.stores.sqlite_database import Database

_CREATE_SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = {synchronous};
PRAGMA secure_delete = ON;
PRAGMA journal_size_limit = 67108864;
CREATE TABLE IF NOT EXISTS streams (name TEXT PRIMARY KEY, last_id INTEGER, size INTEGER);
CREATE TABLE IF NOT EXISTS named_values (name TEXT PRIMARY KEY, value BLOB);
CREATE TABLE IF NOT EXISTS leases (name TEXT PRIMARY KEY, owner TEXT, expires REAL);
"""
_CREATE_STREAM = "CREATE TABLE IF NOT EXISTS {} (id INTEGER PRIMARY KEY, payload BLOB NOT NULL);"
_ADVANCE_STREAM = """
INSERT INTO streams VALUES (?, ?, 0) ON CONFLICT (name) DO UPDATE
SET last_id = max(last_id + 1, excluded.last_id)
"""
_RENEW_LEASE = """
INSERT INTO leases VALUES (:name, :owner, :now + :seconds) ON CONFLICT (name) DO UPDATE
SET owner = :owner, expires = :now + :seconds WHERE owner = :owner OR expires <= :now
"""


def _build_schema(synchronous: str, *streams: Stream) -> str:
    tables = "".join(map(_CREATE_STREAM.format, streams))
    return _CREATE_SCHEMA.format(synchronous=synchronous) + tables


def _get_size(connection: sqlite3.Connection, stream: Stream) -> int:
    query = "SELECT coalesce(max(size), 0) FROM streams WHERE name = ?"
    return int(connection.execute(query, (stream,)).fetchone()[0])


def _add_size(connection: sqlite3.Connection, stream: Stream, size_bytes: int) -> None:
    connection.execute("UPDATE streams SET size = size + ? WHERE name = ?", (size_bytes, stream))


def _swap_value(
    connection: sqlite3.Connection, name: str, previous: bytes | None, value: bytes
) -> bool:
    row = connection.execute("SELECT value FROM named_values WHERE name = ?", (name,)).fetchone()
    if previous not in (None, row[0] if row else b""):
        return False
    connection.execute("REPLACE INTO named_values VALUES (?, ?)", (name, value))
    return True


class SqliteOutcomeStore:
    """Scored rows have their own file, so that their volume does not delay an acknowledgement."""

    def __init__(self, directory: Path) -> None:
        self._main = Database(
            directory / "outcomes.sqlite", _build_schema("FULL", "outcomes", "joined")
        )
        scored = Database(directory / "scored.sqlite", _build_schema("NORMAL", "scored"))
        self._databases = {"scored": scored, "outcomes": self._main, "joined": self._main}
        self._files = PayloadFiles(directory / "scored")
        self._has_deleted_orphans = False

    def append_entries(self, stream: Stream, payloads: Sequence[bytes], max_bytes: int) -> bool:
        with self._databases[stream].open_transaction() as connection:
            if stream != "scored" and _get_size(connection, stream) >= max_bytes:
                return False
            for payload in payloads:
                entry_id = self._append_entry(connection, stream, payload)
                while stream == "scored" and _get_size(connection, stream) > max_bytes:
                    (first_id,) = connection.execute("SELECT min(id) FROM scored").fetchone()
                    if first_id == entry_id:
                        break
                    self._delete_entries(connection, stream, first_id, first_id)
        return True

    def read_entries(self, stream: Stream, after_id: int) -> list[Entry]:
        entries: list[Entry] = []
        if not self._databases[stream].exists():
            return entries
        query, size_bytes = f"SELECT id, payload FROM {stream} WHERE id > ? ORDER BY id", 0
        with (
            self._databases[stream].open_connection() as connection,
            closing(connection.execute(query, (after_id,))) as rows,
        ):
            for entry_id, value in rows:
                if payload := self._files.read_payload(entry_id, value):
                    entries.append(Entry(entry_id, payload))
                    size_bytes += len(payload)
                if size_bytes >= READ_BATCH_BYTES or len(entries) == READ_BATCH_ENTRY_COUNT:
                    break
        return entries

    def claim_outcomes(self) -> list[Entry]:
        return self.read_entries("outcomes", 0)

    def commit_join(
        self, previous: bytes, checkpoint: bytes, payload: bytes, outcome_ids: Sequence[int]
    ) -> int | None:
        with self._main.open_transaction() as connection:
            if not _swap_value(connection, "checkpoint", previous, checkpoint):
                return None
            if outcome_ids:
                self._delete_entries(connection, "outcomes", outcome_ids[0], outcome_ids[-1])
            return self._append_entry(connection, "joined", payload)

    def replace_payload(self, stream: Stream, entry: Entry, payload: bytes) -> None:
        with self._databases[stream].open_transaction() as connection:
            query = f"SELECT payload FROM {stream} WHERE id = ?"
            row = connection.execute(query, (entry.id,)).fetchone()
            if row and self._files.read_payload(entry.id, row[0]) == entry.payload:
                self._delete_entries(connection, stream, entry.id, entry.id)
                self._insert_entry(connection, stream, Entry(entry.id, payload))

    def purge_deleted_data(self) -> None:
        for database in set(self._databases.values()):
            database.query_rows("PRAGMA wal_checkpoint(TRUNCATE)")

    def trim_stream(self, stream: Stream, before_id: int) -> None:
        if not self._has_deleted_orphans and self._databases["scored"].exists():
            with self._databases["scored"].open_transaction() as connection:
                rows = connection.execute("SELECT id FROM scored")
                self._files.delete_orphans([entry_id for (entry_id,) in rows])
            self._has_deleted_orphans = True
        if 0 < self.get_extent(stream).first_id < before_id:
            with self._databases[stream].open_transaction() as connection:
                self._delete_entries(connection, stream, 0, before_id - 1)

    def get_extent(self, stream: Stream) -> StreamExtent:
        query = (
            f"SELECT coalesce((SELECT min(id) FROM {stream}), 0), size FROM streams WHERE name = ?"
        )
        rows = self._databases[stream].query_rows(query, stream)
        return StreamExtent(*rows[0]) if rows else StreamExtent()

    def read_value(self, name: str) -> bytes:
        rows = self._main.query_rows("SELECT value FROM named_values WHERE name = ?", name)
        return bytes(rows[0][0]) if rows else b""

    def swap_value(self, name: str, previous: bytes | None, value: bytes) -> bool:
        with self._main.open_transaction() as connection:
            return _swap_value(connection, name, previous, value)

    def renew_lease(self, name: str, owner: str, seconds: float) -> bool:
        arguments = {"name": name, "owner": owner, "now": time.time(), "seconds": seconds}
        # A lease needs no fsync, so it is in the scored rows' file.
        with self._databases["scored"].open_transaction() as connection:
            return connection.execute(_RENEW_LEASE, arguments).rowcount > 0

    def _append_entry(self, connection: sqlite3.Connection, stream: Stream, payload: bytes) -> int:
        connection.execute(_ADVANCE_STREAM, (stream, get_time_id()))
        query = "SELECT last_id FROM streams WHERE name = ?"
        entry_id: int = connection.execute(query, (stream,)).fetchone()[0]
        self._insert_entry(connection, stream, Entry(entry_id, payload))
        return entry_id

    def _insert_entry(self, connection: sqlite3.Connection, stream: Stream, entry: Entry) -> None:
        value = self._files.write_payload(*entry) if stream == "scored" else entry.payload
        connection.execute(f"INSERT INTO {stream} VALUES (?, ?)", (entry.id, value))
        _add_size(connection, stream, len(entry.payload))

    def _delete_entries(
        self, connection: sqlite3.Connection, stream: Stream, first_id: int, last_id: int
    ) -> None:
        selection, ids = f"FROM {stream} WHERE id BETWEEN ? AND ?", (first_id, last_id)
        size_bytes = 0
        for entry_id, value in connection.execute(f"SELECT id, payload {selection}", ids):
            size_bytes += value if isinstance(value, int) else len(value)
            self._files.delete_payload(entry_id, value)
        connection.execute(f"DELETE {selection}", ids)
        _add_size(connection, stream, -size_bytes)
