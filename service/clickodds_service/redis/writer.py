"""Writing versions to Redis and deleting their keys, under a per-model lock.

A version is listed only while all its keys exist. While it is being written or deleted, its layout
is in the `pending` hash, so the next writer can clean up after a writer that crashed.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from redis.exceptions import LockError, OutOfMemoryError

from clickodds.artifacts.bundle import Bundle
from clickodds.errors import BundleError, ConflictError, UnavailableError
from clickodds_service.redis.layout import CHUNK_BYTES, StorageLayout
from clickodds_service.redis.model_registry import MODEL_NAMES_KEY, RedisModelRegistry
from clickodds_service.redis.row_codec import RowCodec
from clickodds_service.throttling import throttle_iteration

_LOCK_TTL_SECONDS = 3
_LOCK_POLL_SECONDS = 0.05

# KEYS: versions, pending, damaged. ARGV: the version, its layout.
_COMMIT_SCRIPT = """
if redis.call('HDEL', KEYS[2], ARGV[2]) == 0 then return 0 end
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
redis.call('SREM', KEYS[3], ARGV[1])
return 1
"""


def _iterate_key_values(
    layout: StorageLayout, bundle: Bundle, skipped_keys: Collection[bytes]
) -> Iterator[tuple[bytes, bytes | memoryview]]:
    for file_name in layout.files:
        with (bundle.path / file_name).open("rb") as file:
            for chunk_index, key in enumerate(layout.get_chunk_keys(file_name)):
                if key not in skipped_keys:
                    file.seek(chunk_index * CHUNK_BYTES)
                    yield key, file.read(CHUNK_BYTES)
    if not layout.rows:
        return
    embedding_table, codec = bundle.load_embedding_table(), RowCodec(layout)
    for block_index, key in enumerate(layout.block_keys):
        if key not in skipped_keys:
            start = block_index * layout.block_rows
            yield key, codec.encode_rows(embedding_table[start : start + layout.block_rows], start)


class VersionWriter:
    """Holds the model's writer lock. Create one with `open_writer`."""

    def __init__(self, registry: RedisModelRegistry, client: Any, lock: Any) -> None:
        self._registry = registry
        self._client = client
        self._lock = lock

    def write_version(
        self, layout: StorageLayout, bundle: Bundle, *, only_missing: bool = False
    ) -> None:
        """`bundle` must be a private, verified copy: every row read gets a valid checksum."""
        client, get_key, layout_json = (
            self._client,
            self._registry.get_key,
            layout.model_dump_json(),
        )
        self.delete_orphaned_keys(excluded_layout=layout)
        client.hset(get_key("pending"), layout_json, "")
        existing_keys = {key for key in layout.keys if only_missing and client.exists(key)}
        for key, value in throttle_iteration(_iterate_key_values(layout, bundle, existing_keys)):
            self._lock.reacquire()
            client.set(key, value)
        self._lock.reacquire()
        metadata_keys = get_key("versions"), get_key("pending"), get_key("damaged")
        if client.exists(*layout.keys) < len(layout.keys) or not client.eval(
            _COMMIT_SCRIPT, 3, *metadata_keys, layout.version, layout_json
        ):
            raise UnavailableError(
                f"Redis lost keys of version {layout.version} during the write; "
                "its maxmemory may be too small"
            )
        client.sadd(MODEL_NAMES_KEY, self._registry.name)

    def delete_orphaned_keys(self, excluded_layout: StorageLayout | None = None) -> None:
        """Delete the keys of pending layouts: incomplete writes and unlisted versions."""
        pending_key = self._registry.get_key("pending")
        for layout_json in self._client.hkeys(pending_key):
            with suppress(BundleError):  # A newer format is left to the release that wrote it.
                layout = StorageLayout.parse(layout_json)
                if layout is None or layout == excluded_layout:
                    continue
                # A version is both listed and pending if a writer crashed while repairing it.
                listed_layout = self._registry.read_layout(layout.version)
                listed_keys = listed_layout.keys if listed_layout else []
                if orphaned_keys := set(layout.keys) - set(listed_keys):
                    self._lock.reacquire()
                    self._client.unlink(*orphaned_keys)
                self._client.hdel(pending_key, layout_json)


@contextmanager
def open_writer(registry: RedisModelRegistry, timeout_seconds: float) -> Iterator[VersionWriter]:
    """Acquire the writer lock, or raise ConflictError after `timeout_seconds`."""
    with registry.sync_client() as client:
        lock = client.lock(registry.get_key("writer"), _LOCK_TTL_SECONDS, _LOCK_POLL_SECONDS)
        if not lock.acquire(blocking_timeout=timeout_seconds):
            raise ConflictError(
                f"another process holds the writer lock of model {registry.name!r}; retry later"
            )
        writer = VersionWriter(registry, client, lock)
        try:
            yield writer
        except LockError:
            raise UnavailableError(
                "the writer lock was lost because Redis stalled, was flushed or reached its "
                "maxmemory; retry the write"
            ) from None
        except (OutOfMemoryError, UnavailableError):
            with suppress(LockError):
                writer.delete_orphaned_keys()  # A partial version must not keep Redis full.
            raise
        finally:
            with suppress(LockError):
                lock.release()
