"""An open-loop load generator in a separate process that checks each score against offline."""

import asyncio
import gc
import multiprocessing
import random
import re
import time
from contextlib import suppress

import msgspec
import numpy as np
import uvloop

CORRECT, REJECTED, FAILED, INCORRECT = range(1, 5)
"""REJECTED is a 503 with an error message. FAILED is any other error, or a timeout."""
RESPONSE_DTYPE = np.dtype(
    [
        ("send_time", "f8"),
        ("latency", "f4"),
        ("replica", "i1"),
        ("version", "i1"),
        ("outcome", "i1"),
    ]
)
REQUESTS_PER_SECOND = 1000
"""Per replica, whether or not earlier requests have completed."""
BATCH_ROW_COUNT = 20
BATCH_REQUEST_INTERVAL = 10
_CONNECTIONS_PER_REPLICA = 32
_MAX_REQUESTS_PER_REPLICA = 600 * REQUESTS_PER_SECOND
_REQUEST_TIMEOUT_SECONDS = 2
_SCORE_TOLERANCE = 1e-6
_CONTENT_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)


def _encode_request(path, content):
    body = msgspec.json.encode(content)
    template = b"POST %b HTTP/1.1\r\nHost: chaos\r\nContent-Length: %d\r\n\r\n%b"
    return template % (path, len(body), body)


class _RequestSender:
    def __init__(self, results_path, rows, expected_scores):
        self._responses = np.memmap(results_path, RESPONSE_DTYPE, "r+").view(np.ndarray)
        self._expected_scores, self._versions = expected_scores, list(expected_scores)
        self._single_requests = [_encode_request(b"/v1/predict", {"fields": row}) for row in rows]
        self._batch_requests = [
            _encode_request(b"/v1/predict/batch", {"rows": rows[start : start + BATCH_ROW_COUNT]})
            for start in range(0, len(rows), BATCH_ROW_COUNT)
        ]

    async def send_requests(self, ports, stop_event):
        queues = [asyncio.Queue() for _ in ports]
        clients = [
            asyncio.create_task(self._run_client(replica, port, queues[replica]))
            for replica, port in enumerate(ports)
            for _ in range(_CONNECTIONS_PER_REPLICA)
        ]
        await asyncio.sleep(0.1)
        start_time, tick = time.monotonic(), 0
        while not stop_event.is_set() and tick < _MAX_REQUESTS_PER_REPLICA:
            now = time.monotonic()
            while tick < min((now - start_time) * REQUESTS_PER_SECOND, _MAX_REQUESTS_PER_REPLICA):
                is_batch = tick % BATCH_REQUEST_INTERVAL == 0
                for replica, queue in enumerate(queues):
                    queue.put_nowait((tick * len(ports) + replica, is_batch, now))
                tick += 1
            await asyncio.sleep(0.001)
        for queue in queues:
            await queue.join()
        for client in clients:
            client.cancel()

    async def _run_client(self, replica, port, queue):
        """Reconnect periodically, so that a restarted worker receives traffic."""
        while True:
            reader = writer = None
            with suppress(OSError):
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
            for _ in range(random.randrange(50, 150)):
                index, is_batch, send_time = await queue.get()
                version, outcome = -1, FAILED
                with suppress(OSError, EOFError):
                    if writer:
                        async with asyncio.timeout(_REQUEST_TIMEOUT_SECONDS):
                            result = await self._send_request(reader, writer, is_batch)
                        version, outcome, end_time = result
                latency = (time.monotonic() if outcome == FAILED else end_time) - send_time
                self._responses[index] = (send_time, latency, replica, version, outcome)
                queue.task_done()
                if outcome == FAILED:
                    break
            if writer:
                writer.close()

    async def _send_request(self, reader, writer, is_batch):
        requests = self._batch_requests if is_batch else self._single_requests
        row_count = BATCH_ROW_COUNT if is_batch else 1
        index = random.randrange(len(requests))
        writer.write(requests[index])
        headers = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(_CONTENT_LENGTH.search(headers)[1]))
        end_time, status = time.monotonic(), int(headers[9:12])
        return *self._classify_response(status, body, index * row_count, row_count), end_time

    def _classify_response(self, status, body, row_offset, row_count):
        """Return the index of the response's version, or -1, and the outcome."""
        if status != 200:
            return -1, REJECTED if status == 503 and b'"error"' in body else FAILED
        try:
            response = msgspec.json.decode(body)
            scores = response["probabilities"] if row_count > 1 else [response["probability"]]
            version = response["version"]
            expected_scores = self._expected_scores[version][row_offset : row_offset + row_count]
            is_correct = all(
                abs(actual - expected) <= _SCORE_TOLERANCE
                for actual, expected in zip(scores, expected_scores, strict=True)
            )
            return self._versions.index(version), CORRECT if is_correct else INCORRECT
        except (KeyError, TypeError, ValueError, msgspec.DecodeError):
            return -1, INCORRECT


def _run_sender(results_path, rows, expected_scores, ports, stop_event):
    sender = _RequestSender(results_path, rows, expected_scores)
    gc.freeze()  # A garbage collection pause here would be measured as service latency.
    uvloop.run(sender.send_requests(ports, stop_event))


class LoadGenerator:
    """Sends traffic inside a `with` block. `expected_scores` maps a version to its row scores."""

    def __init__(self, directory, ports, rows, expected_scores):
        self.versions = list(expected_scores)
        results_path, context = directory / "responses", multiprocessing.get_context("spawn")
        capacity = _MAX_REQUESTS_PER_REPLICA * len(ports)
        self._responses = np.memmap(results_path, RESPONSE_DTYPE, "w+", shape=capacity)
        self._stop_event = context.Event()
        arguments = (results_path, rows, expected_scores, ports, self._stop_event)
        self._process = context.Process(target=_run_sender, args=arguments, daemon=True)

    def get_responses(self, start_time, end_time=np.inf):
        """Return the records of completed requests that were sent in [start_time, end_time)."""
        send_times, is_complete = self._responses["send_time"], self._responses["outcome"] > 0
        return self._responses[(start_time <= send_times) & (send_times < end_time) & is_complete]

    def __enter__(self):
        self._process.start()
        while not self._responses[REQUESTS_PER_SECOND]["outcome"] and self._process.is_alive():
            time.sleep(0.05)
        return self

    def __exit__(self, exception_type, *_):
        self._stop_event.set()
        self._process.join(30)
        self._process.kill()
        if exception_type is None and self._process.exitcode != 0:
            raise RuntimeError(f"the load generator exited with code {self._process.exitcode}")
