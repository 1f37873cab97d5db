"""Reads a `RawBatch` from an Arrow table, and therefore from Polars and pandas frames."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickodds.arrays import ByteArray, Int64Array
from clickodds.errors import InputError
from clickodds.inputs.raw_batch import ABSENT, ALL_ROWS, RawBatch, find_imprecise_float
from clickodds.kernels.hashing import hash_name
from clickodds.kernels.jit import PADDING, kernel
from clickodds.serialization import ITEM_SEPARATOR

_STRING_TYPE = pa.large_string()
_LOW_PRECISION_TYPE_IDS = (pa.float16().id, pa.float32().id)


def is_list_type(data_type: Any) -> bool:
    predicates = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(predicate(data_type) for predicate in predicates)


def cast_to_text(values: Any) -> Any:
    """Cast an Arrow array to `large_string`, formatting values as a CSV file or JSON would."""
    data_type = values.type
    if data_type == _STRING_TYPE:
        return values
    if pa.types.is_dictionary(data_type):
        return cast_to_text(values.dictionary).take(values.indices)
    if is_list_type(data_type):
        lists = values.cast(pa.large_list(data_type.value_type))
        if is_list_type(data_type.value_type):
            raise pa.ArrowInvalid("nested lists are not supported")
        items = cast_to_text(lists.values).fill_null("")
        text_lists = pa.LargeListArray.from_arrays(lists.offsets, items)
        return pc.binary_join(text_lists, pa.scalar(ITEM_SEPARATOR, _STRING_TYPE))
    if pa.types.is_floating(data_type):
        # Arrow formats a large id as 1e+12, which the encoder would reject as a rounded id.
        floats = values.cast(pa.float64())
        is_integer = pc.and_(
            pc.equal(pc.floor(floats), floats), pc.less_equal(pc.abs(floats), 2.0**53)
        )
        integers = pc.if_else(is_integer, floats, 0).cast(pa.int64())
        return pc.if_else(is_integer, integers.cast(_STRING_TYPE), values.cast(_STRING_TYPE))
    return values.cast(_STRING_TYPE)


def decode_arrow(values: Any, column_name: str) -> Any:
    """Convert an Arrow array to a `large_string` array in which nulls are empty strings.

    Raises:
        InputError: The array's type has no text representation.
    """
    try:
        texts = cast_to_text(values)
    except pa.ArrowException as error:
        # Both parts are truncated because a request controls their length.
        message = f"cannot read {str(values.type)[:100]} as text: {str(error)[:200]}"
        raise InputError(message, field=column_name) from None
    return texts.fill_null("") if texts.null_count else texts


def find_imprecise_row(values: Any) -> int | None:
    """In a float16 or float32 array, find the first value too large to be an exact id."""
    if values.type.id not in _LOW_PRECISION_TYPE_IDS:
        return None
    return find_imprecise_float(values.to_numpy(zero_copy_only=False))


def _create_readonly_view(buffer: Any) -> memoryview:
    # numba would compile a kernel twice if it received both writable and read-only arrays.
    return memoryview(buffer or b"").toreadonly()


def get_string_buffers(values: Any) -> tuple[ByteArray, Int64Array]:
    """Return zero-copy views of the data and offsets buffers of a `large_string` array."""
    _, offsets, data = map(_create_readonly_view, values.buffers())
    return (
        np.frombuffer(data, np.uint8),
        np.frombuffer(offsets, np.int64, len(values) + 1, 8 * values.offset),
    )


def _decode_column(chunks: Any, name: str, accepts_list: bool) -> Any:
    # combine_chunks copies even a single chunk.
    values = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    if not accepts_list and values.type != _STRING_TYPE and is_list_type(values.type):
        raise InputError("expected one value per row, not a list", field=name)
    return decode_arrow(values, name)


@kernel
def _fill_spans(offsets: Int64Array, spans: Int64Array) -> None:
    for row in range(spans.shape[0]):
        for column in range(spans.shape[1]):
            spans[row, column, 0] = offsets[column, row]
            spans[row, column, 1] = offsets[column, row + 1]


def read_arrow_table(
    frame: Any, columns: Sequence[str], list_columns: Collection[str] = ()
) -> RawBatch:
    """Read `columns` from any object that `pyarrow.table` accepts."""
    table = frame if isinstance(frame, pa.Table) else pa.table(frame)
    row_count, name_counts = table.num_rows, Counter(table.column_names)
    offsets = np.empty((len(columns), row_count + 1), np.int64)
    buffers: list[Any] = []
    size = 0
    for column_index, name in enumerate(columns):
        if name_counts[name] > 1:
            raise InputError("duplicate column name", field=name)
        if not (name_counts[name] and row_count):
            offsets[column_index] = ABSENT
            continue
        texts = _decode_column(table.column(name), name, name in list_columns)
        column_data, column_offsets = get_string_buffers(texts)
        start, end = int(column_offsets[0]), int(column_offsets[-1])
        np.add(column_offsets, size - start, out=offsets[column_index])
        buffers.append(column_data[start:end])
        size += end - start
    unknown_names = []
    for name in name_counts:
        if name not in columns:
            buffers.append(name.encode())
            unknown_names.append((ALL_ROWS, size, size + len(buffers[-1]), hash_name(name) >> 1))
            size += len(buffers[-1])
    spans = np.empty((row_count, len(columns), 2), np.int64)
    _fill_spans(offsets, spans)
    data = np.frombuffer(bytearray().join([*buffers, PADDING]), np.uint8)
    is_complete = all(name in name_counts for name in columns)
    unknown_columns = np.array(unknown_names, np.int64).reshape(-1, 4)
    return RawBatch(tuple(columns), data, spans, is_complete, unknown_columns)
