"""Reads, encodes and validates a model's lookup tables, including the item catalog."""

import io
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import polars as pl
import pyarrow as pa

from clickodds.arrays import HashArray
from clickodds.artifacts.bundle import Bundle
from clickodds.features.encoder import Encoder
from clickodds.features.lookup_table import LookupTable
from clickodds.schema.fields import Schema
from clickodds_training.io.data_source import LogError, find_column
from clickodds_training.io.log_reader import LogReader, get_column_roles

MIN_MATCH_RATE = 0.02
"""A lower fraction of matching keys indicates a wrong file or another key format."""
_MIN_AGREEMENT_RATE = 0.9


def read_lookup_table(reader: LogReader, schema: Schema) -> LookupTable:
    """Encode and deduplicate the rows. Raise `LogError` if a key has different attributes."""
    for column in schema.columns:
        reader.require_column(column, "an input of the model")
    encoder, tables, chunks = Encoder(schema), [], []
    for batch in reader.read_batches(get_column_roles(schema)):
        with batch.add_error_location():
            chunks.append(encoder.hash_batch(encoder.read_table(batch.table)))
        tables.append(batch.table)
    hashes, frame = np.concatenate(chunks), pl.DataFrame(pa.concat_tables(tables))
    _, first_indices, inverse = np.unique(hashes[:, 0], return_index=True, return_inverse=True)
    has_key, first_rows = hashes[:, 0] != encoder.missing_hashes[0], first_indices[inverse]
    duplicates = np.flatnonzero(has_key & (first_rows != np.arange(len(hashes))))
    conflicts = duplicates[(hashes[duplicates] != hashes[first_rows[duplicates]]).any(axis=1)]
    if len(conflicts):
        raise LogError(
            f"{reader.name}: {schema.columns[0]} {frame[int(conflicts[0]), 0]!r} is listed twice, "
            "with different attributes; keep one row per key"
        )
    indices = np.sort(first_indices[has_key[first_indices]])
    return _create_table(schema, hashes[indices], frame[indices])


def collect_lookup_tables(
    schema: Schema, log: LogReader, readers: Mapping[str, LogReader], previous: Bundle | None
) -> tuple[LookupTable, ...]:
    """Read each table of `schema.all_lookups` from its reader, or else from `previous`."""
    stored_tables = previous.load_lookup_tables(with_values=True) if previous else ()
    tables: list[LookupTable] = []
    for index, lookup in enumerate(schema.all_lookups):
        table_schema = schema.get_table_schema(lookup)
        if name := find_column(lookup.key, list(readers)):
            tables.append(read_lookup_table(readers[name], table_schema))
            # A log may override the item catalog, and any table of an existing model.
            is_new = previous is None and lookup in schema.lookups
            shared_columns = list(filter(log.has_column, lookup.columns)) if is_new else []
            _validate_join(log, tables, readers[name].name, shared_columns)
        elif stored_tables:
            tables.append(stored_tables[index])
        else:
            tables.append(_collect_item_ids(log, table_schema))
    return tuple(tables)


def _validate_join(
    log: LogReader, tables: Sequence[LookupTable], table_name: str, shared_columns: Collection[str]
) -> None:
    """Validate the last of `tables`, whose key may be an attribute of an earlier one.

    Args:
        shared_columns: The attributes that the log also has, which must agree with the table.
    """
    *earlier_tables, table = tables
    key_field, *attributes = table.schema.fields
    shared_fields = [field for field in attributes if field.column in shared_columns]
    if log.has_column(table.key):
        earlier_tables = []
    earlier_fields = [field for each in earlier_tables for field in each.schema.fields]
    schema = Schema(fields=tuple(dict.fromkeys((key_field, *shared_fields, *earlier_fields))))
    encoder, table_missing_hashes = (
        Encoder(schema, earlier_tables),
        Encoder(table.schema).missing_hashes,
    )
    roles = {name: role for name, role in get_column_roles(schema).items() if log.has_column(name)}
    key_count, match_count, example = 0, 0, ""
    for batch in log.read_batches(roles):
        try:
            with batch.add_error_location():
                hashes = encoder.hash_batch(encoder.read_table(batch.table))
        except LogError as error:
            if error.column in shared_columns:
                raise _create_clash_error(table_name, str(error.column)) from None
            raise
        indices = table.find_indices(hashes[:, 0])
        is_match, has_key = indices >= 0, hashes[:, 0] != encoder.missing_hashes[0]
        for field in shared_fields:
            slot = table.schema.get_slots(field.name)[0]
            logged = hashes[is_match, schema.get_slots(field.name)[0]]
            stored = table.hashes[indices[is_match], slot]
            has_both = (logged != table_missing_hashes[slot]) & (
                stored != table_missing_hashes[slot]
            )
            if (logged == stored)[has_both].sum() < _MIN_AGREEMENT_RATE * has_both.sum():
                raise _create_clash_error(table_name, field.column)
        key_count, match_count = key_count + has_key.sum(), match_count + is_match.sum()
        if match_count and match_count >= MIN_MATCH_RATE * key_count:
            return
        if table.key in roles and (is_unmatched := has_key & ~is_match).any():
            example = f", and lacks {batch.table[table.key][int(is_unmatched.argmax())].as_py()!r}"
    raise LogError(
        f"{table_name}: matches {match_count:,} of the log's {key_count:,} rows with a value of "
        f"{table.key!r}{example}; check that both files write their keys in the same format"
    )


def _create_clash_error(table_name: str, column: str) -> LogError:
    return LogError(
        f"{table_name}: column {column!r} is also in the log, with different values; "
        "rename one of the two, or exclude both with --ignore"
    )


def _collect_item_ids(log: LogReader, schema: Schema) -> LookupTable:
    """Return an empty item catalog, whose raw values list the log's distinct item ids."""
    batches = log.read_batches(get_column_roles(schema))
    ids = pl.concat(pl.DataFrame(batch.table).unique() for batch in batches).unique()
    return _create_table(schema, np.empty((0, 1), np.uint64), ids.sort(schema.columns))


def _create_table(schema: Schema, hashes: HashArray, values: pl.DataFrame) -> LookupTable:
    buffer = io.BytesIO()
    values.write_parquet(buffer)
    return LookupTable(schema, hashes, values_parquet=buffer.getvalue())
