"""Fetches what a history model needs besides the rows: events and their items' embeddings."""

import msgspec
import numpy as np

from clickodds.errors import ConflictError, InputError
from clickodds.history.event_index import HistoryBatch
from clickodds.history.events import MAX_TIMESTAMP, MISSING_KEY, EventChunk, HistoryQuery
from clickodds.inference.batches import NamedTensors
from clickodds.inference.history_inputs import HistoryEncoder
from clickodds_service.engine.request import INLINE_HISTORY_USER
from clickodds_service.history.factory import open_history_store
from clickodds_service.history.store import HistoryStore
from clickodds_service.repository.embedding_store import EmbeddingStore
from clickodds_service.settings import Settings


class HistoryLookup:
    def __init__(
        self,
        encoder: HistoryEncoder,
        embedding_store: EmbeddingStore,
        model_name: str,
        version: str,
        settings: Settings,
        store: HistoryStore | None = None,
    ) -> None:
        """`store` is that of a loaded version, which saves a delta from opening its own."""
        if settings.history_events < encoder.length:
            raise ConflictError(
                f"version {version} reads {encoder.length} past events, "
                f"but history_events keeps only {settings.history_events}"
            )
        self.event_reader = encoder.event_reader
        self.store = store or open_history_store(model_name, settings)
        self._encoder = encoder
        self._embedding_store = embedding_store
        self._version = version
        self._warm_up()

    def _warm_up(self) -> None:
        """Compile the kernels before the first request."""
        columns = self.event_reader.interaction_schema
        event = msgspec.json.encode({columns.user: 1, columns.item: 1, columns.time: "2024-01-01"})
        query = HistoryQuery(np.ones(1, np.uint64), np.array([MAX_TIMESTAMP]))
        self.gather_histories(query, self._decode_stored_events([event]))

    async def fetch_events(
        self, query: HistoryQuery, inline_events: list[EventChunk] | None
    ) -> tuple[HistoryQuery, list[EventChunk]]:
        """Return the stored or inline events, and the query that selects among them.

        Raises:
            ConflictError: This version cannot read a stored event.
            UnavailableError: The history store is unreachable.
        """
        if inline_events is not None:
            users = np.full_like(query.users, INLINE_HISTORY_USER)
            return HistoryQuery(users, query.times), inline_events
        pairs = zip(query.users.tolist(), query.times.tolist(), strict=True)
        keys = list({(user, time) for user, time in pairs if user != MISSING_KEY})
        bodies = await self.store.fetch_recent_events(keys, self._encoder.length) if keys else []
        return query, self._decode_stored_events(bodies) if bodies else []

    def gather_histories(self, query: HistoryQuery, chunks: list[EventChunk]) -> HistoryBatch:
        event_index = self._encoder.build_event_index(events for _, events in chunks)
        return self._encoder.gather_histories(event_index, query)

    async def fetch_tensors(self, histories: HistoryBatch) -> NamedTensors:
        table, item_ids = await self._embedding_store.fetch_embeddings(histories.item_ids)
        return self._encoder.build_tensors(table, item_ids, histories)

    def _decode_stored_events(self, bodies: list[bytes]) -> list[EventChunk]:
        reader = self.event_reader
        try:
            raw_batch = reader.encoder.json_reader.read_objects(list(map(msgspec.Raw, bodies)))
            events = reader.require_columns(reader.read_events(raw_batch), *reader.identity_columns)
        except InputError as error:  # Its message may quote the history, which is private.
            raise ConflictError(
                f"version {self._version} cannot read {error.field!r} in a stored event; "
                "load the histories again with this version's columns"
            ) from None
        return [(raw_batch, events)]
