"""Checks the outcome of type inference: a field must have values that training has seen."""

from collections.abc import Collection

import numpy as np

from clickodds.arrays import HashArray, Int64Array
from clickodds.features.encoder import Encoder
from clickodds.features.vocabulary import Vocabulary
from clickodds_training.preprocessing.encoding.bucketizer import Bucketizer
from clickodds_training.preprocessing.encoding.split import TRAIN, VALIDATION, Splitter
from clickodds_training.preprocessing.planning.feature_plan import FeaturePlan

MAX_UNSEEN_FRACTION = 0.98
_SAMPLE_SIZE, _MIN_SAMPLE_SIZE = 2048, 100
_MIN_ROWS_PER_RECURRING_VALUE = 20


def _sample_validation_rows(splitter: Splitter, bucketizer: Bucketizer) -> HashArray:
    stride = int(splitter.spilled.row_count * splitter.validation_fraction) // _SAMPLE_SIZE + 1
    return np.concatenate(
        [
            bucketizer.read_hashes(chunk, np.flatnonzero(assignments == VALIDATION)[::stride])
            for chunk, assignments in splitter.iterate_assignments()
        ]
    )


def _count_occurrences(splitter: Splitter, slots: range, keys: HashArray) -> Int64Array:
    """Return [2, len(keys)]: how often each key occurs in the training rows, and in all rows."""
    distinct, inverse = np.unique(keys, return_inverse=True)
    counts = np.zeros((2, len(distinct)), np.int64)
    for chunk, assignments in splitter.iterate_assignments():
        hashes = splitter.spilled.read_hashes(chunk)[:, slots.start : slots.stop]
        indices = np.minimum(np.searchsorted(distinct, hashes), len(distinct) - 1)
        is_match = distinct[indices] == hashes
        for index, mask in enumerate((is_match & (assignments == TRAIN)[:, None], is_match)):
            counts[index] += np.bincount(indices[mask], minlength=len(distinct))
    return counts[:, inverse]


def _find_unseen_columns(
    splitter: Splitter, bucketizer: Bucketizer, vocabulary: Vocabulary, columns: Collection[str]
) -> tuple[list[str], list[str]]:
    """Find those of `columns` whose validation values almost never occur in the training rows.

    Returns:
        The columns whose values are also rare, like session ids, which a model can only
        memorize; and those whose values recur, like short-lived campaigns, which updates can learn.
    """
    schema = bucketizer.schema
    fields = [
        field
        for field in schema.fields
        if field.column in columns and field.kind in ("category", "list") and not field.derive
    ]
    rare_columns: list[str] = []
    recurring_columns: list[str] = []
    if not fields:
        return rare_columns, recurring_columns
    encoder, hashes = Encoder(schema), _sample_validation_rows(splitter, bucketizer)
    is_oov = encoder.lookup_ids(hashes, vocabulary) == encoder.oov_ids
    for field in fields:
        slots = schema.get_slots(field.name)
        is_present = hashes[:, slots.start] != encoder.missing_hashes[slots.start]
        keys = hashes[is_present, slots.start : slots.stop]
        if len(keys) < _MIN_SAMPLE_SIZE:
            continue
        if is_oov[is_present, slots.start : slots.stop][keys > 0].mean() < MAX_UNSEEN_FRACTION:
            continue
        # A value below `min_count` is out of vocabulary, but it has count statistics.
        train_counts, total_counts = _count_occurrences(splitter, slots, keys[keys > 0])
        if (train_counts == 0).mean() >= MAX_UNSEEN_FRACTION:
            is_rare = np.median(total_counts) < _MIN_ROWS_PER_RECURRING_VALUE
            (rare_columns if is_rare else recurring_columns).append(field.column)
    return rare_columns, recurring_columns


def check_unseen_values(
    splitter: Splitter, bucketizer: Bucketizer, vocabulary: Vocabulary, plan: FeaturePlan
) -> tuple[dict[str, str], list[str]]:
    """Return the inferred columns to exclude, each with the reason, and notes for the user."""
    rare, recurring = _find_unseen_columns(splitter, bucketizer, vocabulary, plan.inferred_columns)
    if set(rare) >= set(plan.schema.columns):
        rare, recurring = [], rare + recurring
    reason = "has almost only new values in the validation rows; --categorical or --list keeps it"
    notes = [
        f"Almost every validation value of {column!r} is new, so it helps only if the model is "
        "updated often. If it is a quantity, list it in --numeric."
        for column in recurring
    ]
    return dict.fromkeys(rare, reason), notes
