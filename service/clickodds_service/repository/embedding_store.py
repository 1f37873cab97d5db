"""The interface for embedding lookups, and its implementation for a local table."""

from pathlib import Path
from typing import Protocol

import numpy as np

from clickodds.arrays import BoolArray, Float32Array, IdArray
from clickodds.artifacts.bundle import EMBEDDING_TABLE_FILE
from clickodds.inference.scorer import SAMPLE_TOLERANCE
from clickodds_service.row_file import RowFile


class EmbeddingStore(Protocol):
    tolerance: float
    """The maximum absolute score error that the storage precision may cause."""

    async def fetch_embeddings(self, ids: IdArray) -> tuple[Float32Array, IdArray]:
        """Return a table that contains the rows of `ids`, and the index of each id in that table.

        Index 0 remains padding. Both arrays stay valid while the caller references them.

        Raises:
            UnavailableError: If a remote fetch fails.
        """

    def get_cached_mask(self, ids: IdArray) -> BoolArray:
        """For each row of `ids`, [row_count, slot_count], whether it needs no remote fetch."""

    def warm_up(self, ids: IdArray) -> tuple[Float32Array, IdArray]:
        """A blocking `fetch_embeddings` that also loads kernels. Call it off the event loop."""


def open_table_file(directory: Path, embedding_dim: int) -> RowFile:
    path = directory / EMBEDDING_TABLE_FILE
    return RowFile(path, embedding_dim, header_bytes=np.load(path, mmap_mode="r").offset)


class LocalEmbeddingStore:
    tolerance = SAMPLE_TOLERANCE

    def __init__(self, embedding_table: Float32Array, row_map: IdArray | None = None) -> None:
        """`row_map` has each id's index in `embedding_table`, if that is not the id itself."""
        self._embedding_table = embedding_table
        self._row_map = row_map

    async def fetch_embeddings(self, ids: IdArray) -> tuple[Float32Array, IdArray]:
        return self._embedding_table, ids if self._row_map is None else self._row_map.take(ids)

    def get_cached_mask(self, ids: IdArray) -> BoolArray:
        return np.ones(len(ids), np.bool_)

    def warm_up(self, ids: IdArray) -> tuple[Float32Array, IdArray]:
        return self._embedding_table, ids if self._row_map is None else self._row_map.take(ids)
