"""An embedding table in Redis, read through the replica's row cache."""

import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from clickodds.arrays import BoolArray, Float32Array, IdArray
from clickodds.errors import UnavailableError
from clickodds.filesystem import write_atomically
from clickodds.inference.scorer import SAMPLE_TOLERANCE
from clickodds_service.redis.layout import SLOT_GROUP_COUNT, StorageLayout
from clickodds_service.redis.model_registry import CACHE_HITS, CACHE_MISSES, RedisModelRegistry
from clickodds_service.redis.row_cache import RowCache, deduplicate_ids
from clickodds_service.redis.row_codec import RowCodec

SCORE_TOLERANCES = {"float32": SAMPLE_TOLERANCE, "float16": 2e-3}

EvalArguments = list[Any]

# ARGV: the record size, then "[key index, first byte, last byte, key index, ...]". Offsets are
# passed as strings because Redis formats Lua numbers slowly. A missing record is returned as zeros.
_GATHER_SCRIPT = b"""
local size, call, out, n = tonumber(ARGV[1]), redis.call, {}, 0
for key, first, last in string.gmatch(ARGV[2], '(%d+),(%d+),(%d+)') do
  local record = call('GETRANGE', KEYS[key + 0], first, last)
  n = n + 1
  out[n] = #record == size and record or string.rep('\\0', size)
end
return table.concat(out)
"""
# A running script blocks all other Redis clients.
_MAX_SCRIPT_ROWS, _MAX_SCRIPT_BYTES = 2048, 2**20
_TIMEOUT_SECONDS_PER_BYTE = 1e-7


class RedisEmbeddingStore:
    """Implements `EmbeddingStore`. For a delta version, `layout` is that of its snapshot."""

    def __init__(
        self, registry: RedisModelRegistry, layout: StorageLayout, cache_directory: Path
    ) -> None:
        self.tolerance = SCORE_TOLERANCES[layout.precision]
        self.is_corrupt = False
        """Set when a fetched row is missing or fails its checksum."""
        self._registry = registry
        self._counters = registry.counters.data
        self._cache_directory = cache_directory
        self._cache = RowCache(cache_directory, layout.width)
        self.set_layout(layout)

    def set_layout(self, layout: StorageLayout) -> None:
        """After a flush, a version may be republished with a different precision."""
        self._layout_and_codec = layout, RowCodec(layout)  # One attribute: an atomic swap.

    async def fetch_embeddings(self, ids: IdArray) -> tuple[Float32Array, IdArray]:
        if self._cache.is_complete:
            self._counters[CACHE_HITS] += ids.size
            return self._cache.pinned_rows, self._cache.get_positions(ids)
        unique_ids, inverse_indices = deduplicate_ids(ids)
        rows, miss_indices = self._cache.gather_rows(unique_ids)
        self._counters[CACHE_HITS] += ids.size - len(miss_indices)
        if len(miss_indices):
            self._counters[CACHE_MISSES] += len(miss_indices)
            layout, codec = self._layout_and_codec
            miss_indices, calls = self._plan_fetch(layout, unique_ids, miss_indices)
            response_bytes = 4 * layout.record_word_count * len(miss_indices)
            try:
                responses = await self._registry.connection.run_async(
                    lambda client: _execute_scripts(client, calls),
                    _TIMEOUT_SECONDS_PER_BYTE * response_bytes,
                )
                rows[miss_indices] = self._decode_and_cache(
                    codec, responses, unique_ids[miss_indices]
                )
            except UnavailableError:
                self._registry.record_error()
                raise
        return rows, inverse_indices

    def get_cached_mask(self, ids: IdArray) -> BoolArray:
        if self._cache.is_complete:
            return np.ones(len(ids), np.bool_)
        unique_ids, inverse_indices = deduplicate_ids(ids)
        is_cached = np.ones(len(unique_ids), np.bool_)
        is_cached[self._cache.gather_rows(unique_ids)[1]] = False
        return np.asarray(is_cached[inverse_indices].all(axis=1))

    def warm_up(self, ids: IdArray) -> tuple[Float32Array, IdArray]:
        if self._cache.is_complete:
            return self._cache.pinned_rows, self._cache.get_positions(ids)
        unique_ids, inverse_indices = deduplicate_ids(ids)
        rows, miss_indices = self._cache.gather_rows(unique_ids)
        layout, codec = self._layout_and_codec
        self._decode_and_cache(codec, [], unique_ids[:0])  # Loads the kernels used on a miss.
        # Saved outside the row cache, so that a worker can restart while Redis is down.
        ids_digest = uuid.uuid5(uuid.NAMESPACE_OID, unique_ids.data.hex())
        saved_rows_path = self._cache_directory / f"warm-{ids_digest}.npy"
        if saved_rows_path.exists():
            return np.load(saved_rows_path), inverse_indices
        if len(miss_indices):
            miss_indices, calls = self._plan_fetch(layout, unique_ids, miss_indices)
            with self._registry.sync_client() as client:
                rows[miss_indices] = self._decode_and_cache(
                    codec, _execute_scripts(client, calls), unique_ids[miss_indices]
                )
        with write_atomically(saved_rows_path) as temporary_path, temporary_path.open("wb") as file:
            np.save(file, rows)
        return rows, inverse_indices

    def _plan_fetch(
        self, layout: StorageLayout, unique_ids: IdArray, miss_indices: IdArray
    ) -> tuple[IdArray, list[EvalArguments]]:
        """Return `miss_indices` sorted into response order, and the script calls to make."""
        row_ids = unique_ids[miss_indices].astype(np.int64)
        if self._registry.connection.is_cluster:
            slot_groups = row_ids // layout.block_rows % SLOT_GROUP_COUNT
        else:
            slot_groups = 0 * row_ids
        order = np.argsort(slot_groups << 32 | row_ids)
        partitions = np.split(row_ids[order], np.flatnonzero(np.diff(slot_groups[order])) + 1)
        calls = [call for ids in partitions for call in _build_script_calls(layout, ids)]
        return miss_indices[order], calls

    def _decode_and_cache(
        self, codec: RowCodec, responses: list[bytes] | bytes, ids: IdArray
    ) -> Float32Array:
        data = responses if isinstance(responses, bytes) else b"".join(responses)
        rows, valid_mask = codec.decode_rows(data, ids)
        if valid_mask.all():
            self._cache.insert_rows(ids, rows)
            return rows
        self._cache.insert_rows(ids[valid_mask], rows[valid_mask])
        self.is_corrupt = True
        version = self._layout_and_codec[0].version
        raise UnavailableError(
            f"embedding rows of version {version} are missing or corrupt in Redis; publish it again"
        )


def _build_script_calls(
    layout: StorageLayout, row_ids: NDArray[np.int64]
) -> Iterator[EvalArguments]:
    """`row_ids` must be sorted and, in a cluster, belong to one slot group."""
    record_bytes, block_keys = 4 * layout.record_word_count, layout.block_keys
    rows_per_call = max(1, min(_MAX_SCRIPT_ROWS, _MAX_SCRIPT_BYTES // record_bytes))
    for start in range(0, len(row_ids), rows_per_call):
        blocks, row_offsets = np.divmod(row_ids[start : start + rows_per_call], layout.block_rows)
        is_new_block = np.ones(len(blocks), np.bool_)
        is_new_block[1:] = blocks[1:] != blocks[:-1]
        ranges = np.empty((len(blocks), 3), np.int64)
        ranges[:, 0], ranges[:, 1] = is_new_block.cumsum(), row_offsets * record_bytes
        ranges[:, 2] = ranges[:, 1] + (record_bytes - 1)
        keys = [block_keys[block] for block in blocks[is_new_block].tolist()]
        encoded_ranges = msgspec.json.encode(ranges.ravel().tolist())
        yield [_GATHER_SCRIPT, len(keys), *keys, record_bytes, encoded_ranges]


def _execute_scripts(client: Any, calls: list[EvalArguments]) -> Any:
    """Make all calls in one round trip. With an asynchronous client, await the result."""
    if len(calls) == 1:
        return client.eval(*calls[0])
    pipeline = client.pipeline(transaction=False)
    for arguments in calls:
        pipeline.execute_command("EVAL", *arguments)
    return pipeline.execute()
