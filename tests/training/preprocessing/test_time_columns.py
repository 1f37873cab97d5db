from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from clickodds.errors import InputError
from clickodds.features.encoder import Encoder
from clickodds.inputs.python_reader import read_rows
from clickodds.schema.fields import Field, Schema
from clickodds_training.evaluation.scoring import open_log_for_model
from tests.support.logs import build_dataset, create_random_bundle

RANDOM, ROW_COUNT = np.random.default_rng(0), 2000
ROW, CLICK, TIME = pl.int_range(pl.len()), pl.col("click"), pl.col("instant")
START = datetime(2026, 1, 5)
LOG = pl.DataFrame(
    {
        "click": RANDOM.random(ROW_COUNT) < 0.3,
        "slot": RANDOM.choice(list("abc"), ROW_COUNT),
        "instant": [START + timedelta(minutes=17 * row) for row in range(ROW_COUNT)],
    }
)
DATE, EARLIER = TIME.dt.date(), TIME.shuffle(seed=1) - timedelta(days=90)


def create_log(shuffle=False, **columns):
    log = LOG.with_columns(**columns).drop("instant")
    return log.sample(fraction=1, shuffle=shuffle, seed=0)


def derive_values(schema, row):
    encoder = Encoder(schema)
    batch = next(read_rows(encoder, [row]))
    encoder.validate_and_hash(batch)
    return {
        field.derive: encoder.get_derived_text(batch, 0, index)
        for index, field in enumerate(schema.fields)
        if field.derive
    }


@pytest.mark.parametrize(
    ("columns", "shuffle", "expected"),
    [
        ({"date": DATE, "signup_time": EARLIER}, False, "date"),
        ({"signup_time": EARLIER, "date": DATE}, True, "date"),
        ({"created_at": EARLIER, "event_time": TIME}, True, "event_time"),
        ({"opened": EARLIER, "occurred": TIME}, False, "occurred"),
        ({"date": DATE, "created_at": TIME}, True, "created_at"),
        ({"signup_time": EARLIER}, False, None),
        ({"event_time": pl.when(CLICK).then(TIME)}, False, None),
        ({"ts": pl.when(ROW % 3 == 0).then(TIME)}, False, "ts"),
    ],
)
def test_event_time_is_selected_by_name_order_and_precision(columns, shuffle, expected):
    assert build_dataset(create_log(shuffle, **columns)).preprocessing.time == expected


@pytest.mark.parametrize(("names", "shuffle"), [("opened seen", True), ("date seen", False)])
def test_ambiguous_time_columns_require_the_time_option(names, shuffle):
    first, second = names.split()
    log = create_log(shuffle, **{first: EARLIER, second: TIME})
    with pytest.raises(InputError, match=f"'{first}' or '{second}'; specify which with --time"):
        build_dataset(log)
    assert build_dataset(log, time=second).preprocessing.time == second


@pytest.mark.parametrize("pattern", ["%Y-%m-%d", "%d/%m/%Y", "%Y-%m-%dT15:00:00Z", "%Y%m%d"])
def test_date_without_time_has_no_hour_field(pattern):
    schema = build_dataset(create_log(date=TIME.dt.strftime(pattern))).schema
    assert [field.name for field in schema.fields] == ["slot", "date_weekday"]


def test_hour_is_kept_if_only_the_sampled_rows_are_at_midnight(monkeypatch):
    monkeypatch.setattr(
        "clickodds_training.preprocessing.planning.schema_inference.INFERENCE_ROW_COUNT", 3
    )
    log = create_log(click=ROW % 2, ts=TIME.dt.truncate("1h"))
    assert "ts_hour" in [field.name for field in build_dataset(log).schema.fields]


@pytest.mark.parametrize("pattern", ["%H:%M:%S", "%H:%M", "%-I:%M:%S %p", "%H:%M:%S%.6f"])
def test_date_and_time_columns_give_weekday_and_hour_in_requests(pattern):
    schema = build_dataset(create_log(date=DATE, time=TIME.dt.strftime(pattern))).schema
    row = {"date": "2026-03-04", "time": "21:15:00"}
    assert derive_values(schema, row) == {"weekday": "3", "hour": "21"}
    assert derive_values(schema, row | {"time": "12:15 AM"})["hour"] == "00"


def test_duration_is_not_a_time_of_day():
    schema = build_dataset(create_log(date=DATE, duration=TIME.dt.strftime("0%w:%M"))).schema
    assert "hour" not in [field.derive for field in schema.fields]


def test_times_with_offsets_give_the_local_hour():
    offset = pl.when(ROW % 3 == 0).then(pl.lit("-05:00")).otherwise(pl.lit("+09:00"))
    schema = build_dataset(create_log(ts=TIME.dt.strftime("%Y-%m-%dT%H:%M:%S") + offset)).schema
    expected = {"weekday": "3", "hour": "23"}
    assert derive_values(schema, {"ts": "2026-03-04T23:30:00-05:00"}) == expected
    # A request in UTC is converted to the log's most frequent offset.
    assert derive_values(schema, {"ts": "2026-03-04T14:30:00Z"}) == expected
    assert derive_values(schema, {"ts": 1_772_634_600}) == expected


def test_offset_is_converted_to_utc_for_a_log_in_utc_and_for_format_1():
    stored = Schema(fields=(Field.model_validate({"name": "ts", "derive": "hour"}),))
    for schema in (stored, build_dataset(create_log(ts=TIME)).schema):
        assert derive_values(schema, {"ts": "2026-03-04T23:30:00-05:00"})["hour"] == "04"


@pytest.mark.parametrize("suffix", [" +0000 UTC", " UTC", ".5 +0000 UTC m=+0.1", "Z[UTC]"])
@pytest.mark.parametrize("null_time", ["NaT", "0000-00-00 00:00:00"])
def test_zone_names_are_accepted_and_null_times_are_missing(suffix, null_time):
    text = TIME.dt.strftime("%Y-%m-%d %H:%M:%S")
    is_null = ROW % 5 == 0
    actual = build_dataset(
        create_log(ts=pl.when(is_null).then(pl.lit(null_time)).otherwise(text + suffix))
    )
    expected = build_dataset(create_log(ts=pl.when(~is_null).then(text)))
    assert actual.split_by_time
    assert actual.field_statistics == expected.field_statistics
    np.testing.assert_array_equal(actual.train.ids, expected.train.ids)


def assert_split_by_instant(log):
    """`log` has the column `period`, which increases with the instant."""
    dataset = build_dataset(
        log.with_columns(period=pl.format("p{}", "period")), categorical="period"
    )
    assert dataset.split_by_time
    # Only the period that contains the cutoff, with 10 of 300 validation rows, is in both splits.
    assert dataset.field_statistics["period"].unseen > 0.96
    return dataset


@pytest.mark.parametrize(("shuffle", "expected_row_count"), [(False, ROW_COUNT), (True, 1900)])
def test_rows_without_a_time_do_not_leak_the_validation_period(shuffle, expected_row_count):
    ts = pl.when(~(ROW % 40).is_in([3, 4])).then(TIME)
    log = create_log(shuffle, period=ROW // 10, ts=ts)
    dataset = assert_split_by_instant(log)
    assert len(dataset.train) + len(dataset.validation) == expected_row_count


def test_rows_are_ordered_by_date_and_time_together():
    instant = pl.lit(START) + pl.duration(seconds=40 * ROW)
    columns = {"date": instant.dt.date(), "time": instant.dt.time()}
    dataset = assert_split_by_instant(create_log(True, period=ROW // 10, **columns))
    assert dataset.preprocessing.time_of_day == "time"


def test_rows_with_offsets_are_ordered_by_instant():
    instant = (pl.lit(START) + pl.duration(seconds=ROW)).dt.replace_time_zone("UTC")
    tokyo, lima = (
        instant.dt.convert_time_zone(zone).dt.strftime("%+")
        for zone in ("Asia/Tokyo", "America/Lima")
    )
    local_time = pl.when(ROW % 2 == 0).then(tokyo).otherwise(lima)
    assert_split_by_instant(create_log(True, period=ROW // 10, ts=local_time))


@pytest.mark.parametrize(
    ("pattern", "expected"), [("%d/%m/%Y", "2026-02-01"), ("%m/%d/%Y", "2026-01-02")]
)
def test_date_order_is_inferred_from_all_files_and_stored(tmp_path, pattern, expected):
    log = create_log(date=TIME.dt.strftime(pattern))
    log[:200].write_csv(tmp_path / "ambiguous.csv")
    log[200:].write_csv(tmp_path / "unambiguous.csv")
    manifest = create_random_bundle(tmp_path / "model", build_dataset(tmp_path / "*.csv")).manifest
    next_day = open_log_for_model(manifest, pl.DataFrame({"date": ["01/02/2026"]}))
    assert next(next_day.read_batches({"date": "time"})).table["date"][0].as_py()[:10] == expected


def test_no_date_order_is_stored_for_iso_dates():
    assert build_dataset(create_log(date=DATE)).preprocessing.spelling.date_order is None


def test_interaction_log_keeps_its_openrtb_mapping():
    log = create_log(ts=TIME, user=ROW % 50, item=ROW % 7)
    columns = {"slot": "imp.tagid", "user": "user.id"}
    schema = build_dataset(log, user="user", item="item", openrtb={"columns": columns}).schema
    assert {name: schema.openrtb.columns[name].paths[0] for name in columns} == columns


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"occurred": pl.when((ROW % 9 == 0) | (ROW >= 200)).then(TIME)}, "occurred"),
        (
            {"opened": pl.when(ROW < 200).then(TIME - timedelta(days=9)).otherwise(EARLIER)}
            | {"occurred": TIME},
            "occurred",
        ),
    ],
    ids=["sparse at first", "sorted at first"],
)
def test_first_rows_do_not_decide_the_time_column(monkeypatch, columns, expected):
    monkeypatch.setattr(
        "clickodds_training.preprocessing.planning.schema_inference.INFERENCE_ROW_COUNT", 200
    )
    dataset = build_dataset(create_log(**columns), statistics=False)
    assert dataset.preprocessing.time == expected
    assert dataset.split_by_time


@pytest.mark.parametrize("row", [5, 1500])
def test_invalid_epoch_time_is_reported_in_any_row(row):
    log = create_log(ts=pl.when(ROW.eq(row)).then(0).otherwise(TIME.dt.epoch("s")))
    with pytest.raises(InputError, match=f"row {row + 1}, column 'ts': '0' is not a time"):
        build_dataset(log)
