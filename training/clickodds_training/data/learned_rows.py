"""A bounded record of the rows that a version and its ancestors were trained on.

It holds two bottom-k sketches. One has the hashes of sequences of consecutive rows, which identify
a repeated file even if its rows have few distinct values. The other has the hashes of single rows,
which identify repeated rows in any order.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from clickodds.arrays import BoolArray, ByteArray, HashArray, Int64Array

LEARNED_ROWS_FILE = "learned_rows.npz"
MAX_SKETCH_SIZE = 1 << 19
SINGLE_NEGATIVE, SINGLE_POSITIVE, REPEATED = range(3)
_MAX_HASH = np.uint64(2**64 - 1)


@dataclass(frozen=True)
class HashSketch:
    """The smallest `MAX_SKETCH_SIZE` distinct hashes of a set: an exact sample of it."""

    hashes: HashArray = field(default_factory=lambda: np.empty(0, np.uint64))
    """In ascending order."""
    states: ByteArray = field(default_factory=lambda: np.empty(0, np.uint8))
    """For each hash, the state that it was added with, or `REPEATED` if it was added again."""

    def get_sampled_mask(self, hashes: HashArray) -> BoolArray:
        """Return which of `hashes` the sketch would contain if they were in the set."""
        return hashes <= (self.hashes[-1] if len(self.hashes) >= MAX_SKETCH_SIZE else _MAX_HASH)

    def lookup_states(self, hashes: HashArray) -> Int64Array:
        """Return the state of each hash, or -1 if it is absent."""
        if not len(self.hashes):
            return np.full(len(hashes), -1)
        indices = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        return np.where(self.hashes[indices] == hashes, self.states[indices].astype(np.int64), -1)

    def merge(self, *others: Self) -> Self:
        """Return the sketch of the union. `others` may be unsorted and contain duplicates."""
        hashes = np.concatenate([sketch.hashes for sketch in (self, *others)])
        states = np.concatenate([sketch.states for sketch in (self, *others)])
        order = np.argsort(hashes)
        hashes = hashes[order]
        is_first = np.append(True, hashes[1:] != hashes[:-1])
        states = np.where(np.append(is_first[1:], True), states[order], np.uint8(REPEATED))
        indices = np.flatnonzero(is_first[: len(hashes)])[:MAX_SKETCH_SIZE]
        return type(self)(hashes[indices], states[indices])


@dataclass(frozen=True)
class LearnedRows:
    rows: HashSketch = field(default_factory=HashSketch)
    """Hashes of feature values, without the label."""
    sequences: HashSketch = field(default_factory=HashSketch)
    time_column: str = ""
    latest_time: int = int(np.iinfo(np.int64).min)
    """The maximum of `time_column` over all learned rows, in milliseconds."""

    def save(self, directory: Path) -> None:
        np.savez(
            directory / LEARNED_ROWS_FILE,
            row_hashes=self.rows.hashes,
            row_states=self.rows.states,
            sequence_hashes=self.sequences.hashes,
            time_column=self.time_column,
            latest_time=self.latest_time,
        )

    @classmethod
    def load(cls, directory: Path) -> Self | None:
        """Return None if `directory` has no record, as in a bundle of format 1."""
        if not (directory / LEARNED_ROWS_FILE).exists():
            return None
        with np.load(directory / LEARNED_ROWS_FILE) as arrays:
            sequence_hashes = arrays["sequence_hashes"]
            return cls(
                HashSketch(arrays["row_hashes"], arrays["row_states"]),
                HashSketch(sequence_hashes, np.zeros(len(sequence_hashes), np.uint8)),
                str(arrays["time_column"]),
                int(arrays["latest_time"]),
            )
