"""A lookup table stores encoded attributes by key, so that a row needs only the key."""

from itertools import accumulate

import numpy as np

from clickodds.arrays import HashArray, IdArray, Int64Array
from clickodds.features.vocabulary import Vocabulary, get_first_value_id
from clickodds.kernels.jit import kernel
from clickodds.schema.fields import Schema

_FIRST_ROW_ID = get_first_value_id(0)
_UNKNOWN_KEY_IDS = np.zeros(1, np.int32)


class LookupTable:
    def __init__(
        self,
        schema: Schema,
        hashes: HashArray,
        index: Vocabulary | None = None,
        values_parquet: bytes = b"",
    ) -> None:
        """Index the encoded rows by key.

        Args:
            schema: The key's field, then the attributes' fields.
            hashes: [key_count, schema.row_width]
            values_parquet: The same rows' raw values, for display. Serving does not load them.
        """
        self.schema, self.values_parquet = schema, values_parquet
        self.hashes = hashes.view()
        self.hashes.flags.writeable = False
        self.index = index or Vocabulary.build(np.ascontiguousarray(hashes[:, 0]), 0)

    @property
    def key(self) -> str:
        return self.schema.fields[0].name

    def project(self, schema: Schema) -> "LookupTable":
        """Return the table for a model with `schema`, whose numbers may lack dense values."""
        fields = [schema.fields[schema.get_field_index(field.name)] for field in self.schema.fields]
        projected = Schema(fields=tuple(fields))
        if projected.row_width == self.schema.row_width:
            return self
        columns = list(range(projected.slot_count))
        for field in fields:
            columns += self.schema.get_row_columns(field.name)[field.slots :][: field.dimension]
        hashes = self.hashes.take(columns, axis=1)
        return LookupTable(projected, hashes, self.index, self.values_parquet)

    def is_joinable(self, schema: Schema) -> bool:
        """Whether the table has rows, and `schema` has all of its fields."""
        names = {field.name for field in schema.fields}
        return len(self.hashes) > 0 and all(field.name in names for field in self.schema.fields)

    def find_indices(self, key_hashes: HashArray) -> IdArray:
        """Return each key's row index in `self.hashes`, or -1 for an unknown key."""
        ids = self.index.lookup_ids(np.ascontiguousarray(key_hashes[:, None]), _UNKNOWN_KEY_IDS)
        return ids[:, 0] - np.int32(_FIRST_ROW_ID)


@kernel
def _copy_attributes(
    table_hashes: HashArray,
    table_indices: IdArray,
    column_pairs: Int64Array,
    field_offsets: Int64Array,
    missing_hashes: HashArray,
    hashes: HashArray,
) -> None:
    for row in range(len(hashes)):
        table_index = table_indices[row]
        if table_index < 0:
            continue
        for field in range(len(field_offsets) - 1):
            first_slot = column_pairs[field_offsets[field], 0]
            if hashes[row, first_slot] == missing_hashes[first_slot]:
                for pair in range(field_offsets[field], field_offsets[field + 1]):
                    value = table_hashes[table_index, column_pairs[pair, 1]]
                    hashes[row, column_pairs[pair, 0]] = value


class LookupJoin:
    """Joins a table to rows that were encoded with `schema`, which has all of its fields."""

    def __init__(self, table: LookupTable, schema: Schema) -> None:
        self._table = table = table.project(schema)
        self._key_slot = schema.get_slots(table.key)[0]
        pairs_by_field = [
            list(
                zip(
                    *(each.get_row_columns(field.name) for each in (schema, table.schema)),
                    strict=True,
                )
            )
            for field in table.schema.fields[1:]
        ]
        self._column_pairs = np.array(
            [pair for pairs in pairs_by_field for pair in pairs], np.int64
        ).reshape(-1, 2)
        self._field_offsets = np.array([0, *accumulate(map(len, pairs_by_field))], np.int64)

    def fill_missing_attributes(self, hashes: HashArray, missing_hashes: HashArray) -> None:
        """Copy the attributes that a row with a known key lacks into `hashes`, in place."""
        table = self._table
        indices = table.find_indices(hashes[:, self._key_slot])
        _copy_attributes(
            table.hashes, indices, self._column_pairs, self._field_offsets, missing_hashes, hashes
        )
