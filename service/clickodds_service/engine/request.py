"""The transport-independent request that codecs produce and the engine consumes."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from time import perf_counter

from clickodds.errors import UnavailableError
from clickodds.features.encoder import Encoder
from clickodds.history.events import EventChunk, EventReader
from clickodds.inputs.raw_batch import RawBatch

RequestChunk = tuple[RawBatch, RawBatch | None]
"""Up to about INFERENCE_CHUNK_SIZE rows, and the one-row context that supplies absent values."""
RowSource = Callable[[Encoder], Iterable[RequestChunk]]
"""Yields a request's rows with one encoder's columns, raising InputError only for those columns."""
EventSource = Callable[[EventReader], list[EventChunk]]

INLINE_HISTORY_USER = 1
"""The user key of an inline history, and of every row in its request."""


@dataclass(slots=True)
class InferenceRequest:
    rows: RowSource
    inline_history: EventSource | None = None
    """Replaces the stored histories. A model that reads no history ignores it."""
    deadline: float = math.inf
    """A `time.perf_counter` value."""
    is_micro_batch: bool = False
    """The rows are already merged from several HTTP requests, so they are not batched again."""
    is_counted: bool = False
    """The rows are already included in the field metrics, as on a retry."""
    has_request_ids: bool = False
    """Some row may have a request id, so the rows are kept for their outcomes. Set by encoding."""
    required_labels: Collection[str] = ()
    """The targets that the request names. A canary without them does not receive the request."""


def check_deadline(deadline: float) -> None:
    if perf_counter() > deadline:
        raise UnavailableError("deadline exceeded: the request's tmax passed before it was scored")
