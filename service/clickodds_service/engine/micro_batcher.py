"""Dynamic batching of the work submitted during one event loop iteration."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class MicroBatcher(Generic[Item]):
    """Collects items and passes them to `process_batch`, which must not raise.

    There is no timer. A batch is processed as soon as the event loop has handled the I/O that was
    ready, so a single request never waits. Batches that await I/O are processed concurrently.
    """

    def __init__(
        self, process_batch: Callable[[list[Item]], Awaitable[None]], max_rows: int
    ) -> None:
        self._process_batch = process_batch
        self._max_rows = max_rows
        self._open_batch: list[Item] | None = None
        self._row_count = 0
        self._idle_task_wakeup: asyncio.Future[list[Item]] | None = None
        """Waking an idle task is faster than creating one."""
        self._tasks: set[asyncio.Task[None]] = set()

    def has_capacity(self, row_count: int) -> bool:
        """Whether a batch is open and can take `row_count` more rows."""
        return self._open_batch is not None and self._row_count + row_count <= self._max_rows

    def submit(self, item: Item, row_count: int = 1) -> None:
        batch = self._open_batch
        if batch is None or self._row_count + row_count > self._max_rows:
            batch = self.open_batch()
        batch.append(item)
        self._row_count += row_count

    def open_batch(self) -> list[Item]:
        """Start a new batch and schedule its processing, which is skipped if it stays empty."""
        batch: list[Item] = []
        self._open_batch, self._row_count = batch, 0
        if self._idle_task_wakeup is None:
            task = asyncio.create_task(self._process_batches(batch))
            self._tasks.add(task)  # The event loop holds only weak references to tasks.
            task.add_done_callback(self._tasks.discard)
        else:
            self._idle_task_wakeup.set_result(batch)
            self._idle_task_wakeup = None
        return batch

    async def _process_batches(self, batch: list[Item]) -> None:
        while True:
            if batch is self._open_batch:
                self._open_batch = None
            if batch:
                await self._process_batch(batch)
                batch.clear()  # An idle task must not keep requests or models alive.
            if self._idle_task_wakeup is not None:
                return
            self._idle_task_wakeup = asyncio.get_running_loop().create_future()
            batch = await self._idle_task_wakeup
