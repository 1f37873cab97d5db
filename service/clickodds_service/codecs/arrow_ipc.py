"""Decode and encode Arrow IPC bodies.

This module is imported on the first Arrow request, so other workers never load pyarrow.
"""

import struct
from typing import Any

import numpy as np
import pyarrow as pa

from clickodds.arrays import Float32Array
from clickodds.errors import InputError, MalformedError, TooLargeError
from clickodds.inference.onnx_session import PROBABILITY_OUTPUT
from clickodds.inputs.arrow_reader import decode_arrow, find_imprecise_row
from clickodds_service.codecs.arrow_buffers import BUFFER_LAYOUTS, ArrowBufferReader
from clickodds_service.codecs.arrow_limits import (
    FILE_MAGIC,
    DeclaredSize,
    estimate_text_bytes,
    read_declared_size,
)
from clickodds_service.codecs.columns import (
    ColumnarBatch,
    encode_column_names,
    validate_request_columns,
    validate_request_size,
)
from clickodds_service.settings import Settings

MAX_MESSAGES = 4096
MAX_EXPANSION_FACTOR = 8
"""The limit on a body's decoded size, as a multiple of `max_body_bytes`."""
_SINGLE_THREADED = pa.ipc.IpcReadOptions(use_threads=False)
_PARSE_ERRORS = (pa.ArrowException, OSError, EOFError, LookupError, ValueError, struct.error)


def _create_malformed_error(error: Exception) -> MalformedError:
    return MalformedError(f"the body is not valid Arrow: {str(error)[:300]}")


def _validate_decoded_size(size_bytes: int, settings: Settings) -> None:
    if size_bytes > (max_bytes := MAX_EXPANSION_FACTOR * settings.max_body_bytes):
        raise TooLargeError(f"the Arrow data would expand to more than {max_bytes} bytes")


def validate_declared_size(body: bytes, settings: Settings) -> DeclaredSize:
    """Check the size that the body's metadata declares against the limits, without decoding."""
    try:
        size = read_declared_size(body, MAX_MESSAGES)
    except _PARSE_ERRORS as error:
        raise _create_malformed_error(error) from None
    if size.messages > MAX_MESSAGES:
        raise TooLargeError(f"the Arrow body exceeds the limit of {MAX_MESSAGES} batches")
    validate_request_size(settings, size.rows, 0, size.values)
    _validate_decoded_size(size.bytes, settings)
    return size


def _read_record_batches(body: bytes) -> tuple[Any, list[Any]]:
    if body.startswith(FILE_MAGIC):
        reader = pa.ipc.open_file(body, options=_SINGLE_THREADED)
        batches = [reader.get_batch(index) for index in range(reader.num_record_batches)]
    else:
        batches = list(reader := pa.ipc.open_stream(body, options=_SINGLE_THREADED))
    for batch in batches:
        batch.validate(full=True)  # The kernels do no bounds checking.
    return reader.schema, batches


def _estimate_column_bytes(array: Any, name: str) -> int:
    try:
        return estimate_text_bytes(array)
    except pa.ArrowException as error:
        message = f"cannot read {str(array.type)[:100]} as text: {str(error)[:200]}"
        raise InputError(message, field=name) from None


def decode_arrow_columns(body: bytes, settings: Settings) -> ColumnarBatch:
    """Decode a body that has passed `validate_declared_size`."""
    try:
        schema, batches = _read_record_batches(body)
        names = tuple(schema.names)
    except _PARSE_ERRORS as error:
        raise _create_malformed_error(error) from None
    row_count = sum(map(len, batches))
    validate_request_size(settings, row_count, len(names), row_count * len(names))
    validate_request_columns(names)
    reader = ArrowBufferReader(encode_column_names(names)[0])
    list_columns: set[str] = set()
    decode_errors: dict[str, str] = {}
    imprecise_rows: dict[str, int] = {}
    converted_bytes = row_offset = 0
    for batch in filter(len, batches):
        for column_index, array in enumerate(batch.columns):
            if array.type.id not in BUFFER_LAYOUTS:
                name = names[column_index]
                if (imprecise_row := find_imprecise_row(array)) is not None:
                    imprecise_rows.setdefault(name, row_offset + imprecise_row)
                if pa.types.is_nested(array.type):
                    list_columns.add(name)
                try:
                    converted_bytes += _estimate_column_bytes(array, name)
                    _validate_decoded_size(converted_bytes, settings)
                    array = decode_arrow(array, name)
                except TooLargeError:
                    raise
                except InputError as error:
                    decode_errors[name] = error.message
                    continue
            reader.add_array(column_index, row_offset, array)
        row_offset += len(batch)
    data, spans, text_bytes = reader.compute_spans(row_count, len(names))
    _validate_decoded_size(text_bytes, settings)
    return ColumnarBatch(names, data, spans, list_columns, decode_errors, imprecise_rows)


def encode_arrow_probabilities(
    columns: dict[str, Float32Array], version: str, as_file: bool
) -> bytes:
    schema = pa.schema([(name, pa.float32()) for name in columns], {"version": version})
    arrays = [
        pa.Array.from_buffers(pa.float32(), len(column), [None, pa.py_buffer(column)])
        for column in columns.values()
    ]
    sink = pa.BufferOutputStream()
    with (pa.ipc.new_file if as_file else pa.ipc.new_stream)(sink, schema) as writer:
        writer.write_batch(pa.RecordBatch.from_arrays(arrays, schema=schema))
    return bytes(sink.getvalue())


def warm_up_arrow(settings: Settings) -> None:
    """Trigger pyarrow's lazy loading of its compute kernels and, if installed, of pandas."""
    columns = {PROBABILITY_OUTPUT: np.zeros(1, np.float32)}
    decode_arrow_columns(encode_arrow_probabilities(columns, "", False), settings)
