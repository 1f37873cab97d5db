import numpy as np
import polars as pl
import pytest

from clickodds import Predictor
from clickodds.errors import InputError
from clickodds_training.evaluation.evaluator import EvaluationOptions, evaluate_model
from tests.support.random_model import add_version, generate_rows

LOG = pl.DataFrame(generate_rows(6)).with_columns(
    click=pl.Series([1, 0, 1, 0, 1, 0]),
    like=pl.Series([1, 0, 0, 0, 0, 0]),
    clickodds_version=pl.Series(["a", "a", "b", "b", None, None]),
    clickodds_probability=pl.Series([0.9, 0.1, 0.2, 0.8, None, None]),
    clickodds_probability_like=pl.Series([0.5, 0.5, 0.5, 0.5, None, None]),
)


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    directory = tmp_path_factory.mktemp("logged")
    add_version(directory, labels=("click", "like"))
    return Predictor.load(directory)


def test_each_version_is_measured_on_the_probabilities_that_it_served(predictor):
    report = evaluate_model(predictor, LOG, EvaluationOptions(by="clickodds_version"))
    assert (report["probabilities"], report["rows"]) == ("logged", 4)
    assert report["groups"]["a"]["log_loss"] == pytest.approx(-np.log(0.9))
    assert report["groups"]["b"]["log_loss"] == pytest.approx(-np.log(0.2))
    assert report["targets"]["like"]["predicted_over_observed"] == pytest.approx(2)


def test_rescore_ignores_the_logged_probabilities(predictor):
    report = evaluate_model(predictor, LOG, EvaluationOptions(rescore=True))
    assert report == evaluate_model(predictor, LOG.drop("clickodds_probability"))


@pytest.mark.parametrize(("value", "message"), [("1.5", "not a probability"), ("", "--rescore")])
def test_unusable_logged_probabilities_are_errors(predictor, value, message):
    with pytest.raises(InputError, match=message):
        evaluate_model(predictor, LOG.with_columns(clickodds_probability=pl.lit(value)))
