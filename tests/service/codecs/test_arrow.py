import io
import subprocess
import sys
from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.bodies import decode_arrow_scores, encode_arrow_body
from clickodds_service.codecs.arrow_ipc import decode_arrow_columns
from clickodds_service.settings import Settings
from tests.support.random_model import generate_rows

ROWS = generate_rows(1300, seed=3)
TABLE = pa.Table.from_pylist(ROWS)
STREAM_MEDIA_TYPE = "application/vnd.apache.arrow.stream"


def post_batch(server, body, **headers):
    return server.post("/v1/predict/batch", content=body, headers=headers)


def encode_stream(*arguments):
    body, _ = encode_arrow_body(*arguments)
    return body


def write_to_bytes(write):
    write(file := io.BytesIO())
    return file.getvalue()


def replace_column(name, values):
    return TABLE.drop_columns([name]).append_column(name, values)


BODY_BUILDERS = {
    "stream": lambda: encode_stream(TABLE),
    "batches": lambda: encode_stream(pa.Table.from_batches(TABLE.to_batches(100)), "zstd"),
    "dictionary": lambda: encode_stream(replace_column("city", TABLE["city"].dictionary_encode())),
    "floats": lambda: encode_stream(replace_column("city", TABLE["city"].cast(pa.float64()))),
    "unused column": lambda: encode_stream(
        TABLE.append_column("x", pa.array([{"a": 1}] * len(ROWS)))
    ),
    "feather": lambda: write_to_bytes(lambda file: pa.feather.write_feather(TABLE, file)),
    "polars stream": lambda: write_to_bytes(pl.DataFrame(TABLE).write_ipc_stream),
    "polars file": lambda: write_to_bytes(
        pl.DataFrame(TABLE).cast({"city": pl.Categorical}).write_ipc
    ),
}


@pytest.mark.parametrize("kind", BODY_BUILDERS)
def test_arrow_request_matches_offline_predictions_in_the_same_format(server, predictor, kind):
    body = BODY_BUILDERS[kind]()
    response = post_batch(server, body).raise_for_status()
    reader = pa.ipc.open_file if body.startswith(b"ARROW1") else pa.ipc.open_stream
    table = reader(response.content).read_all()
    np.testing.assert_allclose(table["probability"], predictor.predict(ROWS), atol=1e-6)
    assert table.schema.metadata[b"version"].decode() == predictor.version


_ARRAYS = st.one_of(
    *(
        st.lists(st.none() | values, min_size=1).map(partial(pa.array, type=kind))
        for kind, values in [
            (pa.int8(), st.integers(-128, 127)),
            (pa.int64(), st.sampled_from([-(2**63), 2**63 - 1, 0, -1])),
            (pa.uint32(), st.integers(0, 2**32 - 1)),
            (pa.uint64(), st.integers(0, 2**64 - 1)),
            *((kind, st.text()) for kind in (pa.string(), pa.large_string(), pa.string_view())),
        ]
    )
)


@given(_ARRAYS, st.integers(1, 20))
def test_spans_match_the_values_for_each_buffer_layout(values, batch_rows):
    table = pa.Table.from_batches(pa.table({"a": values, "b": values}).to_batches(batch_rows))
    columns = decode_arrow_columns(encode_stream(table), Settings())
    decoded = [columns.data[start:end].tobytes().decode() for start, end in columns.spans[:, 1]]
    assert decoded == ["" if value is None else str(value) for value in values.to_pylist()]


def test_accept_header_selects_the_response_format(server):
    json_response = post_batch(server, encode_stream(TABLE), accept="application/json").json()
    response = server.post(
        "/v1/predict/batch", json={"rows": ROWS}, headers={"accept": STREAM_MEDIA_TYPE}
    )
    assert response.headers["content-type"] == STREAM_MEDIA_TYPE
    assert decode_arrow_scores(response).tolist() == json_response["probabilities"]
    assert len(decode_arrow_scores(post_batch(server, encode_stream(TABLE[:0])))) == 0


def _build_invalid_offsets_body():
    body = encode_stream(pa.table({"city": ["abc", "defg", "h"]}))
    return body.replace(np.int32([3, 7]).tobytes(), np.int32([2**30, 7]).tobytes())


def _build_repeated_array(kind):
    """Build an array that references one 1 MiB string 1000 times."""
    if kind == "dictionary":
        return pa.DictionaryArray.from_arrays(np.zeros(1000, np.int8), ["x" * 2**20])
    return (
        pl.Series(["x" * 2**20]).gather([0] * 1000).to_arrow(compat_level=pl.CompatLevel.newest())
    )


def _build_inflated_body():
    body = encode_stream(pa.table({"city": ["x" * 77_777]}), "zstd")
    return body.replace(np.int64(77_777).tobytes(), np.int64(2**40).tobytes())


@pytest.mark.parametrize(
    ("build_body", "status", "message"),
    [
        (lambda: encode_stream(TABLE)[:-99], 400, "not valid Arrow"),
        (_build_invalid_offsets_body, 400, "not valid Arrow"),
        (_build_inflated_body, 413, "expand"),
        (lambda: {"city": _build_repeated_array("dictionary")}, 413, "expand"),
        (lambda: {"city": _build_repeated_array("view")}, 413, "expand"),
        (lambda: {"city": pa.nulls(10**6)}, 413, "rows"),
        (lambda: {"tags": pa.ListArray.from_arrays([0, 10**7], pa.nulls(10**7))}, 413, "values"),
        (lambda: {"city": [{"a": 1}]}, 422, "field 'city': cannot read"),
        (lambda: {"city": [[1]]}, 422, "not a list"),
        (lambda: {"City": [1], "creative": [1]}, 422, "did you mean 'city'"),
        (lambda: {"slotprice": ["1"] * 600 + ["invalid"]}, 422, "row 600"),
    ],
)
def test_invalid_arrow_returns_4xx(server, build_body, status, message):
    body = build_body()
    response = post_batch(server, body if isinstance(body, bytes) else encode_stream(body))
    assert (response.status_code, message in response.json()["error"]) == (status, True)


def test_corrupt_arrow_never_returns_5xx(server):
    rng = np.random.default_rng(0)
    table = pl.DataFrame(TABLE[:5]).cast({"creative": pl.Categorical})
    statuses = set()
    for valid_body in (
        encode_stream(table),
        encode_stream(table, "lz4"),
        write_to_bytes(table.write_ipc),
    ):
        for _ in range(200):
            body = np.frombuffer(valid_body, np.uint8).copy()
            body[rng.integers(4, len(body), 2)] = rng.choice([0, 1, 8, 127, 255], 2)
            statuses.add(post_batch(server, body.tobytes()).status_code)
    assert {200, 400} <= statuses <= {200, 400, 413, 422}


def test_server_import_does_not_load_pyarrow():
    code = "import sys, clickodds_service.server; sys.exit('pyarrow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
