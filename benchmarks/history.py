"""The history model on movielens-feed: accuracy, online/offline consistency, and latency.

CLICKODDS_TEST_DATA=DIRECTORY python -m benchmarks.history [--parts ...] [--models DIRECTORY]

Every model uses its default settings. Exits with status 1 if a target is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from benchmarks.peers import CLASSIC, ONE_THREAD
from benchmarks.target_checker import TargetChecker
from benchmarks.timing import measure_median_seconds
from clickodds import Predictor
from clickodds.inference.history_inputs import HISTORY_CHUNK_SIZE
from clickodds.inputs.python_reader import read_rows
from clickodds_training.evaluation.metrics import compute_auc, compute_log_loss
from tests.support.processes import CLICKODDS, Redis, Server

PARTS = ("accuracy", "replay", "speed")
STORES = ("SQLite", "Redis")
COLUMN_OPTIONS = (
    "--label like --user user --item item --feedback like,love,dislike --time timestamp"
)
CANDIDATE_COUNT = 500
REPEATS_AND_CALLS = 15, 3
Post = Callable[[str, Any], Any]


def run_cli(*arguments: object) -> None:
    process = subprocess.run([CLICKODDS, *map(str, arguments)], capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)


class HistoryBenchmark(TargetChecker):
    def __init__(self, data: Path, models: Path, seed: int) -> None:
        super().__init__()
        self.data, self.models, self.seed = data, models, seed
        self.train_events, self.test = (
            pl.read_csv(data / name) for name in ("train.csv", "test.csv")
        )

    def train_if_missing(self, model: str) -> Path:
        model_directory = self.models / model
        if not list(model_directory.glob("*/manifest.json")):
            start_time, options = (
                time.perf_counter(),
                [*COLUMN_OPTIONS.split(), "--seed", self.seed],
            )
            options += [
                "--items",
                self.data / "items.csv",
                "--model",
                model,
                "--out",
                model_directory,
            ]
            run_cli("train", self.data / "train.csv", *options)
            print(f"Trained {model} in {time.perf_counter() - start_time:.0f} s", flush=True)
        return model_directory

    def predict_offline(self, model: str) -> np.ndarray:
        return Predictor.load(self.train_if_missing(model)).predict(
            self.test, history=self.train_events
        )

    @contextmanager
    def start_server(self, store: str) -> Iterator[Post]:
        """Start one worker with the training events loaded."""
        with ExitStack() as stack:
            if store == "Redis":
                store_options = ("--redis", stack.enter_context(Redis()).url)
            else:
                store_options = ("--state-dir", stack.enter_context(tempfile.TemporaryDirectory()))
            run_cli(
                "load-history",
                self.train_if_missing("attention"),
                self.data / "train.csv",
                *store_options,
            )
            server = stack.enter_context(
                Server(self.train_if_missing("attention"), *store_options, redis_seconds=5)
            )
            yield stack.enter_context(server.open_raw_client())

    def measure_accuracy(self) -> None:
        labels, metrics_by_model = self.test["like"].to_numpy(), {}
        for model in ("perceptron-features", "attention"):
            scores = self.predict_offline(model)
            metrics_by_model[model] = {
                "auc": compute_auc(labels, scores),
                "log_loss": compute_log_loss(labels, scores),
            }
        metrics_by_model["LightGBM"] = CLASSIC.run(
            "-m", "benchmarks.history_peer", self.data, env=ONE_THREAD
        )
        for name, metrics in metrics_by_model.items():
            print(f"{name:20} AUC {metrics['auc']:.4f}  log loss {metrics['log_loss']:.4f}")
        baseline, attention, peer = metrics_by_model.values()
        gain = 1 - attention["log_loss"] / baseline["log_loss"]
        self.check_target("relative log loss reduction from history", gain, minimum=0.06)
        self.check_target("AUC relative to LightGBM", attention["auc"] / peer["auc"], minimum=1)
        self.check_target(
            "log loss relative to LightGBM", attention["log_loss"] / peer["log_loss"], maximum=1
        )

    def measure_replay(self) -> None:
        """Rank each test event at its own timestamp, then send it as feedback."""
        expected = self.predict_offline("attention")
        for store in STORES:
            served = []
            with self.start_server(store) as post:
                for event in self.test.iter_rows(named=True):
                    context = {"user": event["user"], "timestamp": event["timestamp"]}
                    body = {"context": context, "candidates": [{"item": event["item"]}]}
                    served += post("rank", body)["probabilities"]
                    post("feedback", {"events": [event]})
            max_difference = np.abs(expected - served).max()
            self.check_target(
                f"{store}: maximum difference in {len(served):,} replayed scores",
                max_difference,
                maximum=1e-5,
            )

    def measure_speed(self) -> None:
        user = self.train_events["user"].mode()[0]
        items = [
            {"item": item}
            for item in self.train_events["item"].unique(maintain_order=True)[:CANDIDATE_COUNT]
        ]
        # Distinct timestamps after all events: the history is the same, but copied per row.
        rows = [
            {"user": user, "timestamp": 2 * 10**9 + index} | item
            for index, item in enumerate(items)
        ]
        self.report_speedup("In process, from encoded rows", self.time_in_process(rows))
        for store in STORES:
            with self.start_server(store) as post:
                self.report_speedup(
                    f"Over HTTP, with {store}", self.time_over_http(post, items, rows)
                )

    def time_in_process(self, rows: list[dict[str, Any]]) -> dict[str, float]:
        predictor = Predictor.load(self.train_if_missing("attention"))
        scorer, table = predictor.scorer, predictor.embedding_table
        history, reader = scorer.history, scorer.history.event_reader
        event_index = history.build_event_index(
            map(reader.read_events, read_rows(reader.encoder, self.train_events))
        )
        features = scorer.encode(next(read_rows(scorer.input_encoder, rows)))
        ids, query = features.ids, features.history_query
        windows = event_index.find_windows(query.users, query.times)

        def score_rows(chunk: slice, history_windows: np.ndarray) -> np.ndarray:
            histories = event_index.gather_histories(history_windows, history.length)
            tensors = history.build_tensors(table, histories.item_ids, histories)
            return scorer.forward(scorer.build_inputs(table, ids[chunk], tensors)).probabilities

        def score_with_copies() -> np.ndarray:
            chunks = [
                slice(index, index + HISTORY_CHUNK_SIZE)
                for index in range(0, len(ids), HISTORY_CHUNK_SIZE)
            ]
            return np.concatenate([score_rows(chunk, windows[chunk]) for chunk in chunks])

        assert np.ptp(windows[0]) >= history.length
        assert np.allclose(score_rows(slice(None), windows[:1]), score_with_copies(), atol=1e-5)
        jobs = {"rank": lambda: score_rows(slice(None), windows[:1]), "copies": score_with_copies}
        return measure_median_seconds(jobs, *REPEATS_AND_CALLS)

    def time_over_http(self, post: Post, items: list[Any], rows: list[Any]) -> dict[str, float]:
        context = {"user": rows[0]["user"]}
        jobs = {
            "rank": lambda: post("rank", {"context": context, "candidates": items}),
            "copies": lambda: post("predict/batch", {"rows": rows}),
        }
        return measure_median_seconds(jobs, *REPEATS_AND_CALLS)

    def report_speedup(self, title: str, durations: dict[str, float]) -> None:
        print(f"{title}: " + ", ".join(f"{job} {1000 * s:.2f} ms" for job, s in durations.items()))
        self.check_target(
            "speedup from sharing one history", durations["copies"] / durations["rank"], minimum=5
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--models", type=Path, help="cache directory for the trained models")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    data = Path(os.environ.get("CLICKODDS_TEST_DATA", "")).resolve() / "movielens-feed"
    if not data.is_dir():
        parser.error("set CLICKODDS_TEST_DATA to the directory with movielens-feed/")
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark = HistoryBenchmark(
            data, (options.models or Path(temporary_directory)).resolve(), options.seed
        )
        for part in options.parts:
            getattr(benchmark, f"measure_{part}")()
    benchmark.exit()


if __name__ == "__main__":
    main()
