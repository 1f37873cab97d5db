"""Checks on the outcome of type inference, and on the limits of ids and of the vocabulary."""

import os
from functools import partial

import numpy as np
import polars as pl
import pytest

from clickodds.errors import InputError
from clickodds_training.io import log_reader
from clickodds_training.io.log_reader import get_column_roles, open_log
from clickodds_training.preprocessing.encoding.vocabulary_builder import compute_vocabulary_limit
from tests.support import logs
from tests.support.logs import assert_same_rows

build_dataset = partial(logs.build_dataset, statistics=False)

ROW_COUNT = 2000
ROW = pl.int_range(pl.len())
LOG = pl.DataFrame({"click": np.random.default_rng(0).random(ROW_COUNT) < 0.3}).with_columns(
    ts=1_700_000_000 + 60 * ROW, slot=ROW % 3
)


def test_column_whose_validation_values_are_new_and_rare_is_excluded():
    log = LOG.with_columns(session=pl.format("s{}", ROW // 4), price=ROW % 50 / 4)
    dataset = build_dataset(log)
    assert "only new values" in dataset.schema.left_out["session"]
    assert_same_rows(dataset, build_dataset(log.drop("session")))
    assert "session" in build_dataset(log, categorical="session").schema.columns


def test_exclusions_for_leakage_and_for_new_values_combine():
    log = LOG.with_columns(copy=pl.col("click"), session=pl.format("s{}", ROW // 4), ad=ROW % 7)
    assert_same_rows(build_dataset(log), build_dataset(log.drop("copy", "session")))


def test_short_lived_campaigns_are_kept_for_updates_and_reported():
    dataset = build_dataset(LOG.with_columns(campaign=pl.format("c{}", ROW // 100)))
    assert "campaign" in dataset.schema.columns
    assert any("value of 'campaign' is new" in note for note in dataset.preprocessing.notes)


@pytest.mark.parametrize("settings", [{}, {"categorical": "ad_id"}])
def test_float32_ids_that_may_be_rounded_are_rejected(tmp_path, settings):
    path = tmp_path / "log.parquet"
    LOG.with_columns(ad_id=(2**24 - 9 + ROW % 20).cast(pl.Float32)).write_parquet(path)
    message = r"row 10, column 'ad_id': this float type rounds ids"
    with pytest.raises(InputError, match=message):
        build_dataset(path, **settings)
    assert build_dataset(path, numeric="ad_id").schema.fields[-1].kind == "number"
    schema = build_dataset(LOG.with_columns(ad_id=(ROW % 20).cast(pl.Float32))).schema
    with pytest.raises(InputError, match=message):
        list(open_log(path).read_batches(get_column_roles(schema)))


def test_thousands_separator_can_first_appear_after_the_first_chunk(monkeypatch):
    monkeypatch.setattr(log_reader, "ROW_CHUNK_SIZE", 500)
    prices = np.arange(ROW_COUNT) * 0.75
    plain = LOG.with_columns(price=prices)
    grouped = LOG.with_columns(price=pl.Series([f"{price:,.2f}" for price in prices])).to_arrow()
    chunked = type(grouped).from_batches(grouped.to_batches(500))
    assert_same_rows(build_dataset(chunked), build_dataset(plain))


def test_vocabulary_limit_keeps_the_most_frequent_values_and_is_reported():
    log = LOG.drop("ts").with_columns(ad_id=ROW % 200)
    limited, whole = build_dataset(log, max_values=150), build_dataset(log)
    assert len(limited.vocabulary.get_hashes()) == 150
    assert limited.field_statistics["slot"].unseen == 0
    assert any("limited to the 150 most frequent" in note for note in limited.preprocessing.notes)
    assert not any("limited" in note for note in whole.preprocessing.notes)


def test_default_vocabulary_limit_follows_the_memory_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 4096, "SC_PHYS_PAGES": 2**22}.get)
    (tmp_path / "memory.max").write_text("max\n")
    assert compute_vocabulary_limit(tmp_path) == 2**25
    (tmp_path / "memory.max").write_text(f"{4 << 30}\n")
    assert compute_vocabulary_limit(tmp_path) == 2**23
