"""Encodes interaction events and history queries, identically for logs, requests and stores."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cache
from itertools import compress
from typing import Self

import numpy as np

from clickodds.arrays import BoolArray, HashArray, Int64Array
from clickodds.errors import InputError
from clickodds.features.encoder import Encoder
from clickodds.features.lookup_table import LookupTable
from clickodds.inputs.python_reader import read_rows
from clickodds.inputs.raw_batch import RawBatch
from clickodds.inputs.timestamps import parse_timestamp_column
from clickodds.inputs.validation import validate_column_names
from clickodds.kernels.jit import kernel
from clickodds.kernels.timestamps import MISSING_TIMESTAMP
from clickodds.schema.fields import Field, Schema

MISSING_KEY = 0
"""The hash of a missing user or item."""
MAX_TIMESTAMP = 2**63 - 1
"""The query time of a row without a timestamp, so that all events precede it."""

TRUE_TOKENS = ("1", "t", "T", "y", "Y", "yes", "Yes", "YES")  # The encoder normalizes true to 1.
FALSE_TOKENS = ("0", "-1", "", "f", "F", "n", "N", "no", "No", "NO")
_USER_SLOT, _TIME_SLOT, _ITEM_SLOT, _FIRST_FLAG_SLOT = range(4)


def _create_role_field(role: str, column: str) -> Field:
    """Create a field whose name, which seeds its hashes, depends only on `role`.

    The name cannot collide with a column and is the same in every version, so history stores can
    persist the hashes.
    """
    return Field(name=f"\0{role}", source=column)


def _create_query_fields(schema: Schema) -> tuple[Field, Field]:
    columns = schema.required_interaction_schema
    return _create_role_field("user", columns.user), _create_role_field("time", columns.time)


def _extract_keys(hashes: HashArray, encoder: Encoder, slot: int) -> HashArray:
    """Return the hashes of one slot, with MISSING_KEY for missing values."""
    is_missing = hashes[:, slot] == encoder.missing_hashes[slot]
    return np.where(is_missing, np.uint64(MISSING_KEY), hashes[:, slot])


@kernel
def _parse_flags(hashes: HashArray, token_hashes: HashArray, flags: BoolArray) -> tuple[int, int]:
    """Fill `flags`. Returns the row and flag index of the first non-boolean value, or (-1, -1)."""
    for row in range(len(hashes)):
        for flag in range(flags.shape[1]):
            slot, token = _FIRST_FLAG_SLOT + flag, 0
            while token_hashes[token, slot] != hashes[row, slot]:
                token += 1
                if token == len(token_hashes):
                    return row, flag
            flags[row, flag] = token < len(TRUE_TOKENS)
    return -1, -1


@dataclass(frozen=True, slots=True)
class EventBatch:
    """Interaction events. The user, time and item together identify an event."""

    users: HashArray
    times: Int64Array
    """Milliseconds since the Unix epoch, or MISSING_TIMESTAMP."""
    items: HashArray
    flags: BoolArray
    """[event_count, feedback_column_count]"""
    features: HashArray
    """[event_count, item_slot_count]"""

    def __len__(self) -> int:
        return len(self.users)

    def select(self, mask: BoolArray) -> Self:
        return type(self)(*(getattr(self, field.name)[mask] for field in fields(self)))

    def drop_unattributed(self) -> Self:
        """Drop the events that lack a user or an item, which belong to no history."""
        return self.select((self.users != MISSING_KEY) & (self.items != MISSING_KEY))


EventChunk = tuple[RawBatch, EventBatch]
"""Encoded events with their raw values, which an explanation displays."""


class EventReader:
    """Encodes events from batches that were decoded for `self.encoder`."""

    def __init__(self, schema: Schema, lookup_tables: Sequence[LookupTable]) -> None:
        self.interaction_schema = columns = schema.required_interaction_schema
        self.identity_columns = (columns.user, columns.item, columns.time)
        role_fields = (
            *_create_query_fields(schema),
            _create_role_field("item", columns.item),
            *(_create_role_field(f"flag {name}", name) for name in columns.feedback),
        )
        excluded = schema.left_out | dict.fromkeys(schema.columns, "is not stored in a history")
        self.encoder = Encoder(
            Schema(fields=(*role_fields, *schema.item_schema.fields), left_out=excluded),
            lookup_tables,
        )
        self.feature_slots = slice(len(role_fields), self.encoder.schema.slot_count)
        token_rows = [
            dict.fromkeys(columns.feedback, token) for token in (*TRUE_TOKENS, *FALSE_TOKENS)
        ]
        self._token_hashes = self.encoder.hash_batch(next(read_rows(self.encoder, token_rows)))

    def read_events(self, raw_batch: RawBatch) -> EventBatch:
        """Encode one event per row. An absent or empty feedback flag is false."""
        columns = self.interaction_schema
        hashes = self.encoder.hash_batch(raw_batch)
        flags = np.empty((len(hashes), len(columns.feedback)), np.bool_)
        row, flag = _parse_flags(hashes, self._token_hashes, flags)
        if row >= 0:
            column = columns.feedback[flag]
            value = raw_batch.quote_value(row, raw_batch.columns.index(column))
            message = f"{value} is not a feedback flag; use 0/1, true/false or yes/no"
            raise InputError(message, row=row, field=column)
        return EventBatch(
            _extract_keys(hashes, self.encoder, _USER_SLOT),
            parse_timestamp_column(raw_batch, columns.time, columns.time_format),
            _extract_keys(hashes, self.encoder, _ITEM_SLOT),
            flags,
            hashes[:, self.feature_slots],
        )

    def require_columns(self, events: EventBatch, *columns: str) -> EventBatch:
        """Raise InputError if an event lacks one of `columns`, a subset of `identity_columns`."""
        missing_masks = {
            self.interaction_schema.user: events.users == MISSING_KEY,
            self.interaction_schema.item: events.items == MISSING_KEY,
            self.interaction_schema.time: events.times == MISSING_TIMESTAMP,
        }
        for column in columns:
            if missing_masks[column].any():
                row = int(missing_masks[column].argmax())
                raise InputError("an event requires a value in this field", row=row, field=column)
        return events

    def read_request_events(self, raw_batch: RawBatch, *required_columns: str) -> EventBatch:
        """Encode a caller's events, rejecting misspelled column names."""
        validate_column_names(self.encoder.schema, raw_batch)
        events = self.require_columns(self.read_events(raw_batch), *required_columns)
        if len(raw_batch.unknown_columns):
            self._reject_misnamed_flags(raw_batch)
        return events

    def _reject_misnamed_flags(self, raw_batch: RawBatch) -> None:
        """An absent flag is false, so a flag under another name would be read as its opposite."""
        flag_names = self.interaction_schema.feedback
        absent_mask = ~raw_batch.present_mask[:, list(map(raw_batch.columns.index, flag_names))]
        unknown = raw_batch.unknown_columns
        rows = np.maximum(unknown[:, 0], 0)  # In a frame, the first row stands for all.
        suspect_indices = np.flatnonzero(absent_mask[rows].any(axis=1))
        _, first_indices = np.unique(unknown[suspect_indices, 3], return_index=True)
        for index in suspect_indices[np.sort(first_indices)]:
            name = raw_batch.decode_span(*unknown[index, 1:3].tolist())
            if name not in self.encoder.schema.left_out:
                absent_names = ", ".join(map(repr, compress(flag_names, absent_mask[rows[index]])))
                raise InputError(
                    f"the training log has no such column, and the event omits {absent_names}; "
                    "correct the name, or send every feedback column",
                    row=int(rows[index]),
                    field=name[:128],
                )

    def extract_events(self, raw_batch: RawBatch) -> EventBatch:
        """Return the rows to be scored that are also events: those with a time and feedback."""
        indices = [raw_batch.columns.index(name) for name in self.interaction_schema.feedback]
        has_feedback = raw_batch.present_mask[:, indices].any(axis=1)
        events = self.read_events(raw_batch)
        return events.select(has_feedback & (events.times != MISSING_TIMESTAMP)).drop_unattributed()


@dataclass(frozen=True, slots=True, eq=False)
class HistoryQuery:
    """For each row, the user whose events it reads and the exclusive upper bound of their times."""

    users: HashArray
    times: Int64Array

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, rows: slice) -> "HistoryQuery":
        return HistoryQuery(self.users[rows], self.times[rows])

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, HistoryQuery)
            and np.array_equal(self.users, other.users)
            and np.array_equal(self.times, other.times)
        )

    def is_uniform(self) -> bool:
        """Whether all rows have the same user and time."""
        return bool(((self.users == self.users[0]) & (self.times == self.times[0])).all())


class QueryReader:
    """Hashes a model's fields and, in the same pass, reads each row's user and time."""

    def __init__(self, schema: Schema, lookup_tables: Sequence[LookupTable]) -> None:
        query_fields = _create_query_fields(schema)
        self._interaction_schema = schema.required_interaction_schema
        self._first_feature_slot = len(query_fields)
        self.encoder = Encoder(schema.with_fields(*query_fields, *schema.fields), lookup_tables)

    def read_rows(
        self, raw_batch: RawBatch, context: RawBatch | None = None
    ) -> tuple[HashArray, HistoryQuery]:
        """Return the encoded rows, [row_count, row_width], and the rows' history query."""
        hashes = self.encoder.validate_and_hash(raw_batch, context)
        column, time_format = self._interaction_schema.time, self._interaction_schema.time_format
        times = parse_timestamp_column(raw_batch, column, time_format)
        if context is not None:
            times[times == MISSING_TIMESTAMP] = parse_timestamp_column(context, column, time_format)
        times[times == MISSING_TIMESTAMP] = MAX_TIMESTAMP
        query = HistoryQuery(_extract_keys(hashes, self.encoder, _USER_SLOT), times)
        return np.ascontiguousarray(hashes[:, self._first_feature_slot :]), query


@cache
def _get_user_encoder() -> Encoder:
    return Encoder(Schema(fields=(_create_role_field("user", "user"),)))


def hash_user_ids(user_ids: Sequence[str]) -> HashArray:
    """Return the users' history store keys. Equivalent ids, such as 7 and 7.0, share one."""
    encoder = _get_user_encoder()
    batches = read_rows(encoder, [{"user": user_id} for user_id in user_ids])
    hashes = np.concatenate([encoder.hash_batch(batch) for batch in batches])
    return _extract_keys(hashes, encoder, _USER_SLOT)


def hash_user_id(user_id: str) -> int:
    return int(hash_user_ids([user_id])[0])
