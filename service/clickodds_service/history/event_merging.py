"""Merges two versions of one event, with a result that does not depend on their order."""

from collections.abc import Iterable
from contextlib import suppress

import msgspec

from clickodds.errors import TooLargeError
from clickodds.history.events import FALSE_TOKENS, TRUE_TOKENS
from clickodds_service.history.store import EVENT_ID_BYTES, MAX_EVENT_BYTES, EncodedEvent

_MAX_MERGED_BYTES = 4 * MAX_EVENT_BYTES
_MISSING, _OTHER, _FALSE, _TRUE = range(4)
_TOKEN_RANKS = (
    dict.fromkeys((*FALSE_TOKENS, "false"), _FALSE)
    | dict.fromkeys((*TRUE_TOKENS, "true"), _TRUE)
    | dict.fromkeys(("", "null", "[]"), _MISSING)
)
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def _rank_value(value: msgspec.Raw) -> tuple[int, bytes]:
    """A true flag outranks a false one, and any value outranks a missing one."""
    text = bytes(value).strip(b'" ').decode(errors="replace").lower()
    with suppress(ValueError):
        text = f"{float(text):.17g}"
    return _TOKEN_RANKS.get(text, _OTHER), bytes(value)


def merge_events(stored: EncodedEvent, incoming: EncodedEvent) -> EncodedEvent:
    """Return the union of the events' columns, each with its highest-ranking value.

    It needs no schema, so it also merges the columns that only a later version reads as flags.
    """
    if stored == incoming:
        return stored
    try:
        members = _decode_members(stored[EVENT_ID_BYTES:])
    except (msgspec.DecodeError, UnicodeDecodeError):
        return incoming
    for name, value in _decode_members(incoming[EVENT_ID_BYTES:]).items():
        members[name] = max(members.get(name, value), value, key=_rank_value)
    body = msgspec.json.encode(dict(sorted(members.items())))
    if len(body) > _MAX_MERGED_BYTES:
        raise TooLargeError(f"an event's merged versions exceed {_MAX_MERGED_BYTES} bytes of JSON")
    return stored[:EVENT_ID_BYTES] + body


def merge_duplicates(events: Iterable[EncodedEvent]) -> list[EncodedEvent]:
    """Return one event per event id."""
    events_by_id: dict[bytes, EncodedEvent] = {}
    for event in events:
        event_id = event[:EVENT_ID_BYTES]
        events_by_id[event_id] = merge_events(events_by_id.get(event_id, event), event)
    return list(events_by_id.values())
