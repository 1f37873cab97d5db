"""The count statistics of a dataset: the table columns to serve, and the inputs to train on."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np

from clickodds.arrays import Float32Array, HashArray, IdArray, Int64Array


@dataclass(frozen=True)
class CountStatistics:
    """Row inputs cover a sample: the training rows at `train_indices`, then validation rows."""

    extra_hashes: HashArray
    """The rare values and crosses that have counts but no trained embedding."""
    extra_embedding_ids: IdArray
    """For each, the id whose embedding it shares, or -1 to keep the parent version's."""
    holdout_columns: Float32Array
    """[id_count + extra_count, 2 * target_count]: the count columns of the training rows."""
    refit_columns: Float32Array
    """The same for the training and validation rows."""
    train_indices: Int64Array
    holdout_counts: Float32Array
    """[sample_count, 2, group_count, target_count], from other training rows."""
    refit_counts: Float32Array
    """The same, from other training and validation rows."""
    dense: Float32Array
    """[sample_count, dense_count]"""

    @property
    def validation_count(self) -> int:
        return len(self.dense) - len(self.train_indices)

    def save(self, directory: Path) -> None:
        for name, array in vars(self).items():
            np.save(directory / f"statistics.{name}.npy", array)

    @classmethod
    def load(cls, directory: Path) -> Self:
        paths = (directory / f"statistics.{field.name}.npy" for field in fields(cls))
        return cls(*(np.load(path, mmap_mode="c").view(np.ndarray) for path in paths))
