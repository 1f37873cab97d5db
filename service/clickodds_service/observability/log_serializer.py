"""Serialize scored rows as JSON Lines for the prediction log."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from clickodds.arrays import Float32Array
from clickodds.features.encoder import Encoder
from clickodds.inputs.raw_batch import RawBatch
from clickodds.schema.fields import Field, Schema
from clickodds.schema.log_columns import (
    LOGGED_ID,
    LOGGED_PROBABILITY,
    get_probability_columns,
    is_logged_column,
)
from clickodds.serialization import ITEM_SEPARATOR

MAX_ROW_BYTES = 65_536
"""The request size limit does not bound the output, because each candidate repeats the context."""
_SERIALIZATION_CHUNK_SIZE = 32
_encode_lines = msgspec.json.Encoder().encode_lines


class PredictionSerializer:
    """Logs each value as its original text, so that training parses it as the service did."""

    def __init__(
        self, schema: Schema, id_column: str, extra_columns: list[str], labels: Sequence[str]
    ) -> None:
        self._probability_columns = get_probability_columns(labels, LOGGED_PROBABILITY)
        history_columns = (schema.feed.user, schema.feed.time) if schema.feed else ()
        logged_columns = [
            name
            for name in (*schema.columns, *history_columns, *extra_columns)
            if not is_logged_column(name)
        ]
        columns = tuple(dict.fromkeys([id_column, *logged_columns]))
        numeric_columns = {field.column for field in schema.fields if field.kind == "number"}
        # The fields are parsed but never encoded, so they get the most permissive kinds: "list"
        # accepts arrays, and "number" accepts large floats.
        fields = [
            Field(name=name, kind="number" if name in numeric_columns else "list")
            for name in columns
        ]
        self.encoder = Encoder(schema.with_fields(*fields))
        self._column_indices = {LOGGED_ID: 0} | {
            name: columns.index(name) for name in logged_columns
        }
        self._list_columns = {field.column for field in schema.fields if field.accepts_array}
        self._extra_columns = set(extra_columns)

    def serialize_rows(
        self,
        batch: RawBatch,
        context: RawBatch | None,
        probabilities: Float32Array,
        metadata: dict[str, Any],
    ) -> Iterator[tuple[bytes, int]]:
        """Yield chunks of lines with their row counts. Rows above `MAX_ROW_BYTES` are skipped."""
        lengths = np.diff(batch.spans)[:, :, 0]
        defaults: dict[str, Any] = dict.fromkeys(self._column_indices)
        if context is not None:
            lengths = np.where(batch.present_mask, lengths, np.diff(context.spans)[:, :, 0])
        rows = np.flatnonzero(lengths.sum(axis=1) <= MAX_ROW_BYTES).tolist()
        if context is not None and rows:
            defaults |= self._decode_row(context, 0)
        for start in range(0, len(rows), _SERIALIZATION_CHUNK_SIZE):
            records = [
                defaults
                | self._decode_row(batch, row)
                | metadata
                | self._get_probabilities(probabilities, row)
                for row in rows[start : start + _SERIALIZATION_CHUNK_SIZE]
            ]
            yield _encode_lines(records), len(records)

    def _get_probabilities(self, probabilities: Float32Array, row: int) -> dict[str, float]:
        """`probabilities` has a target axis if the model has several targets."""
        if probabilities.ndim == 1:
            return {LOGGED_PROBABILITY: probabilities.item(row)}
        values = probabilities[row].tolist()
        return dict(zip(self._probability_columns, [values[0], *values], strict=True))

    def _decode_row(self, batch: RawBatch, row: int) -> dict[str, Any]:
        spans = batch.spans[row].tolist()
        values: dict[str, Any] = {}
        for name, index in self._column_indices.items():
            start, end = spans[index]
            if start < 0:
                continue
            text = batch.decode_span(start, end)
            if text == "null":
                values[name] = None
            elif name in self._list_columns or (
                name in self._extra_columns and text.endswith(ITEM_SEPARATOR)
            ):
                values[name] = [item for item in text.split(ITEM_SEPARATOR) if item]
            else:
                values[name] = text
        return values
