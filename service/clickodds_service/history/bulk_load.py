"""Bulk loading of events into a model's history store, without a running server."""

import asyncio
from collections.abc import Iterable

from clickodds_service.history.factory import get_integrity_monitor, open_history_store
from clickodds_service.history.store import EventsByUser
from clickodds_service.settings import Settings


def load_history_events(model_name: str, settings: Settings, chunks: Iterable[EventsByUser]) -> int:
    """Return the number of new events. Idempotent, so it is safe to retry after a failure."""
    store = open_history_store(model_name, settings)
    monitor = get_integrity_monitor(model_name, settings)

    async def add_chunks() -> int:
        try:
            return sum([await store.add_events(chunk, restores=True) for chunk in chunks])
        finally:
            if monitor:
                monitor.save_revision()
                await monitor.connection.aclose()

    if monitor:  # Fails at once if Redis is unavailable.
        monitor.refresh_status()
    return asyncio.run(add_chunks())
