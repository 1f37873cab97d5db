"""A faster forward pass for rows that share most fields, such as candidates in one context."""

from pathlib import Path

import numpy as np

from clickodds.arrays import Float32Array, IdArray, Int64Array
from clickodds.inference.batches import NamedTensors
from clickodds.inference.onnx_session import OnnxSession
from clickodds.kernels.jit import kernel
from clickodds.schema.fields import Schema

VARYING_FIELDS_INPUT = "varying"
"""int64 [varying_count]: indices of the fields that differ between rows."""
SHARED_MASK_INPUT = "shared"
"""float32 [field_count, 1]: 1 for a field that is the same in all rows, otherwise 0."""
MIN_SHARED_CONTEXT_ROWS = 64
"""With fewer rows, the graph's additional operators cost more than they save."""


@kernel
def _find_varying_fields(
    ids: IdArray, slot_offsets: Int64Array, varying_fields: Int64Array, shared_mask: Float32Array
) -> int:
    """Fill `varying_fields` and `shared_mask`. Returns the number of varying fields."""
    count = 0
    for field in range(len(shared_mask)):
        is_shared = True
        for slot in range(slot_offsets[field], slot_offsets[field + 1]):
            row = 1
            while is_shared and row < len(ids):
                is_shared = ids[row, slot] == ids[0, slot]
                row += 1
        shared_mask[field, 0], varying_fields[count] = is_shared, field
        count += not is_shared
    return count


class SharedContextSession:
    """Runs the ranking graph, which equals the network but multiplies shared fields only once."""

    def __init__(self, path: Path, schema: Schema) -> None:
        self._session = OnnxSession(path)
        self._slot_offsets = np.array(schema.slot_offsets, np.int64)
        self._field_count = len(schema.fields)

    def run(self, tensors: NamedTensors, ids: IdArray) -> Float32Array | None:
        """Return probabilities, or None if no field or more than half of the fields vary."""
        varying_fields = np.empty(self._field_count, np.int64)
        shared_mask = np.empty((self._field_count, 1), np.float32)
        count = _find_varying_fields(ids, self._slot_offsets, varying_fields, shared_mask)
        if not 0 < 2 * count <= self._field_count:
            return None
        return self._session.run(
            {
                **tensors,
                VARYING_FIELDS_INPUT: varying_fields[:count],
                SHARED_MASK_INPUT: shared_mask,
            }
        )

    def build_sample_candidates(self, ids: IdArray) -> IdArray:
        """Build rows that `run` accepts, by copying row 0's last half of the fields to all rows."""
        candidates = ids[np.arange(MIN_SHARED_CONTEXT_ROWS) % len(ids)]
        context_slots = slice(self._slot_offsets[self._field_count // 2], None)
        candidates[:, context_slots] = ids[0, context_slots]
        return candidates
