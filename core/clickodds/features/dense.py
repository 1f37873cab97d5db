"""Parses numbers and float vectors into the dense columns of an encoded row."""

import numpy as np

from clickodds.arrays import ByteArray, Float64Array, HashArray, Int64Array
from clickodds.errors import InputError
from clickodds.inputs.raw_batch import ABSENT, RawBatch
from clickodds.kernels.hashing import hash_name
from clickodds.kernels.jit import kernel
from clickodds.kernels.normalization import NOT_A_NUMBER, parse_number, trim_span
from clickodds.schema.fields import Schema
from clickodds.serialization import ITEM_SEPARATOR

_DELIMITERS = ",|; \t\r\n[](){}" + ITEM_SEPARATOR
_IS_DELIMITER = np.array([chr(byte) in _DELIMITERS for byte in range(256)])
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@kernel
def _parse_vector(data: ByteArray, start: int, end: int, values: Float64Array) -> int:
    """Fill `values`. Return the number of components, or -1 if one is not a finite float32."""
    count = 0
    while start < end:
        stop = start
        while stop < end and not _IS_DELIMITER[data[stop]]:
            stop += 1
        if stop > start:
            status, _, value = parse_number(data, start, stop, True)
            if status == NOT_A_NUMBER or not abs(value) <= _FLOAT32_MAX:
                return -1
            if count < len(values):
                values[count] = value
            count += 1
        start = stop + 1
    return count


@kernel
def _parse_dense(
    data: ByteArray,
    spans: Int64Array,
    specs: Int64Array,
    context_hashes: HashArray,
    hashes: HashArray,
    values: Float64Array,
) -> tuple[int, int, int]:
    """`values` is a view of `hashes`. Return the row, spec and length of an invalid vector."""
    for index in range(len(specs)):
        column, slot, first, last = (
            specs[index, 0],
            specs[index, 1],
            specs[index, 2],
            specs[index, 3],
        )
        vector_hash = np.uint64(specs[index, 4])
        for row in range(len(spans)):
            if len(context_hashes) and spans[row, column, 0] == ABSENT:
                for offset in range(first, last):
                    hashes[row, offset] = context_hashes[0, offset]
                continue
            start, end = trim_span(data, spans[row, column, 0], spans[row, column, 1])
            length = 0
            if vector_hash:
                length = _parse_vector(data, start, end, values[row, first:last])
                if length and length != last - first:
                    return row, index, length
                hashes[row, slot] = vector_hash + np.uint64(2 * (length > 0))
            elif start < end:
                values[row, first], length = parse_number(data, start, end, True)[2], 1
            if not length:
                for offset in range(first, last):
                    values[row, offset] = np.nan
    return -1, 0, 0


class DenseParser:
    """Writes float64 values after the slots of each row, with NaN for a missing value.

    A vector's own slot gets one of two hashes, for a missing and a present vector.
    """

    def __init__(self, schema: Schema) -> None:
        self._fields = [field for field in schema.fields if field.dimension and not field.positions]
        specs = [
            (
                schema.columns.index(field.column),
                schema.slot_offsets[index],
                *schema.dense_offsets[index : index + 2],
                hash_name(field.name) >> 2 | 1 if field.kind == "vector" else 0,
            )
            for index, field in enumerate(schema.fields)
            if field in self._fields
        ]
        self._specs = np.array(specs, np.int64).reshape(-1, 5)

    def parse_batch(self, batch: RawBatch, context_hashes: HashArray, hashes: HashArray) -> None:
        row, index, length = _parse_dense(
            batch.data, batch.spans, self._specs, context_hashes, hashes, hashes.view(np.float64)
        )
        if row >= 0:
            field = self._fields[index]
            found = "a component that is not a finite number" if length < 0 else str(length)
            message = f"expected a vector of {field.dimension} numbers, found {found}"
            raise InputError(message, row=row, field=field.column)
