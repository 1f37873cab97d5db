"""Labeling one value of a log in evaluation groups and leakage warnings."""

import pyarrow as pa

from clickodds.features.encoder import Encoder
from clickodds.features.value_labels import format_bucket, split_items
from clickodds.inputs.raw_batch import RawBatch
from clickodds_training.io.numbers import parse_number_column


def format_value_label(encoder: Encoder, raw_batch: RawBatch, row: int, slot: int = 0) -> str:
    """Label a non-missing value. The schema of `encoder` must have exactly one field."""
    field, text = encoder.schema.fields[0], raw_batch.get_text(row, 0).strip()
    if field.derive:
        return encoder.get_derived_text(raw_batch, row, 0)
    if field.kind == "number":
        return format_bucket(field, parse_number_column(pa.table({"value": [text]}), "value")[0])
    return text if field.kind == "category" else split_items(field, text)[slot]
