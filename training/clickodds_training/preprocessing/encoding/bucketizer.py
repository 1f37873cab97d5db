"""Applies quantile buckets, fitted on the training rows, to the numeric fields of a spilled log."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from clickodds.arrays import HashArray, Int64Array
from clickodds.features.encoder import Encoder
from clickodds.schema.fields import Field, Schema
from clickodds_training.preprocessing.encoding.split import TRAIN, Splitter
from clickodds_training.preprocessing.planning.quantiles import compute_bucket_boundaries

_SAMPLE_SIZE = 200_000


def _compute_bucket_hashes(field: Field) -> HashArray:
    """Return the encoder's hash for each bucket, followed by the hash of a missing value."""
    boundaries = np.array(field.edges or [0.0])
    midpoints = (boundaries[:-1] / 2 + boundaries[1:] / 2).tolist()
    values = [-1e308, *midpoints, *([1e308] if field.edges else []), None]
    encoder = Encoder(Schema(fields=(field,)))
    return encoder.hash_batch(encoder.read_table(pa.table({field.column: values})))[:, 0]


class Bucketizer:
    """Fits the fields at `unfitted_indices`. The attribute `schema` has their boundaries."""

    def __init__(self, schema: Schema, unfitted_indices: Sequence[int], splitter: Splitter) -> None:
        self._spilled = spilled = splitter.spilled
        slots = [schema.slot_offsets[index] for index in unfitted_indices]
        fields = list(schema.fields)
        if unfitted_indices:
            stride = spilled.row_count // _SAMPLE_SIZE + 1
            samples = []
            for chunk, assignments in splitter.iterate_assignments():
                row_indices = np.flatnonzero(assignments == TRAIN)[::stride, None]
                samples.append(spilled.read_hashes(chunk)[row_indices, slots])
            for index, values in zip(unfitted_indices, np.concatenate(samples).T, strict=True):
                boundaries = compute_bucket_boundaries(values.view(np.float64))
                fields[index] = fields[index].model_copy(update={"edges": boundaries})
        self.schema = schema.with_fields(*fields)
        self._lookup_tables = [
            (slot, np.array([*fields[index].edges, np.inf]), _compute_bucket_hashes(fields[index]))
            for slot, index in zip(slots, unfitted_indices, strict=True)
        ]

    def read_hashes(self, chunk: slice, row_indices: Int64Array | slice = slice(None)) -> HashArray:
        """As `read_rows`, without the dense values."""
        return np.ascontiguousarray(self.read_rows(chunk, row_indices)[:, : self.schema.slot_count])

    def read_rows(self, chunk: slice, row_indices: Int64Array | slice = slice(None)) -> HashArray:
        """Read spilled rows, replacing the number in a slot by the hash of its bucket."""
        hashes = self._spilled.read_hashes(chunk)[row_indices]
        for slot, boundaries, bucket_hashes in self._lookup_tables:
            # NaN sorts after infinity, so it selects the hash of a missing value.
            buckets = np.searchsorted(boundaries, hashes[:, slot].view(np.float64))
            hashes[:, slot] = bucket_hashes[buckets]
        return hashes
