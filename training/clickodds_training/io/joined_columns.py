"""Reading the raw values of a column that a log may have only through a lookup table."""

from collections.abc import Sequence
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from clickodds.features.encoder import Encoder
from clickodds.features.lookup_table import LookupTable
from clickodds.schema.fields import Schema
from clickodds_training.io.data_source import ArrowTable
from clickodds_training.io.log_reader import LogReader
from clickodds_training.io.normalization import ColumnRole


class JoinedColumn:
    """A row's own value if it has one, and otherwise the table's, as in the encoder.

    Attributes:
        roles: The log columns that `read_values` needs.
    """

    def __init__(
        self, name: str, role: ColumnRole, log: LogReader, tables: Sequence[LookupTable]
    ) -> None:
        """`tables` must have their raw values."""
        self.name = name
        self.roles: dict[str, ColumnRole] = {name: role}
        self._table = next((each for each in tables if name in each.schema.columns[1:]), None)
        if self._table is None:
            return
        values = pl.scan_parquet(self._table.values_parquet)
        if name not in values.collect_schema():  # A format 1 catalog stores only its text columns.
            self._table = None
            return
        self._values = values.select(name).collect().to_arrow()[name].cast(pa.large_string())
        self._key = JoinedColumn(self._table.key, "verbatim", log, tables)
        self.roles = self._key.roles | (self.roles if log.has_column(name) else {})
        key_field, *attributes = self._table.schema.fields
        field = next(each for each in attributes if each.column == name)
        self._encoder = Encoder(Schema(fields=(key_field, field)))

    def read_values(self, rows: ArrowTable) -> ArrowTable:
        """Return a table with this one column."""
        if self._table is None:
            return rows.select([self.name])
        columns: dict[str, Any] = {self._key.name: self._key.read_values(rows).column(0)}
        if self.name in self.roles:
            columns[self.name] = rows[self.name]
        hashes = self._encoder.hash_batch(self._encoder.read_table(pa.table(columns)))
        indices = self._table.find_indices(hashes[:, 0])
        values = self._values.take(pa.array(indices, mask=indices < 0))
        if self.name in self.roles:
            is_missing = hashes[:, 1] == self._encoder.missing_hashes[1]
            values = pc.if_else(is_missing, values, rows[self.name].cast(pa.large_string()))
        return pa.table({self.name: values})
