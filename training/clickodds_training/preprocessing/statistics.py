"""The last preprocessing stage: select crosses, count labels and compute each row's counts."""

from dataclasses import dataclass

import numpy as np

from clickodds.arrays import BoolArray, Float64Array, HashArray, IdArray, Int64Array
from clickodds.artifacts.bundle import Bundle
from clickodds.artifacts.manifest import CountSettings
from clickodds.errors import InputError
from clickodds.features.counts import decode_counts, get_group_offsets
from clickodds.features.crosses import CrossHasher
from clickodds.features.encoder import Encoder
from clickodds.features.vocabulary import PADDING_ID, Vocabulary, get_first_value_id
from clickodds.schema.fields import Cross, Schema
from clickodds_training.config.data_settings import DataSettings
from clickodds_training.data.count_statistics import CountStatistics
from clickodds_training.preprocessing.count_decay import compute_update_half_life
from clickodds_training.preprocessing.encoding.labeled_rows import LabeledRows
from clickodds_training.preprocessing.encoding.vocabulary_builder import VocabularyBuilder
from clickodds_training.statistics.counting import CountTable, HoldoutCounter
from clickodds_training.statistics.target_selection import select_statistics

# The statistics network has few parameters, so it trains on a sample. All rows are counted.
MAX_SAMPLE_ROWS, MAX_SAMPLE_BYTES = 500_000, 192 << 20
MAX_SAMPLE_GROWTH = 4
"""Each target adds counts to every row, and raises the byte limit up to this factor."""
# Cross selection evaluates every pair of fields on each row of its sample.
MIN_SELECTION_ROWS, MAX_SELECTION_ROWS, MAX_SELECTION_CELLS = 20_000, 200_000, 40_000_000
MAX_EXTRA_IDS = 1_000_000
"""The limit on table rows for rare values and crosses. The most frequent are kept."""


@dataclass(frozen=True)
class StatisticsResult:
    schema: Schema
    """With the selected crosses."""
    settings: CountSettings
    statistics: CountStatistics


def build_count_statistics(
    schema: Schema,
    embedded: Vocabulary,
    rows: LabeledRows,
    settings: DataSettings,
    previous: Bundle | None,
) -> StatisticsResult:
    """In a warm start, keep the parent's crosses and add the new rows to its counts."""
    train_rows, validation_rows = rows.train_log_indices, rows.validation_log_indices
    if previous and (counting := previous.manifest.reading.counting):
        crosses = previous.manifest.inputs.crosses
    else:
        pair_count = len(schema.fields) ** 2 // 2 + 1
        row_count = np.clip(
            MAX_SELECTION_CELLS // pair_count, MIN_SELECTION_ROWS, MAX_SELECTION_ROWS
        )
        sample = train_rows[:row_count]
        encoded, observations = rows.read_sample(np.r_[sample, validation_rows[: row_count // 2]])
        named_crosses = _resolve_named_crosses(schema, settings)
        selection, secondary_smoothing = select_statistics(
            schema, encoded, observations, len(sample), named_crosses, settings.max_crosses
        )
        crosses = selection.crosses
        counting = CountSettings(
            smoothing=selection.smoothing,
            secondary_smoothing=secondary_smoothing,
            half_life=selection.half_life,
        )
    schema = schema.with_crosses(crosses)

    row_bytes = 8 * (schema.row_width + len(crosses)) * rows.target_count
    max_bytes = MAX_SAMPLE_BYTES * min(rows.target_count, MAX_SAMPLE_GROWTH)
    sample_size = min(MAX_SAMPLE_ROWS, max_bytes // row_bytes)
    train_indices = rows.select_training_sample(sample_size)
    sample = np.r_[train_rows[train_indices], validation_rows[:sample_size]]
    half_life = counting.half_life
    if previous and previous.manifest.reading.counting:
        half_life = compute_update_half_life(previous, rows)
    builder = _StatisticsBuilder(schema, embedded, rows, half_life, previous)
    statistics = builder.build(sample, train_indices, settings.min_count or 1)
    counting = counting.model_copy(update={"latest_time": rows.latest_time})
    return StatisticsResult(schema, counting, statistics)


def _resolve_named_crosses(schema: Schema, settings: DataSettings) -> list[Cross]:
    names = [field.name for field in schema.fields if field.kind != "vector"]
    for cross in settings.crosses:
        if unknown := [name for name in cross if name not in names]:
            raise InputError(
                f"the cross {list(cross)} names {unknown[0]!r}, which is not a field; "
                f"the fields are {', '.join(names)}"
            )
    ordered = (tuple(name for name in names if name in cross) for cross in settings.crosses)
    return list(dict.fromkeys(ordered))


class _StatisticsBuilder:
    def __init__(
        self,
        schema: Schema,
        embedded: Vocabulary,
        rows: LabeledRows,
        half_life: float | None,
        previous: Bundle | None,
    ) -> None:
        self._schema, self._embedded, self._rows = schema, embedded, rows
        self._half_life, self._previous = half_life, previous
        self._hasher = CrossHasher(schema)
        self._oov_ids = np.pad(Encoder(schema).oov_ids, (0, len(schema.crosses)))
        self._first_value_id = get_first_value_id(len(schema.fields))

    def build(
        self, sample: Int64Array, train_indices: Int64Array, min_count: int
    ) -> CountStatistics:
        """`sample` has the log indices of the rows at `train_indices`, then of validation rows."""
        embedded_hashes = self._embedded.get_hashes()
        extra_hashes = self._select_extra_hashes(min_count)
        hashes = np.concatenate([embedded_hashes, extra_hashes])
        vocabulary = Vocabulary.build(hashes, len(self._schema.fields))
        sample_mask = np.zeros(self._rows.row_count, np.bool_)
        sample_mask[sample] = True
        table = CountTable(self._load_previous_counts(hashes), self._first_value_id)
        embedding_ids = np.full(len(table.columns), -1, np.int32)
        later_rows = self._count_other_rows(table, vocabulary, sample_mask, embedding_ids)

        encoded, observations = self._rows.read_sample(sample)
        sample_hashes, dense = self._hasher.expand_rows(encoded)
        ids, offsets = (
            vocabulary.lookup_ids(sample_hashes, self._oov_ids),
            get_group_offsets(self._schema),
        )
        del encoded, sample_hashes
        holdout_table = table.copy()
        holdout_counts, refit_counts = (
            HoldoutCounter(observations, train_count, self._half_life).compute_counts(
                each, ids, offsets
            )
            for each, train_count in ((holdout_table, len(train_indices)), (table, len(sample)))
        )
        return CountStatistics(
            extra_hashes=extra_hashes,
            extra_embedding_ids=embedding_ids[self._first_value_id + len(embedded_hashes) :],
            holdout_columns=holdout_table.columns,
            refit_columns=np.hypot(table.columns, later_rows.columns),
            train_indices=train_indices,
            holdout_counts=holdout_counts,
            refit_counts=refit_counts,
            dense=dense,
        )

    def _select_extra_hashes(self, min_count: int) -> HashArray:
        """Return the hashes without an embedding: this log's by frequency, then the parent's."""
        builder, not_found = VocabularyBuilder(MAX_EXTRA_IDS), np.zeros_like(self._oov_ids)

        def find_extra_hashes(encoded: HashArray) -> HashArray:
            hashes = self._hasher.expand_rows(encoded)[0]
            hashes[self._embedded.lookup_ids(hashes, not_found) != PADDING_ID] = 0
            return hashes

        for chunk in self._rows.iterate_chunks(find_extra_hashes):
            builder.add_rows(chunk.values, np.ones(len(chunk.values), np.bool_))
        inherited = np.empty(0, np.uint64)
        if self._previous:
            inherited = self._previous.load_vocabulary().get_hashes()
            inherited = inherited[
                self._embedded.lookup_ids(inherited[:, None], not_found[:1])[:, 0] == 0
            ]
        return builder.select_hashes(min_count, inherited)[:MAX_EXTRA_IDS]

    def _load_previous_counts(self, hashes: HashArray) -> Float64Array:
        counts = np.zeros((self._first_value_id + len(hashes), 2, self._rows.target_count))
        if (previous := self._previous) and (counting := previous.manifest.reading.counting):
            ids = previous.load_vocabulary().lookup_ids(hashes[:, None], np.zeros(1, np.int32))
            columns = previous.load_embedding_table()[:, -previous.manifest.table.count_columns :]
            counts[self._first_value_id :] = decode_counts(columns[ids[:, 0]], counts.shape[2])
            counting = counting.model_copy(update={"half_life": self._half_life})
            counts *= counting.compute_decay(self._rows.latest_time)
        return counts

    def _count_other_rows(
        self,
        table: CountTable,
        vocabulary: Vocabulary,
        sample_mask: BoolArray,
        embedding_ids: IdArray,
    ) -> CountTable:
        """Add the training rows outside the sample to `table`, and fill in `embedding_ids`.

        Returns:
            The counts of the validation rows outside the sample.
        """
        shape = (len(table.columns), 2, table.target_count)
        validation_table = CountTable(np.zeros(shape), self._first_value_id)

        def lookup_ids(encoded: HashArray) -> IdArray:
            return vocabulary.lookup_ids(self._hasher.expand_rows(encoded)[0], self._oov_ids)

        for chunk in self._rows.iterate_chunks(lookup_ids):
            embedding_ids[chunk.values] = self._oov_ids
            increments = chunk.observations.compute_increments(self._half_life)
            increments[sample_mask[chunk.log_indices]] = 0
            is_train = chunk.train_mask[:, None, None]
            table.add_rows(chunk.values, increments * is_train)
            validation_table.add_rows(chunk.values, increments * ~is_train)
        return validation_table
