"""The chaos scenarios. Each yields tuples of a metric name, its value and its allowed maximum."""

import os
import shutil
import signal
import time
from itertools import cycle, pairwise

import httpx
import numpy as np

from benchmarks.chaos.fleet import MIRRORED, REDIS_ONLY, start_fleet
from benchmarks.chaos.learning import run_learning
from benchmarks.chaos.traffic import CORRECT, FAILED, INCORRECT, REJECTED
from tests.support.processes import wait_until
from tests.support.random_model import add_version

SMALL_MODEL = {"vocabulary_size": 50_000, "cache_bytes": 220_000}  # Caches a tenth of the table.
MAX_RECOVERY_SECONDS = 5
_OUTAGE_SECONDS = 2
_STABILIZATION_SECONDS = 1.5
_REPLICA_NAMES = {MIRRORED: "mirrored replica", REDIS_ONLY: "Redis-only replica"}


def _count_outcomes(responses, *outcomes):
    return int(np.isin(responses["outcome"], outcomes).sum())


def _check_no_errors(name, responses):
    if not len(responses):
        raise RuntimeError(f"{name}: no request completed")
    incorrect_count = _count_outcomes(responses, INCORRECT)
    yield f"{name}: incorrect responses of {len(responses):,}", incorrect_count, 0
    yield f"{name}: failed or rejected requests", _count_outcomes(responses, FAILED, REJECTED), 0


def run_reloads():
    """100 reloads and rollbacks, sent to either replica."""
    with start_fleet(version_count=8, **SMALL_MODEL) as fleet:
        start_time, updates, memory_by_step = time.monotonic(), [], {}
        versions = cycle(fleet.versions)
        for step in range(1, 101):
            request_time = time.monotonic()
            if step % 3:
                live_version = fleet.update_rollout(MIRRORED, "reload", version=next(versions))
            else:
                live_version = fleet.update_rollout(step % 2, "rollback")
            updates.append((request_time, time.monotonic(), live_version))
            time.sleep(0.03)
            if step in (28, 100):  # The same position in the cycle of versions.
                time.sleep(_STABILIZATION_SECONDS)
                memory_by_step[step] = fleet.measure_memory()
    yield from _check_no_errors("100 updates", fleet.traffic.get_responses(start_time))
    stale_count = 0
    for (_, completion_time, live_version), (next_request_time, _, _) in pairwise(updates):
        responses = fleet.traffic.get_responses(completion_time, next_request_time)
        responses = responses[responses["send_time"] + responses["latency"] < next_request_time]
        stale_count += int((responses["version"] != fleet.versions.index(live_version)).sum())
    yield "100 updates: stale responses after an update completed", stale_count, 0
    for name, initial in memory_by_step[28].items():
        final = memory_by_step[100][name]
        yield (
            f"{name}, update 100 / update 28 ({final:.0f} / {initial:.0f} MB)",
            final / initial,
            1.05,
        )


def _measure_recovery(fleet, start_time):
    """Return the seconds from `start_time` to the end of the last unsuccessful request."""
    while True:
        time.sleep(0.25)
        responses = fleet.traffic.get_responses(start_time)
        errors = responses[responses["outcome"] != CORRECT]
        last_error_time = (errors["send_time"] + errors["latency"]).max(initial=start_time)
        is_stable = time.monotonic() - last_error_time > _STABILIZATION_SECONDS
        if is_stable or last_error_time - start_time > 4 * MAX_RECOVERY_SECONDS:
            return last_error_time - start_time


def _kill_worker(server):
    """Return the seconds until a replacement worker is serving."""
    old_pids, kill_time = server.get_worker_pids(), time.monotonic()
    os.kill(min(old_pids), signal.SIGKILL)
    wait_until(
        lambda: time.sleep(0.1) or server.get_worker_pids() - old_pids, 60, [httpx.HTTPError]
    )
    return time.monotonic() - kill_time


def _stop_redis(redis):
    redis.stop()
    time.sleep(_OUTAGE_SECONDS)
    redis.start()


def _pause_redis(redis):
    redis.process.send_signal(signal.SIGSTOP)
    try:
        time.sleep(_OUTAGE_SECONDS)
    finally:
        redis.process.send_signal(signal.SIGCONT)


def _flush_redis(redis):
    redis.client.flushall()


def _restart_redis(redis):
    redis.process.kill()
    redis.process.wait()
    redis.start()


def _evict_keys(redis):
    redis.client.config_set("maxmemory-policy", "allkeys-random")
    redis.client.config_set("maxmemory", redis.client.info()["used_memory"] // 2)
    time.sleep(_OUTAGE_SECONDS)
    redis.client.config_set("maxmemory", 0)


def _corrupt_blocks(redis):
    for key in redis.client.keys("*:float32:*"):
        redis.client.set(key, redis.client.get(key)[::-1])


_REDIS_FAULTS = {
    "Redis stop": _stop_redis,
    "Redis pause": _pause_redis,
    "Redis flush": _flush_redis,
    "Redis restart": _restart_redis,
    "Redis eviction": _evict_keys,
    "Redis corruption": _corrupt_blocks,
}


def run_faults():
    """A killed worker on each replica, then each Redis fault."""
    with start_fleet(version_count=2, **SMALL_MODEL) as fleet:
        # Not the newest version, so that losing the rollout would be detected.
        fleet.update_rollout(MIRRORED, "reload", version=fleet.versions[0])
        start_time = time.monotonic()
        for replica, name in _REPLICA_NAMES.items():
            fault_time = time.monotonic()
            seconds = max(
                _kill_worker(fleet.replicas[replica]), _measure_recovery(fleet, fault_time)
            )
            yield f"killed worker, {name}: recovery seconds", seconds, MAX_RECOVERY_SECONDS
        for name, inject_fault in _REDIS_FAULTS.items():
            fault_time = time.monotonic()
            inject_fault(fleet.redis)
            seconds = _measure_recovery(fleet, time.monotonic())
            responses = fleet.traffic.get_responses(fault_time)
            rejected_count = _count_outcomes(responses, REJECTED)
            if not rejected_count:
                raise RuntimeError(f"{name}: the fault affected no request")
            yield (
                f"{name}: recovery seconds ({rejected_count:,} got 503)",
                seconds,
                MAX_RECOVERY_SECONDS,
            )
            error_count = _count_outcomes(responses, FAILED, INCORRECT)
            error_count += _count_outcomes(responses[responses["replica"] == MIRRORED], REJECTED)
            yield f"{name}: errors other than a 503 from the Redis-only replica", error_count, 0
            yield f"{name}: maximum latency in seconds", responses["latency"].max(), 0.5
    responses = fleet.traffic.get_responses(start_time)
    incorrect_count = _count_outcomes(responses, INCORRECT)
    yield f"all faults: incorrect responses of {len(responses):,}", incorrect_count, 0
    yield "all faults: responses from another version", int((responses["version"] > 0).sum()), 0


def _truncate_file(path, _):
    os.truncate(path, path.stat().st_size // 2)


def _modify_file(path, _):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 3)
        file.write(b"\x7f" * 64)


def _overwrite_file(path, other_bundle_directory):
    shutil.copyfile(other_bundle_directory / path.name, path)


def run_corruption():
    """Each file of the live bundle and of a new bundle is modified, overwritten and truncated."""
    with start_fleet(version_count=2, **SMALL_MODEL) as fleet:
        other_directory, live_directory = (fleet.model_directory / name for name in fleet.versions)
        start_time, statuses = time.monotonic(), []
        initial_pids = set.union(*(server.get_worker_pids() for server in fleet.replicas))
        for corrupt_file in (_modify_file, _overwrite_file, _truncate_file):
            for file_name in sorted(path.name for path in live_directory.iterdir()):
                new_directory = fleet.model_directory / add_version(fleet.model_directory)
                for path in (live_directory / file_name, new_directory / file_name):
                    path.chmod(0o644)
                    corrupt_file(path, other_directory)
                statuses.append(fleet.replicas[MIRRORED].post_admin("reload").status_code)
                time.sleep(0.1)
        time.sleep(_STABILIZATION_SECONDS)
        _flush_redis(fleet.redis)  # It must be repopulated although the source files are corrupt.
        flush_time = time.monotonic()
        recovery_seconds = _measure_recovery(fleet, flush_time)
        final_pids = set.union(*(server.get_worker_pids() for server in fleet.replicas))
        _kill_worker(fleet.replicas[MIRRORED])
        time.sleep(_STABILIZATION_SECONDS)
    responses = fleet.traffic.get_responses(start_time, flush_time - 0.5)
    yield from _check_no_errors("corrupt bundles", responses)
    accepted_count = sum(status != 409 for status in statuses)
    yield f"corrupt bundles: reloads not rejected, of {len(statuses)}", accepted_count, 0
    yield "corrupt bundles: crashed workers", len(initial_pids - final_pids), 0
    yield "then a flush: recovery seconds", recovery_seconds, MAX_RECOVERY_SECONDS
    incorrect_count = _count_outcomes(fleet.traffic.get_responses(flush_time - 0.5), INCORRECT)
    yield "then a flush and a killed worker: incorrect responses", incorrect_count, 0


def run_reload_latency():
    """Reloads of a model with a million values that is not yet cached or in Redis."""
    with start_fleet(vocabulary_size=1_000_000, version_count=5) as fleet:
        start_time, steady_windows, reload_windows = time.monotonic(), [], []
        for version in reversed(fleet.versions[:-1]):
            steady_start_time = time.monotonic()
            time.sleep(3)
            reload_start_time = time.monotonic()
            fleet.update_rollout(MIRRORED, "reload", version=version)
            time.sleep(0.3)  # Unloading the old version is part of a reload.
            steady_windows.append((steady_start_time, reload_start_time))
            reload_windows.append((reload_start_time, time.monotonic()))
    yield from _check_no_errors("large reloads", fleet.traffic.get_responses(start_time))
    reload_seconds = np.mean([end - start for start, end in reload_windows])
    for replica, name in _REPLICA_NAMES.items():
        steady_p99 = _compute_p99_milliseconds(fleet, replica, steady_windows)
        reload_p99 = _compute_p99_milliseconds(fleet, replica, reload_windows)
        detail = f"{reload_p99:.2f} / {steady_p99:.2f} ms, {reload_seconds:.1f} s per reload"
        yield f"p99 reload / steady, {name} ({detail})", reload_p99 / steady_p99, 2


def _compute_p99_milliseconds(fleet, replica, windows):
    responses = np.concatenate([fleet.traffic.get_responses(*window) for window in windows])
    return 1000 * np.quantile(responses["latency"][responses["replica"] == replica], 0.99)


SCENARIOS = {
    "reloads": run_reloads,
    "faults": run_faults,
    "damage": run_corruption,
    "latency": run_reload_latency,
    "learning": run_learning,
}
