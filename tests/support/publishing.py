"""Publishing to Redis and reading back in the test process, which is faster than a server."""

import asyncio
import tempfile
from contextlib import ExitStack
from pathlib import Path

from clickodds_service.redis.connection import RedisConnection
from clickodds_service.redis.model_registry import RedisModelRegistry
from clickodds_service.repository.bundles.cache import BundleCache
from clickodds_service.repository.factory import create_redis_storage
from clickodds_service.rollout.publishing import PublishOptions, publish_version


def publish_model(model_directory, url, **options):
    return publish_version(model_directory, url, PublishOptions(**options), lambda message: None)


class RedisModelReader(ExitStack):
    """Reads one model as a Redis-only replica does."""

    def __init__(self, url, name="ctr", cache_bytes=4096, timeout_seconds=2):
        super().__init__()
        self.runtime_directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.connection = RedisConnection(url, timeout_seconds)
        self.run = self.enter_context(asyncio.Runner()).run
        self.callback(self.connection.close)
        self.callback(lambda: self.run(self.connection.aclose()))
        self.registry = RedisModelRegistry(self.connection, name, self.runtime_directory)
        self.storage = create_redis_storage(self.registry, cache_bytes)

    def open_embedding_store(self, version):
        bundle = BundleCache(self.storage.bundles, self.runtime_directory).acquire_bundle(version)
        return self.storage.bundles.open_embedding_store(bundle)

    def fetch_embeddings(self, embedding_store, ids):
        rows, indices = self.run(embedding_store.fetch_embeddings(ids))
        return rows[indices]
