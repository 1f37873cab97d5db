"""Writing tables to CSV, TSV or Parquet files atomically."""

import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from clickodds.arrays import ByteArray, Int64Array
from clickodds.artifacts.versions import is_bundle
from clickodds.errors import ClickoddsError, InputError
from clickodds.filesystem import validate_local_path, write_atomically
from clickodds.inputs.arrow_reader import get_string_buffers
from clickodds.kernels.jit import kernel
from clickodds.serialization import ITEM_SEPARATOR
from clickodds_training.io.data_source import ArrowTable
from clickodds_training.threads import map_in_order

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_PARQUET_SUFFIX = ".parquet"
_STRING_TYPE = pa.large_string()
_SPACE = ord(" ")
# CSV injection: a spreadsheet evaluates a value that matches this, unless it is a number.
_FORMULA_PATTERN = r"^(\s*[=+\-@]|[\t\r])"
_MAY_START_FORMULA = np.array([not 32 < byte < 128 or chr(byte) in "=+-@" for byte in range(256)])
_NUMBER_PATTERN = r"^\s*[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?\s*$"


@contextmanager
def open_output_file(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` on success and keeps its permissions."""
    validate_local_path(path)
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"{path} is not a regular file")
    if is_bundle(target.parent):
        raise InputError(f"{path} is inside a version, which is immutable; choose another path")
    try:
        with suppress(FileExistsError):
            target.parent.mkdir(parents=True)
        with (
            write_atomically(target, durable=True) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            if target.exists():
                temporary_path.chmod(target.stat().st_mode)
            yield file
    except OSError as error:
        raise ClickoddsError(f"cannot write {path}: {error.strerror or error}") from error


@kernel
def _may_need_escaping(data: ByteArray, offsets: Int64Array) -> bool:
    """Check the buffers of a string array for a possible formula or list separator."""
    found = False
    for row in range(len(offsets) - 1):
        if offsets[row] < offsets[row + 1]:
            found |= _MAY_START_FORMULA[data[offsets[row]]]
    used_bytes = data[offsets[0] : offsets[-1]]
    for index in range(len(used_bytes)):
        found |= used_bytes[index] < _SPACE
    return found


def join_list_items(values: Any) -> pl.Series:
    """Replace the internal separator with "|". A list from JSON also ends with one."""
    text = pl.Series(values).str.strip_suffix(ITEM_SEPARATOR)
    return text.str.replace_all(ITEM_SEPARATOR, "|", literal=True)


def _format_column(values: Any) -> tuple[Any, int]:
    """Convert to strings, join list items with "|" and prefix formulas with an apostrophe.

    Returns:
        The strings, and the number of formulas.
    """
    if values.type != _STRING_TYPE:
        return pl.Series(values).cast(pl.String).to_arrow(), 0
    if not any(_may_need_escaping(*get_string_buffers(chunk)) for chunk in values.chunks):
        return values, 0
    text = join_list_items(values)
    is_formula = text.str.contains(_FORMULA_PATTERN) & ~text.str.contains(_NUMBER_PATTERN)
    return ("'" + text).zip_with(is_formula, text).to_arrow(), int(is_formula.sum())


def replace_empty_with_null(values: Any) -> Any:
    if values.type != _STRING_TYPE:
        return values
    is_nonempty = pc.cast(pc.binary_length(values), pa.bool_())
    return values if pc.all(is_nonempty).as_py() else pc.if_else(is_nonempty, values, None)


def _serialize_rows(table: ArrowTable, delimiter: str) -> tuple[memoryview, int]:
    """Return the lines and the number of escaped formulas."""
    columns, formula_counts = zip(*map(_format_column, table.columns), strict=True)
    names = table.column_names
    options = pyarrow.csv.WriteOptions(
        include_header=False, batch_size=len(table) + 1, delimiter=delimiter, quoting_style="none"
    )
    # Arrow is four times as fast as Polars, but it quotes either every value or none.
    with suppress(pa.ArrowInvalid):  # Raised if a value needs quotes.
        stream = pa.BufferOutputStream()
        pyarrow.csv.write_csv(pa.table(list(columns), names), stream, options)
        return memoryview(stream.getvalue()), sum(formula_counts)
    frame = pl.DataFrame(pa.table(list(map(replace_empty_with_null, columns)), names))
    frame.write_csv(buffer := io.BytesIO(), include_header=False, separator=delimiter)
    return buffer.getbuffer(), sum(formula_counts)


def _start_writeback(file: BinaryIO) -> None:
    """Start writing dirty pages to disk, and let the kernel evict them from the page cache."""
    if sys.platform == "linux":
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _write_delimited(
    file: BinaryIO, schema: Any, tables: Iterable[ArrowTable], delimiter: str
) -> int:
    header = pa.table({name: pa.array([name], _STRING_TYPE) for name in schema.names})
    serialize = partial(_serialize_rows, delimiter=delimiter)
    escaped_count = 0
    for lines, formula_count in map_in_order(serialize, chain([header], tables)):
        file.write(lines)
        _start_writeback(file)
        escaped_count += formula_count
    return escaped_count


def _write_parquet(file: BinaryIO, schema: Any, tables: Iterable[ArrowTable]) -> None:
    # Dictionary encoding and statistics of string columns take longer than scoring does.
    with pq.ParquetWriter(file, schema, use_dictionary=False, write_statistics=False) as writer:
        for table in tables:
            writer.write_table(table)
            _start_writeback(file)


def is_parquet_path(path: Path) -> bool:
    return path.suffix.lower() == _PARQUET_SUFFIX


def write_tables(path: Path, tables: Iterator[ArrowTable]) -> int:
    """Write one or more Arrow tables to one file, in the format that its suffix names.

    Returns:
        The number of cells that were escaped, because a spreadsheet would run them as formulas.
    """
    suffix = path.suffix.lower()
    if suffix not in (*_DELIMITERS, _PARQUET_SUFFIX):
        raise InputError(f"{path}: the name must end in .csv, .tsv or .parquet")
    first_table = next(tables)
    tables = chain([first_table], tables)
    with open_output_file(path) as file:
        if suffix in _DELIMITERS:
            return _write_delimited(file, first_table.schema, tables, _DELIMITERS[suffix])
        _write_parquet(file, first_table.schema, tables)
        return 0
