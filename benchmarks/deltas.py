"""Delta versions of a synthetic model: size, apply time, propagation and long-run resource use.

python -m benchmarks.deltas [apply] [propagation] [flatness] [--values N] [--deltas N]
"""

import argparse
import os
import statistics
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks.target_checker import TargetChecker
from benchmarks.timing import measure_seconds
from clickodds.artifacts.versions import find_bundle
from clickodds_service.redis.connection import RedisConnection
from clickodds_service.redis.model_registry import RedisModelRegistry
from clickodds_service.repository.factory import create_mirrored_storage, create_redis_storage
from clickodds_service.rollout.delta_publisher import DeltaPublisher
from clickodds_service.rollout.reconciler import RolloutReconciler
from clickodds_service.settings import Settings
from tests.support.processes import Redis, Server, wait_until
from tests.support.publishing import publish_model
from tests.support.random_model import add_version, generate_rows
from tests.support.random_updates import RandomLearner

EMBEDDING_DIM = 11  # As in the paper's FNN.
CACHE_BYTES = Settings().cache_bytes
ROWS = generate_rows(100)


class LearningModel:
    """A model in a directory and in Redis, with a publisher of random updates."""

    def __init__(self, directory, redis, connection, value_count):
        self.directory, self.redis, self.value_count = directory, redis, value_count
        self.model_directory = directory / "ctr"
        origin = add_version(
            self.model_directory, extra_value_count=value_count, embedding_dim=EMBEDDING_DIM
        )
        self.bundle_bytes = measure_disk_bytes(self.model_directory / origin)
        publish_model(self.model_directory, redis.url)
        self.registry = RedisModelRegistry(connection, "ctr", directory)
        self.storage = create_mirrored_storage(
            self.registry, self.model_directory, directory / "state", CACHE_BYTES
        )
        self.publisher = DeltaPublisher(self.storage, directory)
        self._learner = RandomLearner(self.publisher.open_live_bundle())

    def generate_update(self):
        """Touch 1% of the rows, chosen uniformly. A tenth of them get a new key."""
        replaced_count = self.value_count // 1000
        return self._learner.generate_update(9 * replaced_count, replaced_count, replaced_count)

    def wait_until_served(self, version):
        list_workers = self.storage.workers.list_workers
        wait_until(lambda: {status.serving.live for status in list_workers()} == {version})

    @contextmanager
    def start_replicas(self):
        """One replica reads the directory. The other reads Redis and caches part of the table."""
        cache_bytes = EMBEDDING_DIM * self.value_count
        with (
            Server(self.model_directory, redis=self.redis.url, workers=2) as mirrored,
            Server(redis=self.redis.url, cache_bytes=cache_bytes) as redis_only,
        ):
            yield mirrored, redis_only


@contextmanager
def create_model(value_count):
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = stack.enter_context(Redis())
        connection = stack.enter_context(closing(RedisConnection(redis.url)))
        yield LearningModel(directory, redis, connection, value_count)


def measure_disk_bytes(*directories):
    """Count a hard-linked file once. Files that are deleted during the walk are skipped."""
    sizes_by_inode = {}
    for directory in directories:
        for parent, _, names in os.walk(directory):
            for name in names:
                with suppress(FileNotFoundError):
                    status = Path(parent, name).stat()
                    sizes_by_inode[status.st_ino] = status.st_size
    return sum(sizes_by_inode.values())


def measure_memory_bytes(servers):
    processes = [psutil.Process(server.process.pid) for server in servers]
    processes += [child for process in processes for child in process.children(recursive=True)]
    return sum(process.memory_full_info().pss for process in processes)


def run_apply(checker, options):
    with create_model(options.values) as model:
        storages = {
            "directory": model.storage,
            "Redis": create_redis_storage(model.registry, CACHE_BYTES),
            "Redis, partial cache": create_redis_storage(
                model.registry, EMBEDDING_DIM * options.values
            ),
        }
        reconcilers = {
            name: RolloutReconciler(storage, Settings(), model.directory / name)
            for name, storage in storages.items()
        }
        durations = {name: [] for name in (*reconcilers, "publishing")}
        for reconciler in reconcilers.values():
            reconciler.reconcile()
        for _ in range(15):
            publish_update = partial(model.publisher.publish_update, model.generate_update())
            durations["publishing"].append(measure_seconds(publish_update))
            for name, reconciler in reconcilers.items():
                durations[name].append(measure_seconds(reconciler.reconcile))
        version_directory = find_bundle(model.model_directory)
        fraction = measure_disk_bytes(version_directory) / model.bundle_bytes
        checker.check_target("delta size / bundle size", fraction, maximum=0.03)
        print(f"  publishing: {1000 * statistics.median(durations.pop('publishing')):.0f} ms")
        for name, seconds in durations.items():
            assert reconcilers[name].engine.deployment.live.version == version_directory.name
            median_ms = 1000 * statistics.median(seconds)
            checker.check_target(f"median ms to apply from {name}", median_ms, maximum=100)


def run_propagation(checker, options):
    with create_model(options.values) as model, model.start_replicas():
        model.publisher = DeltaPublisher(model.storage, model.directory, max_chain_length=10)
        model.publisher.open_live_bundle()
        durations = []
        for _ in range(20):
            update, start_time = model.generate_update(), time.perf_counter()
            model.wait_until_served(model.publisher.publish_update(update).version)
            durations.append(time.perf_counter() - start_time)
        print(f"  median: {statistics.median(durations):.2f} s")
        name = "maximum seconds from publishing to every worker, including snapshots"
        checker.check_target(name, max(durations), maximum=5)


def run_flatness(checker, options):
    with create_model(options.flatness_values) as model, model.start_replicas() as servers:
        measurements = {
            "model directory": lambda: measure_disk_bytes(model.model_directory),
            "runtime directories": lambda: measure_disk_bytes(*(s.directory for s in servers)),
            "Redis": lambda: model.redis.client.info("memory")["used_memory"],
            "replica memory": lambda: measure_memory_bytes(servers),
            "publisher memory": lambda: psutil.Process().memory_info().rss,
        }
        samples = {name: [] for name in measurements}
        for step in range(1, options.deltas + 1):
            version = model.publisher.publish_update(model.generate_update()).version
            time.sleep(options.interval)
            if step % 20 == 0:
                model.wait_until_served(version)
                for server in servers:
                    server.post("/v1/predict/batch", json={"rows": ROWS}).raise_for_status()
                for name, measure_bytes in measurements.items():
                    samples[name].append(measure_bytes())
        # Usage rises and falls with each snapshot, so compare peaks after the first fifth.
        for name, values in samples.items():
            first_index, last_index = len(values) // 5, 3 * len(values) // 5
            earlier, later = max(values[first_index:last_index]), max(values[last_index:])
            description = f"{name}: peak of {later / 2**20:.0f} MiB / earlier peak"
            checker.check_target(description, later / earlier, maximum=1.1)


def main():
    benchmarks = {"apply": run_apply, "propagation": run_propagation, "flatness": run_flatness}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(benchmarks))
    parser.add_argument("--values", type=int, default=1_000_000)
    parser.add_argument("--flatness-values", type=int, default=100_000)
    parser.add_argument("--deltas", type=int, default=1000)
    parser.add_argument("--interval", type=float, default=0.02, help="Seconds between deltas.")
    options, checker = parser.parse_args(), TargetChecker()
    for name in options.names or benchmarks:
        print(name, flush=True)
        benchmarks[name](checker, options)
    checker.exit()


if __name__ == "__main__":
    main()
