"""POST /v1/rank: one context, many candidates."""

from clickodds.artifacts.manifest import Manifest
from clickodds.schema.responses import RankResponse
from clickodds_service.codecs.inline_history import decode_inline_history
from clickodds_service.codecs.objective import TargetValue, decode_objective, rank_candidates
from clickodds_service.codecs.probabilities import encode_probabilities
from clickodds_service.codecs.ranking import (
    RankRequest,
    create_candidate_source,
    decode_rank_request,
)
from clickodds_service.codecs.responses import HttpResponse, build_json_response
from clickodds_service.engine.request import InferenceRequest
from clickodds_service.http.endpoint import RequestContext, Route
from clickodds_service.http.event_schemas import build_inline_history_schema
from clickodds_service.http.openapi import (
    JsonObject,
    build_json_schema,
    build_label_schema,
    build_operation,
    build_targets_schema,
)


async def handle_rank(context: RequestContext) -> HttpResponse:
    body = decode_rank_request(context.body, context.worker.settings.max_rows)
    rows = context.track_memory(create_candidate_source(body, context.engine.column_union))
    objective = decode_objective(body.objective, context.worker.settings.max_rows)
    request = InferenceRequest(
        rows, decode_inline_history(body.history), required_labels=objective or ()
    )
    outputs, model = await context.engine.predict(request)
    ecpm, order = rank_candidates(
        outputs, model.labels, body.value_per_click, objective, body.top_k
    )
    probabilities, targets = encode_probabilities(outputs, model.labels)
    return build_json_response(
        RankResponse(
            probabilities=probabilities,
            ecpm=ecpm,
            order=order,
            version=model.version,
            targets=targets,
        )
    )


def describe_rank(manifest: Manifest, row_schema: JsonObject) -> JsonObject:
    request_schema = build_json_schema(
        RankRequest,
        context=row_schema,
        candidates={"type": "array", "items": row_schema},
        history=build_inline_history_schema(manifest),
        objective=build_label_schema(manifest, TargetValue),
    )
    *context_items, candidate_item = manifest.example.items() or [("", None)]
    example = {"context": dict(context_items), "candidates": [dict([candidate_item])]}
    response_schema = build_json_schema(RankResponse, targets=build_targets_schema(manifest))
    return build_operation(request_schema, example, response_schema)


ROUTE = Route("rank", "Rank candidates in one context", handle_rank, describe_rank)
