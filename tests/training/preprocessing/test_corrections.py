"""Delayed labels and position bias, on the weights that every model and the counts inherit."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from clickodds.errors import InputError
from clickodds.features.counts import decode_counts
from clickodds.features.encoder import Encoder
from clickodds_training.config.settings import Settings
from clickodds_training.data.synthetic_campaigns import CampaignLogGenerator, CampaignScenario
from clickodds_training.preprocessing.prepare import prepare_dataset

DELAYED = {"label": "buy", "label_time": "buy=buy_time", "label_window": "7d", "statistics": False}


def prepare(rows, **options):
    return prepare_dataset(rows, Settings.load(**options))


def read_weighted_labels(dataset, row_count):
    labels, weights = np.zeros((2, row_count))
    for rows in (dataset.train, dataset.validation):
        labels[rows.log_indices], weights[rows.log_indices] = rows.labels, rows.corrections[:, 0]
    return labels, weights


def compute_ratio(dataset, probabilities, mask):
    labels, weights = read_weighted_labels(dataset, len(mask))
    return (weights * labels)[mask].sum() / (weights * probabilities.to_numpy())[mask].sum()


@pytest.fixture(scope="module")
def delayed_log():
    scenario = CampaignScenario(labels=("buy",), click_rate=0.3, mean_delay_hours=36, site_count=5)
    return CampaignLogGenerator(scenario).generate_log(40_000)


def test_weights_and_counts_give_final_rate_of_immature_rows(delayed_log):
    rows, truth = delayed_log
    dataset = prepare(rows, **DELAYED | {"statistics": True, "max_crosses": 0})
    is_recent = (rows["time"] >= "2026-01-13").to_numpy()
    assert rows["buy"].to_numpy()[is_recent].mean() < 0.6 * truth["probability_buy"].mean()
    assert compute_ratio(dataset, truth["probability_buy"], is_recent) == pytest.approx(1, abs=0.08)
    model = dataset.preprocessing.delays["buy"]
    assert [effects.field for effects in model.effects] == ["campaign"]
    assert (dataset.preprocessing.time, "buy_time" in dataset.schema.columns) == ("time", False)

    encoder = Encoder(dataset.schema)
    ids = encoder.lookup_ids(encoder.hash_batch(encoder.read_table(rows)), dataset.vocabulary)
    device_ids = np.unique(ids[:, dataset.schema.get_slots("device")])
    counts = decode_counts(dataset.statistics.refit_columns[device_ids], 1).sum(axis=0).ravel()
    assert counts[1] / counts.sum() == pytest.approx(truth["probability_buy"].mean(), rel=0.04)


def test_as_of_and_window_censor_labels_and_drop_later_rows(delayed_log):
    time, label_time = pl.col("time"), pl.col("buy_time")
    rows = delayed_log.rows.gather_every(8)
    rows = rows.with_columns(pl.col("time", "buy_time").str.to_datetime(time_zone="UTC"))
    cutoff = datetime(2026, 1, 10, tzinfo=UTC)
    dataset = prepare(rows, **DELAYED | {"label_window": "36h", "as_of": cutoff})
    is_positive = (label_time <= cutoff) & (label_time - time <= timedelta(hours=36))
    expected = rows.select(is_positive.fill_null(False)).to_series().to_numpy()
    np.testing.assert_array_equal(read_weighted_labels(dataset, len(rows))[0], expected)
    assert len(dataset.train) + len(dataset.validation) == len(rows.filter(time <= cutoff))


@pytest.mark.parametrize("placeholder", [None, 0, -1])
def test_undeclared_label_time_stops_training_only_if_rows_are_immature(delayed_log, placeholder):
    rows = delayed_log.rows.gather_every(10).with_columns(
        pl.col("buy_time")
        .str.to_datetime(time_zone="UTC")
        .dt.epoch("s")
        .fill_null(pl.lit(placeholder))
    )
    options = {"label": "buy", "statistics": False}
    with pytest.raises(InputError, match="Add --label-time buy=buy_time"):
        prepare(rows, **options)
    assert not prepare(rows, **options, ignore="buy_time").preprocessing.delays
    mature = prepare(rows.filter(pl.col("time") < "2026-01-07"), **options)
    assert mature.schema.left_out["buy_time"] == "is the time of the label 'buy'"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_time": "sale=buy_time"}, "'sale', which is not a label"),
        ({"label_time": "buy_time"}, "expected LABEL=COLUMN"),
        ({"label_time": None}, "need --label-time"),
        ({"label_window": 7}, "a duration with a unit"),
        ({"as_of": "yesterday"}, "--as-of cannot be"),
        ({"as_of": "2020-01-01"}, "precedes every impression"),
        ({"as_of": "2026-01-03"}, "use a longer log"),
        ({"time": "buy_time"}, "conflicting roles"),
        ({"position": "buy"}, "conflicting roles"),
        ({"position": "device", "reference_position": 7}, "reference_position cannot be '7'"),
        ({"position": "device", "crosses": [["device", "site"]], "statistics": True}, "crossed"),
    ],
)
def test_invalid_options_are_rejected(delayed_log, options, message):
    with pytest.raises(InputError, match=message):
        prepare(delayed_log.rows.gather_every(10), **DELAYED | options)


@pytest.mark.parametrize("is_examination", [True, False])
def test_position_is_separated_from_personalized_ranking(is_examination):
    """The ranker knows each pair of segment and item, and the position has a name."""
    random, row_count = np.random.default_rng(0), 60_000
    segments, items = random.integers(4, size=row_count), random.integers(12, size=row_count)
    logits = -1 + random.normal(0, 0.6, (4, 12))[segments, items]
    ranks = np.digitize(-logits + random.normal(0, 0.5, row_count), [0.7, 1.3])
    effects, reference = np.array([1, 0.6, 0.3])[ranks], 1 / (1 + np.exp(-logits))
    shown = reference * effects if is_examination else 1 / (1 + np.exp(-logits) / effects)
    columns = {"segment": segments, "item": items, "slot": np.array(["top", "mid", "low"])[ranks]}
    rows = pl.DataFrame(columns | {"click": random.random(row_count) < shown})
    dataset = prepare(rows, position="slot", statistics=False)
    assert dataset.preprocessing.position.reference == "top"
    for mask in (logits > np.quantile(logits, 0.75), logits < np.quantile(logits, 0.25)):
        assert compute_ratio(dataset, pl.Series(reference), mask) == pytest.approx(1, abs=0.07)
