"""Writing a delta version to Redis together with the ancestors that it depends on."""

import tempfile
from pathlib import Path

from clickodds.artifacts.bundle import Bundle
from clickodds.artifacts.delta import read_chain
from clickodds.artifacts.manifest import Manifest
from clickodds_service.redis.layout import Precision, StorageLayout
from clickodds_service.redis.model_registry import RedisModelRegistry
from clickodds_service.redis.writer import VersionWriter
from clickodds_service.repository.interfaces import BundleRepository


def is_published(registry: RedisModelRegistry, version: str) -> bool:
    """Whether `version` is listed, has all of its own keys and is not reported corrupt."""
    layout = registry.read_layout(version)
    return bool(
        layout and registry.has_all_keys(layout) and not registry.is_reported_corrupt(version)
    )


def is_chain_published(registry: RedisModelRegistry, manifest: Manifest) -> bool:
    """Check both ends of the chain. A replica that finds a gap reports the last version corrupt."""
    versions = {manifest.version, manifest.snapshot}
    return all(is_published(registry, each) for each in versions) and registry.is_model_listed()


def write_chain(
    source: BundleRepository,
    manifest: Manifest,
    registry: RedisModelRegistry,
    writer: VersionWriter,
    precision: Precision,
) -> None:
    """Write each version of the chain that is missing or corrupt in Redis, oldest first."""
    for each in read_chain(manifest, source.read_manifest):
        if not is_published(registry, each.version) or each is manifest:
            with tempfile.TemporaryDirectory() as directory:
                source.fetch_bundle(each.version, Path(directory))
                bundle = Bundle(Path(directory), each, memory_mapped=True)
                layout = StorageLayout.from_bundle(registry.name, bundle, precision)
                writer.write_version(layout, bundle)
