"""Online learning under crashes. The model predicts from exact counts, so each event is audited."""

import os
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import numpy as np
import psutil

from clickodds import Predictor
from clickodds.errors import BundleError
from tests.support.learning import BASE_RATE, add_count_version, find_learners, read_counts
from tests.support.processes import ADMIN_HEADERS, Redis, Server, wait_until

ROWS = [{"campaign": f"c{index}", "site": "a"} for index in range(40)]
_FAULT_ROUNDS, _DELTA_COUNT, _TIMEOUT_SECONDS = 3, 1000, 480
_SETTINGS = {"update_interval_seconds": 0.02, "label_window_seconds": 0.5}
_RETENTION = {
    "attribution_window_seconds": 30,
    "outcome_wait_seconds": 30,
}  # So that the streams stop growing.


class OutcomeTraffic(threading.Thread):
    """Scores rows on one replica, and retries their outcomes on another until acknowledged."""

    def __init__(self, replicas, model_directory):
        super().__init__(daemon=True)
        self._replicas, self._model_directory = replicas, model_directory
        self._deadline, self._scores = time.monotonic() + _TIMEOUT_SECONDS, ("", None)
        self.is_stopped, self.counts = False, Counter()
        self.acknowledged = np.zeros((len(ROWS), 2))

    def run(self):
        while not self.is_stopped and time.monotonic() < self._deadline:
            self.counts["batches"] += 1
            if response := self._post_json("predict/batch", {"rows": ROWS}):
                self._verify_scores(response)
            clicks = np.random.default_rng(self.counts["batches"]).random(len(ROWS)) < BASE_RATE
            # With their fields: a killed worker loses scored rows that it has not yet written.
            outcomes = [
                {"request_id": f"{self.counts['batches']}-{index}", "fields": row, "click": click}
                for index, (row, click) in enumerate(zip(ROWS, clicks.tolist(), strict=True))
            ]
            while not self._post_json("outcomes", {"outcomes": outcomes}):
                if time.monotonic() > self._deadline:
                    return
                time.sleep(0.1)
            self.acknowledged += np.column_stack([~clicks, clicks])
            time.sleep(0.03)

    def _post_json(self, route, body):
        with suppress(httpx.TransportError):
            replica = random.choice(self._replicas)
            response = replica.post(f"/v1/{route}", json=body, headers=ADMIN_HEADERS)
            self.counts["errors"] += response.status_code not in (200, 503)
            return response.json() if response.is_success else None

    def _verify_scores(self, response):
        if (version := response["version"]) != self._scores[0]:
            try:
                self._scores = (
                    version,
                    Predictor.load(self._model_directory / version).predict(ROWS),
                )
            except BundleError:  # It was pruned.
                return
        self.counts["verified"] += 1
        self.counts["incorrect"] += not np.allclose(
            response["probabilities"], self._scores[1], 0, 1e-6
        )


def _restart_redis(redis):
    redis.process.kill()
    redis.process.wait()
    redis.start()


def _measure_usage(replicas, redis, model_directory):
    parents = [psutil.Process(server.process.pid) for server in replicas]
    processes = [each for parent in parents for each in (parent, *parent.children(recursive=True))]
    return {
        "process memory": sum(process.memory_full_info().pss for process in processes),
        "Redis memory": redis.client.info()["used_memory"],
        "versions on disk": len(list(model_directory.glob("2*"))),
    }


def run_learning():
    """Random kills of the learner, a worker and Redis, then 1,000 delta versions."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()), "ctr")
        add_count_version(directory)
        redis = stack.enter_context(Redis("--appendonly", "yes"))
        options = _SETTINGS | _RETENTION
        first = stack.enter_context(Server(directory, "--redis", redis.url, "--learn", **options))
        second = stack.enter_context(Server("--redis", redis.url, workers=2, **options))
        traffic = OutcomeTraffic([first, second], directory)
        traffic.start()
        stack.callback(traffic.join)
        stack.callback(setattr, traffic, "is_stopped", True)

        def wait_for_deltas(count):
            end = first.get_metric("delta_sequence") + count
            wait_until(lambda: time.sleep(0.2) or first.get_metric("delta_sequence") >= end, 240)

        faults = [
            lambda: find_learners(first)[0].kill(),
            lambda: os.kill(random.choice(list(second.get_worker_pids())), signal.SIGKILL),
            lambda: _restart_redis(redis),
        ]
        for inject_fault in random.sample(faults * _FAULT_ROUNDS, len(faults) * _FAULT_ROUNDS):
            wait_for_deltas(3)
            time.sleep(random.random())
            inject_fault()
        usages = []
        for _ in range(20):  # The number of retained versions oscillates with each snapshot.
            wait_for_deltas(_DELTA_COUNT // 20)
            usages.append(_measure_usage([first, second], redis, directory))
        traffic.is_stopped = True
        traffic.join()
        time.sleep(5)
        live = Predictor.load(directory / first.get("/v1/model").json()["version"])
        errors = read_counts(live, ROWS)[:, :, 0].round() - traffic.acknowledged
    total, counts = int(traffic.acknowledged.sum()), traffic.counts
    yield f"outcomes lost or counted twice, of {total:,}", np.abs(errors).sum(), 0
    yield f"incorrect responses, of {counts['verified']:,}", counts["incorrect"], 0
    yield "errors other than a 503", counts["errors"], 0
    for name in usages[0]:
        before, after = (max(each[name] for each in half) for half in (usages[:10], usages[10:]))
        yield f"{name}, last / first 500 deltas ({after:,} / {before:,})", after / before, 1.25
