"""Target leakage detection."""

import polars as pl
import pytest

from clickodds_training.config.settings import Settings
from clickodds_training.io.log_reader import open_log
from clickodds_training.preprocessing.prepare import prepare_dataset
from clickodds_training.reporting.leakage import find_leakage
from tests.support.training_data import (
    generate_interaction_log,
)

LOG, _ = generate_interaction_log()
CLICKED, ROW = pl.col("click") == 1, pl.int_range(pl.len())


def find_leakage_in(data, **options):
    settings = Settings(**options)
    return find_leakage(prepare_dataset(data, settings), open_log(data, settings))


def select_where(condition, then, otherwise):
    return pl.when(condition).then(then).otherwise(otherwise)


# Equal to the label for one device, and noise for the others.
CONDITIONAL_LEAK = select_where(pl.col("device") == "d2", CLICKED, ROW % 4 == 0)
AS_CATEGORICAL = {"categorical": "x"}  # Otherwise, preprocessing would exclude the column.


@pytest.mark.parametrize(
    ("column", "options", "evidence"),
    [
        (
            select_where(CLICKED & (ROW % 3 == 0), pl.lit("yes"), pl.lit("no")),
            AS_CATEGORICAL,
            "'x' is 'yes' on",
        ),
        (select_where(CLICKED, None, ROW % 5), AS_CATEGORICAL, "'x' is missing on"),
        (select_where(CLICKED, pl.format("o{}", ROW), None), AS_CATEGORICAL, "a rare value"),
        (
            select_where(CLICKED, 1 + ROW % 40, 0),
            {"numeric": "x"},
            "'x' alone gives an AUC of 1.000",
        ),
        (
            select_where(CLICKED, pl.lit("Thank You"), pl.lit("you")),
            {"text": "x"},
            "contains 'thank' on",
        ),
        (
            select_where(CONDITIONAL_LEAK, pl.lit("a,null,b"), pl.lit("a")),
            {"list": "x"},
            "'d2', 'x' contains 'b' on",
        ),
    ],
)
def test_injected_leakage_is_detected_and_described(column, options, evidence):
    findings = find_leakage_in(LOG.with_columns(x=column), **options)
    assert {finding.column for finding in findings} == {"x"}
    assert any(finding.is_severe and evidence in finding.evidence for finding in findings)


def test_log_without_leakage_has_no_findings():
    assert (
        find_leakage_in(LOG)
        == find_leakage_in(LOG, keep_negatives=0.1)
        == find_leakage_in(LOG.head(60))
        == []
    )


def test_only_ipinyou_usertag_leaks_in_real_logs(shared_data):
    findings = find_leakage_in(shared_data / "ipinyou/train.csv", list="usertag")
    assert "where 'advertiser' is '1458', 'usertag' contains '11278'" in findings[0].evidence
    assert findings[0].is_severe
    assert {finding.column for finding in findings} == {"usertag"}
    for name in ("ipinyou", "avazu", "movielens-pairs"):
        assert find_leakage_in(shared_data / name / "train.csv") == []
