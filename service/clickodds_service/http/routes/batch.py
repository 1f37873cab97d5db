"""POST /v1/predict/batch: many rows, as JSON or Arrow IPC."""

import asyncio
from types import ModuleType

from clickodds.artifacts.manifest import Manifest
from clickodds.schema.responses import BatchResponse
from clickodds_service.codecs.columns import SPAN_BYTES, ColumnarBatch, offload_if_large
from clickodds_service.codecs.json_rows import BatchRequest, decode_batch_rows
from clickodds_service.codecs.probabilities import encode_probabilities
from clickodds_service.codecs.responses import HttpResponse, build_json_response
from clickodds_service.engine.request import InferenceRequest, RowSource
from clickodds_service.http.endpoint import RequestContext, Route
from clickodds_service.http.openapi import (
    JsonObject,
    build_json_schema,
    build_operation,
    build_targets_schema,
)
from clickodds_service.settings import Settings

ARROW_STREAM = "application/vnd.apache.arrow.stream"
ARROW_FILE = "application/vnd.apache.arrow.file"
_ARROW_FILE_MAGIC = b"ARROW1"
_ARROW_PREFIXES = (b"\xff\xff\xff\xff", _ARROW_FILE_MAGIC)
_arrow_codec: ModuleType | None = None


def _import_arrow_codec(settings: Settings) -> ModuleType:
    from clickodds_service.codecs import arrow_ipc

    arrow_ipc.warm_up_arrow(settings)
    return arrow_ipc


async def _get_arrow_codec(settings: Settings) -> ModuleType:
    """Import pyarrow on first use, in a thread, so that the event loop keeps serving."""
    global _arrow_codec
    _arrow_codec = _arrow_codec or await asyncio.to_thread(_import_arrow_codec, settings)
    return _arrow_codec


async def _decode_arrow_rows(context: RequestContext) -> RowSource:
    body, settings = context.body, context.worker.settings
    codec = await _get_arrow_codec(settings)
    size = await offload_if_large(len(body), lambda: codec.validate_declared_size(body, settings))
    context.reserve_bytes(size.bytes + SPAN_BYTES * size.values)
    columns: ColumnarBatch = await offload_if_large(
        max(len(body), size.bytes + size.values), lambda: codec.decode_arrow_columns(body, settings)
    )
    return columns.iterate_chunks


def _negotiate_media_type(context: RequestContext, is_arrow_request: bool) -> str | None:
    """Return the Arrow format in the Accept header, or else the request's. None means JSON."""
    accept = context.headers.get("accept", "")
    if "arrow" in accept:
        return ARROW_FILE if ARROW_FILE in accept else ARROW_STREAM
    if not is_arrow_request or "json" in accept:
        return None
    return ARROW_FILE if context.body.startswith(_ARROW_FILE_MAGIC) else ARROW_STREAM


async def handle_batch(context: RequestContext) -> HttpResponse:
    is_arrow_request = context.body.startswith(_ARROW_PREFIXES)
    if is_arrow_request:
        rows = await _decode_arrow_rows(context)
    else:
        rows = decode_batch_rows(context.body, context.engine.column_union)
    outputs, model = await context.engine.predict(InferenceRequest(context.track_memory(rows)))
    if (media_type := _negotiate_media_type(context, is_arrow_request)) is None:
        probabilities, targets = encode_probabilities(outputs, model.labels)
        return build_json_response(BatchResponse(probabilities, model.version, targets))
    codec = await _get_arrow_codec(context.worker.settings)
    body = codec.encode_arrow_probabilities(
        outputs.to_columns(model.labels), model.version, media_type == ARROW_FILE
    )
    headers = (("content-type", media_type), ("clickodds-version", model.version))
    return HttpResponse(200, body, headers)


def describe_batch(manifest: Manifest, row_schema: JsonObject) -> JsonObject:
    operation = build_operation(
        build_json_schema(BatchRequest, rows={"type": "array", "items": row_schema}),
        {"rows": [manifest.example]},
        build_json_schema(BatchResponse, targets=build_targets_schema(manifest)),
        binary_media_types=(ARROW_STREAM, ARROW_FILE),
    )
    for media_type in (ARROW_STREAM, ARROW_FILE):
        binary = {"schema": {"type": "string", "format": "binary"}}
        operation["requestBody"]["content"][media_type] = binary
    return operation


ROUTE = Route("predict/batch", "Score many rows", handle_batch, describe_batch)
