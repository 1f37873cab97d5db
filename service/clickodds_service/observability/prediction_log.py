"""Log a sample of the scored rows for training. Under backpressure, rows are dropped and counted.

Rows are serialized on the event loop after the response is sent, a few per iteration, because a
serializer thread would hold the GIL for 5 ms at a time. A background thread does all disk I/O.
"""

import asyncio
import logging
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from clickodds.arrays import Float32Array
from clickodds.artifacts.manifest import Manifest
from clickodds.errors import ClickoddsError
from clickodds.features.encoder import Encoder
from clickodds.inputs.raw_batch import RawBatch
from clickodds.schema.log_columns import LOGGED_TIME, LOGGED_VERSION
from clickodds_service.observability.counters import build_series, create_counters
from clickodds_service.observability.erasure import Erasure
from clickodds_service.observability.log_erasure import erase_logged_rows, read_erased_sequence
from clickodds_service.observability.log_rotation import RotatingLogWriter
from clickodds_service.observability.log_serializer import PredictionSerializer
from clickodds_service.settings import MEBIBYTE, Settings

MAX_BUFFERED_BYTES = 64 * MEBIBYTE
_CHUNK_OVERHEAD_BYTES = 8192
_WRITE_BATCH_BYTES = 65_536
_FLUSH_INTERVAL_SECONDS = 0.2
_CLOSE_TIMEOUT_SECONDS = 5
_OUTCOMES = ("written", "failed", "dropped")
_WRITTEN, _FAILED, _DROPPED = range(len(_OUTCOMES))
logger = logging.getLogger(__name__)

_Chunk = tuple[RawBatch, RawBatch | None]
"""A batch of rows and their optional shared context."""
_ChunkReader = Callable[[Encoder], Iterable[_Chunk]]


class ModelVersion(Protocol):
    """The model version that scored a request. It must support weak references."""

    @property
    def manifest(self) -> Manifest: ...


def _estimate_chunk_bytes(chunk: _Chunk, counted_buffer_ids: set[int]) -> int:
    """Chunks may share a data buffer, which is counted only once."""
    size_bytes = _CHUNK_OVERHEAD_BYTES
    for batch in chunk:
        if batch is not None:
            size_bytes += batch.spans.nbytes + batch.unknown_columns.nbytes
            size_bytes += 0 if id(batch.data) in counted_buffer_ids else batch.data.nbytes
            counted_buffer_ids.add(id(batch.data))
    return size_bytes


class PredictionLog:
    def __init__(
        self, log_directory: Path, model_name: str, settings: Settings, runtime_directory: Path
    ) -> None:
        max_bytes = settings.prediction_log_max_bytes
        self._writer = RotatingLogWriter(log_directory / model_name, max_bytes)
        self._directory = log_directory / model_name
        self._erased_sequence = read_erased_sequence(self._directory)
        self._queued_row_count = 0
        self._settings = settings
        series = [
            build_series("logged_rows_total", model=model_name, outcome=outcome)
            for outcome in _OUTCOMES
        ]
        # Each counter has one writer, so none needs a lock. The event loop updates the dropped
        # rows and `_reserved_bytes`; the thread updates the other outcomes and `_flushed_bytes`.
        self._row_counts = create_counters(runtime_directory / "counters", series)
        self._reserved_bytes = self._flushed_bytes = 0
        self._serializers: WeakKeyDictionary[ModelVersion, PredictionSerializer] = (
            WeakKeyDictionary()
        )
        self._tasks: set[asyncio.Task[None]] = set()
        self._serialization_lock = asyncio.Lock()
        self._queue: deque[tuple[bytes, int]] = deque()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run_writer, daemon=True)
        self._thread.start()

    def get_encoder(self, model: ModelVersion) -> Encoder:
        """Return the encoder whose schema lists the columns that are logged for `model`."""
        return self._get_serializer(model).encoder

    def record_predictions(
        self, model: ModelVersion, read_chunks: _ChunkReader, probabilities: Float32Array
    ) -> None:
        """Sample all of a batch's rows or none, so that an auction is never logged partially."""
        if random.random() >= self._settings.prediction_log_share or not len(probabilities):
            return
        timestamp = datetime.now(UTC).isoformat(timespec="milliseconds")
        metadata = {LOGGED_TIME: timestamp, LOGGED_VERSION: model.manifest.version}
        serializer = self._get_serializer(model)
        task = asyncio.create_task(
            self._enqueue_rows(serializer, read_chunks, probabilities, metadata)
        )
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def erase_users(self, erasures: Sequence[Erasure]) -> None:
        """Write the rows scored so far, then delete the users' rows. Call from another thread."""
        if erasures := [each for each in erasures if each.sequence > self._erased_sequence]:
            tasks = self._tasks.copy()
            while not all(task.done() for task in tasks):
                time.sleep(0.01)
            row_count = self._queued_row_count
            while self._row_counts[_WRITTEN] + self._row_counts[_FAILED] < row_count:
                time.sleep(0.01)
            erase_logged_rows(self._directory, erasures)

    def close(self) -> None:
        """Flush the pending rows. Call from another thread while the event loop is running."""
        deadline = time.monotonic() + _CLOSE_TIMEOUT_SECONDS
        while self._tasks and time.monotonic() < deadline:
            time.sleep(0.01)
        self._closing.set()
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)

    def _get_serializer(self, model: ModelVersion) -> PredictionSerializer:
        if model not in self._serializers:
            self._serializers[model] = PredictionSerializer(
                model.manifest.inputs,
                self._settings.prediction_log_id,
                self._settings.prediction_log_extras,
                model.manifest.labels,
            )
        return self._serializers[model]

    def _try_reserve_bytes(self, size_bytes: int) -> bool:
        if self._reserved_bytes - self._flushed_bytes + size_bytes > MAX_BUFFERED_BYTES:
            return False
        self._reserved_bytes += size_bytes
        return True

    async def _enqueue_rows(
        self,
        serializer: PredictionSerializer,
        read_chunks: _ChunkReader,
        probabilities: Float32Array,
        metadata: dict[str, Any],
    ) -> None:
        reserved_bytes = queued_row_count = row_offset = 0
        try:
            # Read all chunks first, then release the request, whose size cannot be measured here.
            chunks: list[_Chunk] = []
            counted_buffer_ids: set[int] = set()
            for chunk in read_chunks(serializer.encoder):
                size_bytes = _estimate_chunk_bytes(chunk, counted_buffer_ids)
                if not self._try_reserve_bytes(size_bytes):
                    return
                reserved_bytes += size_bytes
                chunks.append(chunk)
                await asyncio.sleep(0)
            del read_chunks
            async with self._serialization_lock:
                for batch, context in chunks:
                    for lines, row_count in serializer.serialize_rows(
                        batch, context, probabilities[row_offset:], metadata
                    ):
                        if not self._try_reserve_bytes(len(lines)):
                            return
                        self._queue.append((lines, row_count))
                        queued_row_count += row_count
                        self._queued_row_count += row_count
                        await asyncio.sleep(0)
                    row_offset += len(batch)
        except ClickoddsError:
            pass  # A column that only the log reads is invalid. The rows count as dropped.
        finally:
            self._reserved_bytes -= reserved_bytes
            self._row_counts[_DROPPED] += len(probabilities) - queued_row_count

    def _run_writer(self) -> None:
        is_failing = False
        while not self._closing.wait(_FLUSH_INTERVAL_SECONDS) or self._queue:
            try:
                while self._queue:
                    self._write_batch()
                    is_failing = False
            except OSError as error:
                if not is_failing:  # Warn once per outage.
                    logger.warning("cannot write the prediction log: %s", error)
                is_failing = True

    def _write_batch(self) -> None:
        buffer, row_count = bytearray(), 0
        while self._queue and len(buffer) < _WRITE_BATCH_BYTES:
            lines, line_count = self._queue.popleft()
            buffer += lines
            row_count += line_count
        outcome = _FAILED
        try:
            self._writer.append_lines(bytes(buffer))
            outcome = _WRITTEN
        finally:
            self._row_counts[outcome] += row_count
            self._flushed_bytes += len(buffer)
