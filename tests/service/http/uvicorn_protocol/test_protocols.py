"""Contract tests that run against both the HTTP fast path and uvicorn's ASGI protocol."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.processes import Server, wait_until
from tests.support.random_model import generate_rows

ROWS = generate_rows(40, seed=2)
LIMITS = {"max_body_bytes": 2**20, "max_pending_bytes": 2**20, "read_seconds": 1, "idle_seconds": 2}


@pytest.fixture(scope="module", params=[True, False], ids=["fast_path", "asgi"])
def use_fast_path(request):
    return request.param


@pytest.fixture(scope="module")
def limited_server(model_directory, use_fast_path):
    with Server(model_directory, shortcut=use_fast_path, max_connections=20, **LIMITS) as server:
        yield server


@pytest.fixture(scope="module")
def expected_scores(predictor):
    return [pytest.approx(score, abs=1e-6) for score in predictor.predict(ROWS)]


class RawConnection:
    def __init__(self, server):
        self.socket = socket.create_connection(("127.0.0.1", server.port), timeout=10)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.send, self._file = self.socket.sendall, self.socket.makefile("rb")

    def read_response(self):
        status = int(self._file.readline().split()[1])
        lines = iter(self._file.readline, b"\r\n")
        self.headers = dict(line.decode().strip().lower().split(": ") for line in lines)
        body = self._file.read(int(self.headers.get("content-length", 0)))
        return status, json.loads(body) if body else None

    def read_probability(self):
        status, body = self.read_response()
        assert status == 200, body
        return body["probability"]

    def is_closed(self):
        try:
            return self._file.read(1) == b""
        except ConnectionResetError:
            return True

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self.socket.close()


def build_header_block(length, extra_headers="", path="/v1/predict"):
    framing_header = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
    return f"POST {path} HTTP/1.1\r\nHost: test\r\n{framing_header}\r\n{extra_headers}\r\n".encode()


def build_predict_body(row_index):
    return json.dumps({"fields": ROWS[row_index]}).encode()


def build_request(row_index, extra_headers=""):
    return build_header_block(
        len(build_predict_body(row_index)), extra_headers
    ) + build_predict_body(row_index)


def build_chunked_request(row_index):
    chunks = (build_predict_body(row_index)[:9], build_predict_body(row_index)[9:], b"")
    return build_header_block(None) + b"".join(
        b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks
    )


HEALTH_REQUEST = b"GET /health/live HTTP/1.1\r\nHost: test\r\n\r\n"


def test_keep_alive_survives_errors_and_other_routes(limited_server, expected_scores):
    with RawConnection(limited_server) as connection:
        for row_index in range(3):
            connection.send(build_request(row_index))
            assert connection.read_probability() == expected_scores[row_index]
            connection.send(build_header_block(2) + b"{]")
            assert connection.read_response()[0] == 400
            connection.send(HEALTH_REQUEST)
            assert connection.read_response() == (200, {"status": "live"})


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(["simple", "chunked", "health", "malformed"]), min_size=1), st.data()
)
def test_pipelined_requests_split_at_any_offset_are_answered_in_order(
    limited_server, expected_scores, kinds, data
):
    kinds = kinds[: len(ROWS)]
    requests = [
        {
            "simple": build_request(index),
            "chunked": build_chunked_request(index),
            "health": HEALTH_REQUEST,
            "malformed": build_header_block(1) + b"{",
        }[kind]
        for index, kind in enumerate(kinds)
    ]
    stream = b"".join(requests)
    boundaries = [sum(map(len, requests[:index])) for index in range(len(requests))]
    offsets = st.integers(0, len(stream)) | st.sampled_from(boundaries)
    split_offsets = sorted(data.draw(st.lists(offsets, max_size=8)))
    with RawConnection(limited_server) as connection:
        for start, end in zip([0, *split_offsets], [*split_offsets, len(stream)], strict=True):
            connection.send(stream[start:end])
            time.sleep(0.001)
        for row_index, kind in enumerate(kinds):
            if kind in ("simple", "chunked"):
                assert connection.read_probability() == expected_scores[row_index]
            else:
                assert connection.read_response()[0] == (200 if kind == "health" else 400)


def test_fast_response_is_sent_after_an_earlier_slow_response(limited_server, expected_scores):
    batch = json.dumps({"rows": ROWS * 120}).encode()
    with RawConnection(limited_server) as connection:
        connection.send(build_header_block(len(batch), path="/v1/predict/batch") + batch)
        time.sleep(0.002)
        connection.send(build_request(1))
        assert connection.read_response()[1]["probabilities"][:40] == expected_scores
        assert connection.read_probability() == expected_scores[1]


def test_request_embedded_in_a_body_is_not_executed(limited_server):
    with RawConnection(limited_server) as connection:
        connection.send(build_header_block(len(build_request(0)), path="/unknown"))
        assert connection.read_response()[0] == 404
        connection.send(build_request(0))
        time.sleep(0.05)
        connection.send(HEALTH_REQUEST)
        assert connection.read_response() == (200, {"status": "live"})


def test_expect_header_returns_100_continue_before_the_body(limited_server, expected_scores):
    with RawConnection(limited_server) as connection:
        connection.send(build_header_block(len(build_predict_body(0)), "Expect: 100-continue\r\n"))
        assert connection.read_response() == (100, None)
        connection.send(build_predict_body(0))
        assert connection.read_probability() == expected_scores[0]


def test_connection_close_header_closes_the_connection(limited_server, expected_scores):
    with RawConnection(limited_server) as connection:
        connection.send(build_request(0, "Connection: close\r\n"))
        assert connection.read_probability() == expected_scores[0]
        assert connection.is_closed()


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (build_header_block(2**20 + 1), 413),
        (build_header_block(None) + b"100001\r\n" + bytes(2**20 + 1), 413),
        (b"POST /v1/predict HTTP/1.1\r\nX: " + b"a" * 70_000, 431),
        (build_header_block(2, f"X: {'a' * 66_000}\r\n") + b"{}", 431),
        (build_header_block(2, "Content-Length: 3\r\n") + b"{}", 400),
        (build_header_block(2, "Transfer-Encoding: chunked\r\n") + b"{}", 400),
        (b"nonsense\r\n\r\n", 400),
    ],
    ids=[
        "declared",
        "chunked",
        "headers",
        "complete headers",
        "two lengths",
        "length and chunks",
        "not http",
    ],
)
def test_invalid_or_oversized_request_is_rejected_immediately(
    limited_server, request_bytes, status
):
    with RawConnection(limited_server) as connection:
        connection.send(request_bytes)
        assert connection.read_response()[0] == status


def test_read_and_keep_alive_timeouts_close_connections(limited_server, expected_scores):
    with (
        RawConnection(limited_server) as stalled_in_headers,
        RawConnection(limited_server) as stalled_in_body,
        RawConnection(limited_server) as idle,
    ):
        start_time = time.monotonic()
        stalled_in_headers.send(build_request(0)[:20])
        stalled_in_body.send(build_request(0)[:-20])
        idle.send(build_request(0))
        assert idle.read_probability() == expected_scores[0]
        for _ in range(4):  # Slowly arriving bytes do not reset the read timeout.
            time.sleep(0.2)
            stalled_in_body.send(b" ")
        assert stalled_in_headers.read_response()[0] == stalled_in_body.read_response()[0] == 408
        assert 0.99 < (time.monotonic() - start_time) / LIMITS["read_seconds"] < 1.45
        assert stalled_in_headers.is_closed() and stalled_in_body.is_closed() and idle.is_closed()


def test_body_above_capacity_returns_503_and_disconnect_releases_capacity(limited_server):
    batch = json.dumps({"rows": ROWS * 120}).encode()
    assert len(batch) > 2**19

    def post_batch():
        return limited_server.post("/v1/predict/batch", content=batch).status_code

    with RawConnection(limited_server) as large_upload:
        large_upload.send(build_header_block(len(batch), path="/v1/predict/batch") + batch[:-1])
        time.sleep(0.1)  # Let the upload be buffered first, or it is the one that is rejected.
        wait_until(lambda: post_batch() == 503, 0.8)
    wait_until(lambda: post_batch() == 200, 2)
    assert "Traceback" not in limited_server.log


def test_connection_above_the_limit_returns_503(limited_server):
    with ExitStack() as stack:
        connections = [stack.enter_context(RawConnection(limited_server)) for _ in range(21)]
        assert connections[-1].read_response()[0] == 503
    wait_until(lambda: limited_server.get("/health/live").is_success, 2)


def test_sigterm_completes_the_in_flight_request(model_directory, expected_scores, use_fast_path):
    with (
        Server(model_directory, shortcut=use_fast_path) as server,
        RawConnection(server) as connection,
    ):
        connection.send(build_request(0)[:-20])
        time.sleep(0.1)
        server.process.terminate()
        time.sleep(0.4)
        connection.send(build_request(0)[-20:])
        assert connection.read_probability() == expected_scores[0]
        assert connection.headers["connection"] == "close"
        assert server.process.wait(10) == 0
        assert not list(server.directory.glob("clickodds-*"))


H2C_UPGRADE_HEADERS = (
    "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
)


def test_http2_upgrade_is_declined_and_the_body_is_read(limited_server, expected_scores):
    """Java's HttpClient and `curl --http2` request this upgrade on every request."""
    with RawConnection(limited_server) as connection:
        connection.send(build_request(0, H2C_UPGRADE_HEADERS))
        assert connection.read_probability() == expected_scores[0]
        connection.send(build_header_block(len(build_predict_body(1)), H2C_UPGRADE_HEADERS))
        time.sleep(0.02)
        connection.send(build_predict_body(1))
        assert connection.read_probability() == expected_scores[1]
        connection.send(
            HEALTH_REQUEST[:-2]
            + H2C_UPGRADE_HEADERS.encode()
            + b"\r\n"
            + build_request(2, H2C_UPGRADE_HEADERS)
            + build_request(3, H2C_UPGRADE_HEADERS)
        )
        assert connection.read_response() == (200, {"status": "live"})
        assert [connection.read_probability(), connection.read_probability()] == expected_scores[
            2:4
        ]
        connection.send(b"CONNECT test:80 HTTP/1.1\r\nHost: test\r\n\r\n")
        assert connection.read_response()[0] == 400


@pytest.mark.parametrize("pipelined_count", [0, 2])
def test_half_closed_connection_receives_its_responses(
    limited_server, expected_scores, pipelined_count
):
    batch = json.dumps({"rows": ROWS * 120}).encode()
    with RawConnection(limited_server) as connection:
        connection.send(
            build_header_block(len(batch), path="/v1/predict/batch")
            + batch
            + build_request(1) * pipelined_count
        )
        connection.socket.shutdown(socket.SHUT_WR)
        assert connection.read_response()[1]["probabilities"][:40] == expected_scores
        assert [connection.read_probability() for _ in range(pipelined_count)] == [
            expected_scores[1]
        ] * pipelined_count
        assert connection.is_closed()


def test_long_pipeline_is_subject_to_backpressure(limited_server, expected_scores):
    padded = build_request(0, f"X-Padding: {'x' * 1000}\r\n")
    with RawConnection(limited_server) as connection, ThreadPoolExecutor(1) as pool:
        send_future = pool.submit(connection.send, padded * 1500)
        assert [connection.read_probability() for _ in range(1500)] == [expected_scores[0]] * 1500
        send_future.result()


def test_oversized_trailers_return_431(limited_server):
    with RawConnection(limited_server) as connection:
        connection.send(build_chunked_request(0)[:-2] + b"X: ")
        time.sleep(0.05)
        connection.send(b"a" * 70_000)
        assert connection.read_response()[0] == 431


def build_empty_tensor_body(row_count):
    tensor = {"name": "city", "shape": [row_count, 0], "datatype": "BYTES", "data": []}
    return json.dumps({"inputs": [tensor]}).encode()


def build_null_arrow_body(row_count):
    return pl.DataFrame({"city": [None] * row_count}).write_ipc_stream(None).getvalue()


def build_empty_candidates_body(row_count):
    return json.dumps({"context": ROWS[0], "candidates": [{}] * row_count}).encode()


@pytest.mark.parametrize(
    ("path", "build_body"),
    [
        ("/v2/models/ctr/infer", build_empty_tensor_body),
        ("/v1/predict/batch", build_null_arrow_body),
        ("/v1/rank", build_empty_candidates_body),
    ],
)
def test_small_body_with_many_rows_reserves_capacity_for_its_rows(limited_server, path, build_body):
    small_body = build_body(20_000)
    assert len(small_body) < 2**17
    assert limited_server.post(path, content=small_body).status_code == 200
    with RawConnection(limited_server) as large_upload:
        large_upload.send(build_header_block(2**20, path="/v1/predict/batch") + bytes(3 * 2**18))
        time.sleep(0.1)  # Let the upload be buffered first, or it is the one that is rejected.
        wait_until(lambda: limited_server.post(path, content=small_body).status_code == 503, 0.7)
        assert limited_server.post(path, content=build_body(100)).status_code == 200
    wait_until(lambda: limited_server.post(path, content=small_body).status_code == 200, 2)
