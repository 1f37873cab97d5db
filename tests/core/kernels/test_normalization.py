from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickodds.errors import InputError
from clickodds.features.encoder import Encoder
from clickodds.kernels.hashing import hash_name
from clickodds.kernels.tokenization import tokenize_text
from clickodds.schema.fields import Field, Schema
from clickodds.schema.normalization import NULL_TOKENS


def hash_values(values, **field_options):
    encoder = Encoder(Schema(fields=(Field(name="x", **field_options),)))
    hashes = encoder.hash_batch(encoder.read_table(pa.table({"x": values})))
    return hashes.tolist() if "slots" in field_options else hashes[:, 0].tolist()


def test_hashes_match_values_stored_in_bundles():
    assert hash_name("city") == 0x4767059FD8B9F7D0
    assert hash_name("a name of more than eight bytes") == 0xAE7B08E566D97AE3
    pinned = {
        "": 0x1E2DD80DB9BC2A99,
        "7": 0x491BA8E8BF9E38FB,
        "-1.5": 0x33D1B967327C5A83,
        "9223372032561069219": 0xD8DFA524EC02431F,
        "Beijing": 0x4439B923F622E9D7,
        "é" * 9: 0x243C02E1866AB001,
    }
    assert hash_values(list(pinned)) == list(pinned.values())
    assert hash_values([0, 2], kind="number", edges=(1,)) == [
        0xC36908240545F29F,
        0x0F498981CF2E3B0D,
    ]


@pytest.mark.parametrize(
    "representations",
    [
        ["7", "07", "7.0", " 7 ", "+7", "7.", "0.7e1", "70e-1"],
        ["-1234567.", "-1.234567e6", "-1.234567E+06", "-1234567.0000e0", "-00001234567"],
        ["0", "00", "-0", "0.0", "false", "FALSE"],
        ["1", "1.0", "true", "True"],
        ["", " ", None, *NULL_TOKENS],
    ],
)
def test_equivalent_representations_have_equal_hashes(representations):
    assert len(set(hash_values(representations))) == 1


def test_distinct_values_have_distinct_hashes():
    values = [
        "1e5",
        "100000",
        "1E5",
        "10e4",
        "Na",
        "",
        "a",
        "A",
        "-",
        ".",
        "1.2.3",
        "-7",
        "7",
        "70",
    ]
    values += [str(10**30), str(10**30 + 1)]
    assert len(set(hash_values(values))) == len(values)


@given(st.lists(st.decimals(-(10**22), 10**22, places=3), min_size=2, max_size=20))
def test_numbers_have_equal_hashes_only_when_equal(numbers):
    texts = [f"{number:f}" for number in numbers]
    texts += [text + "00" for text in texts]
    pairs = set(zip(map(Decimal, texts), hash_values(texts), strict=True))
    assert (
        len(pairs)
        == len({value for value, _ in pairs})
        == len({value_hash for _, value_hash in pairs})
    )


@pytest.mark.parametrize("rounded", ["1.5e+19", "1.23457E+11", "1.5304589014772853e+19"])
def test_rounded_id_is_rejected(rounded):
    with pytest.raises(InputError, match=r"row 1, field 'x'.*rounded"):
        hash_values(["1", rounded])


@given(st.lists(st.text("07a. \0", max_size=17), min_size=1, max_size=30))
def test_hash_cache_does_not_change_hashes(values):
    assert hash_values(values * 300) == hash_values(values) * 300


def test_bucket_includes_its_upper_boundary():
    hashes = hash_values(
        ["-3", "0", "0.5", "10", "1e1", "10.01", "", "NaN"], kind="number", edges=(0, 10)
    )
    assert [hashes.index(value_hash) for value_hash in hashes] == [0, 0, 2, 2, 2, 5, 6, 6]


@pytest.mark.parametrize("invalid_number", ["inf", "-Infinity", "1e999", "ten", "1,5"])
def test_numeric_field_rejects_non_finite_value(invalid_number):
    with pytest.raises(InputError, match="not a finite number"):
        hash_values([invalid_number], kind="number")


def test_list_is_split_on_any_separator_and_truncated():
    a, b, missing = hash_values(["a", "7", ""])
    hashes = hash_values(["a,7", " a | 07 ;c", "a,,null", ""], kind="list", slots=2)
    assert hashes == [[a, b], [a, b], [a, 0], [missing, 0]]


def test_tokenize_text():
    assert tokenize_text("Toy  Story (1995), ÉTÉ", 9) == ["toy", "story", "1995", "été"]
    assert tokenize_text("东京abc", 9) == ["东", "京", "abc"]
    assert tokenize_text("a b c", 2) == ["a", "b"]
    assert tokenize_text("null", 9) == []
    assert hash_values(["Red, SHOES!"], kind="text", slots=3) == hash_values(
        ["red|shoes"], kind="list", slots=3
    )
