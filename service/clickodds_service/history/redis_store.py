"""A `HistoryStore` in Redis: one lexicographically ordered sorted set per user."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import Any

import redis.asyncio

from clickodds_service.history.event_merging import merge_duplicates, merge_events
from clickodds_service.history.redis_integrity import (
    INTACT,
    REVERTED,
    UNINDEXED,
    IntegrityMonitor,
    compute_index_expiry,
)
from clickodds_service.history.redis_keys import GAP_MARKER, INDEX_SENTINEL
from clickodds_service.history.store import (
    EVENT_ID_BYTES,
    EncodedEvent,
    EventsByUser,
    HistoryKey,
    RetentionPolicy,
    encode_event_id,
)

_GAP_MARKER_LITERAL = "".join(f"\\{byte:03}" for byte in GAP_MARKER)
# KEYS: the user's set. ARGV: the maximum event count, the TTL in milliseconds, the mode, and for
# each event the stored version that it replaces (or '') and the event. Returns the number of new
# events, then each stored version that was not expected and its unwritten event.
# Byte 255 never occurs in UTF-8 JSON, so it bounds the range of members that have one event id.
_UPSERT_SCRIPT = f"""
if ARGV[3] == 'restore' then
    redis.call('ZREM', KEYS[1], '{_GAP_MARKER_LITERAL}')
elseif ARGV[3] == 'expect' and redis.call('EXISTS', KEYS[1]) == 0 then
    redis.call('ZADD', KEYS[1], 0, '{_GAP_MARKER_LITERAL}')
end
local result = {{0}}
for index = 4, #ARGV, 2 do
    local event = ARGV[index + 1]
    local id = string.sub(event, 1, {EVENT_ID_BYTES})
    local stored = redis.call('ZRANGEBYLEX', KEYS[1], '[' .. id, '(' .. id .. '\\255')[1]
    if not stored then
        redis.call('ZADD', KEYS[1], 0, event)
        result[1] = result[1] + 1
    elseif stored ~= event and stored == ARGV[index] then
        redis.call('ZADD', KEYS[1], 0, event)
        redis.call('ZREM', KEYS[1], stored)
    elseif stored ~= event then
        table.insert(result, stored)
        table.insert(result, event)
    end
end
redis.call('ZREMRANGEBYRANK', KEYS[1], 0, -1 - ARGV[1])
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return result
"""
_DELETE_SCRIPT = f"""
redis.call('ZREM', KEYS[1], '{_GAP_MARKER_LITERAL}')
local count = redis.call('ZCARD', KEYS[1])
redis.call('DEL', KEYS[1])
return count
"""
# Small enough to block neither Redis nor the event loop for long.
_EVENT_CHUNK_SIZE, _USER_CHUNK_SIZE, _COMMAND_CHUNK_SIZE = 500, 512, 64
_EXTRA_WRITE_TIMEOUT_SECONDS = 1
_MAX_STATUS_AGE_SECONDS = 0.05
"""Shorter than a restart of Redis, so that no request reads a reverted history."""

_Command = tuple[Any, ...]
_Upsert = tuple[int, list[EncodedEvent]]
"""A user's hash, and pairs of the expected stored version and the event."""


class RedisHistoryStore:
    def __init__(self, monitor: IntegrityMonitor, retention: RetentionPolicy) -> None:
        self._monitor, self._keys, self._retention = monitor, monitor.keys, retention

    async def add_events(self, events_by_user: EventsByUser, *, restores: bool = False) -> int:
        inserted_count, users = 0, iter(events_by_user)
        while user_chunk := list(islice(users, _USER_CHUNK_SIZE)):
            # A user is indexed only after a write, so an indexed user's history must exist.
            expected_users = await self._find_expected_users(user_chunk)
            modes = dict.fromkeys(user_chunk, "append") | dict.fromkeys(expected_users, "expect")
            upserts = []
            for user in user_chunk:
                events = merge_duplicates(events_by_user[user])
                for start in range(0, len(events), _EVENT_CHUNK_SIZE):
                    event_chunk = events[start : start + _EVENT_CHUNK_SIZE]
                    upserts.append((user, [each for event in event_chunk for each in (b"", event)]))
            expiry_time = compute_index_expiry(self._retention.ttl_seconds)
            inserted_count += await self._upsert_events(
                upserts, dict.fromkeys(modes, "restore") if restores else modes
            )
            await self._index_users({user for user, _ in upserts}, expiry_time)
        return inserted_count

    async def fetch_recent_events(self, keys: Sequence[HistoryKey], limit: int) -> list[bytes]:
        commands = []
        for user_hash, end_timestamp in keys:
            upper_bound = b"(" + encode_event_id(end_timestamp)
            key = self._keys.get_history(user_hash)
            commands.append(("ZREVRANGEBYLEX", key, upper_bound, "-", "LIMIT", 0, limit))
        histories = await self._execute_commands(commands)
        await self._reject_lost_histories(keys, histories)
        return [event[EVENT_ID_BYTES:] for user_events in histories for event in user_events]

    async def delete_history(self, user_hash: int) -> int:
        await self._execute_commands([("ZREM", self._keys.get_index_shard(user_hash), user_hash)])
        command = ("EVAL", _DELETE_SCRIPT, 1, self._keys.get_history(user_hash))
        [deleted_count] = await self._execute_commands([command])
        if deleted_count:  # Counted as a write, so that a restart that undoes it is detected.
            await self._index_users((), expiry_time=0)
        return int(deleted_count)

    async def _reject_lost_histories(
        self, keys: Sequence[HistoryKey], histories: list[list[bytes]]
    ) -> None:
        """A history that has events usually needs no further call to Redis."""
        monitor = self._monitor
        is_lost = any(events[-1] == GAP_MARKER for events in histories if events)
        users = {user for (user, _), events in zip(keys, histories, strict=True) if not events}
        is_stale = time.monotonic() - monitor.check_time > _MAX_STATUS_AGE_SECONDS
        if users or is_stale or monitor.status == REVERTED:
            expected_users = await self._find_expected_users(users)
            commands = [("EXISTS", self._keys.get_history(user)) for user in expected_users]
            is_lost = is_lost or not all(await self._execute_commands(commands))
        if is_lost or monitor.status == REVERTED:
            raise monitor.record_rejection()

    async def _find_expected_users(self, users: Iterable[int]) -> list[int]:
        """Update the store's status, and return the users who have or may have had a history."""
        users_by_shard = self._group_by_shard(users)
        commands = [("ZMSCORE", key, INDEX_SENTINEL, *each) for key, each in users_by_shard.items()]
        was_indexed = self._monitor.status != UNINDEXED
        check_result, *shard_scores = await self._execute_commands(
            [self._monitor.build_check_command(), *commands]
        )
        if check_result[0] == UNINDEXED or not was_indexed:
            await asyncio.to_thread(self._monitor.refresh_status)
            shard_scores = await self._execute_commands(commands)
        else:
            self._monitor.apply_check_result(check_result)
        now, is_intact = time.time(), self._monitor.status == INTACT
        return [
            user
            for shard_users, scores in zip(users_by_shard.values(), shard_scores, strict=True)
            for user, expiry_time in zip(shard_users, scores[1:], strict=True)
            if not (is_intact and scores[0]) or (expiry_time or 0) > now
        ]

    async def _upsert_events(self, upserts: list[_Upsert], modes: dict[int, str]) -> int:
        """Compare and set: an event that differs from its stored version is merged and retried."""
        retention = self._retention.max_events, math.ceil(1000 * self._retention.ttl_seconds)
        inserted_count = 0
        while upserts:
            chunk, upserts = upserts[:_COMMAND_CHUNK_SIZE], upserts[_COMMAND_CHUNK_SIZE:]
            commands = [
                (
                    "EVAL",
                    _UPSERT_SCRIPT,
                    1,
                    self._keys.get_history(user),
                    *retention,
                    modes[user],
                    *pairs,
                )
                for user, pairs in chunk
            ]
            results = await self._execute_commands(commands, _EXTRA_WRITE_TIMEOUT_SECONDS)
            for (user, _), (new_count, *conflicts) in zip(chunk, results, strict=True):
                inserted_count += new_count
                if conflicts:
                    conflicts[1::2] = map(merge_events, conflicts[::2], conflicts[1::2])
                    upserts.append((user, conflicts))
        return inserted_count

    async def _index_users(self, users: Collection[int], expiry_time: float) -> None:
        commands = [self._monitor.build_check_command(write_count=1)]
        for key, shard_users in self._group_by_shard(users).items():
            entries = (each for user in shard_users for each in (expiry_time, user))
            commands += [("ZADD", key, *entries), ("ZREMRANGEBYSCORE", key, "-inf", time.time())]
        results = await self._execute_commands(commands, _EXTRA_WRITE_TIMEOUT_SECONDS)
        self._monitor.apply_check_result(results[0])

    def _group_by_shard(self, users: Iterable[int]) -> dict[str, list[int]]:
        users_by_shard = defaultdict(list)
        for user in users:
            users_by_shard[self._keys.get_index_shard(user)].append(user)
        return users_by_shard

    async def _execute_commands(
        self, commands: Sequence[_Command], extra_timeout_seconds: float = 0
    ) -> list[Any]:
        async def send_commands(client: redis.asyncio.Redis) -> list[Any]:
            if len(commands) == 1:
                return [await client.execute_command(*commands[0])]  # type: ignore[no-untyped-call]
            pipeline = client.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            return await pipeline.execute()

        if not commands:
            return []
        return await self._monitor.connection.run_async(send_commands, extra_timeout_seconds)
