"""The rank route's request."""

from collections.abc import Iterator
from typing import Annotated

import msgspec

from clickodds.errors import InputError
from clickodds.features.encoder import Encoder
from clickodds.inference.scorer import INFERENCE_CHUNK_SIZE
from clickodds_service.codecs.responses import decode_json
from clickodds_service.codecs.shared_scan import share_row_scan
from clickodds_service.engine.column_union import ColumnUnion
from clickodds_service.engine.request import RequestChunk, RowSource

TopK = Annotated[int, msgspec.Meta(ge=1)]
Money = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
ValuePerClick = Money | list[Money]


class RankRequest(msgspec.Struct, forbid_unknown_fields=True):
    candidates: msgspec.Raw
    context: msgspec.Raw = msgspec.field(default_factory=lambda: msgspec.Raw(b"{}"))
    history: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    top_k: TopK | None = None
    value_per_click: ValuePerClick | None = None
    objective: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)


_decoder = msgspec.json.Decoder(RankRequest)


class _UndecodedValues(msgspec.Struct):
    value_per_click: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)


_undecoded_values_decoder = msgspec.json.Decoder(_UndecodedValues)
_MAX_UNCHECKED_BODY_BYTES = 2**20


def decode_rank_request(body: bytes, max_rows: int) -> RankRequest:
    # A decoded number takes 16 times its shortest text, so a long list is measured first.
    if len(body) > _MAX_UNCHECKED_BODY_BYTES:
        values = decode_json(_undecoded_values_decoder, body).value_per_click
        if bytes(values).count(b",") >= max_rows:
            message = f"expected one value per candidate, got more than {max_rows} values"
            raise InputError(message, field="value_per_click")
    return decode_json(_decoder, body)


def create_candidate_source(request: RankRequest, union: ColumnUnion | None) -> RowSource:
    scan_context = share_row_scan(
        union, lambda readers: [readers.json_reader.read_objects([request.context])]
    )
    scan_candidates = share_row_scan(
        union,
        lambda readers: readers.json_reader.read_array(request.candidates, INFERENCE_CHUNK_SIZE),
    )

    def read_chunks(encoder: Encoder) -> Iterator[RequestChunk]:
        try:
            (context,) = scan_context(encoder)
        except InputError as error:
            raise InputError(f"in the context: {error.message}", field=error.field) from None
        for raw_batch in scan_candidates(encoder):
            yield raw_batch, context

    return read_chunks
