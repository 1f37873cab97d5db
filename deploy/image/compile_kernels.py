"""Call each route with its OpenAPI example, so that numba compiles the serving kernels.

A failing route fails the image build.
"""

import subprocess
import tempfile
from pathlib import Path

import polars as pl

from clickodds.schema.fields import Schema
from clickodds.schema.openrtb.mapping import RequestMapping
from tests.support.learning import add_count_version
from tests.support.processes import ADMIN_HEADERS, CLICKODDS, Redis, Server, wait_until
from tests.support.random_model import SCHEMA, add_version


def call_all_routes(server: Server) -> None:
    model = server.get("/v1/model").json()
    for path, operations in server.get("/openapi.json").json()["paths"].items():
        content = operations.get("post", {}).get("requestBody", {}).get("content", {})
        if example := content.get("application/json", {}).get("example"):
            response = server.post(path.format(**model), json=example, headers=ADMIN_HEADERS)
            if response.status_code != 409:  # History routes require a history model.
                response.raise_for_status()
    frame = pl.DataFrame([model["example"]["fields"]]).write_ipc_stream(None)
    server.post("/v1/predict/batch", content=frame.getvalue()).raise_for_status()
    for path in ("/", "/docs", "/swagger/swagger-ui.css", "/metrics"):
        server.get(path).raise_for_status()


def run_join(server: Server) -> None:
    row = server.get("/v1/model").json()["example"]["fields"] | {"request_id": "shown"}
    server.post("/v1/predict", json={"fields": row}).raise_for_status()
    server.post("/v1/outcomes", json={"outcomes": [{"request_id": "shown"}]}, headers=ADMIN_HEADERS)
    wait_until(lambda: server.get_metric("live_rows"), 300)


def run_learner(model_directory: Path) -> None:
    add_count_version(model_directory)
    with Server(model_directory, "--learn", label_window_seconds=0) as server:
        outcome = {"fields": {"campaign": "new"}, "click": 1}
        server.post("/v1/outcomes", json={"outcomes": [outcome]}, headers=ADMIN_HEADERS)
        wait_until(lambda: server.get_metric("delta_sequence"), 300)


def main() -> None:
    mapping = RequestMapping().with_default_columns({"slotwidth": "imp.banner.w"})
    with tempfile.TemporaryDirectory() as temporary_directory, Redis() as redis:
        model_directory = Path(temporary_directory, "model")
        add_version(model_directory, schema=Schema(fields=SCHEMA.fields, openrtb=mapping))
        with Server(model_directory, label_window_seconds=0) as server:
            call_all_routes(server)
            run_join(server)
        run_learner(Path(temporary_directory, "counts"))
        for precision in ([], ["--float16"]):
            redis.client.flushall()
            command = [CLICKODDS, "publish", str(model_directory), "--redis", redis.url, *precision]
            subprocess.run(command, check=True)
            with Server(redis=redis.url) as server:
                call_all_routes(server)


if __name__ == "__main__":
    main()
