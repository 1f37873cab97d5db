import numpy as np
import polars as pl
import pytest

from clickodds.errors import InputError
from tests.support.logs import build_dataset

RANDOM, ROW_COUNT = np.random.default_rng(0), 6000
CLICK, ROW = pl.col("click"), pl.int_range(pl.len())
LOG = pl.DataFrame(
    {
        "click": RANDOM.random(ROW_COUNT) < 0.1,
        "tags": RANDOM.choice(["a|b", "c", "b|c|d"], ROW_COUNT),
        "floor": RANDOM.random(ROW_COUNT),
    }
)


def select_where(condition, then, otherwise=None):
    return pl.when(condition).then(then).otherwise(otherwise)


@pytest.mark.parametrize(
    "column",
    [
        CLICK,
        CLICK | (ROW == 100),
        CLICK & (ROW % 10 == 0),
        select_where(CLICK & (ROW % 4 == 0), ROW / 7, 0),
        select_where(CLICK, pl.format("order{}", ROW % 300)),
        select_where(CLICK, pl.format("buy|step{}", ROW % 3)),
        select_where(CLICK, None, ROW % 5),
        select_where(CLICK, 4 + ROW % 2, 1 + ROW % 3),
    ],
    ids=["copy", "near copy", "conversion", "revenue", "order", "list", "missing", "rating"],
)
def test_leaking_column_is_excluded_unless_declared(column):
    leaking_log = LOG.select(column.alias("x"), pl.all())
    dataset, expected = build_dataset(leaking_log), build_dataset(LOG)
    assert dataset.schema.left_out["x"].startswith("leaks the label")
    assert "--categorical" in dataset.preprocessing.notes[-1]
    assert dataset.schema.fields == expected.schema.fields
    assert dataset.sample_rows == expected.sample_rows
    np.testing.assert_array_equal(dataset.train.ids, expected.train.ids)
    assert "x" in build_dataset(leaking_log, categorical="x").schema.columns
    with pytest.raises(InputError, match="no feature columns remain: 'x' leaks the label"):
        build_dataset(leaking_log.select("x", "click"))


@pytest.mark.parametrize(
    "column",
    [
        select_where(CLICK, ROW % 10 > 0, ROW % 50 == 0),
        select_where(CLICK & (ROW % 5 == 0), 99, ROW % 20),
        ~CLICK & (ROW % 3 == 0),
        CLICK & (ROW < 60),
    ],
    ids=["predictive flag", "one value always clicked", "never clicked", "not significant"],
)
def test_predictive_feature_is_kept(column):
    assert "x" in build_dataset(LOG.with_columns(x=column)).schema.columns


@pytest.mark.parametrize(
    ("name", "noise_period"), [("dwell_seconds", 500), ("dwell_seconds", 100), ("x", 100)]
)
def test_noisy_post_click_column_is_never_kept_by_default(name, noise_period):
    log = LOG.with_columns(
        select_where(CLICK | (ROW % noise_period == 0), 1 + ROW / 7, 0).alias(name)
    )
    if name == "x":
        with pytest.raises(InputError, match=r"leakage in 'x'.*--ignore x\).*--numeric x\)"):
            build_dataset(log)
    else:
        assert build_dataset(log).schema.left_out[name].startswith("leaks the label")
    assert name in build_dataset(log, numeric=name).schema.columns


def test_flag_that_precludes_a_click_is_excluded_only_if_named_like_an_outcome():
    log = LOG.with_columns(click=ROW % 3 == 0).with_columns(in_stock=CLICK | (ROW % 4 > 0))
    with pytest.raises(InputError, match=r"--ignore in_stock.*--categorical in_stock"):
        build_dataset(log)
    assert "in_stock" in build_dataset(log, categorical="in_stock").schema.columns
    assert "disliked" in build_dataset(log.rename({"in_stock": "disliked"})).schema.left_out


def test_attribute_that_implies_a_frequent_label_is_never_excluded():
    log = LOG.with_columns(click=ROW % 5 < 2)
    is_minor = CLICK & (ROW % 3 > 0)
    parents = pl.format("parents{}", ROW % 4)
    with_exceptions = log.with_columns(
        x=select_where(is_minor | (ROW % 2500 == 4), parents, pl.lit("-"))
    )
    assert "x" in build_dataset(with_exceptions).schema.columns
    for column in (is_minor, select_where(is_minor | (ROW % 2500 == 4), 1 + ROW / 7, 0)):
        with pytest.raises(InputError, match="possible target leakage in 'x'"):
            build_dataset(log.with_columns(x=column))
    assert "x" in build_dataset(log.with_columns(x=CLICK)).schema.left_out


def test_number_that_separates_the_classes_within_a_bucket_requires_an_option():
    log = LOG.with_columns(click=ROW % 50 == 0).with_columns(x=pl.col("floor") + 0.9 * CLICK)
    with pytest.raises(InputError, match=r"'x' \(its AUC alone is 0.99"):
        build_dataset(log, statistics=True)


def test_last_column_is_tested_without_the_dense_inputs():
    assert "x" in build_dataset(LOG.with_columns(x=CLICK), statistics=True).schema.left_out


def test_correlated_outcome_requires_an_option():
    flag = select_where(CLICK, ROW % 5 == 0, ROW % 25 == 0)
    with pytest.raises(InputError, match=r"'is_share' \(it is named like an outcome"):
        build_dataset(LOG.with_columns(is_share=flag))
    assert "has_shared" in build_dataset(LOG.with_columns(has_shared=flag)).schema.columns


def test_detection_ignores_validation_rows():
    log = LOG.with_columns(ts=1_700_000_000 + ROW, x=CLICK & (ROW > 0.9 * ROW_COUNT))
    assert "x" in build_dataset(log).schema.columns


def test_only_feedback_columns_leak_in_public_datasets(shared_data):
    def find_leaks(name, **settings):
        (path,) = (shared_data / name).glob("train.*")
        excluded = build_dataset(path, **settings).schema.left_out
        return {column for column, reason in excluded.items() if reason.startswith("leaks the")}

    expected = {"love", "dislike"}
    assert find_leaks("movielens-feed", label="like") == expected
    assert find_leaks("movielens-feed", label="like", user="user", item="item") == expected
    assert find_leaks("movielens-feed", label="love") == {"like", "dislike"}
    assert find_leaks("movielens-feed", label="dislike") == {"like", "love"}
    # The iPinYou preset itself excludes usertag for leakage.
    assert find_leaks("ipinyou") <= {"usertag"}
    assert find_leaks("avazu") == find_leaks("movielens-pairs") == set()
    assert not find_leaks("census-income", label="never_married", statistics=False)
