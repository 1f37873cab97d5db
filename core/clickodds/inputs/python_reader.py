"""Reads `RawBatch`es from Python dictionaries or a data frame."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from clickodds.errors import InputError, offset_error_rows
from clickodds.inputs.json_reader import JsonReader
from clickodds.inputs.raw_batch import RawBatch
from clickodds.serialization import convert_to_arrow, encode_json, reject_lazy_frame

_CHUNK_SIZE = 8192


class SchemaReader(Protocol):
    """Reads the columns of one schema from JSON and Arrow. `Encoder` implements it."""

    json_reader: JsonReader

    def read_table(self, frame: Any) -> RawBatch: ...


def read_rows(reader: SchemaReader, rows: Any) -> Iterator[RawBatch]:
    """Yield batches from an iterable of dictionaries or a pandas, Polars or Arrow frame."""
    if isinstance(rows, Mapping | str) or type(rows).__name__ == "Series":
        raise InputError("expected a list of rows or a frame; put a single row in a list")
    reject_lazy_frame(rows)
    if hasattr(rows, "__arrow_c_stream__"):
        if (table := convert_to_arrow(rows)) is not None:
            for start in range(0, table.num_rows, _CHUNK_SIZE):
                with offset_error_rows(start):
                    raw_batch = reader.read_table(table.slice(start, _CHUNK_SIZE))
                yield raw_batch
            return
        rows = rows.to_dict("records")
    yield from reader.json_reader.read_array(encode_json(list(rows)), _CHUNK_SIZE)
