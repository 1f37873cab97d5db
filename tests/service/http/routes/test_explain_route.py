import msgspec
import pytest

from tests.support.random_model import generate_rows

ROW = generate_rows(1, seed=5)[0] | {"city": "Atlantis", "bidid": 1}


def test_explain_route_matches_the_predictor(server, predictor):
    explanation = server.post("/v1/explain", json={"fields": ROW}).json()
    assert explanation == msgspec.to_builtins(predictor.explain(ROW))
    prediction = server.post("/v1/predict", json={"fields": ROW}).json()
    assert explanation["probability"] == pytest.approx(prediction["probability"], abs=1e-6)


def test_explain_route_records_no_score_metrics(server):
    names = ("probability_count", "batch_rows_count", "unseen_values_total", "extra_names_total")
    expected = [server.get_metric(name) for name in names]
    server.post("/v1/models/ctr/explain", json={"fields": ROW}).raise_for_status()
    assert [server.get_metric(name) for name in names] == expected


def test_explain_and_predict_return_the_same_error_for_invalid_row(server):
    body = {"fields": {"slotprice": "high"}}
    response = server.post("/v1/explain", json=body)
    assert response.status_code == 422
    assert response.json() == server.post("/v1/predict", json=body).json()
