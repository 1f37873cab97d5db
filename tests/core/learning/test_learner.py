import numpy as np
import pytest

from clickodds import Predictor
from clickodds.artifacts.bundle import Bundle
from clickodds.learning.calibration import MAX_SHIFT
from clickodds.learning.delta_writer import DeltaWriter
from clickodds.learning.events import (
    FinalLabels,
    LabelEvents,
    compute_increments,
    condition_increments,
)
from clickodds.learning.guard import RateAnomalyError
from clickodds.learning.learner import OnlineLearner
from clickodds.learning.state import LearnerOptions
from tests.support.learning import BASE_RATE, add_count_version, read_counts
from tests.support.random_model import add_version, generate_rows


def build_rows(campaigns):
    return [{"campaign": f"c{campaign}", "site": "a"} for campaign in campaigns]


class LearnerDriver:
    def __init__(self, directory, **options):
        self._directory, self._row_count = directory, 0
        self.learner = OnlineLearner(Bundle.open(directory), LearnerOptions(**options))
        self._writer = DeltaWriter(Bundle.open(directory))

    def learn_rows(self, rows, labels, seconds=60):
        labels = np.asarray(labels, np.float32).reshape(len(rows), -1)
        sequences, scorer = self._row_count + np.arange(len(rows)), self.learner.scorer
        self._row_count += len(rows)
        increments = compute_increments(labels, np.ones((len(rows), 1)))
        raw_batch = scorer.encoder.read_table({name: [r[name] for r in rows] for name in rows[0]})
        events = LabelEvents.encode_rows(scorer, raw_batch, sequences, increments)
        return self.learner.learn_events(events, FinalLabels(sequences, labels), seconds)

    def publish_update(self):
        self._writer.write_version(self._directory, self.learner.take_update())
        return Predictor.load(self._directory)


def test_published_counts_equal_the_labels_of_each_target(tmp_path):
    add_count_version(tmp_path, labels=("click", "like"))
    driver, random, expected = LearnerDriver(tmp_path), np.random.default_rng(0), 0
    for _ in range(4):
        campaigns, labels = random.integers(30, size=500), 1.0 * (random.random((500, 2)) < 0.1)
        labels[::7, 1] = np.nan
        assert driver.learn_rows(build_rows(campaigns), labels)
        outcomes = np.stack([labels == 0, labels == 1], axis=1)
        expected += np.array([outcomes[campaigns == index].sum(axis=0) for index in range(30)])
        counts = read_counts(driver.publish_update(), build_rows(range(30)))
        np.testing.assert_allclose(counts, expected, atol=1e-3)


def test_funnel_counts_are_conditional_for_whole_rows_and_for_separate_events():
    labels = np.array([[0, 0], [1, 0], [1, 1], [1, np.nan]], np.float32)
    conditional = condition_increments(compute_increments(labels, np.ones((4, 1))))
    assert conditional[:, :, 1].tolist() == [[0, 0], [1, 0], [0, 1], [0, 0]]
    shown_click_conversion = np.array([[[1, 1], [0, 0]], [[-1, 0], [1, 0]], [[0, -1], [0, 1.0]]])
    assert (condition_increments(shown_click_conversion).sum(axis=0) == conditional[2]).all()


def test_idle_values_expire_and_the_table_stays_bounded(tmp_path):
    add_count_version(tmp_path)
    driver = LearnerDriver(tmp_path, max_learned_values=100)
    for step in range(12):
        repeated, single = [*range(30 * step, 30 * step + 30)] * 2, [f"{step}-{i}" for i in "abc"]
        driver.learn_rows(build_rows(["steady", *repeated, *single]), np.arange(64) % 10 == 1)
        predictor = driver.publish_update()
        assert predictor.manifest.table.rows <= 3 + 100
    totals = read_counts(predictor, build_rows(["steady", 359, 0, "0-a", "11-a"])).sum(axis=(1, 2))
    np.testing.assert_allclose(totals, [12, 2, 0, 0, 0], atol=1e-3)


def test_counts_halve_in_one_half_life_of_short_updates(tmp_path):
    add_count_version(tmp_path, half_life=640)
    driver = LearnerDriver(tmp_path)
    driver.learn_rows(build_rows([0] * 100), np.arange(100) < 10, seconds=0)
    for _ in range(64):
        driver.learn_rows(build_rows([1]), [0], seconds=10)
    counts = read_counts(driver.publish_update(), build_rows([0]))
    np.testing.assert_allclose(counts.ravel(), [45, 5], rtol=1e-4)


def test_update_that_is_worse_on_held_out_rows_changes_no_score(tmp_path):
    add_count_version(tmp_path, sign=-1)
    driver, campaigns = LearnerDriver(tmp_path), np.arange(4000) % 2
    assert not driver.learn_rows(build_rows(campaigns), np.arange(4000) % 10 < 2 * campaigns)
    scores = driver.publish_update().predict(build_rows([0, 1]))
    np.testing.assert_allclose(scores, BASE_RATE, atol=1e-6)


@pytest.mark.parametrize(("rate", "message"), [(0, "stopped arriving"), (0.8, "far above")])
def test_implausible_rate_stops_learning_before_scores_move(tmp_path, rate, message):
    add_count_version(tmp_path)
    driver, random = LearnerDriver(tmp_path), np.random.default_rng(0)
    rows = build_rows(np.arange(100) % 5)
    for _ in range(100):
        assert driver.learn_rows(rows, random.random(100) < BASE_RATE)
    with pytest.raises(RateAnomalyError, match=message):
        for _ in range(10):
            driver.learn_rows(rows, random.random(100) < rate)
    ratios = driver.publish_update().predict(rows) / BASE_RATE
    assert ratios.min() > 0.7 and ratios.max() < 2


def test_outage_is_detected_although_small_updates_keep_lowering_the_prediction(tmp_path):
    add_count_version(tmp_path)
    driver = LearnerDriver(tmp_path)
    with pytest.raises(RateAnomalyError):
        for _ in range(45):
            driver.learn_rows(build_rows([0] * 10), np.zeros(10))


def test_secondary_target_without_positives_is_frozen_while_the_primary_learns(tmp_path):
    add_count_version(tmp_path, labels=("click", "like"))
    driver, rows = LearnerDriver(tmp_path), build_rows([0] * 1000)
    assert driver.learn_rows(rows, np.column_stack([np.arange(1000) % 5 == 0, np.zeros(1000)]))
    assert "'like'" in driver.learner.skipped_labels[0]
    scores = driver.publish_update().predict_targets(rows[:1])
    assert scores["click"] > 0.18 and scores["like"] == pytest.approx(BASE_RATE)


def test_calibration_follows_the_rate_in_both_graphs_and_survives_a_restart(tmp_path):
    add_version(tmp_path)
    rows, random = generate_rows(2000), np.random.default_rng(0)
    original = Predictor.load(tmp_path).predict(rows)
    rates = original / (original + (1 - original) * np.exp(0.7))
    for _ in range(2):
        driver = LearnerDriver(tmp_path)
        for _ in range(4):
            driver.learn_rows(rows, random.random(2000) < rates)
        predictor = driver.publish_update()  # Loading it compares the ranking graph too.
    shift, scores = predictor.manifest.calibration.shift, predictor.predict(rows)
    assert shift == pytest.approx(-0.7, abs=0.1) and abs(shift) < MAX_SHIFT
    assert "ranking.onnx" in predictor.manifest.files
    odds_ratios = scores / (1 - scores) * (1 - original) / original
    np.testing.assert_allclose(odds_ratios, np.exp(shift), rtol=1e-3)
