import json
from datetime import UTC, datetime, timedelta

import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickodds.errors import InputError
from clickodds.inputs.openrtb.reader import BidRequestReader
from clickodds.schema.openrtb.default_mapping import DEFAULT_MAPPING
from clickodds.schema.openrtb.mapping import RequestMapping


def read_requests(requests, mapping=DEFAULT_MAPPING, columns=None, now=0, **dump_options):
    reader = BidRequestReader(mapping, columns or list(mapping.columns))
    texts = [msgspec.Raw(json.dumps(request, **dump_options).encode()) for request in requests]
    batch = reader.read(texts, now).raw_batch
    return [
        {
            name: text.replace("\x1f", "|")
            for column, name in enumerate(batch.columns)
            if (text := batch.get_text(row, column))
        }
        for row in range(len(batch))
    ]


def test_default_mapping_reads_each_media_type():
    request = {
        "imp": [
            {"banner": {"format": [{"w": 320, "h": 50}, {"w": 300, "h": 250}]}, "bidfloor": 0.5},
            {"video": {"w": 640, "h": 480, "plcmt": 1, "playbackmethod": [1, 3]}},
            {"native": {"request": '{"w": 1}', "ver": "1.2"}, "banner": None},
        ],
        "app": {"bundle": "com.example", "cat": "IAB1", "publisher": {"id": 7}},
        "device": {"ipv6": "2001:db8::1", "ip": "", "geo": {"city": "Zürich"}},
        "user": {
            "geo": {"country": "CHE", "city": "Bern"},
            "data": [{"segment": [{"id": "a"}, {"name": "x"}]}, {"segment": [{"id": "b"}]}],
        },
    }
    request_values = {"channel": "app", "app_bundle": "com.example", "categories": "1:IAB1"}
    request_values |= {"publisher_id": "7", "ip": "2001:db8::1", "city": "Zürich", "country": "CHE"}
    impression_values = [
        {"media_type": "banner", "width": "320", "format_heights": "50|250", "floor": "0.5"},
        {"media_type": "video", "height": "480", "video_playback": "1|3", "floor": "0"},
        {"media_type": "native", "native_version": "1.2", "segments": ":a:|:x:|:b:"},
    ]
    rows = read_requests([request])
    for row, expected in zip(rows, impression_values, strict=True):
        assert row.items() >= (request_values | expected).items()
    assert "width" not in rows[2]


_NAMES = st.sampled_from(["a", "b", "c", "é\n"])
_SCALARS = st.none() | st.integers() | st.text('xy"\\é😀{]', max_size=4)
_OBJECTS = st.dictionaries(
    _NAMES,
    st.recursive(
        _SCALARS,
        lambda children: st.lists(children, max_size=3) | st.dictionaries(_NAMES, children),
    ),
)


def _find_values(value, segments):
    if isinstance(value, list):
        return [matches for item in value for matches in _find_values(item, segments)]
    if segments:
        return _find_values(value.get(segments[0]), segments[1:]) if isinstance(value, dict) else []
    return [value] if value not in (None, "") else []


@given(
    st.lists(st.tuples(_OBJECTS, st.lists(_OBJECTS, min_size=1, max_size=3)), min_size=1),
    st.sampled_from([{}, {"indent": 1, "ensure_ascii": False}, {"separators": (",", ":")}]),
)
def test_scanner_matches_python_reference(requests, dump_options):
    paths = ["a", "a.b", "b[].c[]", "c[]", "imp.a[]", "imp.b.a", "imp.a.b.c[]"]
    mapping = RequestMapping(columns={f"column{index}": path for index, path in enumerate(paths)})
    rows = iter(
        read_requests(
            [{"imp": imps} | attributes for attributes, imps in requests], mapping, **dump_options
        )
    )
    for attributes, imps in requests:
        for imp in imps:
            row = next(rows)
            for index, path in enumerate(paths):
                matches = _find_values(attributes | {"imp": imp}, path.replace("[]", "").split("."))
                matches = matches if "[]" in path else matches[:1]
                if not any(isinstance(value, dict) for value in matches):
                    assert row.get(f"column{index}", "") == "|".join(map(str, matches))
    assert next(rows, None) is None


@given(st.integers(10**9, 4 * 10**9), st.sampled_from([0, 8, -3.5]))
def test_logged_and_current_time_give_equal_weekday_and_hour(seconds, offset):
    mapping = RequestMapping(columns={"weekday": "@weekday", "hour": "@hour"}, utc_offset=offset)
    time = datetime.fromtimestamp(seconds, UTC)
    local = time + timedelta(hours=offset)
    logged = [{"imp": [{}], "timestamp": t} for t in (seconds, seconds * 1000, time.isoformat())]
    rows = read_requests(logged, mapping) + read_requests(
        [{"imp": [{}]}], mapping, now=seconds * 1000
    )
    assert rows == 4 * [{"weekday": local.strftime("%w"), "hour": str(local.hour)}]


def test_replacement_and_scale_do_not_apply_to_overrides():
    columns = {
        "fold": {"paths": ["imp.banner.pos", "=3"], "values": {"3": "below"}},
        "cents": {"paths": "imp.bidfloor", "scale": 100},
    }
    imps = [{"bidfloor": 0.07, "banner": {"pos": 1}}, {"fold": 3, "cents": 5, "bidfloor": 1}, {}]
    first, second, third = read_requests([{"imp": imps}], RequestMapping(columns=columns))
    assert (first["fold"], float(first["cents"])) == ("1", 7)
    assert (second, third) == ({"fold": "3", "cents": "5"}, {"fold": "below"})


def test_long_value_is_truncated_at_a_character_boundary():
    rows = read_requests([{"imp": 256 * [{}], "device": {"ua": "x" + "é" * 9000}}])
    assert [row["user_agent"] for row in rows] == 256 * ["x" + "é" * 2047]


@pytest.mark.parametrize(
    ("invalid_request", "message"),
    [
        ({"imp": []}, "at least one impression"),
        ({"imp": 257 * [{}]}, "at most 256"),
        ({"imp": [{}], "timestamp": "noon"}, "not a time"),
        ({"imp": [{}], "timestamp": 20240305}, "not a time"),
        ({"imp": [{}], "site": json.loads("[" * 40 + "]" * 40)}, "nested"),
        ({"imp": [{}], "other": json.loads("[" * 40 + "]" * 40)}, "nested"),
    ],
)
def test_error_reports_index_of_invalid_request(invalid_request, message):
    with pytest.raises(InputError, match=f"row 1.*{message}"):
        read_requests([{"imp": [{}]}, invalid_request])


@pytest.mark.parametrize("path", ["", "imp..w", "imp.format[1].w", "@minute"])
def test_mapping_rejects_malformed_path(path):
    with pytest.raises(pydantic.ValidationError, match="is not a path"):
        RequestMapping(columns={"width": path})


def test_long_value_is_truncated_before_parsing():
    mapping = RequestMapping().with_default_columns({"floor": {"paths": "floor_usd", "scale": 100}})
    long_value = "0.5" + "0" * 5000 + "and no number"
    assert read_requests([{"imp": [{}], "floor_usd": long_value}], mapping) == [
        {"floor": "50000000e-6"}
    ]
    with pytest.raises(InputError, match="not a time"):
        read_requests([{"imp": [{}], "timestamp": "1700000000." + "1" * 5000}])


_TEXTS = st.sampled_from(["a", "b", "é", 7])
_SEGMENTS = st.dictionaries(st.sampled_from(["id", "name", "value", "ext"]), _TEXTS)
_PROVIDERS = st.fixed_dictionaries(
    {}, optional={"id": _TEXTS, "name": _TEXTS, "segment": st.lists(_SEGMENTS, max_size=3)}
).flatmap(lambda provider: st.permutations(list(provider.items())).map(dict))


@given(st.lists(_PROVIDERS, max_size=4))
def test_segment_has_its_own_provider_id_and_value(providers):
    def get_id(attributes):
        return attributes.get("id", attributes.get("name", ""))

    expected = "|".join(
        f"{get_id(provider)}:{get_id(segment)}:{segment.get('value', '')}"
        for provider in providers
        for segment in provider.get("segment", ())
    )
    rows = read_requests(2 * [{"imp": [{}, {}], "user": {"data": providers}}])
    assert [row.get("segments", "") for row in rows] == 4 * [expected]


def test_category_has_its_taxonomy():
    channels = [
        {"site": {"cat": ["1", "2"], "cattax": 6}},
        {"app": {"cattax": 2, "cat": ["1"]}},
        {"site": {"cat": ["1"]}, "cattax": 6},  # The request's own cattax describes bcat.
    ]
    rows = read_requests([{"imp": [{}]} | channel for channel in channels])
    assert [row["categories"] for row in rows] == ["6:1|6:2", "2:1", "1:1"]


def test_parts_of_an_impression_path_come_from_that_impression():
    parts = ["imp.banner.format[].w", "imp.banner.format[].h", "imp.id"]
    mapping = RequestMapping(columns={"sizes": {"paths": "imp.banner.format[]", "parts": parts}})
    formats = [[{"w": 1, "h": 2}, {"h": 3}], [{"h": 5, "w": 4}]]
    imps = [{"banner": {"format": each}, "id": index} for index, each in enumerate(formats)]
    assert read_requests([{"imp": imps}], mapping) == [{"sizes": "1:2:0|:3:0"}, {"sizes": "4:5:1"}]


def test_all_zero_device_id_is_missing():
    zero_id = "00000000-0000-0000-0000-000000000000"
    requests = [
        {"imp": [{}], "device": {"ifa": zero_id}},
        {"imp": [{}], "device": {"ifa": "0000-0000"}},
        {"imp": [{}], "device": {"ifa": f"{zero_id}1"}, "user": {"id": zero_id}},
        {"imp": [{}], "user": {"id": "0"}},
    ]
    assert [row.get("user_id") for row in read_requests(requests)] == [
        None,
        None,
        f"{zero_id}1",
        "0",
    ]
    mapping = RequestMapping(columns={"device": "device.ifa"}, keep_zero_ids=True)
    assert read_requests(requests[:1], mapping) == [{"device": zero_id}]
