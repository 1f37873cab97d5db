"""Test AUC, log loss and training time against the peers, and calibration on synthetic data.

CLICKODDS_TEST_DATA=DIRECTORY python -m benchmarks.accuracy [--sets ...] [--reuse peers]

Every clickodds model uses its default settings, and "default" is `train` without `--model`. Each
job runs on one thread and stores its result in benchmarks/results/accuracy. Exits with status 1 if
a target is missed or a job fails.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

import polars as pl

from benchmarks.accuracy_report import Job, Result, print_report
from benchmarks.accuracy_tasks import PEERS, SYNTHETIC, TASKS
from benchmarks.peers import ONE_THREAD, ROOT, run_for_json
from clickodds import Predictor
from clickodds.filesystem import write_atomically
from clickodds_training.evaluation.metrics import compute_auc, compute_log_loss

REAL_DATA_MODELS, SYNTHETIC_DATA_MODELS = ("default", "auto"), ("fnn", "snn-rbm", "snn-dae", "lr")
SYNTHETIC_ROWS, TEST_ROWS, CLICK_RATE, NEGATIVE_RATE = 2_000_000, 500_000, 0.001, 0.1
RESULTS_DIRECTORY = ROOT / "benchmarks" / "results" / "accuracy"


def train_predictor(data: object, job: Job, **options: object) -> tuple[Predictor, float]:
    """Return the predictor and the CPU seconds from reading the log to the exported bundle."""
    from clickodds_training import train

    if job.model != "default":
        options["model"] = job.model
    with tempfile.TemporaryDirectory() as model_directory:
        start_seconds = time.process_time()
        train(
            data, model_directory, seed=job.seed, quiet=True, report=False, cache=False, **options
        )
        seconds = time.process_time() - start_seconds
        return Predictor.load(model_directory), seconds


def evaluate_on_synthetic_data(job: Job) -> Result:
    """Count each test row as a positive and a negative, weighted by its true probability.

    This gives the expected metrics. Sampled labels would have too few clicks to be reliable.
    """
    from clickodds_training.data.synthetic import SyntheticDataGenerator

    generator = SyntheticDataGenerator(job.seed, CLICK_RATE)
    chunks = generator.generate_chunks(SYNTHETIC_ROWS, job.seed)
    keep_mask = (pl.col("click") == 1) | (
        pl.int_range(pl.len()).shuffle(job.seed) < NEGATIVE_RATE * pl.len()
    )
    predictor, seconds = train_predictor(
        pl.concat(rows.filter(keep_mask) for rows, _ in chunks), job, negative_rate=NEGATIVE_RATE
    )
    test_frame, true_probabilities = generator.generate_frame(TEST_ROWS, job.seed + 1000)
    predicted = predictor.predict(test_frame).tolist()
    columns = (
        [1] * len(true_probabilities) + [0] * len(true_probabilities),
        2 * predicted,
        [*true_probabilities, *(1 - true_probabilities)],
    )
    calibration_ratio = fmean(predicted) / fmean(true_probabilities)
    return {
        "auc": compute_auc(*columns),
        "log_loss": compute_log_loss(*columns),
        "predicted_over_true": calibration_ratio,
        "seconds": seconds,
    }


def evaluate_on_real_data(job: Job) -> Result:
    task = TASKS[job.data]
    if job.model in PEERS:
        with tempfile.TemporaryDirectory() as directory:
            task.write_peer_files(Path(directory))
            return PEERS[job.model].run(
                "-m", "benchmarks.accuracy_peers", job.model, directory, job.seed
            )
    predictor, seconds = train_predictor(task.get_path("train"), job, **task.get_train_options())
    test = task.read_rows("test").drop(task.label, *task.other_labels)
    return {"probabilities": predictor.predict(test).tolist(), "seconds": seconds}


def load_or_run_job(job: Job, reuse: str, module: str = "benchmarks.accuracy") -> Result | None:
    """Return None if the job fails, so that the other jobs still finish."""
    path = RESULTS_DIRECTORY / f"{job.data}.{job.model}.{job.seed}.json"
    if path.exists() and (reuse == "all" or (reuse == "peers" and job.model in PEERS)):
        return json.loads(path.read_text())
    command = [sys.executable, "-m", module, "--job", *map(str, job)]
    try:
        result = run_for_json(command, ONE_THREAD)
    except RuntimeError as error:
        print(error, file=sys.stderr)
        return None
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(result))
    print(*job, f"{result['seconds']:.0f} CPU seconds", file=sys.stderr)
    return result


def list_jobs(options: argparse.Namespace) -> Iterator[Job]:
    for data in options.sets:
        default_models = SYNTHETIC_DATA_MODELS if data == SYNTHETIC else (*REAL_DATA_MODELS, *PEERS)
        for model in options.models or default_models:
            is_peer = model in PEERS
            if ("peers" if is_peer else "ours") in options.parts and not (
                is_peer and data == SYNTHETIC
            ):
                seed_count = options.peer_seeds if is_peer else options.seeds
                yield from (Job(data, model, seed) for seed in range(seed_count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sets = (SYNTHETIC, *TASKS)
    parser.add_argument("--sets", nargs="+", choices=sets, default=sets)
    parser.add_argument("--models", nargs="+", help=f"default, a --model name, {', '.join(PEERS)}")
    parser.add_argument("--parts", nargs="+", choices=("ours", "peers"), default=("ours", "peers"))
    parser.add_argument("--seeds", type=int, default=3, help="number of seeds for clickodds")
    parser.add_argument("--peer-seeds", type=int, default=1, help="number of seeds for a peer")
    parser.add_argument(
        "--reuse",
        choices=("none", "peers", "all"),
        default="none",
        help="the stored results to reuse",
    )
    parser.add_argument("--jobs", type=int, default=2, help="parallel single-threaded jobs")
    parser.add_argument("--job", nargs=3, metavar=("SET", "MODEL", "SEED"), help="run one job")
    options = parser.parse_args()
    # The jobs have another working directory.
    os.environ["CLICKODDS_TEST_DATA"] = str(
        Path(os.environ.get("CLICKODDS_TEST_DATA", "")).resolve()
    )
    if options.job:
        job = Job(*options.job[:2], int(options.job[2]))
        evaluate = evaluate_on_synthetic_data if job.data == SYNTHETIC else evaluate_on_real_data
        print(json.dumps(evaluate(job)))
        return
    for data in options.sets:
        if data != SYNTHETIC and not (path := TASKS[data].get_path("train")).is_file():
            parser.error(f"{path} does not exist; set CLICKODDS_TEST_DATA")
    RESULTS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    jobs = list(list_jobs(options))
    with ThreadPoolExecutor(options.jobs) as pool:
        outputs = list(pool.map(lambda job: load_or_run_job(job, options.reuse), jobs))
    results = {job: result for job, result in zip(jobs, outputs, strict=True) if result}
    checker = print_report(results)
    checker.check_target("failed jobs", len(jobs) - len(results), maximum=0)
    checker.exit()


if __name__ == "__main__":
    main()
