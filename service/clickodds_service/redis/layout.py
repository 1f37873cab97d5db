"""The mapping of a published version to Redis keys.

Stored data depends on everything here. To change it, add a format and keep reading the old ones.
"""

import json
from functools import cached_property
from typing import Literal, Self

import pydantic

from clickodds.artifacts.bundle import EMBEDDING_TABLE_FILE, Bundle
from clickodds.artifacts.versions import MANIFEST_FILE
from clickodds.errors import BundleError
from clickodds.schema.base import FrozenModel

LAYOUT_FORMAT = 2
"""Format 2 is used only for delta versions, so older replicas can read all other versions."""
Precision = Literal["float32", "float16"]

# Keys with the same hash tag share a cluster slot, so one script can read them all. Each tag hashes
# to the middle of a sixteenth of the slots, in an order that spreads even a few blocks over nodes.
_HASH_TAGS = (113, 2, 218, 48, 112, 34, 219, 223, 265, 35, 72, 222, 264, 3, 73, 49)
SLOT_GROUP_COUNT = len(_HASH_TAGS)
# Redis adds a header to each value and rounds the allocation up, so a size just under a power of
# two wastes no memory.
_VALUE_HEADER_BYTES = 64
CHUNK_BYTES = 2**18 - _VALUE_HEADER_BYTES


def _count_record_words(embedding_dim: int, precision: Precision) -> int:
    return (embedding_dim if precision == "float32" else (embedding_dim + 1) // 2) + 1


class StorageLayout(FrozenModel):
    """Stored as JSON, so the field names are part of the format."""

    format: int = 1
    model: str
    version: str
    precision: Precision
    rows: pydantic.NonNegativeInt
    """The row count of the embedding table, or 0 for a delta version that stores no table."""
    width: pydantic.PositiveInt
    """The embedding dimension."""
    block_rows: pydantic.PositiveInt
    """The number of consecutive rows in one Redis value."""
    files: dict[str, int]
    """The size in bytes of each bundle file except the embedding table."""

    @classmethod
    def from_bundle(cls, model_name: str, bundle: Bundle, precision: Precision) -> Self:
        manifest, table = bundle.manifest, bundle.manifest.table
        record_bytes = 4 * _count_record_words(table.width, precision)
        exponent = (table.rows * record_bytes // (2 * SLOT_GROUP_COUNT)).bit_length()
        block_bytes = 2 ** min(max(exponent, 12), 20) - _VALUE_HEADER_BYTES
        file_sizes = {
            name: file.size
            for name, file in manifest.stored_files.items()
            if name != EMBEDDING_TABLE_FILE
        }
        return cls(
            format=1 if manifest.delta is None else LAYOUT_FORMAT,
            model=model_name,
            version=manifest.version,
            precision=precision,
            rows=table.rows if EMBEDDING_TABLE_FILE in manifest.files else 0,
            width=table.width,
            block_rows=max(1, block_bytes // record_bytes),
            files={MANIFEST_FILE: (bundle.path / MANIFEST_FILE).stat().st_size} | file_sizes,
        )

    @classmethod
    def parse(cls, text: bytes) -> Self | None:
        """Return None for corrupt JSON, which republishing replaces.

        Raises:
            BundleError: If the layout has a newer format.
        """
        try:
            if (stored_format := json.loads(text)["format"]) > LAYOUT_FORMAT:
                raise BundleError(
                    f"a version was published in Redis format {stored_format}, but this release "
                    f"supports up to {LAYOUT_FORMAT}; upgrade clickodds"
                )
            return cls.model_validate_json(text)
        except (ValueError, KeyError, TypeError):
            return None

    @property
    def record_word_count(self) -> int:
        """The size of a stored row in 32-bit words: its values, followed by a checksum."""
        return _count_record_words(self.width, self.precision)

    @cached_property
    def block_keys(self) -> list[bytes]:
        """The keys of the embedding table. Block n is in slot group n % SLOT_GROUP_COUNT."""
        return self._build_keys(self.precision, -(-self.rows // self.block_rows))

    def get_chunk_keys(self, file_name: str) -> list[bytes]:
        return self._build_keys(file_name, -(-self.files[file_name] // CHUNK_BYTES))

    @cached_property
    def keys(self) -> list[bytes]:
        return [key for name in self.files for key in self.get_chunk_keys(name)] + self.block_keys

    def _build_keys(self, name: str, key_count: int) -> list[bytes]:
        prefix = f"clickodds:{self.model}:{self.version}"
        return [
            f"{prefix}:{{{_HASH_TAGS[index % SLOT_GROUP_COUNT]}}}:{name}:{index}".encode()
            for index in range(key_count)
        ]
