"""uvicorn's HTTP protocol with read timeouts and limits on headers, pipelining and connections."""

import asyncio
from collections.abc import Sized
from http import HTTPStatus
from typing import Any

import httptools
import msgspec
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from clickodds.schema.responses import ErrorResponse
from clickodds_service.codecs.responses import JSON_HEADERS, Headers
from clickodds_service.worker import Worker

MAX_HEADER_BYTES = 65_536
# uvicorn queues every request in one socket read, and each one costs kilobytes of memory.
MAX_PIPELINED_REQUESTS = 1024
_TIMER_RESOLUTION_SECONDS = 0.001


def serialize_response(status: int, body: bytes, headers: Headers) -> bytes:
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers).encode()
    return b"%b%bcontent-length: %d\r\n\r\n%b" % (STATUS_LINE[status], lines, len(body), body)


class _PipelineFlowControl(FlowControl):
    """Keeps reading paused while requests are queued. uvicorn resumes after every response."""

    def __init__(self, transport: asyncio.Transport, queued_requests: Sized) -> None:
        super().__init__(transport)
        self._queued_requests = queued_requests

    def resume_reading(self) -> None:
        if not self._queued_requests:
            super().resume_reading()


class LimitedHttpProtocol(HttpToolsProtocol):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.worker: Worker = self.app_state["worker"]
        self.is_receiving = False
        """True between the first and the last byte of a request."""
        self.request_count = 0
        """Requests started. The watchdog polls it, which avoids a timer per request."""
        self.receive_start_time = 0.0
        """The event loop's time at the first byte of the request that is being received."""
        self._header_bytes = 0
        self._received_body_data = False
        self._headers_to_reparse = b""
        """The request line and headers of an upgrade request, without the Upgrade header."""
        self._last_state = (0, False)
        self._stall_start_time = self.loop.time()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _PipelineFlowControl(transport, self.pipeline)
        self._check_timeouts()
        if len(self.connections) > (limit := self.worker.settings.max_connections):
            message = f"too many connections (max_connections is {limit}); retry shortly"
            self._reject_and_close(HTTPStatus.SERVICE_UNAVAILABLE, message)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._watchdog.cancel()

    def eof_received(self) -> bool:  # type: ignore[override]
        """Keep a half-closed connection open until its pending responses are sent."""
        if not self.has_pending_response():
            return False
        self.shutdown()
        return True

    def data_received(self, data: bytes) -> None:
        current_request = self.request_count + (not self.is_receiving)
        self._received_body_data = False
        self._unset_keepalive_if_required()
        self._feed_parser(data)
        # Count a read only if it lies entirely within one request's headers or trailers.
        if (
            self.is_receiving
            and not self._received_body_data
            and self.request_count <= current_request
        ):
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                self._reject_large_headers()

    def _reject_large_headers(self) -> None:
        message = f"request headers exceed the limit of {MAX_HEADER_BYTES} bytes"
        self._reject_and_close(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message)

    def _feed_parser(self, data: bytes) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserError:
                self._reject_and_close(HTTPStatus.BAD_REQUEST, "the request is not valid HTTP")
                return
            except httptools.HttpParserUpgrade as upgrade:
                # httptools skips the body of an upgrade request, and Java's HttpClient always
                # requests HTTP/2. Parse the request again without the Upgrade header.
                data = self._headers_to_reparse + data[upgrade.args[0] :]
                self._headers_to_reparse = b""
                self.parser = httptools.HttpRequestParser(self)

    def on_message_begin(self) -> None:
        if len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            # httptools wraps a callback's exception in HttpParserError.
            raise ValueError("too many pipelined requests")
        super().on_message_begin()
        self.is_receiving, self.receive_start_time = True, self.loop.time()
        self.request_count += 1
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        # `data_received` does not count the read that completes the headers.
        field_bytes = sum(len(name) + len(value) + len(": \r\n") for name, value in self.headers)
        if len(self.url) + field_bytes > MAX_HEADER_BYTES:
            self._reject_large_headers()
            raise ValueError("the request headers are too large")
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            return
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            raise ValueError("the CONNECT method is not supported")
        lines = b"".join(b"%b: %b\r\n" % line for line in self.headers if line[0] != b"upgrade")
        self._headers_to_reparse = b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, lines)

    def on_body(self, body: bytes) -> None:
        self._header_bytes, self._received_body_data = 0, True
        super().on_body(body)

    def on_message_complete(self) -> None:
        self.is_receiving = False
        if not self._headers_to_reparse:
            super().on_message_complete()

    def has_pending_response(self) -> bool:
        """Whether a fully received request still awaits its response."""
        cycle = self.cycle
        return bool(self.pipeline) or not (
            cycle is None or cycle.response_complete or cycle.more_body
        )

    def _reject_and_close(self, status: int, message: str) -> None:
        # If a response is pending, the client would attribute the error to the earlier request.
        if not (self.has_pending_response() or self.transport.is_closing()):
            body = msgspec.json.encode(ErrorResponse(message))
            headers = (*JSON_HEADERS, ("connection", "close"))
            self.transport.write(serialize_response(status, body, headers))
        self.transport.close()

    def _check_timeouts(self) -> None:
        """Enforce the read, write and keep-alive timeouts, and schedule the next check."""
        settings = self.worker.settings
        now, state = self.loop.time(), (self.request_count, self.is_receiving)
        is_write_blocked = self.transport.get_write_buffer_size() > 0
        if self.has_pending_response() and not is_write_blocked:
            self._stall_start_time = now
        elif state != self._last_state:
            self._stall_start_time = self.receive_start_time if self.is_receiving else now
        self._last_state = state
        is_transferring = self.is_receiving or is_write_blocked
        timeout = settings.read_seconds if is_transferring else settings.idle_seconds
        remaining_seconds = self._stall_start_time + timeout - now
        delay = min(settings.read_seconds, settings.idle_seconds) / 4
        if remaining_seconds > 0:
            delay = min(delay, remaining_seconds + _TIMER_RESOLUTION_SECONDS)
        self._watchdog: asyncio.TimerHandle = self.loop.call_later(delay, self._check_timeouts)
        if remaining_seconds > 0:
            return
        if is_write_blocked:
            self.transport.abort()
        elif self.is_receiving:
            message = f"the request was not received within the read timeout of {timeout:g} seconds"
            self._reject_and_close(HTTPStatus.REQUEST_TIMEOUT, message)
        else:
            self.transport.close()
