"""JSON Lines with one flat object per line, parsed by the same scanner as service requests."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickodds.arrays import ByteArray, Int64Array
from clickodds.errors import InputError
from clickodds.inputs.json_reader import MAX_UNKNOWN_COLUMNS, JsonReader
from clickodds.inputs.raw_batch import RawBatch
from clickodds.kernels.jit import kernel
from clickodds.kernels.normalization import EXPONENT_MARKER
from clickodds.schema.fields import Field
from clickodds_training.io.data_source import (
    NESTED_COLUMN_REASON,
    ArrowTable,
    ColumnSpec,
    DataSource,
    LogError,
    TableChunk,
    TypedAccess,
    add_error_location,
)
from clickodds_training.io.files import INVALID_UTF8_MESSAGE, InputFile
from clickodds_training.threads import map_in_order

LineChunk = tuple[list[msgspec.Raw], Int64Array]
"""Lines of valid JSON, and their line numbers."""

decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

_RAW_DECODER = msgspec.json.Decoder(msgspec.Raw)
_STRING_OR_CONSTANT = re.compile(rb'("(?:[^"\\]|\\.)*+"?)|(NaN|-?Infinity)')
_LINE_CHUNK_SIZE = 8192


def _quote_constant(match: re.Match[bytes]) -> bytes:
    return match[1] or b'"%b"' % match[2]


def validate_line(line: bytes) -> msgspec.Raw:
    """Raises `msgspec.DecodeError` if `line` is not one JSON value."""
    try:
        return _RAW_DECODER.decode(line)
    except msgspec.DecodeError:  # Python's json module writes NaN and Infinity without quotes.
        return _RAW_DECODER.decode(_STRING_OR_CONSTANT.sub(_quote_constant, line))


def _validate_each_line(file: InputFile, block: bytes, first_line_number: int) -> LineChunk:
    lines, line_numbers = [], []
    for line_number, line in enumerate(block.split(b"\n"), first_line_number):
        if line.strip():
            try:
                line.decode()
                lines.append(validate_line(line))
            except UnicodeError:
                raise LogError(f"{file.path}, line {line_number}: {INVALID_UTF8_MESSAGE}") from None
            except (msgspec.DecodeError, RecursionError) as error:
                message = f"expected one JSON object per line ({error})"
                raise LogError(f"{file.path}, line {line_number}: {message}") from None
            line_numbers.append(line_number)
    return lines, np.array(line_numbers)


def _has_one_value_per_line(values: list[msgspec.Raw], block: bytes) -> bool:
    """msgspec also accepts two values on a line, or a value that spans lines."""
    newlines = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
    lengths = np.diff(newlines, prepend=-1, append=len(block)) - 1 - block.endswith(b"\r")
    return bool(lengths.tolist() == list(map(len, values)))


def _validate_block(file: InputFile, block: bytes, first_line_number: int) -> LineChunk:
    with suppress(UnicodeError, msgspec.DecodeError, RecursionError):
        if not block.isascii():
            block.decode()
        if _has_one_value_per_line(lines := _RAW_DECODER.decode_lines(block), block):
            return lines, np.arange(first_line_number, first_line_number + len(lines))
    return _validate_each_line(file, block, first_line_number)


def read_json_lines(file: InputFile, chunk_size: int = _LINE_CHUNK_SIZE) -> Iterator[LineChunk]:
    """Yield the non-blank lines, or raise `LogError` at the first that is not valid JSON."""
    for block, first_line_number in file.read_numbered_blocks():
        lines, line_numbers = _validate_block(file, block, first_line_number)
        for start in range(0, len(lines), chunk_size):
            yield lines[start : start + chunk_size], line_numbers[start : start + chunk_size]


@kernel
def _gather_column(
    data: ByteArray, spans: Int64Array, column: int, offsets: Int64Array, out: ByteArray
) -> None:
    for row in range(len(spans)):
        value = data[spans[row, column, 0] : spans[row, column, 1]]
        destination = out[offsets[row] :]
        for index in range(len(value)):
            destination[index] = value[index]


def _build_string_array(raw_batch: RawBatch, column: int) -> Any:
    spans, offsets = raw_batch.spans, np.zeros(len(raw_batch) + 1, np.int64)
    np.cumsum(spans[:, column, 1] - spans[:, column, 0], out=offsets[1:])
    _gather_column(raw_batch.data, spans, column, offsets, text := np.empty(offsets[-1], np.uint8))
    array = pa.LargeStringArray.from_buffers(len(raw_batch), *map(pa.py_buffer, (offsets, text)))
    if EXPONENT_MARKER in text:
        return pc.replace_substring(array, chr(EXPONENT_MARKER), "e+")
    return array


def build_string_table(raw_batch: RawBatch, columns: Sequence[str]) -> ArrowTable:
    """`columns` names the batch's columns in order. An absent value becomes an empty string."""
    return pa.table(
        {name: _build_string_array(raw_batch, index) for index, name in enumerate(columns)}
    )


def _matches_specs(lines: list[msgspec.Raw], specs: dict[str, ColumnSpec | None]) -> bool:
    """Check with the fast scanner that `lines` have no new key, list or object."""
    flat_columns = [name for name, spec in specs.items() if spec != NESTED_COLUMN_REASON] or [""]
    list_columns = [name for name, spec in specs.items() if isinstance(spec, Field)]
    try:
        raw_batch = JsonReader(flat_columns, list_columns).read_objects(lines)
    except InputError:
        return False
    unknown = raw_batch.unknown_columns
    starts, ends = unknown[np.unique(unknown[:, 3], return_index=True)[1], 1:3].T
    return bool(specs) and set(map(raw_batch.decode_span, starts, ends)) <= specs.keys()


def _scan_columns(file: InputFile) -> dict[str, ColumnSpec | None]:
    """Scan the whole file, since a key may first appear on the last line. Scalars map to None."""
    specs: dict[str, ColumnSpec | None] = {}
    for lines, line_numbers in read_json_lines(file):
        if _matches_specs(lines, specs):
            continue
        for line, line_number in zip(lines, line_numbers, strict=True):
            try:
                members = decode_members(line)
            except msgspec.ValidationError:
                raise LogError(f"{file.path}, line {line_number}: expected a JSON object") from None
            for name, value in members.items():
                spec = specs.setdefault(name, None)
                if spec != NESTED_COLUMN_REASON and memoryview(value)[0] in b"[{":
                    if re.match(rb"\{|\[\s*[\[{]", value):
                        specs[name] = NESTED_COLUMN_REASON
                    elif spec is None:
                        specs[name] = Field(name=name, kind="list")
            if len(specs) > MAX_UNKNOWN_COLUMNS:
                message = f"more than {MAX_UNKNOWN_COLUMNS} distinct keys"
                raise LogError(f"{file.path}, line {line_number}: {message}")
    return specs


def _read_arrays(file: InputFile, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
    """A column is None in a chunk where its values have no common Arrow type."""
    for lines, _ in read_json_lines(file):
        objects, arrays = list(map(msgspec.json.decode, lines)), dict.fromkeys(columns)
        for name in columns:
            with suppress(pa.ArrowException, OverflowError):
                arrays[name] = pa.array([members.get(name) for members in objects])
        yield arrays


def _find_types(file: InputFile, columns: Sequence[str]) -> dict[str, list[Any]]:
    types: dict[str, dict[Any, None]] = {name: {} for name in columns}
    try:
        for arrays in _read_arrays(file, columns):
            for name, array in arrays.items():
                types[name].setdefault(None if array is None else array.type)
    except msgspec.ValidationError:  # A number is out of range, so it can only be copied as text.
        return {}
    return {name: list(found) for name, found in types.items()}


def detect_format(file: InputFile) -> DataSource | None:
    head = file.read_head()
    if re.match(r"\s*\[\s*\{", head):
        raise LogError(f"{file.path}: is one JSON array; write one object per line (JSON Lines)")
    # Accept a comment above the first object, so that it is reported as invalid JSON.
    if not re.match(r"\s*([/#`].*\s*)?\{", head):
        return None
    specs = _scan_columns(file)

    def read_chunks(columns: Sequence[str]) -> Iterator[TableChunk]:
        reader = JsonReader(columns, columns)

        def parse_chunk(chunk: LineChunk) -> TableChunk:
            lines, line_numbers = chunk
            with add_error_location(str(file.path), "line", line_numbers):
                raw_batch = reader.read_objects(lines)
            return build_string_table(raw_batch, columns), line_numbers

        return map_in_order(parse_chunk, read_json_lines(file))

    return DataSource(
        str(file.path),
        "JSON Lines",
        tuple(specs),
        read_chunks,
        row_unit="line",
        column_specs={name: spec for name, spec in specs.items() if spec is not None},
        typed_access=TypedAccess(
            partial(_find_types, file, list(specs)), partial(_read_arrays, file)
        ),
    )
