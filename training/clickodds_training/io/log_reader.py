"""Reading any supported input as one stream of string-typed batches."""

import difflib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from clickodds.arrays import Int64Array
from clickodds.errors import InputError
from clickodds.schema.fields import Schema
from clickodds.serialization import reject_lazy_frame
from clickodds_training.config.data_settings import ParseOptions
from clickodds_training.io.data_source import (
    ArrowTable,
    DataSource,
    LogError,
    add_error_location,
    find_column,
)
from clickodds_training.io.dataframes import ROW_CHUNK_SIZE, build_dataframe_source
from clickodds_training.io.dates import DateOrderResolver
from clickodds_training.io.files import InputFile, list_files
from clickodds_training.io.formats.registry import open_source
from clickodds_training.io.normalization import ColumnRole, reject_rounded_ids, select_normalizers
from clickodds_training.io.sampling import SystematicSampler

LogInput = Any
"""A file, directory or glob pattern; a sequence of them; or a pandas, Polars or Arrow frame."""

_MAX_LISTED_COLUMNS = 12


@dataclass(frozen=True)
class TableBatch:
    table: ArrowTable
    """The requested columns, under the requested names, as strings normalized for the encoder."""
    passthrough: ArrowTable
    """Additional columns, not normalized."""
    source: DataSource
    row_numbers: Int64Array
    """Each row's 1-based row or line number in the source, for error messages."""

    def __len__(self) -> int:
        return len(self.row_numbers)

    def add_error_location(self) -> AbstractContextManager[None]:
        return add_error_location(self.source.name, self.source.row_unit, self.row_numbers)


def get_column_roles(schema: Schema, numeric_ids: Collection[str] = ()) -> dict[str, ColumnRole]:
    """Return the `roles` with which `LogReader.read_batches` reads a model's columns.

    Args:
        numeric_ids: The categorical columns whose values are numbers, as the manifest lists them.
    """
    roles: dict[str, ColumnRole] = {}
    for field in schema.fields:
        if field.derive in ("weekday", "hour"):
            roles[field.column] = "time"
        elif field.kind == "category" and not field.derive:
            roles[field.column] = "numeric id" if field.column in numeric_ids else "category"
        else:
            roles[field.column] = "number" if field.kind == "number" else "verbatim"
    return roles


def drop_absent_attributes(
    log: "LogReader", roles: Mapping[str, ColumnRole], attribute_columns: Collection[str]
) -> dict[str, ColumnRole]:
    """Drop the attributes that `log` lacks, since the lookup tables supply them."""
    return {
        name: role
        for name, role in roles.items()
        if name not in attribute_columns or log.has_column(name)
    }


def _build_missing_column_error(source: DataSource, name: str, purpose: str) -> LogError:
    if source.missing_column_hint:
        hint = source.missing_column_hint
    elif matches := difflib.get_close_matches(name, source.columns, n=1, cutoff=0.75):
        hint = f"did you mean {matches[0]!r}?"
    else:
        hint = "it has " + ", ".join(map(repr, source.columns[:_MAX_LISTED_COLUMNS]))
        hint += ", ..." if len(source.columns) > _MAX_LISTED_COLUMNS else ""
    purpose = f" ({purpose})" if purpose else ""
    return LogError(f"{source.name}: has no column {name!r}{purpose}; {hint}")


@dataclass(frozen=True)
class LogReader:
    sources: tuple[DataSource, ...]
    parse_options: ParseOptions
    date_orders: DateOrderResolver
    files: tuple[Path, ...] = ()
    """Every file that is read, including companion files. Empty for a data frame."""
    history_log: "LogReader | None" = None
    """The events that precede this log, for scoring it with a history model."""
    has_unrepresentative_head: bool = False
    """Whether the first rows are known to be distributed differently from the rest."""

    @property
    def name(self) -> str:
        other_count = len(self.sources) - 1
        return self.sources[0].name + (f" and {other_count} more" if other_count else "")

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The union of the sources' columns, each named as in the first source that has it."""
        names: list[str] = []
        for source in self.sources:
            names += [name for name in source.columns if find_column(name, names) is None]
        return tuple(names)

    def get_date_order(self, column: str | None) -> str | None:
        """Return the declared date order, or the one inferred while reading `column`."""
        inferred = self.date_orders.inferred_orders
        return self.parse_options.date_order or inferred.get(column or "")

    def has_column(self, name: str) -> bool:
        return all(source.find_column(name) for source in self.sources)

    def require_column(self, name: str, purpose: str = "") -> str:
        """Return the log's name for a column, or raise `LogError` if any source lacks it."""
        for source in self.sources:
            if source.find_column(name) is None:
                raise _build_missing_column_error(source, name, purpose)
        return find_column(name, self.columns) or name

    def read_batches(
        self, roles: Mapping[str, ColumnRole], passthrough_columns: Sequence[str] = ()
    ) -> Iterator[TableBatch]:
        """Stream the rows in order. A passthrough column is null where a source lacks it."""
        for name in roles:
            self.require_column(name)
        row_count = 0
        for source in self.sources:
            for batch in self._read_source(source, roles, passthrough_columns):
                row_count += len(batch)
                yield batch
        if not row_count:
            raise LogError(f"{self.name}: has no rows")

    def read_sample(self, roles: Mapping[str, ColumnRole], row_count: int) -> ArrowTable:
        """Read the first `row_count` rows.

        With `has_unrepresentative_head`, add up to `row_count` evenly spaced later rows.
        """
        tables, remaining, sampler = [], row_count, SystematicSampler(row_count)
        for batch in self.read_batches(roles):
            tables.append(batch.table[:remaining])
            sampler.add(batch.table[remaining:])
            remaining -= len(tables[-1])
            if not (remaining or self.has_unrepresentative_head):
                break
        if self.has_unrepresentative_head:
            tables.append(sampler.get_table())
        return pa.concat_tables(tables)

    def _read_source(
        self,
        source: DataSource,
        roles: Mapping[str, ColumnRole],
        passthrough_columns: Sequence[str],
    ) -> Iterator[TableBatch]:
        source_names = {
            name: source_name
            for name in (*roles, *passthrough_columns)
            if (source_name := source.find_column(name))
        }
        source_roles = {source_names[name]: role for name, role in roles.items()}
        normalizers = None
        for chunk, row_numbers in source.read_chunks(list(dict.fromkeys(source_names.values()))):
            if not len(chunk):
                continue
            reject_rounded_ids(source, source_roles, chunk, row_numbers)
            if normalizers is None:
                normalizers = select_normalizers(
                    source, source_roles, chunk, self.parse_options, self.date_orders
                )
            for start in range(0, len(chunk), ROW_CHUNK_SIZE):
                rows = chunk.slice(start, ROW_CHUNK_SIZE)
                normalized = {
                    name: normalizers[name](rows[name]) if name in normalizers else rows[name]
                    for name in source_roles
                }
                passthrough = {
                    name: rows[source_names[name]]
                    if name in source_names
                    else pa.nulls(len(rows), pa.large_string())
                    for name in passthrough_columns
                }
                yield TableBatch(
                    pa.table({name: normalized[source_names[name]] for name in roles}),
                    pa.table(passthrough),
                    source,
                    row_numbers[start : start + ROW_CHUNK_SIZE],
                )


def _create_reader(
    sources: Sequence[DataSource], parse_options: ParseOptions, files: tuple[Path, ...] = ()
) -> LogReader:
    date_orders = DateOrderResolver(sources, parse_options.date_order)
    return LogReader(tuple(sources), parse_options, date_orders, files)


def open_log(
    data: LogInput, parse_options: ParseOptions | None = None, expected_columns: Sequence[str] = ()
) -> LogReader:
    """Resolve the input's files and detect their formats. A `LogReader` is returned as is.

    Args:
        expected_columns: Names by which a header is recognized even if it consists of numbers.
    """
    parse_options = parse_options or ParseOptions()
    if isinstance(data, LogReader):
        return data
    reject_lazy_frame(data)
    if hasattr(data, "__arrow_c_stream__") or hasattr(data, "iloc"):
        return _create_reader([build_dataframe_source(data)], parse_options)
    names = [data] if isinstance(data, str | os.PathLike) else data
    if not isinstance(names, Sequence) or not all(isinstance(n, str | os.PathLike) for n in names):
        raise InputError(f"expected paths, or a pandas or Polars frame, not {type(data).__name__}")
    paths = tuple(list_files(names))
    sources, errors = [], {}
    for path in paths:
        try:
            sources.append(open_source(InputFile(path, parse_options, paths, expected_columns)))
        except LogError as error:
            errors[path] = error
    # A companion file, such as a feature index, is not a log, so its error is expected.
    companion_files = dict.fromkeys(path for source in sources for path in source.companion_files)
    for path, open_error in errors.items():
        if path not in companion_files:
            raise open_error
    return _create_reader(sources, parse_options, (*paths, *companion_files))
