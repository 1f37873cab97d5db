"""Every variant of a log gives the same rows as the reference CSV file, or a specific error."""

import bz2
import csv
import gzip
import io
import re
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clickodds.errors import InputError
from clickodds.features.encoder import Encoder
from clickodds.inputs.python_reader import read_rows
from clickodds.schema.fields import Field, Schema
from clickodds_training.config.data_settings import ParseOptions
from clickodds_training.io import delimited, files
from clickodds_training.io.log_reader import get_column_roles, open_log
from tests.support.logs import (
    assert_same_rows,
    build_dataset,
    format_csv,
    format_json_lines,
    generate_shop_rows,
    map_column,
    write_file,
)

ROWS = generate_shop_rows()
REFERENCE_CSV, JSON_LINES = format_csv(ROWS), format_json_lines(ROWS)
HEADER, _, BODY = REFERENCE_CSV.partition("\n")


def format_with_labels(negative, positive):
    return format_csv(map_column(ROWS, "click", lambda click: positive if click else negative))


def format_with_times(formatter, rows=ROWS):
    if isinstance(formatter, str):
        return format_with_times(lambda time: time.strftime(formatter), rows)
    return format_csv(
        map_column(rows, "time", lambda t: formatter(datetime.fromisoformat(t).replace(tzinfo=UTC)))
    )


def format_with_prices(format_spec, separators, delimiter):
    translation = str.maketrans(",.", separators)
    return format_csv(
        map_column(ROWS, "price", lambda price: format(price, format_spec).translate(translation)),
        delimiter,
    )


def insert_line(number, line):
    lines = REFERENCE_CSV.splitlines()
    return "\n".join([*lines[: number - 1], line, *lines[number - 1 :]]) + "\n"


def replace_value(column, value, formatter=format_csv):
    return formatter([*ROWS[:150], ROWS[150] | {column: value}, *ROWS[151:]])


EQUIVALENT_INPUTS = {
    "tsv": format_csv(ROWS, "\t"),
    "json lines": JSON_LINES,
    "json lines from windows": "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n"),
    "json arrays": format_json_lines(map_column(ROWS, "tags", lambda tags: tags.split("|"))),
    "json without empty values": JSON_LINES.replace('"city": "", ', ""),
    "json with NaN": JSON_LINES.replace('"city": ""', '"city": NaN'),
    "grouped ids": format_csv(map_column(ROWS, "ad_id", "{:,}".format)).replace(
        ",223,372,032,561,069,", "\xa0223\xa0372\xa0032\xa0561\xa0069\xa0"
    ),
    "json with an object": JSON_LINES.replace("}\n", ', "more": {"a": 1}}\n'),
    "gzip in two members": gzip.compress(REFERENCE_CSV[:999].encode())
    + gzip.compress(REFERENCE_CSV[999:].encode()),
    "bzip2": bz2.compress(REFERENCE_CSV.encode()),
    "zstd": pa.compress(JSON_LINES.encode(), "zstd", asbytes=True),
    "byte-order mark and crlf": "\ufeff" + REFERENCE_CSV.replace("\n", "\r\n"),
    "carriage returns": REFERENCE_CSV.replace("\n", "\r"),
    "no last newline": REFERENCE_CSV.rstrip(),
    "all quoted": format_csv(ROWS, quoting=csv.QUOTE_ALL),
    "decimal commas": format_with_prices(".2f", ".,", ";"),
    "decimal commas in tsv": format_with_prices(".2f", ".,", "\t"),
    "decimal commas in quotes": format_with_prices(".2f", ".,", ","),
    "grouped thousands": format_with_prices(",.2f", ",.", ","),
    "grouped by points": format_with_prices(",.2f", ".,", ";"),
    "separator line": "sep=;\n" + format_csv(ROWS, ";"),
    "header case and spaces": HEADER.upper().replace(",", " , ").replace("_", " ") + "\n" + BODY,
    "empty rows": "\n" + insert_line(50, "\n,,,,,,\n  \n,,") + "\n\n",
    "title": "Clicks, March 2024\n\n" + REFERENCE_CSV,
    "padded title": "Report,,,,,,\nExported:,2024-04-01,,,,,\n,,,,,,\n" + REFERENCE_CSV,
    "empty last columns": REFERENCE_CSV.replace("\n", ",,\n"),
    "pandas index": pd.DataFrame(ROWS).to_csv(),
    "labels -1": format_with_labels(-1, "+1"),
    "labels true": format_with_labels("False", "TRUE"),
    "labels yes": format_with_labels("no", " Yes"),
    "labels 1.0": format_with_labels(0.0, 1.0),
    "epoch seconds": format_with_times(lambda time: int(time.timestamp())),
    "epoch milliseconds": format_with_times(lambda time: int(time.timestamp()) * 1000),
    "day first": format_with_times("%d/%m/%Y %H:%M"),
    "month first": format_with_times("%-m/%-d/%y %-I:%M %p"),
    "dot-separated dates": format_with_times("%d.%m.%Y %H:%M:%S"),
    "month names": format_with_times("%b %-d, %Y %H:%M"),
    "web server times": format_with_times("%d/%b/%Y:%H:%M:%S +0000"),
    "mail times": format_with_times("%a, %d %b %Y %H:%M:%S GMT"),
}
INVALID_INPUTS = {
    "short row": (insert_line(9, "1,r,2024-03-05"), "row 9: expected 7 columns, found 3"),
    "long row": ("\n" + insert_line(9, " \n1,r,,,,,,x"), "row 11: expected 7 columns, found 8"),
    "header lacks a name": (
        REFERENCE_CSV.replace(",tags", "", 1),
        "row 2: expected 6 columns, found 7",
    ),
    "truncated csv": (REFERENCE_CSV[:-30], "row 201: expected 7 columns.* truncated"),
    "unclosed quote": (
        REFERENCE_CSV + '1,r,,,,,"a\n0,s,,,,,b\n',
        "row 202, column 'tags': an unclosed quote",
    ),
    "unclosed quote and a bare carriage return": (
        REFERENCE_CSV + '1,r,,,,,"a\n0,s,,,,,b"\n1,t,,,,,c\r0,u,,,,,d\n',
        "row 202, column 'tags': an unclosed quote",
    ),
    "two objects on a line": (
        JSON_LINES + '{"a": 1}{"a": 2}\n\n{"a": 3}\n',
        "line 201: expected one",
    ),
    "truncated gzip": (gzip.compress(REFERENCE_CSV.encode())[:-99], "truncated or corrupt"),
    "truncated parquet": (b"PAR1" + bytes(99), "truncated or corrupt"),
    "truncated json": (JSON_LINES[:-9], "line 200: expected one JSON object per line"),
    "json array": ("[" + JSON_LINES.replace("\n", ",")[:-1] + "]", "one JSON array"),
    "json number": (JSON_LINES + "7\n", "line 201: expected a JSON object"),
    "empty": ("", "the file is empty"),
    "header only": (HEADER, "has no rows"),
    "no header": (BODY, "row 1: expected a header, found values"),
    "duplicate names": (REFERENCE_CSV.replace("tags", "city", 1), "2 columns are named 'city'"),
    "too wide": (",".join(f"c{n}" for n in range(1025)), "more than 1024 columns"),
    "no label": (
        REFERENCE_CSV.replace("click", "clicks", 1),
        "no column 'click'.*did you mean 'clicks'",
    ),
    "missing label": (replace_value("click", ""), "row 152, column 'click': the label is missing"),
    "label 2": (
        replace_value("click", 2, format_json_lines),
        "line 151, column 'click': '2' is not a label",
    ),
    "three labels": (replace_value("click", -1), "row 152, column 'click': .* -1 and 0"),
    "one class": (format_with_labels(0, 0), "no row is a click"),
    "one click": (
        format_csv([ROWS[0] | {"click": 1}, *map_column(ROWS, "click", lambda _: 0)]),
        "too few",
    ),
    "too few rows": (format_csv(ROWS[:9]), "only 9 usable rows"),
    "infinity": (
        replace_value("price", "inf"),
        "row 152, column 'price': 'inf' is not a finite number",
    ),
    "rounded id": (replace_value("ad_id", "9.22337E+18"), "row 152, column 'ad_id': .* rounded"),
    "all ids rounded": (
        format_csv(map_column(ROWS, "ad_id", float)),
        "row 2, column 'ad_id': .* rounded",
    ),
    "invalid time": (replace_value("time", "soon"), "row 152, column 'time': 'soon' is not a time"),
    "ambiguous date order": (
        format_with_times("%d/%m/%Y", ROWS[:99]),
        "'05/03/2024' could be .* --date-order",
    ),
    "ambiguous decimal mark": (
        format_csv(map_column(ROWS, "price", lambda p: f"{int(p):,}")),
        "--decimal",
    ),
    "spreadsheet serial dates": (
        format_with_times(lambda time: time.timestamp() / 86400 + 25569),
        "spreadsheet serial date",
    ),
    "units": (format_csv(map_column(ROWS, "price", "${}".format)), "is a number with a unit"),
    "json infinity": (
        replace_value("price", -1e999, format_json_lines),
        "line 151, column 'price'",
    ),
    "json comment": ("// log\n" + JSON_LINES, "line 1: expected one JSON object"),
    "windows-1252": (
        REFERENCE_CSV.encode("cp1252"),
        r"row \d+, column 'city': is not UTF-8.*--encoding",
    ),
    "short row that is not UTF-8": (
        insert_line(3, "1,é").replace("ü", "u").encode("cp1252"),
        r"from row \d+: is not UTF-8",
    ),
    "utf-16": (REFERENCE_CSV.encode("utf-16"), "is not UTF-8.*--encoding"),
    "workbook": (b"PK\x03\x04" + bytes(99), "Excel workbook"),
}


@pytest.fixture(scope="module")
def expected_dataset(tmp_path_factory):
    return build_dataset(
        write_file(tmp_path_factory.mktemp("reference") / "log.csv", REFERENCE_CSV)
    )


@pytest.mark.parametrize("variant", EQUIVALENT_INPUTS)
def test_equivalent_input_gives_same_rows(expected_dataset, tmp_path, variant):
    assert_same_rows(
        build_dataset(write_file(tmp_path / "log", EQUIVALENT_INPUTS[variant])), expected_dataset
    )


def set_block_bytes(size, monkeypatch):
    for module in (files, delimited):
        monkeypatch.setattr(module, "BLOCK_BYTES", size)


@pytest.mark.parametrize("block_bytes", [files.BLOCK_BYTES, 3000])
@pytest.mark.parametrize("case", INVALID_INPUTS)
def test_invalid_input_raises_one_line_error_with_location(
    tmp_path, monkeypatch, case, block_bytes
):
    set_block_bytes(block_bytes, monkeypatch)
    content, message = INVALID_INPUTS[case]
    with pytest.raises(InputError, match=message) as exception_info:
        build_dataset(write_file(tmp_path / "log.txt", content))
    assert str(exception_info.value).startswith(str(tmp_path / "log.txt"))
    assert "\n" not in str(exception_info.value)


def test_parse_options_resolve_ambiguous_input(expected_dataset, tmp_path):
    path, early_rows = tmp_path / "log", ROWS[:99]
    for encoding in ("cp1252", "utf-16"):
        assert_same_rows(
            build_dataset(write_file(path, REFERENCE_CSV.encode(encoding)), encoding=encoding),
            expected_dataset,
        )
    with_date_order = build_dataset(
        write_file(path, format_with_times("%d/%m/%Y %H:%M", early_rows)), date_order="dmy"
    )
    assert_same_rows(with_date_order, build_dataset(pl.DataFrame(early_rows)))
    grouped = build_dataset(
        write_file(path, INVALID_INPUTS["ambiguous decimal mark"][0]), decimal="point"
    )
    assert_same_rows(grouped, build_dataset(pl.DataFrame(map_column(ROWS, "price", int))))


def test_data_frames_and_parquet_give_same_rows(expected_dataset, tmp_path):
    typed = pl.DataFrame(ROWS).with_columns(
        pl.col("click").cast(pl.Boolean),
        pl.col("time").str.to_datetime(time_zone="UTC"),
        pl.col("city").cast(pl.Categorical),
        pl.col("tags").str.split("|"),
    )
    typed.write_parquet(tmp_path / "log.parquet")
    mixed = pd.DataFrame(map_column(ROWS, "city", lambda city: 7 if city == "7" else city or None))
    for data in (typed, tmp_path / "log.parquet", typed.to_pandas(), mixed):
        assert_same_rows(build_dataset(data), expected_dataset)


def test_directory_can_mix_formats_and_column_orders(expected_dataset, tmp_path):
    (tmp_path / "b").mkdir()
    write_file(tmp_path / "a.csv", format_csv(ROWS[:70]))
    write_file(
        tmp_path / "b" / "1.tsv",
        format_csv([dict(reversed(row.items())) for row in ROWS[70:90]], "\t"),
    )
    write_file(tmp_path / "b" / "_SUCCESS", "")
    write_file(tmp_path / "c.jsonl", format_json_lines(ROWS[90:]).replace('"city"', '"City"'))
    for data in (tmp_path, f"{tmp_path}/*", [tmp_path / "a.csv", tmp_path]):
        assert_same_rows(build_dataset(data), expected_dataset)
    write_file(tmp_path / "d.csv", "click,time\n1,2024-01-01\n")
    with pytest.raises(InputError, match=r"d\.csv: has no column 'request_id'"):
        build_dataset(tmp_path)
    with pytest.raises(InputError, match="no such file"):
        build_dataset(tmp_path / "*.gz")


def test_rows_and_errors_do_not_depend_on_block_size(expected_dataset, tmp_path, monkeypatch):
    set_block_bytes(3000, monkeypatch)
    for content in (EQUIVALENT_INPUTS["empty rows"], EQUIVALENT_INPUTS["month first"], JSON_LINES):
        assert_same_rows(build_dataset(write_file(tmp_path / "log", content)), expected_dataset)
    with pytest.raises(InputError, match="row 153, column 'click'"):
        build_dataset(
            write_file(tmp_path / "log", replace_value("click", 2).replace(HEADER, HEADER + "\n "))
        )
    for formatter in (format_csv, format_json_lines):
        with pytest.raises(InputError, match="a row is longer than"):
            build_dataset(
                write_file(tmp_path / "log", replace_value("city", "x" * 9000, formatter))
            )


def test_json_key_can_first_appear_in_last_block(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 3000)
    log = open_log(write_file(tmp_path / "log", JSON_LINES + '{"late": 1e2}\n'))
    values = [
        value
        for batch in log.read_batches({"late": "verbatim"})
        for value in batch.table["late"].to_pylist()
    ]
    assert values == [""] * 200 + ["1e+2"]


def collect_hashes_or_error(encode):
    try:
        return np.concatenate(list(encode())).tolist()
    except InputError as error:
        return "rounded" if "rounded" in str(error) else str(error)


TEXT = st.text(
    st.characters(codec="utf-8", exclude_characters="\0\x1e") | st.sampled_from('",;\t\n 07.e-'),
    max_size=8,
)
COLUMN = st.one_of(
    st.lists(kind | st.none(), min_size=1, max_size=5)
    for kind in (TEXT, st.integers(-(2**63), 2**63 - 1), st.floats(-1e9, 1e9), st.booleans())
)


@given(COLUMN, st.sampled_from(["category", "list", "text"]))
@settings(max_examples=120)
def test_value_hashes_identically_from_file_frame_and_request(tmp_path_factory, values, kind):
    schema = Schema(fields=(Field(name="x", kind=kind, slots=1 if kind == "category" else 3),))
    if kind == "text":  # A float has no canonical tokenization.
        values = [str(value) if isinstance(value, float) else value for value in values]
    encoder, directory = Encoder(schema), tmp_path_factory.getbasetemp()
    rows = [{"a": 1, "b": 2, "c": 3, "d": 4, "x": value} for value in values]
    expected = collect_hashes_or_error(lambda: map(encoder.hash_batch, read_rows(encoder, rows)))
    for data in (
        write_file(directory / "any.csv", format_csv(rows, quoting=csv.QUOTE_ALL)),
        write_file(directory / "any.jsonl", format_json_lines(rows)),
        pl.DataFrame(rows),
        pd.DataFrame(rows, dtype=object),
    ):
        batches = open_log(data).read_batches(get_column_roles(schema) | {"a": "verbatim"})
        assert (
            collect_hashes_or_error(
                lambda b=batches: (encoder.hash_batch(encoder.read_table(each.table)) for each in b)
            )
            == expected
        )


FUZZ_TOKENS = ["click", "a", "1", "0", "-1", "7:1", "1,5", *',;\t "\n\r{}:\xff']


@given(
    st.sampled_from(["", "click,a\n", "click;a\n1;", '{"click": 1}\n', "0 1:1\n"]),
    st.lists(st.sampled_from(FUZZ_TOKENS), max_size=14),
)
@settings(max_examples=200)
def test_arbitrary_bytes_raise_only_input_error(tmp_path_factory, start, tokens):
    path = write_file(
        tmp_path_factory.getbasetemp() / "fuzz", (start + "".join(tokens)).encode("latin-1")
    )
    with pytest.raises(InputError):  # Even a well-formed file has too few rows.
        build_dataset(path)


@pytest.mark.parametrize("column", "abc")
def test_quoted_newline_can_span_block_boundary(tmp_path, column):
    numbers = pl.int_range(200_000, eager=True).cast(pl.String)
    frame = pl.DataFrame(dict.fromkeys("abc", numbers)).with_columns(pl.col(column) + "\n\nx,\ny")
    frame.write_csv(tmp_path / "log.csv")
    batches = open_log(tmp_path / "log.csv").read_batches(dict.fromkeys("abc", "verbatim"))
    assert pl.concat([pl.from_arrow(batch.table) for batch in batches]).equals(frame)


SPECIAL_VALUES = st.lists(st.sampled_from(["", "é", " ", ",", '"', "\n", "\r\n"]), max_size=3).map(
    "".join
)


def normalize_line_breaks(row, columns):
    """Arrow's streaming reader drops the LF of a quoted CRLF that spans a block boundary."""
    return {name: re.sub("\r\n*", "\r", row[name]) for name in columns}


@given(
    st.dictionaries(
        st.integers(0, 59), st.tuples(SPECIAL_VALUES, SPECIAL_VALUES, SPECIAL_VALUES), max_size=3
    ),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["a", "c", "ca", "abc"]),
    st.integers(60, 200),
    st.sampled_from([bytes, gzip.compress]),
)
@settings(max_examples=200)
def test_values_and_row_numbers_do_not_depend_on_block_boundaries(
    tmp_path_factory, special_rows, line_end, columns, block_bytes, compress
):
    rows = [
        dict(zip("abc", special_rows.get(index, (f"a{index}", "b", "c,")), strict=True))
        for index in range(60)
    ]
    writer = csv.DictWriter(text := io.StringIO(), "abc", lineterminator=line_end)
    writer.writeheader()
    writer.writerows(rows)
    path = write_file(
        tmp_path_factory.getbasetemp() / "blocks", compress(text.getvalue().encode("utf-8-sig"))
    )
    reader = delimited.DelimitedReader(
        files.InputFile(path, ParseOptions()), tuple("abc"), ",", 1, quoted=True
    )
    with pytest.MonkeyPatch.context() as monkeypatch:
        set_block_bytes(block_bytes, monkeypatch)
        actual = {
            number: normalize_line_breaks(row, columns)
            for table, numbers in reader.read_chunks(list(columns))
            for number, row in zip(numbers, table.to_pylist(), strict=True)
        }
    assert actual == {
        number: normalize_line_breaks(row, columns)
        for number, row in enumerate(rows, 2)
        if any(row.values())
    }
