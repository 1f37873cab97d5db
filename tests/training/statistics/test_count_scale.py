"""The stored counts keep the scale that the network is trained on. All logs are synthetic."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from clickodds.features.counts import decode_counts
from clickodds.features.vocabulary import Vocabulary
from clickodds_training.preprocessing import build
from tests.support.logs import build_dataset

ROW, START_TIME = pl.int_range(pl.len()), 1_700_000_000


def generate_log(row_count, first_row=0):
    """Each ad's click rate changes every 500 rows, so the counts must decay."""
    rng = np.random.default_rng(first_row)
    rows, ads = first_row + np.arange(row_count), rng.integers(20, size=row_count)
    rates = np.random.default_rng(0).choice([0.05, 0.6], (400, 20))[rows // 500, ads]
    columns = {"ad_id": ads, "click": rng.random(row_count) < rates}
    return pl.DataFrame(columns | {"day": START_TIME + rows, "hour": 1, "weekday": 1})


def build_counts(log, **settings):
    return build_dataset(log, statistics=True, max_crosses=0, **settings)


def get_total_count(statistics):
    return decode_counts(statistics.refit_columns, 1).sum()


@pytest.fixture(scope="module")
def dataset():
    dataset = build_counts(generate_log(4000))
    assert dataset.preprocessing.counting.half_life < 1000
    return dataset


@pytest.mark.parametrize(("row_count", "first_row"), [(4000, 4000), (400, 100_000)])
def test_warm_start_decays_only_what_new_rows_replace(dataset, monkeypatch, row_count, first_row):
    hashes = np.concatenate([dataset.vocabulary.get_hashes(), dataset.statistics.extra_hashes])
    manifest = SimpleNamespace(
        reading=dataset.preprocessing, inputs=dataset.schema, table=SimpleNamespace(count_columns=2)
    )
    parent = SimpleNamespace(
        manifest=manifest,
        load_vocabulary=lambda: Vocabulary.build(hashes, len(dataset.schema.fields)),
        load_embedding_table=lambda: dataset.statistics.refit_columns,
    )
    build_statistics = build.build_count_statistics
    monkeypatch.setattr(
        build, "build_count_statistics", lambda *inputs: build_statistics(*inputs[:-1], parent)
    )
    child = build_counts(generate_log(row_count, first_row))
    expected = get_total_count(dataset.statistics)
    assert get_total_count(child.statistics) == pytest.approx(expected, rel=0.2)


def test_one_future_time_does_not_decay_the_counts(dataset):
    log = generate_log(4000).with_columns(day=pl.col("day") + 4000 * (ROW == 3999))
    expected = get_total_count(dataset.statistics)
    assert get_total_count(build_counts(log).statistics) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("weight", [1 / 4000, 1000.5])
def test_scale_of_fractional_weights_changes_no_count(dataset, weight):
    weighted = build_counts(generate_log(4000).with_columns(w=weight), weight="w").statistics
    np.testing.assert_allclose(weighted.refit_columns, dataset.statistics.refit_columns, atol=1e-3)


def test_rows_without_a_time_do_not_disable_the_decay():
    log = generate_log(5000).with_columns(day=pl.when(ROW % 7 > 0).then("day"))
    dataset = build_counts(log.sample(fraction=1, shuffle=True, seed=0))
    assert 0 < dataset.preprocessing.counting.half_life < 1000


@pytest.mark.parametrize("row_count", [60, 1000])
def test_constant_and_empty_fields_have_finite_counts(row_count):
    log = generate_log(row_count).with_columns(empty=pl.lit(None, pl.String), floor=0.5)
    statistics = build_dataset(log, statistics=True).statistics
    assert np.isfinite(statistics.holdout_counts).all()
    assert np.isfinite(statistics.refit_counts).all()
