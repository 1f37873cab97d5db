"""Decodes the bodies of the feedback and forget routes."""

import asyncio
from typing import Annotated

import msgspec

from clickodds.errors import InputError, offset_error_rows
from clickodds.history.events import MISSING_KEY, EventReader, hash_user_id
from clickodds.inference.scorer import INFERENCE_CHUNK_SIZE
from clickodds_service.codecs.array_limits import validate_array_length
from clickodds_service.codecs.responses import decode_json
from clickodds_service.history.store import EncodedEvent, group_events_by_user, validate_event_sizes
from clickodds_service.observability.erasure import Erasure

MAX_FEEDBACK_EVENTS = 100_000


class FeedbackRequest(msgspec.Struct, forbid_unknown_fields=True):
    events: msgspec.Raw


class ForgetRequest(msgspec.Struct, forbid_unknown_fields=True):
    user: str | int
    field: Annotated[str, msgspec.Meta(min_length=1, max_length=128)] | None = None


_feedback_decoder = msgspec.json.Decoder(FeedbackRequest)
_events_decoder = msgspec.json.Decoder(list[msgspec.Raw])
_forget_decoder = msgspec.json.Decoder(ForgetRequest)


def decode_feedback_request(body: bytes) -> list[msgspec.Raw]:
    array = bytes(decode_json(_feedback_decoder, body).events)
    validate_array_length(array, "events", MAX_FEEDBACK_EVENTS)
    return decode_json(_events_decoder, array)


async def encode_events(
    raw_events: list[msgspec.Raw], reader: EventReader
) -> dict[int, list[EncodedEvent]]:
    """Validate all events and group them by user key, yielding to the event loop between chunks."""
    events_by_user: dict[int, list[EncodedEvent]] = {}
    for start in range(0, len(raw_events), INFERENCE_CHUNK_SIZE):
        if start:
            await asyncio.sleep(0)
        chunk = raw_events[start : start + INFERENCE_CHUNK_SIZE]
        with offset_error_rows(start):
            validate_event_sizes(chunk)
            raw_batch = reader.encoder.json_reader.read_objects(chunk)
            events = reader.read_request_events(raw_batch, *reader.identity_columns)
            for user, user_events in group_events_by_user(events, map(bytes, chunk)).items():
                events_by_user.setdefault(user, []).extend(user_events)
    return events_by_user


def decode_forget_request(body: bytes) -> Erasure:
    request = decode_json(_forget_decoder, body)
    user_hash = hash_user_id(str(request.user))
    if user_hash == MISSING_KEY:
        raise InputError("expected a user id, got a missing value", field="user")
    return Erasure(user_hash, (request.field,) if request.field else ())
