"""`compare` and `paper-table`."""

import json

import polars as pl
import pytest
from typer.testing import CliRunner

from clickodds import Predictor
from clickodds.errors import InputError
from clickodds_cli.main import app
from clickodds_training import train
from clickodds_training.config.settings import Settings
from clickodds_training.data.synthetic import SyntheticDataGenerator
from clickodds_training.evaluation.evaluator import evaluate_model
from clickodds_training.pipelines import paper_table
from clickodds_training.pipelines.comparison import build_model_configs
from tests.support.training_data import generate_interaction_log

FAST_OPTIONS = ("--effort", 0, "--epochs", 1)


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def log_arguments(tmp_path_factory):
    directory = tmp_path_factory.mktemp("logs")
    for seed, name in enumerate(("log.csv", "test.csv")):
        generate_interaction_log(seed=seed)[0].rename({"click": "sale"}).write_csv(directory / name)
    return directory / "log.csv", "--test", directory / "test.csv", "--label", "sale"


@pytest.fixture(scope="module")
def ipinyou(tmp_path_factory):
    """Synthetic rows, as two files and also in the directory structure of make-ipinyou-data."""
    directory = tmp_path_factory.mktemp("ipinyou")
    for seed, split in enumerate(("train", "test")):
        rows, _ = SyntheticDataGenerator(click_rate=0.2).generate_frame(2000, seed)
        rows = rows.filter(pl.col("advertiser").is_in([1458, 3386, 3427]))
        rows.write_csv(directory / f"{split}.csv")
        for (advertiser,), advertiser_rows in rows.group_by("advertiser"):
            (directory / str(advertiser)).mkdir(exist_ok=True)
            advertiser_rows.write_csv(directory / f"{advertiser}/{split}.log.txt", separator="\t")
    return directory


def test_compare_matches_train_and_evaluate(log_arguments, tmp_path):
    options = "--models", "fm", "--effort", 0, "--out", tmp_path / "r.html"
    metrics = json.loads(invoke_cli("compare", *log_arguments, *options, "--json"))
    assert list(metrics) == ["lr", "fm"]
    assert metrics["fm"]["auc"] > metrics["lr"]["auc"] + 0.1
    result = train(
        log_arguments[0], tmp_path, model="fm", label="sale", effort=0, report=False, quiet=True
    )
    expected = evaluate_model(Predictor.load(result), log_arguments[2])
    assert metrics["fm"]["log_loss"] == pytest.approx(expected["log_loss"])
    html = (tmp_path / "r.html").read_text()
    assert "4,000 test rows" in html
    assert f"{expected['auc']:.4f}" in html


def test_compare_accepts_test_log_without_clicks(log_arguments, tmp_path):
    pl.read_csv(log_arguments[2]).filter(sale=0).write_csv(test_path := tmp_path / "none.csv")
    options = "--label", "sale", "--models", "lr", "--out", tmp_path / "r.html"
    row = invoke_cli(
        "compare", log_arguments[0], "--test", test_path, *options, *FAST_OPTIONS
    ).splitlines()[2]
    assert row.split()[:2] == ["lr", "-"]
    assert (tmp_path / "r.html").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--models", "fm,fmm"), "no model 'fmm'"),
        (("--out", "log.csv"), "must end in .html"),
        (("--label", "sail"), "did you mean 'sale'"),
        (("--models", "pnn", "--preset", "paper"), "the paper has no model 'pnn'"),
    ],
)
def test_compare_rejects_invalid_option(log_arguments, options, message):
    with pytest.raises(InputError, match=message):
        invoke_cli("compare", *log_arguments[: 3 if "--label" in options else None], *options)


def test_paper_table_is_equal_for_directory_and_file_input(ipinyou):
    by_directory = paper_table.split_by_directory(ipinyou, Settings())
    paths = [ipinyou / "train.csv"], [ipinyou / "test.csv"]
    by_column = paper_table.split_by_column(*paths, Settings())
    for splits in (by_directory, by_column):
        assert list(paper_table.select_splits(splits, ())) == ["1458", "3386", "all"]
        pooled = splits["all"][0].read_batches({"click": "verbatim"})
        assert sum(map(len, pooled)) == len(pl.read_csv(paths[0][0]))
    configs = build_model_configs([], effort=0, quiet=True)
    directory_aucs, column_aucs = (
        paper_table.evaluate_splits({"x": splits["3386"]}, configs)
        for splits in (by_directory, by_column)
    )
    assert directory_aucs == column_aucs
    assert directory_aucs["x"]["lr"] > 0
    with pytest.raises(InputError, match="no advertiser '2997'; choose from 1458, 3386, 3427, all"):
        paper_table.select_splits(by_directory, ["2997"])


def test_paper_table_has_the_columns_of_the_paper(ipinyou):
    header, _, row = invoke_cli(
        "paper-table", ipinyou, "--advertisers", "all", *FAST_OPTIONS
    ).splitlines()
    assert header.split() == ["Advertiser", "LR", "FM", "FNN", "SNN-DAE", "SNN-RBM"]
    assert [cell[-1] for cell in row.split()] == ["l", *"%%%%%"]


def test_compare_requires_sampling_rate_of_test_log(run_failing_cli, tmp_path):
    for seed, name in enumerate(("log.csv", "test.csv")):
        generate_interaction_log(500, seed)[0].write_csv(tmp_path / name)
    command = ("compare", tmp_path / "log.csv", "--test", tmp_path / "test.csv")
    assert "specify --test-negative-rate" in run_failing_cli(*command, "--negative-rate", 0.5)
