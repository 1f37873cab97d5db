"""POST /v1/feedback and /v1/forget: add events to user histories, and erase a user."""

import asyncio
from contextlib import suppress

from clickodds.artifacts.manifest import Manifest
from clickodds.errors import ConflictError
from clickodds.schema.responses import FeedbackResponse, ForgetResponse
from clickodds_service.codecs.feedback import (
    FeedbackRequest,
    ForgetRequest,
    decode_feedback_request,
    decode_forget_request,
    encode_events,
)
from clickodds_service.codecs.responses import HttpResponse, build_json_response
from clickodds_service.engine.history_lookup import HistoryLookup
from clickodds_service.engine.inference_engine import InferenceEngine
from clickodds_service.history.factory import open_history_store
from clickodds_service.history.store import MAX_EVENT_BYTES
from clickodds_service.http.endpoint import RequestContext, Route
from clickodds_service.http.event_schemas import build_events_schema
from clickodds_service.http.openapi import (
    BEARER_SECURITY,
    JsonObject,
    build_json_schema,
    build_operation,
)
from clickodds_service.observability.erasure import Erasure
from clickodds_service.settings import MEBIBYTE


def _find_history_lookup(engine: InferenceEngine) -> HistoryLookup:
    """A canary or a shadow qualifies, so that histories can fill before a model goes live."""
    for _, model in engine.get_deployment().iter_roles():
        if model.history is not None:
            return model.history
    raise ConflictError(f"model {engine.name!r} reads no histories; train --model attention")


async def handle_feedback(context: RequestContext) -> HttpResponse:
    context.worker.check_ingest_token(context.headers.get("authorization"))
    raw_events = decode_feedback_request(context.body)
    history = _find_history_lookup(context.engine)
    events_by_user = await encode_events(raw_events, history.event_reader)
    stored_count = await history.store.add_events(events_by_user)
    return build_json_response(FeedbackResponse(stored_count, len(raw_events) - stored_count))


async def handle_forget(context: RequestContext) -> HttpResponse:
    """Works with any live version: histories outlast a rollback to a model that reads none."""
    context.worker.check_admin_token(context.headers.get("authorization"))
    erasure, worker, engine = decode_forget_request(context.body), context.worker, context.engine
    deleted_count = 0
    with suppress(ConflictError):  # The model has no directory that could hold histories.
        store = await asyncio.to_thread(open_history_store, engine.name, worker.settings)
        deleted_count = await store.delete_history(erasure.user_hash)
    schemas = (model.manifest.inputs for _, model in engine.get_deployment().iter_roles())
    columns = {*erasure.columns, *(schema.feed.user for schema in schemas if schema.feed)}
    erasure = Erasure(erasure.user_hash, tuple(sorted(columns)))
    await worker.erasure_coordinators[engine.name].erase_user(erasure)
    return build_json_response(ForgetResponse(deleted_count))


def describe_feedback(manifest: Manifest, row_schema: JsonObject) -> JsonObject:
    events_schema, example = {"type": "array", "items": {"type": "object"}}, {}
    if columns := manifest.inputs.feed:
        events_schema = build_events_schema(manifest, (columns.user, columns.item, columns.time))
        example = {columns.user: "example", columns.item: manifest.example[columns.item]}
        example |= {columns.time: "2024-05-01T12:00:00Z", **dict.fromkeys(columns.feedback, 0)}
    return BEARER_SECURITY | build_operation(
        build_json_schema(FeedbackRequest, events=events_schema),
        {"events": [example]},
        build_json_schema(FeedbackResponse),
    )


def describe_forget(manifest: Manifest, row_schema: JsonObject) -> JsonObject:
    return BEARER_SECURITY | build_operation(
        build_json_schema(ForgetRequest), {"user": "example"}, build_json_schema(ForgetResponse)
    )


ROUTES = [
    Route(
        "feedback",
        "Add events to users' histories",
        handle_feedback,
        describe_feedback,
        max_body_bytes=16 * MEBIBYTE,
    ),
    Route(
        "forget",
        "Delete one user's history and logged rows",
        handle_forget,
        describe_forget,
        max_body_bytes=MAX_EVENT_BYTES,
    ),
]
