import json
import struct

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support.random_model import generate_rows

ROWS = generate_rows(700, seed=2)
INFER_PATH = "/v2/models/ctr/infer"


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        yield client


def build_tensor(name, values, binary=True):
    tensor = triton.InferInput(name, list(values.shape), np_to_triton_dtype(values.dtype))
    return tensor.set_data_from_numpy(values, binary_data=binary)


def build_tensors(binary):
    def build_column(name, dtype):
        return np.array([row[name] for row in ROWS], dtype)

    arrays = {
        "city": build_column("city", np.int32),
        "slotwidth": build_column("slotwidth", np.float32)[:, None],
        "creative": build_column("creative", object),
        "useragent": build_column("useragent", object),
        "slotprice": build_column("slotprice", np.float16),
        "tags": np.array([[*row["tags"], "", "", ""][:3] for row in ROWS], object),
        "bidid": np.arange(len(ROWS)),
    }
    return [
        build_tensor(name, values, binary or name == "slotprice") for name, values in arrays.items()
    ]


def test_health_and_metadata_routes_describe_the_live_version(client, predictor):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("ctr") and client.is_model_ready("ctr", predictor.version)
    assert not client.is_model_ready("other") and not client.is_model_ready("ctr", "1")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("ctr", predictor.version)
    assert metadata == client.get_model_metadata("ctr")
    assert [tensor["name"] for tensor in metadata["inputs"]] == list(ROWS[0])
    assert metadata["versions"] == [predictor.version]


@pytest.mark.parametrize("binary", [True, False])
def test_tritonclient_matches_offline_predictions(client, predictor, binary):
    outputs = [triton.InferRequestedOutput("probability", binary_data=binary)]
    for options in (
        {},
        {"outputs": outputs, "model_version": predictor.version},
        {"request_compression_algorithm": "gzip"},
    ):
        result = client.infer("ctr", build_tensors(binary), request_id="r1", **options)
        np.testing.assert_allclose(result.as_numpy("probability"), predictor.predict(ROWS), 0, 1e-6)
        response = result.get_response()
        assert (response["id"], response["model_version"]) == ("r1", predictor.version)
        assert ("data" in response["outputs"][0]) == ("outputs" in options and not binary)


def test_nested_data_nulls_and_nan_match_row_semantics(server, client, predictor):
    inputs = [
        {
            "name": "tags",
            "shape": [2, 2],
            "datatype": "BYTES",
            "data": [["t\u00e9", "t2"], [None, ""]],
        },
        {"name": "city", "shape": [2], "datatype": "FP64", "data": [7.0, None]},
    ]
    expected = predictor.predict([{"tags": ["té", "t2"], "city": 7}, {"city": None}])
    response = server.post(INFER_PATH, content=json.dumps({"inputs": inputs})).json()
    np.testing.assert_allclose(response["outputs"][0]["data"], expected, atol=1e-6)
    result = client.infer("ctr", [build_tensor("slotprice", np.float32([10.5, np.nan]))])
    expected = predictor.predict([{"slotprice": 10.5}, {"slotprice": None}])
    np.testing.assert_allclose(result.as_numpy("probability"), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"city": np.float32([1, 2**24 + 1])}, {}, "row 1, field 'city'.*rounds"),
        ({"slotprice": np.array([np.inf])}, {}, "finite"),
        ({"city": np.ones((1, 2), int)}, {}, "not a list"),
        ({"city": np.ones(2, int), "slotwidth": np.ones(3, int)}, {}, "has 3 rows"),
        ({"ctiy": np.ones(1, int), "creative": np.ones(1, int)}, {}, "did you mean 'city'"),
        ({"other": np.ones(1, int)}, {}, "none of the model's fields"),
        ({"city": np.ones(100_001, np.int8)}, {}, "100000 rows"),
        ({"city": np.ones(1, int)}, {"model_version": "1"}, "not served"),
        ({"city": np.ones(1, int)}, {"outputs": [triton.InferRequestedOutput("x")]}, "only output"),
    ],
)
def test_invalid_request_returns_a_descriptive_error(client, arrays, options, message):
    with pytest.raises(InferenceServerException, match=message):
        client.infer(
            "ctr", [build_tensor(name, values) for name, values in arrays.items()], **options
        )


@settings(max_examples=60)
@given(st.lists(st.binary(max_size=5), max_size=4), st.integers(0, 4), st.integers(-3, 3))
def test_binary_data_is_accepted_only_if_it_matches_the_shape(
    server, values, row_count, size_delta
):
    payload = b"".join(struct.pack("<I", len(value)) + value for value in values)
    sent_payload = payload[:size_delta] if size_delta < 0 else payload + b"\xff" * size_delta
    size = {"binary_data_size": len(sent_payload)}
    city = {"name": "city", "shape": [row_count], "datatype": "BYTES", "parameters": size}
    json_header = json.dumps({"inputs": [city]}).encode()
    headers = {"Inference-Header-Content-Length": str(len(json_header))}
    response = server.post(INFER_PATH, content=json_header + sent_payload, headers=headers)
    assert response.status_code == (
        200 if (sent_payload, row_count) == (payload, len(values)) else 422
    )


@pytest.mark.parametrize(
    ("shape", "data"), [([2, 2], [["t1", "t2", "t3"], ["t4"]]), ([2], [["t1", "t2"], []])]
)
def test_ragged_data_returns_422(server, shape, data):
    tensor = {"name": "tags", "shape": shape, "datatype": "BYTES", "data": data}
    response = server.post("/v2/models/ctr/infer", json={"inputs": [tensor]})
    assert (response.status_code, response.json()["field"]) == (422, "tags")
