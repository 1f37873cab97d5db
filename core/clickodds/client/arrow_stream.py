"""Serialize a data frame as an Arrow IPC stream that contains only the frame's own rows.

A sliced or filtered view or dictionary array, as Polars produces, shares its string buffers with
the parent frame. Arrow would write those buffers in full, which would leak the other rows.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from clickodds.errors import InputError
from clickodds.serialization import convert_to_arrow

_NON_VIEW_TYPES = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}


def _simplify_type(data_type: Any) -> Any:
    """Remove one level of view or dictionary encoding.

    Arrow cannot decode a dictionary of views in a single cast.
    """
    if pa.types.is_dictionary(data_type):
        if value_type := _NON_VIEW_TYPES.get(data_type.value_type.id):
            return pa.dictionary(data_type.index_type, value_type)
        return data_type.value_type
    if pa.types.is_struct(data_type):
        return pa.struct([(field.name, _simplify_type(field.type)) for field in data_type])
    if type(data_type) in (pa.ListType, pa.LargeListType, pa.FixedSizeListType):
        return pa.large_list(_simplify_type(data_type.value_type))
    return _NON_VIEW_TYPES.get(data_type.id, data_type)


def _materialize_array(array: Any) -> Any:
    if pa.types.is_dictionary(array.type):
        return _materialize_array(array.dictionary).take(array.indices)
    while (simplified_type := _simplify_type(array.type)) != array.type:
        array = array.cast(simplified_type)
    return array


def _copy_column(name: str, column: Any) -> Any:
    try:  # `take` forces a copy. A slice's buffer padding would contain adjacent rows.
        return _materialize_array(column.combine_chunks()).take(np.arange(len(column)))
    except pa.ArrowException as error:
        raise InputError(f"cannot serialize {column.type}: {error}", field=name) from None


def encode_arrow_stream(frame: Any) -> bytes | None:
    """Return None if the frame is a pandas frame with mixed types in a column."""
    if (table := convert_to_arrow(frame)) is None:
        return None
    # Discard the field metadata, which lists every category of a Polars enum.
    names = table.column_names
    table = pa.table(list(map(_copy_column, names, table.columns)), names)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())
