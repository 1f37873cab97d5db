"""The cost of the join: every row has a request id, and 5% of rows are shown.

The target applies with the join process on the client's core. The run with the join on the
server's core shows the total cost.
"""

import tempfile
import time
from dataclasses import replace
from functools import partial

import msgspec
import psutil

from benchmarks.serving.load import CLIENT_CORE, SERVER_CORE, measure_load
from benchmarks.serving.targets import start_clickodds
from benchmarks.serving.workload import RequestSet, encode_json_request
from benchmarks.timing import measure_interleaved
from tests.support.processes import ADMIN_HEADERS, wait_until

_SHOWN_STRIDE, _CLICK_STRIDE = 20, 400
ROWS_PER_REPORT = 2000
_BATCH_CONNECTIONS = 32  # With fewer, all wait for the fsync of an outcome and the server idles.
_LABEL_WINDOW_SECONDS = 0.5


def _format_id(row):
    return f"@PASS@@@-{row:07}"  # wrk.lua replaces the prefix, so that no id is ever repeated.


class RequestsWithOutcomes(RequestSet):
    def list_requests(self):
        """Follow each group of rows with the outcomes of the group before it."""
        stride = ROWS_PER_REPORT // self.rows_per_request
        for index, request in enumerate(super().list_requests(), 1):
            yield request
            if index % stride == 0:
                start = (index * self.rows_per_request - 2 * ROWS_PER_REPORT) % self.expected.size
                outcomes = [
                    {"request_id": _format_id(row), "click": int(row % _CLICK_STRIDE == 0)}
                    for row in range(start, start + ROWS_PER_REPORT, _SHOWN_STRIDE)
                ]
                body, headers = encode_json_request({"outcomes": outcomes})
                yield "/v1/outcomes", body, headers | ADMIN_HEADERS


def add_request_ids(requests):
    messages = []
    for index, (body, _) in enumerate(requests.messages):
        content = msgspec.json.decode(body)
        rows = content.get("rows") or content.get("candidates") or [content["fields"]]
        for row_index, row in enumerate(rows, index * len(rows)):
            row["request_id"] = _format_id(row_index)
        messages.append(encode_json_request(content))
    renamed = replace(requests, name=f"{requests.name}-outcomes", messages=messages)
    return RequestsWithOutcomes(**vars(renamed))


def _measure_with_outcomes(server, join_core, requests, connection_count, seconds):
    (join_process,) = psutil.Process(server.process.pid).children()
    join_process.cpu_affinity([join_core])
    result = measure_load(server.url, requests, connection_count, seconds)
    time.sleep(3 * _LABEL_WINDOW_SECONDS)  # The join must not slow the next baseline run.
    stride = ROWS_PER_REPORT // requests.rows_per_request
    return result | {"rate": result["rate"] * stride / (stride + 1)}


def measure_outcomes(bench):
    workload = bench.workload
    with (
        tempfile.TemporaryDirectory() as state_directory,
        start_clickodds() as baseline,
        start_clickodds(
            state_dir=state_directory, label_window_seconds=_LABEL_WINDOW_SECONDS
        ) as server,
    ):
        outcome = {"fields": workload.rows[0]}
        server.post("/v1/outcomes", json={"outcomes": [outcome]}, headers=ADMIN_HEADERS)
        wait_until(lambda: server.get_metric("joined_rows_total", stage="mature"), 120)
        for requests, connection_count in (
            (workload.single_requests, 64),
            (workload.build_batch_requests(500), _BATCH_CONNECTIONS),
            (workload.build_rank_requests(100), _BATCH_CONNECTIONS),
        ):
            with_ids = add_request_ids(requests)
            runs = {
                "baseline": partial(measure_load, baseline.url, requests),
                "outcomes": partial(_measure_with_outcomes, server, CLIENT_CORE, with_ids),
                "one core": partial(_measure_with_outcomes, server, SERVER_CORE, with_ids),
            }
            runs = {
                name: partial(run, connection_count, bench.seconds) for name, run in runs.items()
            }
            results = measure_interleaved(runs, bench.repeats)
            print(f"\n{requests.name} ({connection_count} connections)")
            for name, metrics in results.items():
                print(
                    f"  {name:<12}{metrics['rate']:>10,.0f} rows/s   p99 {metrics['p99']:>7,.0f} µs"
                )
            ratio = results["outcomes"]["rate"] / results["baseline"]["rate"]
            bench.check_target(f"{requests.name} throughput with outcomes", ratio, minimum=0.8)
        for result in ("joined", "duplicate"):
            print(f"  {result} outcomes: {server.get_metric('outcomes_total', result=result):,.0f}")
        print(f"  waiting outcomes: {server.get_metric('waiting_outcomes'):,.0f}")
        bench.check_target(
            "dropped rows", server.get_metric("kept_rows_total", result="dropped"), maximum=0
        )
