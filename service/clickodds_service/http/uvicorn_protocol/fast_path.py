"""An HTTP fast path that bypasses ASGI and submits scoring requests directly to their endpoint.

A client repeats a few header blocks (request line and headers), so each block's parse result is
cached. All other requests fall back to uvicorn's protocol: chunked encoding, `Expect`, a header
block split across reads, and routes without an `Endpoint`.
"""

import math
import time
from typing import Any, NamedTuple

import httptools

from clickodds_service.codecs.responses import JSON_HEADERS, Headers
from clickodds_service.http.endpoint import Endpoint
from clickodds_service.http.uvicorn_protocol.limits import LimitedHttpProtocol, serialize_response

_MAX_HEADER_BLOCK_BYTES = 2048
_MAX_CACHED_ROUTES = 4096
_UNSUPPORTED_HEADERS = {"transfer-encoding", "expect"}
_OK_RESPONSE_TEMPLATE = (
    serialize_response(200, b"", JSON_HEADERS).replace(b"length: 0", b"length: %d") + b"%b"
)


class _CachedRoute(NamedTuple):
    endpoint: Endpoint
    headers: dict[str, str]
    content_length: int


class _HeaderParser:
    """Parses one header block and determines whether it is eligible for the fast path."""

    def __init__(self, header_block: bytes) -> None:
        self.path = ""
        self.headers: dict[str, str] = {}
        self.is_eligible = False
        self._parser = httptools.HttpRequestParser(self)
        try:
            self._parser.feed_data(header_block)
        except httptools.HttpParserUpgrade:
            pass  # An ordinary HTTP/1.1 response declines the upgrade.
        except httptools.HttpParserError:
            self.is_eligible = False
        del self._parser  # Break the reference cycle.

    def on_url(self, url: bytes) -> None:
        self.path += url.decode("latin-1")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.setdefault(name.decode("latin-1").lower(), value.decode("latin-1").strip())

    def on_headers_complete(self) -> None:
        self.is_eligible = (
            self._parser.get_method() == b"POST"
            and self._parser.get_http_version() == "1.1"
            and self._parser.should_keep_alive()
            and "content-length" in self.headers
            and _UNSUPPORTED_HEADERS.isdisjoint(self.headers)
        )


class FastPathProtocol(LimitedHttpProtocol):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._route_cache: dict[bytes, _CachedRoute] = self.app_state.setdefault("route_cache", {})
        self._is_idle = True
        """True between requests, when uvicorn's protocol has no work left."""
        self._is_processing = False
        self._incomplete_request: _CachedRoute | None = None
        self._buffered_chunks: list[bytes] = []
        """An incomplete request, or data received while a request is being processed."""
        self._buffered_bytes = self._remaining_bytes = 0

    def data_received(self, data: bytes) -> None:
        if self._is_idle:
            body_offset = data.find(b"\r\n\r\n", 0, _MAX_HEADER_BLOCK_BYTES) + 4
            header_block = data[:body_offset]
            route = self._route_cache.get(header_block) or (
                body_offset > 3 and self._resolve_route(header_block)
            )
            if route:
                endpoint, headers, content_length = route
                self._is_idle = False
                self.request_count += 1
                if len(data) - body_offset == content_length:
                    self._is_processing = True
                    endpoint.submit_request(data[body_offset:], headers, self._send_response)
                    return
                self._incomplete_request, self.is_receiving = route, True
                self.receive_start_time = self.loop.time()
                self._remaining_bytes = body_offset + content_length
        if self._incomplete_request:
            self._receive_body(self._incomplete_request, data)
        elif self._is_processing:
            self._append_to_buffer(data)
            self.flow.pause_reading()
        else:
            self._is_idle = False
            super().data_received(data)

    def _resolve_route(self, header_block: bytes) -> _CachedRoute | None:
        """Parse and cache a header block. Return None if it is not eligible for the fast path."""
        parsed = _HeaderParser(header_block)
        endpoint = self.app_state["endpoints"].get(parsed.path)
        if not parsed.is_eligible or endpoint is None:
            return None
        route = _CachedRoute(endpoint, parsed.headers, int(parsed.headers["content-length"]))
        if not 0 < route.content_length <= endpoint.max_body_bytes:
            return None
        if len(self._route_cache) >= _MAX_CACHED_ROUTES:
            self._route_cache.clear()
        self._route_cache[header_block] = route
        return route

    def _append_to_buffer(self, data: bytes) -> None:
        self._buffered_chunks.append(data)
        self._buffered_bytes += len(data)
        self.worker.admission_controller.available_bytes -= len(data)

    def _drain_buffer(self) -> bytes:
        data = b"".join(self._buffered_chunks)
        self.worker.admission_controller.available_bytes += self._buffered_bytes
        self._buffered_chunks, self._buffered_bytes = [], 0
        return data

    def _receive_body(self, route: _CachedRoute, data: bytes) -> None:
        self._append_to_buffer(data)
        self._remaining_bytes -= len(data)
        if self._remaining_bytes > 0 and self.worker.admission_controller.available_bytes >= 0:
            return
        self._incomplete_request, self.is_receiving = None, False
        if self._remaining_bytes:  # Pipelined requests follow, or the worker is out of capacity.
            super().data_received(self._drain_buffer())
        else:
            self._is_processing = True
            body = self._drain_buffer()[-route.content_length :]
            route.endpoint.submit_request(body, route.headers, self._send_response)

    def _send_response(self, status: int, body: bytes, headers: Headers) -> None:
        self._is_processing = False
        transport = self.transport
        if transport.is_closing():
            return
        if self.deadline != math.inf and self.deadline <= time.monotonic():
            transport.write(serialize_response(status, body, (*headers, ("connection", "close"))))
            transport.close()
            return
        if status == 200 and headers is JSON_HEADERS:
            transport.write(_OK_RESPONSE_TEMPLATE % (len(body), body))
        else:
            transport.write(serialize_response(status, body, headers))
        # If the client is not reading, fall back to uvicorn's protocol, which applies backpressure.
        self._is_idle = not self.flow.write_paused
        if self._buffered_chunks:
            self.flow.resume_reading()
            self.data_received(self._drain_buffer())

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._unset_keepalive_if_required()  # The watchdog enforces the keep-alive timeout.
        is_finished = self.cycle.response_complete and not (self.is_receiving or self.pipeline)
        self._is_idle = is_finished and not self.flow.write_paused

    def has_pending_response(self) -> bool:
        return self._is_processing or super().has_pending_response()

    def shutdown(self) -> None:
        self.deadline = time.monotonic()
        if not (self._is_processing or self._incomplete_request):
            super().shutdown()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._drain_buffer()
