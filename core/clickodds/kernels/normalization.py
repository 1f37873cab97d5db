"""Value normalization: 7, 7.0, "07" and " 7" all have the same hash."""

import numpy as np

from clickodds.arrays import ByteArray
from clickodds.kernels.hashing import hash_bytes, load_partial_word, mix_hash, pack_word
from clickodds.kernels.jit import kernel, load_word
from clickodds.schema.normalization import NULL_TOKENS

# Replaces the "e" of a JSON number such as 1e5, because the string "1e5" may be a hexadecimal id.
EXPONENT_MARKER = 0x1E

NOT_A_NUMBER, EXACT, ROUNDED = range(3)

_NULL_WORDS = np.array([pack_word(word) for word in NULL_TOKENS], np.uint64)
_TRUE, _FALSE = np.uint64(pack_word("true")), np.uint64(pack_word("false"))
_LOWERCASE_BITS = np.uint64(0x2020202020202020)
_LETTER_BITS = np.uint64(0x4040404040404040)
_NUMBER_SALT = np.uint64(0x9E3779B97F4A7C15)
_DIGIT_FACTOR = np.uint64(0xD6E8FEB86659FD93)
_POWERS_OF_TEN = np.array([float(f"1e{power}") for power in range(310)])
_PLUS, _MINUS, _POINT, _ZERO, _NINE, _LETTER_E, _SPACE = b"+-.09e "


@kernel
def is_digit(byte: int) -> bool:
    return _ZERO <= byte <= _NINE


@kernel
def trim_span(data: ByteArray, start: int, end: int) -> tuple[int, int]:
    """Strip whitespace from a span. A null token yields an empty span."""
    while start < end and data[start] <= _SPACE:
        start += 1
    while start < end and data[end - 1] <= _SPACE:
        end -= 1
    if 2 <= end - start <= 4 and not is_digit(data[start]):
        word = load_partial_word(data, start, end)
        for null_word in _NULL_WORDS:
            if word == null_word:
                return start, start
    return start, end


@kernel
def _parse_exponent(data: ByteArray, offset: int, end: int, is_numeric: bool) -> tuple[bool, int]:
    """Parse an exponent that ends the span. Unless `is_numeric`, an unsigned "e5" is not one."""
    has_marker = data[offset] == EXPONENT_MARKER
    if not (has_marker or data[offset] | 0x20 == _LETTER_E) or offset + 1 == end:
        return False, 0
    has_sign = data[offset + 1] == _MINUS or data[offset + 1] == _PLUS
    digits_start = offset + 2 if has_sign else offset + 1
    if not (is_numeric or has_sign or has_marker) or not 0 < end - digits_start <= 9:
        return False, 0
    exponent = 0
    for index in range(digits_start, end):
        if not is_digit(data[index]):
            return False, 0
        exponent = exponent * 10 + data[index] - _ZERO
    return True, -exponent if data[offset + 1] == _MINUS else exponent


@kernel
def parse_number(
    data: ByteArray, start: int, end: int, is_numeric: bool
) -> tuple[int, np.uint64, float]:
    """Parse a trimmed span. Return a status, a digest of the exact value, and a float.

    The status is NOT_A_NUMBER, EXACT or ROUNDED. The digest covers all significant digits and the
    exponent, so ids of any length remain distinct. `true` and `false` parse as 1 and 0.
    """
    is_negative = data[start] == _MINUS
    offset = start + 1 if is_negative or data[start] == _PLUS else start
    digest, mantissa = np.uint64(0), 0
    digit_count = significant_count = pending_zeros = exponent = 0
    has_point = False
    while offset < end:
        byte = data[offset]
        if is_digit(byte):
            digit_count += 1
            exponent -= has_point
            if byte == _ZERO:
                # Deferred: trailing zeros are added to the exponent.
                pending_zeros += significant_count > 0
            else:
                for index in range(pending_zeros + 1):
                    digit = byte - _ZERO if index == pending_zeros else 0
                    digest = (digest + np.uint64(digit)) * _DIGIT_FACTOR
                    digest ^= digest >> np.uint64(32)
                    if significant_count < 18:
                        mantissa = mantissa * 10 + digit
                    significant_count += 1
                pending_zeros = 0
        elif byte == _POINT and not has_point:
            has_point = True
        else:
            break
        offset += 1

    status = EXACT
    exponent += pending_zeros
    if digit_count == 0:
        word = np.uint64(0)
        if 4 <= end - start <= 5:
            word = load_partial_word(data, start, end) | _LOWERCASE_BITS >> np.uint64(
                64 - 8 * (end - start)
            )
        if word == _TRUE:
            digest = _DIGIT_FACTOR ^ (_DIGIT_FACTOR >> np.uint64(32))
            mantissa = significant_count = 1
        elif word != _FALSE:
            return NOT_A_NUMBER, digest, 0.0
    elif offset < end:
        is_valid, explicit_exponent = _parse_exponent(data, offset, end, is_numeric or has_point)
        if not is_valid:
            return NOT_A_NUMBER, digest, 0.0
        exponent += explicit_exponent
        # A float64 has 16 significant digits; a spreadsheet keeps 6 of an id longer than 11.
        integer_length = significant_count + exponent
        if integer_length > 16 or (integer_length > 11 and significant_count <= 6):
            status = ROUNDED
    if significant_count == 0:
        return EXACT, _NUMBER_SALT, 0.0

    power = exponent + max(significant_count - 18, 0)
    scale = _POWERS_OF_TEN[min(abs(power), 309)]
    value = mantissa * scale if power >= 0 else mantissa / scale
    digest = mix_hash(digest, np.uint64(2 * exponent + is_negative)) ^ _NUMBER_SALT
    return status, digest, -value if is_negative else value


@kernel
def _has_two_letters(word: np.uint64) -> bool:
    letters = word & _LETTER_BITS
    return bool(letters & (letters - np.uint64(1)))


@kernel
def _may_be_number(data: ByteArray, start: int, end: int) -> bool:
    """Cheaply exclude most hashes and addresses: a long number has at most one letter, "e"."""
    if end - start < 8:
        return end > start
    has_letters = _has_two_letters(load_word(data, start)) | _has_two_letters(
        load_word(data, end - 8)
    )
    return not has_letters and _POINT <= data[end - 1] <= _NINE


@kernel
def hash_value(data: ByteArray, start: int, end: int, seed: np.uint64) -> tuple[np.uint64, bool]:
    """Return the nonzero hash of a trimmed span, and whether the value is a rounded id."""
    if _may_be_number(data, start, end):
        status, digest, _ = parse_number(data, start, end, False)
        if status != NOT_A_NUMBER:
            return mix_hash(seed, digest) | np.uint64(1), status == ROUNDED
    return hash_bytes(data, start, end, seed) | np.uint64(1), False
