"""A `HistoryStore` in one SQLite file, shared by the workers of a replica."""

import asyncio
import sqlite3
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from clickodds.errors import UnavailableError
from clickodds_service.history.event_merging import merge_events
from clickodds_service.history.store import (
    EVENT_ID_BYTES,
    EventsByUser,
    HistoryKey,
    RetentionPolicy,
    encode_event_id,
)

_CREATE_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS users (user INTEGER PRIMARY KEY, expires REAL NOT NULL);
CREATE INDEX IF NOT EXISTS by_expiry ON users (expires);
CREATE TABLE IF NOT EXISTS events (
    user INTEGER REFERENCES users ON DELETE CASCADE, id BLOB, body BLOB NOT NULL,
    PRIMARY KEY (user, id)
) WITHOUT ROWID;
"""
_PRAGMAS = "PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON; PRAGMA synchronous = FULL;"
# Returns one value, because sqlite3 releases the GIL for each row. JSON never contains byte 30.
_SELECT_RECENT_EVENTS = """
SELECT CAST(group_concat(body, char(30)) AS BLOB) FROM (
    SELECT body FROM users JOIN events USING (user)
    WHERE user = ? AND id < ? AND expires > ? ORDER BY id DESC LIMIT ?
)
"""
_INSERT_EVENT = "INSERT OR IGNORE INTO events (body, user, id) VALUES (?, ?, ?)"
_SELECT_EVENT = "SELECT body FROM events WHERE user = ? AND id = ?"
_UPDATE_EVENT = "UPDATE events SET body = ? WHERE user = ? AND id = ?"
_DELETE_OLDEST_EVENTS = """
DELETE FROM events WHERE user = :user
AND id <= (SELECT id FROM events WHERE user = :user ORDER BY id DESC LIMIT 1 OFFSET :max_events)
"""
_DELETE_EXPIRED_USERS = """
DELETE FROM users WHERE user IN (SELECT user FROM users WHERE expires <= ? LIMIT ?)
"""
_DELETE_USER_IF_EXPIRED = "DELETE FROM users WHERE user = ? AND expires <= ?"
_UPSERT_USER = """
INSERT INTO users VALUES (?, ?) ON CONFLICT (user) DO UPDATE SET expires = excluded.expires
"""
_BUSY_TIMEOUT_SECONDS = 5
# In WAL mode a read never waits for a writer, and a few reads cost less than a thread handoff.
_MAX_KEYS_ON_EVENT_LOOP = 4


def _to_signed_int64(user_hash: int) -> int:
    return user_hash - 2**63


class SqliteHistoryStore:
    def __init__(self, path: Path, retention: RetentionPolicy) -> None:
        self.path, self._retention = path, retention
        self._connection_pool: list[sqlite3.Connection] = []
        self._write_lock = asyncio.Lock()  # Avoids SQLite's busy handler, which polls with sleeps.
        path.parent.mkdir(parents=True, exist_ok=True)
        # Changing the journal mode ignores the busy timeout, so workers must not race here.
        with FileLock(path.with_suffix(".lock")):
            path.touch(mode=0o600)
            with self._open_transaction() as connection:
                connection.executescript(_CREATE_SCHEMA)

    async def add_events(self, events_by_user: EventsByUser, *, restores: bool = False) -> int:
        async with self._write_lock:
            return await asyncio.to_thread(self._upsert_events, events_by_user)

    async def fetch_recent_events(self, keys: Sequence[HistoryKey], limit: int) -> list[bytes]:
        if len(keys) <= _MAX_KEYS_ON_EVENT_LOOP:
            return self._select_recent_events(keys, limit)
        return await asyncio.to_thread(self._select_recent_events, keys, limit)

    async def delete_history(self, user_hash: int) -> int:
        return await asyncio.to_thread(self._delete_user, _to_signed_int64(user_hash))

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            connection = self._acquire_connection()
            try:
                with connection:  # Commits, or rolls back on an exception.
                    yield connection
            finally:
                self._connection_pool.append(connection)
        except sqlite3.Error as error:
            raise UnavailableError(f"the history store {self.path.name} failed: {error}") from None

    def _acquire_connection(self) -> sqlite3.Connection:
        with suppress(IndexError):
            return self._connection_pool.pop()
        connection = sqlite3.connect(
            self.path, _BUSY_TIMEOUT_SECONDS, isolation_level="IMMEDIATE", check_same_thread=False
        )
        weakref.finalize(self, connection.close)
        connection.executescript(_PRAGMAS)
        return connection

    def _upsert_events(self, events_by_user: EventsByUser) -> int:
        now, users = time.time(), [_to_signed_int64(user_hash) for user_hash in events_by_user]
        expiry_time, max_events = now + self._retention.ttl_seconds, self._retention.max_events
        rows = [
            (event[EVENT_ID_BYTES:], user, event[:EVENT_ID_BYTES])
            for user, user_events in zip(users, events_by_user.values(), strict=True)
            for event in user_events
        ]
        with self._open_transaction() as connection:
            # Incremental cleanup: each write deletes more expired histories than it can add.
            connection.execute(_DELETE_EXPIRED_USERS, (now, 2 * len(users)))
            connection.executemany(_DELETE_USER_IF_EXPIRED, [(user, now) for user in users])
            connection.executemany(_UPSERT_USER, [(user, expiry_time) for user in users])
            inserted_count = connection.executemany(_INSERT_EVENT, rows).rowcount
            if inserted_count < len(rows):
                for body, user, event_id in rows:
                    (stored,) = connection.execute(_SELECT_EVENT, (user, event_id)).fetchone()
                    if stored != body:
                        merged = merge_events(event_id + stored, event_id + body)[EVENT_ID_BYTES:]
                        connection.execute(_UPDATE_EVENT, (merged, user, event_id))
            connection.executemany(
                _DELETE_OLDEST_EVENTS, [{"user": user, "max_events": max_events} for user in users]
            )
        return inserted_count

    def _select_recent_events(self, keys: Sequence[HistoryKey], limit: int) -> list[bytes]:
        now, bodies = time.time(), []
        with self._open_transaction() as connection:
            for user_hash, end_timestamp in keys:
                arguments = _to_signed_int64(user_hash), encode_event_id(end_timestamp), now, limit
                if joined := connection.execute(_SELECT_RECENT_EVENTS, arguments).fetchone()[0]:
                    bodies += joined.split(b"\x1e")
        return bodies

    def _delete_user(self, user: int) -> int:
        with self._open_transaction() as connection:
            deleted_count = connection.execute(
                "DELETE FROM events WHERE user = ?", (user,)
            ).rowcount
            connection.execute("DELETE FROM users WHERE user = ?", (user,))
            connection.commit()
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # The WAL still has the events.
        return deleted_count
