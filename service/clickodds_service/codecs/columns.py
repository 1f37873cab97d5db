"""The decoded form of a columnar request (v2 tensors or Arrow), and its size limits."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeVar

import numpy as np

from clickodds.arrays import ByteArray, Int64Array
from clickodds.errors import InputError, TooLargeError
from clickodds.features.encoder import IMPRECISE_FLOAT_MESSAGE, Encoder
from clickodds.inference.scorer import INFERENCE_CHUNK_SIZE
from clickodds.inputs.json_reader import MAX_UNKNOWN_COLUMNS
from clickodds.inputs.raw_batch import ABSENT, ALL_ROWS, RawBatch
from clickodds.kernels.hashing import hash_name
from clickodds_service.settings import Settings

ResultT = TypeVar("ResultT")

MAX_NAME_LENGTH = 256
MAX_COLUMNS = 2 * MAX_UNKNOWN_COLUMNS
VALUES_PER_ROW = 64
"""A request may contain at most `VALUES_PER_ROW * max_rows` values."""
SPAN_BYTES = 16
_OFFLOAD_THRESHOLD_BYTES = 256 << 10


def validate_request_size(
    settings: Settings, row_count: int, column_count: int, value_count: int
) -> None:
    """Call before allocating, because a small body can declare any number of values."""
    for count, limit, unit in (
        (row_count, settings.max_rows, "rows"),
        (column_count, MAX_COLUMNS, "columns"),
        (value_count, VALUES_PER_ROW * settings.max_rows, "values"),
    ):
        if count > limit:
            raise TooLargeError(f"the request exceeds the limit of {limit} {unit}")


async def offload_if_large(size_bytes: int, function: Callable[[], ResultT]) -> ResultT:
    """Run `function` in a thread if its input is large enough to block the event loop."""
    if size_bytes > _OFFLOAD_THRESHOLD_BYTES:
        return await asyncio.to_thread(function)
    return function()


@lru_cache(maxsize=64)
def encode_column_names(names: tuple[str, ...]) -> tuple[bytes, Int64Array]:
    """Return the concatenated UTF-8 names, and a `RawBatch.unknown_columns` entry for each."""
    encoded_names = [name.encode() for name in names]
    ends = np.cumsum([len(encoded) for encoded in encoded_names]).tolist()
    entries = [
        (ALL_ROWS, end - len(encoded), end, hash_name(name) >> 1)
        for name, encoded, end in zip(names, encoded_names, ends, strict=True)
    ]
    return b"".join(encoded_names), np.array(entries, np.int64).reshape(-1, 4)


def validate_request_columns(names: tuple[str, ...]) -> None:
    if not names:
        raise InputError("the request has no columns")
    if max(map(len, names)) > MAX_NAME_LENGTH:
        raise InputError(f"a column name exceeds the limit of {MAX_NAME_LENGTH} characters")
    if len(set(names)) < len(names):
        duplicate = next(name for name in names if names.count(name) > 1)
        raise InputError("duplicate column name", field=duplicate)


@dataclass(slots=True)
class ColumnarBatch:
    """All of a request's columns as text, because each model version may read different ones."""

    names: tuple[str, ...]
    data: ByteArray
    """Starts with the bytes of `encode_column_names(names)`."""
    spans: Int64Array
    """Start and end offsets into `data`, [row_count, column_count, 2]."""
    list_columns: set[str]
    decode_errors: Mapping[str, str] = field(default_factory=dict)
    """Error messages by column. They are raised only for a model that reads the column."""
    imprecise_rows: Mapping[str, int] = field(default_factory=dict)
    """By float column, the first row whose value is too large to represent an id exactly."""

    def _raise_deferred_errors(self, encoder: Encoder) -> None:
        for name in encoder.schema.columns:
            if name in self.decode_errors:
                raise InputError(self.decode_errors[name], field=name)
            if name in self.list_columns and name not in encoder.list_columns:
                raise InputError("expected one value per row, not a list", field=name)
            if name in self.imprecise_rows and name in encoder.exact_columns:
                raise InputError(IMPRECISE_FLOAT_MESSAGE, row=self.imprecise_rows[name], field=name)

    def iterate_chunks(self, encoder: Encoder) -> Iterator[tuple[RawBatch, None]]:
        """Yield chunks of rows with the columns of `encoder`'s schema, and no shared context."""
        if self.decode_errors or self.list_columns or self.imprecise_rows:
            self._raise_deferred_errors(encoder)
        columns = encoder.schema.columns
        unused_indices = {name: index for index, name in enumerate(self.names)}
        source_indices = [unused_indices.pop(name, ABSENT) for name in columns]
        absent_columns = [column for column, index in enumerate(source_indices) if index == ABSENT]
        name_entries = encode_column_names(self.names)[1]
        unknown_columns = name_entries.take(list(unused_indices.values()), axis=0)
        for start in range(0, len(self.spans), INFERENCE_CHUNK_SIZE):
            spans = self.spans[start : start + INFERENCE_CHUNK_SIZE].take(source_indices, axis=1)
            if absent_columns:
                spans[:, absent_columns] = ABSENT
            yield RawBatch(columns, self.data, spans, not absent_columns, unknown_columns), None
