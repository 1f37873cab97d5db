"""Per-field normalization: which spellings get the same hash, by every route."""

import json
import unicodedata

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clickodds.errors import InputError
from clickodds.features.encoder import Encoder
from clickodds.features.value_labels import split_items
from clickodds.inputs.python_reader import read_rows
from clickodds.schema.fields import Field, Schema
from clickodds.schema.normalization import NULL_TOKENS, Normalization

LIST_RULES = Normalization(unicode=True, list_literals=True, unordered=True)
LIST_FIELD = Field(name="x", kind="list", slots=4, normalization=LIST_RULES)
WITHOUT_NA = tuple(token for token in NULL_TOKENS if token != "NA")


def hash_values(field, values):
    """Hash through JSON, with a second field that the first must not overwrite."""
    encoder = Encoder(Schema(fields=(field, Field(name="other"))))
    (batch,) = read_rows(encoder, [{"x": value, "other": "a"} for value in values])
    hashes = encoder.hash_batch(batch)
    assert len(set(hashes[:, field.slots])) == 1
    return [tuple(row) for row in hashes[:, encoder.schema.get_row_columns("x")].tolist()]


@pytest.mark.parametrize(
    ("rules", "groups"),
    [
        ({}, [["4.1", "4.10", 4.1], ["7", "007"], ["NA", ""], ["é"], ["e\u0301"], ["é\xa0"]]),
        ({"trailing_zeros": True}, [["4.1", 4.1], ["4.10"], ["7", "7.0", "07", 7.0], ["70", 70]]),
        ({"leading_zeros": True}, [["7", 7, "7.0"], ["07"], ["007"], ["0.5", ".50"]]),
        ({"null_tokens": WITHOUT_NA}, [["NA", " NA "], ["", None, "NULL", "N/A", " "]]),
        (
            {"unicode": True},
            [["é", "e\u0301", "é\xa0", "\ufeffé"], ["a b", "a\xa0b"], ["7", "7\xa0"], ["", "\xa0"]],
        ),
    ],
)
@pytest.mark.parametrize("repeat_count", [1, 100], ids=["uncached", "cached"])
def test_spellings_are_equal_only_within_a_group(rules, groups, repeat_count):
    field = Field(name="x", normalization=Normalization(**rules))
    hash_sets = [set(hash_values(field, group * repeat_count * 2)) for group in groups]
    assert [len(hashes) for hashes in hash_sets] == [1] * len(groups)
    assert len(set.union(*hash_sets)) == len(groups)


@pytest.mark.parametrize(
    ("items", "texts"),
    [
        ([1, 20], ["[1, 20]", "[ 1 20]", "{1,20}", "(1, 20)", "ARRAY[1,20]", "['1', '20']"]),
        ([1, 20], ["[np.int64(1), np.int64(20)]", "array([ 1, 20], dtype=int32)"]),
        (["a b", "c"], ["['a b'\n 'c']", '{"a b",c}', "[a b, c]", "[np.str_('a b'), None, 'c']"]),
        (["it's", "é"], ["ARRAY['it''s','é']", "[it's, é]", '["it\'s", "e\\u0301"]']),
        (["[a]", "[b]"], ["[a]|[b]", '["[a]", "[b]"]']),
        ([], ["[]", "{}", "set()", "()", "[null]", ""]),
    ],
)
def test_list_literal_has_the_items_of_the_array(items, texts):
    assert set(hash_values(LIST_FIELD, texts)) == set(hash_values(LIST_FIELD, [items]))


@given(st.lists(st.text("ab é\u0301'\"\\[]😀", min_size=1, max_size=4), min_size=2, max_size=6))
@settings(max_examples=100)
def test_printed_list_has_the_hashes_of_the_array(items):
    texts = [json.dumps(items), repr(items), repr(tuple(items)), str(np.array(items))]
    assert set(hash_values(LIST_FIELD, texts)) == set(hash_values(LIST_FIELD, [items]))


@given(st.text(st.characters(codec="utf-8", min_codepoint=33), max_size=5))
@settings(max_examples=200)
def test_unicode_forms_have_equal_hashes(text):
    field = Field(name="x", normalization=Normalization(unicode=True))
    forms = [text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)]
    assert len(set(hash_values(field, forms))) == 1


def test_truncation_of_a_long_list_does_not_depend_on_item_order():
    random = np.random.default_rng(0)
    lists = [random.permutation(30).tolist() for _ in range(20)]
    (hashes,) = set(hash_values(LIST_FIELD, lists))
    kept_items = split_items(LIST_FIELD, str(lists[0]))
    assert hash_values(LIST_FIELD, [kept_items]) == [hashes]


def test_numeric_field_reads_its_placeholders_as_missing_and_rejects_other_text():
    rules = Normalization(unicode=True, null_tokens=(*NULL_TOKENS, "?"))
    field = Field(name="x", kind="number", edges=(1,), dimension=1, normalization=rules)
    assert hash_values(field, ["?", "2\xa0"]) == hash_values(field, [None, 2])
    encoder = Encoder(Schema(fields=(field,)))
    with pytest.raises(InputError, match="'oops' is not a finite number") as error:
        encoder.hash_batch(encoder.read_table(pa.table({"x": ["1", "?", "?", "oops"]})))
    assert error.value.row == 3
