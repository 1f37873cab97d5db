"""The rows and keys that a delta version changes, and the chain of versions that it depends on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from zipfile import BadZipFile

import numpy as np

from clickodds.arrays import Float32Array, HashArray, IdArray, Int64Array
from clickodds.artifacts.manifest import Manifest, TableShape
from clickodds.errors import BundleError
from clickodds.features.vocabulary import PADDING_ID, Entries
from clickodds.features.vocabulary_updates import update_entries

DELTA_FILE = "delta.npz"


def _find_last_occurrences(values: HashArray | IdArray) -> Int64Array:
    return len(values) - 1 - np.unique(values[::-1], return_index=True)[1]


@dataclass(frozen=True)
class TableDelta:
    """Changes to an embedding table and its vocabulary. Rows are opaque floats."""

    row_ids: IdArray
    """Distinct ids of the changed rows, including those of added hashes."""
    rows: Float32Array
    """[len(row_ids), width]: the new values, not differences."""
    added_hashes: HashArray = field(default_factory=lambda: np.empty(0, np.uint64))
    added_ids: IdArray = field(default_factory=lambda: np.empty(0, np.int32))
    """The id of each added hash: an unused row, or a row past the end of the table."""
    expired_hashes: HashArray = field(default_factory=lambda: np.empty(0, np.uint64))
    """Deleted before hashes are added, so the same delta may reuse their ids."""

    @property
    def changes_vocabulary(self) -> bool:
        return bool(len(self.added_hashes) or len(self.expired_hashes))

    def save(self, path: Path) -> None:
        np.savez(path, **vars(self))

    @classmethod
    def load(cls, path: Path, table: TableShape) -> Self:
        """Raises BundleError if the file does not fit `table`: kernels check no bounds."""
        try:
            with np.load(path) as arrays:
                delta = cls(**arrays)
            delta.validate(table)
        except (ValueError, TypeError, BadZipFile) as error:
            raise BundleError(f"{path.name} is corrupt: {error}") from error
        return delta

    def validate(self, table: TableShape) -> None:
        """Check dtypes, shapes and id ranges against the updated `table`. Raises ValueError."""
        for name, dtype, shape in (
            ("row_ids", np.int32, (len(self.row_ids),)),
            ("rows", np.float32, (len(self.row_ids), table.width)),
            ("added_hashes", np.uint64, (len(self.added_hashes),)),
            ("added_ids", np.int32, (len(self.added_hashes),)),
            ("expired_hashes", np.uint64, (len(self.expired_hashes),)),
        ):
            array = getattr(self, name)
            if array.dtype != dtype or array.shape != shape:
                raise ValueError(
                    f"{name} has dtype {array.dtype} and shape {array.shape}; "
                    f"expected {np.dtype(dtype)} and {shape}"
                )
        for name, ids in (("row_ids", self.row_ids), ("added_ids", self.added_ids)):
            if ((ids <= PADDING_ID) | (ids >= table.rows)).any():
                raise ValueError(f"{name} has an id outside the range 1 to {table.rows - 1}")

    @classmethod
    def merge(cls, deltas: Sequence[Self]) -> Self:
        """Return one delta with the effect of consecutive `deltas`, given oldest first."""
        if len(deltas) == 1:
            return deltas[0]
        row_ids = np.concatenate([delta.row_ids for delta in deltas])
        rows = np.concatenate([delta.rows for delta in deltas])
        assignments = [delta._list_assignments() for delta in deltas]
        hashes, ids = (np.concatenate(arrays) for arrays in zip(*assignments, strict=True))
        row_indices, hash_indices = _find_last_occurrences(row_ids), _find_last_occurrences(hashes)
        hashes, ids = hashes[hash_indices], ids[hash_indices]
        is_added = ids != PADDING_ID
        return cls(
            row_ids[row_indices],
            rows[row_indices],
            hashes[is_added],
            ids[is_added],
            hashes[~is_added],
        )

    def update_vocabulary(self, entries: Entries) -> Entries:
        """Return `entries`, modified in place, or a larger copy with the changes."""
        return update_entries(entries, *self._list_assignments())

    def _list_assignments(self) -> tuple[HashArray, IdArray]:
        deleted_ids = np.full(len(self.expired_hashes), PADDING_ID, np.int32)
        return (
            np.concatenate([self.expired_hashes, self.added_hashes]),
            np.concatenate([deleted_ids, self.added_ids]),
        )


def read_chain(manifest: Manifest, read_manifest: Callable[[str], Manifest]) -> list[Manifest]:
    """Return the manifests from the version's snapshot to the version itself."""
    chain = [manifest]
    while (delta := chain[-1].delta) and not delta.is_snapshot:
        try:
            chain.append(read_manifest(delta.parent))
        except BundleError as error:
            raise BundleError(
                f"delta version {manifest.version} requires version {delta.parent}: {error}"
            ) from error
    return chain[::-1]


def find_storing_version(chain: Sequence[Manifest], file_name: str) -> str:
    """Return the newest version in `chain` whose directory contains `file_name`."""
    return next(each.version for each in reversed(chain) if file_name in each.stored_files)
