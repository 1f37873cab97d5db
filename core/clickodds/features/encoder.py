"""The feature encoder that training, file scoring and every route share."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from clickodds.arrays import Float64Array, HashArray, IdArray
from clickodds.errors import InputError
from clickodds.features import encoding_kernels as kernels
from clickodds.features.deferred_values import rewrite_values
from clickodds.features.dense import DenseParser
from clickodds.features.lookup_table import LookupJoin, LookupTable
from clickodds.features.positions import PositionIndexer
from clickodds.features.text_fields import tokenize_fields
from clickodds.features.vocabulary import Vocabulary, get_oov_id
from clickodds.inputs.json_reader import JsonReader
from clickodds.inputs.openrtb.reader import NO_MAPPING_MESSAGE, BidRequestReader
from clickodds.inputs.raw_batch import ABSENT, RawBatch
from clickodds.inputs.validation import validate_column_names
from clickodds.kernels.derivations import MAX_DERIVED_BYTES, derive_value
from clickodds.kernels.field_values import REWRITE_RULES
from clickodds.kernels.hashing import pad_buffer
from clickodds.kernels.jit import PADDING
from clickodds.kernels.normalization import trim_span
from clickodds.kernels.timestamps import INVALID_TIMESTAMP_MESSAGE
from clickodds.schema.fields import Schema

IMPRECISE_FLOAT_MESSAGE = (
    "this float type rounds values of this magnitude; send the column as integers or strings"
)
_ERROR_MESSAGES = {
    kernels.ROUNDED_ID: "looks like an id rounded by a spreadsheet or a float; send ids as strings",
    kernels.INVALID_NUMBER: "is not a finite number",
    kernels.INVALID_TIMESTAMP: INVALID_TIMESTAMP_MESSAGE,
}
_NO_CONTEXT = np.empty((0, 0), np.uint64)
_NO_HASH_CACHE = np.empty((0, 3), np.uint64)
_MIN_ROWS_FOR_HASH_CACHE = 256
_SCRATCH_BYTES = MAX_DERIVED_BYTES + len(PADDING)


class Encoder:
    """Encodes raw values as hashes and, given a vocabulary, hashes as ids.

    Attributes:
        exact_columns: The non-numeric columns, whose values must not be rounded.
        oov_ids: [slot_count], the out-of-vocabulary id of each slot's field.
        missing_hashes: [row_width], the encoding of a row in which every value is missing.
    """

    def __init__(self, schema: Schema, lookup_tables: Sequence[LookupTable] = ()) -> None:
        self.schema = schema
        self._joins = [
            LookupJoin(table, schema) for table in lookup_tables if table.is_joinable(schema)
        ]
        fields = schema.fields
        self.list_columns = {
            field.column for field in fields if field.accepts_array or field.kind == "text"
        }
        self.exact_columns = {
            field.column for field in fields if field.kind not in ("number", "vector")
        }
        self.json_reader = JsonReader(schema.columns, self.list_columns)

        self._text_fields = [field for field in fields if field.kind == "text"]
        self._boundaries = np.array([edge for field in fields for edge in field.edges], np.float64)
        self._field_table = kernels.build_field_table(schema)
        is_text = np.array([field.kind == "text" for field in fields])
        self._text_field_table = self._field_table[is_text]
        self._non_text_field_table = self._field_table[~is_text]
        self._rewritten_field_table = self._non_text_field_table.copy()
        self._rewritten_field_table[:, kernels.RULES] &= ~REWRITE_RULES
        self._dense_parser = DenseParser(schema) if schema.dense_count else None

        field_oov_ids = np.array([get_oov_id(index) for index in range(len(fields))], np.int32)
        self.oov_ids: IdArray = np.repeat(field_oov_ids, [field.slots for field in fields])
        absent_spans = np.full((1, len(schema.columns), 2), ABSENT, np.int64)
        empty_row = RawBatch(schema.columns, pad_buffer(b""), absent_spans, False)
        self.missing_hashes: HashArray = self._hash_fields(empty_row)[0]
        self._position_indexer = None
        if position := schema.position_field:
            values = ({position.column: value} for value in (*position.positions, None))
            rows = self.json_reader.read_objects(
                [*map(msgspec.Raw, map(msgspec.json.encode, values))]
            )
            self._position_indexer = PositionIndexer(schema, position, self._hash_fields(rows))
            self._position_indexer.index_rows(self.missing_hashes[None])

    @cached_property
    def openrtb_reader(self) -> BidRequestReader:
        if self.schema.openrtb is None:
            raise InputError(NO_MAPPING_MESSAGE)
        return BidRequestReader(self.schema.openrtb, self.schema.columns)

    def read_table(self, frame: Any) -> RawBatch:
        """Read the schema's columns from an Arrow table or a Polars or pandas frame."""
        import pyarrow as pa  # Lazy: a JSON-only service does not load pyarrow.

        from clickodds.inputs.arrow_reader import find_imprecise_row, read_arrow_table

        table = frame if isinstance(frame, pa.Table) else pa.table(frame)
        batch = read_arrow_table(table, self.schema.columns, self.list_columns)
        for name in self.exact_columns.intersection(table.column_names):
            if (row := find_imprecise_row(table.column(name))) is not None:
                raise InputError(IMPRECISE_FLOAT_MESSAGE, row=row, field=name)
        return batch

    def keys(self, batch: RawBatch) -> HashArray:
        """Compute the `keys` input of an exported ONNX graph, [row_count, row_width]."""
        return self.hash_batch(batch)

    def hash_batch(self, batch: RawBatch, context_hashes: HashArray = _NO_CONTEXT) -> HashArray:
        """Compute [row_count, row_width]: each slot's hash, then the dense values as float64 bits.

        An absent value takes its hash from `context_hashes`, [1, row_width], if that is given,
        and is otherwise missing. The lookup tables supply the missing attributes of known keys.
        """
        hashes = self._hash_fields(batch, context_hashes)
        for join in self._joins:
            join.fill_missing_attributes(hashes, self.missing_hashes)
        if self._position_indexer is not None:
            self._position_indexer.index_rows(hashes)
        return hashes

    def validate_and_hash(self, batch: RawBatch, context: RawBatch | None = None) -> HashArray:
        """Validate a request's column names, then hash its values. `context` has one row."""
        validate_column_names(self.schema, batch, context)
        if context is None:
            return self.hash_batch(batch)
        if context.cached_hashes is None or context.cached_hashes[0] is not self:
            try:
                context.cached_hashes = self, self._hash_fields(context)
            except InputError as error:
                error.row = None
                raise
        return self.hash_batch(batch, context.cached_hashes[1])

    def lookup_ids(self, hashes: HashArray, vocabulary: Vocabulary) -> IdArray:
        return vocabulary.lookup_ids(hashes, self.oov_ids)

    def count_unseen_and_missing(
        self, hashes: HashArray, ids: IdArray, counts: Float64Array
    ) -> None:
        """Add to `counts`, [field_count, 2]. Only the first item of a list is counted."""
        kernels.accumulate_counts(hashes, ids, self._field_table, self.missing_hashes, counts)

    def get_derived_text(self, batch: RawBatch, row: int, field_index: int) -> str:
        """Compute a derived field's value, for a batch that has been hashed without error."""
        spec = self._field_table[field_index]
        start, end = trim_span(batch.data, *batch.spans[row, spec[kernels.COLUMN]].tolist())
        if start == end:
            return ""
        output = np.empty(_SCRATCH_BYTES, np.uint8)
        derivation, time_format, utc_offset = spec[kernels.DERIVATION : kernels.UTC_OFFSET + 1]
        length = derive_value(batch.data, start, end, derivation, time_format, utc_offset, output)
        return output[:length].tobytes().decode(errors="replace")

    def _hash_fields(
        self,
        batch: RawBatch,
        context_hashes: HashArray = _NO_CONTEXT,
        *,
        is_rewritten: bool = False,
    ) -> HashArray:
        field_table = self._rewritten_field_table if is_rewritten else self._non_text_field_table
        hashes = np.empty((len(batch), self.schema.row_width), np.uint64)
        scratch = np.empty(_SCRATCH_BYTES, np.uint8)
        hash_cache = _NO_HASH_CACHE
        if len(batch) >= _MIN_ROWS_FOR_HASH_CACHE:
            entry_count = len(self._field_table) * kernels.CACHE_ENTRIES_PER_FIELD
            hash_cache = np.zeros((entry_count, 3), np.uint64)
        shared_arguments = (self._boundaries, context_hashes, scratch, hash_cache, hashes)
        error_code, row, field_index = kernels.hash_fields(
            batch.data, batch.spans, field_table, *shared_arguments
        )
        if error_code > 0:
            column = self.schema.columns[field_table[field_index, kernels.COLUMN]]
            value = batch.quote_value(row, batch.columns.index(column))
            raise InputError(f"{value} {_ERROR_MESSAGES[error_code]}", row=row, field=column)
        if self._text_fields:
            # This cannot fail: a token has no decimal point or sign, so it is never a rounded id.
            data, spans = tokenize_fields(batch, self._text_fields)
            kernels.hash_fields(data, spans, self._text_field_table, *shared_arguments)
        if self._dense_parser is not None:
            self._dense_parser.parse_batch(batch, context_hashes, hashes)
        if error_code == kernels.HAS_DEFERRED_VALUES:
            self._hash_deferred_values(batch, hashes)
        return hashes

    def _hash_deferred_values(self, batch: RawBatch, hashes: HashArray) -> None:
        is_deferred = hashes[:, self.schema.slot_offsets[:-1]] == 0
        for index in np.flatnonzero(is_deferred.any(axis=0)).tolist():
            field, rows = self.schema.fields[index], np.flatnonzero(is_deferred[:, index])
            rewritten, indices = rewrite_values(batch, field, rows)
            try:
                rewritten_hashes = self._hash_fields(rewritten, is_rewritten=True)
            except InputError as error:
                error.row = int(rows[np.argmax(indices == error.row)])
                raise
            columns = np.array(self.schema.get_row_columns(field.name))
            hashes[np.ix_(rows, columns)] = rewritten_hashes[np.ix_(indices, columns)]
