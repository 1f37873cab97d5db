"""POST /v1/outcomes: report which scored rows were shown, and their positive labels."""

from clickodds.artifacts.manifest import Manifest
from clickodds.errors import ConflictError
from clickodds.schema.log_columns import REQUEST_ID
from clickodds.schema.responses import OutcomesResponse
from clickodds_service.codecs.columns import offload_if_large
from clickodds_service.codecs.outcomes import (
    LabelValue,
    OutcomesRequest,
    RequestId,
    decode_outcomes,
)
from clickodds_service.codecs.responses import HttpResponse, build_json_response
from clickodds_service.http.endpoint import RequestContext, Route
from clickodds_service.http.openapi import (
    BEARER_SECURITY,
    JsonObject,
    build_json_schema,
    build_label_schema,
    build_operation,
)
from clickodds_service.settings import MEBIBYTE


async def handle_outcomes(context: RequestContext) -> HttpResponse:
    context.worker.check_ingest_token(context.headers.get("authorization"))
    deployment, recorder = context.engine.get_deployment(), context.engine.outcome_recorder
    if recorder is None:
        raise ConflictError(
            f"cannot store the outcomes of model {context.engine.name!r}: pass --state-dir or "
            "--redis, and do not set CLICKODDS_OUTCOME_BUFFER_BYTES to 0"
        )
    labels = {label: None for _, model in deployment.iter_roles() for label in model.labels}
    arguments = context.body, tuple(labels), deployment.live, recorder.get_format(deployment.live)
    batch, count = await offload_if_large(len(context.body), lambda: decode_outcomes(*arguments))
    if count:
        await recorder.write_outcomes(batch)
    return build_json_response(OutcomesResponse(count))


def describe_outcomes(manifest: Manifest, row_schema: JsonObject) -> JsonObject:
    outcome_schema = build_label_schema(manifest, LabelValue)
    outcome_schema["properties"] |= {REQUEST_ID: build_json_schema(RequestId), "fields": row_schema}
    example = [{REQUEST_ID: "r1"}, {REQUEST_ID: "r2", manifest.label: 1}]
    return BEARER_SECURITY | build_operation(
        build_json_schema(OutcomesRequest, outcomes={"type": "array", "items": outcome_schema}),
        {"outcomes": example},
        build_json_schema(OutcomesResponse),
    )


ROUTE = Route(
    "outcomes",
    "Report shown rows and their labels",
    handle_outcomes,
    describe_outcomes,
    max_body_bytes=16 * MEBIBYTE,
)
