"""Explains one prediction: each field's Shapley value, and each past event's attention weight."""

from collections.abc import Iterable

import numpy as np

from clickodds.arrays import BoolArray, Float32Array, IdArray
from clickodds.features.value_labels import format_bucket, split_items
from clickodds.features.vocabulary import PADDING_ID, get_oov_id
from clickodds.history.event_index import HistoryBatch
from clickodds.history.events import EventChunk, HistoryQuery
from clickodds.inference.batches import NamedTensors
from clickodds.inference.history_inputs import ATTENTION_OUTPUT
from clickodds.inference.scorer import Scorer
from clickodds.inference.shapley import PermutationSampler, compute_logits
from clickodds.inputs.raw_batch import RawBatch
from clickodds.kernels.field_values import pack_rules, trim_value
from clickodds.kernels.hashing import pad_buffer
from clickodds.kernels.normalization import parse_number
from clickodds.kernels.rewriting import rewrite_text
from clickodds.schema.explanation import (
    AttentionWeight,
    Explanation,
    FieldContribution,
    ListItem,
    ValueStatus,
)
from clickodds.serialization import ITEM_SEPARATOR

_BASELINE, _ROW = range(2)


class Explainer:
    """Explains one row.

    The caller fetches the embeddings for `ids`. For a history model, it also calls
    `select_history` and builds the tensors of the result, which stay fixed across coalitions.
    """

    def __init__(self, scorer: Scorer, raw_batch: RawBatch) -> None:
        """`raw_batch` has one row, decoded for `scorer.input_encoder`."""
        self._scorer = scorer
        self._schema = schema = scorer.manifest.inputs
        self._raw_batch = raw_batch
        field_counts = np.zeros((len(schema.fields), 2))
        features = scorer.encode(raw_batch, field_counts=field_counts)
        self._missing_mask = field_counts[:, 1] > 0
        if (position := schema.position_field) and features.dense is not None:
            is_missing = np.isnan(features.dense[0, schema.position_dense_index])
            self._missing_mask[schema.get_field_index(position.name)] = is_missing
        self._first_slots = first_slots = list(schema.slot_offsets[:-1])
        self._events: list[AttentionWeight] = []
        self.history_query, self._dense = features.history_query, features.dense
        self.ids: IdArray = np.full((2, features.ids.shape[1]), PADDING_ID, np.int32)
        """Two rows of ids: the baseline, in which every value is unseen, and the row."""
        self.ids[_BASELINE, first_slots] = scorer.encoder.oov_ids[first_slots]
        self.ids[_ROW] = features.ids

    def select_history(self, query: HistoryQuery, chunks: Iterable[EventChunk]) -> HistoryBatch:
        """Gather the history of a one-row query, and keep its raw values for the explanation."""
        history = self._scorer.history
        assert history is not None
        columns = history.event_reader.interaction_schema
        batches, descriptions = [], []
        for raw_batch, events in chunks:
            user_mask = events.users == query.users[0]
            batches.append(events.select(user_mask))
            item_column, time_column = map(raw_batch.columns.index, (columns.item, columns.time))
            descriptions += [
                AttentionWeight(
                    item=raw_batch.get_text(row, item_column).strip(),
                    weight=0.0,
                    time=raw_batch.get_text(row, time_column),
                    feedback=[],
                )
                for row in np.flatnonzero(user_mask).tolist()
            ]
        event_index = history.build_event_index(batches)
        windows = event_index.find_windows(query.users, query.times)
        latest_first = event_index.order[windows[0, 0] : windows[0, 1]][::-1][: history.length]
        self._events = [descriptions[index] for index in latest_first]
        merged_flags = event_index.flags[windows[0, 0] : windows[0, 1]][::-1]
        for event, flags in zip(self._events, merged_flags, strict=False):
            event.feedback = np.array(columns.feedback)[flags].tolist()
        return event_index.gather_histories(windows, history.length)

    def explain(
        self,
        embedding_table: Float32Array,
        ids: IdArray,
        history_tensors: NamedTensors | None = None,
    ) -> Explanation:
        """Score the sampled coalitions. `ids` is `self.ids` as indices into `embedding_table`."""
        scorer, fields = self._scorer, self._schema.fields
        row_ids = self.ids[_ROW, : self._schema.slot_count]
        known_slots = (row_ids != scorer.encoder.oov_ids) & (row_ids != PADDING_ID)
        # A field that equals its baseline contributes exactly zero, so it is not sampled.
        known_fields = np.logical_or.reduceat(known_slots, self._first_slots)
        known_fields |= np.array([field.dimension > 0 for field in fields]) & ~self._missing_mask
        sampler = PermutationSampler(int(known_fields.sum()))
        coalitions = sampler.build_coalitions()
        field_mask = np.zeros((len(coalitions), len(fields)), np.bool_)
        field_mask[:, known_fields] = coalitions
        probabilities = scorer.predict_probabilities(
            embedding_table,
            self._mask_ids(ids, field_mask),
            history_tensors,
            self._mask_dense(field_mask),
        ).reshape(len(coalitions), -1)
        shapley_values = np.zeros((len(fields), len(scorer.labels)))
        for target, logits in enumerate(compute_logits(probabilities).T):
            shapley_values[known_fields, target] = sampler.compute_shapley_values(logits)
        unknown_name_spans = self._raw_batch.unknown_columns[:, 1:3].tolist()
        explanation = Explanation(
            probability=float(probabilities[-1, 0]),
            baseline=float(probabilities[0, 0]),
            version=scorer.manifest.version,
            contributions=[
                self._describe_field(index, shapley_value, known_fields[index])
                for index, shapley_value in enumerate(shapley_values[:, 0].tolist())
            ],
            ignored=[self._raw_batch.decode_span(start, end) for start, end in unknown_name_spans],
        )
        if len(labels := scorer.labels) > 1:
            explanation.targets = dict(zip(labels, probabilities[-1].tolist(), strict=True))
            explanation.baselines = dict(zip(labels, probabilities[0].tolist(), strict=True))
            for entry, values in zip(explanation.contributions, shapley_values, strict=True):
                entry.targets = dict(zip(labels, values.tolist(), strict=True))
        if history_tensors is not None:
            inputs = scorer.build_inputs(embedding_table, ids[_ROW:], history_tensors, self._dense)
            weights = scorer.session.run(inputs.tensors, ATTENTION_OUTPUT)[0].tolist()
            for event, weight in zip(self._events, weights, strict=False):
                event.weight = weight
            explanation.attention = self._events
        return explanation

    def _mask_ids(self, ids: IdArray, field_mask: BoolArray) -> IdArray:
        """A cross is present only in the coalitions that have all of its fields."""
        schema = self._schema
        slot_mask = np.repeat(field_mask, [field.slots for field in schema.fields], axis=1)
        cross_masks = [
            field_mask[:, [schema.get_field_index(name) for name in cross]].all(axis=1)
            for cross in schema.crosses
        ]
        mask = np.column_stack([slot_mask, *cross_masks])
        masked_ids: IdArray = np.where(mask, ids[_ROW], ids[_BASELINE])
        return masked_ids

    def _mask_dense(self, field_mask: BoolArray) -> Float32Array | None:
        if self._dense is None:
            return None
        mask = np.repeat(field_mask, [field.dimension for field in self._schema.fields], axis=1)
        return np.where(mask, self._dense, np.float32(np.nan))

    def _describe_field(self, index: int, shapley_value: float, known: bool) -> FieldContribution:
        field, raw_batch = self._schema.fields[index], self._raw_batch
        if self._missing_mask[index]:
            return FieldContribution(field.name, field.column, shapley_value, "missing")
        status: ValueStatus = "known" if known else "unseen"
        result = FieldContribution(field.name, field.column, shapley_value, status)
        start, end = raw_batch.spans[0, raw_batch.columns.index(field.column)].tolist()
        start, end = trim_value(raw_batch.data, start, end, pack_rules(field.normalization))
        if start == end:
            feed = self._schema.feed
            is_item_column = feed is not None and field.column in feed.item_columns
            result.value = "(from the catalogue)" if is_item_column else "(from the lookup table)"
            return result
        result.value = text = raw_batch.decode_span(start, end)
        if field.derive:
            encoder = self._scorer.input_encoder
            encoder_index = encoder.schema.fields.index(field)
            result.derived = encoder.get_derived_text(raw_batch, 0, encoder_index)
        elif field.kind == "number":
            digits = rewrite_text(text, field.normalization).encode()
            number = parse_number(pad_buffer(digits), 0, len(digits), True)[2]
            result.derived = format_bucket(field, number)
        elif field.kind == "vector":
            result.value = text.replace(ITEM_SEPARATOR, ",")
        elif field.kind != "category":
            items = split_items(field, text)
            item_ids = self.ids[_ROW, self._first_slots[index] :].tolist()
            result.items = [
                ListItem(item, item_id == get_oov_id(index))
                for item, item_id in zip(items, item_ids, strict=False)
            ]
            if field.kind == "list":
                result.value = ",".join(items)
        return result
