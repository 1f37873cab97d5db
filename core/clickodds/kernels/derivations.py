"""Derived values: operating system, browser, network prefix, weekday and hour."""

from typing import get_args

import numpy as np

from clickodds.arrays import ByteArray
from clickodds.kernels.hashing import pack_word
from clickodds.kernels.jit import kernel
from clickodds.kernels.timestamps import (
    MISSING_TIMESTAMP,
    is_null_time,
    parse_local_time,
    parse_time_of_day,
)
from clickodds.schema.fields import Derivation

DERIVATIONS = get_args(Derivation)
MAX_DERIVED_BYTES = 64
_SYSTEM, _BROWSER, _SYSTEM_BROWSER, _NETWORK, _WEEKDAY, _HOUR = range(len(DERIVATIONS))

# Keywords by name. The first name that matches is used, since Chrome also reports "Safari".
# Each name is also its own keyword, so an already derived value ("windows_ie") is unchanged.
_SYSTEMS = {
    "windows": (),
    "ios": ("iphone", "ipad", "ipod"),
    "mac": ("macintosh",),
    "android": (),
    "linux": ("cros",),
}
_BROWSERS = {
    "edge": ("edg", "edga", "edgios"),
    "opera": ("opr",),
    "chrome": ("crios", "chromium"),
    "sogou": (),
    "maxthon": (),
    "firefox": ("fxios",),
    "safari": (),
    "theworld": (),
    "ie": ("msie", "trident", "iemobile"),
}
_NAMES = [*_SYSTEMS, *_BROWSERS, "other"]
_PACKED_NAMES = np.array([pack_word(name) for name in _NAMES], np.uint64)
_KEYWORD_BITS = np.array(
    [
        (pack_word(word), 1 << _NAMES.index(name))
        for name, keywords in (_SYSTEMS | _BROWSERS).items()
        for word in (name, *keywords)
    ],
    np.uint64,
)
_FIRST_BROWSER, _OTHER = len(_SYSTEMS), len(_NAMES) - 1
_POINT, _COLON, _ASTERISK, _UNDERSCORE, _ZERO, _LETTER_A, _LETTER_Z = b".:*_0az"


@kernel
def _match_names(data: ByteArray, start: int, end: int) -> np.uint64:
    name_mask = word = np.uint64(0)
    length = 0
    for offset in range(start, end + 1):
        letter = data[offset] | 0x20
        if offset < end and _LETTER_A <= letter <= _LETTER_Z:
            if length < 8:
                word |= np.uint64(letter) << np.uint64(8 * length)
            length += 1
        elif length:
            for index in range(len(_KEYWORD_BITS)):
                if word == _KEYWORD_BITS[index, 0]:
                    name_mask |= _KEYWORD_BITS[index, 1]
            word, length = np.uint64(0), 0
    return name_mask


@kernel
def _write_name(
    name_mask: np.uint64, name_index: int, end_index: int, output: ByteArray, offset: int
) -> int:
    while name_index < end_index and not (name_mask >> np.uint64(name_index)) & np.uint64(1):
        name_index += 1
    word = _PACKED_NAMES[name_index if name_index < end_index else _OTHER]
    while word:
        output[offset] = word & np.uint64(0xFF)
        word >>= np.uint64(8)
        offset += 1
    return offset


@kernel
def _write_network(data: ByteArray, start: int, end: int, output: ByteArray) -> int:
    """Write the first three groups of an IP address: the /24 in IPv4 or the /48 in IPv6."""
    if end - start > 7 and data[start] == _COLON and data[start + 6] == _COLON:
        start += 7  # A dual-stack socket reports an IPv4 client as "::ffff:1.2.3.4".
    group_count = length = group_start = 0
    for offset in range(start, min(end, start + MAX_DERIVED_BYTES - 9)):
        byte = data[offset] | 0x20
        if byte in (_POINT, _COLON):
            if length == group_start:  # "::" abbreviates groups of zeros.
                while group_count < 3:
                    output[length], output[length + 1] = _ZERO, byte
                    group_count, length = group_count + 1, length + 2
            else:
                output[length] = byte
                group_count, length = group_count + 1, length + 1
            if group_count == 3:
                output[length] = _ASTERISK
                return length + 1
            group_start = length
        else:
            if length == group_start + 1 and output[group_start] == _ZERO:
                length = group_start
            output[length] = byte
            length += 1
    return length


@kernel
def derive_value(
    data: ByteArray,
    start: int,
    end: int,
    derivation: int,
    time_format: int,
    utc_offset: int,
    output: ByteArray,
) -> int:
    """Write the value derived from a trimmed span. Return its length, or -1 for an invalid time."""
    if derivation == _NETWORK:
        return _write_network(data, start, end, output)
    if derivation >= _WEEKDAY:
        timestamp = parse_local_time(data, start, end, time_format, utc_offset)
        if timestamp == MISSING_TIMESTAMP and derivation == _HOUR:
            timestamp = parse_time_of_day(data, start, end)[0]
        if timestamp == MISSING_TIMESTAMP:
            return 0 if is_null_time(data, start, end) else -1
        hours = timestamp // 3_600_000
        if derivation == _WEEKDAY:
            # Sunday is 0; 1970-01-01 was a Thursday.
            output[0] = _ZERO + (hours // 24 + 4) % 7
            return 1
        output[0], output[1] = _ZERO + hours % 24 // 10, _ZERO + hours % 24 % 10
        return 2
    name_mask = _match_names(data, start, end)
    length = 0
    if derivation != _BROWSER:
        length = _write_name(name_mask, 0, _FIRST_BROWSER, output, 0)
    if derivation == _SYSTEM_BROWSER:
        output[length] = _UNDERSCORE
        length += 1
    if derivation != _SYSTEM:
        length = _write_name(name_mask, _FIRST_BROWSER, _OTHER, output, length)
    return length
