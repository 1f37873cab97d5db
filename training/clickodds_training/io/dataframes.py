"""Reading typed columns, from a data frame or a Parquet file, as the strings of a CSV file."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from clickodds.inputs.arrow_reader import decode_arrow
from clickodds.inputs.raw_batch import get_exact_integer_limit
from clickodds.schema.fields import Field
from clickodds.serialization import convert_to_arrow
from clickodds_training.io.data_source import (
    NESTED_COLUMN_REASON,
    ColumnSpec,
    DataSource,
    TableChunk,
    TypedAccess,
    add_error_location,
    normalize_header,
)

ROW_CHUNK_SIZE = 32_768


def _infer_column_specs(columns: Sequence[str], data_types: Sequence[Any]) -> dict[str, ColumnSpec]:
    specs: dict[str, ColumnSpec] = {}
    for name, data_type in zip(columns, data_types, strict=True):
        if pa.types.is_nested(data_type):
            item_type = getattr(data_type, "value_type", None)
            is_flat_list = item_type is not None and not pa.types.is_nested(item_type)
            specs[name] = Field(name=name, kind="list") if is_flat_list else NESTED_COLUMN_REASON
    return specs


def build_typed_source(
    name: str, format_name: str, schema: Any, read_batches: Callable[[list[str]], Iterable[Any]]
) -> DataSource:
    """`read_batches` streams record batches with the given columns of the Arrow `schema`."""
    all_columns = normalize_header(schema.names)
    stored_names = dict(zip(all_columns, schema.names, strict=True))

    def read_chunks(columns: Sequence[str]) -> Iterator[TableChunk]:
        first_row_number = 1
        for batch in read_batches([stored_names[column] for column in columns]):
            row_numbers = np.arange(first_row_number, first_row_number + len(batch))
            with add_error_location(name, "row", row_numbers):
                decoded = {
                    column: decode_arrow(batch.column(stored_names[column]), column)
                    for column in columns
                }
            yield pa.table(decoded), row_numbers
            first_row_number += len(batch)

    def read_arrays(columns: Sequence[str]) -> Iterator[dict[str, Any]]:
        for batch in read_batches([stored_names[column] for column in columns]):
            yield {column: batch.column(stored_names[column]) for column in columns}

    types = {column: [each] for column, each in zip(all_columns, schema.types, strict=True)}
    specs = _infer_column_specs(all_columns, schema.types)
    return DataSource(
        name,
        format_name,
        all_columns,
        read_chunks,
        column_specs=specs,
        exact_integer_limits={
            column: get_exact_integer_limit(data_type.to_pandas_dtype())
            for column, (data_type,) in types.items()
            if data_type in (pa.float16(), pa.float32())
        },
        typed_access=TypedAccess(lambda: types, read_arrays),
    )


def build_dataframe_source(frame: Any) -> DataSource:
    """`frame` is a pandas or Polars data frame, or an Arrow table."""
    table = convert_to_arrow(frame, mixed_as_text=True)
    return build_typed_source(
        "the frame",
        "data frame",
        table.schema,
        lambda columns: table.select(columns).to_batches(ROW_CHUNK_SIZE),
    )
