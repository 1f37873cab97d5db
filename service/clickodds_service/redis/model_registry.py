"""The metadata keys of one model in Redis, and the versions that they list.

The metadata keys share a cluster slot, so a script can update several of them atomically.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from clickodds.artifacts.versions import is_version_name
from clickodds.errors import UnavailableError
from clickodds_service.observability.counters import build_series, create_counters
from clickodds_service.redis.connection import RedisConnection
from clickodds_service.redis.layout import StorageLayout

MODEL_NAMES_KEY = "clickodds:models"
MetadataKey = Literal[
    "versions",
    "pending",
    "damaged",
    "rollout",
    "learning",
    "workers",
    "writer",
    "erasures",
    "erasure-cursors",
]

_COUNTER_NAMES = ("cache_hits_total", "cache_misses_total", "redis_errors_total")
CACHE_HITS, CACHE_MISSES, REDIS_ERRORS = range(len(_COUNTER_NAMES))


class RedisModelRegistry:
    def __init__(self, connection: RedisConnection, name: str, runtime_directory: Path) -> None:
        self.connection = connection
        self.name = name
        self.counters = create_counters(
            runtime_directory / "counters",
            [build_series(counter_name, model=name) for counter_name in _COUNTER_NAMES],
        )
        """Only the event loop increments CACHE_HITS and CACHE_MISSES, so they need no lock."""
        self._error_counter_lock = threading.Lock()

    def get_key(self, suffix: MetadataKey) -> str:
        return f"clickodds:{{{self.name}}}:{suffix}"

    def record_error(self) -> None:
        with self._error_counter_lock:
            self.counters[REDIS_ERRORS] += 1

    @contextmanager
    def sync_client(self) -> Iterator[Any]:
        """Yield the blocking client, and count its errors in this model's metrics."""
        try:
            with self.connection.sync_client() as client:
                yield client
        except UnavailableError:
            self.record_error()
            raise

    def list_versions(self) -> list[str]:
        """Return the published versions, oldest first."""
        with self.sync_client() as client:
            names = [name.decode("latin-1") for name in client.hkeys(self.get_key("versions"))]
        return sorted(filter(is_version_name, names))

    def read_layout(self, version: str) -> StorageLayout | None:
        """Return None if `version` is not published or its layout is corrupt."""
        with self.sync_client() as client:
            text = client.hget(self.get_key("versions"), version)
        return None if text is None else StorageLayout.parse(text)

    def has_all_keys(self, layout: StorageLayout) -> bool:
        with self.sync_client() as client:
            return bool(client.exists(*layout.keys) == len(layout.keys))

    def is_model_listed(self) -> bool:
        with self.sync_client() as client:
            return bool(client.sismember(MODEL_NAMES_KEY, self.name))

    def report_corruption(self, version: str) -> None:
        """Mark `version` to be rewritten by a replica that has its bundle. Best effort."""
        with suppress(UnavailableError), self.sync_client() as client:
            client.sadd(self.get_key("damaged"), version)

    def is_reported_corrupt(self, version: str) -> bool:
        with self.sync_client() as client:
            return bool(client.sismember(self.get_key("damaged"), version))


def list_published_models(connection: RedisConnection) -> list[str]:
    with connection.sync_client() as client:
        return sorted(name.decode("latin-1") for name in client.sscan_iter(MODEL_NAMES_KEY))
