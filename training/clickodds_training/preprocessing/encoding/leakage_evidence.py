"""The tests that compare one column's hashed values on clicks and on non-clicks."""

import math
import re
from dataclasses import dataclass
from typing import Self

import numpy as np

from clickodds.arrays import Float64Array, HashArray
from clickodds.schema.fields import Field
from clickodds_training.io.data_source import to_snake_case

# Matched against the whole snake_case name, so that `user_likes` and `last_click` are features.
_OUTCOME_NAME = re.compile(
    r"((is|was|did|no|not)_)?(click|(dis)?like|love|hate|comment|follow|forward|share|skip"
    r"|bounce|dismiss|hide|hidden|close|conver(t|sion)|purchase|install|add_to_cart|long_view"
    r"|profile_enter|(dwell|watch|play)(_time|_seconds|_ms)*)(p?e?d)?|post_click_.*"
)
_MAX_P_VALUE = 1e-12
_CONCLUSIVE_LIFT, _MIN_SET_FRACTION = 1000, 0.01
_SUSPICIOUS_LIFT, _SUSPICIOUS_SET_FRACTION, _MIN_SET_COUNT = 50, 0.5, 20
_CONCLUSIVE_OVERLAP, _SUSPICIOUS_OVERLAP, _MIN_ROWS_PER_VALUE = 0.01, 0.06, 10
_SUSPICIOUS_AUC = 0.98
_MAX_IMPLIED_FRACTION = 0.8
_OUTCOME_LIFT, _OUTCOME_Z_SCORE = 1.5, 4


@dataclass(frozen=True)
class Evidence:
    description: str
    is_conclusive: bool


@dataclass(frozen=True)
class _SetCounts:
    """How often a column is set in a class: it differs from its usual value in the other class."""

    count: int
    row_count: int
    other_count: int
    other_row_count: int

    @classmethod
    def from_hashes(cls, hashes: HashArray, other_hashes: HashArray) -> Self:
        middle = len(other_hashes) // 2
        default_hash = np.partition(other_hashes, middle)[middle]  # A majority value is the median.
        count, other_count = (int((each != default_hash).sum()) for each in (hashes, other_hashes))
        return cls(count, len(hashes), other_count, len(other_hashes))

    @property
    def fraction(self) -> float:
        return self.count / self.row_count

    @property
    def other_fraction(self) -> float:
        return self.other_count / self.other_row_count

    def exceeds(self, min_lift: float, min_fraction: float) -> bool:
        return self.fraction >= max(min_fraction, min_lift * self.other_fraction)

    def is_exclusive(self, min_fraction: float) -> bool:
        """Check whether the column is almost never set in the other class."""
        p_value = math.pow(self.row_count / (self.row_count + self.other_row_count), self.count)
        return self.exceeds(_CONCLUSIVE_LIFT, min_fraction) and p_value < _MAX_P_VALUE

    def is_associated(self) -> bool:
        pooled = (self.count + self.other_count) / (self.row_count + self.other_row_count)
        variance = pooled * (1 - pooled) * (1 / self.row_count + 1 / self.other_row_count)
        is_significant = self.fraction - self.other_fraction > _OUTCOME_Z_SCORE * variance**0.5
        return is_significant and self.exceeds(_OUTCOME_LIFT, 0)


def _compute_overlap(positives: HashArray, negatives: HashArray) -> float:
    """Return the overlap of the two distributions, or 1 if there are too few rows per value."""
    positive_values, positive_counts = np.unique(positives, return_counts=True)
    negative_values, negative_counts = np.unique(negatives, return_counts=True)
    value_count = len(positive_values) + len(negative_values)
    if value_count * _MIN_ROWS_PER_VALUE > min(len(positives), len(negatives)):
        return 1.0
    _, positive_indices, negative_indices = np.intersect1d(
        positive_values, negative_values, assume_unique=True, return_indices=True
    )
    overlaps = np.minimum(
        positive_counts[positive_indices] / len(positives),
        negative_counts[negative_indices] / len(negatives),
    )
    return float(overlaps.sum())


def find_evidence(
    field: Field, positives: HashArray, negatives: HashArray, is_balanced: bool
) -> Evidence | None:
    """`is_balanced` is False if clicks are so rare that a legitimate value may have none."""
    on_clicks = _SetCounts.from_hashes(positives, negatives)
    on_non_clicks = _SetCounts.from_hashes(negatives, positives)
    overlap = _compute_overlap(positives, negatives)
    is_outcome_name = bool(_OUTCOME_NAME.fullmatch(to_snake_case(field.column)))
    # Where half of the rows are positive, some values of a legitimate feature may imply the label.
    may_imply_label = (
        is_balanced and not is_outcome_name and on_clicks.fraction < _MAX_IMPLIED_FRACTION
    )
    # A value that the outcome writes has no exceptions, or is a flag or an amount with noise.
    is_attribute = (
        may_imply_label
        and field.kind == "category"
        and on_clicks.other_count > 0
        and len(np.unique(positives)) > 2
    )
    if on_clicks.is_exclusive(_MIN_SET_FRACTION) and not is_attribute:
        return Evidence("it is set on clicks only", not may_imply_label)
    if on_non_clicks.is_exclusive(_MIN_SET_FRACTION if is_balanced or is_outcome_name else 0.9):
        # Only the name distinguishes a dislike from an item that is out of stock.
        is_conclusive = is_outcome_name or on_non_clicks.fraction >= 1 - _CONCLUSIVE_OVERLAP
        return Evidence("it is set on non-clicks only", is_conclusive)
    if overlap <= _CONCLUSIVE_OVERLAP:
        return Evidence("clicks and non-clicks have disjoint values", True)
    rates = (
        f"it is set on {on_clicks.fraction:.1%} of clicks "
        f"and {on_clicks.other_fraction:.1%} of non-clicks"
    )
    is_frequent = on_clicks.count >= _MIN_SET_COUNT and not is_attribute
    if is_frequent and on_clicks.exceeds(_SUSPICIOUS_LIFT, _SUSPICIOUS_SET_FRACTION):
        return Evidence(rates, is_outcome_name)
    if overlap <= _SUSPICIOUS_OVERLAP:
        return Evidence(f"its values on clicks and non-clicks overlap by {overlap:.1%}", False)
    if is_outcome_name and (on_clicks.is_associated() or on_non_clicks.is_associated()):
        return Evidence("it is named like an outcome, and correlates with the label", False)
    return None


def find_numeric_evidence(positives: Float64Array, negatives: Float64Array) -> Evidence | None:
    """Test a dense input, which can separate the classes within one bucket. NaN is the largest."""
    if min(len(positives), len(negatives)) < _MIN_SET_COUNT:
        return None
    ordered = np.sort(negatives)
    ranks = np.searchsorted(ordered, positives, "left") + np.searchsorted(
        ordered, positives, "right"
    )
    auc = 0.5 + abs(ranks.mean() / (2 * len(ordered)) - 0.5)
    return Evidence(f"its AUC alone is {auc:.3f}", False) if auc >= _SUSPICIOUS_AUC else None
