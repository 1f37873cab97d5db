"""Implementations of `ErasureJournal`. Sequence numbers are microseconds since the epoch."""

import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from clickodds.errors import UnavailableError
from clickodds_service.observability.erasure import Erasure
from clickodds_service.redis.model_registry import RedisModelRegistry

_RETENTION_MICROSECONDS = 90 * 86_400 * 10**6
_CREATE_SCHEMA = """
CREATE TABLE IF NOT EXISTS erasures (sequence INTEGER PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS cursors (worker TEXT PRIMARY KEY, sequence INTEGER NOT NULL);
"""
_INSERT_ERASURE = """
INSERT INTO erasures SELECT max(coalesce(max(sequence), 0) + 1, ?), ? FROM erasures
"""
# KEYS: erasures, cursors. ARGV: the erasure, the retention period.
_APPEND_SCRIPT = """
local time = redis.call('TIME')
local last = redis.call('ZRANGE', KEYS[1], -1, -1, 'WITHSCORES')[2] or 0
local sequence = math.max(last + 1, time[1] * 1e6 + time[2])
redis.call('ZADD', KEYS[1], sequence, ARGV[1])
for _, key in ipairs(KEYS) do redis.call('ZREMRANGEBYSCORE', key, 0, sequence - ARGV[2]) end
return sequence
"""


def _decode_erasures(entries: Iterable[tuple[bytes, float]]) -> list[Erasure]:
    return [
        msgspec.structs.replace(msgspec.json.decode(body, type=Erasure), sequence=int(sequence))
        for body, sequence in entries
    ]


class LocalErasureJournal:
    """A SQLite file, which the first erasure creates."""

    def __init__(self, state_directory: Path) -> None:
        self._path = state_directory / "erasures.sqlite"

    def append_erasure(self, erasure: Erasure) -> int:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch(mode=0o600)
        now = time.time_ns() // 1000
        with self._open_transaction() as connection:
            for table in ("erasures", "cursors"):
                statement = f"DELETE FROM {table} WHERE sequence < ?"
                connection.execute(statement, (now - _RETENTION_MICROSECONDS,))
            cursor = connection.execute(_INSERT_ERASURE, (now, msgspec.json.encode(erasure)))
            return cursor.lastrowid or 0

    def read_erasures(self, after_sequence: int) -> list[Erasure]:
        if not self._path.exists():
            return []
        with self._open_transaction() as connection:
            query = "SELECT body, sequence FROM erasures WHERE sequence > ? ORDER BY sequence"
            return _decode_erasures(connection.execute(query, (after_sequence,)))

    def write_cursor(self, worker_id: str, sequence: int) -> None:
        with self._open_transaction() as connection:
            connection.execute("REPLACE INTO cursors VALUES (?, ?)", (worker_id, sequence))

    def list_finished_workers(self, sequence: int) -> set[str]:
        with self._open_transaction() as connection:
            query = "SELECT worker FROM cursors WHERE sequence >= ?"
            return {worker_id for (worker_id,) in connection.execute(query, (sequence,))}

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path, isolation_level="IMMEDIATE")) as connection:
                connection.executescript(_CREATE_SCHEMA)
                with connection:
                    yield connection
        except sqlite3.Error as error:
            raise UnavailableError(f"the erasure journal {self._path} failed: {error}") from None


class RedisErasureJournal:
    """Two sorted sets, scored by sequence number: the erasures and the workers."""

    def __init__(self, registry: RedisModelRegistry) -> None:
        self._registry = registry
        self._erasures_key = registry.get_key("erasures")
        self._cursors_key = registry.get_key("erasure-cursors")

    def append_erasure(self, erasure: Erasure) -> int:
        keys, body = (self._erasures_key, self._cursors_key), msgspec.json.encode(erasure)
        with self._registry.sync_client() as client:
            return int(client.eval(_APPEND_SCRIPT, 2, *keys, body, _RETENTION_MICROSECONDS))

    def read_erasures(self, after_sequence: int) -> list[Erasure]:
        with self._registry.sync_client() as client:
            return _decode_erasures(
                client.zrangebyscore(self._erasures_key, after_sequence + 1, "inf", withscores=True)
            )

    def write_cursor(self, worker_id: str, sequence: int) -> None:
        with self._registry.sync_client() as client:
            client.zadd(self._cursors_key, {worker_id: sequence})

    def list_finished_workers(self, sequence: int) -> set[str]:
        with self._registry.sync_client() as client:
            worker_ids = client.zrangebyscore(self._cursors_key, sequence, "inf")
        return {worker_id.decode() for worker_id in worker_ids}
