"""User history as an optional input of a training batch, assembled one batch at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from clickodds.arrays import HashArray, Int64Array
from clickodds.errors import InputError
from clickodds.features.vocabulary import get_oov_id
from clickodds.history.event_index import EventIndex, HistoryBatch
from clickodds.history.events import EventBatch, EventReader
from clickodds.inference.history_inputs import HISTORY_INPUT, SIGNALS_INPUT
from clickodds.schema.fields import Schema
from clickodds_training.data.batches import (
    BatchSource,
    ConcatSource,
    EmbeddingLookup,
    TrainingBatch,
)
from clickodds_training.data.dataset import Dataset
from clickodds_training.data.history_events import read_event_batches

ITEM_INDICES_INPUT = "item_indices"


def add_history_inputs(
    batch: TrainingBatch, histories: HistoryBatch, schema: Schema
) -> TrainingBatch:
    """Add one history per row. An item is looked up once, however many histories contain it."""
    items = EmbeddingLookup.from_schema(histories.item_ids, schema.item_schema)
    first_item_field = len(schema.fields) - len(schema.item_schema.fields)
    items = replace(items, oov_ids=items.oov_ids + get_oov_id(first_item_field) - get_oov_id(0))
    return replace(
        batch,
        lookups=batch.lookups | {HISTORY_INPUT: items},
        tensors=batch.tensors
        | {SIGNALS_INPUT: histories.signals, ITEM_INDICES_INPUT: histories.item_indices},
    )


@dataclass(frozen=True)
class HistorySource:
    """Adds to each row of `rows` its user's last `history_length` strictly earlier events."""

    rows: BatchSource
    windows: Int64Array
    """[row_count, 2]: ranges in `event_index`, so memory does not grow with `history_length`."""
    event_index: EventIndex
    history_length: int
    schema: Schema

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Int64Array) -> TrainingBatch:
        histories = self.event_index.gather_histories(self.windows[indices], self.history_length)
        return add_history_inputs(self.rows.take(indices), histories, self.schema)

    def concatenate(self, other: Self) -> Self:
        """Concatenate the underlying rows, because a batch's histories share one item lookup."""
        windows = np.concatenate([self.windows[: len(self)], other.windows[: len(other)]])
        return replace(self, rows=ConcatSource(self.rows, other.rows), windows=windows)


def index_events(dataset: Dataset) -> tuple[EventIndex, Int64Array]:
    """Index the events of a dataset's log, and find each log row's history window.

    Raises:
        InputError: The dataset has no user and item columns, or its log was downsampled.
    """
    if dataset.log is None:
        raise InputError("a history model needs --user and --item")
    if dataset.preprocessing.negative_rate < 1:
        raise InputError(
            "histories from a log with downsampled negatives would differ from those in serving; "
            "pass the full log, and downsample it with --keep-negatives"
        )
    log, reader = dataset.log, EventReader(dataset.schema, dataset.lookup_tables)
    users: list[HashArray] = []
    timestamps: list[Int64Array] = []

    def iterate_events() -> Iterator[EventBatch]:
        for _, events in read_event_batches(log, reader):
            users.append(events.users)
            timestamps.append(events.times)
            yield events.drop_unattributed()

    event_index = EventIndex(iterate_events(), reader, dataset.vocabulary)
    return event_index, event_index.find_windows(np.concatenate(users), np.concatenate(timestamps))
