"""A two-worker replica that serves requests while deltas are published."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from clickodds import Predictor
from clickodds.artifacts.bundle import NETWORK_FILE, RANKING_FILE
from clickodds.artifacts.versions import get_origin
from clickodds_service.repository.factory import create_local_storage
from clickodds_service.rollout.delta_publisher import (
    DeltaPublisher,
    LearningPausedError,
    StaleParentError,
)
from tests.support.processes import ADMIN_HEADERS, Server, wait_until
from tests.support.random_model import add_version, generate_rows
from tests.support.random_updates import RandomLearner

ROWS = generate_rows(1100, seed=5)  # Three chunks, between which a delta can become live.


@contextmanager
def repeat_in_background(function):
    """Yield the list of `function`'s results, which grows until the block exits."""
    results, stop_event = [], threading.Event()

    def call_repeatedly():
        while not stop_event.wait(0.03):
            results.append(function())

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(call_repeatedly)
        try:
            yield results
        finally:
            stop_event.set()
        future.result()


def test_replica_serves_deltas_through_canary_retrain_and_rollback(tmp_path):
    directory = tmp_path / "ctr"
    origin = add_version(directory)
    storage = create_local_storage("ctr", directory, directory / ".service")
    publisher, expected = DeltaPublisher(storage, tmp_path, max_chain_length=8), {}

    def publish_update(**options):
        version = publisher.publish_update(learner.generate_update(100, **options)).version
        expected[version] = Predictor.load(directory / version).predict(ROWS)
        return version

    def wait_until_served(version):
        wait_until(
            lambda: {status.serving.live for status in storage.workers.list_workers()} == {version}
        )

    def score_rows():
        return server.post("/v1/predict/batch", json={"rows": ROWS}).raise_for_status().json()

    with Server(directory, workers=2) as server:
        learner = RandomLearner(publisher.open_live_bundle(), seed=len(expected))
        retrained = add_version(directory, seed=1)
        for version in (origin, retrained):
            expected[version] = Predictor.load(directory / version).predict(ROWS)
        graphs = {
            name: (directory / retrained / name).read_bytes()
            for name in (NETWORK_FILE, RANKING_FILE)
        }
        with repeat_in_background(score_rows) as responses:
            with repeat_in_background(publish_update):
                server.post_admin("shadow", version=origin).raise_for_status()
                server.post_admin("canary", version=retrained, share=0.1).raise_for_status()
                wait_until(lambda: len({response["version"] for response in responses}) > 6)
            kept = publish_update(files=graphs)
            wait_until_served(latest := publish_update())
        response = server.post_admin("shadow", version=kept)
        assert (response.status_code, "share its metrics" in response.text) == (409, True)
        for response in [*responses, score_rows()]:
            actual = response["probabilities"]
            np.testing.assert_allclose(actual, expected[response["version"]], atol=1e-6)
        rollout = storage.rollouts.read_rollout()
        assert (rollout.canary.version, rollout.shadow) == (retrained, origin)
        metrics_text = server.get("/metrics").text
        assert f"{origin}-d" not in metrics_text
        scored_count = sum(response["version"].startswith(f"{origin}-d") for response in responses)
        counted = server.get_metric("probability_count", version=f"{origin}+deltas")
        assert counted // len(ROWS) in (scored_count, scored_count + 1)

        assert server.post_admin("rollback", version=f"{latest[:-8]}00000000").status_code == 404
        publisher.check_can_publish()
        assert server.post_admin("rollback", version=kept).json()["version"] == kept
        [status] = server.get("/admin/status", headers=ADMIN_HEADERS).json()
        assert "rolled back" in status["learning"]["pause_reason"]
        with pytest.raises(LearningPausedError, match="rolled back"):
            publish_update()
        server.post_admin("learning/resume").raise_for_status()
        with pytest.raises(StaleParentError):
            publish_update()
        learner = RandomLearner(publisher.open_live_bundle(), seed=len(expected))
        wait_until_served(resumed := publish_update())
        assert resumed > latest

        assert server.post_admin("reload").json()["version"] == retrained
        learner = RandomLearner(publisher.open_live_bundle(), seed=len(expected))
        wait_until_served(version := publish_update())
        assert get_origin(version) == retrained
        assert server.post_admin("rollback").json()["version"] == resumed
        np.testing.assert_allclose(score_rows()["probabilities"], expected[resumed], atol=1e-6)
