"""Decodes a request once for all its consumers: the models, the canary router and the log.

The JSON readers extract only named columns. A request is therefore scanned for the union of the
consumers' columns, and each consumer receives a projection of the result.
"""

from collections.abc import Sequence
from functools import cached_property

import msgspec
import numpy as np

from clickodds.arrays import Int64Array
from clickodds.errors import InputError
from clickodds.features.encoder import Encoder
from clickodds.inputs.json_reader import JsonReader
from clickodds.inputs.openrtb.reader import NO_MAPPING_MESSAGE, BidRequestReader, ImpressionBatch
from clickodds.inputs.raw_batch import ABSENT, RawBatch
from clickodds.kernels.hashing import hash_name
from clickodds.kernels.jit import PADDING, kernel


@kernel
def _project_spans(
    spans: Int64Array,
    kept_columns: Int64Array,
    dropped_columns: Int64Array,
    buffer_size: int,
    projected: Int64Array,
    unknown_columns: Int64Array,
) -> tuple[bool, int]:
    """Fill `projected`, and one row of `unknown_columns` per value in a dropped column.

    Returns whether all kept values are present, and the number of rows in `unknown_columns`.
    """
    is_complete, unknown_count = True, 0
    for row in range(len(spans)):
        for index, column in enumerate(kept_columns):
            projected[row, index, 0] = spans[row, column, 0]
            projected[row, index, 1] = spans[row, column, 1]
            is_complete &= spans[row, column, 0] != ABSENT
        for index in range(len(dropped_columns)):
            if spans[row, dropped_columns[index, 0], 0] != ABSENT:
                unknown_columns[unknown_count, 0] = row
                unknown_columns[unknown_count, 1] = buffer_size + dropped_columns[index, 1]
                unknown_columns[unknown_count, 2] = buffer_size + dropped_columns[index, 2]
                unknown_columns[unknown_count, 3] = dropped_columns[index, 3]
                unknown_count += 1
    return is_complete, unknown_count


class Projection:
    """Selects one encoder's columns, giving the batch that its own reader would produce."""

    def __init__(self, union_columns: tuple[str, ...], columns: tuple[str, ...]) -> None:
        self._columns = columns
        self._kept = np.array([union_columns.index(name) for name in columns], np.int64)
        # The union's reader appends all names to its buffer, so offsets are relative to the end.
        sizes = [len(name.encode()) for name in union_columns]
        ends = np.cumsum(sizes) - sum(sizes) - len(PADDING)
        dropped = [
            (index, ends[index] - sizes[index], ends[index], hash_name(name) >> 1)
            for index, name in enumerate(union_columns)
            if name not in columns
        ]
        self._dropped = np.array(dropped, np.int64).reshape(-1, 4)
        """[dropped_count, 4]: each column's index, and its name's start, end and hash."""

    def project_rows(self, batch: RawBatch) -> RawBatch:
        """Dropped columns become unknown columns, which are counted and checked for typos."""
        if batch.columns == self._columns:
            return batch
        row_count = len(batch.spans)
        spans = np.empty((row_count, len(self._columns), 2), np.int64)
        unknown = np.empty((row_count * len(self._dropped), 4), np.int64)
        is_complete, unknown_count = _project_spans(
            batch.spans, self._kept, self._dropped, len(batch.data), spans, unknown
        )
        unknown = unknown[:unknown_count]
        if len(batch.unknown_columns):
            unknown = np.concatenate([batch.unknown_columns, unknown])
        return RawBatch(self._columns, batch.data, spans, is_complete, unknown)

    def project_impressions(self, impressions: ImpressionBatch) -> ImpressionBatch:
        batch = impressions.raw_batch
        return ImpressionBatch(
            RawBatch(self._columns, batch.data, batch.spans.take(self._kept, axis=1), True),
            impressions.source_kinds.take(self._kept, axis=1),
            impressions.row_offsets,
        )


class ColumnUnion:
    """Readers for the union of several encoders' columns."""

    def __init__(self, encoders: Sequence[Encoder]) -> None:
        self._columns = columns = tuple(
            dict.fromkeys(name for encoder in encoders for name in encoder.schema.columns)
        )
        scalar_columns = {
            name
            for encoder in encoders
            for name in encoder.schema.columns
            if name not in encoder.list_columns
        }
        names = "".join(columns).encode()
        self.json_reader = JsonReader(columns, set(columns) - scalar_columns, trailer=names)
        self.projections = {
            encoder: Projection(columns, encoder.schema.columns) for encoder in encoders
        }
        self._mapping = encoders[0].schema.openrtb
        self.openrtb_encoders = {
            encoder for encoder in encoders if encoder.schema.openrtb == self._mapping
        }
        """Those with the first encoder's OpenRTB mapping, which `openrtb_reader` applies."""
        self._warm_up()

    @cached_property
    def openrtb_reader(self) -> BidRequestReader:
        if self._mapping is None:
            raise InputError(NO_MAPPING_MESSAGE)
        return BidRequestReader(self._mapping, self._columns)

    def _warm_up(self) -> None:
        batch = self.json_reader.read_objects([msgspec.Raw(b"{}")])
        for projection in self.projections.values():
            projection.project_rows(batch)
        if self._mapping is not None:
            self.openrtb_reader.warm_up()
