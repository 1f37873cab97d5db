"""Streaming CSV and TSV with Arrow's parser. Polars' parser silently pads a short row."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from clickodds.arrays import BoolArray, Int64Array
from clickodds.inputs.arrow_reader import cast_to_text, get_string_buffers
from clickodds_training.io.data_source import ArrowTable, DataSource, LogError, TableChunk
from clickodds_training.io.files import (
    BLOCK_BYTES,
    INVALID_UTF8_MESSAGE,
    ROW_TOO_LONG_MESSAGE,
    InputFile,
    count_lines,
    is_last_line_too_long,
)
from clickodds_training.threads import map_in_order

# Arrow reports these two conditions only in the text of its exception.
_NO_ROWS_MESSAGES = ("Empty CSV file", "Could not skip initial")
_ROW_EXCEEDS_BLOCK_MESSAGE = "straddl"


class _ParseError(LogError):
    """Arrow's parser rejected a row, or the row exceeds a block."""


class _Offset(NamedTuple):
    """How much of the file has been read, including the header."""

    byte_count: int
    row_count: int


def may_contain_byte(values: Any, byte: bytes) -> bool:
    """Search the buffers of a string column, which is much faster than searching each value."""
    for chunk in filter(len, values.chunks):
        data, offsets = get_string_buffers(cast_to_text(chunk))
        if byte in data[offsets[0] : offsets[-1]].tobytes():
            return True
    return False


def _get_empty_row_mask(table: ArrowTable) -> BoolArray:
    is_empty = np.ones(len(table), bool)
    for values in table.itercolumns():
        is_empty &= pc.binary_length(values).to_numpy() == 0
        if not is_empty.any():
            break
    return is_empty


def _is_utf8(value: bytes) -> bool:
    try:
        value.decode()
    except UnicodeError:
        return False
    return True


@dataclass
class _InvalidRowHandler:
    """Arrow's callback for a row with the wrong column count. It skips blank rows."""

    delimiter: str
    row_offset: int
    skipped_row_numbers: list[int] = field(default_factory=list)
    error_message: str | None = None
    """The row number and the cause, once a row has been rejected."""

    def __call__(self, row: Any) -> str:
        row_number = self.row_offset + row.number
        if not row.text.strip(f"{self.delimiter} \t\x1a"):
            self.skipped_row_numbers.append(row_number)
            return "skip"
        if row.actual_columns < row.expected_columns:
            hint = "the file may be truncated, or a quote may be unclosed"
        else:
            hint = "the header may lack a name, or a value may lack quotes"
        counts = f"expected {row.expected_columns} columns, found {row.actual_columns}"
        self.error_message = f"row {row_number}: {counts}; {hint}"
        return "error"

    @contextmanager
    def capture_decode_error(self, first_row_number: int) -> Iterator[None]:
        """For an invalid row that is not UTF-8, pyarrow prints a traceback and skips the call."""
        previous_hook = sys.unraisablehook

        def record_error(unraisable: Any) -> None:
            if unraisable.exc_type is UnicodeDecodeError:
                self.error_message = f"from row {first_row_number}: {INVALID_UTF8_MESSAGE}"
            else:
                previous_hook(unraisable)

        sys.unraisablehook = record_error
        try:
            yield
        finally:
            sys.unraisablehook = previous_hook


@dataclass(frozen=True)
class DelimitedReader:
    file: InputFile
    columns: tuple[str, ...]
    delimiter: str
    header_line_count: int = 0
    """The header and any lines above it."""
    quoted: bool = False

    def build_source(self, format_name: str) -> DataSource:
        name = str(self.file.path)
        return DataSource(
            name, format_name, self.columns, self.read_chunks, delimiter=self.delimiter
        )

    def read_chunks(self, columns: Sequence[str]) -> Iterator[TableChunk]:
        """Parse blocks in parallel while each line is one valid row, and serially after that."""
        offset = _Offset(0, 0)
        parse_block = partial(self._parse_block, columns)
        for byte_count, table in map_in_order(parse_block, enumerate(self.file.read_blocks())):
            if table is None:
                yield from self._read_serially(columns, offset)
                return
            rows_before = offset.row_count or self.header_line_count
            offset = _Offset(offset.byte_count + byte_count, rows_before + len(table))
            yield table, np.arange(rows_before + 1, offset.row_count + 1)

    def _parse_block(
        self, columns: Sequence[str], indexed_block: tuple[int, bytes]
    ) -> tuple[int, ArrowTable | None]:
        """Return the block's size, and its table if each line is exactly one valid row."""
        block_index, block = indexed_block
        header_line_count = 0 if block_index else self.header_line_count
        last_column = self.columns[-1]
        types = {last_column: pa.large_binary()} | dict.fromkeys(columns, pa.large_string())
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(block),
                self._build_read_options(len(block) + 1, header_line_count),
                self._build_parse_options(),
                pyarrow.csv.ConvertOptions(
                    check_utf8=not block.isascii(), column_types=types, include_columns=list(types)
                ),
            )
        except pa.ArrowInvalid:
            return len(block), None
        is_valid = (
            0 < len(table) == count_lines(block) - header_line_count
            # A row that ends in a bare CR could offset a line that an unclosed quote consumes.
            and not (b'"' in block and b"\r" in block and re.search(rb"\r(?!\n)", block))
            and not is_last_line_too_long(block)
            # A newline at the end of the last value means that its quote is still open.
            and not table[last_column][-1].as_buffer().to_pybytes().endswith(b"\n")
            and not _get_empty_row_mask(table).any()
        )
        return len(block), table.select(columns) if is_valid else None

    def _read_serially(self, columns: Sequence[str], offset: _Offset) -> Iterator[TableChunk]:
        last_row_number = 0
        # The handler is a Python callback inside Arrow's reader, so a valid file is read without.
        with suppress(_ParseError):
            for table, row_numbers in self._parse_stream(offset, use_handler=False):
                last_row_number = row_numbers[-1]
                yield self._decode_chunk(table, row_numbers, columns)
            return
        for table, row_numbers in self._parse_stream(offset, use_handler=True):
            if (is_new := row_numbers > last_row_number).any():
                yield self._decode_chunk(table.filter(is_new), row_numbers[is_new], columns)

    def _parse_stream(self, offset: _Offset, use_handler: bool) -> Iterator[TableChunk]:
        """Yield all columns as binary, since detecting an empty row requires all of them."""
        handler = _InvalidRowHandler(self.delimiter, offset.row_count)
        skipped = handler.skipped_row_numbers
        header_line_count = 0 if offset.row_count else self.header_line_count
        next_row_number = offset.row_count + header_line_count + 1
        with self.file.open_native(offset.byte_count) as stream:
            batches = self._read_batches(
                stream, header_line_count, handler if use_handler else None
            )
            while True:
                try:
                    with (
                        handler.capture_decode_error(next_row_number)
                        if use_handler
                        else nullcontext()
                    ):
                        batch = next(batches, None)
                except pa.ArrowInvalid as error:
                    if str(error).startswith(_NO_ROWS_MESSAGES):
                        return
                    message = handler.error_message or _format_parse_error(error, next_row_number)
                    raise _ParseError(f"{self.file.path}, {message}") from None
                if batch is None:
                    return
                row_numbers = next_row_number + np.arange(len(batch) + len(skipped))
                row_numbers = np.setdiff1d(row_numbers, skipped, assume_unique=True)[: len(batch)]
                next_row_number = int(row_numbers[-1]) + 1
                skipped[:] = [number for number in skipped if number >= next_row_number]
                yield pa.Table.from_batches([batch]), row_numbers

    def _read_batches(
        self, stream: Any, header_line_count: int, handler: _InvalidRowHandler | None
    ) -> Iterator[Any]:
        batches = pyarrow.csv.open_csv(
            stream,
            self._build_read_options(BLOCK_BYTES, header_line_count),
            self._build_parse_options(newlines_in_values=self.quoted, invalid_row_handler=handler),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(self.columns, pa.large_binary())),
        )
        yield from filter(len, batches)

    def _decode_chunk(
        self, table: ArrowTable, row_numbers: Int64Array, columns: Sequence[str]
    ) -> TableChunk:
        """Validate a binary table, drop its empty rows and decode `columns` as UTF-8."""
        decoded = {name: self._decode_column(table, name, row_numbers) for name in columns}
        if self.quoted:
            self._validate_quotes(table, row_numbers)
        # Arrow accepts a row that spans two blocks.
        row_bytes = sum(pc.binary_length(values).to_numpy() + 1 for values in table.columns)
        if len(too_long := row_numbers[row_bytes > BLOCK_BYTES]):
            raise LogError(f"{self.file.path}, row {too_long[0]}: {ROW_TOO_LONG_MESSAGE}")
        is_empty, table = _get_empty_row_mask(table), pa.table(decoded)
        if is_empty.any():
            return table.filter(~is_empty), row_numbers[~is_empty]
        return table, row_numbers

    def _decode_column(self, table: ArrowTable, name: str, row_numbers: Int64Array) -> Any:
        try:
            return table[name].cast(pa.large_string())
        except pa.ArrowInvalid:
            row = list(map(_is_utf8, table[name].to_pylist())).index(False)
            location = f"{self.file.path}, row {row_numbers[row]}, column {name!r}"
            raise LogError(f"{location}: {INVALID_UTF8_MESSAGE}") from None

    def _validate_quotes(self, table: ArrowTable, row_numbers: Int64Array) -> None:
        """An unclosed quote merges the following rows into one value.

        A line inside a value counts as a row if it has a row's delimiters, and is neither blank
        nor prose, in which a space follows the delimiter.
        """
        delimiter, repeat_count = f"[{self.delimiter}]", min(len(self.columns) - 2, 500)
        cell = rf"[^\n{self.delimiter}]*"
        later_cells = rf"(([^\n {self.delimiter}]{cell})?{delimiter}){{{repeat_count}}}([^ ]|$)"
        embedded_row = rf"\n{cell}{delimiter}{later_cells}" if repeat_count >= 0 else r"\n"
        blank_lines = rf"\n[\s{self.delimiter}]*(\n|$)"
        for name, values in zip(table.column_names, table.columns, strict=True):
            if may_contain_byte(values, b"\n"):
                lines = pc.replace_substring_regex(values, blank_lines, "\n")
                row = pc.index(pc.match_substring_regex(lines, embedded_row), True).as_py()
                if row >= 0:
                    location = f"{self.file.path}, row {row_numbers[row]}, column {name!r}"
                    raise LogError(f"{location}: an unclosed quote spans the following rows")

    def _build_read_options(self, block_bytes: int, header_line_count: int) -> Any:
        return pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=block_bytes,
            skip_rows=header_line_count,
            column_names=self.columns,
        )

    def _build_parse_options(self, **options: Any) -> Any:
        return pyarrow.csv.ParseOptions(
            delimiter=self.delimiter,
            quote_char='"' if self.quoted else False,
            ignore_empty_lines=False,  # Row numbers in error messages count empty lines.
            **options,
        )


def _format_parse_error(error: Exception, first_row_number: int) -> str:
    if _ROW_EXCEEDS_BLOCK_MESSAGE in str(error):
        return f"from row {first_row_number}: {ROW_TOO_LONG_MESSAGE}, or a quote is unclosed"
    return f"from row {first_row_number}: {str(error).splitlines()[0]}"
