"""The files that store a model's lookup tables."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from clickodds.errors import BundleError
from clickodds.features.lookup_table import LookupTable
from clickodds.features.vocabulary import Vocabulary, get_first_value_id, is_valid_hash_table
from clickodds.schema.fields import Schema


class LookupFiles(NamedTuple):
    hashes: str
    key_index: str
    values: str


CATALOG_FILES = LookupFiles("catalogue.npy", "catalogue-index.npy", "items.parquet")


def list_lookup_files(schema: Schema) -> list[LookupFiles]:
    """Return the file names of each table in `schema.all_lookups`."""
    stems = (f"lookup-{index}" for index in range(len(schema.lookups)))
    files = [LookupFiles(f"{stem}.npy", f"{stem}-index.npy", f"{stem}.parquet") for stem in stems]
    return [CATALOG_FILES, *files] if schema.feed else files


def save_lookup_tables(directory: Path, schema: Schema, tables: Sequence[LookupTable]) -> None:
    for files, table in zip(list_lookup_files(schema), tables, strict=True):
        np.save(directory / files.hashes, table.project(schema).hashes)
        np.save(directory / files.key_index, table.index.entries)
        (directory / files.values).write_bytes(table.values_parquet)


def load_lookup_tables(
    schema: Schema,
    load_array: Callable[[str], np.ndarray[Any, Any]],
    values_directory: Path | None = None,
) -> tuple[LookupTable, ...]:
    """Load the tables, and their raw values if `values_directory` is set."""
    tables = []
    for files, lookup in zip(list_lookup_files(schema), schema.all_lookups, strict=True):
        table_schema = schema.get_table_schema(lookup)
        hashes, entries = load_array(files.hashes), load_array(files.key_index)
        if hashes.shape[1:] != (table_schema.row_width,) or not is_valid_hash_table(
            entries, get_first_value_id(0) + len(hashes)
        ):
            raise BundleError(f"{files.hashes} is inconsistent with the model's schema")
        values = (values_directory / files.values).read_bytes() if values_directory else b""
        tables.append(LookupTable(table_schema, hashes, Vocabulary(entries), values))
    return tuple(tables)
