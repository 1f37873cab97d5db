"""Binds a scoring route to a model. The fast path and the ASGI app both call `submit_request`."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from clickodds.artifacts.manifest import Manifest
from clickodds.features.encoder import Encoder
from clickodds_service.codecs.columns import SPAN_BYTES
from clickodds_service.codecs.compression import decompress_body
from clickodds_service.codecs.responses import HttpResponse, ResponseCallback, build_error_response
from clickodds_service.engine.admission import create_overload_error
from clickodds_service.engine.inference_engine import InferenceEngine
from clickodds_service.engine.request import RequestChunk, RowSource
from clickodds_service.observability.metrics import RouteMetrics
from clickodds_service.worker import Worker

# Memory per row until the response is sent: two copies of its ids, and its score as text.
_BYTES_PER_SLOT, _BYTES_PER_TARGET = 8, 64


@dataclass(slots=True)
class RequestContext:
    worker: Worker
    engine: InferenceEngine
    body: bytes
    headers: Mapping[str, str]
    """Keyed by lowercase name. Path parameters are included as ":NAME"."""
    received_at: float
    """The `time.perf_counter` value when the last byte arrived."""
    reserved_bytes: int
    is_finished: bool = False

    def reserve_bytes(self, size: int) -> None:
        """Reserve memory for decoded data, or raise UnavailableError.

        The total per request is capped, so that an idle worker admits any valid request.
        """
        admission, settings = self.worker.admission_controller, self.worker.settings
        max_bytes = min(settings.max_body_bytes, settings.max_pending_bytes // 2)
        if (size := min(size, max_bytes - self.reserved_bytes)) <= 0:
            return
        if size > admission.available_bytes:
            raise create_overload_error()
        admission.available_bytes -= size
        self.reserved_bytes += size

    def track_memory(self, rows: RowSource) -> RowSource:
        """Reserve memory for each chunk after the first: a small body can hold many rows."""

        def read_chunks(encoder: Encoder) -> Iterator[RequestChunk]:
            for index, chunk in enumerate(rows(encoder)):
                if index and not self.is_finished:  # The shadow and the log have their own limits.
                    target_count = len(self.engine.get_deployment().live.labels)
                    row_bytes = _BYTES_PER_SLOT * encoder.schema.slot_count
                    row_bytes += _BYTES_PER_TARGET * target_count
                    if self.engine.column_union is not None:  # Decoded rows are then cached.
                        row_bytes += SPAN_BYTES * len(encoder.schema.columns)
                    self.reserve_bytes(len(chunk[0]) * row_bytes)
                yield chunk

        return read_chunks


@dataclass(frozen=True)
class Route:
    name: str
    summary: str
    handler: Callable[[RequestContext], Awaitable[HttpResponse]]
    describe: Callable[[Manifest, dict[str, Any]], dict[str, Any]]
    """Builds the OpenAPI operation from the live manifest and the JSON schema of a row."""
    paths: tuple[str, ...] = ()
    """Templates with {model}. The default is /v1/NAME and /v1/models/{model}/NAME."""
    max_body_bytes: int | None = None


class Endpoint:
    def __init__(self, route: Route, worker: Worker, engine: InferenceEngine) -> None:
        self.route = route
        self.worker = worker
        self.engine = engine
        self.admission_controller = worker.admission_controller
        self.metrics = RouteMetrics(worker.runtime_directory / "counters", engine.name, route.name)
        limit = worker.settings.max_body_bytes
        self.max_body_bytes = min(route.max_body_bytes or limit, limit)
        self._tasks: set[asyncio.Task[None]] = set()

    def submit_request(
        self, body: bytes, headers: Mapping[str, str], respond: ResponseCallback
    ) -> None:
        """Admit and start a request. `respond` is called once, possibly before this returns."""
        received_at, admission = perf_counter(), self.admission_controller
        try:
            if "content-encoding" in headers and admission.available_requests > 0:
                body = decompress_body(body, headers["content-encoding"], self.max_body_bytes)
            if admission.available_requests <= 0 or admission.available_bytes < len(body):
                raise create_overload_error()
        except Exception as error:
            respond(*self.reject_request(error, received_at))
            return
        admission.available_requests -= 1
        admission.available_bytes -= len(body)
        context = RequestContext(self.worker, self.engine, body, headers, received_at, len(body))
        task = asyncio.create_task(self._handle_request(context, respond))
        self._tasks.add(task)  # The event loop holds only weak references to tasks.
        task.add_done_callback(self._tasks.discard)

    def reject_request(self, error: Exception, received_at: float) -> HttpResponse:
        """Build the response for `error` and record it in the route's metrics."""
        response = build_error_response(error)
        self.metrics.record_request(response.status, perf_counter() - received_at)
        return response

    async def _handle_request(self, context: RequestContext, respond: ResponseCallback) -> None:
        try:
            response = await self.route.handler(context)
            self.metrics.record_request(response.status, perf_counter() - context.received_at)
        except Exception as error:
            response = self.reject_request(error, context.received_at)
        self.admission_controller.available_requests += 1
        self.admission_controller.available_bytes += context.reserved_bytes
        context.is_finished = True
        respond(*response)
