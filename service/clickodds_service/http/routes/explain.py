"""POST /v1/explain: one row's score by field. Excluded from the score and field metrics."""

from clickodds.artifacts.manifest import Manifest
from clickodds.errors import InputError
from clickodds.schema.explanation import Explanation
from clickodds_service.codecs.json_rows import PredictRequest, decode_predict_request
from clickodds_service.codecs.responses import HttpResponse, build_json_response
from clickodds_service.http.endpoint import RequestContext, Route
from clickodds_service.http.event_schemas import build_inline_history_schema
from clickodds_service.http.openapi import (
    JsonObject,
    build_json_schema,
    build_operation,
    build_targets_schema,
)
from clickodds_service.settings import MEBIBYTE


async def handle_explain(context: RequestContext) -> HttpResponse:
    # No shared scan, so that `ignored` lists columns in request order.
    request = decode_predict_request(context.body, union=None)
    model = context.engine.get_deployment().resolve_model(request)
    if model.history is not None and request.inline_history is None:
        # The response reveals the user's stored history.
        context.worker.check_admin_token(context.headers.get("authorization"))
    try:
        return build_json_response(await model.explain(request))
    except InputError as error:
        error.row = None
        raise


def describe_explain(manifest: Manifest, row_schema: JsonObject) -> JsonObject:
    history_schema = build_inline_history_schema(manifest)
    overrides: dict[str, JsonObject | None] = dict.fromkeys(
        ("targets", "baselines"), build_targets_schema(manifest, float)
    )
    if not manifest.history_length:
        overrides["attention"] = None
    return build_operation(
        build_json_schema(PredictRequest, fields=row_schema, history=history_schema),
        {"fields": manifest.example},
        build_json_schema(Explanation, **overrides),
    )


ROUTE = Route(
    "explain", "Explain one row's score", handle_explain, describe_explain, max_body_bytes=MEBIBYTE
)
