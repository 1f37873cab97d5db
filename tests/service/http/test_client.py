import shutil

import numpy as np
import pandas as pd
import polars as pl
import pytest

from clickodds import Client, errors
from tests.support.processes import TOKEN, Server, find_free_port
from tests.support.random_model import add_version, generate_rows

ROWS = generate_rows(60, seed=4)


@pytest.fixture
def client(server):
    with Client(server.url) as client:
        yield client


def test_scoring_methods_match_offline_predictions(client, predictor):
    expected = predictor.predict(ROWS)
    mixed_types = pd.DataFrame([ROWS[0] | {"slotwidth": str(ROWS[0]["slotwidth"])}, *ROWS[1:]])
    with_intervals = pd.DataFrame(ROWS).assign(band=pd.cut(range(len(ROWS)), 2))
    for rows in (
        ROWS,
        iter(ROWS),
        pl.DataFrame(ROWS),
        pd.DataFrame(ROWS),
        mixed_types,
        with_intervals,
    ):
        np.testing.assert_allclose(client.batch(rows).probabilities, expected, atol=1e-6)
    assert client.batch(pl.DataFrame(ROWS).clear()).probabilities == []
    row = ROWS[0] | {"slotprice": np.int64(ROWS[0]["slotprice"])}
    assert client.predict(row).probability == pytest.approx(expected[0], abs=1e-6)
    assert client.explain(row).probability == pytest.approx(expected[0], abs=1e-6)
    assert client.rank({}, ROWS, top_k=3).order == np.argsort(-expected)[:3].tolist()
    assert client.model().version == predictor.version


def test_error_response_raises_the_matching_exception(client, predictor):
    rows = [ROWS[0], {"slotprice": "invalid"}]
    with pytest.raises(errors.InputError) as remote:
        client.batch(rows)
    with pytest.raises(errors.InputError) as local:
        predictor.predict(rows)
    assert (str(remote.value), remote.value.row) == (str(local.value), 1)
    with pytest.raises(errors.UnauthorizedError):
        client.reload()
    with (
        Client(f"http://127.0.0.1:{find_free_port()}") as unreachable_client,
        pytest.raises(errors.UnavailableError),
    ):
        unreachable_client.model()


def test_reload_and_rollback_target_the_named_model(tmp_path, model_directory):
    first = add_version(tmp_path / "first")
    other = shutil.copytree(model_directory, tmp_path / "other")
    with Server(tmp_path / "first", other) as server:
        second = add_version(tmp_path / "first", seed=1)
        with Client(server.url, model="first", token=TOKEN) as client:
            assert (client.reload(), client.predict(ROWS[0]).version) == (second, second)
            assert (client.rollback(), client.model().version) == (first, first)
            with pytest.raises(errors.NotFoundError):
                client.reload("20000101-000000-000-00000000")
