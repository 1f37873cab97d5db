"""Packs decoded requests into blocks."""

import msgspec
import numpy as np

from clickodds.arrays import Float32Array
from clickodds.artifacts.manifest import Manifest
from clickodds.inputs.raw_batch import RawBatch
from clickodds.kernels.hashing import hash_name
from clickodds.schema.log_columns import REQUEST_ID
from clickodds_service.observability.log_serializer import PredictionSerializer
from clickodds_service.outcomes.rows.block import RowBlock, RowLayout
from clickodds_service.outcomes.rows.kernels import (
    ROW_DTYPE,
    contains_name,
    hash_request_ids,
    pack_rows,
)

SEPARATE_REQUESTS = -1
"""As `first_position`: each row of the batch comes from a different request."""
_BLOCK_BYTES = 2**20
_BLOCK_ROW_COUNT = 2**14
_NO_SPANS = np.empty((0, 0, 2), np.int64)
_REQUEST_ID_HASH = np.uint64(hash_name(REQUEST_ID))


def has_request_id(batch: RawBatch | None) -> bool:
    """Check a batch that was read for a model, to which the request id is an unknown column."""
    return batch is not None and contains_name(batch.unknown_columns, _REQUEST_ID_HASH)


class RowFormat:
    """The columns that are kept for one version: the same as in the prediction log."""

    def __init__(self, manifest: Manifest, extra_columns: list[str]) -> None:
        schema = manifest.inputs
        self.encoder = PredictionSerializer(schema, REQUEST_ID, extra_columns, ()).encoder
        list_columns = dict.fromkeys(field.column for field in schema.fields if field.accepts_array)
        self.layout = RowLayout(
            self.encoder.schema.columns, tuple(list_columns), tuple(manifest.labels)
        )
        self.layout_id = self.layout.compute_id()
        self.version = np.frombuffer(bytearray(manifest.version.encode()), np.uint8)

    def warm_up(self) -> None:
        """Load the compiled kernels now, instead of during a request."""
        batch = self.encoder.json_reader.read_objects([msgspec.Raw(b"{}")])
        has_request_id(batch)
        hash_request_ids(batch.data, np.zeros(1, np.int64), np.empty(0, np.uint64))
        RowPacker().add_rows(self, batch, None, np.empty(0, np.float32), 0.0, 0)


class RowPacker:
    def __init__(self) -> None:
        self._rows = np.empty(_BLOCK_ROW_COUNT, ROW_DTYPE)
        self._data = np.empty(_BLOCK_BYTES, np.uint8)
        self._row_count = self._offset = 0
        self._layouts: dict[int, RowLayout] = {}
        self.full_blocks: list[RowBlock] = []

    def add_rows(
        self,
        row_format: RowFormat,
        batch: RawBatch,
        context: RawBatch | None,
        probabilities: Float32Array,
        time: float,
        first_position: int,
    ) -> int:
        """Pack the rows that have a request id, and return how many of them are too large.

        Args:
            probabilities: [row_count, target_count], or empty for rows that were not scored.
        """
        spans, row, oversized_count = np.ascontiguousarray(batch.spans), 0, 0
        probability_bytes = probabilities.ravel().view(np.uint8)
        while row < len(spans):
            self._layouts[row_format.layout_id] = row_format.layout
            row, self._row_count, self._offset, skipped_count = pack_rows(
                batch.data,
                spans,
                batch.data if context is None else context.data,
                _NO_SPANS if context is None else np.ascontiguousarray(context.spans),
                row_format.version,
                probability_bytes,
                time,
                row_format.layout_id,
                first_position,
                row,
                self._rows,
                self._row_count,
                self._data,
                self._offset,
            )
            oversized_count += skipped_count
            if row < len(spans):
                self._finish_block()
        return oversized_count

    def pop_blocks(self) -> list[RowBlock]:
        """Return and remove all packed rows."""
        self._finish_block()
        blocks, self.full_blocks = self.full_blocks, []
        return blocks

    def _finish_block(self) -> None:
        if self._row_count:
            rows = self._rows[: self._row_count].view(np.uint8).copy().view(ROW_DTYPE)
            data = self._data[: self._offset].copy()
            self.full_blocks.append(RowBlock(rows, data, self._layouts))
        self._row_count = self._offset = 0
        self._layouts = {}
