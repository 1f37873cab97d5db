"""Builds the optional history input of a model from a history query and events."""

import copy
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from clickodds.arrays import Float32Array, IdArray
from clickodds.artifacts.manifest import Manifest
from clickodds.features.lookup_table import LookupTable
from clickodds.features.pooling import EmbeddingPooler
from clickodds.features.vocabulary import Vocabulary
from clickodds.history.event_index import (
    AGE_SIGNAL,
    FIRST_FEEDBACK_SIGNAL,
    PRESENCE_SIGNAL,
    EventIndex,
    HistoryBatch,
)
from clickodds.history.events import EventBatch, EventReader, HistoryQuery, QueryReader
from clickodds.inference.batches import NamedTensors
from clickodds.schema.fields import Schema

HISTORY_INPUT, SIGNALS_INPUT, ATTENTION_OUTPUT = "history", "signals", "attention"
HISTORY_CHUNK_SIZE = 64
"""Rows per forward pass when each has its own history: few enough to fit in the CPU cache."""


def build_sample_history(schema: Schema, length: int, ids: IdArray) -> HistoryBatch:
    """Build one history for a bundle's samples from their items, with all flag combinations."""
    event_count = min(len(ids), length)
    flag_count = len(schema.required_interaction_schema.feedback)
    positions = np.arange(event_count)
    signals = np.zeros((1, length, FIRST_FEEDBACK_SIGNAL + flag_count), np.float32)
    signals[0, :event_count, PRESENCE_SIGNAL] = 1
    signals[0, :event_count, AGE_SIGNAL] = positions / length
    signals[0, :event_count, FIRST_FEEDBACK_SIGNAL:] = (
        positions[:, None] >> np.arange(flag_count) % 5 & 1
    )
    first_slot = schema.slot_count - schema.item_schema.slot_count
    item_ids = np.ascontiguousarray(ids[:, first_slot : schema.slot_count])
    return HistoryBatch(item_ids, np.arange(length)[None] % event_count, signals)


class HistoryEncoder:
    """The parts of a model that turn events into its history tensors."""

    def __init__(
        self, manifest: Manifest, vocabulary: Vocabulary, lookup_tables: Sequence[LookupTable]
    ) -> None:
        self.length = manifest.history_length
        self.query_reader = QueryReader(manifest.inputs, lookup_tables)
        self.event_reader = EventReader(manifest.inputs, lookup_tables)
        self._vocabulary = vocabulary
        self._pool_items = EmbeddingPooler(
            manifest.inputs.item_schema, manifest.table.layout, manifest.table.count_columns
        )

    def with_vocabulary(self, vocabulary: Vocabulary) -> Self:
        encoder = copy.copy(self)
        encoder._vocabulary = vocabulary
        return encoder

    def build_event_index(self, batches: Iterable[EventBatch]) -> EventIndex:
        return EventIndex(batches, self.event_reader, self._vocabulary)

    def gather_histories(self, event_index: EventIndex, query: HistoryQuery) -> HistoryBatch:
        windows = event_index.find_windows(query.users, query.times)
        return event_index.gather_histories(windows, self.length)

    def build_tensors(
        self, embedding_table: Float32Array, item_ids: IdArray, histories: HistoryBatch
    ) -> NamedTensors:
        """Pool the embeddings of the histories' items.

        Args:
            embedding_table: The full table or a gathered subset, [id_count, embedding_dim].
            item_ids: `histories.item_ids`, as indices into `embedding_table`.
        """
        item_embeddings = self._pool_items(embedding_table, item_ids)
        return {
            HISTORY_INPUT: item_embeddings.take(histories.item_indices, axis=0),
            SIGNALS_INPUT: histories.signals,
        }
