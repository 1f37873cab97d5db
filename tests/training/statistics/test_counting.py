import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clickodds_training.statistics.counting import CountTable, HoldoutCounter, Observations

ROW_COUNT, TRAIN_COUNT, ID_COUNT = 300, 240, 12


def generate_rows(seed, has_time):
    rng = np.random.default_rng(seed)
    ids = rng.integers(1, ID_COUNT, (ROW_COUNT, 1), np.int32)
    labels = (rng.random((ROW_COUNT, 1)) < 0.3).astype(np.float32)
    ages = np.r_[rng.integers(10, 40, TRAIN_COUNT), rng.integers(10, size=60)].astype(float)
    weights = rng.integers(1, 4, ROW_COUNT).astype(np.float32)
    return ids, Observations(labels, weights, ages if has_time else None, negative_rate=0.5)


def compute_counts(ids, rows, half_life=None):
    table = CountTable(np.zeros((ID_COUNT, 2, 1)), first_value_id=1)
    counter = HoldoutCounter(rows, TRAIN_COUNT, half_life)
    return counter.compute_counts(table, ids, np.arange(2))[:, :, 0, 0]


@settings(max_examples=15)
@given(seed=st.integers(0, 99), row=st.integers(0, ROW_COUNT - 1), has_time=st.booleans())
def test_counts_of_a_row_do_not_depend_on_its_label(seed, row, has_time):
    ids, rows = generate_rows(seed, has_time)
    before = compute_counts(ids, rows)
    rows.labels[row] = 1 - rows.labels[row]
    after = compute_counts(ids, rows)
    np.testing.assert_allclose(after[row], before[row], atol=1e-4)
    if row >= TRAIN_COUNT:
        np.testing.assert_array_equal(after, before)


@pytest.mark.parametrize("half_life", [None, 8.0])
def test_timed_rows_count_earlier_rows_with_decay_and_without_sampling(half_life):
    ids, rows = generate_rows(0, has_time=True)
    rows.ages[:TRAIN_COUNT] = 10 + np.arange(TRAIN_COUNT) % 20
    ages, labels = rows.ages[:TRAIN_COUNT], rows.labels[:TRAIN_COUNT, 0]
    expected = []
    for value_id, age in zip(ids[:, 0], rows.ages, strict=True):
        decay = 0.5 ** ((ages - max(age, 10)) / half_life) if half_life else 1
        weights = (
            (ids[:TRAIN_COUNT, 0] == value_id) * (ages > age) * decay * rows.weights[:TRAIN_COUNT]
        )
        expected.append([2 * weights @ (1 - labels), weights @ labels])
    np.testing.assert_allclose(compute_counts(ids, rows, half_life), expected, rtol=1e-5, atol=1e-5)
