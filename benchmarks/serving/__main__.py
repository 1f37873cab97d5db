"""Serving speed, side by side with other servers: the server on one core, wrk on another."""

import argparse
import os

from benchmarks.serving import attention, outcomes, targets, timings
from benchmarks.serving.learning import measure_learning
from benchmarks.serving.load import CLIENT_CORE
from benchmarks.serving.workload import Workload

BENCHMARKS = {
    function.__name__.removeprefix("measure_"): function
    for function in (
        *(targets.measure_single, targets.measure_batch, targets.measure_redis),
        *(targets.measure_mixed, targets.measure_score, targets.measure_memory),
        *(outcomes.measure_outcomes, measure_learning),
        *(timings.measure_routes, timings.measure_snn, attention.measure_attention),
        *(timings.measure_in_process, timings.measure_start_up, timings.measure_latency_curve),
    )
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(BENCHMARKS)}")
parser.add_argument("--seconds", type=int, default=2, help="duration of each run")
parser.add_argument("--repeats", type=int, default=5)
options = parser.parse_args()

bench = targets.ServingBenchmark(Workload(), options.seconds, options.repeats)
os.sched_setaffinity(0, {CLIENT_CORE})
for name in options.names or BENCHMARKS:
    BENCHMARKS[name](bench)
bench.exit()
