import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clickodds import InputError, Predictor
from clickodds.schema.fields import Field, Schema
from tests.support.random_model import SCHEMA, add_version, generate_rows

TEXT_SCHEMA = Schema(fields=(*SCHEMA.fields, Field(name="title", kind="text", slots=3)))
ROWS = [row | {"title": "Red shoes"} for row in generate_rows(200)]


@pytest.fixture(scope="module", params=["fields", "sum"])
def predictor(request, tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("explained")
    add_version(model_directory, schema=TEXT_SCHEMA, rows=ROWS, layout=request.param)
    return Predictor.load(model_directory)


def compute_logit(probability):
    return math.log(probability / (1 - probability))


def index_by_field(explanation):
    return {entry.field: entry for entry in explanation.contributions}


TOKENS = st.sampled_from(["t1", "t2", "red", "new", "null", "NaN", " ", ",", "|", ";", "\t", "鞋"])
TEXTS = st.lists(TOKENS, max_size=8).map("".join)


@settings(max_examples=40)
@given(
    row=st.sampled_from(ROWS),
    overrides=st.dictionaries(st.sampled_from(["city", "tags", "title", "useragent"]), TEXTS),
)
def test_contributions_sum_to_the_logit_difference(predictor, row, overrides):
    row = row | overrides
    explanation = predictor.explain(row)
    assert explanation.probability == pytest.approx(predictor.predict([row])[0], abs=1e-6)
    total = sum(entry.contribution for entry in explanation.contributions)
    logit_difference = compute_logit(explanation.probability) - compute_logit(explanation.baseline)
    assert total == pytest.approx(logit_difference, abs=1e-5)
    # The displayed items and tokens are all that the encoder used.
    entries = index_by_field(explanation)
    displayed = {name: [item.value for item in entries[name].items] for name in ("tags", "title")}
    displayed["title"] = " ".join(displayed["title"])
    assert predictor.predict([row | displayed])[0] == pytest.approx(
        explanation.probability, abs=1e-6
    )


def test_explanation_reports_how_each_value_was_encoded(predictor):
    user_agent = "Mozilla/5.0 (Macintosh) Safari/605"
    row = {
        "city": "Atlantis",
        "useragent": user_agent,
        "slotprice": 50,
        "creative": None,
        "bidid": 7,
    }
    explanation = predictor.explain(row | {"tags": ["t1", "new"], "title": "RED hats, red"})
    entries = index_by_field(explanation)
    assert (entries["city"].status, entries["city"].contribution) == ("unseen", 0)
    assert [entries[name].status for name in ("creative", "slotwidth")] == ["missing"] * 2
    assert (entries["useragent"].value, entries["useragent"].derived) == (user_agent, "mac_safari")
    assert (entries["slotprice"].status, entries["slotprice"].derived) == ("known", "(10, 50]")
    assert [(item.value, item.unseen) for item in entries["tags"].items] == [
        ("t1", False),
        ("new", True),
    ]
    assert [(item.value, item.unseen) for item in entries["title"].items][:2] == [
        ("red", False),
        ("hats", True),
    ]
    assert explanation.ignored == ["bidid"]
    for price, bucket in [(-1, "(-inf, 0]"), (100.5, "(100, inf)")]:
        assert (
            index_by_field(predictor.explain({"slotprice": price}))["slotprice"].derived == bucket
        )


def test_row_of_unseen_values_equals_the_baseline(predictor):
    row = dict.fromkeys(TEXT_SCHEMA.columns, "new") | {"slotprice": None}
    explanation = predictor.explain(row)
    assert explanation.baseline == pytest.approx(predictor.predict([row])[0], abs=1e-6)
    assert explanation.baseline == pytest.approx(predictor.explain(ROWS[0]).baseline, abs=1e-6)
    assert not any(entry.contribution for entry in explanation.contributions)


def test_explain_rejects_misspelled_column(predictor):
    with pytest.raises(InputError, match="did you mean 'city'"):
        predictor.explain({"ctiy": 1, "creative": "c1"})
