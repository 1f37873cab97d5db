"""`RawBatch` is the common representation of every input format before feature encoding."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clickodds.arrays import BoolArray, ByteArray, HashArray, Int64Array
from clickodds.kernels.normalization import EXPONENT_MARKER

ABSENT = -1
ALL_ROWS = -1
_MAX_QUOTED_LENGTH = 40


def get_exact_integer_limit(dtype: Any) -> float:
    """Return the magnitude from which a float dtype rounds integers."""
    return float(2 ** (np.finfo(dtype).nmant + 1))


def find_imprecise_float(values: NDArray[np.floating]) -> int | None:
    """Return the index of the first value beyond the dtype's range of exact integers."""
    with np.errstate(invalid="ignore"):
        is_imprecise = np.abs(values) >= get_exact_integer_limit(values.dtype)
    return int(is_imprecise.argmax()) if is_imprecise.any() else None


@dataclass(slots=True)
class RawBatch:
    """Rows of unparsed values, stored as spans of one byte buffer."""

    columns: tuple[str, ...]
    data: ByteArray
    """UTF-8 text, followed by `jit.PADDING`."""
    spans: Int64Array
    """[row_count, column_count, 2]: start and end offsets, or ABSENT if a row omits the column."""
    is_complete: bool
    """True guarantees that no span is ABSENT."""
    unknown_columns: Int64Array = field(default_factory=lambda: np.empty((0, 4), np.int64))
    """[count, 4]: the row (or ALL_ROWS), start, end and hash of each name not in `columns`."""
    cached_hashes: tuple[object, HashArray] | None = field(default=None, init=False)
    """For a shared context: the encoder and its result, reused for each chunk of candidates."""

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def present_mask(self) -> BoolArray:
        return self.spans[:, :, 0] > ABSENT

    def decode_span(self, start: int, end: int) -> str:
        encoded = self.data[start:end].tobytes().replace(bytes([EXPONENT_MARKER]), b"e+")
        return encoded.decode(errors="replace")

    def get_text(self, row: int, column: int) -> str:
        return self.decode_span(*self.spans[row, column].tolist())

    def quote_value(self, row: int, column: int) -> str:
        """Quote and truncate a value for an error message."""
        text = self.get_text(row, column)
        return repr(text if len(text) <= _MAX_QUOTED_LENGTH else text[:_MAX_QUOTED_LENGTH] + "...")
