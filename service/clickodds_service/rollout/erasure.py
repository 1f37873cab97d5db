"""Applies each erasure on every worker of every replica, through the model's erasure journal."""

import asyncio
import time

from clickodds.errors import UnavailableError
from clickodds_service.observability.erasure import Eraser, Erasure
from clickodds_service.repository.interfaces import ModelStorage
from clickodds_service.repository.rollout_state import WorkerStatus

_WAIT_INTERVAL_SECONDS = 0.05


class ErasureCoordinator:
    def __init__(self, storage: ModelStorage, worker_id: str, timeout_seconds: float) -> None:
        self.erasers: list[Eraser] = []
        """One for each store of user data that this worker writes or buffers."""
        self._applied_sequence = 0
        self._reported_sequence = 0
        self._storage = storage
        self._worker_id = worker_id
        self._timeout_seconds = timeout_seconds

    def apply_pending_erasures(self) -> None:
        """Run the erasers on the journal's new entries, and report that they are done. Blocks."""
        journal = self._storage.erasures
        if erasures := journal.read_erasures(self._applied_sequence):
            for erase in self.erasers:
                erase(erasures)
            self._applied_sequence = erasures[-1].sequence
        if self._reported_sequence != self._applied_sequence:
            journal.write_cursor(self._worker_id, self._applied_sequence)
            self._reported_sequence = self._applied_sequence

    async def erase_user(self, erasure: Erasure) -> None:
        """Return once every running worker has applied `erasure`, or raise UnavailableError."""
        sequence = await asyncio.to_thread(self._storage.erasures.append_erasure, erasure)
        deadline = time.monotonic() + self._timeout_seconds
        while pending := await asyncio.to_thread(self._list_pending_workers, sequence):
            if time.monotonic() > deadline:
                raise UnavailableError(
                    f"worker {pending[0].pid} of {pending[0].replica} did not erase the user's "
                    f"data within {self._timeout_seconds:g} seconds; check its log and retry"
                )
            await asyncio.sleep(_WAIT_INTERVAL_SECONDS)

    def _list_pending_workers(self, sequence: int) -> list[WorkerStatus]:
        statuses = self._storage.workers.list_workers()
        finished_workers = self._storage.erasures.list_finished_workers(sequence)
        return [status for status in statuses if status.worker not in finished_workers]
