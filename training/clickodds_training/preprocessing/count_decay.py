"""The time decay of a parent version's counts in a warm start."""

import math

import numpy as np

from clickodds.arrays import HashArray, Int64Array
from clickodds.artifacts.bundle import Bundle
from clickodds.features.counts import decode_counts
from clickodds_training.preprocessing.encoding.labeled_rows import LabeledRows


def compute_update_half_life(previous: Bundle, rows: LabeledRows) -> float | None:
    """Return the parent's half-life, or a longer one if `rows` cannot replace the decayed counts.

    After a gap or with a sample of the traffic, the counts would otherwise fall far below those
    that the network was trained on. Under steady traffic the two half-lives are equal.
    """
    counting, schema = previous.manifest.reading.counting, previous.manifest.inputs
    if not (counting and counting.half_life and counting.latest_time and rows.latest_time):
        return counting.half_life if counting else None

    def count_values(encoded: HashArray) -> Int64Array:
        counts: Int64Array = np.count_nonzero(encoded[:, : schema.slot_count], axis=1)
        return counts + len(schema.crosses)

    added_count = sum(
        float(chunk.values @ chunk.observations.compute_increments(None)[:, :, 0].sum(axis=1))
        for chunk in rows.iterate_chunks(count_values)
    )
    if not added_count:
        return None
    stored_count = decode_counts(previous.load_embedding_table(), rows.target_count)[:, :, 0].sum()
    elapsed_seconds = (rows.latest_time - counting.latest_time) / 1000
    return max(counting.half_life, elapsed_seconds * math.log(2) * stored_count / added_count)
