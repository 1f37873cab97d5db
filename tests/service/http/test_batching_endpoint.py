"""Simultaneous requests are scored together, and each gets its own result."""

from collections import Counter

import numpy as np
import pytest

from clickodds import Predictor
from tests.support.concurrency import post_simultaneously
from tests.support.processes import Server
from tests.support.random_model import add_version, generate_rows

ROWS = generate_rows(60, seed=1, city_count=400)


def post_rows(server, rows):
    return post_simultaneously(server, [("/v1/predict", {"fields": row}) for row in rows])


def get_batch_totals(server):
    """Return the number of forward passes and of rows scored so far."""
    return np.array([server.get_metric("batch_rows_count"), server.get_metric("batch_rows_sum")])


def test_single_row_requests_are_scored_in_one_batch(server, predictor):
    totals_before = get_batch_totals(server)
    probabilities = [body["probability"] for _, body in post_rows(server, ROWS)]
    assert (get_batch_totals(server) - totals_before).tolist() == [1, len(ROWS)]
    np.testing.assert_allclose(probabilities, predictor.predict(ROWS), atol=1e-6)


def test_invalid_request_does_not_fail_its_batch(server, predictor):
    rows = [row if index % 5 else row | {"slotprice": "high"} for index, row in enumerate(ROWS)]
    expected, totals_before = predictor.predict(ROWS), get_batch_totals(server)
    for index, (status, body) in enumerate(post_rows(server, rows)):
        if index % 5:
            assert body["probability"] == pytest.approx(expected[index], abs=1e-6)
        else:
            assert (status, body["field"], "row" in body) == (422, "slotprice", False)
    assert (get_batch_totals(server) - totals_before).tolist() == [1, 48]


def test_unknown_column_limit_applies_per_request(server):
    rows = [{"city": 1} | {f"x{row}_{n}": 0 for n in range(600)} for row in range(2)]
    assert [status for status, _ in post_rows(server, rows)] == [200, 200]


def test_small_requests_to_different_routes_share_a_forward_pass(server, predictor):
    row_lists = [ROWS[start : start + 1 + start % 7] for start in range(40)]
    requests = [
        ("/v1/rank", {"candidates": rows})
        if len(rows) % 2
        else ("/v1/predict/batch", {"rows": rows})
        for rows in row_lists
    ]
    totals_before = get_batch_totals(server)
    for rows, (_, body) in zip(row_lists, post_simultaneously(server, requests), strict=True):
        np.testing.assert_allclose(body["probabilities"], predictor.predict(rows), atol=1e-6)
    # The first request runs immediately, and the others share the second pass.
    assert (get_batch_totals(server) - totals_before).tolist() == [2, sum(map(len, row_lists))]


def test_sticky_canary_splits_a_batch_by_row(tmp_path):
    versions = [add_version(tmp_path, seed) for seed in range(2)]
    rows = [row | {"user": index} for index, row in enumerate(ROWS)]
    expected = {name: Predictor.load(tmp_path / name).predict(rows) for name in versions}
    with Server(tmp_path) as server:
        server.post_admin(
            "canary", version=versions[0], share=0.5, sticky="user"
        ).raise_for_status()
        assigned = [server.post("/v1/predict", json={"fields": r}).json()["version"] for r in rows]
        assert set(assigned) == set(versions)
        for invalid_rows in ([], [{"slotprice": "high"}], [{"city": {}}], [{"user": {}}]):
            responses = post_rows(server, rows + invalid_rows)
            assert Counter(status for status, _ in responses)[422] == len(invalid_rows)
            for index, version in enumerate(assigned):
                probability = pytest.approx(expected[version][index], abs=1e-6)
                assert responses[index][1] == {"probability": probability, "version": version}
