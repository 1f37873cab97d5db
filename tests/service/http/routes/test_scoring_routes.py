import gzip
import json
import math
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from clickodds import InputError
from clickodds_service.codecs.ranking import decode_rank_request
from tests.support.random_model import generate_rows

ROWS = generate_rows(1300, seed=1, city_count=400)


def test_predict_and_batch_routes_match_the_predictor(server, predictor):
    expected = predictor.predict(ROWS)
    batch = server.post("/v1/predict/batch", json={"rows": ROWS}).json()
    assert batch["version"] == predictor.version
    np.testing.assert_allclose(batch["probabilities"], expected, atol=1e-6)
    for path in ("/v1/predict", "/v1/models/ctr/predict"):
        single = server.post(path, json={"fields": ROWS[3]}).json()
        assert single == {
            "probability": pytest.approx(expected[3], abs=1e-6),
            "version": predictor.version,
        }


def test_empty_batch_returns_no_scores(server):
    assert server.post("/v1/predict/batch", json={"rows": []}).json()["probabilities"] == []


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("predict", b"", 400, "not JSON"),
        ("predict", b'{"fields": {"city": 1}', 400, "not JSON"),
        ("predict", b'{"fields": {"city": NaNs}}', 400, "not JSON"),
        ("rank", b'{"candidates": [{"city": 1}], "value_per_click": NaN}', 422, "value_per_click"),
        ("predict", b"{}", 422, "fields"),
        ("predict", b'{"city": 1}', 422, "city"),
        ("predict", b'{"fields": [1]}', 422, "must be an object"),
        ("predict", b'{"fields": {}}', 422, "none of the model's fields"),
        ("predict", b'{"fields": {"ctiy": 1, "creative": 2}}', 422, "did you mean 'city'"),
        ("predict", b'{"fields": {"city": {"a": 1}}}', 422, "field 'city'"),
        ("predict", b'{"fields": {"slotprice": 1e999}}', 422, "finite"),
        ("predict", b'{"fields": {"city": 1.5e19}}', 422, "rounded"),
        ("predict", b'{"fields": {"city": 1, "x": %b}}' % (b"[" * 40 + b"]" * 40), 422, "nested"),
        ("predict", b'{"fields": ' + b"[" * 100_000, 422, "nested"),
        ("predict", b" " * 2**21, 413, "limit"),
        ("predict/batch", b'{"rows": {}}', 422, "list of rows"),
        ("predict/batch", b'{"rows": [%b{"city": []}]}' % (b'{"city": 1},' * 700), 422, "row 700"),
        ("predict/batch", b'{"rows": [%b{}]}' % (b'{"city": 1},' * 700), 422, "row 700"),
        ("predict/batch", b'{"rows": [%b{}]}' % (b'{"city": 1},' * 100_000), 413, "100000 rows"),
        ("rank", b'{"context": [], "candidates": []}', 422, "context"),
        ("rank", b'{"candidates": [{"city": 1}], "value_per_click": [1, 2]}', 422, "2 values"),
        ("rank", b'{"candidates": [{"city": 1}], "topk": 1}', 422, "topk"),
        ("rank", b'{"context": {"City": 1}, "candidates": [{"creative": 1}]}', 422, "'city'"),
        ("models/other/predict", b"{}", 404, "ctr"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_scoring_routes_return_4xx_for_invalid_request(server, path, body, status, message):
    response = server.post(f"/v1/{path}", content=body)
    assert response.status_code == status
    assert message in response.json()["error"]


def test_gzip_body_is_decompressed_within_limits(server, predictor):
    def post_gzip(body):
        return server.post("/v1/predict", content=body, headers={"Content-Encoding": "gzip"})

    compressed = gzip.compress(json.dumps({"fields": ROWS[0]}).encode())
    assert post_gzip(compressed).json()["probability"] == pytest.approx(
        predictor.predict(ROWS[:1])[0]
    )
    assert post_gzip(compressed[:-9]).status_code == 400
    assert post_gzip(gzip.compress(bytes(2**22))).status_code == 413
    assert post_gzip(gzip.compress(b" ") + compressed).json() == post_gzip(compressed).json()
    assert post_gzip(gzip.compress(b"") * 50_000 + compressed).status_code == 413
    assert post_gzip(compressed + bytes(2**19)).status_code == 400


def test_rank_merges_the_context_into_each_candidate(server, predictor):
    context = ROWS[0]
    candidates = [{"creative": row["creative"], "tags": row["tags"]} for row in ROWS[:600]]
    candidates += [{}, {"city": None}]
    expected = predictor.predict([context | candidate for candidate in candidates])
    response = server.post("/v1/rank", json={"context": context, "candidates": candidates}).json()
    np.testing.assert_allclose(response["probabilities"], expected, atol=1e-6)
    assert sorted(response["order"]) == list(range(len(candidates)))
    assert (np.diff(np.array(response["probabilities"])[response["order"]]) <= 0).all()


def test_rank_orders_by_ecpm_if_values_are_given(server, predictor):
    values = [0.5, 300, 0, 40]
    request = {"candidates": ROWS[:4], "value_per_click": values, "top_k": 2}
    response = server.post("/v1/rank", json=request).json()
    np.testing.assert_allclose(response["ecpm"], predictor.predict(ROWS[:4]) * values * 1000, 1e-5)
    assert response["order"] == [1, 3]


def test_model_route_returns_a_valid_example(server, predictor):
    model = server.get("/v1/model").json()
    assert (model["name"], model["version"]) == ("ctr", predictor.version)
    assert [field["name"] for field in model["fields"]] == list(ROWS[0])
    assert server.post("/v1/predict", json=model["example"]).is_success


def test_openapi_schema_lists_the_model_columns(server):
    operation = server.get("/openapi.json").json()["paths"]["/v1/predict"]["post"]
    schema = operation["requestBody"]["content"]["application/json"]["schema"]
    assert list(schema["properties"]["fields"]["properties"]) == list(ROWS[0])


def test_metrics_count_requests_unseen_and_missing_values_and_unknown_columns(server):
    def get_counts():
        return np.array(
            [
                server.get_metric("requests_total", route="predict/batch", status="200"),
                server.get_metric("probability_count"),
                server.get_metric("unseen_values_total", field="city"),
                server.get_metric("missing_values_total", field="city"),
                server.get_metric("extra_names_total"),
            ]
        )

    before = get_counts()
    rows = [
        {"city": "new"},
        {"city": "newer", "bidid": 1},
        {"creative": "c1"},
        ROWS[0] | {"city": 1},
    ]
    server.post("/v1/predict/batch", json={"rows": rows}).raise_for_status()
    assert (get_counts() - before).tolist() == [1, 4, 2, 1, 1]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/predict", '{"fields": {"city": "Zürich"}}'),
        ("/v1/predict/batch", '{"rows": [{"city": "Zürich"}]}'),
    ],
)
def test_latin_1_body_is_rejected(server, path, body):
    assert server.post(path, content=body.encode()).status_code == 200
    response = server.post(path, content=body.encode("latin-1"))
    assert response.status_code == 400
    assert "UTF-8" in response.json()["error"]


def test_bare_nan_is_missing_and_text_is_unchanged(server, predictor):
    rows = [ROWS[0] | {"creative": '\\" NaN \\', "city": math.nan, "slotprice": math.nan}, ROWS[1]]
    expected = predictor.predict([rows[0] | {"city": None, "slotprice": None}, rows[1]])
    for route, key in (("predict/batch", "rows"), ("rank", "candidates")):
        response = server.post(f"/v1/{route}", content=json.dumps({key: rows}))
        np.testing.assert_allclose(response.json()["probabilities"], expected, atol=1e-6)
    body = json.dumps({"fields": rows[0]})
    assert server.post("/v1/predict", content=body).json()["probability"] == pytest.approx(
        expected[0], abs=1e-6
    )
    contributions = server.post("/v1/explain", content=body).json()["contributions"]
    assert [each["value"] for each in contributions if each["field"] == "creative"] == [
        '\\" NaN \\'
    ]


def test_long_value_list_is_rejected_without_being_decoded():
    body = b'{"candidates": [{"city": 1}], "value_per_click": [' + b"1," * 2_000_000 + b"1]}"
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"value_per_click.*more than 100000"):
            decode_rank_request(body, max_rows=100_000)
        assert tracemalloc.get_traced_memory()[1] < 2 * len(body)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("create_frame", [pl.DataFrame, pd.DataFrame, pa.Table.from_pylist])
def test_predictor_rejects_a_frame_that_lacks_columns(predictor, create_frame):
    row = {name: ROWS[0][name] for name in ("city", "slotwidth", "useragent", "slotprice")}
    with pytest.raises(InputError, match="no column 'creative', 'tags'"):
        predictor.predict(create_frame([row]))
    actual = predictor.predict(create_frame([row | {"creative": None, "tags": None}]))
    assert actual == predictor.predict([row])
