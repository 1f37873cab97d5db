"""Compute an Arrow body's decoded size from its metadata, before decoding it.

Compression, dictionaries, views and nulls let a small body expand to an arbitrary size, and
pyarrow allocates whatever a message declares.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickodds.arrays import Int64Array
from clickodds.inputs.arrow_reader import is_list_type

FILE_MAGIC = b"ARROW1"
MAX_SCHEMA_BYTES = 128 << 10
_MAX_NUMBER_TEXT_BYTES = 32

# Field indices in the FlatBuffers tables of Arrow's File.fbs and Message.fbs.
_FOOTER_DICTIONARIES, _FOOTER_RECORD_BATCHES = 2, 3
_MESSAGE_HEADER = 2
_DICTIONARY_DATA = 1
_BATCH_NODES, _BATCH_BUFFERS, _BATCH_COMPRESSION = 1, 2, 3


@dataclass
class DeclaredSize:
    rows: int = 0
    values: int = 0
    bytes: int = 0
    """A dictionary counts once per record batch, because each batch validates and copies it."""
    messages: int = 0


def _resolve_field_offset(metadata: bytes, table_offset: int, field_index: int) -> int | None:
    """Return the offset that a FlatBuffers field points to, or None if the field is absent.

    pyarrow has already verified these offsets.
    """
    vtable_offset = table_offset - struct.unpack_from("<i", metadata, table_offset)[0]
    entry_offset = 4 + 2 * field_index
    if entry_offset >= struct.unpack_from("<H", metadata, vtable_offset)[0]:
        return None
    relative_offset: int = struct.unpack_from("<H", metadata, vtable_offset + entry_offset)[0]
    offset = table_offset + relative_offset
    return offset + struct.unpack_from("<I", metadata, offset)[0] if relative_offset else None


def _read_struct_vector(
    metadata: bytes, table_offset: int, field_index: int, struct_format: str = "<QQ"
) -> list[Any]:
    if (offset := _resolve_field_offset(metadata, table_offset, field_index)) is None:
        return []
    size = struct.calcsize(struct_format) * struct.unpack_from("<I", metadata, offset)[0]
    return list(struct.iter_unpack(struct_format, metadata[offset + 4 : offset + 4 + size]))


def _validate_schema_size(size_bytes: int) -> None:
    if size_bytes > MAX_SCHEMA_BYTES:
        raise pa.ArrowInvalid(f"the schema is truncated or exceeds {MAX_SCHEMA_BYTES} bytes")


def _iter_file_messages(body: bytes) -> Iterator[Any]:
    """Yield the messages that the footer lists, which are the ones pyarrow's reader will load."""
    _validate_schema_size(footer_size := struct.unpack_from("<I", body[-10:])[0])
    pa.ipc.open_file(body)  # Verifies the footer's offsets.
    footer = body[-10 - footer_size : -10]
    root_offset = struct.unpack_from("<I", footer)[0]
    for field_index in (_FOOTER_DICTIONARIES, _FOOTER_RECORD_BATCHES):
        blocks = _read_struct_vector(footer, root_offset, field_index, "<QI4xQ")
        for offset, metadata_length, _ in blocks:
            message = pa.ipc.read_message(pa.py_buffer(memoryview(body)[offset:]))
            if message.metadata.size + 8 != metadata_length:
                raise pa.ArrowInvalid("the footer does not match the batches")
            yield message


def _read_batch_size(message: Any) -> tuple[int, int, int]:
    """Return the row count, the value count and the size in bytes."""
    metadata = message.metadata.to_pybytes()
    batch = _resolve_field_offset(metadata, struct.unpack_from("<I", metadata)[0], _MESSAGE_HEADER)
    if batch is not None and message.type == "dictionary":
        batch = _resolve_field_offset(metadata, batch, _DICTIONARY_DATA)
    if batch is None:
        raise pa.ArrowInvalid("a message has no record batch")
    lengths = [length for length, _ in _read_struct_vector(metadata, batch, _BATCH_NODES)]
    buffers = _read_struct_vector(metadata, batch, _BATCH_BUFFERS)
    size_bytes = sum(length for _, length in buffers)
    if _resolve_field_offset(metadata, batch, _BATCH_COMPRESSION) is not None:
        body = message.body  # A compressed buffer starts with its uncompressed size.
        for offset, length in buffers:
            if length:
                size_bytes += max(struct.unpack_from("<q", body, offset)[0], 0)
    return lengths[0] if lengths else 0, sum(lengths), size_bytes


def read_declared_size(body: bytes, max_messages: int) -> DeclaredSize:
    """Sum the declared sizes, stopping once the message count exceeds `max_messages`."""
    total, dictionary_bytes = DeclaredSize(), 0
    is_file = body.startswith(FILE_MAGIC)
    for message in _iter_file_messages(body) if is_file else pa.ipc.MessageReader.open_stream(body):
        total.messages += 1
        if total.messages > max_messages:
            break
        if message.metadata_version < pa.ipc.MetadataVersion.V5:
            raise pa.ArrowInvalid("formats older than Arrow 1.0 are not supported")
        if message.type == "schema":
            _validate_schema_size(message.metadata.size)
            continue
        if message.type not in ("dictionary", "record batch"):
            raise pa.ArrowInvalid(f"unsupported message type {message.type!r}")
        row_count, value_count, size_bytes = _read_batch_size(message)
        total.values += value_count
        total.bytes += size_bytes
        if message.type == "dictionary":
            dictionary_bytes += size_bytes + value_count
        else:
            total.rows += row_count
            total.bytes += dictionary_bytes
    return total


def _estimate_text_lengths(array: Any) -> Int64Array:
    """Return an upper bound on each value's length as text, in bytes."""
    data_type = array.type
    if data_type in (pa.string_view(), pa.binary_view()):
        buffer = array.buffers()[1] or b""
        views = np.frombuffer(buffer, np.uint32, 4 * len(array), 16 * array.offset)
        return views[::4].astype(np.int64)
    if data_type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return pc.binary_length(array).fill_null(0).to_numpy().astype(np.int64)  # type: ignore[no-any-return]
    if (
        pa.types.is_primitive(data_type)
        or pa.types.is_decimal(data_type)
        or pa.types.is_null(data_type)
    ):
        return np.full(len(array), _MAX_NUMBER_TEXT_BYTES)
    raise pa.ArrowNotImplementedError("the type is not supported")


def estimate_text_bytes(array: Any, *, allow_list: bool = True) -> int:
    """Return an upper bound on the array's size as text.

    Raises:
        pyarrow.ArrowNotImplementedError: The type is unsupported, such as a struct or nested list.
    """
    if is_list_type(array.type) and allow_list:
        return estimate_text_bytes(array.values, allow_list=False) + len(array.values)
    if pa.types.is_dictionary(array.type):
        lengths = _estimate_text_lengths(array.dictionary)
        return int(lengths.sum() + lengths[array.indices.drop_null().to_numpy()].sum())
    return int(_estimate_text_lengths(array).sum())
