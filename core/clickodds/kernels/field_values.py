"""Kernels that apply a field's `Normalization`, which is packed into one integer, `rules`."""

import numpy as np

from clickodds.arrays import ByteArray, HashArray
from clickodds.kernels.hashing import hash_bytes, load_partial_word, pack_word
from clickodds.kernels.jit import kernel
from clickodds.kernels.normalization import hash_value, is_digit, trim_span
from clickodds.schema.normalization import NULL_TOKENS, SUPPORTED_SEPARATORS, Normalization
from clickodds.serialization import ITEM_SEPARATOR

_UNICODE, _LIST_LITERALS, EXTRA_NULL_TOKENS, _LEADING_ZEROS, _TRAILING_ZEROS, _UNORDERED = (
    1 << bit for bit in range(6)
)
REWRITE_RULES = _UNICODE | _LIST_LITERALS | EXTRA_NULL_TOKENS
"""The rules that `rewrite_text` applies outside the kernels."""
_FIRST_TOKEN_BIT, _FIRST_SEPARATOR_BIT = 8, 32
_TOKEN_BITS = (1 << _FIRST_SEPARATOR_BIT) - (1 << _FIRST_TOKEN_BIT)
_NULL_WORDS = np.array([pack_word(token) for token in NULL_TOKENS], np.uint64)

_SEPARATOR_BITS = np.zeros(256, np.int64)
for _bit, _separator in enumerate(SUPPORTED_SEPARATORS + ITEM_SEPARATOR, _FIRST_SEPARATOR_BIT):
    _SEPARATOR_BITS[ord(_separator)] = 1 << _bit

# NFC leaves these UTF-8 lead bytes' characters unchanged, and none is a space: accented Latin,
# basic Cyrillic, and most Han and Hangul.
_STABLE_LEAD_BYTES = {*range(0xC3, 0xCC), 0xD0, 0xD1, *range(0xE4, 0xEA), 0xEB, 0xEC, 0xED}
_IS_UNSTABLE = np.array([byte >= 0xC2 and byte not in _STABLE_LEAD_BYTES for byte in range(256)])
_IS_CLOSING_BRACKET = np.array([byte in b"]})" for byte in range(256)])
_HIGH_BITS = np.uint64(0x8080808080808080)
_ZERO, _POINT, _SPACE = b"0. "


def pack_rules(normalization: Normalization) -> int:
    flags = {
        _UNICODE: normalization.unicode,
        _LIST_LITERALS: normalization.list_literals,
        EXTRA_NULL_TOKENS: not set(normalization.null_tokens) <= set(NULL_TOKENS),
        _LEADING_ZEROS: normalization.leading_zeros,
        _TRAILING_ZEROS: normalization.trailing_zeros,
        _UNORDERED: normalization.unordered,
    }
    for bit, token in enumerate(NULL_TOKENS, _FIRST_TOKEN_BIT):
        flags[1 << bit] = token not in normalization.null_tokens
    for separator in normalization.separators + ITEM_SEPARATOR:
        flags[int(_SEPARATOR_BITS[ord(separator)])] = True
    return sum(flag for flag, is_set in flags.items() if is_set)


@kernel
def trim_value(data: ByteArray, start: int, end: int, rules: int) -> tuple[int, int]:
    """As `trim_span`, except that a null token which is a value of the field is kept."""
    start, trimmed_end = trim_span(data, start, end)
    if start == trimmed_end and rules & _TOKEN_BITS and start < end:
        while start < end and data[end - 1] <= _SPACE:
            end -= 1
        word = load_partial_word(data, start, end)
        for index in range(len(_NULL_WORDS)):
            if word == _NULL_WORDS[index] and rules >> (_FIRST_TOKEN_BIT + index) & 1:
                return start, end
    return start, trimmed_end


@kernel
def needs_rewrite(data: ByteArray, start: int, end: int, rules: int) -> bool:
    """Return False only if `rewrite_text` cannot change this trimmed span."""
    if rules & _LIST_LITERALS and start < end and _IS_CLOSING_BRACKET[data[end - 1]]:
        return True
    if rules & _UNICODE:
        for word_start in range(start, end, 8):
            word_end = min(word_start + 8, end)
            if load_partial_word(data, word_start, word_end) & _HIGH_BITS:
                for offset in range(word_start, word_end):
                    if _IS_UNSTABLE[data[offset]]:
                        return True
    return False


@kernel
def _has_significant_zeros(data: ByteArray, start: int, end: int, rules: int) -> bool:
    if end - start < 2:
        return False
    if rules & _LEADING_ZEROS and data[start] == _ZERO and is_digit(data[start + 1]):
        return True
    if not (rules & _TRAILING_ZEROS and data[end - 1] == _ZERO):
        return False
    offset, has_nonzero_digit = end - 1, False
    while offset > start and is_digit(data[offset]):
        has_nonzero_digit |= data[offset] != _ZERO
        offset -= 1
    return has_nonzero_digit and data[offset] == _POINT


@kernel
def hash_category(
    data: ByteArray, start: int, end: int, seed: np.uint64, rules: int
) -> tuple[np.uint64, bool]:
    """As `hash_value`, except that a number with significant zeros is hashed as text."""
    if rules & (_LEADING_ZEROS | _TRAILING_ZEROS) and _has_significant_zeros(
        data, start, end, rules
    ):
        return hash_bytes(data, start, end, seed) | np.uint64(1), False
    return hash_value(data, start, end, seed)


@kernel
def _insert_sorted(hashes: HashArray, index: int, key: np.uint64) -> None:
    """Insert `key` into the sorted `hashes[:index]`, overwriting `hashes[index]`."""
    while index and hashes[index - 1] > key:
        hashes[index] = hashes[index - 1]
        index -= 1
    hashes[index] = key


@kernel
def hash_items(
    data: ByteArray, start: int, end: int, seed: np.uint64, rules: int, hashes: HashArray
) -> bool:
    """Hash a list's items and pad with 0. Return whether an item is a rounded id.

    An empty list gets the hash of a missing value.
    """
    item_count, slot_count = 0, len(hashes)
    while start < end and (item_count < slot_count or rules & _UNORDERED):
        separator = start
        while separator < end and not _SEPARATOR_BITS[data[separator]] & rules:
            separator += 1
        item_start, item_end = trim_value(data, start, separator, rules)
        start = separator + 1
        if item_start == item_end:
            continue
        key, is_rounded = hash_category(data, item_start, item_end, seed, rules)
        if is_rounded:
            return True
        if item_count < slot_count:
            hashes[item_count] = key
        else:
            if item_count == slot_count:
                for slot in range(1, slot_count):
                    _insert_sorted(hashes, slot, hashes[slot])
            if key < hashes[slot_count - 1]:
                _insert_sorted(hashes, slot_count - 1, key)
        item_count += 1
    for slot in range(item_count, slot_count):
        hashes[slot] = np.uint64(0) if slot else hash_bytes(data, 0, 0, seed) | np.uint64(1)
    return False
