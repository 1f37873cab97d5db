"""The output of preprocessing: an encoded log, split into training and validation rows."""

from dataclasses import dataclass, field
from typing import Any

from clickodds.arrays import Float32Array, IdArray, Int64Array
from clickodds.artifacts.manifest import DataSummary, FieldStatistics
from clickodds.features.lookup_table import LookupTable
from clickodds.features.vocabulary import Vocabulary
from clickodds.schema.fields import Schema
from clickodds_training.data.count_statistics import CountStatistics
from clickodds_training.data.learned_rows import LearnedRows
from clickodds_training.io.log_reader import LogReader


@dataclass(frozen=True)
class EncodedRows:
    """The rows of one split. The arrays may be memory-mapped, so read them in chunks."""

    ids: IdArray
    """Indices into the embedding table, [row_count, slot_count]."""
    labels: Float32Array
    """The primary label, or 0 where it is unknown."""
    weights: Float32Array | None = None
    """Sample weights, if the log has a weight column."""
    log_indices: IdArray | None = None
    """The index of each row in the log."""
    target_labels: Float32Array | None = None
    """With several targets, [row_count, target_count] labels per impression. NaN is unknown."""
    corrections: Float32Array | None = None
    """[row_count, target_count] weight factors, if the log has label times or positions."""

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class DatasetMetadata:
    """The part of a dataset that is serializable as JSON."""

    schema: Schema
    labels: tuple[str, ...]
    """The column of each target, starting with the primary one."""
    funnel: bool
    split_by_time: bool
    negative_rate: float
    """The overall negative sampling rate, which is the same in both splits."""
    sample_rows: list[dict[str, Any]]
    """A few raw validation rows, restricted to the schema's columns."""
    example_row: dict[str, Any]
    """The most frequent value of each column."""
    field_statistics: dict[str, FieldStatistics]
    preprocessing: DataSummary
    has_new_rows: bool = field(default=True, kw_only=True)
    """False if the parent of a warm start has learned nearly all rows, in both splits."""

    @property
    def label(self) -> str:
        return self.labels[0]


@dataclass(frozen=True)
class Dataset(DatasetMetadata):
    """Both splits are shuffled with the seed, so any slice of one is a random sample."""

    vocabulary: Vocabulary
    id_counts: Int64Array
    """The number of occurrences of each embedding id in `train`, [id_count]."""
    train: EncodedRows
    validation: EncodedRows
    """Held out before the bucket boundaries and the vocabulary were fitted."""
    learned_rows: LearnedRows | None = None
    """The rows of this log and of every ancestor's."""
    statistics: CountStatistics | None = None
    lookup_tables: tuple[LookupTable, ...] = ()
    log: LogReader | None = None
    """The source of user history events. Only set for an interaction log."""
