"""Measurements without a target: other routes and models, Python, start-up and latency."""

import subprocess
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from benchmarks import bodies
from benchmarks.serving import servers
from benchmarks.serving.load import measure_load
from benchmarks.serving.targets import add_snn, start_clickodds
from benchmarks.serving.workload import (
    CANDIDATE_FIELDS,
    MODEL_DIRECTORY,
    OUTPUT_DIRECTORY,
    RequestSet,
    encode_json_request,
)
from benchmarks.timing import measure_interleaved, measure_median_seconds
from clickodds import Predictor
from tests.support.processes import CLICKODDS

_BODY_COUNT, _MAX_ROWS = 1000, 50_000


def _build_frame_requests(workload, name, path, size, build, read_scores):
    starts = range(0, min(_MAX_ROWS, size * _BODY_COUNT), size)
    built = [build(workload.frame[start : start + size]) for start in starts]
    expected = workload.scores[: len(built) * size].reshape(-1, size)
    return RequestSet(name, path, built, expected, read_scores)


def _build_repeatability_requests(server, name, path, built, read_scores):
    """Expect the idle server's scores under load; tests compare them with offline scores."""
    responses = [server.post(path, content=body, headers=headers) for body, headers in built]
    expected = np.array([read_scores(response.raise_for_status()) for response in responses])
    return RequestSet(name, path, built, expected, read_scores)


def measure_routes(bench):
    workload, rows = bench.workload, bench.workload.rows[:_BODY_COUNT]
    arrow = (
        "/v1/predict/batch",
        lambda frame: bodies.encode_arrow_body(frame.to_arrow()),
        bodies.decode_arrow_scores,
    )
    binary = ("/v2/models/fnn/infer", bodies.encode_v2_body, bodies.decode_v2_scores)
    plain = (binary[0], lambda frame: bodies.encode_v2_body(frame, binary=False), binary[2])
    with start_clickodds() as server:
        request_sets = [workload.build_batch_requests(size) for size in (10, 10_000)] + [
            workload.build_rank_requests(10)
        ]
        for name, (path, *functions) in {"arrow": arrow, "v2": binary, "v2-json": plain}.items():
            for size in (1, 500, 10_000):
                request_sets.append(
                    _build_frame_requests(workload, f"{name}-{size}", path, size, *functions)
                )
        for size in (0, 10, 500):
            candidates = workload.frame[:size].select(CANDIDATE_FIELDS[:2]).to_dicts()
            built = [bodies.encode_openrtb_body(row, candidates) for row in rows]
            name, path = f"openrtb-{size}", "/v1/openrtb"
            request_sets.append(
                _build_repeatability_requests(
                    server, name, path, built, bodies.decode_openrtb_scores
                )
            )
        built = [encode_json_request({"fields": row}) for row in rows]
        request_sets.append(
            RequestSet("explain", "/v1/explain", built, workload.scores[:_BODY_COUNT, None])
        )
        bench.time_routes("Other routes", server, request_sets)


def measure_snn(bench):
    workload = bench.workload
    with tempfile.TemporaryDirectory() as temporary_directory:
        add_snn(model_directory := Path(temporary_directory, "snn"), workload)
        scores = Predictor.load(model_directory).predict(workload.frame)
        request_sets = [
            replace(requests, expected=scores.reshape(requests.expected.shape))
            for requests in (workload.single_requests, workload.build_batch_requests(500))
        ]
        with start_clickodds(model_directory) as server:
            bench.time_routes("A full-size SNN", server, request_sets)


def measure_in_process(bench):
    workload = bench.workload
    predict = workload.predictor.predict
    jobs = {"explain": partial(workload.predictor.explain, workload.rows[0])}
    for size in (1, 500, 100_000):
        jobs[f"dictionaries-{size}"] = partial(predict, workload.rows[:size])
        jobs[f"polars-{size}"] = partial(predict, workload.frame[:size])
        jobs[f"pandas-{size}"] = partial(predict, workload.frame[:size].to_pandas())
    print("\n`Predictor`")
    for name, seconds in measure_median_seconds(jobs, bench.repeats, calls=3).items():
        print(f"  {name:<30}{seconds * 1e6:>10,.0f} µs")


def measure_start_up(bench):
    def build_command(*arguments):
        return partial(subprocess.run, [CLICKODDS, *arguments], check=True, capture_output=True)

    def time_server_start():
        started = time.perf_counter()
        with start_clickodds():
            return {"seconds": time.perf_counter() - started}

    with tempfile.TemporaryDirectory() as temporary_directory:
        bench.workload.frame[:100].write_csv(log := Path(temporary_directory, "log.csv"))
        score = build_command("score", MODEL_DIRECTORY, log, "--out", log.with_stem("scores"))
        jobs = {"--help": build_command("--help"), "score, 100 rows": score}
        seconds = measure_median_seconds(jobs, bench.repeats)
    seconds["serve, until ready"] = measure_interleaved({0: time_server_start}, bench.repeats)[0][
        "seconds"
    ]
    print("\nStart-up")
    for name, duration in seconds.items():
        print(f"  {name:<30}{duration:>10.2f} s")


def measure_latency_curve(bench):
    requests = bench.workload.single_requests
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    named = {
        "clickodds": start_clickodds,
        "mosec": servers.start_mosec,
        "FastAPI": servers.start_fastapi,
    }
    for name, start in named.items():
        with start() as server:
            measure_load(server.url, requests, 16, 1)
            points = [measure_load(server.url, requests, count, 2) for count in (1, 4, 16, 64, 256)]
        rates, tails = [p["rate"] for p in points], [p["p99"] / 1000 for p in points]
        axes.plot(rates, tails, "o-", label=name)
        print(f"\n{name}: " + "; ".join(f"{p['rate']:,.0f}/s at p99 {p['p99']} µs" for p in points))
    axes.set(xlabel="requests a second, one core", ylabel="p99 latency (ms)", yscale="log")
    axes.set_title("Single requests at 1, 4, 16, 64 and 256 connections")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(OUTPUT_DIRECTORY / "latency.png", dpi=110)
    print(f"Wrote {OUTPUT_DIRECTORY / 'latency.png'}")
