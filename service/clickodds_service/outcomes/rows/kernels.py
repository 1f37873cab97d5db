"""Kernels for packed rows.

A record is a sequence of values, each preceded by its column index and its length as two uint16.
A row is a shared record (the version and the context) followed by its own record, which overrides
it. Most scored rows are never shown, so packing must cost much less than scoring.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from clickodds.arrays import ByteArray, HashArray, Int64Array
from clickodds.kernels.hashing import hash_bytes, load_partial_word, pack_word
from clickodds.kernels.jit import kernel

RecordArray = NDArray[Any]
"""An array with a structured dtype."""

ROW_DTYPE = np.dtype(
    [
        ("key", "<u8"),  # The hash of the request id.
        ("time", "<f8"),
        ("start", "<i8"),
        ("size", "<i4"),
        ("shared_distance", "<i4"),  # From the start of the shared record to `start`.
        ("shared_size", "<i4"),
        ("layout", "<u4"),
        ("position", "<i8"),  # The row's index in its request.
    ]
)
VERSION_COLUMN, PROBABILITY_COLUMN, ID_COLUMN = range(3)
"""The columns of a batch follow from `ID_COLUMN`, which is its first."""
HEADER_BYTES = 4
MAX_RECORD_BYTES = 65_535
_NULL_WORD = np.uint64(pack_word("null"))


@kernel
def _write_value(
    source: ByteArray, start: int, end: int, column: int, output: ByteArray, offset: int
) -> int:
    length = end - start
    output[offset], output[offset + 1] = column & 0xFF, column >> 8
    output[offset + 2], output[offset + 3] = length & 0xFF, length >> 8
    # Unsigned indices skip the check for a negative index, which prevents vectorization.
    source_offset, output_offset = np.uint64(start), np.uint64(offset + HEADER_BYTES)
    for index in range(length):
        output[output_offset + np.uint64(index)] = source[source_offset + np.uint64(index)]
    return offset + HEADER_BYTES + length


@kernel
def _write_values(
    data: ByteArray, spans: Int64Array, row: int, output: ByteArray, offset: int
) -> int:
    """Return the end offset, or -1 if the values exceed `MAX_RECORD_BYTES`."""
    limit = offset + MAX_RECORD_BYTES
    for column in range(spans.shape[1]):
        start, end = spans[row, column, 0], spans[row, column, 1]
        if start >= 0:
            if offset + HEADER_BYTES + end - start > limit:
                return -1
            offset = _write_value(data, start, end, ID_COLUMN + column, output, offset)
    return offset


@kernel
def _hash_request_id(data: ByteArray, start: int, end: int) -> np.uint64:
    """Return 0 for a missing id."""
    if end == start or (end - start == 4 and load_partial_word(data, start, end) == _NULL_WORD):
        return np.uint64(0)
    return hash_bytes(data, start, end, np.uint64(0)) | np.uint64(1)


@kernel
def hash_request_ids(data: ByteArray, offsets: Int64Array, keys: HashArray) -> None:
    for index in range(len(keys)):
        keys[index] = _hash_request_id(data, offsets[index], offsets[index + 1])


@kernel
def pack_rows(
    data: ByteArray,
    spans: Int64Array,
    context_data: ByteArray,
    context_spans: Int64Array,
    version: ByteArray,
    probabilities: ByteArray,
    time: float,
    layout: int,
    first_position: int,
    first_row: int,
    rows: RecordArray,
    row_count: int,
    output: ByteArray,
    offset: int,
) -> tuple[int, int, int, int]:
    """Append the rows from `first_row` that have a request id, until `rows` or `output` is full.

    Args:
        context_spans: Has one row, or none without a context.
        probabilities: The float32 bytes of all rows.
        first_position: The position of row 0 in its request, or -1 if each row is a request.

    Returns:
        The next row to pack, the new `row_count` and `offset`, and the count of oversized rows.
    """
    probability_bytes = len(probabilities) // len(spans)
    limit = len(output) - MAX_RECORD_BYTES - probability_bytes - len(version) - 2 * HEADER_BYTES
    if offset > limit:
        return first_row, row_count, offset, 0
    shared_start, context_key, oversized_count = offset, np.uint64(0), 0
    if probability_bytes:
        offset = _write_value(version, 0, len(version), VERSION_COLUMN, output, offset)
    if len(context_spans):
        offset = _write_values(context_data, context_spans, 0, output, offset)
        if offset < 0:
            return len(spans), row_count, shared_start, len(spans)
        context_key = _hash_request_id(context_data, context_spans[0, 0, 0], context_spans[0, 0, 1])
    shared_size = offset - shared_start
    for row in range(first_row, len(spans)):
        if offset > limit or row_count == len(rows):
            return row, row_count, offset, oversized_count
        key = context_key
        if spans[row, 0, 0] >= 0:
            key = _hash_request_id(data, spans[row, 0, 0], spans[row, 0, 1])
        if key == 0:
            continue
        end = _write_values(data, spans, row, output, offset)
        if end < 0:
            oversized_count += 1
            continue
        start = row * probability_bytes
        end = _write_value(
            probabilities, start, start + probability_bytes, PROBABILITY_COLUMN, output, end
        )
        record = rows[row_count]
        record["key"], record["time"], record["layout"] = key, time, layout
        record["start"], record["size"] = offset, end - offset
        record["shared_distance"], record["shared_size"] = offset - shared_start, shared_size
        record["position"] = first_position + row if first_position >= 0 else 0
        row_count, offset = row_count + 1, end
    return len(spans), row_count, offset, oversized_count


@kernel
def copy_ranges(data: ByteArray, starts: Int64Array, sizes: Int64Array, output: ByteArray) -> None:
    """Concatenate the ranges of `data` into `output`."""
    offset = np.uint64(0)
    for index in range(len(starts)):
        start = np.uint64(starts[index])
        for byte in range(sizes[index]):
            output[offset + np.uint64(byte)] = data[start + np.uint64(byte)]
        offset += np.uint64(sizes[index])


@kernel
def locate_values(
    data: ByteArray, rows: RecordArray, starts: Int64Array, sizes: Int64Array
) -> None:
    """Fill `starts` and `sizes`, [column_count, row_count], for the values that are present."""
    for row in range(len(rows)):
        record = rows[row]
        for offset, size in (
            (record["start"] - record["shared_distance"], record["shared_size"]),
            (record["start"], record["size"]),
        ):
            end = offset + size
            while offset < end:
                column = np.int64(data[offset]) | np.int64(data[offset + 1]) << 8
                length = np.int64(data[offset + 2]) | np.int64(data[offset + 3]) << 8
                if column < len(starts):
                    starts[column, row], sizes[column, row] = offset + HEADER_BYTES, length
                offset += HEADER_BYTES + length


@kernel
def probe_keys(
    table: HashArray, keys: HashArray, first_sequence: int, previous_sequences: Int64Array
) -> None:
    """Find each key's sequence number, or -1, in an open-addressing `table` of shape [size, 2].

    Unless `first_sequence` is negative, the keys are then assigned consecutive sequence numbers.
    """
    size = np.uint64(len(table))
    for index, key in enumerate(keys):
        slot = np.int64((key >> np.uint64(32)) * size >> np.uint64(32))
        while table[slot, 0] != 0 and table[slot, 0] != key:
            slot = np.int64(slot + 1 if slot + 1 < len(table) else 0)
        previous_sequences[index] = np.int64(table[slot, 1]) if table[slot, 0] == key else -1
        if first_sequence >= 0:
            table[slot, 0], table[slot, 1] = key, first_sequence + index


@kernel
def contains_name(unknown_columns: Int64Array, name_hash: np.uint64) -> bool:
    """Search `RawBatch.unknown_columns`, whose readers store all or the upper 63 bits of a hash."""
    for index in range(len(unknown_columns)):
        stored_hash = np.uint64(unknown_columns[index, 3])
        if stored_hash == name_hash or stored_hash == name_hash >> np.uint64(1):
            return True
    return False
