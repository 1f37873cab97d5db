"""Detects columns that almost determine the label, and so cannot exist at prediction time.

A column is excluded if the evidence is conclusive. If a legitimate feature could look the same,
training stops and asks. `reporting.leakage` warns about weaker evidence.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from clickodds.arrays import HashArray, Int64Array
from clickodds.errors import InputError
from clickodds.schema.fields import Field, Schema
from clickodds_training.preprocessing.encoding.bucketizer import Bucketizer
from clickodds_training.preprocessing.encoding.leakage_evidence import (
    Evidence,
    find_evidence,
    find_numeric_evidence,
)
from clickodds_training.preprocessing.encoding.split import TRAIN, Splitter
from clickodds_training.preprocessing.planning.feature_plan import KINDS_BY_OPTION

_MAX_SAMPLE_SIZES = np.array([20_000, 10_000])  # Negatives, positives.
_MIN_BALANCED_CLICK_RATE = 0.2


def detect_target_leakage(
    splitter: Splitter,
    bucketizer: Bucketizer,
    class_counts: Int64Array,
    labels: Sequence[str],
    pinned_columns: Collection[str],
) -> dict[str, str]:
    """Map each leaking column to its exclusion reason, based on the training rows only.

    Args:
        class_counts: [target_count, 2]: the numbers of negative and positive training rows.
        pinned_columns: Columns that are never reported.

    Raises:
        InputError: The evidence against a column is strong but inconclusive.
    """
    leaks: dict[str, str] = {}
    suspects: dict[Field, str] = {}
    for index, (label, counts) in enumerate(zip(labels, class_counts, strict=True)):
        negatives, positives = _sample_classes(splitter, bucketizer, index, counts)
        is_balanced = bool(counts[1] >= _MIN_BALANCED_CLICK_RATE * counts.sum())
        name = f" {label!r}" if len(labels) > 1 else ""
        for field in bucketizer.schema.fields:
            if field.column in pinned_columns:
                continue
            evidence = _test_field(bucketizer.schema, field, positives, negatives, is_balanced)
            if evidence and evidence.is_conclusive:
                leaks.setdefault(field.column, f"leaks the label{name}: {evidence.description}")
            elif evidence:
                suspects.setdefault(field, evidence.description + (name and f", for{name}"))
    if suspects := {field: text for field, text in suspects.items() if field.column not in leaks}:
        raise InputError(_format_question(suspects))
    return leaks


def _sample_classes(
    splitter: Splitter, bucketizer: Bucketizer, target_index: int, class_counts: Int64Array
) -> list[HashArray]:
    """Return a [row_count, row_width] sample of negative, then of positive training rows."""
    strides = class_counts // _MAX_SAMPLE_SIZES + 1
    samples: tuple[list[HashArray], list[HashArray]] = ([], [])
    for chunk, assignments in splitter.iterate_assignments():
        labels = splitter.spilled.read_stage_labels(chunk)[:, target_index]
        for label, sample in enumerate(samples):
            indices = np.flatnonzero((assignments == TRAIN) & (labels == label))[:: strides[label]]
            sample.append(bucketizer.read_rows(chunk, indices))
    return [np.concatenate(sample) for sample in samples]


def _test_field(
    schema: Schema, field: Field, positives: HashArray, negatives: HashArray, is_balanced: bool
) -> Evidence | None:
    slots = list(schema.get_slots(field.name))  # A list or text field is summed into one hash.
    positive_hashes, negative_hashes = (rows[:, slots].sum(1) for rows in (positives, negatives))
    evidence = find_evidence(field, positive_hashes, negative_hashes, is_balanced)
    if evidence or not (field.kind == "number" and field.dimension):
        return evidence
    column = schema.get_row_columns(field.name)[-1]
    return find_numeric_evidence(
        *(rows[:, column].view(np.float64) for rows in (positives, negatives))
    )


def _format_question(suspects: Mapping[Field, str]) -> str:
    findings = "; ".join(f"{field.column!r} ({text})" for field, text in suspects.items())
    keep_options = [
        f"--{option} {','.join(dict.fromkeys(columns))}"
        for option, kind in KINDS_BY_OPTION.items()
        if (columns := [field.column for field in suspects if field.kind == kind])
    ]
    all_columns = ",".join(dict.fromkeys(field.column for field in suspects))
    return (
        f"possible target leakage in {findings}. Exclude a column that is recorded after the "
        f"impression (--ignore {all_columns}), and keep one that is known before it "
        f"({' '.join(keep_options)})"
    )
