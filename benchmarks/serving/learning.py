"""The cost of online learning: 5% of rows are shown, and a delta goes live every 2 seconds.

The join and the learner run on the client's core. Scores change, so they are not verified here.
"""

import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil

from benchmarks.serving.load import CLIENT_CORE, collect_wrk_result, start_wrk
from benchmarks.serving.outcomes import ROWS_PER_REPORT, add_request_ids
from benchmarks.serving.targets import start_clickodds
from benchmarks.timing import measure_interleaved
from tests.support.processes import ADMIN_HEADERS, wait_until

_INTERVAL_SECONDS = 2


def _measure_load(server, requests, connection_count, seconds, scoring_fraction=1):
    result = collect_wrk_result(
        start_wrk(server.url, requests, connection_count, seconds), requests
    )
    wait_until(lambda: not server.get_metric("learner_lag_seconds"), 60)
    time.sleep(_INTERVAL_SECONDS)  # The learner must not slow the next run.
    return result | {"rate": result["rate"] * scoring_fraction}


def measure_learning(bench):
    workload, seconds = bench.workload, max(bench.seconds, 3 * _INTERVAL_SECONDS)
    settings = {"label_window_seconds": 0.5, "update_interval_seconds": _INTERVAL_SECONDS}
    with tempfile.TemporaryDirectory() as directory:
        bundle = workload.predictor.bundle
        shutil.copytree(bundle.path, Path(directory, bundle.manifest.version))
        with (
            start_clickodds() as baseline,
            start_clickodds(directory, "--learn", **settings) as server,
        ):
            outcome = {"fields": workload.rows[0], "click": 1}
            server.post("/v1/outcomes", json={"outcomes": [outcome]}, headers=ADMIN_HEADERS)
            wait_until(lambda: server.get_metric("delta_sequence"), 120)
            for child in psutil.Process(server.process.pid).children():
                for thread in child.threads():
                    psutil.Process(thread.id).cpu_affinity([CLIENT_CORE])
            for requests, connection_count in (
                (workload.single_requests, 64),
                (workload.build_batch_requests(500), 32),
            ):
                stride, load = (
                    ROWS_PER_REPORT // requests.rows_per_request,
                    (connection_count, seconds),
                )
                runs = {
                    "baseline": partial(_measure_load, baseline, requests, *load),
                    "learning": partial(
                        _measure_load,
                        server,
                        add_request_ids(requests),
                        *load,
                        stride / (stride + 1),
                    ),
                }
                before, after = measure_interleaved(runs, min(bench.repeats, 3)).values()
                print(f"\n{requests.name}: baseline {before}, learning {after}")
                ratios = {key: after[key] / before[key] for key in ("rate", "p99")}
                bench.check_target(f"{requests.name} throughput", ratios["rate"], minimum=0.8)
                bench.check_target(f"{requests.name} p99", ratios["p99"], maximum=1.5)
            print(f"  delta versions: {server.get_metric('delta_sequence'):.0f}")
            is_paused = server.get_metric("learner_state", state="paused")
            bench.check_target("the learner is paused", is_paused, maximum=0)
