"""Detects that Redis lost histories, which would otherwise look like those of new users.

An index lists the users that have a history. It has no TTL, so it reveals an evicted history.
A state key has the store's revision, which workers remember outside Redis. It reveals a flush,
a restart without data, and a restart from an earlier snapshot.
"""

import logging
import threading
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from clickodds.filesystem import write_atomically
from clickodds_service.history.redis_keys import GAP_MARKER, INDEX_SENTINEL, HistoryKeys
from clickodds_service.history.store import HistoryLostError
from clickodds_service.redis.connection import RedisConnection

INTACT, UNINDEXED, MISSING, REVERTED = b"intact", b"unindexed", b"missing", b"reverted"
_SCAN_CHUNK_SIZE = 1000
_MAX_EXPIRY_MARGIN_SECONDS = 300
_LOG_INTERVAL_SECONDS = 60
logger = logging.getLogger(__name__)

Revision = tuple[int, int]
"""The epoch, which is the time of the store's creation or last accepted loss, and a write count."""

_READ_CLOCK = """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
"""
# KEYS: the state. ARGV: the known revision (zeros if none), the writes to count, and the status to
# set if the state is absent and no revision is known (empty to leave it absent).
_CHECK_SCRIPT = f"""
local known_epoch, known_writes = tonumber(ARGV[1]), tonumber(ARGV[2])
local state = redis.call('HMGET', KEYS[1], 'status', 'epoch', 'writes', 'accepted')
local status, epoch, writes = state[1], tonumber(state[2]), tonumber(state[3])
if not status then
    status = known_epoch > 0 and 'missing' or ARGV[4]
    if status == '' then return {{'unindexed', 0, 0}} end
    {_READ_CLOCK}
    epoch, writes = now, 0
    redis.call('HSET', KEYS[1], 'status', status, 'epoch', epoch, 'writes', writes)
elseif known_epoch > 0 and status ~= 'missing' and status ~= 'reverted' then
    if epoch < known_epoch or (epoch == known_epoch and writes < known_writes) then
        status = 'reverted'
    elseif epoch > known_epoch and not state[4] then
        status = 'missing'
    end
    if status ~= state[1] then redis.call('HSET', KEYS[1], 'status', status) end
end
if ARGV[3] ~= '0' then writes = redis.call('HINCRBY', KEYS[1], 'writes', ARGV[3]) end
return {{status, epoch, writes}}
"""
_FINISH_INDEXING_SCRIPT = """
if redis.call('HGET', KEYS[1], 'status') == 'unindexed' then
    redis.call('HSET', KEYS[1], 'status', 'intact')
end
"""
_ACCEPT_SCRIPT = f"""{_READ_CLOCK}
local epoch = math.max(now, (redis.call('HGET', KEYS[1], 'epoch') or 0) + 1)
redis.call('HSET', KEYS[1], 'status', 'intact', 'epoch', epoch, 'writes', 1, 'accepted', 1)
"""
_RESET_SHARD_SCRIPT = "redis.call('DEL', KEYS[1]) redis.call('ZADD', KEYS[1], 'inf', ARGV[1])"


def compute_index_expiry(ttl_seconds: float) -> float:
    """An index entry expires before its history, so that clock skew is not mistaken for a loss."""
    return time.time() + ttl_seconds - min(ttl_seconds / 10, _MAX_EXPIRY_MARGIN_SECONDS)


class IntegrityMonitor:
    """One per model and process, so that the known revision outlives a loaded version."""

    def __init__(
        self, connection: RedisConnection, model_name: str, revision_path: Path | None
    ) -> None:
        """`revision_path` keeps the known revision across restarts."""
        self.connection = connection
        self.keys = HistoryKeys(model_name)
        self.status = UNINDEXED
        self.check_time = 0.0
        """The `time.monotonic` value of the last check."""
        self.rejected_count = 0
        """The history fetches that failed because of a loss."""
        self._next_log_time = 0.0
        self._revision_path = revision_path
        self._revision: Revision = (0, 0)
        if revision_path is not None:
            with suppress(FileNotFoundError):
                self._revision = msgspec.json.decode(revision_path.read_bytes(), type=Revision)
        self._saved_revision = self._revision
        self._revision_lock, self._refresh_lock = threading.Lock(), threading.Lock()

    def build_check_command(
        self, write_count: int = 0, initial_status: bytes = b""
    ) -> tuple[Any, ...]:
        """Pass the command's result to `apply_check_result`."""
        arguments = *self._revision, write_count, initial_status
        return "EVAL", _CHECK_SCRIPT, 1, self.keys.state, *arguments

    def apply_check_result(self, result: list[Any]) -> None:
        status, epoch, write_count = result
        with self._revision_lock:
            if status in (MISSING, REVERTED) and status != self.status:
                logger.error(
                    "Redis at %s lost user histories",
                    self.connection.address,
                    extra={"model": self.keys.model_name},
                )
            self.status, self.check_time = status, time.monotonic()
            self._revision = max(self._revision, (epoch, write_count))

    def record_rejection(self) -> HistoryLostError:
        """Count a fetch of a lost history, and return its error."""
        error = HistoryLostError(
            f"Redis at {self.connection.address} lost user histories, through a flush, an eviction "
            "or a restart; restore them with `clickodds load-history`, then accept what is still "
            "missing with POST /admin/accept-history-loss"
        )
        self.rejected_count += 1
        if time.monotonic() >= self._next_log_time:
            self._next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS
            logger.error("%s", error, extra={"model": self.keys.model_name})
        return error

    def refresh_status(self) -> None:
        """Check the state, index a store that has no index, and save the revision. Blocks."""
        with self._refresh_lock, self.connection.sync_client() as client:
            execute: Any = client.execute_command
            result = execute(*self.build_check_command())
            if result[0] == UNINDEXED:
                # An index without a state means that the state was evicted.
                has_index = any(map(client.exists, self.keys.index_shards))
                result = execute(*self.build_check_command(0, MISSING if has_index else UNINDEXED))
            if result[0] == UNINDEXED:
                for shard in self.keys.index_shards:
                    client.zadd(shard, {INDEX_SENTINEL: float("inf")})
                has_histories = self._index_histories(client)
                client.eval(_FINISH_INDEXING_SCRIPT, 1, self.keys.state)
                result = execute(*self.build_check_command(write_count=int(has_histories)))
            self.apply_check_result(result)
        self.save_revision()

    def accept_loss(self) -> None:
        """Declare the histories that Redis has now to be complete. Blocks."""
        with self._refresh_lock, self.connection.sync_client() as client:
            for shard in self.keys.index_shards:
                client.eval(_RESET_SHARD_SCRIPT, 1, shard, INDEX_SENTINEL)
            client.eval(_ACCEPT_SCRIPT, 1, self.keys.state)
            self._index_histories(client)
        logger.warning("accepted the loss of user histories", extra={"model": self.keys.model_name})
        self.refresh_status()

    def save_revision(self) -> None:
        """A store with no writes has nothing to lose, so its revision is not saved."""
        revision = self._revision
        if self._revision_path and revision[1] and revision != self._saved_revision:
            self._revision_path.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(self._revision_path, durable=True) as temporary_path:
                temporary_path.write_bytes(msgspec.json.encode(revision))
            self._saved_revision = revision

    def _index_histories(self, client: Any) -> bool:
        """Index every stored history and remove its gap marker. Return whether there is any."""
        prefix, has_histories = self.keys.history_prefix, False
        scan = client.scan_iter(f"{prefix}{'[0-9a-f]' * 16}", _SCAN_CHUNK_SIZE)
        while history_keys := list(islice(scan, _SCAN_CHUNK_SIZE)):
            has_histories, pipeline = True, client.pipeline(transaction=False)
            for key in history_keys:
                pipeline.zrem(key, GAP_MARKER)
                pipeline.pttl(key)
            for key, ttl_milliseconds in zip(history_keys, pipeline.execute()[1::2], strict=True):
                user_hash = int(key[len(prefix) :], 16)
                expiry_time = compute_index_expiry(ttl_milliseconds / 1000)
                pipeline.zadd(self.keys.get_index_shard(user_hash), {user_hash: expiry_time})
            pipeline.execute()
        return has_histories
