"""One model for all labels of a dataset, against one model per label and DeepCTR-Torch's MMoE.

CLICKODDS_TEST_DATA=DIRECTORY python -m benchmarks.multi_target [--sets ...] [--reuse all]

Every job uses default settings and one thread, and shares its stored result with the accuracy
benchmark. Exits with status 1 if a target is missed or a job fails.
"""

import argparse
import json
import os
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.accuracy import RESULTS_DIRECTORY, load_or_run_job, train_predictor
from benchmarks.accuracy_report import Job, ModelScores, Result, resample_metrics
from benchmarks.accuracy_tasks import TASKS, Task
from benchmarks.peers import DEEPCTR
from benchmarks.target_checker import TargetChecker

SETS = {"kuairand": TASKS["kuairand-click"], "census-income": TASKS["census-income"]}
ALL_TARGETS, PEER = "all-targets", "deepctr-mmoe"
MIN_TEST_POSITIVES = 1000
MAX_TRAINING_COST_RATIO, MAX_SCORING_COST_RATIO = 2, 1.5
CATBOOST_LIKE_AUC, CATBOOST_LIKE_LOG_LOSS = 0.8044, 0.0726
_TIMED_ROWS = 10_000


def list_labels(task: Task) -> tuple[str, ...]:
    return (task.label, *task.other_labels)


def list_one_target_tasks(data: str) -> dict[str, Task]:
    """Key each label's task by its name in the accuracy benchmark, if it has one there."""
    labels, tasks = list_labels(SETS[data]), {}
    for label in labels:
        others = tuple(name for name in labels if name != label)
        task = replace(SETS[data], label=label, other_labels=others)
        tasks[next((name for name in TASKS if TASKS[name] == task), f"{data}-{label}")] = task
    return tasks


def run_job(job: Job) -> Result:
    if job.model == "default":
        task = {name: each for data in SETS for name, each in list_one_target_tasks(data).items()}[
            job.data
        ]
        options = task.get_train_options()
    else:
        task = SETS[job.data]
        options = task.get_train_options() | {"label": list_labels(task), "ignore": ()}
    if job.model == PEER:
        with tempfile.TemporaryDirectory() as directory:
            replace(task, other_labels=()).write_peer_files(Path(directory))
            arguments = (directory, job.seed, *task.other_labels)
            return DEEPCTR.run("-m", "benchmarks.multi_target_peer", *arguments)
    predictor, seconds = train_predictor(
        task.get_path("train"), job._replace(model="default"), **options
    )
    test = task.read_rows("test").drop(list_labels(task))
    columns = [column.tolist() for column in predictor.predict_targets(test).values()]
    rows = test.head(_TIMED_ROWS)
    timings = timeit.repeat(
        lambda: predictor.predict_targets(rows), timer=time.process_time, number=1
    )
    return {
        "probabilities": columns[0] if job.model == "default" else columns,
        "seconds": seconds,
        "scoring_seconds": min(timings),
    }


def compare_scores(scores: ModelScores, baseline: ModelScores, row_count: int) -> np.ndarray:
    """Return the paired 95% intervals of the lead in AUC and in log loss, as [2, 2]."""
    differences = resample_metrics(scores, row_count) - resample_metrics(baseline, row_count)
    return np.quantile(differences * [[1], [-1]], (0.025, 0.975), axis=1).T


def report_set(data: str, results: dict[Job, Result], checker: TargetChecker) -> None:
    def select_runs(name: str, model: str) -> list[Result]:
        return [result for job, result in results.items() if job[:2] == (name, model)]

    test, tasks = SETS[data].read_rows("test"), list_one_target_tasks(data)
    for index, (name, task) in enumerate(tasks.items()):
        labels = test[task.label].cast(float).to_numpy()
        runs = {"one-target": select_runs(name, "default")}
        for model in (ALL_TARGETS, PEER):
            runs[model] = [
                run | {"probabilities": run["probabilities"][index]}
                for run in select_runs(data, model)
            ]
        scores = {model: ModelScores(labels, each) for model, each in runs.items() if each}
        print(f"\n{data}, {task.label}: {labels.sum():,.0f} test positives")
        for model, each in scores.items():
            print(
                f"  {model:<14}AUC {each.auc:.4f}, log loss {each.log_loss:#.4g}, "
                f"predicted/observed {each.calibration_ratio:.3f}, {each.seconds:.0f} CPU seconds"
            )
        if (ours := scores.pop(ALL_TARGETS, None)) is None or labels.sum() <= MIN_TEST_POSITIVES:
            continue
        for model, baseline in scores.items():
            intervals = compare_scores(ours, baseline, len(labels))
            for metric, (low, high) in zip(("AUC", "log loss"), intervals, strict=True):
                description = (
                    f"{task.label}: {metric} lead over {model} (95% CI from {low:+.4f}) to"
                )
                checker.check_target(description, high, minimum=0)
        if name == "kuairand-like":
            checker.check_target("like: AUC", ours.auc, minimum=CATBOOST_LIKE_AUC)
            checker.check_target("like: log loss", ours.log_loss, maximum=CATBOOST_LIKE_LOG_LOSS)

    one_target_runs = [run for name in tasks for run in select_runs(name, "default")]
    limits = {"seconds": MAX_TRAINING_COST_RATIO, "scoring_seconds": MAX_SCORING_COST_RATIO}
    for key, limit in limits.items():
        costs, baseline_costs = (
            [run[key] for run in runs if key in run]
            for runs in (select_runs(data, ALL_TARGETS), one_target_runs)
        )
        if costs and baseline_costs:
            ratio = fmean(costs) / fmean(baseline_costs)
            checker.check_target(f"{data}: {key} over one target's", ratio, maximum=limit)


def list_jobs(options: argparse.Namespace) -> list[Job]:
    jobs = []
    for data in options.sets:
        test = SETS[data].read_rows("test")
        for seed in range(options.seeds):
            jobs.append(Job(data, ALL_TARGETS, seed))
            jobs += [
                Job(name, "default", seed)
                for name, task in list_one_target_tasks(data).items()
                if test[task.label].sum() > MIN_TEST_POSITIVES
            ]
        jobs += [] if options.no_peer else [Job(data, PEER, 0)]
    return jobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seeds", type=int, default=1, help="number of seeds for clickodds")
    parser.add_argument("--no-peer", action="store_true", help="skip DeepCTR-Torch")
    parser.add_argument("--reuse", choices=("none", "all"), default="none", help="stored results")
    parser.add_argument("--jobs", type=int, default=2, help="parallel single-threaded jobs")
    parser.add_argument("--job", nargs=3, metavar=("SET", "MODEL", "SEED"), help="run one job")
    options = parser.parse_args()
    # The jobs have another working directory.
    os.environ["CLICKODDS_TEST_DATA"] = str(
        Path(os.environ.get("CLICKODDS_TEST_DATA", "")).resolve()
    )
    if options.job:
        print(json.dumps(run_job(Job(*options.job[:2], int(options.job[2])))))
        return
    for data in options.sets:
        if not (path := SETS[data].get_path("train")).is_file():
            parser.error(f"{path} does not exist; set CLICKODDS_TEST_DATA")
    RESULTS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    jobs, checker = list_jobs(options), TargetChecker()
    with ThreadPoolExecutor(options.jobs) as pool:
        outputs = pool.map(lambda job: load_or_run_job(job, options.reuse, __spec__.name), jobs)
        results = {job: result for job, result in zip(jobs, outputs, strict=True) if result}
    for data in options.sets:
        report_set(data, results, checker)
    checker.check_target("failed jobs", len(jobs) - len(results), maximum=0)
    checker.exit()


if __name__ == "__main__":
    main()
