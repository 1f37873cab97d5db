"""Writes one worker's scored rows and outcomes to the store.

Rows are packed on the event loop after the response is sent, by a kernel that creates no Python
object per row. A thread does the I/O, and commits concurrent requests' outcomes together.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from weakref import WeakKeyDictionary

from clickodds.arrays import Float32Array
from clickodds.errors import ClickoddsError, UnavailableError
from clickodds.features.encoder import Encoder
from clickodds.inputs.raw_batch import RawBatch
from clickodds_service.observability.counters import build_series, create_counters
from clickodds_service.observability.prediction_log import ModelVersion
from clickodds_service.outcomes.messages import OutcomeBatch, encode_message
from clickodds_service.outcomes.rows.block import RowBlock
from clickodds_service.outcomes.rows.packer import (
    SEPARATE_REQUESTS,
    RowFormat,
    RowPacker,
)
from clickodds_service.outcomes.stores.interface import OutcomeStore
from clickodds_service.settings import Settings

_FLUSH_INTERVAL_SECONDS = 0.05
_FLUSH_TIMEOUT_SECONDS = 10
_MAX_BUFFERED_BLOCKS = 64
_MAX_QUEUED_ROWS = 200_000
_BLOCKS_PER_WRITE = 4
_ROWS_PER_ITERATION = 2048
_ACTIVE_SECONDS = 10
_WRITTEN, _DROPPED = range(2)
logger = logging.getLogger(__name__)

_ChunkReader = Callable[[Encoder], Iterable[tuple[RawBatch, RawBatch | None]]]


class OutcomeRecorder:
    def __init__(
        self, store: OutcomeStore, model_name: str, settings: Settings, runtime_directory: Path
    ) -> None:
        self.is_active = False
        """Whether recent requests had request ids, so that decoding should include the column."""
        self._store, self._settings = store, settings
        series = [
            build_series("kept_rows_total", model=model_name, result=result)
            for result in ("written", "dropped")
        ]
        self._row_counts = create_counters(runtime_directory / "counters", series)
        self._formats: WeakKeyDictionary[ModelVersion, RowFormat] = WeakKeyDictionary()
        self._packer = RowPacker()
        self._requests: deque[tuple[RowFormat, _ChunkReader, Float32Array, float, bool]] = deque()
        self._queued_row_count = 0
        self._last_request_time = -math.inf
        self._blocks: list[RowBlock] = []
        self._outcomes: list[tuple[OutcomeBatch | None, asyncio.Future[None]]] = []
        self._packing_task: asyncio.Task[None] | None = None
        self._writing_task: asyncio.Task[None] | None = None
        self._wake_event = asyncio.Event()
        self._is_failing = False

    def get_format(self, model: ModelVersion) -> RowFormat:
        if model not in self._formats:
            row_format = RowFormat(model.manifest, self._settings.prediction_log_extras)
            row_format.warm_up()
            self._formats[model] = row_format
        return self._formats[model]

    def record_rows(
        self,
        model: ModelVersion,
        read_chunks: _ChunkReader,
        probabilities: Float32Array,
        is_micro_batch: bool,
    ) -> None:
        """Queue a scored request. `probabilities` is [row_count, target_count]."""
        if self._queued_row_count >= _MAX_QUEUED_ROWS:
            self._row_counts[_DROPPED] += len(probabilities)
            return
        self._queued_row_count += len(probabilities)
        self._last_request_time = now = time.time()
        self._requests.append(
            (self.get_format(model), read_chunks, probabilities, now, is_micro_batch)
        )
        if self._packing_task is None:
            self._packing_task = asyncio.create_task(self._pack_requests())
        if not self.is_active:
            self.is_active = True
            self._start_writing()

    async def write_outcomes(self, batch: OutcomeBatch | None) -> None:
        """Return once `batch` is durable, after the rows that this worker scored before it.

        With None, only those rows are written. Raises UnavailableError.
        """
        future = asyncio.get_running_loop().create_future()
        if self._packing_task:
            await asyncio.shield(self._packing_task)
        self._outcomes.append((batch, future))
        self._start_writing()
        self._wake_event.set()
        await future

    def flush_rows(self) -> None:
        """Write the buffered rows. Call from another thread while the event loop is running."""
        if task := self._writing_task:
            future = asyncio.run_coroutine_threadsafe(self.write_outcomes(None), task.get_loop())
            future.result(_FLUSH_TIMEOUT_SECONDS)

    def _start_writing(self) -> None:
        self._writing_task = self._writing_task or asyncio.create_task(self._write_until_idle())

    async def _pack_requests(self) -> None:
        requests, self._requests = self._requests, deque()
        try:
            packed_count = 0
            for row_format, read_chunks, probabilities, scored_time, is_micro_batch in requests:
                row_offset = 0
                try:
                    for batch, context in read_chunks(row_format.encoder):
                        if (
                            len(self._blocks) + len(self._packer.full_blocks)
                            >= _MAX_BUFFERED_BLOCKS
                        ):
                            break
                        end = row_offset + len(batch)
                        position = SEPARATE_REQUESTS if is_micro_batch else row_offset
                        if oversized_count := self._packer.add_rows(
                            row_format,
                            batch,
                            context,
                            probabilities[row_offset:end],
                            scored_time,
                            position,
                        ):
                            self._row_counts[_DROPPED] += oversized_count
                        row_offset = end
                        if (packed_count := packed_count + len(batch)) >= _ROWS_PER_ITERATION:
                            packed_count = 0
                            await asyncio.sleep(0)
                except ClickoddsError:
                    pass  # A column that the model does not read is invalid.
                if row_offset < len(probabilities):
                    self._row_counts[_DROPPED] += len(probabilities) - row_offset
        finally:
            self._queued_row_count -= sum(len(request[2]) for request in requests)
            self._packing_task = (
                asyncio.create_task(self._pack_requests()) if self._requests else None
            )

    async def _write_until_idle(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            while self.is_active or self._outcomes or self._blocks:
                timer = loop.call_later(_FLUSH_INTERVAL_SECONDS, self._wake_event.set)
                await self._wake_event.wait()
                timer.cancel()
                self._wake_event.clear()
                await self._write_pending()
                self.is_active = time.time() < self._last_request_time + _ACTIVE_SECONDS
        finally:
            self._writing_task = None

    async def _write_pending(self) -> None:
        """Blocks that cannot be written are retried, whereas the outcomes' senders retry."""
        self._blocks += self._packer.pop_blocks()
        outcomes, self._outcomes = self._outcomes, []
        batches = [batch for batch, _ in outcomes if batch is not None]
        failure = None
        try:
            if self._blocks or batches:
                await asyncio.to_thread(self._append_entries, batches)
        except Exception as error:
            if not self._is_failing:  # Warn once per outage.
                logger.warning("cannot write to the outcome store: %s", error)
            failure = error
        self._is_failing = failure is not None
        for _, future in outcomes:
            if not future.done():
                future.set_exception(failure) if failure else future.set_result(None)

    def _append_entries(self, batches: list[OutcomeBatch]) -> None:
        max_bytes = self._settings.outcome_buffer_bytes
        while blocks := self._blocks[:_BLOCKS_PER_WRITE]:
            self._store.append_entries("scored", list(map(encode_message, blocks)), max_bytes)
            del self._blocks[: len(blocks)]
            self._row_counts[_WRITTEN] += sum(map(len, blocks))
        if batches and not self._store.append_entries(
            "outcomes", [encode_message(batches)], max_bytes
        ):
            raise UnavailableError(
                f"unprocessed outcomes exceed CLICKODDS_OUTCOME_BUFFER_BYTES ({max_bytes}); retry"
            )
