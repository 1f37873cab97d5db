import json
import tracemalloc
from datetime import datetime
from decimal import Decimal
from unittest.mock import Mock

import msgspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickodds.errors import InputError
from clickodds.features.encoder import Encoder
from clickodds.inputs.arrow_reader import read_arrow_table
from clickodds.inputs.json_reader import MAX_NESTING, MAX_UNKNOWN_COLUMNS, JsonReader
from clickodds.inputs.python_reader import read_rows
from clickodds.inputs.validation import is_probable_typo
from clickodds.schema.fields import Field, Schema
from clickodds.serialization import ITEM_SEPARATOR

TEXT = st.text(
    st.characters(codec="utf-8", exclude_characters="\x1e") | st.sampled_from('"\\{}[],')
)
SCALAR = (
    TEXT
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.booleans()
    | st.none()
)
JSON_VALUE = st.recursive(
    SCALAR, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=4
)
ROW = st.fixed_dictionaries(
    {},
    optional={
        "a": SCALAR,
        "extra": JSON_VALUE,
        'é"': SCALAR,
        "items": st.lists(SCALAR, max_size=3),
    },
)


def read_json(text, columns=("a",), list_columns=()):
    raw = msgspec.json.decode(text, type=msgspec.Raw)
    return list(JsonReader(columns, list_columns).read_array(raw, 2))


def format_value(value):
    if isinstance(value, list):
        return "".join(format_value(item) + ITEM_SEPARATOR for item in value)
    return value if isinstance(value, str) else json.dumps(value)


@given(st.lists(ROW, max_size=4), st.booleans(), st.sampled_from([None, 1, "\t"]))
def test_json_reader_matches_json_loads(rows, ascii_only, indent):
    columns = ("items", "a", 'é"')
    text = json.dumps(rows, ensure_ascii=ascii_only, indent=indent)
    actual = [
        {
            name: batch.get_text(row, index)
            for index, name in enumerate(columns)
            if batch.present_mask[row, index]
        }
        for batch in read_json(text, columns, ["items"])
        for row in range(len(batch))
    ]
    expected = [
        {name: format_value(row[name]) for name in columns if name in row}
        for row in json.loads(text)
    ]
    assert actual == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"a": 1}, {"a": 1}, 7]', "row 2: a row must be an object"),
        ('[{"a": {"b": 1}}]', "field 'a': expected a string"),
        ('[{"a": [1]}]', "field 'a': expected a string"),
        ('{"a": 1}', "expected a list of rows"),
        ('[{"b": ' + "[" * (MAX_NESTING + 1) + "]" * (MAX_NESTING + 1) + "}]", "nested more than"),
        (
            json.dumps([dict.fromkeys(range(MAX_UNKNOWN_COLUMNS + 1))]),
            "unknown column names",
        ),
    ],
    ids=range(6),
)
def test_json_reader_rejects_invalid_row_structure(text, message):
    with pytest.raises(InputError, match=message):
        read_json(text)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pa.array([2**63 - 1, None]), ["9223372036854775807", ""]),
        (pa.array([1e12, 0.5, None]), ["1000000000000", "0.5", ""]),
        (pa.array([0.1], pa.float32()), ["0.1"]),
        (pa.array(["a", "b", None, "c"]).slice(1), ["b", "", "c"]),
        (pa.array(["a", None, "a"]).dictionary_encode(), ["a", "", "a"]),
        (pa.chunked_array([["a"], [], ["b"]]), ["a", "b"]),
        (pa.array([[0], [1, 2], None, []]).slice(1), [f"1{ITEM_SEPARATOR}2", "", ""]),
        (pa.array([Decimal("1.50")]), ["1.50"]),
        (pa.nulls(1), [""]),
    ],
)
def test_arrow_values_are_formatted_as_csv_text(values, expected):
    batch = read_arrow_table(pa.table({"x": values}), ["x"], ["x"])
    assert [batch.get_text(row, 0) for row in range(len(batch))] == expected


def test_dictionaries_and_frames_have_equal_hashes():
    fields = (
        Field(name="id"),
        Field(name="tags", kind="list", slots=2),
        Field(name="at", derive="hour"),
    )
    encoder = Encoder(Schema(fields=fields))
    rows = [
        {"id": 7, "tags": ["a", "b"], "at": datetime(2024, 1, 2, 3)},
        {"id": None, "tags": [], "at": None},
    ]
    expected, *others = (
        encoder.hash_batch(next(read_rows(encoder, input_rows)))
        for input_rows in (
            rows,
            pd.DataFrame(rows),
            pl.DataFrame(rows),
            pd.DataFrame(rows).to_dict("records"),
        )
    )
    for hashes in others:
        np.testing.assert_array_equal(hashes, expected)


@pytest.mark.parametrize(
    ("name", "column", "is_typo"),
    [
        ("Slot_Width", "slotwidth", True),
        ("slotwidht", "slotwidth", True),
        ("slotheight", "slotwidth", False),
        ("C22", "C21", False),
        ("id", "ip", False),
    ],
)
def test_is_probable_typo(name, column, is_typo):
    assert is_probable_typo(name, column) == is_typo


def test_validation_rejects_typos_and_rows_without_known_columns():
    fields = (Field(name="city"), Field(name="slotprice"))
    encoder = Encoder(Schema(fields=fields, left_out={"slotprices": "ignored"}))

    def validate_rows(*rows):
        return encoder.validate_and_hash(next(read_rows(encoder, rows)))

    assert (
        len(
            validate_rows(
                {"city": 1, "new": 2}, {"city": 1, "ctiy": 1}, {"city": 1, "slotprices": 1}
            )
        )
        == 3
    )
    with pytest.raises(InputError, match=r"row 1, field 'ctiy'.*did you mean 'city'"):
        validate_rows({"city": 1}, {"ctiy": 1, "slotprice": 2})
    with pytest.raises(InputError, match="row 0: none of the model's fields"):
        validate_rows({"other": 1})


def test_typo_check_runs_only_for_similar_names(monkeypatch):
    typo_check = Mock(wraps=is_probable_typo)
    monkeypatch.setattr("clickodds.inputs.validation.is_probable_typo", typo_check)
    encoder = Encoder(Schema(fields=(Field(name="country"), Field(name="publisher"))))
    others = {f"other{index}": 1 for index in range(1000)}
    rows = [{"country": 1, "Country": 1} | others, {"publisher": 1}, {"Country": 1}]
    with pytest.raises(InputError, match="row 2, field 'Country'"):
        encoder.validate_and_hash(next(read_rows(encoder, rows)))
    assert typo_check.call_count == 1


def test_tokenizing_a_chunk_does_not_copy_the_input_buffer():
    fields = (Field(name="title", kind="text", slots=2), Field(name="price", kind="number"))
    encoder = Encoder(Schema(fields=fields))
    rows = [{"title": "Red shoes"}, {"price": "cheap", "other": "x" * 2**22}]
    first, second = encoder.json_reader.read_array(msgspec.Raw(msgspec.json.encode(rows)), 1)
    tracemalloc.start()
    try:
        hashes = encoder.hash_batch(first)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
    assert (hashes == encoder.hash_batch(next(read_rows(encoder, [{"title": "red, SHOES"}])))).all()
    with pytest.raises(InputError, match="field 'price': 'cheap'"):
        encoder.hash_batch(second)


def test_context_hashes_are_cached_across_candidate_chunks():
    encoder = Encoder(Schema(fields=(Field(name="city"), Field(name="creative"))))
    context = next(read_rows(encoder, [{"city": "Oslo"}]))
    candidates = next(read_rows(encoder, [{"creative": 1}]))
    merged = encoder.hash_batch(next(read_rows(encoder, [{"city": "Oslo", "creative": 1}])))
    assert (encoder.validate_and_hash(candidates, context) == merged).all()
    context.data[:] = 0  # Hashing the context again would now give a different result.
    assert (encoder.validate_and_hash(candidates, context) == merged).all()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"id": b"abc"}], "bytes"),
        ([{"id": 1, "other": [b"abc"]}], "bytes"),
        ([{"id": 1, "price": float("inf")}], "infinite"),
        ([{"id": "\ud800"}], "JSON"),
        (pd.Series({"id": 1}), "single row in a list"),
        (pl.DataFrame({"id": [1, 2**24 + 1]}).cast(pl.Float32), "row 1, field 'id'.*rounds"),
    ],
)
def test_read_rows_rejects_values_with_lossy_conversion(rows, message):
    encoder = Encoder(Schema(fields=(Field(name="id"), Field(name="price", kind="number"))))
    with pytest.raises(InputError, match=message):
        list(read_rows(encoder, rows))
    large_price = pl.DataFrame({"id": [1], "price": [2**30]}).cast(pl.Float32)
    assert len(next(read_rows(encoder, large_price))) == 1
