"""Measures JSON arrays before decoding, because a decoded item takes up to 50 times its text."""

import numpy as np

from clickodds.arrays import ByteArray, Int64Array
from clickodds.errors import InputError, TooLargeError
from clickodds.kernels.jit import kernel

_QUOTE, _BACKSLASH, _COMMA = b'"\\,'
_OPEN_ARRAY, _CLOSE_ARRAY, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"


@kernel
def _scan_for_long_array(text: ByteArray, max_length: int, lengths: Int64Array) -> bool:
    """`text` may be invalid JSON. `lengths` is scratch space per depth, and 0 for an object."""
    offset = depth = 0
    is_in_string = False
    while offset < len(text):
        byte = text[offset]
        offset += 1
        if is_in_string:
            offset += byte == _BACKSLASH
            is_in_string = byte != _QUOTE
        elif byte == _QUOTE:
            is_in_string = True
        elif byte in (_OPEN_ARRAY, _OPEN_OBJECT):
            if 0 <= depth < len(lengths):
                lengths[depth] = byte == _OPEN_ARRAY
            depth += 1
        elif byte in (_CLOSE_ARRAY, _CLOSE_OBJECT):
            depth -= 1
        elif byte == _COMMA and 0 < depth <= len(lengths) and lengths[depth - 1]:
            lengths[depth - 1] += 1
            if lengths[depth - 1] > max_length:
                return True
    return False


def has_long_array(body: bytes, max_length: int, max_depth: int) -> bool:
    """Whether an array exceeds `max_length` items. The body's own members have depth 2."""
    if len(body) <= 2 * max_length or body.count(b",") < max_length:
        return False
    text = np.frombuffer(body, np.uint8)
    return _scan_for_long_array(text, max_length, np.zeros(max_depth, np.int64))


def validate_array_length(array: bytes, name: str, max_length: int) -> None:
    """`array` is the JSON value of the member `name`."""
    if not array.startswith(b"["):
        raise InputError(f"expected a list of {name}", field=name)
    if has_long_array(array, max_length, max_depth=1):
        raise TooLargeError(f"a request may contain at most {max_length} {name}")


def warm_up_array_scanner() -> None:
    """Load the compiled kernel at startup instead of during the first large request."""
    has_long_array(b"[0,0]", 1, 1)
