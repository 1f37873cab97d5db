"""POST /v1/openrtb: an exchange's unmodified bid request, with or without candidates."""

from clickodds.artifacts.manifest import Manifest
from clickodds.errors import InputError
from clickodds.inputs.openrtb.scanner import MAX_IMPRESSIONS
from clickodds.schema.log_columns import REQUEST_ID
from clickodds.schema.openrtb.mapping import SHOWN_ID_KEYS
from clickodds.schema.responses import OpenRtbResponse
from clickodds_service.codecs.objective import TargetValue
from clickodds_service.codecs.openrtb import BidRequest, DecodedBidRequest
from clickodds_service.codecs.responses import HttpResponse, build_json_response
from clickodds_service.engine.request import InferenceRequest
from clickodds_service.http.endpoint import RequestContext, Route
from clickodds_service.http.openapi import (
    JsonObject,
    build_json_schema,
    build_label_schema,
    build_operation,
    build_targets_schema,
)
from clickodds_service.settings import MEBIBYTE

_EXAMPLE = {"id": "1", "imp": [{"id": "1", "banner": {"w": 300, "h": 250}, "bidfloor": 0.05}]}


def _reject_unread_members(names: list[str], context: RequestContext) -> None:
    """An envelope is the caller's own, so a key that nothing reads is a mistake.

    The keys of a line of the training log are accepted, so that the log can be replayed.
    """
    deployment, settings = context.engine.get_deployment(), context.worker.settings
    known_names = {*SHOWN_ID_KEYS, REQUEST_ID, settings.prediction_log_id}
    known_names.update(settings.prediction_log_extras)
    if (canary := deployment.rollout.canary) and canary.sticky:
        known_names.add(canary.sticky)
    for role, model in deployment.iter_roles():
        if role == "live" or model.manifest.inputs.openrtb:
            known_names |= model.encoder.openrtb_reader.root_names
            known_names |= {*model.labels, *model.manifest.inputs.left_out}
    for name in names:
        if name not in known_names:
            raise InputError(
                "unknown key beside `request`; expected candidates, top_k, value_per_click, "
                "objective, timestamp or a column of the model",
                field=name[:128],
            )


async def handle_openrtb(context: RequestContext) -> HttpResponse:
    bid_request = DecodedBidRequest(context.body, context.received_at, context.worker.settings)
    if extra_members := bid_request.list_extra_members():
        _reject_unread_members(extra_members, context)
    rows = context.track_memory(bid_request.create_row_source(context.engine.column_union))
    request = InferenceRequest(
        rows, deadline=bid_request.deadline, required_labels=bid_request.required_labels
    )
    # The bid request reader does not list unknown keys, so encoding cannot detect this one.
    request.has_request_ids = REQUEST_ID.encode() in context.body
    try:
        outputs, model = await context.engine.predict(request)
    except InputError as error:
        raise bid_request.locate_error(error) from None
    return build_json_response(bid_request.build_response(outputs, model.version, model.labels))


def describe_openrtb(manifest: Manifest, row_schema: JsonObject) -> JsonObject:
    """Describe the unwrapped form, which requires keys that an envelope may omit."""
    request_schema = build_json_schema(
        BidRequest,
        id={"type": ["string", "integer"]},
        candidates={"type": "array", "items": row_schema},
        tmax={"type": "number", "description": "Deadline in milliseconds. Exceeding it gives 503."},
        objective=build_label_schema(manifest, TargetValue),
        ext=None,
        request=None,
        bid_request=None,
    )
    request_schema["required"] = ["id", "imp"]
    properties = request_schema["properties"]
    properties["imp"].pop("default", None)
    properties["imp"] |= {"minItems": 1, "maxItems": MAX_IMPRESSIONS}
    properties["timestamp"] = {"description": "Overrides the clock: epoch seconds or ISO 8601."}
    response_schema = build_json_schema(OpenRtbResponse, targets=build_targets_schema(manifest))
    return build_operation(request_schema, _EXAMPLE, response_schema)


ROUTE = Route(
    "openrtb", "Score a bid request", handle_openrtb, describe_openrtb, max_body_bytes=4 * MEBIBYTE
)
