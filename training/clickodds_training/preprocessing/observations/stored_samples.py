"""Locates the log of a format 1 parent, which has no record of its rows, by its sample requests."""

import json
from collections.abc import Iterator

import numpy as np

from clickodds.arrays import Int64Array
from clickodds.artifacts.bundle import SAMPLES_FILE, Bundle
from clickodds.features.encoder import Encoder
from clickodds.inputs.python_reader import read_rows
from clickodds_training.preprocessing.encoding.spill import RowMetadata, SpilledLog
from clickodds_training.preprocessing.observations.row_hashes import hash_rows
from clickodds_training.preprocessing.planning.feature_plan import FeaturePlan

# The samples are evenly spaced rows of the parent's log. By chance, so many are not in order.
_MIN_MATCH_COUNT, _MIN_ORDERED_FRACTION = 8, 0.9
# The parent's log ends less than about one spacing after its last sample.
_MARGIN_SPACINGS = 1.5


def _find_sample_indices(spilled: SpilledLog, plan: FeaturePlan, previous: Bundle) -> Int64Array:
    """Return the row index of each sample that occurs exactly once in the log."""
    rows = json.loads((previous.path / SAMPLES_FILE).read_bytes())["rows"]
    encoder = Encoder(plan.schema)
    encoded = np.concatenate([encoder.hash_batch(batch) for batch in read_rows(encoder, rows)])
    sample_hashes = hash_rows(plan.schema, encoded)
    counts, indices = np.zeros((2, len(sample_hashes)), np.int64)
    for chunk in spilled.iterate_chunks():
        matches = sample_hashes[:, None] == hash_rows(plan.schema, spilled.read_hashes(chunk))
        counts += matches.sum(axis=1)
        indices = np.where(matches.any(axis=1), chunk.start + matches.argmax(axis=1), indices)
    unique_indices: Int64Array = indices[counts == 1]
    return unique_indices


def mark_sampled_range(spilled: SpilledLog, plan: FeaturePlan, previous: Bundle) -> SpilledLog:
    """Set `learned` in the range of rows that may repeat the parent's log, if there is one."""
    indices = _find_sample_indices(spilled, plan, previous)
    spacings = np.diff(indices)
    if len(indices) < _MIN_MATCH_COUNT or (spacings > 0).mean() < _MIN_ORDERED_FRACTION:
        return spilled
    margin = _MARGIN_SPACINGS * np.median(spacings)
    start = indices.max() - sum(previous.manifest.reading.rows.values())
    stop = indices.max() + margin

    def iterate_metadata() -> Iterator[RowMetadata]:
        for chunk in spilled.iterate_chunks():
            metadata, rows = spilled.read_metadata(chunk), np.arange(chunk.start, chunk.stop)
            metadata["learned"] = (rows >= start) & (rows < stop)
            yield metadata

    return spilled.replace_metadata(iterate_metadata())
