"""The payloads of the streams: MessagePack, with NumPy arrays as raw bytes."""

import time
import zlib
from enum import IntEnum
from typing import Any, Self, TypeVar

import msgspec
import numpy as np

from clickodds.arrays import Float32Array
from clickodds_service.outcomes.rows.block import RowBlock
from clickodds_service.outcomes.rows.kernels import ROW_DTYPE, RecordArray

Message = TypeVar("Message")

SIGNAL_DTYPE = np.dtype([("key", "<u8"), ("time", "<f8"), ("serial", "<i8"), ("label", "<u8")])
"""One record per positive label of an outcome, or one with `NO_LABEL`. They share its `serial`."""
NO_LABEL = 0
EVENT_DTYPE = np.dtype([("sequence", "<i8"), ("shown_time", "<f8"), ("stage", "<i8")])
_ARRAY_DTYPES: tuple[np.dtype[Any], ...] = (
    *map(np.dtype, ("u1", "<i8", "<f4")),
    ROW_DTYPE,
    SIGNAL_DTYPE,
    EVENT_DTYPE,
)


class Stage(IntEnum):
    """Why a row is released. Each shown row is released once as SHOWN and once as MATURE."""

    SHOWN = 0
    """At once, with every label 0."""
    POSITIVE = 1
    """At once, within the label window. Only the labels that just became positive are 1."""
    MATURE = 2
    """At the end of the label window, with all labels so far. These rows are an unbiased sample."""
    LATE_POSITIVE = 3
    """Like POSITIVE, after the row's MATURE release reported these labels as 0."""


def compute_label_id(label: str) -> int:
    return zlib.crc32(label.encode()) + 1


class OutcomeBatch(msgspec.Struct):
    """The outcomes of one request. An entry of the outcome stream is a list of these."""

    signals: RecordArray
    """`serial` is the outcome's index in the request."""
    block: RowBlock
    """The rows of the outcomes that carry `fields`."""


class JoinEntry(msgspec.Struct):
    """An entry of the joined stream. Replaying the stream rebuilds the join's state."""

    first_event: int = 0
    """The number of events in all earlier entries."""
    events: RecordArray = msgspec.field(default_factory=lambda: np.empty(0, EVENT_DTYPE))
    block: RowBlock = msgspec.field(default_factory=RowBlock)
    """One row per event."""
    delays: dict[int, Float32Array] = {}
    """By label id, each event's seconds from `shown_time` to the positive, or NaN."""
    waiting_signals: RecordArray = msgspec.field(default_factory=lambda: np.empty(0, SIGNAL_DTYPE))
    """The signals that begin to wait for their row."""
    resolved_serials: RecordArray = msgspec.field(default_factory=lambda: np.empty(0, np.int64))
    """The outcomes that no longer wait."""

    def get_delays(self, label_id: int) -> Float32Array:
        delays = self.delays.get(label_id)
        return np.full(len(self.events), np.nan, np.float32) if delays is None else delays


class Checkpoint(msgspec.Struct):
    """The join's position. It is committed atomically with each entry of the joined stream."""

    next_sequence: int
    """The sequence number of the next shown row."""
    mature_sequence: int
    """The sequence number of the first row whose label window is open."""
    event_count: int = 0
    outcome_count: int = 0
    counts: dict[str, int] = {}
    erasure_count: int = 0
    """Incremented to make the join reload the streams."""

    @classmethod
    def decode(cls, stored: bytes) -> Self:
        """A new join starts at the time, so sequence numbers increase even after a data loss."""
        first_sequence = time.time_ns() // 1000
        return decode_message(stored, cls) if stored else cls(first_sequence, first_sequence)


def _encode_array(array: RecordArray) -> msgspec.msgpack.Ext:
    content = np.ascontiguousarray(array).view(np.uint8).data
    return msgspec.msgpack.Ext(_ARRAY_DTYPES.index(array.dtype), content)


def _decode_array(code: int, content: memoryview) -> RecordArray:
    # The copy is aligned and writable, so kernels are compiled for one array type.
    return np.frombuffer(content, np.uint8).copy().view(_ARRAY_DTYPES[code])


def encode_message(message: object) -> bytes:
    return msgspec.msgpack.encode(message, enc_hook=_encode_array)


def decode_message(payload: bytes, message_type: type[Message]) -> Message:
    return msgspec.msgpack.decode(
        payload, type=message_type, ext_hook=_decode_array, dec_hook=lambda _, array: array
    )
