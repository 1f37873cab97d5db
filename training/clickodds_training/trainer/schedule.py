"""The order of the training rows, divided into validation intervals."""

import math

import numpy as np

from clickodds.arrays import Int64Array

# Rows are shuffled within blocks of at most this size, so memory does not grow with the log.
SHUFFLE_BLOCK_ROWS = 1 << 20
TARGET_INTERVALS_PER_EPOCH = 4


class EpochSchedule:
    """An interval's rows depend only on the seed, so a fit can resume at any interval."""

    def __init__(self, row_count: int, seed: int) -> None:
        self._row_count, self._seed = row_count, seed
        self._block_count = math.ceil(row_count / SHUFFLE_BLOCK_ROWS)
        self._intervals_per_block = min(
            math.ceil(TARGET_INTERVALS_PER_EPOCH / self._block_count), row_count
        )
        self.intervals_per_epoch = self._block_count * self._intervals_per_block
        self._cached_block: dict[tuple[int, int], Int64Array] = {}

    def get_row_indices(self, interval: int) -> Int64Array:
        """`interval` counts from the start of the fit, across epochs."""
        epoch, interval_in_epoch = divmod(interval, self.intervals_per_epoch)
        position, interval_in_block = divmod(interval_in_epoch, self._intervals_per_block)
        if (epoch, position) not in self._cached_block:
            self._cached_block = {(epoch, position): self._shuffle_block(epoch, position)}
        row_indices = self._cached_block[epoch, position]
        return np.array_split(row_indices, self._intervals_per_block)[interval_in_block]

    def _shuffle_block(self, epoch: int, position: int) -> Int64Array:
        block = np.random.default_rng([self._seed, epoch]).permutation(self._block_count)[position]
        start, end = (self._row_count * index // self._block_count for index in (block, block + 1))
        order = np.random.default_rng([self._seed, epoch, 1 + position]).permutation(end - start)
        row_indices: Int64Array = start + order
        return row_indices
