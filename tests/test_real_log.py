"""From the real iPinYou sample to a live service, with default settings."""

import json
import subprocess

import numpy as np
import polars as pl
import pytest

from clickodds import Client, Predictor
from clickodds_training import train
from clickodds_training.export.verification import predict_with_torch
from tests.support.processes import CLICKODDS, Redis, Server


def run_command(*arguments):
    return subprocess.run([CLICKODDS, *arguments], check=True, capture_output=True).stdout


@pytest.fixture(scope="module")
def result(shared_data, tmp_path_factory):
    return train(shared_data / "ipinyou/train.csv", tmp_path_factory.mktemp("real") / "ctr")


@pytest.fixture(scope="module")
def test_file(shared_data):
    return shared_data / "ipinyou/test.csv"


def test_default_model_reaches_minimum_auc(result, test_file):
    assert json.loads(run_command("evaluate", result.path, test_file, "--json"))["auc"] >= 0.735


def test_all_scoring_interfaces_match_torch(result, test_file, tmp_path):
    frame = pl.read_csv(test_file, infer_schema=False)
    strings = frame.to_dicts()
    numbers = [
        {
            name: int(text) if text.isdecimal() else None if text == "null" else text
            for name, text in row.items()
        }
        for row in strings
    ]
    predictor = Predictor.load(result)
    features = predictor.scorer.encode(predictor.scorer.encoder.read_table(frame))
    expected = predict_with_torch(result.trained, predictor.embedding_table, features)

    def assert_matches(scores):
        np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-5)

    run_command("score", result.path, test_file, "--out", tmp_path / "scores.csv")
    assert_matches(pl.read_csv(tmp_path / "scores.csv", columns=["probability"]).to_series())
    with Redis() as redis:
        run_command("publish", result.path, "--redis", redis.url)
        for arguments in ([result.path], ["--redis", redis.url]):
            with Server(*arguments, cache_bytes=50_000) as server, Client(server.url) as client:
                for sent in (strings, numbers):
                    assert_matches(client.batch(sent).probabilities)
                    with server.open_raw_client() as post:
                        assert_matches(
                            [post("predict", {"fields": row})["probability"] for row in sent]
                        )


def test_row_of_unseen_values_scores_near_base_rate(result):
    predictor = Predictor.load(result)
    row = dict.fromkeys(predictor.manifest.inputs.columns, "never seen") | {"slotprice": None}
    assert 0.5 < predictor.predict([row])[0] / predictor.manifest.base_rate < 2
