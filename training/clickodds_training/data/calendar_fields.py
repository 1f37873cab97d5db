"""The weekday and hour fields that a short log covers only in part.

The next request often has a value that training never saw, and such a value must be neutral.
"""

import re
from dataclasses import dataclass

import numpy as np

from clickodds.arrays import Float32Array, Int64Array
from clickodds.features.vocabulary import get_oov_id
from clickodds.inference.onnx_session import EMBEDDINGS_INPUT
from clickodds.schema.fields import Field, Schema
from clickodds_training.data.batches import BatchSource, iterate_batches

_VALUE_COUNTS = {"weekday": 7, "hour": 24}
_NAME_PATTERN = re.compile(
    r"(?i)(?:^|[\W_])(?:(?P<weekday>week_?day|day_?of_?week|dow)|(?P<hour>hour(?:_?of_?day)?))$"
)


def _get_value_count(field: Field) -> int:
    """Return the number of possible values, or 0 if `field` is not a weekday or an hour."""
    match = _NAME_PATTERN.search(field.name) if field.kind == "category" else None
    return _VALUE_COUNTS.get(field.derive or (match and match.lastgroup) or "", 0)


@dataclass(frozen=True)
class PartialCalendarField:
    name: str
    oov_id: int
    value_ids: Int64Array
    frequencies: Float32Array
    """The fraction of the rows that has each of `value_ids`."""


def find_partial_calendar_fields(schema: Schema, rows: BatchSource) -> list[PartialCalendarField]:
    """`rows` is shuffled, so its first batch is a uniform sample."""
    fields = []
    for index, field in enumerate(schema.fields):
        if value_count := _get_value_count(field):
            ids = next(iterate_batches(rows)).lookups[EMBEDDINGS_INPUT].ids
            column = ids[:, schema.slot_offsets[index]].astype(np.int64)
            value_ids, counts = np.unique(column[column != get_oov_id(index)], return_counts=True)
            if 0 < len(value_ids) < value_count:
                frequencies = (counts / counts.sum()).astype(np.float32)
                fields.append(
                    PartialCalendarField(field.name, get_oov_id(index), value_ids, frequencies)
                )
    return fields
