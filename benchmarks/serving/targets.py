"""The serving targets, each a ratio of interleaved measurements from one run."""

import subprocess
import tempfile
from functools import partial
from pathlib import Path

import polars as pl
import psutil

from benchmarks.serving import servers
from benchmarks.serving.load import (
    CLIENT_CORE,
    PIN_TO_CLIENT_CORE,
    PIN_TO_SERVER_CORE,
    SERVER_CORE,
    collect_wrk_result,
    measure_load,
    start_wrk,
)
from benchmarks.serving.workload import MODEL_DIRECTORY, OUTPUT_DIRECTORY
from benchmarks.target_checker import TargetChecker
from benchmarks.timing import measure_interleaved, measure_seconds
from tests.support.processes import CLICKODDS, Redis, Server
from tests.support.random_model import add_version

BATCH_CONNECTIONS = 4


def start_clickodds(*arguments, **settings):
    return Server(*arguments or [MODEL_DIRECTORY], prefix=PIN_TO_SERVER_CORE, **settings)


class ServingBenchmark(TargetChecker):
    def __init__(self, workload, seconds, repeats):
        super().__init__()
        self.workload, self.seconds, self.repeats = workload, seconds, repeats

    def compare_servers(self, title, connections, loads):
        """`loads` maps a name to a (server, request set) pair."""
        runs = {
            name: partial(measure_load, server.url, requests, connections)
            for name, (server, requests) in loads.items()
        }
        for run in runs.values():
            run(1)  # To warm caches.
        results = measure_interleaved(
            {n: partial(run, self.seconds) for n, run in runs.items()}, self.repeats
        )
        print(f"\n{title} ({connections} connections)")
        for name, metrics in results.items():
            rate, p50, p99 = metrics["rate"], metrics["p50"], metrics["p99"]
            print(f"  {name:<30}{rate:>10,.0f} rows/s   p50 {p50:>7,.0f} µs   p99 {p99:>7,.0f} µs")
        return results

    def time_routes(self, title, server, request_sets):
        """Measure latency on one connection and throughput at saturation, in short runs."""
        runs = {}
        for requests in request_sets:
            connection_count = 64 if requests.rows_per_request <= 10 else BATCH_CONNECTIONS
            runs[requests.name, 1] = partial(measure_load, server.url, requests, 1, 1)
            runs[requests.name, "many"] = partial(
                measure_load, server.url, requests, connection_count, 1
            )
        results = measure_interleaved(runs, min(self.repeats, 3))
        print(f"\n{title}")
        for requests in request_sets:
            rate, p50 = results[requests.name, "many"]["rate"], results[requests.name, 1]["p50"]
            print(
                f"  {requests.name:<30}{rate:>10,.0f} rows/s   alone, p50 {p50:>7,.0f} µs",
                flush=True,
            )


def measure_single(bench):
    requests = bench.workload.single_requests
    with (
        start_clickodds() as server,
        servers.start_mosec() as mosec,
        servers.start_fastapi() as fastapi,
    ):
        loads = {
            "clickodds": (server, requests),
            "mosec": (mosec, requests),
            "FastAPI": (fastapi, requests),
        }
        ours, mosec_, fastapi_ = bench.compare_servers("Single requests", 64, loads).values()
        bench.check_target("rate over mosec's", ours["rate"] / mosec_["rate"], minimum=2)
        bench.check_target("p99 over mosec's", ours["p99"] / mosec_["p99"], maximum=1)
        bench.check_target("rate over FastAPI's", ours["rate"] / fastapi_["rate"], minimum=3)
        del loads["mosec"]
        ours, fastapi_ = bench.compare_servers("Single requests, idle server", 1, loads).values()
        bench.check_target("p50 over FastAPI's", ours["p50"] / fastapi_["p50"], maximum=0.6)


def measure_batch(bench):
    requests = bench.workload.build_batch_requests(500)
    with (
        start_clickodds() as server,
        servers.start_mosec() as mosec,
        servers.start_mlserver() as mlserver,
        servers.start_fastapi() as fastapi,
    ):
        loads = {
            "clickodds": (server, requests),
            "clickodds, rank of 4 fields": (server, bench.workload.build_rank_requests(500)),
            "mosec": (mosec, requests),
            "MLServer": (mlserver, requests),
            "FastAPI": (fastapi, requests),
        }
        results = bench.compare_servers("Batches of 500", BATCH_CONNECTIONS, loads)
    ours, rank, *peers, plain = (metrics["rate"] for metrics in results.values())
    bench.check_target(
        "batch rate over the better of mosec and MLServer", ours / max(peers), minimum=2
    )
    bench.check_target("rank rate over the same", rank / max(peers), minimum=4)
    bench.check_target("batch rate over FastAPI's", ours / plain, minimum=2)


def measure_redis(bench):
    """Redis shares wrk's core, for clickodds and for the peer."""
    tenth = bench.workload.predictor.embedding_table.nbytes // 10
    with Redis(prefix=PIN_TO_CLIENT_CORE) as store, Redis(prefix=PIN_TO_CLIENT_CORE) as peer_store:
        subprocess.run([CLICKODDS, "publish", MODEL_DIRECTORY, "--redis", store.url], check=True)
        with (
            start_clickodds() as from_file,
            start_clickodds("--redis", store.url) as warm,
            start_clickodds("--redis", store.url, cache_bytes=tenth) as small,
            servers.start_fastapi(peer_store.url) as peer,
        ):
            named = {"file": from_file, "Redis, warm cache": warm, "Redis, cache a tenth": small}
            named["FastAPI, one MGET a request"] = peer
            for kind, requests, connections in [
                ("single requests", bench.workload.single_requests, 64),
                ("batches of 500", bench.workload.build_batch_requests(500), BATCH_CONNECTIONS),
            ]:
                loads = {name: (server, requests) for name, server in named.items()}
                results = bench.compare_servers(f"Redis, {kind}", connections, loads)
                file, cached, tenth_, mget = (metrics["rate"] for metrics in results.values())
                bench.check_target(f"{kind}, warm cache over file", cached / file, minimum=0.9)
                bench.check_target(f"{kind}, a tenth cached over MGET", tenth_ / mget, minimum=3)


def measure_mixed(bench):
    singles, batches = bench.workload.single_requests, bench.workload.build_batch_requests(10_000)

    def measure_beside_batches(url):
        stream = start_wrk(url, batches, 1, bench.seconds + 1)
        metrics = measure_load(url, singles, 4, bench.seconds)
        collect_wrk_result(stream, batches)
        return metrics

    with start_clickodds() as server:
        runs = {
            "alone": partial(measure_load, server.url, batches, 1, bench.seconds),
            "beside": partial(measure_beside_batches, server.url),
        }
        alone, beside = measure_interleaved(runs, bench.repeats).values()
    print(f"\nOne batch of 10,000 alone: {alone['p50']:,.0f} µs")
    print(f"Single requests on 4 connections beside such batches: p99 {beside['p99']:,.0f} µs")
    bench.check_target("that p99 over one batch's time", beside["p99"] / alone["p50"], maximum=0.5)


def measure_score(bench):
    """Time the whole command, start-up included, on all cores and on the server core alone."""
    copies = 20
    log, out = OUTPUT_DIRECTORY / "large.csv", OUTPUT_DIRECTORY / "scores.csv"
    pl.concat([bench.workload.frame] * copies).write_csv(log)

    def time_score_command(cores, *options):
        run = [
            "taskset",
            "-c",
            cores,
            CLICKODDS,
            "score",
            MODEL_DIRECTORY,
            log,
            "--out",
            out,
            *options,
        ]
        seconds = measure_seconds(partial(subprocess.run, run, check=True, capture_output=True))
        return {"rate": copies * len(bench.workload.rows) / seconds}

    with start_clickodds() as server:
        requests = bench.workload.build_batch_requests(500)
        runs = {
            # About as long as the command takes, so that machine drift affects both.
            "HTTP batches of 500": partial(
                measure_load, server.url, requests, BATCH_CONNECTIONS, 8
            ),
            "one core": partial(time_score_command, f"{SERVER_CORE}"),
            "one core, --keep slotid": partial(
                time_score_command, f"{SERVER_CORE}", "--keep", "slotid"
            ),
            "two cores": partial(time_score_command, f"{SERVER_CORE},{CLIENT_CORE}"),
        }
        results = measure_interleaved(runs, bench.repeats)
    print(f"\n`score` from CSV to CSV, {copies * len(bench.workload.rows):,} rows")
    for name, metrics in results.items():
        print(f"  {name:<30}{metrics['rate']:>10,.0f} rows/s")
    served, one, _, two = (metrics["rate"] for metrics in results.values())
    bench.check_target("`score` over the HTTP batch rate", two / served, minimum=1)
    bench.check_target("the same, pinned to one core", one / served, minimum=1)
    log.unlink()
    out.unlink()


def _measure_worker_memory(model_directory, requests):
    totals = []
    for workers in (2, 3):  # With one worker there is no supervisor, which would count as growth.
        with Server(model_directory, workers=workers) as server:
            collect_wrk_result(start_wrk(server.url, requests, 48, 3), requests)
            supervisor = psutil.Process(server.process.pid)
            processes = [supervisor, *supervisor.children(recursive=True)]
            totals.append(sum(process.memory_full_info().pss for process in processes))
    return totals[1] - totals[0]


def add_snn(model_directory, workload, full=True):
    """A model with an SNN's table and the paper's layers, 200-300-100, and random weights."""
    values = (
        {"rows": workload.rows, "extra_value_count": 620_000}
        if full
        else {"rows": workload.rows[:8]}
    )
    schema = workload.predictor.manifest.inputs
    add_version(
        model_directory, schema=schema, layout="sum", embedding_dim=200, hidden=(300, 100), **values
    )


def measure_memory(bench):
    requests = bench.workload.build_batch_requests(500)
    with tempfile.TemporaryDirectory() as temporary_directory:
        full, empty = Path(temporary_directory, "full"), Path(temporary_directory, "empty")
        add_snn(full, bench.workload)
        add_snn(empty, bench.workload, full=False)
        size = sum(path.stat().st_size for path in full.glob("*/*.npy"))
        with_model, without = (
            _measure_worker_memory(directory, requests) for directory in (full, empty)
        )
    print(f"\nOne more worker (PSS): {with_model / 1e6:.0f} MB on a model of {size / 1e6:.0f} MB,")
    print(f"{without / 1e6:.0f} MB on an empty one")
    bench.check_target(
        "the difference over the model's size", (with_model - without) / size, maximum=0.1
    )
