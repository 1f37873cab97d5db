"""Reading the label and the weight of each row."""

import numpy as np
import pyarrow.compute as pc

from clickodds.arrays import Float32Array
from clickodds.errors import InputError
from clickodds.schema.normalization import NULL_TOKENS
from clickodds_training.io.data_source import ArrowTable
from clickodds_training.io.numbers import parse_number_column

_BOOLEAN_VALUES = dict.fromkeys(("true", "t", "yes", "y"), 1.0) | dict.fromkeys(
    ("false", "f", "no", "n"), 0.0
)
_MAX_WEIGHT = 1e15


def _parse_label(text: str) -> float | None:
    try:
        value = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return _BOOLEAN_VALUES.get(text.casefold())
    return value if value in (-1, 0, 1) else None


class LabelReader:
    """Use one instance per pass: it checks that negatives are all 0 or all -1 across batches."""

    def __init__(self, column: str, allow_missing: bool = False) -> None:
        """With `allow_missing`, an empty label is NaN instead of an error."""
        self.column, self._allow_missing = column, allow_missing
        self._negative_value: float | None = None

    def __call__(self, table: ArrowTable) -> Float32Array:
        encoded = pc.dictionary_encode(table[self.column].combine_chunks())
        codes = encoded.indices.to_numpy()
        label_by_code: list[float] = []
        for code, raw_text in enumerate(encoded.dictionary.to_pylist()):
            value = _parse_label(text := raw_text.strip())
            if self._negative_value is None and value is not None and value < 1:
                self._negative_value = value
            if text in ("", *NULL_TOKENS):
                if self._allow_missing:
                    label_by_code.append(np.nan)
                    continue
                message = "the label is missing"
            elif value is None:
                message = f"{text[:40]!r} is not a label; use 0/1, -1/1, true/false or yes/no"
            elif value not in (1, self._negative_value):
                message = "the label takes the values -1 and 0; it must have two values, not three"
            else:
                label_by_code.append(value == 1)
                continue
            raise InputError(message, row=int((codes == code).argmax()), field=self.column)
        labels: Float32Array = np.array(label_by_code, np.float32)[codes]
        return labels


def read_weights(table: ArrowTable, column: str) -> Float32Array:
    weights = parse_number_column(table, column)
    if not (is_valid := (weights >= 0) & (weights <= _MAX_WEIGHT)).all():
        row = int(is_valid.argmin())
        message = (
            f"{table[column][row].as_py()[:40]!r} is not a weight; expected a non-negative number"
        )
        raise InputError(message, row=row, field=column)
    return weights.astype(np.float32)
