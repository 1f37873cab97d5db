"""An `OutcomeStore` in Redis Streams. Each operation is one script, and therefore atomic.

A stream entry holds only its payload's size. The payload is in a hash, because a stream entry is
immutable and an erasure must rewrite it. All keys share the model's hash tag.
"""

from collections.abc import Sequence
from typing import Any

from clickodds_service.outcomes.stores.interface import (
    READ_BATCH_BYTES,
    READ_BATCH_ENTRY_COUNT,
    Entry,
    Stream,
    StreamExtent,
    get_time_id,
)
from clickodds_service.redis.connection import RedisConnection

# KEYS: the hash of named values, then a stream and its payloads, and optionally a second pair.
_FUNCTIONS = f"""
local values = KEYS[1]
local function get_size(stream)
    return tonumber(redis.call('HGET', values, stream .. ':size') or 0)
end
local function get_first_id(stream)
    local entry = redis.call('XRANGE', stream, '-', '+', 'COUNT', 1)[1]
    return entry and string.sub(entry[1], 1, -3)
end
local function append_entry(stream, payloads, time_id, payload)
    local last_id = redis.call('HGET', values, stream .. ':last') or 0
    local id = string.format('%.0f', math.max(last_id + 1, tonumber(time_id)))
    redis.call('XADD', stream, id .. '-0', 'size', #payload)
    redis.call('HSET', payloads, id, payload)
    redis.call('HSET', values, stream .. ':last', id)
    redis.call('HINCRBY', values, stream .. ':size', #payload)
    return tonumber(id)
end
local function delete_entry(stream, payloads, id)
    local size = redis.call('HSTRLEN', payloads, id)
    redis.call('HSET', values, stream .. ':size', get_size(stream) - size)
    redis.call('HDEL', payloads, id)
    redis.call('XDEL', stream, id .. '-0')
end
local function select_entries(entries)
    local ids, size = {{}}, 0
    for _, entry in ipairs(entries) do
        if size >= {READ_BATCH_BYTES} then break end
        table.insert(ids, string.sub(entry[1], 1, -3))
        size = size + (entry[2] and entry[2][2] or 0)
    end
    return ids
end
local function swap_value(name, previous, value)
    if previous and previous ~= (redis.call('HGET', values, name) or '') then return false end
    redis.call('HSET', values, name, value)
    return true
end
"""
_APPEND = """
local max_bytes, drops_oldest = tonumber(ARGV[2]), ARGV[3] == '1'
if not drops_oldest and get_size(KEYS[2]) >= max_bytes then return 0 end
for index = 4, #ARGV do
    append_entry(KEYS[2], KEYS[3], ARGV[1], ARGV[index])
    while drops_oldest and get_size(KEYS[2]) > max_bytes and redis.call('XLEN', KEYS[2]) > 1 do
        delete_entry(KEYS[2], KEYS[3], get_first_id(KEYS[2]))
    end
end
return 1
"""
_LIST_IDS = "return select_entries(redis.call('XRANGE', KEYS[2], ARGV[1], '+', 'COUNT', ARGV[2]))"
# One consumer name serves every lease holder, so a successor inherits the pending entries.
_CLAIM_IDS = """
if redis.call('XLEN', KEYS[2]) == 0 then return {} end
redis.pcall('XGROUP', 'CREATE', KEYS[2], 'join', 0)
local function read_group(id)
    return redis.call(
        'XREADGROUP', 'GROUP', 'join', 'active', 'COUNT', ARGV[1], 'STREAMS', KEYS[2], id)
end
read_group('>')
return select_entries(read_group(0)[1][2])
"""
_COMMIT = """
if not swap_value('checkpoint', ARGV[2], ARGV[3]) then return false end
for index = 5, #ARGV do
    redis.call('XACK', KEYS[4], 'join', ARGV[index] .. '-0')
    delete_entry(KEYS[4], KEYS[5], ARGV[index])
end
return append_entry(KEYS[2], KEYS[3], ARGV[1], ARGV[4])
"""
_REPLACE = """
if redis.call('HGET', KEYS[3], ARGV[1]) ~= ARGV[2] then return end
redis.call('HSET', KEYS[3], ARGV[1], ARGV[3])
redis.call('HINCRBY', values, KEYS[2] .. ':size', #ARGV[3] - #ARGV[2])
"""
_TRIM = """
local entries = redis.call('XRANGE', KEYS[2], '-', ARGV[1], 'COUNT', ARGV[2])
for _, entry in ipairs(entries) do delete_entry(KEYS[2], KEYS[3], string.sub(entry[1], 1, -3)) end
return #entries
"""
_GET_EXTENT = "return {tonumber(get_first_id(KEYS[2]) or 0), get_size(KEYS[2])}"
_SWAP_VALUE = "return swap_value(ARGV[1], ARGV[3], ARGV[2])"
_RENEW_LEASE = """
if (redis.call('GET', KEYS[1]) or ARGV[1]) ~= ARGV[1] then return 0 end
if ARGV[2] == '0' then redis.call('DEL', KEYS[1])
else redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2]) end
return 1
"""


class RedisOutcomeStore:
    def __init__(self, connection: RedisConnection, model_name: str) -> None:
        self._connection = connection
        self._prefix = f"clickodds:{{{model_name}}}:join"

    def append_entries(self, stream: Stream, payloads: Sequence[bytes], max_bytes: int) -> bool:
        arguments = (get_time_id(), max_bytes, int(stream == "scored"), *payloads)
        return bool(self._run_script(_APPEND, [stream], *arguments))

    def read_entries(self, stream: Stream, after_id: int) -> list[Entry]:
        ids = self._run_script(_LIST_IDS, [stream], after_id + 1, READ_BATCH_ENTRY_COUNT)
        return self._fetch_payloads(stream, ids)

    def claim_outcomes(self) -> list[Entry]:
        ids = self._run_script(_CLAIM_IDS, ["outcomes"], READ_BATCH_ENTRY_COUNT)
        return self._fetch_payloads("outcomes", ids)

    def commit_join(
        self, previous: bytes, checkpoint: bytes, payload: bytes, outcome_ids: Sequence[int]
    ) -> int | None:
        arguments = (get_time_id(), previous, checkpoint, payload, *outcome_ids)
        entry_id: int | None = self._run_script(_COMMIT, ["joined", "outcomes"], *arguments)
        return entry_id

    def replace_payload(self, stream: Stream, entry: Entry, payload: bytes) -> None:
        self._run_script(_REPLACE, [stream], *entry, payload)

    def purge_deleted_data(self) -> None:
        """Redis rewrites its append-only file on its own schedule."""

    def trim_stream(self, stream: Stream, before_id: int) -> None:
        count = READ_BATCH_ENTRY_COUNT
        while self._run_script(_TRIM, [stream], max(before_id - 1, 0), count) == count:
            pass

    def get_extent(self, stream: Stream) -> StreamExtent:
        return StreamExtent(*self._run_script(_GET_EXTENT, [stream]))

    def read_value(self, name: str) -> bytes:
        with self._connection.sync_client() as client:
            value: Any = client.hget(f"{self._prefix}:values", name)
        return bytes(value or b"")

    def swap_value(self, name: str, previous: bytes | None, value: bytes) -> bool:
        condition = () if previous is None else (previous,)
        return bool(self._run_script(_SWAP_VALUE, [], name, value, *condition))

    def renew_lease(self, name: str, owner: str, seconds: float) -> bool:
        with self._connection.sync_client() as client:
            key = f"{self._prefix}:lease:{name}"
            return bool(client.eval(_RENEW_LEASE, 1, key, owner, round(1000 * seconds)))

    def _fetch_payloads(self, stream: Stream, ids: list[bytes]) -> list[Entry]:
        """Payloads bypass Lua, which would copy them. An entry may be trimmed in between."""
        if not ids:
            return []
        with self._connection.sync_client() as client:
            payloads: Any = client.hmget(f"{self._prefix}:{stream}:payloads", ids)
        pairs = zip(map(int, ids), payloads, strict=True)
        return [Entry(entry_id, payload) for entry_id, payload in pairs if payload is not None]

    def _run_script(self, script: str, streams: Sequence[Stream], *arguments: Any) -> Any:
        keys = [f"{self._prefix}:values"]
        for stream in streams:
            keys += [f"{self._prefix}:{stream}", f"{self._prefix}:{stream}:payloads"]
        with self._connection.sync_client() as client:
            return client.eval(_FUNCTIONS + script, len(keys), *keys, *arguments)
