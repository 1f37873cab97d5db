"""Field-wise negative sampling of visible units (Zhang, Du and Wang 2016, figure 2)."""

from typing import NamedTuple

import numpy as np

from clickodds.arrays import Float32Array, IdArray, Int64Array
from clickodds.features.vocabulary import PADDING_ID
from clickodds.inference.onnx_session import EMBEDDINGS_INPUT
from clickodds.kernels.hashing import mix_hash
from clickodds.kernels.jit import kernel
from clickodds_training.data.batches import BatchSource, EmbeddingLookup, iterate_batches
from clickodds_training.data.training_data import TrainingData


class SampledUnits(NamedTuple):
    """The visible units of each row. Both arrays are [row_count, unit_count]."""

    ids: IdArray
    """Each field's active ids and then its negative ids, with padding at the end of the row."""
    values: Float32Array
    """The pooling weight of an active id, and 0 for a negative one."""


@kernel
def _sample_units(
    ids: IdArray,
    slot_offsets: Int64Array,
    candidates: IdArray,
    candidate_offsets: Int64Array,
    seed: np.uint64,
    output: SampledUnits,
) -> None:
    field_count = len(slot_offsets) - 1
    negative_count = (output.ids.shape[1] - ids.shape[1]) // field_count
    draw_count = 0
    for row in range(len(ids)):
        units, end = output.ids[row], 0
        for field in range(field_count):
            start = end
            for slot in range(slot_offsets[field], slot_offsets[field + 1]):
                if ids[row, slot] != PADDING_ID:
                    units[end] = ids[row, slot]
                    end += 1
            for index in range(start, end):
                output.values[row, index] = 1 / (end - start)
            candidate_count = candidate_offsets[field + 1] - candidate_offsets[field]
            limit = min(end + negative_count, start + candidate_count)
            while end < limit:
                draw_count += 1
                draw = np.int64(mix_hash(seed, np.uint64(draw_count)) % np.uint64(candidate_count))
                units[end], is_duplicate = candidates[candidate_offsets[field] + draw], False
                for index in range(start, end):
                    is_duplicate |= units[index] == units[end]
                end += not is_duplicate


class NegativeSampler:
    """Samples each field's negatives without replacement from the ids that it has in `source`."""

    def __init__(self, source: BatchSource, data: TrainingData, negative_count: int) -> None:
        field_count = len(data.schema.fields)
        # A field's OOV id identifies the field. 0 marks an id that does not occur.
        field_by_id = np.zeros(len(data.id_counts), np.int32)
        for batch in iterate_batches(source):
            lookup = batch.lookups[EMBEDDINGS_INPUT]
            field_by_id[lookup.ids] = lookup.oov_ids
        field_by_id[PADDING_ID] = 0
        self._candidates = np.argsort(field_by_id, kind="stable").astype(np.int32)
        self._offsets = np.cumsum(np.bincount(field_by_id, minlength=1 + field_count))
        self._unit_count = data.schema.slot_count + negative_count * field_count

    def sample_units(self, lookup: EmbeddingLookup, rng: np.random.Generator) -> SampledUnits:
        shape = (len(lookup.ids), self._unit_count)
        units = SampledUnits(np.full(shape, PADDING_ID, np.int32), np.zeros(shape, np.float32))
        seed = np.uint64(rng.integers(1 << 63))
        _sample_units(lookup.ids, lookup.slot_offsets, self._candidates, self._offsets, seed, units)
        return units
