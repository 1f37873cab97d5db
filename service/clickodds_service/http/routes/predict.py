"""POST /v1/predict: one row. `BatchingEndpoint` handles most requests without this handler."""

from clickodds.artifacts.manifest import Manifest
from clickodds.errors import InputError
from clickodds.schema.responses import PredictResponse, Probability
from clickodds_service.codecs.json_rows import (
    PredictRequest,
    decode_predict_request,
)
from clickodds_service.codecs.probabilities import encode_predict_responses
from clickodds_service.codecs.responses import HttpResponse
from clickodds_service.http.endpoint import RequestContext, Route
from clickodds_service.http.event_schemas import build_inline_history_schema
from clickodds_service.http.openapi import (
    JsonObject,
    build_json_schema,
    build_operation,
    build_targets_schema,
)
from clickodds_service.settings import MEBIBYTE


async def handle_predict(context: RequestContext) -> HttpResponse:
    request = decode_predict_request(context.body, context.engine.column_union)
    try:
        outputs, model = await context.engine.predict(request)
    except InputError as error:
        error.row = None
        raise
    return HttpResponse(200, encode_predict_responses(outputs, model.version, model.labels)[0])


def describe_predict(manifest: Manifest, row_schema: JsonObject) -> JsonObject:
    history_schema = build_inline_history_schema(manifest)
    return build_operation(
        build_json_schema(PredictRequest, fields=row_schema, history=history_schema),
        {"fields": manifest.example},
        build_json_schema(PredictResponse, targets=build_targets_schema(manifest, Probability)),
    )


ROUTE = Route("predict", "Score one row", handle_predict, describe_predict, max_body_bytes=MEBIBYTE)
