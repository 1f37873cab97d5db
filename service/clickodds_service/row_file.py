"""Copy-on-write storage of embedding rows, shared by a replica's workers and versions.

A row file starts as one version's table, in id order. A delta version hard-links it, writes its
changed rows to positions that no cached version references, and stores a row map from id to
position. No row that a version can read is ever overwritten, so requests need no lock.
"""

import mmap
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from clickodds.arrays import Float32Array, IdArray

ROW_MAP_FILE = "row-map.npy"
REMOTE_POSITION = -1
"""In a row map: the row is not in the file, and is unchanged since the version's snapshot."""
_GROWTH_DIVISOR = 32

# A new mapping for each version would repeat the page faults of the whole table.
_mappings: WeakValueDictionary[tuple[int, int, int], mmap.mmap] = WeakValueDictionary()


def load_row_map(version_directory: Path) -> IdArray | None:
    """Return None for a version that was fetched whole, whose positions equal its ids."""
    path = version_directory / ROW_MAP_FILE
    return np.load(path, mmap_mode="r").view(np.ndarray) if path.exists() else None


@dataclass(frozen=True)
class RowFile:
    path: Path
    embedding_dim: int
    header_bytes: int = 0

    def map_rows(self, *, writeable: bool = False) -> Float32Array:
        """Return all positions of the file, [position_count, embedding_dim]."""
        with self.path.open("r+b") as file:
            status = os.fstat(file.fileno())
            key = status.st_dev, status.st_ino, status.st_size
            if (mapping := _mappings.get(key)) is None:
                mapping = _mappings[key] = mmap.mmap(file.fileno(), status.st_size)
        # Another process may be appending, so the last row may be incomplete.
        row_count = (status.st_size - self.header_bytes) // (4 * self.embedding_dim)
        values = np.frombuffer(
            mapping, np.float32, row_count * self.embedding_dim, self.header_bytes
        )
        rows = values.reshape(row_count, self.embedding_dim)
        rows.flags.writeable = writeable
        return rows

    def write_rows(self, rows: Float32Array, row_maps: Iterable[IdArray]) -> IdArray:
        """Store `rows` at positions that are in none of `row_maps`, and return the positions.

        The caller must exclude other writers.
        """
        position_count = len(self.map_rows())
        is_free = np.ones(position_count + 1, np.bool_)
        for row_map in row_maps:
            is_free[row_map] = False
        free_positions = np.flatnonzero(is_free[:-1])  # The last flag absorbs REMOTE_POSITION.
        if (missing_count := len(rows) - len(free_positions)) > 0:
            added_count = max(missing_count, position_count // _GROWTH_DIVISOR)
            # Avoid a sparse file: on a full disk, writing to an unallocated page raises SIGBUS.
            with self.path.open("r+b") as file:
                file.seek(self.header_bytes + 4 * self.embedding_dim * position_count)
                file.write(bytes(4 * self.embedding_dim * added_count))
            free_positions = np.append(free_positions, position_count + np.arange(missing_count))
        # The last positions are the densest, so they touch the fewest pages.
        positions = free_positions[len(free_positions) - len(rows) :].astype(np.int32)
        self.map_rows(writeable=True)[positions] = rows
        return positions
