"""The interface of a model's history store, and the encoding of stored events."""

import struct
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Protocol

from clickodds.errors import TooLargeError, UnavailableError
from clickodds.history.events import EventBatch

MAX_EVENT_BYTES = 4096
_EVENT_ID_STRUCT = struct.Struct(">QQ")
EVENT_ID_BYTES = _EVENT_ID_STRUCT.size

EncodedEvent = bytes
"""An event id, followed by the event's JSON as it was received."""
EventsByUser = Mapping[int, Sequence[EncodedEvent]]
"""Keyed by the user's hash."""
HistoryKey = tuple[int, int]
"""A user's hash, and an exclusive upper bound on the timestamps of their events."""


class HistoryLostError(UnavailableError):
    """The store is reachable, but lost a history that the request needs."""


@dataclass(frozen=True)
class RetentionPolicy:
    max_events: int
    """Per user. The oldest events are evicted first."""
    ttl_seconds: float
    """A history expires this long after its last write, regardless of event timestamps."""


class HistoryStore(Protocol):
    """Every method may raise UnavailableError."""

    async def add_events(self, events_by_user: EventsByUser, *, restores: bool = False) -> int:
        """Store events, merging those with the same id. Return the number of new events.

        Args:
            restores: The events replace any that these users have lost.
        """

    async def fetch_recent_events(self, keys: Sequence[HistoryKey], limit: int) -> list[bytes]:
        """Return the JSON of the latest `limit` events of each key, concatenated in one list."""

    async def delete_history(self, user_hash: int) -> int:
        """Return the number of deleted events."""


def encode_event_id(timestamp: int, item_hash: int = 0) -> bytes:
    """Return an id whose byte order sorts by timestamp, then by item."""
    return _EVENT_ID_STRUCT.pack(timestamp + 2**63, item_hash)


def validate_event_sizes(json_bodies: Iterable[Sized]) -> None:
    for row, body in enumerate(json_bodies):
        if len(body) > MAX_EVENT_BYTES:
            raise TooLargeError(
                f"an event is at most {MAX_EVENT_BYTES} bytes of JSON, got {len(body)}", row=row
            )


def group_events_by_user(
    events: EventBatch, json_bodies: Iterable[bytes]
) -> dict[int, list[EncodedEvent]]:
    """Encode `events`, skipping those without a user or an item."""
    events_by_user: dict[int, list[EncodedEvent]] = {}
    columns = (events.users.tolist(), events.times.tolist(), events.items.tolist(), json_bodies)
    for user_hash, timestamp, item_hash, body in zip(*columns, strict=True):
        if user_hash and item_hash:
            encoded_event = encode_event_id(timestamp, item_hash) + body
            events_by_user.setdefault(user_hash, []).append(encoded_event)
    return events_by_user
