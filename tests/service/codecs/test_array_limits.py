import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickodds.errors import InputError
from clickodds_service.codecs.array_limits import has_long_array, warm_up_array_scanner
from clickodds_service.codecs.inference_protocol import decode_infer_request
from clickodds_service.codecs.openrtb import DecodedBidRequest
from clickodds_service.settings import Settings

TEXT = st.text('",\\[]{}', max_size=4)
VALUES = st.recursive(
    TEXT | st.just(0), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=20
)


@pytest.fixture(scope="module", autouse=True)
def compiled_kernel():
    warm_up_array_scanner()


def measure_longest_array(value, max_depth):
    if not (max_depth and isinstance(value, list | dict)):
        return 0
    length, items = (0, value.values()) if isinstance(value, dict) else (len(value), value)
    return max([length, *(measure_longest_array(item, max_depth - 1) for item in items)])


@given(VALUES, st.integers(1, 3), st.integers(1, 3))
def test_scan_agrees_with_decoding(value, max_length, max_depth):
    expected = measure_longest_array(value, max_depth) > max_length
    assert has_long_array(json.dumps(value).encode(), max_length, max_depth) == expected


def decode_bid_request(body):
    return DecodedBidRequest(body, 0, Settings())


@pytest.mark.parametrize(
    ("decode_body", "template", "item"),
    [
        (decode_bid_request, b'{"id": 1, "imp": [{"id": 1, "candidates": [%b]}]}', b"{}"),
        (decode_bid_request, b'{"id": 1, "imp": [%b]}', b'{"id":1}'),
        (decode_infer_request, b'{"inputs": [{"shape": [%b]}]}', b"1000"),
        (decode_infer_request, b'{"inputs": [], "outputs": [%b]}', b'{"name":""}'),
    ],
)
def test_long_list_is_rejected_before_it_is_decoded(decode_body, template, item):
    body = template % b",".join([item] * 200_000)
    tracemalloc.start()
    try:
        with pytest.raises(InputError):
            decode_body(body)
        assert tracemalloc.get_traced_memory()[1] < len(body)
    finally:
        tracemalloc.stop()
