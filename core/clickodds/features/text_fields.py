"""Tokenization of a batch's text fields, which are then encoded like list fields."""

from collections.abc import Sequence

import numpy as np

from clickodds.arrays import ByteArray, Int64Array
from clickodds.inputs.raw_batch import ABSENT, RawBatch
from clickodds.kernels.hashing import pad_buffer
from clickodds.kernels.tokenization import tokenize_text
from clickodds.schema.fields import Field
from clickodds.serialization import ITEM_SEPARATOR


def tokenize_fields(batch: RawBatch, fields: Sequence[Field]) -> tuple[ByteArray, Int64Array]:
    """Return a buffer and [row_count, len(fields), 2] spans, each of which is a token list."""
    token_lists: list[bytes] = []
    size = 0
    spans = np.full((len(batch), len(fields), 2), ABSENT, np.int64)
    present_mask = batch.present_mask
    for field_index, field in enumerate(fields):
        column = batch.columns.index(field.column)
        span_by_text: dict[str, tuple[int, int]] = {}
        for row in np.flatnonzero(present_mask[:, column]).tolist():
            text = batch.get_text(row, column)
            if text not in span_by_text:
                token_lists.append(ITEM_SEPARATOR.join(tokenize_text(text, field.slots)).encode())
                span_by_text[text] = (size, size + len(token_lists[-1]))
                size += len(token_lists[-1])
            spans[row, field_index] = span_by_text[text]
    return pad_buffer(b"".join(token_lists)), spans
