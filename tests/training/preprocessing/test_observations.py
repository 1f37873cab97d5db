"""Grouped rows, and rows that the parent of a warm start has learned. All logs are synthetic."""

import json

import numpy as np
import polars as pl
import pytest

from clickodds.artifacts.bundle import SAMPLES_FILE
from clickodds_training.data import learned_rows
from clickodds_training.preprocessing.encoding import spill
from clickodds_training.preprocessing.observations import expansion
from tests.support.logs import build_dataset, create_random_bundle


def generate_log(row_count, seed, value_count=300, start_time=None):
    rng = np.random.default_rng(seed)
    columns = {name: rng.integers(value_count, size=row_count) for name in ("site", "ad", "user")}
    frame = pl.DataFrame(columns).select(
        pl.format(f"{name}{{}}", name).alias(name) for name in columns
    )
    frame = frame.with_columns(click=(rng.random(row_count) < 0.2).astype(int))
    if start_time is None:
        return frame
    return frame.with_columns(timestamp=1_700_000_000 + 60 * (start_time + np.arange(row_count)))


def group_rows(log):
    return log.group_by(log.columns, maintain_order=True).len("n")


def count_rows(dataset):
    return sum(dataset.preprocessing.rows.values())


def store_version(directory, dataset):
    bundle = create_random_bundle(directory, dataset)
    dataset.learned_rows.save(bundle.path)
    return bundle


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(spill, "_CHUNK_BYTES", 20_000)


@pytest.mark.parametrize("row_budget", [1_000_000, 1])
def test_grouped_rows_keep_counts_and_vocabulary_within_budget(row_budget, monkeypatch):
    monkeypatch.setattr(expansion, "MIN_ROW_BUDGET", row_budget)
    log = generate_log(20_000, 0, value_count=4)
    rare = pl.DataFrame({"site": "rare", "ad": "ad0", "user": "user0", "click": [0] * 12})
    log = pl.concat([log, rare])
    grouped = group_rows(log)
    dataset, expected = (
        build_dataset(grouped, weight="n", min_count=5),
        build_dataset(log, min_count=5),
    )
    summary = dataset.preprocessing
    assert count_rows(dataset) == len(log)
    assert sum(summary.clicks.values()) == log["click"].sum()
    assert summary.rows["validation"] == dataset.validation.weights.sum()
    assert summary.rows["validation"] / len(log) == pytest.approx(0.15, abs=0.01)
    assert set(dataset.vocabulary.get_hashes()) >= set(expected.vocabulary.get_hashes())
    row_count = len(dataset.train) + len(dataset.validation)
    assert row_count == len(log) if row_budget > 1 else row_count <= 6 * len(grouped)


@pytest.mark.parametrize("row_budget", [1_000_000, 1])
def test_splits_of_grouped_rows_are_independent(row_budget, monkeypatch):
    """Without a true effect, an ad's click rates in the two splits must be uncorrelated."""
    monkeypatch.setattr(expansion, "MIN_ROW_BUDGET", row_budget)
    log = generate_log(60_000, 1, value_count=1000).select("ad", "click")
    dataset = build_dataset(group_rows(log), weight="n", categorical="ad")
    residuals = [
        np.bincount(rows.ids[:, 0], rows.weights * (rows.labels - 0.2), len(dataset.id_counts))
        for rows in (dataset.train, dataset.validation)
    ]
    assert abs(np.corrcoef(*residuals)[0, 1]) < 0.1


def test_time_split_of_grouped_rows_counts_impressions():
    log = generate_log(1000, 2, value_count=5, start_time=0)
    dataset = build_dataset(log.with_columns(n=np.repeat([1, 20], [800, 200])), weight="n")
    assert dataset.split_by_time
    assert dataset.preprocessing.rows["validation"] == pytest.approx(0.15 * 4800, abs=20)


@pytest.mark.parametrize("weight", [10 - 9 * pl.col("click"), 2.5 + pl.int_range(pl.len()) % 3])
def test_importance_weights_put_no_row_in_both_splits(weight):
    dataset = build_dataset(generate_log(1000, 3, 5).with_columns(n=weight), weight="n")
    assert len(dataset.train) + len(dataset.validation) == 1000


@pytest.mark.parametrize(
    ("value_count", "has_time", "is_shuffled"),
    [
        (300, False, False),
        (300, False, True),
        (3, False, False),
        (3, True, False),
        (300, True, True),
    ],
)
def test_warm_start_uses_only_rows_that_no_ancestor_learned(
    value_count, has_time, is_shuffled, tmp_path
):
    logs = [
        generate_log(row_count, seed, value_count, 4000 * seed if has_time else None)
        for seed, row_count in enumerate((4000, 1000, 600))
    ]
    first = store_version(tmp_path / "first", build_dataset(logs[0]))
    second_dataset = build_dataset(logs[1], first)
    assert count_rows(second_dataset) == 1000
    second = store_version(tmp_path / "second", second_dataset)
    log = pl.concat([logs[0][1500:], logs[2], logs[1]])
    dataset = build_dataset(log.sample(fraction=1, shuffle=is_shuffled, seed=0), second)
    # By chance, a new row can extend a learned sequence or equal a learned row.
    assert count_rows(dataset) == pytest.approx(600, abs=3)
    assert len(dataset.validation) == pytest.approx(90, abs=5)
    assert dataset.split_by_time == has_time


@pytest.mark.parametrize("first_row", [0, 1500])
def test_parent_without_a_record_is_located_by_its_samples(first_row, tmp_path):
    old_log, new_log = generate_log(4000, 0), generate_log(1000, 1)
    parent_dataset = build_dataset(old_log)
    parent = create_random_bundle(tmp_path, parent_dataset)
    (parent.path / SAMPLES_FILE).write_text(json.dumps({"rows": parent_dataset.sample_rows}))
    dataset = build_dataset(pl.concat([old_log[first_row:], new_log]), parent)
    assert count_rows(dataset) == 5000 - first_row
    assert dataset.validation.log_indices.min() >= 4000 - first_row
    assert len(dataset.validation) > 100
    assert build_dataset(new_log, parent).validation.log_indices.min() < 10


def test_returning_users_are_new_rows(tmp_path):
    first_day = generate_log(3000, 0)
    second_day = first_day.with_columns(generate_log(3000, 1)["click"])
    parent = store_version(tmp_path, build_dataset(first_day))
    assert count_rows(build_dataset(second_day, parent)) == 3000
    assert not build_dataset(first_day, parent).has_new_rows


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_record_is_bounded_and_still_excludes_learned_rows(is_shuffled, tmp_path, monkeypatch):
    monkeypatch.setattr(learned_rows, "MAX_SKETCH_SIZE", 1000)
    old_log = generate_log(5000, 0)
    new_log = generate_log(2000, 1).with_columns(site=pl.lit("new"))
    parent_dataset = build_dataset(old_log)
    assert len(parent_dataset.learned_rows.rows.hashes) == 1000
    assert len(parent_dataset.learned_rows.sequences.hashes) == 1000
    log = pl.concat([old_log, new_log]).sample(fraction=1, shuffle=is_shuffled, seed=0)
    dataset = build_dataset(log, store_version(tmp_path, parent_dataset))
    assert len(dataset.validation) > 50
    assert len(np.unique(dataset.validation.ids[:, 0])) == 1
