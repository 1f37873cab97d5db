"""Decode the Open Inference Protocol's input tensors. Each tensor is one column."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np

from clickodds.arrays import ByteArray, Int64Array
from clickodds.errors import InputError, MalformedError
from clickodds.inputs.json_reader import read_scalar, skip_separator
from clickodds.inputs.raw_batch import find_imprecise_float
from clickodds.kernels.jit import PADDING, kernel, load_word
from clickodds.serialization import ITEM_SEPARATOR
from clickodds_service.codecs.columns import (
    ColumnarBatch,
    encode_column_names,
    validate_request_columns,
    validate_request_size,
)
from clickodds_service.settings import Settings

Datatype = Literal[
    "BYTES",
    "BOOL",
    "INT8",
    "INT16",
    "INT32",
    "INT64",
    "UINT8",
    "UINT16",
    "UINT32",
    "UINT64",
    "FP16",
    "FP32",
    "FP64",
]
Size = Annotated[int, msgspec.Meta(ge=0, le=2**40)]

_NUMPY_DTYPES = {
    "BOOL": np.dtype("?"),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
_OPEN_ARRAY, _CLOSE_ARRAY, _OPEN_OBJECT, _SEPARATOR = b"[]{" + ITEM_SEPARATOR.encode()


class TensorParameters(msgspec.Struct, gc=False):
    binary_data_size: Size | None = None


class Shape(NamedTuple):
    """Not a list, whose length msgspec checks only after it has decoded every item."""

    row_count: Size
    width: Size = 1


class InputTensor(msgspec.Struct, gc=False):
    name: str
    shape: Shape
    datatype: Datatype
    data: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    parameters: TensorParameters | None = None


@kernel
def _compute_spans(data: ByteArray, descriptors: Int64Array, spans: Int64Array) -> int:
    """Fill `spans`, joining a row's values in place into one list.

    Each row of `descriptors` describes one tensor. Returns the index of the first tensor whose
    data does not match its shape, or -1.
    """
    for column in range(len(descriptors)):
        offset, end_offset, values_per_row, is_length_prefixed = descriptors[column]
        row = item_index = depth = array_start_row = 0
        while offset < end_offset:
            if is_length_prefixed:  # A 4-byte little-endian length precedes each value.
                start = offset + 4
                offset = end = start + np.int64(load_word(data, offset) & np.uint64(0xFFFFFFFF))
            elif data[offset] == _OPEN_ARRAY or data[offset] == _CLOSE_ARRAY:
                if data[offset] == _OPEN_ARRAY:
                    depth, array_start_row = depth + 1, row
                else:
                    depth -= 1
                    # A nested array must contain exactly one row.
                    if depth and values_per_row and row != array_start_row + 1:
                        return column
                if item_index:
                    return column
                offset = skip_separator(data, offset + 1)
                continue
            elif data[offset] == _OPEN_OBJECT:
                return column
            else:
                start, end, offset = read_scalar(data, offset)
                offset = skip_separator(data, offset)
            if end > end_offset or row == len(spans) or not values_per_row:
                return column
            if item_index:
                for gap_offset in range(spans[row, column, 1], start):
                    data[gap_offset] = _SEPARATOR
            else:
                spans[row, column, 0] = start
            spans[row, column, 1] = end
            item_index += 1
            if item_index == values_per_row:
                row, item_index = row + 1, 0
        if values_per_row and row != len(spans):
            return column
        for empty_row in range(row, len(spans)):
            spans[empty_row, column, 0] = spans[empty_row, column, 1] = 0
    return -1


def _convert_binary_to_json(
    tensor: InputTensor, binary_data: memoryview, imprecise_rows: dict[str, int]
) -> bytes:
    """Convert a numeric binary tensor to the equivalent JSON array. NaN becomes null."""
    dtype = _NUMPY_DTYPES[tensor.datatype]
    if len(binary_data) != (expected_bytes := dtype.itemsize * math.prod(tensor.shape)):
        message = (
            f"expected {expected_bytes} bytes for {tensor.datatype} with shape "
            f"{list(tensor.shape)}, got {len(binary_data)}"
        )
        raise InputError(message, field=tensor.name)
    values = np.frombuffer(binary_data, dtype)
    if dtype.kind == "f" and len(values):
        values_per_row = len(values) // tensor.shape.row_count
        with np.errstate(invalid="ignore"):
            if (is_infinite := np.isinf(values)).any():
                row = int(is_infinite.argmax()) // values_per_row
                raise InputError("the value is not a finite number", row=row, field=tensor.name)
            if (index := find_imprecise_float(values)) is not None:
                imprecise_rows[tensor.name] = index // values_per_row
            if dtype.itemsize < 8 and (values != np.rint(values)).any():
                # Widening float32 0.1 gives 0.10000000149, which can cross a bucket boundary.
                unique_values, inverse_indices = np.unique(values, return_inverse=True)
                values = unique_values.astype(str).astype(np.float64)[inverse_indices]
    return msgspec.json.encode(values.tolist())


def decode_tensors(
    tensors: Sequence[InputTensor], binary_payload: memoryview, settings: Settings
) -> ColumnarBatch:
    """`binary_payload` is the part of the body that follows the JSON header."""
    names = tuple(tensor.name for tensor in tensors)
    row_count = tensors[0].shape.row_count if tensors else 0
    widths = [tensor.shape.width for tensor in tensors]
    value_count = row_count * (sum(widths) + widths.count(0))
    validate_request_size(settings, row_count, len(names), value_count)
    validate_request_columns(names)
    buffers: list[bytes | memoryview | msgspec.Raw] = [encode_column_names(names)[0]]
    offset, payload_offset = len(buffers[0]) + 1, 0
    descriptors: list[int] = []
    imprecise_rows: dict[str, int] = {}
    for tensor, width in zip(tensors, widths, strict=True):
        if tensor.shape.row_count != row_count:
            message = (
                f"the tensor has {tensor.shape.row_count} rows, but {names[0]!r} has {row_count}"
            )
            raise InputError(message, field=tensor.name)
        binary_size = tensor.parameters.binary_data_size if tensor.parameters else None
        if (binary_size is None) == (not len(tensor.data)):
            raise InputError("expected exactly one of data and binary_data_size", field=tensor.name)
        if binary_size is None:
            buffers.append(tensor.data)
        else:
            binary_data = binary_payload[payload_offset : payload_offset + binary_size]
            payload_offset += binary_size
            if payload_offset > len(binary_payload):
                break
            if tensor.datatype == "BYTES":
                buffers.append(binary_data)
            else:
                buffers.append(_convert_binary_to_json(tensor, binary_data, imprecise_rows))
        is_length_prefixed = binary_size is not None and tensor.datatype == "BYTES"
        descriptors += offset, offset + len(buffers[-1]), width, is_length_prefixed
        offset += len(buffers[-1]) + 1
    if payload_offset != len(binary_payload):
        raise MalformedError(
            f"the JSON header declares {payload_offset} bytes of binary data, "
            f"but {len(binary_payload)} follow it"
        )
    data = np.frombuffer(bytearray(b",").join([*buffers, PADDING]), np.uint8)
    spans = np.empty((row_count, len(names), 2), np.int64)
    invalid_index = _compute_spans(data, np.array(descriptors, np.int64).reshape(-1, 4), spans)
    if invalid_index >= 0:
        message = f"the data does not match the shape {list(tensors[invalid_index].shape)}"
        raise InputError(message, field=names[invalid_index])
    list_columns = {name for name, width in zip(names, widths, strict=True) if width > 1}
    return ColumnarBatch(names, data, spans, list_columns, imprecise_rows=imprecise_rows)


def warm_up_tensor_decoder() -> None:
    """Load the compiled kernel at startup instead of during the first request."""
    _compute_spans(np.zeros(8, np.uint8), np.empty((0, 4), np.int64), np.empty((0, 0, 2), np.int64))
