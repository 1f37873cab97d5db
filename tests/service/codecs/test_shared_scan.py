"""One scan for the union of the columns gives each consumer what its own scan would."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickodds import InputError
from clickodds.features.encoder import Encoder
from clickodds.inputs.json_reader import JsonReader
from clickodds.inputs.openrtb.reader import BidRequestReader
from clickodds.schema.fields import Field, Schema
from clickodds.schema.openrtb.mapping import RequestMapping
from clickodds_service.codecs.json_rows import decode_batch_rows
from clickodds_service.codecs.openrtb import DecodedBidRequest
from clickodds_service.engine.column_union import ColumnUnion
from clickodds_service.settings import Settings

MAPPING = RequestMapping(columns={"city": "device.geo.city", "City": "device.geo.region"})


def create_encoder(mapping=MAPPING, **kinds):
    fields = tuple(Field(name=name, kind=kind) for name, kind in kinds.items())
    return Encoder(Schema(fields=fields, openrtb=mapping))


LIVE = create_encoder(city="category", tags="list", ad="category")
SHADOW = create_encoder(ad="list", tags="list", City="category", größe="category")
UNION = ColumnUnion([LIVE, SHADOW])
ROWS = st.lists(
    st.dictionaries(
        st.sampled_from(["city", "City", "tags", "ad", "größe", "other"]),
        st.sampled_from(["a", 'b"\n', 7, None, "c", "d", ["x", "y"], {"nested": 1}]),
    ),
    max_size=4,
)


def read_source(source, encoder):
    """Return the hashes and unknown column names of each chunk, or the error message."""
    try:
        return [
            (
                encoder.validate_and_hash(batch, context).tolist(),
                sorted(
                    (row, batch.decode_span(start, end))
                    for row, start, end, _ in batch.unknown_columns.tolist()
                ),
            )
            for batch, context in source(encoder)
        ]
    except InputError as error:
        return str(error)


def spy_on(monkeypatch, owner, method_name):
    calls, method = [], getattr(owner, method_name)
    monkeypatch.setattr(owner, method_name, lambda *args: calls.append(args) or method(*args))
    return calls


@given(rows=ROWS, prefix_length=st.sampled_from([0, 600]))
def test_shared_scan_matches_separate_scans(rows, prefix_length):
    body = msgspec.json.encode({"rows": [{"ad": "a"}] * prefix_length + rows})
    shared, separate = decode_batch_rows(body, UNION), decode_batch_rows(body, None)
    for encoder in (LIVE, SHADOW):
        assert read_source(shared, encoder) == read_source(separate, encoder)


def test_rows_are_scanned_once_for_all_consumers(monkeypatch):
    calls = spy_on(monkeypatch, JsonReader, "read_array")
    source = decode_batch_rows(msgspec.json.encode({"rows": [{"ad": 1}] * 1100}), UNION)
    assert [len(read_source(source, encoder)) for encoder in (LIVE, SHADOW)] == [3, 3]
    assert len(calls) == 1


def test_invalid_value_fails_only_the_consumer_that_reads_it():
    source = decode_batch_rows(msgspec.json.encode({"rows": [{"ad": 1, "größe": {}}]}), UNION)
    assert isinstance(read_source(source, LIVE), list)
    assert "field 'größe'" in read_source(source, SHADOW)


@pytest.mark.parametrize("candidates", [None, [{"ad": 1}, {"ad": 2, "größe": 3}]])
def test_bid_request_is_scanned_once_per_mapping(monkeypatch, candidates):
    remapped = create_encoder(RequestMapping(columns={"city": "site.id"}), city="category")
    encoders = [LIVE, SHADOW, remapped]
    body = {
        "id": "1",
        "imp": [{"id": "1", "candidates": candidates}, {"id": "2", "ad": 5}],
        "site": {"id": "news"},
        "device": {"geo": {"city": "Oslo", "region": "east"}},
    }
    request = DecodedBidRequest(msgspec.json.encode(body), 0, Settings())
    expected = [read_source(request.create_row_source(None), encoder) for encoder in encoders]
    source = request.create_row_source(ColumnUnion(encoders))
    calls = spy_on(monkeypatch, BidRequestReader, "read")
    assert all(isinstance(chunks, list) for chunks in expected)
    assert [read_source(source, encoder) for encoder in encoders] == expected
    assert len(calls) == 2
