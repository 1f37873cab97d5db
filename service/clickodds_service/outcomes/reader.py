"""Reads the joined stream after a cursor, as Arrow tables."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from clickodds.schema.log_columns import (
    LOGGED_SEQUENCE,
    LOGGED_SHOWN_TIME,
    LOGGED_STAGE,
    get_label_time_column,
)
from clickodds_service.outcomes.messages import JoinEntry, Stage, compute_label_id, decode_message
from clickodds_service.outcomes.rows.block import RowBlock, concatenate_records
from clickodds_service.outcomes.rows.tables import build_timestamps, split_by_layout
from clickodds_service.outcomes.stores.interface import OutcomeStore


@dataclass(frozen=True)
class JoinedTable:
    layout_id: int
    """Identifies the columns. It changes only with the model's fields or targets."""
    labels: tuple[str, ...]
    table: Any
    """A `pyarrow.Table` in release order: the fields as text, the labels, and `clickodds_*`."""


@dataclass(frozen=True)
class JoinedBatch:
    tables: list[JoinedTable]
    cursor: str
    """Store it atomically with the effect of `tables`. It is unchanged if nothing is new."""
    skipped_count: int
    """The events after the previous cursor that were trimmed from the stream unread."""


def parse_cursor(cursor: str) -> tuple[int, int | None]:
    """Return the id of the last entry that was read, and the number of events up to its end."""
    entry_id, _, event_count = cursor.partition(":")
    return (int(entry_id), int(event_count)) if cursor else (0, None)


def read_joined_rows(
    store: OutcomeStore, cursor: str = "", stages: Collection[Stage] = tuple(Stage)
) -> JoinedBatch:
    """Return the next events, a few megabytes at most. An empty cursor starts at the oldest."""
    after_id, event_count = parse_cursor(cursor)
    stored_entries = store.read_entries("joined", after_id)
    if not stored_entries:
        return JoinedBatch([], cursor, 0)
    entries = [decode_message(stored.payload, JoinEntry) for stored in stored_entries]
    events = concatenate_records([entry.events for entry in entries])
    selected = np.flatnonzero(np.isin(events["stage"], list(stages)))
    block = RowBlock.concatenate([entry.block for entry in entries])
    block.rows = block.rows[selected]
    tables = []
    for reader in split_by_layout(block):
        indices, columns = selected[reader.indices], reader.read_columns()
        shown_times = events["shown_time"][indices]
        columns[LOGGED_SEQUENCE] = events["sequence"][indices]
        columns[LOGGED_STAGE] = events["stage"][indices].astype(np.int8)
        columns[LOGGED_SHOWN_TIME] = build_timestamps(shown_times)
        for label in reader.layout.labels:
            label_id = compute_label_id(label)
            delays = np.concatenate([entry.get_delays(label_id) for entry in entries])[indices]
            columns[label] = (~np.isnan(delays)).astype(np.int8)
            columns[get_label_time_column(label)] = build_timestamps(shown_times + delays)
        tables.append(JoinedTable(reader.layout_id, reader.layout.labels, pa.table(columns)))
    end_event = entries[-1].first_event + len(entries[-1].events)
    skipped_count = 0 if event_count is None else max(end_event - len(events) - event_count, 0)
    return JoinedBatch(tables, f"{stored_entries[-1].id}:{end_event}", skipped_count)
