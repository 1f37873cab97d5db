import pytest

from clickodds import Predictor
from tests.support.processes import Redis, Server
from tests.support.random_model import add_version
from tests.support.redis_deployments import start_cluster


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    """A model with one version. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("models") / "ctr"
    add_version(directory)
    return directory


@pytest.fixture(scope="session")
def predictor(model_directory):
    return Predictor.load(model_directory)


@pytest.fixture(scope="session")
def server(model_directory):
    """A shared server with default settings. Tests must not change its rollout state."""
    with Server(model_directory) as server:
        yield server


@pytest.fixture(scope="session")
def redis_process():
    with Redis() as process:
        yield process


@pytest.fixture
def redis_server(redis_process):
    """An empty Redis with no memory limit."""
    redis_process.client.flushall()
    redis_process.client.config_set("maxmemory", 0)
    return redis_process


@pytest.fixture(scope="session")
def cluster_processes():
    with start_cluster() as processes:
        yield processes


@pytest.fixture
def cluster_nodes(cluster_processes):
    """The nodes of an empty Redis cluster."""
    for node in cluster_processes:
        node.client.flushall()
    return cluster_processes
