"""Timestamp parsing: epoch time (seconds to nanoseconds), ISO 8601, YYYYMMDDhhmmss or hh:mm."""

from typing import get_args

import numpy as np

from clickodds.arrays import ByteArray
from clickodds.kernels.hashing import load_partial_word, pack_word
from clickodds.kernels.jit import kernel
from clickodds.kernels.normalization import NOT_A_NUMBER, is_digit, parse_number
from clickodds.schema.fields import TimeFormat

TIME_FORMATS = get_args(TimeFormat)
MISSING_TIMESTAMP = -(2**63)
DAY_MS = 86_400_000
IGNORE_UTC_OFFSETS = 2**31
"""As `default_offset_minutes`, selects UTC for every value."""
INVALID_TIMESTAMP_MESSAGE = "is not a time; use epoch seconds or milliseconds, or ISO 8601"

_YYMMDDHH, _YYYYMMDD = TIME_FORMATS.index("yymmddhh"), TIME_FORMATS.index("yyyymmdd")
_DAYS_BEFORE_MONTH = np.array([0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365])
_DASH, _SLASH, _COLON, _POINT, _PLUS, _SPACE, _LETTER_T, _BRACKET, _ZERO = b"-/:.+ T[0"
_NOT_A_TIME, _ZERO_DATE, _LETTER_Z, _UTC, _GMT, _AM, _PM = (
    np.uint64(pack_word(word)) for word in ("NaT", "0000-00-", "Z", "UTC", "GMT", "am", "pm")
)
_LOWERCASE_BITS = np.uint64(0x2020)


@kernel
def _parse_digits(data: ByteArray, start: int, digit_count: int, end: int) -> int:
    """Parse exactly `digit_count` digits, or return -1."""
    value = 0
    for offset in range(start, start + digit_count):
        if offset >= end or not is_digit(data[offset]):
            return -1
        value = value * 10 + data[offset] - _ZERO
    return value


@kernel
def _compute_epoch_ms(year: int, month: int, day: int, hour: int, minute: int, second: int) -> int:
    if not (year >= 1 and 1 <= month <= 12 and 0 <= hour < 24):
        return MISSING_TIMESTAMP
    is_leap_year = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    days_in_month = (
        _DAYS_BEFORE_MONTH[month] - _DAYS_BEFORE_MONTH[month - 1] + (is_leap_year and month == 2)
    )
    if not (1 <= day <= days_in_month and 0 <= minute < 60 and 0 <= second <= 60):
        return MISSING_TIMESTAMP
    elapsed_years = year - 1
    days = (
        elapsed_years * 365
        + elapsed_years // 4
        - elapsed_years // 100
        + elapsed_years // 400
        - 719_162
    )
    days += _DAYS_BEFORE_MONTH[month - 1] + (is_leap_year and month > 2) + day - 1
    return int((((days * 24 + hour) * 60 + minute) * 60 + second) * 1000)


@kernel
def _parse_utc_offset(data: ByteArray, offset: int, end: int) -> int:
    """Parse "", "Z", "UTC", "+01", "+0100" or "+01:00" as milliseconds ahead of UTC.

    A zone name may follow, as Go ("+0100 CET") and Java ("+01:00[Europe/Paris]") write it.
    """
    if offset < end and data[offset] == _SPACE:
        offset += 1
    for index in range(offset + 1, end):
        if data[index] == _SPACE or data[index] == _BRACKET:
            end = index
            break
    if offset == end:
        return 0
    if end - offset <= 3 and load_partial_word(data, offset, end) in (_LETTER_Z, _UTC, _GMT):
        return 0
    hours = _parse_digits(data, offset + 1, 2, end)
    minutes = 0 if end - offset == 3 else _parse_digits(data, end - 2, 2, end)
    has_valid_length = (
        end - offset == 3 or end - offset == 5 or (end - offset == 6 and data[offset + 3] == _COLON)
    )
    has_sign = data[offset] == _PLUS or data[offset] == _DASH
    if not (has_valid_length and has_sign and 0 <= hours < 24 and 0 <= minutes < 60):
        return MISSING_TIMESTAMP
    return (hours * 60 + minutes) * (60_000 if data[offset] == _PLUS else -60_000)


@kernel
def parse_time_of_day(data: ByteArray, start: int, end: int) -> tuple[int, int]:
    """Parse a span such as "14:30", "2:30 PM" or "14:30:05.1+01:00".

    Returns:
        The milliseconds since local midnight or MISSING_TIMESTAMP, and the UTC offset.
    """
    offset = start + (1 if end - start > 1 and data[start + 1] == _COLON else 2)
    if end - offset < 3 or data[offset] != _COLON:
        return MISSING_TIMESTAMP, 0
    hour = _parse_digits(data, start, offset - start, end)
    minute, second, milliseconds = _parse_digits(data, offset + 1, 2, end), 0, 0
    offset += 3
    if offset < end and data[offset] == _COLON:
        second = _parse_digits(data, offset + 1, 2, end)
        offset += 3
    if offset < end and data[offset] == _POINT:
        offset += 1
        digit_weight = 100
        while offset < end and is_digit(data[offset]):
            milliseconds += (data[offset] - _ZERO) * digit_weight
            digit_weight //= 10
            offset += 1
    if end - offset >= 2 and 1 <= hour <= 12:
        meridiem = load_partial_word(data, end - 2, end) | _LOWERCASE_BITS
        if meridiem in (_AM, _PM):
            hour, end = hour % 12 + 12 * (meridiem == _PM), end - 2
    utc_offset = _parse_utc_offset(data, min(offset, end), end)
    is_valid = 0 <= hour < 24 and 0 <= minute < 60 and 0 <= second <= 60
    if not is_valid or utc_offset == MISSING_TIMESTAMP:
        return MISSING_TIMESTAMP, 0
    return ((hour * 60 + minute) * 60 + second) * 1000 + milliseconds, utc_offset


@kernel
def _parse_iso_timestamp(data: ByteArray, start: int, end: int) -> tuple[int, int]:
    """Return the epoch milliseconds or MISSING_TIMESTAMP, and the UTC offset."""
    time_of_day = utc_offset = 0
    if start + 10 < end:
        if data[start + 10] != _LETTER_T and data[start + 10] != _SPACE:
            return MISSING_TIMESTAMP, 0
        time_of_day, utc_offset = parse_time_of_day(data, start + 11, end)
    year, month = _parse_digits(data, start, 4, end), _parse_digits(data, start + 5, 2, end)
    midnight = _compute_epoch_ms(year, month, _parse_digits(data, start + 8, 2, end), 0, 0, 0)
    if midnight == MISSING_TIMESTAMP or time_of_day == MISSING_TIMESTAMP:
        return MISSING_TIMESTAMP, 0
    return midnight + time_of_day - utc_offset, utc_offset


@kernel
def _convert_compact_timestamp(compact: int) -> int:
    """Convert the integer YYYYMMDDhhmmss to epoch milliseconds."""
    date, time_of_day = compact // 10**6, compact % 10**6
    return _compute_epoch_ms(
        date // 10**4,
        date // 100 % 100,
        date % 100,
        time_of_day // 10**4,
        time_of_day // 100 % 100,
        time_of_day % 100,
    )


@kernel
def is_iso_date(data: ByteArray, start: int, end: int) -> bool:
    if end - start < 10 or data[start + 4] != data[start + 7]:
        return False
    return bool(data[start + 4] == _DASH or data[start + 4] == _SLASH)


@kernel
def parse_timestamp(data: ByteArray, start: int, end: int, time_format: int) -> int:
    """Parse a trimmed span as epoch milliseconds, or MISSING_TIMESTAMP. The default zone is UTC."""
    if is_iso_date(data, start, end):
        return _parse_iso_timestamp(data, start, end)[0]
    status, _, value = parse_number(data, start, end, True)
    if status == NOT_A_NUMBER or not 0 <= value < 9e18:
        return MISSING_TIMESTAMP
    if time_format == _YYMMDDHH and value < 1e8:
        return _convert_compact_timestamp((2_000_000_000 + int(value)) * 10**4)
    if time_format == _YYYYMMDD and value < 1e8:
        return _convert_compact_timestamp(int(value) * 10**6)
    # As epoch times, 14 or 17 digits would be centuries in the future or in 1970.
    if 1e13 <= value < 1e14:
        return _convert_compact_timestamp(int(value))
    if 1e16 <= value < 1e17:
        truncated = _convert_compact_timestamp(_parse_digits(data, start, 14, end))
        return (
            MISSING_TIMESTAMP
            if truncated == MISSING_TIMESTAMP
            else truncated + max(_parse_digits(data, start + 14, 3, end), 0)
        )
    if value < 1e11:
        return round(value * 1000)
    return int(value if value < 1e14 else value / 1e3 if value < 1e17 else value / 1e6)


@kernel
def is_null_time(data: ByteArray, start: int, end: int) -> bool:
    """Check a trimmed span for the null times of pandas ("NaT") and MySQL ("0000-00-00")."""
    return load_partial_word(data, start, min(end, start + 8)) in (_NOT_A_TIME, _ZERO_DATE)


@kernel
def parse_local_time(
    data: ByteArray, start: int, end: int, time_format: int, default_offset_minutes: int
) -> int:
    """Parse as `parse_timestamp` does, and shift the result to the local time zone.

    The zone is the value's UTC offset, or `default_offset_minutes` if that is absent or zero.
    """
    if is_iso_date(data, start, end):
        timestamp, utc_offset = _parse_iso_timestamp(data, start, end)
    else:
        timestamp, utc_offset = parse_timestamp(data, start, end, time_format), 0
        # As epoch seconds, 20240305 and a spreadsheet's day number 45356 would be in 1970.
        if timestamp < 10**11:
            return MISSING_TIMESTAMP
    if timestamp == MISSING_TIMESTAMP or default_offset_minutes == IGNORE_UTC_OFFSETS:
        return timestamp
    return timestamp + (utc_offset or 60_000 * default_offset_minutes)
