"""Two replicas with two workers each on one Redis, under synthetic load."""

import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from benchmarks.chaos.traffic import LoadGenerator
from clickodds import Predictor
from clickodds.schema.fields import Field, Schema
from tests.support.processes import Redis, Server
from tests.support.random_model import add_version

FIELD_COUNT = 16
MIRRORED, REDIS_ONLY = range(2)
"""Replica indices. Only the mirrored replica has the model directory."""


@dataclass
class Fleet:
    model_directory: Path
    versions: list[str]
    """All versions in `model_directory`. The last is initially live."""
    redis: Redis
    replicas: list[Server]
    traffic: LoadGenerator

    def update_rollout(self, replica, action, **body):
        """Call an admin route of one replica and return the live version."""
        response = self.replicas[replica].post_admin(action, **body)
        return response.raise_for_status().json()["version"]

    def measure_memory(self):
        """Return the megabytes used by replica processes (PSS), bundle caches and Redis."""
        parents = [psutil.Process(server.process.pid) for server in self.replicas]
        processes = [process for parent in parents for process in (parent, *parent.children())]
        paths = [
            path for server in self.replicas for path in server.directory.glob("*/models/**/*")
        ]
        sizes = {
            "replica memory": sum(process.memory_full_info().pss for process in processes),
            "bundle cache size": sum(path.stat().st_size for path in paths),
            "Redis memory": self.redis.client.info()["used_memory"],
        }
        return {name: size / 1e6 for name, size in sizes.items()}


def _generate_rows(row_count):
    """Three fields have high cardinality, so that a small row cache has misses."""
    cardinalities = [8000, 8000, 4000, *[30] * (FIELD_COUNT - 3)]
    rows = np.random.default_rng(0).integers(cardinalities, size=(row_count, FIELD_COUNT)).tolist()
    return [{f"field{index}": f"v{value}" for index, value in enumerate(row)} for row in rows]


@contextmanager
def start_fleet(vocabulary_size, version_count, **redis_only_settings):
    """Serve FNNs with hidden layers of 300 and 100 units and about `vocabulary_size` values."""
    rows = _generate_rows(10_000)
    model_options = {
        "schema": Schema(fields=tuple(Field(name=f"field{index}") for index in range(FIELD_COUNT))),
        "rows": rows,
        "extra_value_count": vocabulary_size - 15_000,
        "embedding_dim": 11,
        "hidden": (300, 100),
    }
    with ExitStack() as stack:
        temporary_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        directory = temporary_directory / "ctr"
        versions = [add_version(directory, seed, **model_options) for seed in range(version_count)]
        expected_scores = {
            version: Predictor.load(directory / version).predict(rows).tolist()
            for version in versions
        }
        redis = stack.enter_context(Redis())
        replicas = [
            stack.enter_context(Server(directory, "--redis", redis.url, workers=2)),
            stack.enter_context(Server("--redis", redis.url, workers=2, **redis_only_settings)),
        ]
        ports = [replica.port for replica in replicas]
        traffic = stack.enter_context(
            LoadGenerator(temporary_directory, ports, rows, expected_scores)
        )
        time.sleep(0.5)
        yield Fleet(directory, versions, redis, replicas, traffic)
