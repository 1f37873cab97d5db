"""The example request is public, so it has no rare value of the log."""

from pathlib import Path

import polars as pl
import pytest

from clickodds import Predictor
from clickodds.artifacts.bundle import Bundle
from clickodds.artifacts.upgrade import upgrade_manifest
from clickodds.schema.example import build_example_row
from clickodds.schema.fields import Field, Schema
from clickodds.schema.openrtb.mapping import RequestMapping
from clickodds_training.config.data_settings import DataSettings
from clickodds_training.preprocessing.prepare import prepare_dataset

STORED_MODEL = Path(__file__).parents[2] / "stored/format-1/ctr"


def test_values_that_tie_for_most_frequent_are_not_in_the_example():
    rows = [
        {
            "email": f"u{index % 200}@mail.test",
            "query": f"q{index % 150}",
            "city": "Oslo" * (index % 3 + 1),
        }
        | {"click": int(index % 7 == 0)}
        for index in range(1000)
    ]
    settings = DataSettings(categorical=("email", "query"))
    example = prepare_dataset(pl.DataFrame(rows), settings).example_row
    assert example == {"email": "example", "query": "example", "city": "Oslo"}


def test_frequent_personal_values_are_not_in_the_example():
    fields = Field(name="ip", derive="network"), Field(name="contact"), Field(name="site")
    sample = {"ip": ["10.1.2.3"] * 99, "contact": ["a@mail.test"] * 99, "site": ["news"] * 99}
    expected = {"ip": "192.0.2.1", "contact": "example", "site": "news"}
    assert build_example_row(Schema(fields=fields), sample) == expected


def test_format_1_example_is_replaced_by_a_valid_request():
    predictor = Predictor.load(STORED_MODEL)
    example = predictor.manifest.example
    assert (example["IP"], example["domain"], example["slotprice"]) == ("192.0.2.1", "example", "0")
    assert 0 < predictor.predict([example])[0] < 1


@pytest.mark.parametrize(("column", "expected"), [("city", True), ("user_id", False)])
def test_format_1_keeps_zero_ids_only_if_they_are_features(column, expected):
    manifest = Bundle.open(STORED_MODEL).manifest
    mapping = RequestMapping(columns={column: "device.ifa"})
    schema = manifest.inputs.model_copy(update={"openrtb": mapping})
    upgraded = upgrade_manifest(manifest.model_copy(update={"inputs": schema}))
    assert upgraded.inputs.openrtb.keep_zero_ids is expected
