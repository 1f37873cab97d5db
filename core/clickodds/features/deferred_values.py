"""Rewrites the values that `hash_fields` defers, once for each distinct value."""

import numpy as np

from clickodds.arrays import Int64Array
from clickodds.inputs.raw_batch import ABSENT, RawBatch
from clickodds.kernels.hashing import pad_buffer
from clickodds.kernels.rewriting import rewrite_text
from clickodds.schema.fields import Field


def rewrite_values(batch: RawBatch, field: Field, rows: Int64Array) -> tuple[RawBatch, Int64Array]:
    """Return a batch of the distinct values of `field` in `rows`, and each row's index in it."""
    column, data = batch.columns.index(field.column), batch.data.data
    index_by_value: dict[bytes, int] = {}
    indices = [
        index_by_value.setdefault(data[start:end].tobytes(), len(index_by_value))
        for start, end in batch.spans[rows, column].tolist()
    ]
    texts = [
        rewrite_text(value.decode(errors="replace"), field.normalization).encode()
        for value in index_by_value
    ]
    offsets = np.cumsum([0, *map(len, texts)])
    spans = np.full((len(texts), len(batch.columns), 2), ABSENT, np.int64)
    spans[:, column, 0], spans[:, column, 1] = offsets[:-1], offsets[1:]
    return RawBatch(batch.columns, pad_buffer(b"".join(texts)), spans, False), np.array(indices)
