"""The JSON bodies of the predict, batch and explain routes."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from clickodds.arrays import BoolArray
from clickodds.features.encoder import Encoder
from clickodds.inference.scorer import INFERENCE_CHUNK_SIZE
from clickodds.inputs.raw_batch import RawBatch
from clickodds_service.codecs.inline_history import decode_inline_history
from clickodds_service.codecs.responses import decode_json
from clickodds_service.codecs.shared_scan import share_row_scan
from clickodds_service.engine.column_union import ColumnUnion
from clickodds_service.engine.request import InferenceRequest, RequestChunk, RowSource


class _RowOnlyRequest(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    fields: msgspec.Raw


class PredictRequest(_RowOnlyRequest):
    history: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)


class BatchRequest(msgspec.Struct, forbid_unknown_fields=True):
    rows: msgspec.Raw


_row_only_decoder = msgspec.json.Decoder(_RowOnlyRequest)
_predict_decoder = msgspec.json.Decoder(PredictRequest)
_batch_decoder = msgspec.json.Decoder(BatchRequest)


def decode_batchable_row(body: bytes) -> msgspec.Raw | None:
    """Return the row of a predict request, or None if the body is invalid or has a history."""
    try:
        if not body.isascii():
            body.decode()  # msgspec does not validate the UTF-8 inside a Raw.
        return _row_only_decoder.decode(body).fields
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
        return None


def create_object_source(rows: Sequence[msgspec.Raw], union: ColumnUnion | None) -> RowSource:
    """Return a source that yields `rows`, which are JSON objects, as one chunk."""
    if union is None:
        return lambda encoder: [(encoder.json_reader.read_objects(rows), None)]
    scan = share_row_scan(union, lambda readers: [readers.json_reader.read_objects(rows)])
    return lambda encoder: [(raw_batch, None) for raw_batch in scan(encoder)]


def select_source_rows(source: RowSource, mask: BoolArray) -> RowSource:
    """Return a subset of the rows of `create_object_source`, without scanning them again."""

    def read_chunks(encoder: Encoder) -> Iterator[RequestChunk]:
        ((batch, _),) = source(encoder)
        unknown = batch.unknown_columns[mask[batch.unknown_columns[:, 0]]]
        unknown[:, 0] = (np.cumsum(mask) - 1)[unknown[:, 0]]
        spans = batch.spans[mask]
        yield RawBatch(batch.columns, batch.data, spans, batch.is_complete, unknown), None

    return read_chunks


def decode_predict_request(body: bytes, union: ColumnUnion | None) -> InferenceRequest:
    request = decode_json(_predict_decoder, body)
    rows = create_object_source([request.fields], union)
    return InferenceRequest(rows, decode_inline_history(request.history))


def decode_batch_rows(body: bytes, union: ColumnUnion | None) -> RowSource:
    array = decode_json(_batch_decoder, body).rows
    scan = share_row_scan(
        union, lambda readers: readers.json_reader.read_array(array, INFERENCE_CHUNK_SIZE)
    )
    return lambda encoder: ((raw_batch, None) for raw_batch in scan(encoder))
