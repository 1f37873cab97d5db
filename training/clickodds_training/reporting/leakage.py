"""Detecting target leakage: columns and values that are implausibly predictive of the label."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
from scipy.sparse import csr_array

from clickodds.arrays import Float64Array, IdArray, Int64Array
from clickodds.features.encoder import Encoder
from clickodds.features.vocabulary import PADDING_ID, get_first_value_id
from clickodds.schema.fields import Schema
from clickodds_training.data.dataset import Dataset
from clickodds_training.evaluation.metrics import compute_auc
from clickodds_training.evaluation.value_labels import format_value_label
from clickodds_training.io.joined_columns import JoinedColumn
from clickodds_training.io.log_reader import LogReader, get_column_roles
from clickodds_training.reporting.sampling import sample_by_class

# A column is tested by its univariate AUC, and a value by its odds ratio. Both are invariant to
# negative downsampling.
_SUSPICIOUS_AUC, _SEVERE_AUC = 0.9, 0.95
_SUSPICIOUS_ODDS_RATIO, _SEVERE_ODDS_RATIO = 25, 100
# The minimum support of a value: a click count, and a fraction of the clicks in its context.
_MIN_CLICKS, _MIN_CLICK_FRACTION = 20, 0.1
# Thousands of pairs are tested, so each count is moved this many standard errors toward the null.
_Z_SCORE = 3
_MAX_ROWS = 30_000
_MAX_CONTEXTS = 100
_MAX_VALUE_FINDINGS = 10
_MAX_SEARCHED_BATCHES = 30


@dataclass(frozen=True)
class LeakageFinding:
    column: str
    evidence: str
    is_severe: bool


def find_leakage(dataset: Dataset, log: LogReader) -> list[LeakageFinding]:
    """Return the findings, severe ones first. `log` is read to recover the values' text."""
    value_findings = islice(_find_leaking_values(dataset, log), _MAX_VALUE_FINDINGS)
    findings = [*value_findings, *_find_leaking_columns(dataset)]
    return sorted(findings, key=lambda finding: not finding.is_severe)


def _sample_ids(dataset: Dataset) -> tuple[IdArray, IdArray]:
    """Return the ids of a sample of positive training rows, and of negative ones."""
    max_rows = min(_MAX_ROWS, 100 * _MAX_ROWS // dataset.schema.slot_count)
    positive_rows, negative_rows = sample_by_class(dataset.train.labels, max_rows)
    ids = dataset.train.ids
    return np.asarray(ids[positive_rows]), np.asarray(ids[negative_rows])


def _find_leaking_columns(dataset: Dataset) -> Iterator[LeakageFinding]:
    """Estimate each value's log-odds on training rows, and measure each field's validation AUC."""
    schema, validation = dataset.schema, dataset.validation
    rows_by_class = sample_by_class(validation.labels, _MAX_ROWS // 3)
    if min(map(len, rows_by_class)) < _MIN_CLICKS:
        return
    positive_frequencies, negative_frequencies = (
        np.bincount(ids.ravel(), minlength=len(dataset.id_counts)) / len(ids) + 1e-3
        for ids in _sample_ids(dataset)
    )
    log_odds = np.log(positive_frequencies / negative_frequencies)
    log_odds[PADDING_ID] = 0
    rows = np.concatenate(rows_by_class)
    scores = np.add.reduceat(log_odds[validation.ids[rows]], schema.slot_offsets[:-1], axis=1)
    for field, field_scores in zip(schema.fields, scores.T, strict=True):
        if (auc := compute_auc(validation.labels[rows], field_scores)) >= _SUSPICIOUS_AUC:
            evidence = f"{field.name!r} alone gives an AUC of {auc:.3f} on validation rows"
            yield LeakageFinding(field.column, evidence, auc >= _SEVERE_AUC)


def _find_leaking_values(dataset: Dataset, log: LogReader) -> Iterator[LeakageFinding]:
    """Test each frequent value on all rows, and within each context: another field's value."""
    schema, id_count = dataset.schema, len(dataset.id_counts)
    positive_ids, negative_ids = _sample_ids(dataset)
    click_count = len(positive_ids)
    clicks_by_id = np.bincount(positive_ids.ravel(), minlength=id_count)
    clicks_by_id[PADDING_ID] = 0
    min_clicks = max(_MIN_CLICKS, _MIN_CLICK_FRACTION**2 * click_count)
    value_ids = np.flatnonzero(clicks_by_id >= min_clicks)
    value_ids = value_ids[np.argsort(-clicks_by_id[value_ids], kind="stable")]
    is_context = clicks_by_id >= _MIN_CLICK_FRACTION / 2 * click_count
    context_count = min(_MAX_CONTEXTS, int(is_context.sum()))
    field_by_id = np.zeros(id_count, np.int64)
    field_by_id[positive_ids] = np.repeat(range(len(schema.fields)), np.diff(schema.slot_offsets))
    value_fields = field_by_id[value_ids]

    positives, negatives = (
        _count_cooccurrences(ids, value_ids, context_count, id_count)
        for ids in (positive_ids, negative_ids)
    )
    ratios = _compute_odds_ratio_lower_bounds(positives, negatives)
    ratios[positives < np.maximum(_MIN_CLICKS, _MIN_CLICK_FRACTION * positives[:, :1])] = 0
    ratios[1:, 1:][value_fields[:context_count, None] == value_fields] = 0
    ratios[negatives[:, :1] < negatives[0]] = 0  # Attribute a predictive pair to its rarer value.
    ratios[0, ratios[0] >= _SEVERE_ODDS_RATIO] *= 1e6  # Report these without a context.
    ratios[:, 0] = 0

    def describe_value(index: int) -> str:
        return _describe_id(int(value_ids[index - 1]), int(value_fields[index - 1]), dataset, log)

    for value in np.argsort(-ratios.max(0), kind="stable").tolist():
        context = int(ratios[:, value].argmax())
        if ratios[context, value] < _SUSPICIOUS_ODDS_RATIO:
            return
        condition = f"where {describe_value(context)}, " if context else ""
        evidence = (
            f"{condition}{describe_value(value)} "
            f"on {positives[context, value]:,.0f} of {positives[context, 0]:,.0f} clicks and "
            f"on {negatives[context, value]:,.0f} of {negatives[context, 0]:,.0f} non-clicks"
        )
        column = schema.fields[value_fields[value - 1]].column
        yield LeakageFinding(column, evidence, bool(ratios[context, value] >= _SEVERE_ODDS_RATIO))


def _count_cooccurrences(
    ids: IdArray, value_ids: Int64Array, context_count: int, id_count: int
) -> Float64Array:
    """Count the rows that contain both a context and a value.

    The contexts are the first `context_count` of `value_ids`.

    Returns:
        [1 + context_count, 1 + len(value_ids)]. On both axes, index 0 matches every row.
    """
    column_by_id = np.zeros(id_count, np.int32)
    column_by_id[value_ids] = 1 + np.arange(len(value_ids))
    columns = np.pad(column_by_id[ids], ((0, 0), (1, 0)))
    row_offsets = np.arange(0, columns.size + 1, columns.shape[1])
    shape = (len(ids), 1 + len(value_ids))
    indicators = csr_array((np.ones(columns.size), columns.ravel(), row_offsets), shape)
    indicators.sum_duplicates()
    indicators.data[:] = 1
    counts: Float64Array = (indicators[:, : 1 + context_count].T @ indicators).toarray()
    return counts


def _compute_odds_ratio_lower_bounds(
    positives: Float64Array, negatives: Float64Array
) -> Float64Array:
    """The square root of a Poisson count has a standard error of about 1/2, whatever its mean."""
    numerators = np.sqrt([positives, negatives[:, :1] - negatives]) - _Z_SCORE / 2
    denominators = np.sqrt([1 + negatives, 1 + positives[:, :1] - positives]) + _Z_SCORE / 2
    ratios: Float64Array = (np.maximum(numerators, 0) / denominators).prod(0) ** 2
    return ratios


def _describe_id(value_id: int, field_index: int, dataset: Dataset, log: LogReader) -> str:
    """Search `log` for the text of an id. The id is frequent, so the first batches suffice."""
    field = dataset.schema.fields[field_index]
    prefix = f"{field.name!r} {'contains' if field.kind in ('list', 'text') else 'is'}"
    if value_id < get_first_value_id(len(dataset.schema.fields)):
        return f"{prefix} a rare value"
    encoder = Encoder(Schema(fields=(field,)))
    if encoder.lookup_ids(encoder.missing_hashes[None], dataset.vocabulary)[0, 0] == value_id:
        return f"{field.name!r} is missing"
    roles = get_column_roles(encoder.schema, dataset.preprocessing.numeric_ids)
    column = JoinedColumn(field.column, roles[field.column], log, dataset.lookup_tables)
    batch_count = _MAX_SEARCHED_BATCHES if all(map(log.has_column, column.roles)) else 0
    for batch in islice(log.read_batches(column.roles), batch_count):
        raw_batch = encoder.read_table(column.read_values(batch.table))
        ids = encoder.lookup_ids(encoder.hash_batch(raw_batch), dataset.vocabulary)
        if len(matches := np.argwhere(ids == value_id)):
            label = format_value_label(encoder, raw_batch, *matches[0].tolist())
            return f"{prefix} {label[:80]!r}"
    return f"{prefix} a frequent value"
