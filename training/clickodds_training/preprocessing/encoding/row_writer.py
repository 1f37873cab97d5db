"""The pass over a spilled log that writes its encoded rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from clickodds.arrays import (
    BoolArray,
    ByteArray,
    Float64Array,
    HashArray,
    IdArray,
    Int64Array,
)
from clickodds.artifacts.manifest import FieldStatistics
from clickodds.features.encoder import Encoder
from clickodds.features.vocabulary import (
    PADDING_ID,
    PREFETCH_DISTANCE,
    Vocabulary,
)
from clickodds.kernels.jit import kernel, prefetch
from clickodds_training.preprocessing.encoding.bucketizer import Bucketizer
from clickodds_training.preprocessing.encoding.shuffle import ExternalShuffler
from clickodds_training.preprocessing.encoding.split import DROPPED, TRAIN, VALIDATION, Splitter
from clickodds_training.preprocessing.observations.recorder import LearnedRowRecorder
from clickodds_training.preprocessing.observations.row_hashes import hash_rows
from clickodds_training.threads import map_in_order


@dataclass(frozen=True)
class EncodingStatistics:
    id_counts: Int64Array
    """The number of occurrences of each embedding id in the training rows."""
    field_statistics: dict[str, FieldStatistics]
    """Measured on the validation rows."""
    sample_assignments: ByteArray
    """The split of each row in `SpilledLog.raw_sample`."""


@kernel
def _count_ids(ids: IdArray, row_mask: BoolArray, counts: Int64Array) -> None:
    for row in range(len(ids)):
        for upcoming_id in ids[min(row + PREFETCH_DISTANCE, len(ids) - 1)]:
            prefetch(counts, np.int64(upcoming_id))
        if row_mask[row]:
            for slot in range(ids.shape[1]):
                counts[ids[row, slot]] += 1


def _iterate_with_offsets(splitter: Splitter) -> Iterator[tuple[slice, ByteArray, Int64Array]]:
    """Yield each chunk with its assignments and its row offset within each split."""
    row_offsets = np.zeros(DROPPED + 1, np.int64)
    for chunk, assignments in splitter.iterate_assignments():
        yield chunk, assignments, row_offsets
        row_offsets = row_offsets + np.bincount(assignments, minlength=len(row_offsets))


def write_rows(
    splitter: Splitter,
    bucketizer: Bucketizer,
    vocabulary: Vocabulary,
    id_count: int,
    shufflers: Sequence[ExternalShuffler],
    recorder: LearnedRowRecorder,
) -> EncodingStatistics:
    """Encode each row, and write it with the shuffler of its split."""
    spilled, schema = splitter.spilled, bucketizer.schema
    encoder = Encoder(schema)

    def write_chunk(
        item: tuple[slice, ByteArray, Int64Array],
    ) -> tuple[slice, ByteArray, IdArray, Float64Array, HashArray]:
        chunk, assignments, row_offsets = item
        hashes, metadata = bucketizer.read_hashes(chunk), spilled.read_metadata(chunk)
        ids = encoder.lookup_ids(hashes, vocabulary)
        arrays = {
            "ids": ids,
            "labels": metadata["label"].copy(),
            "target_labels": metadata["labels"].copy(),
            "weights": metadata["weight"].copy(),
            "corrections": metadata["corrections"].copy(),
            "log_indices": np.arange(chunk.start, chunk.stop, dtype=np.int32),
        }
        for split, shuffler in enumerate(shufflers):
            indices = np.flatnonzero(assignments == split)
            shuffler.partition_rows(arrays, indices, int(row_offsets[split]))
        indices = np.flatnonzero(assignments == VALIDATION)
        counts = np.zeros((len(schema.fields), 2))
        encoder.count_unseen_and_missing(
            hashes.take(indices, axis=0), ids.take(indices, axis=0), counts
        )
        return chunk, assignments, ids, counts, hash_rows(schema, hashes)

    id_counts = np.zeros(id_count, np.int64)
    unseen_and_missing_counts = np.zeros((len(schema.fields), 2))
    sample_assignments = []
    results = map_in_order(write_chunk, _iterate_with_offsets(splitter))
    for chunk, assignments, ids, counts, row_hashes in results:
        recorder.add_rows(row_hashes, spilled.read_metadata(chunk))
        unseen_and_missing_counts += counts
        _count_ids(ids, assignments == TRAIN, id_counts)
        in_chunk = (chunk.start <= spilled.sample_indices) & (spilled.sample_indices < chunk.stop)
        sample_assignments.append(assignments[spilled.sample_indices[in_chunk] - chunk.start])
    id_counts[PADDING_ID] = 0
    for shuffler in shufflers:
        shuffler.shuffle_partitions()

    rates = unseen_and_missing_counts / shufflers[VALIDATION].row_count
    field_statistics = {
        field.name: FieldStatistics(unseen=unseen, missing=missing)
        for field, (unseen, missing) in zip(schema.fields, rates, strict=True)
    }
    return EncodingStatistics(id_counts, field_statistics, np.concatenate(sample_assignments))
