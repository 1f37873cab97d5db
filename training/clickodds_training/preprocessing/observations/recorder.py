"""Adds the rows of a log to the record of learned rows."""

import numpy as np

from clickodds.arrays import ByteArray, HashArray
from clickodds_training.data import learned_rows
from clickodds_training.data.learned_rows import REPEATED, HashSketch, LearnedRows
from clickodds_training.preprocessing.encoding.spill import RowMetadata
from clickodds_training.preprocessing.observations.row_hashes import SequenceHasher


class _SketchBuilder:
    """Buffers hashes, so that the sketch is sorted once per `MAX_SKETCH_SIZE` of them."""

    def __init__(self, sketch: HashSketch) -> None:
        self._sketch = sketch
        self._pending: list[HashSketch] = []

    def add_hashes(self, hashes: HashArray, states: ByteArray) -> None:
        mask = self._sketch.get_sampled_mask(hashes)
        self._pending.append(HashSketch(hashes[mask], states[mask]))
        if sum(len(chunk.hashes) for chunk in self._pending) >= learned_rows.MAX_SKETCH_SIZE:
            self.build_sketch()

    def build_sketch(self) -> HashSketch:
        self._sketch, self._pending = self._sketch.merge(*self._pending), []
        return self._sketch


class LearnedRowRecorder:
    def __init__(self, inherited: LearnedRows | None, time_column: str | None) -> None:
        record = inherited or LearnedRows(time_column=time_column or "")
        self._rows, self._sequences = _SketchBuilder(record.rows), _SketchBuilder(record.sequences)
        self._hasher, self._latest_time = SequenceHasher(), record.latest_time
        # The latest time is only an upper bound if every ancestor had the same time column.
        self._time_column = record.time_column if record.time_column == time_column else ""

    def add_rows(self, row_hashes: HashArray, metadata: RowMetadata) -> None:
        """Add the next chunk of a spilled log."""
        self._latest_time = max(self._latest_time, int(metadata["time"].max()))
        mask = metadata["log_weight"] > 0
        row_hashes, labels = row_hashes[mask], metadata["label"][mask]
        weights = metadata["log_weight"][mask]
        states = np.where(weights > 1, REPEATED, labels > 0).astype(np.uint8)
        self._rows.add_hashes(row_hashes, states)
        self._sequences.add_hashes(self._hasher.hash_sequences(row_hashes, labels, weights), states)

    def build_record(self) -> LearnedRows:
        rows, sequences = self._rows.build_sketch(), self._sequences.build_sketch()
        return LearnedRows(rows, sequences, self._time_column, self._latest_time)
