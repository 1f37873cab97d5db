"""CSV and TSV output round-trips, whether or not a value needs quotes."""

import csv

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickodds_training.io.output import write_tables

VALUES = st.lists(st.sampled_from(["a", "é", " ", ",", '"', "\t", "\n", "\r"]), max_size=3).map(
    lambda characters: "x" * bool(characters) + "".join(characters)
)


def write_and_read(path, *chunks):
    tables = (
        pa.table(
            {
                "value": pa.array(["=before the slice", *values], pa.large_string())[1:],
                "probability": np.full(len(values), 0.1, np.float32),
            }
        )
        for values in chunks
    )
    write_tables(path, tables)
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter="," if path.suffix == ".csv" else "\t"))


@given(
    st.lists(st.lists(VALUES, max_size=3), min_size=1, max_size=4), st.sampled_from(["csv", "tsv"])
)
def test_values_round_trip(tmp_path_factory, chunks, suffix):
    header, *rows = write_and_read(tmp_path_factory.getbasetemp() / f"out.{suffix}", *chunks)
    assert header == ["value", "probability"]
    assert rows == [[value, "0.1"] for values in chunks for value in values]


@pytest.mark.parametrize("other_value", ["plain", "needs, quotes"])
def test_spreadsheet_formula_is_escaped(tmp_path, other_value):
    rows = write_and_read(tmp_path / "out.csv", [other_value, None, "=1+1", " @x", "-1.5"])
    assert [value for value, _ in rows[1:]] == [other_value, "", "'=1+1", "' @x", "-1.5"]
