import time

import numpy as np
import pytest

from clickodds import Client, Predictor
from clickodds.artifacts.versions import get_origin
from clickodds_service.learning.runner import LearnerRunner
from clickodds_service.learning.status import read_learner_status
from clickodds_service.outcomes.messages import Stage
from clickodds_service.outcomes.stores.factory import open_outcome_store
from clickodds_service.repository.factory import open_model_storages
from clickodds_service.rollout.learning_state import set_pause_reason
from clickodds_service.rollout.version_selection import resolve_initial_rollout
from clickodds_service.settings import Settings
from tests.support.learning import JoinedStreamWriter, add_count_version, find_learners, read_counts
from tests.support.processes import TOKEN, Server, wait_until

ROW = {"campaign": "new", "site": "a"}


class LiveDriver:
    def __init__(self, directory):
        self.model_directory, self._directory = directory / "ctr", directory
        self.origin = add_count_version(self.model_directory)
        self._settings = Settings(models=[str(self.model_directory)], update_interval_seconds=1e-6)
        (self.storage,) = open_model_storages(self._settings, directory)
        resolve_initial_rollout(self.storage)
        self.store = open_outcome_store("ctr", self._settings)
        self.stream = JoinedStreamWriter(self.store, self.load_live_version().manifest)
        self.runner = self.start_runner()

    def start_runner(self):
        runner = LearnerRunner(self.storage, self._settings, self._directory)
        runner.send_heartbeat()
        return runner

    def restart_runner(self):
        self.runner.release_lease()
        self.runner = self.start_runner()

    def load_live_version(self):
        return Predictor.load(self.model_directory / self.storage.rollouts.read_rollout().live)

    def activate_version(self, version):
        self.storage.rollouts.update_rollout(lambda stored: stored.with_live_version(version))

    def add_rows(self, row_count, click_count, *stages):
        clicks = np.arange(row_count) < click_count
        return self.stream.add_rows([ROW] * row_count, clicks, *([stages] if stages else []))

    def learn_events(self):
        """Return the live version's negatives and positives."""
        for _ in range(2):
            assert self.runner.run_step(), self.runner.status
        return read_counts(self.load_live_version(), [ROW]).ravel().round(2).tolist()


@pytest.fixture
def driver(tmp_path):
    return LiveDriver(tmp_path)


def test_impressions_wait_for_a_click_and_each_label_counts_once(driver):
    release_stages = driver.add_rows(50, 5, Stage.SHOWN)
    assert driver.learn_events() == [0, 0]
    assert driver.runner.status.state == "waiting" and driver.runner.status.lag_seconds > 0
    release_stages(Stage.POSITIVE)
    assert driver.learn_events() == [45, 5]
    release_stages(Stage.MATURE)
    driver.add_rows(10, 1, Stage.SHOWN, Stage.LATE_POSITIVE)
    assert driver.learn_events() == [54, 6]
    assert driver.runner.status.events["learned"] == 66


def test_restart_after_a_publish_without_a_saved_position_repeats_nothing(driver):
    driver.add_rows(50, 5)
    driver.learn_events()
    driver.store.swap_value("learner-position", None, b"")
    driver.add_rows(10, 1)
    standby = driver.start_runner()
    assert standby.run_step() and standby.status.version == ""
    driver.restart_runner()
    assert driver.learn_events() == [54, 6]


@pytest.mark.parametrize(("has_time", "expected"), [(True, [27, 3]), (False, [9, 1])])
def test_retrained_version_learns_only_what_follows_its_training_log(driver, has_time, expected):
    driver.add_rows(50, 5)
    latest_time = int(1000 * time.time()) + 1
    time.sleep(0.005)
    driver.add_rows(20, 2)
    driver.learn_events()
    version = add_count_version(
        driver.model_directory, latest_time=latest_time if has_time else None
    )
    driver.activate_version(version)
    driver.add_rows(10, 1)
    assert driver.learn_events() == expected
    assert get_origin(driver.runner.status.version) == version


def test_rolled_back_events_are_not_learned_again(driver):
    driver.add_rows(50, 5)
    driver.learn_events()
    set_pause_reason(driver.storage.rollouts, "rollback")
    driver.activate_version(driver.origin)
    driver.add_rows(10, 1)
    assert driver.learn_events() == [0, 0]
    set_pause_reason(driver.storage.rollouts, None)
    assert driver.learn_events() == [9, 1]


def test_missing_clicks_pause_learning_once_their_label_window_has_closed(driver):
    release_earlier = driver.add_rows(100, 10, Stage.SHOWN, Stage.POSITIVE)
    driver.learn_events()
    release_stages = driver.add_rows(1000, 0, Stage.SHOWN)
    release_earlier(Stage.MATURE)
    assert driver.learn_events() == [90, 10] and driver.runner.status.state == "waiting"
    release_stages(Stage.MATURE)
    driver.learn_events()
    driver.runner.send_heartbeat()
    status = read_learner_status(driver.store)
    assert status.state == "paused" and "'click' labels stopped arriving" in status.reason
    assert status.events["skipped"] == 1000
    set_pause_reason(driver.storage.rollouts, None)
    driver.add_rows(10, 1)
    assert driver.learn_events() == [99, 11]


def test_row_that_the_version_cannot_encode_is_counted_and_skipped(driver):
    driver.stream.add_rows([ROW, ROW | {"site": "1.23457E+17"}, ROW], [1, 0, 0])
    assert driver.learn_events() == [1, 1] and driver.runner.status.events["invalid"] == 1


def test_serve_learns_a_click_and_restarts_a_killed_learner(tmp_path):
    add_count_version(tmp_path / "ctr")
    with (
        Server(tmp_path / "ctr", "--learn", update_interval_seconds=0.1) as server,
        Client(server.url, token=TOKEN) as client,
    ):
        before = client.predict(ROW | {"request_id": "r1"}).probability
        client.outcomes([{"request_id": "r1", "click": 1}])
        wait_until(lambda: client.predict(ROW).probability > before, 120)
        wait_until(lambda: server.get_metric("learner_events_total", result="learned") == 2)
        assert server.get("/v1/models/ctr/overview").json()["learner"]["state"] == "learning"

        (killed,) = find_learners(server)
        killed.kill()
        (restarted,) = wait_until(lambda: set(find_learners(server)) - {killed})
    assert not restarted.is_running()
