"""Online learning: accuracy and CPU time against Vowpal Wabbit, and the time to a changed score.

python -m benchmarks.online [accuracy] [throughput] [latency]

The first two parts read kuairand from CLICKODDS_TEST_DATA and keep their models in
benchmarks/results/online. `python -m benchmarks.serving learning` measures serving throughput.
"""

import argparse
import gc
import shutil
import tempfile
import time
from functools import cache
from pathlib import Path

import polars as pl

from benchmarks.accuracy_tasks import TASKS
from benchmarks.peers import CLASSIC, ONE_THREAD
from benchmarks.target_checker import TargetChecker
from clickodds import Client, Predictor
from clickodds.artifacts.versions import list_versions
from clickodds_service.learning.session import LearningSession
from clickodds_service.learning.status import LearnerStatus
from clickodds_service.outcomes.stores.factory import open_outcome_store
from clickodds_service.repository.factory import open_model_storages
from clickodds_service.rollout.delta_publisher import DeltaPublisher
from clickodds_service.settings import Settings
from clickodds_training import train
from clickodds_training.evaluation.evaluator import EvaluationOptions
from clickodds_training.evaluation.scoring import open_log_for_model
from clickodds_training.online.backtest import Backtest
from clickodds_training.online.trainer_factory import create_trainer
from tests.support.learning import JoinedStreamWriter, add_count_version
from tests.support.processes import TOKEN, Redis, Server, wait_until

OUTPUT_DIRECTORY = Path(__file__).resolve().parent / "results" / "online"
TASK = TASKS["kuairand-click"]
MODEL_LABELS = ("click", "click,like,long_view,profile_enter")
_STREAM_ENTRY_ROWS = 10_000


def load_model(labels):
    directory = OUTPUT_DIRECTORY / labels.replace(",", "-")
    if not (directory.exists() and list_versions(directory)):
        ignored = [name for name in TASK.other_labels if name not in labels.split(",")]
        options = TASK.get_train_options() | {"label": labels, "ignore": ignored}
        train(TASK.get_path("train"), directory, quiet=True, report=False, **options)
    return Predictor.load(directory)


@cache
def run_peer(label):
    task = TASKS[f"kuairand-{label}"]
    with tempfile.TemporaryDirectory() as directory:
        task.write_peer_files(Path(directory))
        for split in ("train", "test"):
            times, path = task.read_rows(split)[task.time], Path(directory, f"{split}.csv")
            intervals = (times.sort() if split == "train" else times) // 3_600_000
            pl.read_csv(path, infer_schema=False).with_columns(interval=intervals).write_csv(path)
        return CLASSIC.run("-m", "benchmarks.online_peer", directory, env=ONE_THREAD)


def _print_metrics(name, metrics):
    print(f"  {name:<44}{metrics['auc']:.4f} / {metrics['log_loss']:.4f}", flush=True)


def measure_accuracy(checker):
    print("kuairand, hourly: AUC / log loss")
    for label in ("click", "like"):
        _print_metrics(f"{label}, Vowpal Wabbit", run_peer(label))
    for labels in MODEL_LABELS:
        predictor = load_model(labels)
        log = open_log_for_model(predictor.manifest, TASK.get_path("test"))
        report = Backtest(predictor, log, EvaluationOptions()).run_intervals(3600).report
        targets = report.get("targets", {"click": report})
        for label in sorted(targets.keys() & {"click", "like"}):
            for name in ("frozen", "updated"):
                _print_metrics(f"{label}, {len(targets)} target(s), {name}", targets[label][name])
    checker.check_target("click AUC", report["updated"]["auc"], minimum=0.745)
    checker.check_target("click log loss", report["updated"]["log_loss"], maximum=0.5926)
    checker.check_target("like AUC", targets["like"]["updated"]["auc"], minimum=0.835)


def _measure_update_rate(predictor, requests, clicks):
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(predictor.bundle.path, Path(directory, "ctr", predictor.version))
        settings = Settings(models=[f"{directory}/ctr"])
        (storage,) = open_model_storages(settings, Path(directory))
        store, status = open_outcome_store("ctr", settings), LearnerStatus()
        publisher = DeltaPublisher(storage, Path(directory))
        session = LearningSession(publisher, store, settings, status, create_trainer)
        stream = JoinedStreamWriter(store, predictor.manifest)
        for start in range(0, len(requests), _STREAM_ENTRY_ROWS):
            chunk = slice(start, start + _STREAM_ENTRY_ROWS)
            stream.add_rows(requests[chunk], clicks[chunk])
        gc.collect()
        start_time = time.process_time()
        session.run_step()
        rate = len(requests) / (time.process_time() - start_time)
    assert status.events["learned"] == len(requests) + clicks.sum(), status
    return rate


def measure_throughput(checker):
    """From the stored stream to a live delta version, in CPU time. Clicks are further events."""
    predictor, rows = load_model("click"), TASK.read_rows("test")
    requests = rows.drop(TASK.label, *TASK.other_labels).to_dicts()
    rates = [_measure_update_rate(predictor, requests, rows[TASK.label]) for _ in range(3)]
    peer_rate = run_peer("click")["rate"]
    print(f"Impressions per CPU second: {[round(rate) for rate in rates]}; VW {peer_rate:,.0f}")
    checker.check_target("impressions a second", max(rates), minimum=min(200_000, 2 * peer_rate))


def measure_latency(checker):
    settings, seconds = {"update_interval_seconds": 2}, []
    with tempfile.TemporaryDirectory() as directory, Redis() as redis:
        add_count_version(Path(directory, "ctr"))
        with (
            Server(Path(directory, "ctr"), "--redis", redis.url, "--learn", **settings) as first,
            Server("--redis", redis.url) as second,
            Client(first.url) as scorer,
            Client(second.url, token=TOKEN) as reporter,
        ):
            for index in range(8):
                row = {"campaign": f"c{index}", "site": "a"}
                before = scorer.predict(row | {"request_id": f"r{index}"}).probability
                reporter.outcomes([{"request_id": f"r{index}", "click": 1}])
                start_time = time.monotonic()
                for client in (scorer, reporter):
                    wait_until(lambda: client.predict(row).probability > before + 0.01, 120)  # noqa: B023
                seconds.append(time.monotonic() - start_time)
    print(f"Seconds from a click to both replicas: {[round(each, 1) for each in seconds]}")
    checker.check_target("maximum seconds, including startup", max(seconds), maximum=10)


PARTS = {"accuracy": measure_accuracy, "throughput": measure_throughput, "latency": measure_latency}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Any of {', '.join(PARTS)}. Default: all.")
    target_checker = TargetChecker()
    for part in parser.parse_args().parts or PARTS:
        PARTS[part](target_checker)
    target_checker.exit()
