"""The formats of public CTR data sets: iPinYou, Criteo, Avazu, libFM and yzx."""

import csv

import numpy as np
import polars as pl
import pytest

from clickodds.errors import InputError
from clickodds_training.data.synthetic import SyntheticDataGenerator
from clickodds_training.io.log_reader import open_log
from tests.support.logs import assert_same_rows, build_dataset, write_file

PAPER_FIELDS = [
    *("weekday", "hour", "useragent", "IP", "region", "city", "adexchange", "domain", "slotid"),
    *(
        "slotwidth",
        "slotheight",
        "slotvisibility",
        "slotformat",
        "slotprice",
        "creative",
        "advertiser",
    ),
]


def get_field_names(dataset):
    return [field.name for field in dataset.schema.fields]


def count_rows_and_clicks(dataset):
    summary = dataset.preprocessing
    return tuple(sum(counts.values()) for counts in (summary.rows, summary.clicks))


def read_column(data, name):
    batches = open_log(data).read_batches({name: "verbatim"})
    return [value for batch in batches for value in batch.table[name].to_pylist()]


@pytest.fixture(scope="module")
def impressions():
    frame = SyntheticDataGenerator(click_rate=0.3).generate_frame(300)[0]
    hour = pl.col("hour").cast(pl.String).str.zfill(2)
    # 20 October 2013 was a Sunday.
    time = pl.format("201310{}{}0000000", 20 + pl.col("weekday"), hour)
    return frame.insert_column(4, time.alias("timestamp"))


def test_ipinyou_preset_selects_paper_fields(impressions):
    dataset = build_dataset(impressions)
    assert get_field_names(dataset) == PAPER_FIELDS
    assert dataset.schema.fields[13].edges == (0, 10, 50, 100)
    assert set(dataset.schema.left_out) == set(impressions.columns) - set(PAPER_FIELDS)
    assert "usertag" in get_field_names(build_dataset(impressions, list="usertag"))
    assert "keypage" in get_field_names(build_dataset(impressions, columns_of="none"))


def test_ipinyou_raw_and_formatted_logs_give_same_rows(impressions, tmp_path):
    def write_tsv(name, frame):
        frame.write_csv(tmp_path / name, separator="\t", include_header=False)
        return tmp_path / name

    expected, raw = build_dataset(impressions), impressions.drop("click", "weekday", "hour")
    assert_same_rows(build_dataset(write_tsv("train.log.txt", impressions)), expected)
    impression_log = write_tsv("imp.1.txt", raw)
    with pytest.raises(InputError, match="pass the click log"):
        build_dataset(impression_log)
    clicks = raw.filter(impressions["click"] == 1).with_columns(logtype=2)
    click_log = write_tsv("other.txt", pl.concat([clicks, clicks]))
    assert_same_rows(build_dataset([click_log, impression_log]), expected)
    click_log.rename(tmp_path / "clk.1.txt")
    assert_same_rows(build_dataset(impression_log), expected)


def test_criteo_log_has_13_numeric_and_26_categorical_fields(tmp_path):
    random = np.random.default_rng(0)
    rows = [
        [
            row % 2,
            *random.choice(["", "0", "-1", "5", "300"], 13),
            *random.choice(["", "68fd1e64", "12345678"], 26),
        ]
        for row in range(80)
    ]
    dataset = build_dataset(
        write_file(tmp_path / "day_0", "".join("\t".join(map(str, r)) + "\n" for r in rows))
    )
    assert [field.kind for field in dataset.schema.fields] == ["number"] * 13 + ["category"] * 26
    assert count_rows_and_clicks(dataset) == (80, 40)


def test_avazu_log_is_split_by_hour_column():
    rows = range(480)
    frame = pl.DataFrame({"id": rows, "click": [row % 2 for row in rows]}).with_columns(
        hour=14102100 + pl.col("id") // 48 * 100 + pl.col("id") // 2 % 24,
        **dict.fromkeys(["C1", "banner_pos", "site_id", "app_id"], 1),
        C14=pl.col("id") % 100,
    )
    dataset = build_dataset(frame)
    assert get_field_names(dataset)[:2] == ["hour_weekday", "hour_hour"]
    assert dataset.schema.fields[-1].kind == "category"
    assert min(row["hour"] for row in dataset.sample_rows) == "14102912"


def test_libfm_feature_index_restores_field_names(tmp_path):
    data = write_file(
        tmp_path / "a.fm.txt", "".join(f"{n % 2} {n % 3}:1 {3 + n // 2 % 2}:1\n" for n in range(60))
    )
    assert get_field_names(build_dataset(data)) == ["field_1", "field_2"]
    index = "city:a\t0\ncity:b:c\t1\ncity:d\t2\nsize:S\t3\nsize:L\t4\n"
    write_file(tmp_path / "featindex.fm.txt", index)
    assert (
        get_field_names(build_dataset(tmp_path))
        == get_field_names(build_dataset(data))
        == ["city", "size"]
    )
    assert read_column(data, "city")[:3] == ["a", "b:c", "d"]
    for line, message in [("1 9:1", "index 9 is not in"), ("1 0:0.5", "expected a label, then")]:
        with pytest.raises(InputError, match=f"line 3: {message}"):
            build_dataset(write_file(data, f"0 0:1\n\n{line}\n"))


def test_yzx_price_is_excluded_from_features(tmp_path):
    lines = (f"{n % 2} {n} 0:1" + " 7:1" * (n // 2 % 2) + "\n" for n in range(60))
    dataset = build_dataset(write_file(tmp_path / "train.yzx.txt", "".join(lines)))
    assert [(field.name, field.slots) for field in dataset.schema.fields] == [("features", 2)]
    assert "payprice" in dataset.schema.left_out


# The row, click and field counts, or the expected error message.
REAL_LOGS = {
    "avazu/header-one-short.csv": "row 2: expected 24 columns, found 25",
    "avazu/kaggle-layout.csv": (3000, 492, 23),
    "avazu/test.csv": (2010, 322, 22),
    "avazu/train.csv": (7990, 1294, 22),
    "ipinyou/test.csv": (6702, 559, 16),
    "ipinyou/train.csv": (20103, 1647, 16),
    "ipinyou-formats/clk.20131021.txt": "click or conversion log",
    "ipinyou-formats/featindex.fm.txt": "is a feature index",
    "ipinyou-formats/imp.20131021.txt": (10000, 3, 16),
    "ipinyou-formats/test.fm.txt": (21150, 50, 16),
    "ipinyou-formats/test.log.txt": "no row is a click",
    "ipinyou-formats/test.yzx.txt": r"clicks: 1; non-clicks: 2,999",
    "ipinyou-formats/train.fm.txt": (26773, 255, 16),
    "ipinyou-formats/train.log.txt": (8355, 5, 16),
    "movielens-feed/items.csv": "has no column 'like'",
    "movielens-feed/test.csv": (20168, 9326, 4),
    "movielens-feed/train.csv": (80668, 39254, 4),
    "movielens-pairs/test.csv": (20000, 8547, 4),
    "movielens-pairs/train.csv": (100000, 42795, 4),
}


@pytest.mark.parametrize("name", REAL_LOGS)
def test_real_log_gives_expected_counts_or_error(shared_data, name):
    path, label = shared_data / name, "like" if "feed" in name else "click"
    if isinstance(REAL_LOGS[name], str):
        with pytest.raises(InputError, match=REAL_LOGS[name]):
            build_dataset(path, label=label)
        return
    dataset = build_dataset(path, label=label)
    assert (*count_rows_and_clicks(dataset), len(get_field_names(dataset))) == REAL_LOGS[name]
    kinds = {field.name: field.kind for field in dataset.schema.fields}
    assert kinds.get("user", "category") == kinds.get("item", "category") == "category"
    if path.suffix == ".csv":
        last_column = dataset.schema.columns[-1]
        with path.open(newline="") as file:
            assert read_column(path, last_column) == [
                row[last_column] for row in csv.DictReader(file)
            ]


def test_every_real_log_has_expected_result(shared_data):
    paths = shared_data.glob("*/*.[ct][sx][vt]")
    log_paths = (path for path in paths if path.stem not in ("LICENSE", "TERMS"))
    assert {str(path.relative_to(shared_data)) for path in log_paths} == set(REAL_LOGS)
