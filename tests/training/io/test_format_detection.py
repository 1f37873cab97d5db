"""Formats and headers that resemble others, and input that is rejected with one line."""

import polars as pl
import pyarrow as pa
import pytest

from clickodds.errors import InputError
from clickodds.features.encoder import Encoder
from clickodds.inputs.python_reader import read_rows
from clickodds.schema.fields import Field, Schema
from clickodds_training.io.log_reader import open_log
from tests.support.logs import build_dataset, format_csv, write_file

ENCODER = Encoder(Schema(fields=(Field(name="ad"),)))


def read_all(log, columns=None):
    batches = log.read_batches(dict.fromkeys(columns or log.columns, "verbatim"))
    return pa.concat_tables(batch.table for batch in batches).to_pylist()


def test_libffm_fields_become_categories_lists_and_numbers(tmp_path):
    lines = [
        f"{row % 2} 0:{row % 3}:1 1:7:1 1:{10 + row % 5}:1 2:20:{row / 8}" for row in range(99)
    ]
    path = write_file(tmp_path / "train.ffm", "\n".join([*lines, "", "1\t7:30:1"]))
    assert {field.name: field.kind for field in build_dataset(path).schema.fields} == {
        **dict.fromkeys(("field_0", "field_2", "field_7"), "category"),
        "field_1": "list",
        "field_2_value": "number",
    }
    rows = read_all(open_log(path))
    assert list(rows[4].values()) == ["0", "1", "7,14", "20", "0.5", ""]
    assert list(rows[-1].values()) == ["1", "", "", "", "", "30"]


def test_libffm_file_may_omit_fields_that_a_model_reads(tmp_path):
    log = open_log(write_file(tmp_path / "test.ffm", "0 2:20:0.5\n"))
    assert read_all(log, ["field_0", "field_2_value"]) == [{"field_0": "", "field_2_value": "0.5"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1 0:1:1\n0 0:x:1\n", "line 2: expected a libffm row"),
        ("1 |user a b |ad c:0.5\n-1 |user d |ad e\n", "Vowpal Wabbit format"),
        ("-1 2.0 'tag|f a\n", "Vowpal Wabbit format"),
        ("1 | price:.23 sqft:.25\n", "Vowpal Wabbit format"),
        ("|user a b |ad c\n", "Vowpal Wabbit format"),
        ("1 1:0.5 7:2\n", "libsvm"),
        ("+1 qid:3 1:0.5\n", "libsvm format"),
        ("# Generated\n#\n0 0:0.5\n", "libsvm format"),
    ],
)
def test_error_names_the_sparse_format(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        build_dataset(write_file(tmp_path / "log", content))


@pytest.mark.parametrize("header", ["|click|ad id", "|ad id|click", "click | ad id | slot"])
def test_header_with_bars_is_not_vowpal_wabbit(tmp_path, header):
    assert "click" in open_log(write_file(tmp_path / "log", f"{header}\n0|1|2\n")).columns


def test_header_of_numbers_is_recognized_by_the_label_or_the_expected_columns(tmp_path):
    path = write_file(tmp_path / "log.csv", "click,101,121\n0,1,2\n")
    assert read_all(open_log(path)) == [{"click": "0", "101": "1", "121": "2"}]
    write_file(path, "101,121\n1,2\n")
    assert read_all(open_log(path, expected_columns=["121"])) == [{"101": "1", "121": "2"}]
    with pytest.raises(InputError, match="expected a header, found values"):
        open_log(path)


@pytest.mark.parametrize("preceding_row_count", [1, 100_000])
def test_row_above_the_size_limit_is_rejected(tmp_path, preceding_row_count):
    content = "click,ad\n" + "0,a\n" * preceding_row_count + f"1,{'x' * 2_400_000}\n0,b\n"
    with pytest.raises(InputError, match=f"row {preceding_row_count + 2}: a row is longer than 2"):
        read_all(open_log(write_file(tmp_path / "log.csv", content)))


def test_quoted_prose_with_line_breaks_and_commas_is_one_value(tmp_path):
    rows = [{"click": "1", "ad": "a", "text": "Sale\nshoes, hats, and more\n,,"}] * 2
    assert read_all(open_log(write_file(tmp_path / "log.csv", format_csv(rows)))) == rows


def test_error_in_a_large_frame_has_the_row_index_in_the_frame():
    frame = pl.DataFrame({"ad": [1.0] * 10_000 + [2.0**25]}, {"ad": pl.Float32})
    with pytest.raises(InputError, match="row 10000, field 'ad'"):
        list(read_rows(ENCODER, frame))


class DaskFrame:
    """Has the attributes by which a Dask frame resembles a pandas frame."""

    iloc = None

    def compute(self):
        raise AssertionError("a lazy frame may not fit in memory")


@pytest.mark.parametrize(
    ("frame", "method"), [(DaskFrame(), "compute"), (pl.LazyFrame({"ad": [1]}), "collect")]
)
def test_lazy_frame_is_rejected(frame, method):
    for read in (open_log, lambda rows: list(read_rows(ENCODER, rows))):
        with pytest.raises(InputError, match=rf"pass frame\.{method}\(\)"):
            read(frame)
