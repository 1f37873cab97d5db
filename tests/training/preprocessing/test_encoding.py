"""Splitting, downsampling, vocabulary fitting and shuffling."""

from collections import Counter

import numpy as np
import polars as pl
import pytest

from clickodds.features.encoder import Encoder
from clickodds.features.vocabulary import get_first_value_id
from clickodds_training.preprocessing.encoding import shuffle, spill
from clickodds_training.preprocessing.encoding.vocabulary_builder import VocabularyBuilder
from tests.support.logs import assert_same_rows, build_dataset

ROW_COUNT = 4000


@pytest.fixture
def random():
    return np.random.default_rng(0)


def create_log(**columns):
    return pl.DataFrame({"click": np.arange(ROW_COUNT) % 5 == 0, "slot": "top", **columns})


def test_buckets_and_vocabulary_are_fitted_on_training_rows_only(random):
    time_ranks = random.permutation(ROW_COUNT)
    is_late = time_ranks >= 0.85 * ROW_COUNT
    log = create_log(
        ts=1_700_000_000 + 60 * time_ranks,
        city=np.where(is_late, "new", "old"),
        price=is_late * 100 + random.random(ROW_COUNT),
    )
    dataset = build_dataset(log)
    assert dataset.split_by_time
    assert len(dataset.validation) == is_late.sum()
    assert max(dataset.schema.fields[-1].edges) < 1
    assert dataset.field_statistics["city"].unseen == 1
    assert {row["city"] for row in dataset.sample_rows} == {"new"}
    assert dataset.example_row["city"] == "old"


def test_each_row_is_written_once_and_matches_the_encoder(monkeypatch, random):
    monkeypatch.setattr(spill, "_CHUNK_BYTES", 9000)
    monkeypatch.setattr(shuffle, "_PARTITION_BYTES", 9000)
    log = create_log(
        item=random.zipf(1.3, ROW_COUNT) % 9999,
        price=pl.Series(random.normal(size=ROW_COUNT).round(1)).scatter(range(9), None),
        tags=random.choice(["a|b", "c", ""], ROW_COUNT),
        row_number=np.arange(ROW_COUNT) + 1.5,
    )
    # The fractional sample weight identifies each row after the shuffle.
    dataset = build_dataset(log, weight="row_number")
    encoder = Encoder(dataset.schema)
    hashes = encoder.hash_batch(encoder.read_table(log))
    expected_ids = encoder.lookup_ids(hashes, dataset.vocabulary)
    all_indices = []
    for rows in (dataset.train, dataset.validation):
        indices = rows.weights.astype(int) - 1
        all_indices += indices.tolist()
        np.testing.assert_array_equal(rows.ids, expected_ids[indices])
        np.testing.assert_array_equal(rows.labels, log["click"].to_numpy()[indices])
        assert rows.labels.mean() == pytest.approx(0.2, abs=0.005)
        assert abs(np.corrcoef(indices, np.arange(len(rows)))[0, 1]) < 0.1
    assert sorted(all_indices) == list(range(ROW_COUNT))

    train_ids = dataset.train.ids[dataset.train.ids > 0]
    expected_counts = np.bincount(train_ids, minlength=len(dataset.id_counts))
    np.testing.assert_array_equal(dataset.id_counts, expected_counts)
    value_counts = expected_counts[get_first_value_id(len(dataset.schema.fields)) :]
    assert (np.diff(value_counts) <= 0).all()
    assert value_counts.min() == 2

    assert_same_rows(build_dataset(log, weight="row_number"), dataset)
    reseeded = build_dataset(log, weight="row_number", seed=1)
    assert set(reseeded.validation.weights) != set(dataset.validation.weights)


def test_negative_downsampling_keeps_every_click():
    dataset = build_dataset(create_log(), negative_rate=0.5, keep_negatives=0.25)
    assert dataset.negative_rate == 0.125
    for rows in (dataset.train, dataset.validation):
        assert rows.labels.mean() == pytest.approx(0.5, abs=0.02)
    assert sum(dataset.preprocessing.clicks.values()) == ROW_COUNT // 5


def test_full_vocabulary_builder_evicts_only_rare_values(random):
    hashes = random.zipf(1.2, (50_000, 1)).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    builder = VocabularyBuilder(max_size=500)
    builder.add_rows(hashes, np.ones(len(hashes), bool))
    selected = builder.select_hashes(1, np.empty(0, np.uint64)).tolist()
    assert len(selected) == 500
    assert selected[:20] == [key for key, _ in Counter(hashes[:, 0].tolist()).most_common(20)]
