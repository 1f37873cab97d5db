"""A bounded summary of a column that does not depend on the order of its rows.

This is distinct sampling (Gibbons, 2001): the sketch keeps each value whose hash is below a
threshold, with its exact count, and halves the threshold whenever it holds too many values.
"""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from clickodds.arrays import ByteArray, HashArray, Int64Array
from clickodds.inputs.arrow_reader import cast_to_text, get_string_buffers
from clickodds.kernels.hashing import load_partial_word, mix_hash
from clickodds.kernels.jit import kernel, load_word
from clickodds.schema.normalization import NULL_TOKENS

PLACEHOLDERS = (
    *("?", "-", "--", ".", "na", "none", "NONE", "nil", "undefined"),
    *("missing", "Missing", "unknown", "Unknown", "UNKNOWN"),
)
"""Missing values in a numeric column, and ordinary values elsewhere."""
MAX_SAMPLED_VALUES = 4096

_TABLE_SIZE = 4 * MAX_SAMPLED_VALUES
_FILTER_SIZE = 4096
_ZERO = ord("0")
_LOW_BYTE = np.uint64(0xFF)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@kernel
def _compute_key(data: ByteArray, start: int, end: int) -> np.uint64:
    """Hash a value without reading past `data`. The result is not 0.

    Only the low byte depends on leading zeros, so 7 and 007 are sampled together.
    """
    zero_count = 0
    while start + 1 < end and data[start] == _ZERO:
        start, zero_count = start + 1, zero_count + 1
    state, word = np.uint64(end - start) * _MULTIPLIER, np.uint64(0)
    if end - start >= 8:
        for offset in range(start, end - 8, 8):
            state = (state ^ load_word(data, offset)) * _MULTIPLIER
            state ^= state >> np.uint64(32)
        word = load_word(data, end - 8)
    elif start < end and start + 8 <= len(data):
        word = load_partial_word(data, start, end)
    else:
        for offset in range(start, end):
            word |= np.uint64(data[offset]) << np.uint64(8 * (offset - start))
    key: np.uint64 = mix_hash(state, word) & ~_LOW_BYTE | np.uint64(min(zero_count, 254) + 1)
    return key


@kernel
def _find_entry(entries: HashArray, key: np.uint64) -> int:
    index = np.int64(key >> np.uint64(8)) & (_TABLE_SIZE - 1)
    while entries[index, 0] != key and entries[index, 0]:
        index = (index + 1) & (_TABLE_SIZE - 1)
    return index  # type: ignore[return-value]


@kernel
def _count_values(
    data: ByteArray,
    offsets: Int64Array,
    row: int,
    threshold: np.uint64,
    token_keys: HashArray,
    entries: HashArray,
    new_rows: Int64Array,
    new_keys: HashArray,
) -> tuple[int, int]:
    """Count from `row` until `new_rows` is full. Return the next row and the new value count."""
    new_count = 0
    while row < len(offsets) - 1 and new_count < len(new_rows):
        key = _compute_key(data, offsets[row], offsets[row + 1])
        token_index = np.int64(key >> np.uint64(8)) & (_FILTER_SIZE - 1)
        if token_keys[token_index] == key:
            key = np.uint64(token_index << 8 | 1)  # Below every threshold.
        if key <= threshold:
            index = _find_entry(entries, key)
            if not entries[index, 0]:
                entries[index, 0] = new_keys[new_count] = key
                new_rows[new_count] = row
                new_count += 1
            entries[index, 1] += np.uint64(1)
        row += 1
    return row, new_count


@kernel
def _insert_entries(source: HashArray, entries: HashArray) -> None:
    for source_index in range(len(source)):
        index = _find_entry(entries, source[source_index, 0])
        entries[index, 0], entries[index, 1] = source[source_index, 0], source[source_index, 1]


@cache
def _build_token_keys() -> HashArray:
    """Index the keys of the tokens that are counted whatever their hash."""
    token_keys = np.zeros(_FILTER_SIZE, np.uint64)
    for token in ("", *NULL_TOKENS, *PLACEHOLDERS):
        key = int(_compute_key(np.frombuffer(token.encode(), np.uint8), 0, len(token)))
        index = (key >> 8) % _FILTER_SIZE
        assert not token_keys[index], f"_FILTER_SIZE is too small for {token!r}"
        token_keys[index] = key
    return token_keys


@dataclass(frozen=True)
class ColumnProfile:
    """A uniform sample of a column's distinct, stripped, non-missing values."""

    values: pl.Series
    """In hash order, so that any prefix is also a uniform sample."""
    counts: Int64Array
    """The exact row count of each value."""
    sampling_rate: float
    row_count: int
    """The number of non-missing rows in the column."""
    null_tokens: frozenset[str]
    """The spellings of a missing value that occur, including ""."""

    @property
    def cardinality(self) -> int:
        """The number of distinct values, estimated within about 2% above `MAX_SAMPLED_VALUES`."""
        return min(round(len(self.values) / self.sampling_rate), self.row_count)

    @property
    def duplicate_fraction(self) -> float:
        """The fraction of the sampled values' rows that repeat an earlier row's value."""
        return 1 - len(self.counts) / max(int(self.counts.sum()), 1)

    def compute_fraction(self, mask: Any) -> float:
        """Return the fraction of rows whose value is in `mask`.

        A partial sample is not weighted by rows: one frequent value could outweigh all the others.
        """
        weights = self.counts if self.sampling_rate == 1 else None
        return float(np.average(np.asarray(mask), weights=weights)) if len(self.counts) else 0.0

    def match_fraction(self, pattern: str) -> float:
        return self.compute_fraction(self.values.str.contains(pattern))

    def drop_values(self, values: tuple[str, ...]) -> "ColumnProfile":
        mask = self.values.is_in(values).to_numpy()
        return replace(
            self,
            values=self.values.filter(~mask),
            counts=self.counts[~mask],
            row_count=self.row_count - int(self.counts[mask].sum()),
        )


class ColumnSketch:
    """Accumulates a `ColumnProfile`. Several threads may call `add_values`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries = np.zeros((_TABLE_SIZE, 2), np.uint64)
        self._threshold, self._row_count = 2**64 - 1, 0
        self._keys: HashArray = np.empty(0, np.uint64)
        self._values = [pa.array([], pa.large_string())]

    def add_values(self, column: Any) -> None:
        """Add a chunked Arrow array of strings without nulls."""
        with self._lock:
            for chunk in column.chunks:
                if len(chunk):
                    self._add_chunk(cast_to_text(chunk))

    def _add_chunk(self, chunk: Any) -> None:
        data, offsets = get_string_buffers(chunk)
        self._row_count += len(chunk)
        row = 0
        while row < len(chunk):
            capacity = MAX_SAMPLED_VALUES + 1 - len(self._keys)
            new_rows, new_keys = np.empty(capacity, np.int64), np.empty(capacity, np.uint64)
            row, new_count = _count_values(
                data,
                offsets,
                row,
                np.uint64(self._threshold),
                _build_token_keys(),
                self._entries,
                new_rows,
                new_keys,
            )
            if new_count:
                self._keys = np.concatenate([self._keys, new_keys[:new_count]])
                self._values.append(chunk.take(new_rows[:new_count]))
            while len(self._keys) > MAX_SAMPLED_VALUES:
                self._halve_threshold()

    def _halve_threshold(self) -> None:
        self._threshold >>= 1
        mask = self._keys <= self._threshold
        self._keys, self._values = self._keys[mask], [pa.concat_arrays(self._values).filter(mask)]
        entries, self._entries = self._entries, np.zeros_like(self._entries)
        keys = entries[:, 0]
        _insert_entries(entries[(keys > 0) & (keys <= self._threshold)], self._entries)

    def get_profile(self) -> ColumnProfile:
        entries = self._entries[self._entries[:, 0] > 0]
        frame = pl.DataFrame(
            {
                "value": pl.Series(pa.concat_arrays(self._values).take(np.argsort(self._keys))),
                "count": entries[np.argsort(entries[:, 0]), 1].astype(np.int64),
            }
        )
        stripped = frame["value"].str.strip_chars()
        if not stripped.equals(frame["value"]):
            frame = frame.group_by(stripped, maintain_order=True).agg(pl.col("count").sum())
        values, null_tokens = frame["value"], ("", *NULL_TOKENS)
        return ColumnProfile(
            values=values,
            counts=frame["count"].to_numpy(),
            sampling_rate=(self._threshold + 1) / 2**64,
            row_count=self._row_count,
            null_tokens=frozenset(values.filter(values.is_in(null_tokens))),
        ).drop_values(null_tokens)


class LogSketch:
    """A `ColumnSketch` for each of `columns`."""

    def __init__(self, columns: Iterable[str]) -> None:
        self._sketches = {name: ColumnSketch() for name in columns}
        self.columns = tuple(self._sketches)

    def add_table(self, table: Any) -> None:
        for name, sketch in self._sketches.items():
            sketch.add_values(table[name])

    def get_profiles(self) -> dict[str, ColumnProfile]:
        return {name: sketch.get_profile() for name, sketch in self._sketches.items()}
