"""Type inference, column options, item catalogs and warm starts."""

import io
import json

import numpy as np
import polars as pl
import pytest
from rich.console import Console

from clickodds.errors import InputError
from clickodds_training.preprocessing.planning import schema_inference
from clickodds_training.preprocessing.planning.quantiles import compute_bucket_boundaries
from clickodds_training.reporting.column_tables import print_dataset_summary
from tests.support.logs import (
    assert_same_rows,
    build_dataset,
    create_random_bundle,
    generate_shop_rows,
    write_file,
)

# Tests must not draw from RANDOM while they run, or their data would depend on their order.
RANDOM, ROW_COUNT = np.random.default_rng(0), 4000
UNIFORM = RANDOM.random(ROW_COUNT)
CLICK, ROW = pl.col("click"), pl.int_range(pl.len())


def create_log(**columns):
    return pl.DataFrame({"click": np.arange(ROW_COUNT) % 5 == 0, "slot": "top", **columns})


def sample_values(*values):
    return np.random.default_rng(1).choice(values, ROW_COUNT)


def get_field_kinds(dataset):
    return {field.name: field.kind for field in dataset.schema.fields}


@pytest.fixture
def short_inference_sample(monkeypatch):
    monkeypatch.setattr(schema_inference, "INFERENCE_ROW_COUNT", 1000)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("x", UNIFORM, "number"),
        ("x", RANDOM.normal(40, 12, ROW_COUNT).astype(int), "number"),
        ("x", RANDOM.integers(20_000, 900_000, ROW_COUNT), "number"),
        ("viewCount", RANDOM.integers(0, 9, ROW_COUNT), "number"),
        ("x", RANDOM.integers(0, 9, ROW_COUNT), "category"),
        ("x", RANDOM.permutation(9999)[RANDOM.zipf(1.5, ROW_COUNT) % 999], "category"),
        ("x", RANDOM.integers(0, 300, ROW_COUNT), "category"),
        ("CampaignId", RANDOM.geometric(0.03, ROW_COUNT), "category"),
        ("x", sample_values("1.2.10", "3.1.12"), "category"),
        ("x", sample_values("Paris, TX", "Rome"), "category"),
        ("x", sample_values("a|b", "c", "b|c"), "list"),
        ("x", sample_values("10057,14273,10083", "10063"), "list"),
        ("x", [f"red shoes size {index}" for index in range(ROW_COUNT)], "text"),
        ("x", sample_values("1.2.3.4", "2001:db8::1"), "network"),
        (
            "x",
            sample_values("Mozilla/5.0 (Windows NT 6.1)", "Mozilla/5.0 (iPad)"),
            "system_browser",
        ),
        ("x", np.arange(ROW_COUNT), "row id"),
        ("x", [f"{index * 7919:x}z" for index in range(ROW_COUNT)], "row id"),
        ("win_price", UNIFORM, "not available at bid time"),
        (
            "clicked_at",
            [1.7e9 + index if index % 5 == 0 else None for index in range(ROW_COUNT)],
            "raw timestamp",
        ),
    ],
)
def test_column_type_is_inferred(name, values, expected):
    schema = build_dataset(create_log(**{name: values})).schema
    inferred = {field.column: field.derive or field.kind for field in schema.fields}
    assert expected in (inferred | schema.left_out)[name]


@pytest.mark.parametrize(
    "values",
    [
        np.sort(RANDOM.integers(0, 1000, ROW_COUNT)),
        [f"{code:05}" for code in RANDOM.integers(0, 99_999, ROW_COUNT)],
        [f"c{cookie}" for cookie in RANDOM.integers(0, 40 * ROW_COUNT, ROW_COUNT)],
    ],
    ids=["sorted user ids", "zip codes", "rarely repeated cookies"],
)
def test_high_cardinality_ids_are_categorical(values):
    assert get_field_kinds(build_dataset(create_log(x=values)))["x"] == "category"


def test_options_override_inferred_types():
    log = create_log(a=np.arange(ROW_COUNT), b=sample_values(1, 2), c=sample_values("x", "y"), d=1)
    dataset = build_dataset(log, categorical="A", numeric=["b"], text="c", ignore="d, slot")
    assert get_field_kinds(dataset) == {"a": "category", "b": "number", "c": "text"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"numeric": "slto"}, "no column 'slto' .*--numeric.*did you mean 'slot'"),
        ({"numeric": "click"}, "conflicting roles"),
        ({"ignore": "c,slot"}, "no feature columns remain"),
        ({"weight": "c"}, "row 1, column 'c': 'x' is not a.* weight"),
    ],
)
def test_invalid_column_option_is_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        build_dataset(create_log(c="x"), **settings)


def test_dataset_summary_shows_column_types_and_split():
    console = Console(file=io.StringIO(), width=120)
    log = pl.DataFrame(generate_shop_rows()).rename({"city": "[/bold]"})
    print_dataset_summary(build_dataset(log), console)
    text = " ".join(console.file.getvalue().split())
    for expected in ("[/bold] category", "price number", "request_id is a row id", "by 'time'"):
        assert expected in text


@pytest.mark.usefixtures("short_inference_sample")
@pytest.mark.parametrize(
    ("head", "tail", "expected_kind"),
    [
        (None, ROW / 7, "number"),
        (0, ROW / 7, "number"),
        (None, pl.format("a|b{}", ROW % 5), "list"),
        (pl.format("{}.5", ROW % 90), pl.format("s{}", ROW % 90), "category"),
    ],
)
def test_type_is_inferred_again_if_later_rows_contradict_it(head, tail, expected_kind):
    log = create_log().with_columns(x=pl.when(ROW < 1500).then(head).otherwise(tail))
    assert get_field_kinds(build_dataset(log))["x"] == expected_kind


@pytest.mark.usefixtures("short_inference_sample")
def test_single_late_string_in_numeric_column_is_rejected():
    column = pl.when(ROW == 3000).then(pl.lit("oops")).otherwise(pl.format("{}.5", ROW))
    with pytest.raises(InputError, match=r"row 3001, column 'x': 'oops'.*--categorical"):
        build_dataset(create_log().with_columns(x=column))


@pytest.mark.usefixtures("short_inference_sample")
@pytest.mark.parametrize("clicks_first", [False, True])
def test_sorting_by_label_does_not_change_inferred_types(clicks_first):
    log = create_log(floor=UNIFORM).with_columns(click=ROW % 2 == 0)
    log = log.with_columns(click_time=pl.when(CLICK).then(1_700_000_000 + ROW))
    dataset = build_dataset(log.sort("click", descending=clicks_first))
    assert get_field_kinds(dataset) == get_field_kinds(build_dataset(log))
    assert dataset.preprocessing.time is None


def test_dominant_value_uses_one_bucket():
    values = np.concatenate([np.zeros(90_000), np.arange(1, 10_001), [np.nan]])
    boundaries = compute_bucket_boundaries(values)
    assert boundaries[0] == 0.5
    assert len(boundaries) > 20
    assert compute_bucket_boundaries(np.array([np.nan])) == ()


def test_warm_start_keeps_fields_and_extends_vocabulary(tmp_path):
    first_log = create_log(city=sample_values("a", "b"), price=UNIFORM)
    first = build_dataset(first_log, negative_rate=0.5)
    previous = create_random_bundle(tmp_path, first)
    second_log = create_log(City="c", price=9 * UNIFORM, new=1)
    second = build_dataset(second_log, previous, negative_rate=1)
    assert second.schema.fields == first.schema.fields
    assert "new" in second.schema.left_out
    assert set(previous.load_vocabulary().get_hashes()) < set(second.vocabulary.get_hashes())
    assert second.field_statistics["city"].unseen == 0
    with pytest.raises(InputError, match="--negative-rate"):
        build_dataset(second_log, previous)
    with pytest.raises(InputError, match="cannot change the type or role of column 'price'"):
        build_dataset(second_log, previous, negative_rate=1, ignore="price")


def test_catalog_excludes_unnamed_columns_and_must_overlap_the_log(tmp_path):
    log = create_log().with_columns(ts=1_700_000_000 + ROW, user=ROW % 50, item=ROW % 3)
    catalog_path = write_file(tmp_path / "items.csv", ",item,genre,\n0,1,a,\n1,2,b,\n")
    settings = {"user": "user", "item": "item", "items": catalog_path}
    assert build_dataset(log, **settings).schema.feed.item_columns == ("genre",)
    write_file(catalog_path, "item,genre\nm1,a\nm2,b\n")
    with pytest.raises(InputError, match=r"matches 0 of the log's 4,000 rows.*lacks '0'"):
        build_dataset(log, **settings)


def test_bid_request_log_is_detected_despite_invalid_first_line(tmp_path):
    records = [
        {"id": "r", "imp": [{"id": "1", "tagid": f"t{index % 3}"}], "click": index % 2}
        for index in range(60)
    ]

    def build_with_first_record(record):
        content = "\n".join(map(json.dumps, [record, *records]))
        return build_dataset(write_file(tmp_path / "log.jsonl", content))

    dataset = build_with_first_record(records[0] | {"bid": float("nan")})
    assert_same_rows(dataset, build_with_first_record(records[0]))
    with pytest.raises(InputError, match=r"line 1: .*`imp`"):
        build_with_first_record({"id": "r", "click": 0})
