"""Real server processes on free loopback ports, for tests and benchmarks."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import httpx
import msgspec
import psutil
import redis
from prometheus_client.parser import text_string_to_metric_families

CLICKODDS = str(Path(sys.executable).with_name("clickodds"))
TOKEN = "test-token"
ADMIN_HEADERS = {"Authorization": f"Bearer {TOKEN}"}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout_seconds=30, ignored_errors=()):
    """Poll `condition` and return its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        with suppress(*ignored_errors):
            if result := condition():
                return result
        time.sleep(0.03)
    raise TimeoutError(f"condition still false after {timeout_seconds} s")


class Process:
    """A subprocess that is terminated, with its children, when the `with` block exits."""

    def __init__(self, command, env=None, cwd=None):
        self._directory = tempfile.TemporaryDirectory()
        self.directory = Path(self._directory.name)
        self._command, self._env, self._cwd = (
            [str(argument) for argument in command],
            env or {},
            cwd,
        )
        self.start()

    def start(self):
        with (self.directory / "log").open("a") as log:
            self.process = subprocess.Popen(
                self._command,
                env=os.environ | {"TMPDIR": str(self.directory)} | self._env,
                cwd=self._cwd or self.directory,
                stdout=log,
                stderr=log,
            )

    @property
    def log(self):
        return (self.directory / "log").read_text()

    def wait_until_ready(self, condition, ignored_errors, timeout_seconds=120):
        def check_condition():
            if self.process.poll() is not None:
                raise RuntimeError(f"{self._command[0]} exited:\n{self.log}")
            return condition()

        try:
            wait_until(check_condition, timeout_seconds, ignored_errors)
        except BaseException:
            self.__exit__()
            raise

    def stop(self):
        if self.process.poll() is not None:
            return
        children = psutil.Process(self.process.pid).children(recursive=True)
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        self.process.kill()
        self.process.wait()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._directory.cleanup()


class Server(Process):
    """`clickodds serve`, with every worker ready. Other keywords are its settings."""

    def __init__(self, *arguments, workers=1, prefix=(), **settings):
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.workers = workers
        self.client = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        settings = {"admin_token": TOKEN} | settings
        super().__init__(
            [*prefix, CLICKODDS, "serve", *arguments, "--port", self.port, "--workers", workers],
            {f"CLICKODDS_{name.upper()}": str(value) for name, value in settings.items()},
            cwd=Path.cwd(),
        )
        self.get, self.post = self.client.get, self.client.post
        self.wait_until_ready(self._is_ready, [httpx.TransportError])

    def _is_ready(self):
        return self.get("/health/ready").is_success and (
            self.workers == 1 or len(self.get_worker_pids()) == self.workers
        )

    def get_worker_pids(self):
        return {
            report["pid"]
            for report in self.get("/admin/status", headers=ADMIN_HEADERS).json()[0]["workers"]
            if report["replica"].endswith(f":{self.port}") and report["serving"]
        }

    def get_metric(self, name, **labels):
        """The sum of the samples with these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics").text)
            for sample in family.samples
            if sample.name == f"clickodds_{name}" and labels.items() <= sample.labels.items()
        )

    @contextmanager
    def open_raw_client(self):
        """`post(route, body)` on one connection, with less overhead than httpx."""
        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:

            def post(route, body):
                connection.request("POST", f"/v1/{route}", msgspec.json.encode(body), ADMIN_HEADERS)
                response = connection.getresponse()
                if response.status != 200:
                    raise RuntimeError(response.read())
                return msgspec.json.decode(response.read())

            yield post

    def post_admin(self, action, **body):
        return self.post(f"/admin/{action}", json=body, headers=ADMIN_HEADERS)

    def __exit__(self, *_):
        self.client.close()
        super().__exit__()


class Redis(Process):
    """A redis-server that stores nothing on disk. `start` after `stop` restarts it."""

    def __init__(self, *options, prefix=(), port=None):
        self.port = port or find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        address = ["--bind", "127.0.0.1", "--port", self.port]
        super().__init__([*prefix, "redis-server", *address, "--save", "", *options])
        self.client = redis.Redis.from_url(self.url)
        self.wait_until_ready(lambda: "Ready to accept" in self.log, [])

    def __exit__(self, *_):
        self.client.close()
        super().__exit__()
