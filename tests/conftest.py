import os
from pathlib import Path

import pytest
from hypothesis import settings

# Seeded, and with no deadline, since a kernel's first call compiles it.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    """The directory of real public logs, which are not part of the repository."""
    directory = os.environ.get("CLICKODDS_TEST_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("set CLICKODDS_TEST_DATA to the directory of real logs")
    return Path(directory).resolve()


# The history fixtures import lazily, so that other tests do not pay for loading torch.


@pytest.fixture(scope="session")
def interaction_directory(tmp_path_factory):
    """A synthetic interaction log: train.csv, test.csv and items.csv."""
    from clickodds_training.history.synthetic import write_feed

    directory = tmp_path_factory.mktemp("interactions")
    write_feed(directory)
    return directory


@pytest.fixture(scope="session")
def attention_options(interaction_directory):
    columns = {"label": "like", "user": "user", "item": "item", "feedback": "like,hide"}
    budget = {"effort": 0, "epochs": 4, "hidden": (32,), "history_length": 12, "batch_size": 128}
    items = interaction_directory / "items.csv"
    return columns | budget | {"items": items, "quiet": True, "report": False}


@pytest.fixture(scope="session")
def attention_result(interaction_directory, attention_options):
    from clickodds_training import train

    log, output_directory = interaction_directory / "train.csv", interaction_directory / "ranker"
    return train(log, output_directory, model="attention", **attention_options)


@pytest.fixture(scope="session")
def attention_predictor(attention_result):
    from clickodds import Predictor

    return Predictor.load(attention_result)


@pytest.fixture(scope="session")
def train_events(interaction_directory):
    import polars as pl

    return pl.read_csv(interaction_directory / "train.csv")


@pytest.fixture(scope="session")
def test_events(interaction_directory):
    import polars as pl

    return pl.read_csv(interaction_directory / "test.csv")
