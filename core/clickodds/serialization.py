"""Conversion of Python values to JSON and of data frames to Arrow.

The HTTP client imports this module, so it must not import numba.
"""

import math
import sys
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from clickodds.errors import InputError

ITEM_SEPARATOR = "\x1f"
"""Joins the items of a list value in its text form (the ASCII unit separator)."""


def _convert_to_builtin(value: Any) -> Any:
    pandas = sys.modules.get("pandas")
    if pandas is not None and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, np.floating | np.datetime64):
        return str(value)  # Widening to float64 would turn a float32 0.1 into 0.10000000149.
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise InputError(f"unsupported value type {type(value).__name__}")


_JSON_ENCODER = msgspec.json.Encoder(enc_hook=_convert_to_builtin)


def _filter_by_type(values: list[Any], value_type: type) -> Iterator[Any]:
    return (value for value in values if type(value) is value_type)


def _reject_lossy_values(value: Any, has_null: bool) -> None:
    """Reject bytes and infinity, which msgspec silently encodes as base64 and null."""
    level = [value]
    while level:
        types = set(map(type, level))
        if not types.isdisjoint((bytes, bytearray, memoryview)):
            raise InputError("a value is bytes; decode it to str")
        if has_null and float in types and any(map(math.isinf, _filter_by_type(level, float))):
            raise InputError("a value is infinite")
        children: list[Iterator[Any]] = [
            _filter_by_type(level, container) for container in (list, tuple) if container in types
        ]
        if dict in types:
            children.append(map(dict.values, _filter_by_type(level, dict)))
        level = list(chain.from_iterable(chain.from_iterable(children)))


def encode_json(value: Any) -> msgspec.Raw:
    """Encode Python, NumPy and pandas values as JSON. NaN becomes null."""
    try:
        encoded = _JSON_ENCODER.encode(value)
    except (UnicodeError, TypeError, RecursionError) as error:
        raise InputError(f"a value cannot be encoded as JSON: {error}") from None
    _reject_lossy_values(value, b"null" in encoded)
    return msgspec.Raw(encoded)


def _convert_series(series: Any) -> Any:
    import pyarrow as pa

    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        texts = [
            ITEM_SEPARATOR.join(map(str, value)) if isinstance(value, list) else str(value)
            for value in series
        ]
        return pa.array(texts, mask=series.isna().to_numpy())


def reject_lazy_frame(frame: Any) -> None:
    """Raise `InputError` for a Dask, Polars or Spark frame whose rows are not in memory."""
    for method in ("compute", "toPandas", "collect"):
        if hasattr(type(frame), method) and not hasattr(type(frame), "__arrow_c_stream__"):
            name = type(frame).__module__.partition(".")[0]
            raise InputError(f"a lazy {name} frame is not supported; pass frame.{method}()")


def convert_to_arrow(frame: Any, *, mixed_as_text: bool = False) -> Any:
    """Convert a pandas, Polars or Arrow frame to a `pyarrow.Table`.

    A pandas column may mix value types, which Arrow cannot represent. With `mixed_as_text`, such
    a column is converted to strings. Otherwise the result is None, and the caller falls back to
    `encode_json`, which validates each value.
    """
    import pyarrow as pa  # Lazy: a JSON-only process does not load pyarrow.

    if mixed_as_text:
        if not hasattr(frame, "iloc"):
            return pa.table(frame)
        arrays = [_convert_series(series) for _, series in frame.items()]
        return pa.table(arrays, names=[str(name) for name in frame.columns])
    try:
        return pa.table(frame)
    except (pa.ArrowException, OverflowError):
        return None
