from datetime import UTC, datetime, timedelta, timezone

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickodds.errors import InputError
from clickodds.features.encoder import Encoder
from clickodds.inputs.arrow_reader import read_arrow_table
from clickodds.inputs.timestamps import parse_timestamp_column
from clickodds.kernels.timestamps import MISSING_TIMESTAMP
from clickodds.schema.fields import Field, Schema

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def parse_times(values, time_format="auto"):
    return parse_timestamp_column(
        read_arrow_table(pa.table({"x": values}), ["x"]), "x", time_format
    ).tolist()


def derive_text(value, derivation):
    encoder = Encoder(Schema(fields=(Field(name="x", derive=derivation),)))
    batch = encoder.read_table(pa.table({"x": [value]}))
    encoder.hash_batch(batch)
    return encoder.get_derived_text(batch, 0, 0)


@given(st.datetimes(datetime(1990, 1, 1), datetime(2099, 1, 1)), st.integers(-720, 720))
def test_all_timestamp_formats_match_datetime(naive, offset):
    time = naive.replace(tzinfo=UTC, microsecond=0)
    seconds = (time - EPOCH) // timedelta(seconds=1)
    representations = [
        *(str(seconds * 1000**power) for power in range(4)),
        time.astimezone(timezone(timedelta(minutes=offset))).isoformat(),
        *(
            f"{time:{pattern}}"
            for pattern in ("%Y-%m-%dT%H:%M:%SZ", "%Y/%m/%d %H:%M:%S", "%Y%m%d%H%M%S")
        ),
        f"{time:%Y%m%d%H%M%S}000",
    ]
    assert parse_times(representations) == [seconds * 1000] * len(representations)
    assert derive_text(str(seconds), "weekday") == f"{time:%w}"
    assert derive_text(str(seconds), "hour") == f"{time:%H}"


def test_parse_compact_fractional_and_missing_timestamps():
    assert parse_times(["14102113"], "yymmddhh") == parse_times(["2014-10-21 13:00"])
    assert parse_times(["20141021"], "yyyymmdd") == parse_times(["2014-10-21"])
    assert parse_times(["1970-01-01T00:00:01.25", "1.25", "null"]) == [
        1250,
        1250,
        MISSING_TIMESTAMP,
    ]


@pytest.mark.parametrize(
    "invalid_time",
    ["2023-02-29", "2024-13-01", "2024-01-01T24:00", "2024-01-01T10", "01/02/2024", "-5", "x"],
)
def test_invalid_timestamp_is_rejected(invalid_time):
    with pytest.raises(InputError, match="is not a time"):
        parse_times([invalid_time])


@pytest.mark.parametrize("number", ["20240305", "45356.5"])
def test_hour_derivation_rejects_number_too_small_for_epoch_time(number):
    with pytest.raises(InputError, match="is not a time"):
        derive_text(number, "hour")


@pytest.mark.parametrize(
    ("user_agent", "expected"),
    [
        (
            "Mozilla/5.0 (Windows NT 6.1) AppleWebKit/537.1 Chrome/21.0 Safari/537.1",
            "windows_chrome",
        ),
        ("Mozilla/4.0 (compatible; MSIE 7.0; Windows NT 5.1; Trident/4.0)", "windows_ie"),
        (
            "Mozilla/5.0 (iPhone; CPU iPhone OS 17 like Mac OS X) Version/17 Safari/604",
            "ios_safari",
        ),
        ("Mozilla/5.0 (Linux; Android 14) Chrome/120 Safari/537 EdgA/120", "android_edge"),
        ("Mozilla/5.0 (X11; Linux x86_64) Gecko/20100101 Firefox/121.0", "linux_firefox"),
        ("curl/8.0", "other_other"),
    ],
)
def test_derive_system_and_browser_from_user_agent(user_agent, expected):
    assert (
        derive_text(user_agent, "system_browser")
        == derive_text(expected, "system_browser")
        == expected
    )
    assert [
        derive_text(user_agent, "system"),
        derive_text(user_agent, "browser"),
    ] == expected.split("_")


@pytest.mark.parametrize(
    ("address", "network"),
    [
        ("27.190.56.14", "27.190.56.*"),
        ("027.190.056.*", "27.190.56.*"),
        ("::ffff:1.2.3.4", "1.2.3.*"),
        ("2001:0DB8:0001:2::1", "2001:db8:1:*"),
        ("2001:db8::1", "2001:db8:0:*"),
    ],
)
def test_derive_network_prefix_from_ip_address(address, network):
    assert derive_text(address, "network") == derive_text(network, "network") == network


@given(st.text(".:0f*é", max_size=300))
def test_network_prefix_never_exceeds_buffer_size(text):
    assert len(derive_text(text, "network")) <= 64
