"""Converts packed rows to Arrow tables with the prediction log's columns."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickodds.arrays import Float32Array, Float64Array, Int64Array
from clickodds.kernels.normalization import EXPONENT_MARKER
from clickodds.schema.log_columns import (
    LOGGED_ID,
    LOGGED_PROBABILITY,
    LOGGED_TIME,
    LOGGED_VERSION,
    REQUEST_ID,
    get_probability_columns,
)
from clickodds.serialization import ITEM_SEPARATOR
from clickodds_service.outcomes.rows.block import ERASED_LAYOUT, RowBlock, RowLayout, gather_bytes
from clickodds_service.outcomes.rows.kernels import (
    ID_COLUMN,
    PROBABILITY_COLUMN,
    VERSION_COLUMN,
    locate_values,
)


def build_timestamps(seconds: Float64Array) -> Any:
    """NaN becomes null."""
    milliseconds = (1000 * np.nan_to_num(seconds)).astype(np.int64)
    return pa.array(milliseconds, pa.timestamp("ms", "UTC"), mask=np.isnan(seconds))


class RowReader:
    """Reads the rows of a block that have one layout."""

    def __init__(self, block: RowBlock, layout_id: int) -> None:
        self.layout_id = layout_id
        self.layout: RowLayout = block.layouts[layout_id]
        self.indices: Int64Array = np.flatnonzero(block.rows["layout"] == layout_id)
        self._rows, self._data = block.rows[self.indices], block.data
        shape = (ID_COLUMN + len(self.layout.columns), len(self._rows))
        self._starts, self._sizes = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        locate_values(self._data, self._rows, self._starts, self._sizes)

    def read_probabilities(self) -> Float32Array:
        """Return [row_count, target_count], NaN for a row that was not scored."""
        starts, sizes = self._starts[PROBABILITY_COLUMN], self._sizes[PROBABILITY_COLUMN]
        probabilities = np.full((len(sizes), len(self.layout.labels)), np.nan, np.float32)
        values = gather_bytes(self._data, starts, sizes).view(np.float32)
        probabilities[sizes > 0] = values.reshape(-1, len(self.layout.labels))
        return probabilities

    def read_versions(self) -> Any:
        return self._read_texts(VERSION_COLUMN)

    def read_field(self, name: str) -> Any:
        """Return the values as they were sent: strings, or lists of strings."""
        texts = self._read_texts(ID_COLUMN + self.layout.columns.index(name))
        if name not in self.layout.list_columns:
            return texts
        return pc.split_pattern(pc.utf8_trim(texts, ITEM_SEPARATOR), ITEM_SEPARATOR)

    def read_columns(self) -> dict[str, Any]:
        columns = {LOGGED_ID: self.read_field(REQUEST_ID)}
        columns |= {name: self.read_field(name) for name in self.layout.columns[1:]}
        columns[LOGGED_TIME] = build_timestamps(self._rows["time"])
        columns[LOGGED_VERSION] = self.read_versions()
        probabilities = self.read_probabilities().T
        names = get_probability_columns(self.layout.labels, LOGGED_PROBABILITY)
        for name, values in zip(names, [probabilities[0], *probabilities], strict=False):
            columns[name] = pa.array(values, mask=np.isnan(values))
        return columns

    def _read_texts(self, column: int) -> Any:
        """Like `RawBatch.decode_span`. An absent, empty or `null` value becomes null."""
        sizes = self._sizes[column]
        if not sizes.any():  # Such as an attribute that a lookup table supplies.
            return pa.nulls(len(sizes), pa.large_string())
        data = gather_bytes(self._data, self._starts[column], sizes)
        offsets = np.concatenate([[0], np.cumsum(sizes)])
        buffers = [np.packbits(sizes > 0, bitorder="little"), offsets, data]
        values = pa.Array.from_buffers(
            pa.large_binary(), len(sizes), list(map(pa.py_buffer, buffers))
        )
        if EXPONENT_MARKER in data:
            values = pc.replace_substring(values, bytes([EXPONENT_MARKER]), b"e+")
        try:
            texts = values.cast(pa.large_string())
        except pa.ArrowInvalid:  # A bid request may contain invalid UTF-8.
            decoded = [value and value.decode(errors="replace") for value in values.to_pylist()]
            texts = pa.array(decoded, pa.large_string())
        if b"null" in data.tobytes():
            texts = pc.if_else(pc.equal(texts, "null"), None, texts)
        return texts


def split_by_layout(block: RowBlock) -> Iterator[RowReader]:
    """Erased rows are skipped."""
    for layout_id in np.unique(block.rows["layout"]).tolist():
        if layout_id != ERASED_LAYOUT:
            yield RowReader(block, layout_id)
