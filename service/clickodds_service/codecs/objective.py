"""A request's `objective`, and the ordering of scored candidates by expected value."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np

from clickodds.arrays import Float32Array, Float64Array
from clickodds.errors import InputError
from clickodds.inference.batches import ModelOutputs

_SignedMoney = Annotated[float, msgspec.Meta(ge=-1e15, le=1e15)]
TargetValue = _SignedMoney | list[_SignedMoney]
"""The value of one positive: for all candidates, or for each. A cost is negative."""
Objective = dict[str, float | list[float]]

MAX_OBJECTIVE_LABELS = 256
_member_decoder = msgspec.json.Decoder(dict[str, msgspec.Raw] | None)
_value_decoder = msgspec.json.Decoder(TargetValue)


def decode_objective(raw: msgspec.Raw, max_rows: int) -> Objective | None:
    """Return None if the objective is absent or null. Sizes are checked before decoding."""
    if not raw:
        return None
    if bytes(raw).count(b":") > MAX_OBJECTIVE_LABELS:
        raise InputError(f"expected at most {MAX_OBJECTIVE_LABELS} labels", field="objective")
    objective, location = {}, "expected an object that maps labels to values"
    try:
        if (members := _member_decoder.decode(raw)) is None:
            return None
        for label, value in members.items():
            location = f"the value of {label[:64]!r}"
            if bytes(value).count(b",") >= max_rows:
                raise InputError(f"{location} has more than {max_rows} items", field="objective")
            objective[label] = _value_decoder.decode(value)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{location}: {error}", field="objective") from None
    if not objective:
        raise InputError("expected the value of at least one label", field="objective")
    return objective


def _compute_ecpm(
    probabilities: Float32Array, value: float | list[float], field: str
) -> Float64Array:
    if isinstance(value, list) and len(value) != len(probabilities):
        raise InputError(f"{len(value)} values for {len(probabilities)} candidates", field=field)
    ecpm: Float64Array = 1000 * np.array(value) * probabilities
    return ecpm


def _argsort_descending(values: Float32Array, limit: int | None, is_signed: bool) -> list[int]:
    """Stable, and four times as fast as argsort: nonnegative floats sort as their bits do."""
    keys = ~np.abs(values).view(np.uint32)
    if is_signed:
        keys = np.where(values < 0, values.view(np.uint32), keys & np.uint32(2**31 - 1))
    packed = keys.astype(np.uint64) << np.uint64(32) | np.arange(len(values), dtype=np.uint64)
    order: list[int] = (np.sort(packed)[:limit] & np.uint64(2**32 - 1)).tolist()
    return order


def rank_candidates(
    outputs: ModelOutputs,
    labels: Sequence[str],
    value_per_click: float | list[float] | None,
    objective: Objective | None,
    top_k: int | None,
) -> tuple[list[float] | None, list[int]]:
    """Return the eCPMs, if values are given, and the indices of the `top_k` best candidates.

    The eCPM is 1000 times the sum of value times probability over the targets, where
    `value_per_click` is the primary target's value. Without values, candidates are ordered by
    the primary target's probability. Ties keep the request order.
    """
    terms = []
    if value_per_click is not None:
        terms.append(_compute_ecpm(outputs.probabilities, value_per_click, "value_per_click"))
    for label, value in (objective or {}).items():
        if label not in labels:
            message = f"unknown label {label[:64]!r}; the model predicts {', '.join(labels)}"
            raise InputError(message, field="objective")
        if label == labels[0] and value_per_click is not None:
            message = f"value_per_click also sets the value of {label!r}; use only one of them"
            raise InputError(message, field="objective")
        terms.append(_compute_ecpm(outputs.by_target[:, labels.index(label)], value, "objective"))
    if not terms:
        return None, _argsort_descending(outputs.probabilities, top_k, is_signed=False)
    ecpm = sum(terms[1:], terms[0]).astype(np.float32)
    return ecpm.tolist(), _argsort_descending(ecpm, top_k, is_signed=objective is not None)
