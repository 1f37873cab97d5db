"""Decodes a history that is sent with a request and replaces the stored one."""

from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from clickodds.errors import InputError, TooLargeError
from clickodds.history.events import EventChunk, EventReader
from clickodds.kernels.timestamps import MISSING_TIMESTAMP
from clickodds_service.engine.request import INLINE_HISTORY_USER, EventSource

MAX_INLINE_EVENTS = 2000
_ABSENT_VALUES = (msgspec.Raw(), msgspec.Raw(b"null"))


def _read_events(array: msgspec.Raw, reader: EventReader) -> list[EventChunk]:
    """If no event has a time, the events are taken in request order, oldest first."""
    try:
        chunks = reader.encoder.json_reader.read_array(array, MAX_INLINE_EVENTS + 1)
        if (raw_batch := next(chunks, None)) is None:
            return []
        if len(raw_batch) > MAX_INLINE_EVENTS:
            raise TooLargeError(f"at most {MAX_INLINE_EVENTS} events may be sent")
        events = reader.read_request_events(raw_batch, reader.interaction_schema.item)
        if (events.times == MISSING_TIMESTAMP).all():
            events = replace(events, times=np.arange(-len(events), 0))
        reader.require_columns(events, reader.interaction_schema.time)
    except InputError as error:
        error.message = f"in the history: {error.message}"
        raise
    return [(raw_batch, replace(events, users=np.full_like(events.users, INLINE_HISTORY_USER)))]


def decode_inline_history(array: msgspec.Raw) -> EventSource | None:
    """Return None if `array` is empty (the key was omitted) or JSON null."""
    return None if array in _ABSENT_VALUES else partial(_read_events, array)
