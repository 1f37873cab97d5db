"""Logs of OpenRTB bid requests, and the mapping that a model stores."""

import json

import polars as pl
import pytest

from clickodds.errors import InputError
from clickodds.schema.openrtb.default_mapping import DEFAULT_MAPPING
from clickodds_training.config.settings import Settings
from clickodds_training.data.synthetic import SyntheticDataGenerator
from clickodds_training.io.log_reader import open_log
from clickodds_training.preprocessing.prepare import prepare_dataset
from tests.support.bid_requests import generate_log_records, write_json_lines

LINES = generate_log_records(400)


def prepare_with_config(directory, lines, toml="", **options):
    (directory / "settings.toml").write_text(toml)
    data = write_json_lines(directory / "log.jsonl", lines) if isinstance(lines, list) else lines
    return prepare_dataset(data, Settings.load(directory / "settings.toml", **options))


def read_column(path, name):
    return [
        v
        for b in open_log(path).read_batches({name: "verbatim"})
        for v in b.table[name].to_pylist()
    ]


def test_only_columns_available_in_live_requests_become_fields(tmp_path):
    dataset = prepare_with_config(tmp_path, LINES)
    kinds = {field.name: field.derive or field.kind for field in dataset.schema.fields}
    expected = {"creative": "category", "hour": "category", "floor": "number", "ip": "network"}
    assert kinds.items() >= (expected | {"segments": "list"}).items()
    excluded = {"price", "timestamp", "user_id", "request_id", "impid", "carrier", "rewarded"}
    assert excluded <= dataset.schema.left_out.keys()
    assert dataset.split_by_time
    assert sum(dataset.preprocessing.rows.values()) == len(LINES)


def test_weekday_and_hour_require_time_column(tmp_path):
    lines = [{k.replace("timestamp", "seen_at"): v for k, v in line.items()} for line in LINES]
    assert "--time" in prepare_with_config(tmp_path, lines).schema.left_out["hour"]
    schema = prepare_with_config(tmp_path, lines, time="seen_at").schema
    assert ("hour" in schema.columns, schema.openrtb.time) == (True, "seen_at")


def test_label_is_read_from_wrapper_request_or_impression(tmp_path):
    impressions = [{"id": "a", "bidfloor": 1}, {"id": "b", "bidfloor": 2}]
    lines = [
        {"bid_request": {"id": "1", "imp": impressions}, "impid": "b", "click": 1},
        {"id": "2", "imp": impressions[:1], "click": False},
        {"id": "3", "imp": [impressions[0] | {"click": 0}, impressions[1] | {"click": 1}]},
    ]
    path = write_json_lines(tmp_path / "log.jsonl", lines)
    assert read_column(path, "click") == ["1", "false", "0", "1"]
    assert read_column(path, "floor") == ["2", "1", "1", "2"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"impid": None}, "line 301.*which impression"),
        ({"impid": "9"}, "line 301: no impression has the id"),
        ({"timestamp": "noon"}, "line 301, 'timestamp'.*not a time"),
        ({"request": {"id": "1"}}, "line 301.*at least one impression"),
        ({"click": None}, "line 301.*label is missing"),
    ],
)
def test_invalid_line_raises_error_with_line_number(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        prepare_with_config(tmp_path, [*LINES[:300], LINES[300] | overrides, *LINES[301:]])


def test_custom_mapping_extends_or_replaces_default(tmp_path):
    columns = '[openrtb.columns]\nprovider = "user.data[0].id"\ncountry = []\n'
    merged_columns = prepare_with_config(tmp_path, LINES, columns).schema.columns
    assert (
        "provider" in merged_columns,
        "width" in merged_columns,
        "country" in merged_columns,
    ) == (True, True, False)
    schema = prepare_with_config(tmp_path, LINES, "[openrtb]\ninherit = false\n" + columns).schema
    assert set(schema.columns) == {"provider", "creative"}


def test_tabular_log_stores_preset_or_custom_mapping(tmp_path):
    frame = SyntheticDataGenerator().generate_frame(600, 0)[0]
    preset = prepare_with_config(
        tmp_path, frame, '[openrtb.columns]\ncity = "device.geo.city"'
    ).schema.openrtb
    assert {"city", "slotwidth", "hour"} <= preset.columns.keys()
    custom = frame.select("click", "hour", width=pl.col("slotwidth"))
    assert prepare_with_config(tmp_path, custom).schema.openrtb is None
    mapping = prepare_with_config(
        tmp_path, custom, '[openrtb.columns]\nWidth = "imp.banner.w"'
    ).schema.openrtb
    assert list(mapping.columns) == ["width"]
    for toml, message in [
        ('hour = "@hour"', "fills none of the model's columns"),
        ('widht = "imp.banner.w"', "did you mean 'width'"),
        ('width = "imp..w"', "openrtb.columns.width.*is not a path"),
        ('width = "imp.baner.fromat[0].w"', r"width: .*did you mean imp\.banner\.format\.w\?"),
        ('width = ["imp.banner.w", "Imp.video.W"]', r"did you mean imp\.video\.w\?"),
        ('width = "imp.bid_floor"', r"did you mean imp\.bidfloor\?"),
    ]:
        with pytest.raises(InputError, match=message):
            prepare_with_config(tmp_path, custom, f"[openrtb.columns]\n{toml}")


def test_tabular_log_mapping_accepts_exchange_specific_paths(tmp_path):
    frame = (
        SyntheticDataGenerator()
        .generate_frame(600, 0)[0]
        .select("click", width=pl.col("slotwidth"))
    )
    custom = [
        "imp.ext.baner",
        "imp.banner.wmax",
        "slot.banner.W",
        "imp.tagID",
        "imp.tagid",
        "=Site",
    ]
    paths = [*custom, *(path for rule in DEFAULT_MAPPING.columns.values() for path in rule.paths)]
    mapping = prepare_with_config(
        tmp_path, frame, f"[openrtb.columns]\nwidth = {paths}"
    ).schema.openrtb
    assert list(mapping.columns["width"].paths) == paths


def test_file_can_contain_one_indented_request(tmp_path):
    (tmp_path / "one.json").write_text(json.dumps(LINES[0]["request"], indent=2))
    assert read_column(tmp_path / "one.json", "impression_id") == ["1", "2"]
