"""Reads a `RawBatch` from JSON rows without creating a Python object per value.

msgspec validates the syntax first, so these kernels assume valid JSON. Strings are unescaped in
place, and a number retains its original digits.
"""

from collections.abc import Collection, Iterator, Sequence

import msgspec
import numpy as np

from clickodds.arrays import BoolArray, ByteArray, HashArray, Int64Array
from clickodds.errors import InputError
from clickodds.inputs.raw_batch import ABSENT, RawBatch
from clickodds.kernels.hashing import hash_bytes, hash_name
from clickodds.kernels.jit import PADDING, kernel, load_word
from clickodds.kernels.normalization import EXPONENT_MARKER, is_digit
from clickodds.serialization import ITEM_SEPARATOR

MAX_NESTING = 32
MAX_UNKNOWN_COLUMNS = 1024
TOO_DEEP_MESSAGE = f"a value is nested more than {MAX_NESTING} levels deep"
TOO_MANY_COLUMNS_MESSAGE = f"more than {MAX_UNKNOWN_COLUMNS} unknown column names"

_NOT_AN_OBJECT, _NOT_A_SCALAR, _NOT_A_LIST, _TOO_DEEP, _TOO_MANY_COLUMNS = range(1, 6)
_ERROR_MESSAGES = {
    _NOT_AN_OBJECT: "a row must be an object of field names and values",
    _NOT_A_SCALAR: "expected a string, a number, true, false or null",
    _NOT_A_LIST: "expected a list of strings or numbers",
    _TOO_DEEP: TOO_DEEP_MESSAGE,
    _TOO_MANY_COLUMNS: TOO_MANY_COLUMNS_MESSAGE,
}
_QUOTE, _BACKSLASH, _COMMA, _SPACE, _LETTER_E, _LETTER_U = b'"\\, eu'
_OPEN_ARRAY, _CLOSE_ARRAY, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"
_ITEM_SEPARATOR = ord(ITEM_SEPARATOR)
_UNESCAPED = np.frombuffer(bytes.maketrans(b"bfnrt", b"\b\f\n\r\t"), np.uint8)
_ONES, _HIGH_BITS = np.uint64(0x0101010101010101), np.uint64(0x8080808080808080)
_BYTE_INDICES = np.uint64(0x0001020304050607)


@kernel
def skip_whitespace(text: ByteArray, offset: int) -> int:
    while 0 < text[offset] <= _SPACE:
        offset += 1
    return offset


@kernel
def skip_separator(text: ByteArray, offset: int) -> int:
    offset = skip_whitespace(text, offset)
    return skip_whitespace(text, offset + 1) if text[offset] == _COMMA else offset


@kernel
def _find_quote_or_backslash(text: ByteArray, offset: int) -> int:
    while True:  # Tests eight bytes at once: subtracting one borrows only from a matching byte.
        word = load_word(text, offset)
        quotes = word ^ (_ONES * np.uint64(_QUOTE))
        backslashes = word ^ (_ONES * np.uint64(_BACKSLASH))
        match_bits = (
            (quotes - _ONES) & ~quotes | (backslashes - _ONES) & ~backslashes
        ) & _HIGH_BITS
        if match_bits:
            lowest_bit = (match_bits & (~match_bits + np.uint64(1))) >> np.uint64(7)
            return offset + np.int64((lowest_bit * _BYTE_INDICES) >> np.uint64(56))  # type: ignore[return-value]
        offset += 8


@kernel
def _parse_hex(text: ByteArray, offset: int) -> int:
    code_point = 0
    for index in range(offset, offset + 4):
        code_point = code_point * 16 + (text[index] & 0xF) + 9 * (text[index] >> 6)
    return code_point


@kernel
def _write_utf8(text: ByteArray, offset: int, code_point: int) -> int:
    continuation_count = (code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000)
    lead_byte = (0xFF80 >> continuation_count) & 0xFF if continuation_count else 0
    text[offset] = lead_byte | code_point >> (6 * continuation_count)
    for index in range(1, continuation_count + 1):
        text[offset + index] = 0x80 | (code_point >> (6 * (continuation_count - index))) & 0x3F
    return offset + continuation_count + 1


@kernel
def read_string(text: ByteArray, offset: int) -> tuple[int, int]:
    """Unescape a string from after its opening quote. Return its end and the next offset."""
    offset = end = _find_quote_or_backslash(text, offset)
    while text[offset] != _QUOTE:
        if text[offset] != _BACKSLASH:
            text[end] = text[offset]
            offset, end = offset + 1, end + 1
        elif text[offset + 1] != _LETTER_U:
            text[end] = _UNESCAPED[text[offset + 1]]
            offset, end = offset + 2, end + 1
        else:
            code_point = _parse_hex(text, offset + 2)
            offset += 6
            if (
                code_point >> 10 == 0x36
                and text[offset] == _BACKSLASH
                and text[offset + 1] == _LETTER_U
            ):
                code_point = (
                    0x10000 + ((code_point & 0x3FF) << 10) + (_parse_hex(text, offset + 2) & 0x3FF)
                )
                offset += 6
            end = _write_utf8(text, end, code_point)
    return end, offset + 1


@kernel
def read_scalar(text: ByteArray, offset: int) -> tuple[int, int, int]:
    """Return the start, end and next offset. `null` is kept as text, which is a null token."""
    if text[offset] == _QUOTE:
        end, next_offset = read_string(text, offset + 1)
        return offset + 1, end, next_offset
    start = offset
    while text[offset] > _SPACE and text[offset] != _COMMA and text[offset] | 0x20 != _CLOSE_OBJECT:
        if text[offset] | 0x20 == _LETTER_E and is_digit(text[offset + 1]):
            text[offset] = EXPONENT_MARKER
        offset += 1
    return start, offset, offset


@kernel
def is_container_start(byte: int) -> bool:
    return byte | 0x20 == _OPEN_OBJECT  # Brackets and braces differ only in this bit.


@kernel
def _read_list(text: ByteArray, offset: int) -> tuple[int, int]:
    """Join an array's items in place. Return their end and the next offset (-1 if nested)."""
    end = offset
    offset = skip_whitespace(text, offset + 1)
    while text[offset] != _CLOSE_ARRAY:
        if is_container_start(text[offset]):
            return end, -1
        item_start, item_end, offset = read_scalar(text, offset)
        for index in range(item_start, item_end):
            text[end] = text[index]
            end += 1
        text[end] = _ITEM_SEPARATOR
        end += 1
        offset = skip_separator(text, offset)
    return end, offset + 1


@kernel
def skip_value(text: ByteArray, offset: int) -> int:
    """Return the offset after a value, or -1 if its depth exceeds MAX_NESTING."""
    if not is_container_start(text[offset]):
        return read_scalar(text, offset)[2]
    depth = 0
    while depth <= MAX_NESTING:
        byte = text[offset]
        offset += 1
        if byte == _QUOTE:
            offset = read_string(text, offset)[1]
        elif is_container_start(byte):
            depth += 1
        elif byte | 0x20 == _CLOSE_OBJECT:
            depth -= 1
            if depth == 0:
                return offset
    return -1


@kernel
def _scan_rows(
    text: ByteArray,
    offset: int,
    column_hashes: HashArray,
    accepts_list: BoolArray,
    spans: Int64Array,
    unknown_columns: Int64Array,
) -> tuple[int, int, int, int, int, int]:
    """Read rows until the array ends or `spans` is full.

    Return the next offset, the counts of rows, present values and unknown columns, an error code
    (0 for success), and the column of the error (-1 for none).
    """
    row = present_count = unknown_count = 0
    offset = skip_whitespace(text, offset)
    while row < len(spans) and text[offset] != _CLOSE_ARRAY:
        if text[offset] != _OPEN_OBJECT:
            return offset, row, present_count, unknown_count, _NOT_AN_OBJECT, -1
        for column in range(len(column_hashes)):
            spans[row, column, 0] = spans[row, column, 1] = ABSENT
        column, row_unknown_start = -1, unknown_count
        offset = skip_whitespace(text, offset + 1)
        while text[offset] != _CLOSE_OBJECT:
            name_start = offset + 1
            name_end, offset = read_string(text, name_start)
            name_hash = hash_bytes(text, name_start, name_end, np.uint64(0))
            offset = skip_whitespace(text, skip_whitespace(text, offset) + 1)
            # Most rows are in schema order, so the search starts at the next column.
            for _ in range(len(column_hashes)):
                column = column + 1 if column + 1 < len(column_hashes) else 0
                if column_hashes[column] == name_hash:
                    break
            if column_hashes[column] == name_hash:
                if not is_container_start(text[offset]):
                    start, end, offset = read_scalar(text, offset)
                elif text[offset] == _OPEN_ARRAY and accepts_list[column]:
                    start = offset
                    end, offset = _read_list(text, offset)
                    if offset < 0:
                        return offset, row, present_count, unknown_count, _NOT_A_LIST, column
                else:
                    return offset, row, present_count, unknown_count, _NOT_A_SCALAR, column
                present_count += spans[row, column, 0] == ABSENT
                spans[row, column, 0], spans[row, column, 1] = start, end
            else:
                if unknown_count - row_unknown_start == MAX_UNKNOWN_COLUMNS:
                    return offset, row, present_count, unknown_count, _TOO_MANY_COLUMNS, -1
                unknown_columns[unknown_count, 0] = row
                unknown_columns[unknown_count, 1] = name_start
                unknown_columns[unknown_count, 2] = name_end
                unknown_columns[unknown_count, 3] = name_hash
                unknown_count += 1
                offset = skip_value(text, offset)
                if offset < 0:
                    return offset, row, present_count, unknown_count, _TOO_DEEP, -1
            offset = skip_separator(text, offset)
        offset = skip_separator(text, offset + 1)
        row += 1
    return offset, row, present_count, unknown_count, 0, -1


class JsonReader:
    """Reads `columns` from JSON rows. Accepts only `msgspec.Raw` that msgspec has validated."""

    def __init__(
        self, columns: Sequence[str], list_columns: Collection[str] = (), trailer: bytes = b""
    ) -> None:
        """`trailer` is placed in each batch's `data`, directly before the padding."""
        self.columns = tuple(columns)
        self._suffix = trailer + PADDING
        self._column_hashes = np.array([hash_name(name) for name in columns], np.uint64)
        self._accepts_list = np.array([name in list_columns for name in columns])

    def read_objects(self, rows: Sequence[msgspec.Raw]) -> RawBatch:
        text = bytearray(b",").join([*rows, b"]" + self._suffix])
        return self._read_chunk(np.frombuffer(text, np.uint8), 0, len(rows), 0)[0]

    def read_array(self, array: msgspec.Raw, chunk_size: int) -> Iterator[RawBatch]:
        """Yield a JSON array's rows in chunks. An error's `row` is relative to the whole array."""
        text = np.frombuffer(bytearray().join((array, self._suffix)), np.uint8)
        if text[0] != _OPEN_ARRAY:
            raise InputError("expected a list of rows")
        offset, row_offset = skip_whitespace(text, 1), 0
        while text[offset] != _CLOSE_ARRAY:
            batch, offset = self._read_chunk(
                text, offset, min(chunk_size, len(text) // 3), row_offset
            )
            row_offset += len(batch)
            yield batch

    def _read_chunk(
        self, text: ByteArray, offset: int, max_rows: int, row_offset: int
    ) -> tuple[RawBatch, int]:
        spans = np.empty((max_rows, len(self.columns), 2), np.int64)
        # A name and its value take at least five bytes. Untouched pages use no memory.
        unknown_columns = np.empty(
            (min(len(text) // 5, max_rows * MAX_UNKNOWN_COLUMNS), 4), np.int64
        )
        offset, row_count, present_count, unknown_count, error_code, column = _scan_rows(
            text, offset, self._column_hashes, self._accepts_list, spans, unknown_columns
        )
        if error_code:
            field = self.columns[column] if column >= 0 else None
            raise InputError(_ERROR_MESSAGES[error_code], row=row_offset + row_count, field=field)
        is_complete = present_count == row_count * len(self.columns)
        return RawBatch(
            self.columns, text, spans[:row_count], is_complete, unknown_columns[:unknown_count]
        ), offset
