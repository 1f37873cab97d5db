"""Integer formatting inside a kernel."""

import numpy as np

from clickodds.arrays import ByteArray
from clickodds.kernels.jit import kernel

MAX_INTEGER_LENGTH = 20
"""The maximum text length of an int64, including its sign."""
_ZERO, _MINUS = b"0-"
_TEN = np.uint64(10)


@kernel
def format_integer(number: int, output: ByteArray, offset: int) -> int:
    """Write `number` in decimal at `offset`, and return the end offset."""
    magnitude = np.uint64(abs(number))
    if number < 0:
        output[offset] = _MINUS
        offset += 1
    end, quotient = offset + 1, magnitude // _TEN
    while quotient:
        end, quotient = end + 1, quotient // _TEN
    for index in range(end - 1, offset - 1, -1):
        output[index] = np.uint64(_ZERO) + magnitude % _TEN
        magnitude //= _TEN
    return end
