"""Peer servers, each pinned to the server core."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx

from benchmarks.peers import Peer
from benchmarks.serving.load import PIN_TO_SERVER_CORE
from benchmarks.serving.workload import OUTPUT_DIRECTORY
from tests.support.processes import Process, find_free_port

_PEER_SERVERS = Path(__file__).with_name("peer_servers")
_SCORER = ("onnxruntime==1.32.0", "orjson==3.11.4")
FASTAPI = Peer(
    "fastapi",
    (
        *_SCORER,
        *("fastapi==0.170.9", "uvicorn==0.58.0", "uvloop==0.24.0", "httptools==0.9.0"),
        *("redis==8.2.1", "hiredis==3.5.0"),
    ),
)
MOSEC = Peer("mosec", (*_SCORER, "mosec==0.9.8"))
MLSERVER = Peer(
    "mlserver",
    (
        *_SCORER,
        *("mlserver==1.7.1", "httptools==0.9.0", "uvloop==0.21.0"),
        # pip does not resolve compatible versions of these two without pins.
        "opentelemetry-instrumentation-fastapi==0.66b2",
        "opentelemetry-instrumentation-grpc==0.66b2",
    ),
)


class PeerServer(Process):
    def __init__(self, command, port, **env):
        self.url = f"http://127.0.0.1:{port}"
        env |= {"BENCH_MODEL": str(OUTPUT_DIRECTORY), "PYTHONPATH": str(_PEER_SERVERS)}
        super().__init__([*PIN_TO_SERVER_CORE, *command], env)
        self.wait_until_ready(self._is_ready, [httpx.TransportError])

    def _is_ready(self):
        url = f"{self.url}/v1/predict/batch"
        return httpx.post(url, json={"rows": []}, trust_env=False, timeout=30).is_success


def start_fastapi(redis_url=""):
    port = find_free_port()
    return PeerServer(
        FASTAPI.build_command(_PEER_SERVERS / "fastapi_server.py", port),
        port,
        BENCH_REDIS=redis_url,
    )


def start_mosec():
    port = find_free_port()
    options = (
        "--address",
        "127.0.0.1",
        "--port",
        port,
        "--log-level",
        "error",
        "--timeout",
        30_000,
    )
    return PeerServer(MOSEC.build_command(_PEER_SERVERS / "mosec_server.py", *options), port)


@contextmanager
def start_mlserver():
    port = find_free_port()
    settings = {
        "host": "127.0.0.1",
        "http_port": port,
        "grpc_port": find_free_port(),
        "parallel_workers": 0,
        "debug": False,
        "gzip_enabled": False,
        "metrics_endpoint": None,
    }
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "settings.json").write_text(json.dumps(settings))
        model = {"name": "fnn", "implementation": "mlserver_model.Model"}
        Path(directory, "model-settings.json").write_text(json.dumps(model))
        with PeerServer(
            MLSERVER.build_command("start", directory, program="mlserver"), port
        ) as running:
            yield running
