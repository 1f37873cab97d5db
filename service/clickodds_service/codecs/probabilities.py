"""Encodes the probabilities of every target as JSON."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from clickodds.arrays import Float32Array
from clickodds.inference.batches import ModelOutputs
from clickodds.kernels.jit import kernel

_DIGIT_COUNT = 9
"""The number of significant digits that identifies a float32."""
_MAX_NUMBER_BYTES = len("0.,") + 44 + _DIGIT_COUNT  # The smallest float32 has 44 leading zeros.
_MIN_KERNEL_ROWS = 16
_ZERO, _POINT, _COMMA, _OPEN, _CLOSE = b"0.,[]"
_THREE_DIGITS = np.array([list(b"%03d" % number) for number in range(1000)], np.uint8)


@kernel
def _write_json_array(targets: Float32Array, column: int, output: NDArray[np.uint8]) -> int:
    """Write a column of at least one probability, and return the byte count.

    Digits are truncated, so a later stage of a funnel cannot be rounded above the primary target.
    """
    output[0], offset = _OPEN, 1
    for row in range(len(targets)):
        value = np.float64(targets[row, column])
        output[offset], output[offset + 1] = _ZERO + (value >= 1), _POINT
        offset += 2
        digits = np.uint32(0)
        if 0 < value < 1:
            scale = 1e9
            while value * scale < 1e8:
                output[offset] = _ZERO
                scale, offset = scale * 10, offset + 1
            digits = np.uint32(min(value * scale, 999_999_999))
        for group in (digits // 1_000_000, digits // 1000 % 1000, digits % 1000):
            for index in range(3):
                output[offset + index] = _THREE_DIGITS[group, index]
            offset += 3
        output[offset] = _COMMA
        offset += 1
    output[offset - 1] = _CLOSE
    return offset


def encode_probabilities(outputs: ModelOutputs, labels: Sequence[str]) -> tuple[Any, Any]:
    """Return the values of a response's `probabilities` and `targets`, for msgspec to encode.

    A kernel formats long secondary columns, several times as fast as a list of Python floats.
    """
    targets = outputs.targets
    if targets is None:
        return outputs.probabilities.tolist(), None
    if len(targets) < _MIN_KERNEL_ROWS:
        columns = targets.T.tolist()
    else:
        columns = [msgspec.Raw(msgspec.json.encode(outputs.probabilities.tolist()))]
        buffer = np.empty(1 + _MAX_NUMBER_BYTES * len(targets), np.uint8)
        for column in range(1, len(labels)):
            size = _write_json_array(targets, column, buffer)
            columns.append(msgspec.Raw(buffer[:size].tobytes()))
    return columns[0], dict(zip(labels, columns, strict=True))


def warm_up_probability_encoder() -> None:
    """Load the compiled kernel at startup instead of during the first request."""
    outputs = ModelOutputs.from_tensor(np.zeros((_MIN_KERNEL_ROWS, 2), np.float32))
    encode_probabilities(outputs, ("primary", "secondary"))


@lru_cache(maxsize=64)
def _build_predict_template(version: str, labels: tuple[str, ...]) -> bytes:
    """Return one line with a placeholder for `probability`, then one for each label."""
    keys = [msgspec.json.encode(label).replace(b"%", b"%%") for label in labels]
    targets = b",".join(key + b":%b" for key in keys)
    return b'{"probability":%%b,"version":"%b","targets":{%b}}\n' % (version.encode(), targets)


def encode_predict_responses(
    outputs: ModelOutputs, version: str, labels: tuple[str, ...]
) -> list[bytes]:
    """Return one `PredictResponse` body per row, formatting all numbers in one call."""
    if outputs.targets is None:
        prefix, suffix = b'{"probability":', b',"version":"%b"}' % version.encode()
        numbers = msgspec.json.encode(outputs.probabilities.tolist())[1:-1]
        return (prefix + numbers.replace(b",", suffix + b"\n" + prefix) + suffix).split(b"\n")
    values = [value for row in outputs.targets.tolist() for value in (row[0], *row)]
    texts = msgspec.json.encode(values)[1:-1].split(b",")
    return (_build_predict_template(version, labels) * len(outputs) % tuple(texts)).splitlines()
