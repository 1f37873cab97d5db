"""The serving cost of a model with several targets, over that of a model with one target."""

import argparse
import os
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.serving.load import CLIENT_CORE
from benchmarks.serving.targets import BATCH_CONNECTIONS, ServingBenchmark, start_clickodds
from benchmarks.serving.workload import OUTPUT_DIRECTORY, RequestSet, encode_json_request
from clickodds import Predictor

MAX_COST_RATIO = 1.5
_BATCH_SIZE = 500


def _build_request_sets(predictor, rows, candidate_columns):
    """Both models get the same rows. A rank request has an objective over all of its targets."""
    manifest = predictor.manifest
    batches = [rows[start : start + _BATCH_SIZE] for start in range(0, len(rows), _BATCH_SIZE)]
    rank_bodies = [
        {
            "context": {
                key: value for key, value in batch[0].items() if key not in candidate_columns
            },
            "candidates": [{key: row[key] for key in candidate_columns} for row in batch],
            "objective": dict.fromkeys(manifest.labels, 1.0),
        }
        for batch in batches
    ]
    rank_rows = [body["context"] | row for body in rank_bodies for row in body["candidates"]]
    routes = {
        "predict": ([{"fields": row} for row in rows], rows),
        "predict/batch": ([{"rows": batch} for batch in batches], rows),
        "rank": (rank_bodies, rank_rows),
    }
    return {
        route: RequestSet(
            f"{route.replace('/', '-')}-{len(manifest.labels)}-targets",
            f"/v1/{route}",
            list(map(encode_json_request, bodies)),
            predictor.predict(scored_rows).reshape(len(bodies), -1),
        )
        for route, (bodies, scored_rows) in routes.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("one_target", type=Path, help="a model directory")
    parser.add_argument("several_targets", type=Path, help="a model directory, from the same log")
    parser.add_argument("log", type=Path, help="a CSV file with the models' input columns")
    parser.add_argument("--candidate-columns", help="A,B; by default the last quarter")
    parser.add_argument("--batches", type=int, default=20, help=f"of {_BATCH_SIZE} distinct rows")
    parser.add_argument("--seconds", type=int, default=2, help="duration of each run")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()

    paths = (options.one_target, options.several_targets)
    predictors = [Predictor.load(path) for path in paths]
    columns = list(
        dict.fromkeys(name for each in predictors for name in each.manifest.inputs.columns)
    )
    row_count = options.batches * _BATCH_SIZE
    frame = pl.read_csv(options.log, infer_schema=False, n_rows=row_count)
    columns = [name for name in columns if name in frame.columns]
    rows = frame[np.arange(row_count) % len(frame)].select(columns).to_dicts()
    candidate_columns = columns[-max(len(columns) // 4, 1) :]
    if options.candidate_columns:
        candidate_columns = options.candidate_columns.split(",")
    request_sets = [_build_request_sets(each, rows, candidate_columns) for each in predictors]

    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    bench = ServingBenchmark(None, options.seconds, options.repeats)
    with start_clickodds(paths[0]) as baseline, start_clickodds(paths[1]) as server:
        os.sched_setaffinity(0, {CLIENT_CORE})
        for route in request_sets[0]:
            loads = {
                "1 target": (baseline, request_sets[0][route]),
                f"{len(predictors[1].manifest.labels)} targets": (server, request_sets[1][route]),
            }
            connection_count = 64 if route == "predict" else BATCH_CONNECTIONS
            one, several = bench.compare_servers(route, connection_count, loads).values()
            bench.check_target(
                f"{route} cost ratio", one["rate"] / several["rate"], maximum=MAX_COST_RATIO
            )
    bench.exit()


if __name__ == "__main__":
    main()
