"""Reading columns in the types that the input stores, to copy them to a Parquet file."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from clickodds_training.io.data_source import ArrowTable, DataSource, LogError, find_column


def _unify_types(data_types: Sequence[Any]) -> Any:
    """Return a type that holds all of `data_types` and that Parquet supports, or None."""
    with suppress(pa.ArrowException):
        schemas = [pa.schema({"column": data_type}) for data_type in data_types]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        pq.ParquetWriter(pa.BufferOutputStream(), schema).close()
        return schema.types[0]
    return None


def _find_stored_names(source: DataSource, columns: Sequence[str]) -> dict[str, str]:
    return {name: stored for name in columns if (stored := find_column(name, source.columns))}


class TypedColumnReader:
    """Streams the rows of a log in step with `LogReader.read_batches`.

    Attributes:
        schema: The subset of the requested columns that has a common type in all sources.
    """

    def __init__(self, sources: Sequence[DataSource], columns: Sequence[str]) -> None:
        types: dict[str, list[Any]] = {name: [pa.null()] for name in columns}
        for source in sources:
            stored_names = _find_stored_names(source, columns)
            stored_types = source.typed_access.find_types() if source.typed_access else {}
            for name, stored_name in stored_names.items():
                types[name] += stored_types.get(stored_name, [None])
        self.schema = pa.schema(
            (name, data_type)
            for name, candidates in types.items()
            if None not in candidates and (data_type := _unify_types(candidates)) is not None
        )
        self._pending = {field.name: pa.chunked_array([], field.type) for field in self.schema}
        self._source: DataSource | None = None
        self._chunks: Iterator[dict[str, Any]] = iter(())

    def read_rows(self, source: DataSource, row_count: int) -> ArrowTable:
        """Return the next `row_count` rows of `source`. A column that it lacks is null."""
        stored_names = _find_stored_names(source, self.schema.names)
        if source is not self._source and source.typed_access:
            self._source = source
            self._chunks = source.typed_access.read_arrays(list(stored_names.values()))
        while any(len(self._pending[name]) < row_count for name in stored_names):
            arrays = next(self._chunks)
            for name, stored_name in stored_names.items():
                self._append_array(source, name, arrays[stored_name])
        columns = {field.name: pa.nulls(row_count, field.type) for field in self.schema}
        for name in stored_names:
            columns[name] = self._pending[name][:row_count]
            self._pending[name] = self._pending[name][row_count:]
        return pa.table(columns)

    def _append_array(self, source: DataSource, name: str, array: Any) -> None:
        pending = self._pending[name]
        try:
            self._pending[name] = pa.chunked_array([*pending.chunks, array.cast(pending.type)])
        except pa.ArrowException as error:
            message = f"cannot be written as {pending.type} ({error}); omit it with --keep"
            raise LogError(f"{source.name}, column {name!r}: {message}") from None
