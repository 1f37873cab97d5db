"""Locate string and integer values directly in Arrow's buffers.

Casting and copying each column would cost more than scoring a few hundred rows.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from clickodds.arrays import ByteArray, Int64Array
from clickodds.kernels.formatting import MAX_INTEGER_LENGTH, format_integer
from clickodds.kernels.jit import PADDING, kernel, load_word

_OFFSETS, _VIEWS, _SIGNED, _UNSIGNED = range(4)
_MAX_INLINE_VIEW_BYTES = 12
BUFFER_LAYOUTS = {
    pa.string().id: (_OFFSETS, 4),
    pa.large_string().id: (_OFFSETS, 8),
    pa.string_view().id: (_VIEWS, 16),
    **{
        data_type.id: (_SIGNED, data_type.byte_width)
        for data_type in (pa.int8(), pa.int16(), pa.int32(), pa.int64())
    },
    **{
        data_type.id: (_UNSIGNED, data_type.byte_width)
        for data_type in (pa.uint8(), pa.uint16(), pa.uint32())
    },
}
"""Maps an Arrow type id to its memory layout and its byte width per element."""


@kernel
def _load_integer(data: ByteArray, offset: int, byte_width: int, signed: bool) -> int:
    shift = 64 - 8 * byte_width
    word = load_word(data, offset) << np.uint64(shift)
    return np.int64(word) >> shift if signed else np.int64(word >> np.uint64(shift))  # type: ignore[return-value]


@kernel
def _compute_spans(
    data: ByteArray, buffer_offsets: Int64Array, descriptors: Int64Array, spans: Int64Array
) -> int:
    """Fill `spans` and return the total span length.

    Each row of `descriptors` describes one array. Integers are formatted as text into the free
    space after the last buffer.
    """
    write_offset, total_bytes = buffer_offsets[-1], 0
    for column, row_offset, row_count, layout, byte_width, has_nulls, buffer in descriptors:
        for row in range(row_count):
            offset = buffer_offsets[buffer + 1] + row * byte_width
            if has_nulls and not data[buffer_offsets[buffer] + (row >> 3)] >> (row & 7) & 1:
                start = end = 0
            elif layout == _OFFSETS:
                text_offset = buffer_offsets[buffer + 2]
                start = text_offset + _load_integer(data, offset, byte_width, True)
                end = text_offset + _load_integer(data, offset + byte_width, byte_width, True)
            elif layout == _VIEWS:
                length, start = _load_integer(data, offset, 4, True), offset + 4
                if length > _MAX_INLINE_VIEW_BYTES:
                    start = buffer_offsets[buffer + 2 + _load_integer(data, offset + 8, 4, True)]
                    start += _load_integer(data, offset + 12, 4, True)
                end = start + length
            else:
                value = _load_integer(data, offset, byte_width, layout == _SIGNED)
                start = write_offset
                end = write_offset = format_integer(value, data, write_offset)
            spans[row_offset + row, column, 0], spans[row_offset + row, column, 1] = start, end
            total_bytes += end - start
    return total_bytes


class ArrowBufferReader:
    """Concatenates the buffers of Arrow arrays after `prefix` and computes each value's span."""

    def __init__(self, prefix: bytes) -> None:
        self._buffers: list[Any] = [prefix]
        self._descriptors: list[int] = []
        self._integer_count = 0

    def add_array(self, column: int, row_offset: int, array: Any) -> None:
        """`array` must be fully validated, not sliced, and of a type in `BUFFER_LAYOUTS`."""
        layout, byte_width = BUFFER_LAYOUTS[array.type.id]
        length, buffer = len(array), len(self._buffers)
        self._descriptors += (
            column,
            row_offset,
            length,
            layout,
            byte_width,
            array.null_count,
            buffer,
        )
        self._buffers += [b"" if data is None else data for data in array.buffers()]
        self._integer_count += length * (layout >= _SIGNED)

    def compute_spans(self, row_count: int, column_count: int) -> tuple[ByteArray, Int64Array, int]:
        """Return the data, the spans [row_count, column_count, 2] and the total span length.

        A value that was never added has an empty span.
        """
        free_space = bytes(self._integer_count * MAX_INTEGER_LENGTH) + PADDING
        data = np.frombuffer(bytearray().join([*self._buffers, free_space]), np.uint8)
        buffer_offsets = np.cumsum([0, *map(len, self._buffers)])
        spans = np.zeros((row_count, column_count, 2), np.int64)
        descriptors = np.array(self._descriptors, np.int64).reshape(-1, 7)
        return data, spans, _compute_spans(data, buffer_offsets, descriptors, spans)
