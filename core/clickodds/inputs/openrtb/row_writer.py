"""Writes one row per impression from the scanner's matches."""

import numpy as np

from clickodds.arrays import ByteArray, Float64Array, Int64Array
from clickodds.inputs.openrtb.parts import copy_truncated, reset_cursors, write_parts
from clickodds.inputs.openrtb.scanner import END, NEXT, NOT_FOUND, START, scan_request
from clickodds.kernels.formatting import format_integer
from clickodds.kernels.jit import kernel
from clickodds.kernels.normalization import NOT_A_NUMBER, hash_value, parse_number
from clickodds.kernels.timestamps import MISSING_TIMESTAMP, parse_timestamp
from clickodds.serialization import ITEM_SEPARATOR

MAX_VALUE_BYTES = 4096
"""Longer values are truncated, because each impression copies the request's values."""
RESERVE_BYTES = MAX_VALUE_BYTES + 16
TIME_SCRATCH_BYTES = 24
"""The size of the scratch space at the start of the text, where time features are formatted."""
# Source kinds. WEEKDAY, HOUR and TIME are in the order of `mapping.TIME_PATHS`.
FIRST_MATCH, ALL_MATCHES, CONSTANT, WEEKDAY, HOUR, TIME, UNFILLED = range(7)
NO_IMPRESSION, INVALID_TIMESTAMP, BUFFER_FULL = 0, -3, -4
SUCCESS = 1
# Column indices of the source table and the replacement table. Both are sorted by _COLUMN.
_COLUMN, _KIND, _NODE, _CONSTANT_START, _CONSTANT_END, _IS_VERBATIM = range(6)
_FIRST_PART, _END_PART, _MIN_ZERO_ID_LENGTH = range(6, 9)
_HASH = 1
_MAX_TIMESTAMP_BYTES = 64
_SEPARATOR, _LETTER_E, _ZERO, _HYPHEN = ITEM_SEPARATOR.encode() + b"e0-"


@kernel
def _write_value(
    text: ByteArray,
    start: int,
    end: int,
    replacements: Int64Array,
    scale: float,
    output: ByteArray,
    offset: int,
) -> int:
    # Bounds the work that is repeated for each impression.
    end = min(end, start + MAX_VALUE_BYTES + 1)
    if len(replacements):
        value_hash = np.int64(hash_value(text, start, end, np.uint64(0))[0] >> np.uint64(1))
        for replacement in range(len(replacements)):
            if replacements[replacement, _HASH] == value_hash:
                start = replacements[replacement, _CONSTANT_START]
                end = replacements[replacement, _CONSTANT_END]
                break
    if scale != 1 and end > start:
        status, _, value = parse_number(text, start, end, True)
        if status != NOT_A_NUMBER:  # Otherwise the encoder rejects the value and reports it.
            micros = min(max(value * scale * 1e6, -1e18), 1e18)
            offset = format_integer(round(micros), output, offset)
            output[offset] = _LETTER_E
            return format_integer(-6, output, offset + 1)
    return copy_truncated(text, start, end, output, offset, MAX_VALUE_BYTES)


@kernel
def _is_zero_id(text: ByteArray, start: int, end: int, min_length: int) -> bool:
    for index in range(start, min(end, start + MAX_VALUE_BYTES)):
        if text[index] != _ZERO and text[index] != _HYPHEN:
            return False
    return end - start >= min_length


@kernel
def _compute_time_feature(kind: int, timestamp: int) -> int:
    hours = timestamp // 3_600_000
    return timestamp if kind == TIME else hours % 24 if kind == HOUR else (hours // 24 + 4) % 7


@kernel
def write_rows(
    text: ByteArray,
    offset: int,
    now: int,
    compiled_mapping: tuple[
        Int64Array, Int64Array, Int64Array, Int64Array, Float64Array, Int64Array, int, int, int, int
    ],
    scratch: tuple[Int64Array, Int64Array, Int64Array, Int64Array],
    output: ByteArray,
    spans: Int64Array,
    kinds: ByteArray,
    row_offsets: Int64Array,
) -> tuple[int, int]:
    """Return SUCCESS or an error code, and the index of the request that caused the error.

    `row_offsets` receives the index of each request's first row.
    """
    edges, sources, replacements, replacement_offsets, scales, parts = compiled_mapping[:6]
    time_node, fallback_time_node, utc_offset, rules = compiled_mapping[6:]
    stack, matches, match_lists, cursors = scratch
    row = size = row_offsets[0] = 0
    for request_index in range(len(row_offsets) - 1):
        offset, impression_count = scan_request(
            text, offset, edges, stack, matches, match_lists, rules
        )
        if impression_count <= NO_IMPRESSION:
            return impression_count, request_index
        if row + impression_count > len(spans):
            return BUFFER_FULL, request_index
        for scope in range(1, impression_count + 1):
            timestamp, match = now, match_lists[scope * (time_node & 1), time_node, 0]
            match = match_lists[0, fallback_time_node, 0] if match == NOT_FOUND else match
            if match != NOT_FOUND:
                start, end = matches[match, START], matches[match, END]
                timestamp = (
                    parse_timestamp(text, start, end, 0)
                    if end - start <= _MAX_TIMESTAMP_BYTES
                    else MISSING_TIMESTAMP
                )
                if timestamp < 10**11:  # Unparsable, or a date such as 20240305 read as seconds.
                    return INVALID_TIMESTAMP, request_index
            filled_column = -1
            for source in sources:
                column, kind, node = source[_COLUMN], source[_KIND], source[_NODE]
                match = (
                    match_lists[scope * (node & 1), node, 0] if kind <= ALL_MATCHES else NOT_FOUND
                )
                if column == filled_column or (kind <= ALL_MATCHES and match == NOT_FOUND):
                    continue
                if WEEKDAY <= kind <= TIME and timestamp == MISSING_TIMESTAMP:
                    continue
                if source[_MIN_ZERO_ID_LENGTH] and _is_zero_id(
                    text, matches[match, START], matches[match, END], source[_MIN_ZERO_ID_LENGTH]
                ):
                    continue
                source_parts = parts[source[_FIRST_PART] : source[_END_PART]]
                if len(source_parts):
                    reset_cursors(source_parts, match_lists, scope, cursors)
                filled_column, kinds[row, column], spans[row, column, 0] = column, kind, size
                first_index = replacement_offsets[column]
                end_index = first_index if source[_IS_VERBATIM] else replacement_offsets[column + 1]
                active_replacements = replacements[first_index:end_index]
                scale = 1.0 if source[_IS_VERBATIM] else scales[column]
                while kind != UNFILLED:
                    if kind <= ALL_MATCHES:
                        start, end = matches[match, START], matches[match, END]
                        match = matches[match, NEXT]
                    elif kind == CONSTANT:
                        start, end = source[_CONSTANT_START], source[_CONSTANT_END]
                    else:
                        time_feature = _compute_time_feature(kind, timestamp + utc_offset)
                        start, end = 0, format_integer(time_feature, text, 0)
                    if size + RESERVE_BYTES > len(output):
                        return BUFFER_FULL, request_index
                    if len(source_parts):
                        size = write_parts(
                            text,
                            matches,
                            start,
                            source_parts,
                            cursors,
                            output,
                            size,
                            MAX_VALUE_BYTES,
                        )
                    else:
                        size = _write_value(
                            text, start, end, active_replacements, scale, output, size
                        )
                    is_full = size - spans[row, column, 0] >= MAX_VALUE_BYTES
                    if kind != ALL_MATCHES or match == NOT_FOUND or is_full:
                        break
                    output[size] = _SEPARATOR
                    size += 1
                spans[row, column, 1] = size
            row += 1
        row_offsets[request_index + 1] = row
    return SUCCESS, 0
