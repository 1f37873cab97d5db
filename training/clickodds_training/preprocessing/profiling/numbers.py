"""Decides whether a column of numbers holds quantities, categories or row ids."""

from typing import Literal

import numpy as np
import polars as pl
import pyarrow as pa

from clickodds.arrays import Float64Array, Int64Array
from clickodds_training.io.numbers import (
    find_decimal_marks,
    match_numbers,
    normalize_numbers,
    parse_number_column,
)
from clickodds_training.preprocessing.profiling.names import NameHints
from clickodds_training.preprocessing.profiling.sketch import ColumnProfile
from clickodds_training.preprocessing.profiling.spellings import has_trailing_zero_collision

MAX_LOW_CARDINALITY = 24
MIN_ROWS_FOR_ROW_ID = 40
_MIN_LARGE_ID = 1e8
_VERSION = r"^\d+(\.(0|[1-9]\d*))?$"

NumberRole = Literal["number", "category", "row id"]


def parse_localized_numbers(values: pl.Series, default_mark: str) -> Float64Array:
    """Parse each value with either decimal mark. A value that is not a number gives infinity."""
    marks = find_decimal_marks(values.filter(match_numbers(values)))
    preferred_mark = marks.pop() if len(marks) == 1 else default_mark
    numbers = np.full(len(values), np.inf)
    for mark in sorted(("point", "comma"), key=lambda mark: mark != preferred_mark):
        normalized = normalize_numbers(pa.chunked_array([values.to_arrow()]), mark)
        parsed = parse_number_column(pa.table({"value": normalized}), "value")
        numbers = np.where(np.isfinite(numbers), numbers, parsed)
    return numbers


def is_numeric_column(profile: ColumnProfile, numbers: Float64Array, hints: NameHints) -> bool:
    """A few unparsable values among many numbers are errors to report, not categories."""
    is_number = np.isfinite(numbers)
    if profile.cardinality <= MAX_LOW_CARDINALITY:
        return profile.compute_fraction(is_number) >= 0.999
    is_quantity = hints.is_quantity or (numbers[is_number] % 1).any()
    return profile.compute_fraction(is_number) >= 0.95 or bool(
        is_quantity and is_number.mean() >= 0.95
    )


def is_nearly_unique(profile: ColumnProfile) -> bool:
    # The sample may lack one frequent value, which the exact row count reveals.
    return (
        profile.row_count >= MIN_ROWS_FOR_ROW_ID
        and profile.duplicate_fraction <= 0.01
        and profile.cardinality >= 0.9 * profile.row_count
    )


def _is_histogram_smooth(counts: Int64Array) -> bool:
    """Adjacent values of a quantity have similar frequencies. Adjacent ids do not."""
    log_counts = np.log(counts)
    if np.mean(np.diff(log_counts) ** 2) < 0.4 * np.var(log_counts):
        return True
    # Small counts are noisy: accept Poisson noise around a density that varies with the value.
    dispersion = np.mean(np.diff(counts) ** 2 / (counts[1:] + counts[:-1]))
    densities = [part.mean() for part in np.array_split(counts, 8)]
    return bool(len(counts) > 400 and dispersion < 1.3 and max(densities) > 1.5 * min(densities))


def _classify_fractions(
    profile: ColumnProfile, distinct: Float64Array, hints: NameHints
) -> tuple[NumberRole, str]:
    is_version = profile.values.str.contains(_VERSION).all()
    if is_version and not hints.is_quantity and has_trailing_zero_collision(profile.values):
        return "category", "version numbers"
    is_code = profile.duplicate_fraction >= 0.8 or np.median(np.abs(distinct)) >= _MIN_LARGE_ID
    if is_code and (hints.is_id or hints.is_version):
        return "category", "named like an id"
    is_named_like_id = hints.is_id or hints.is_version or hints.is_entity
    if is_named_like_id and profile.cardinality <= MAX_LOW_CARDINALITY:
        return "category", "named like an id"
    return "number", "non-integer values"


def _is_row_number(profile: ColumnProfile, distinct: Float64Array) -> bool:
    """Return whether unique integers are too dense to be unique by chance."""
    density = profile.row_count / (np.ptp(distinct) + 1)
    expected_duplicate_count = len(distinct) * density / 2
    return bool(density > 0.5 or (not profile.duplicate_fraction and expected_duplicate_count > 10))


def classify_numbers(
    profile: ColumnProfile, numbers: Float64Array, hints: NameHints
) -> tuple[NumberRole, str]:
    """Return the role of a numeric column, and the reason. `numbers` parses `profile.values`."""
    is_number = np.isfinite(numbers)
    distinct, inverse = np.unique(numbers[is_number], return_inverse=True)
    if (distinct % 1).any():
        return _classify_fractions(profile, distinct, hints)
    counts = np.bincount(inverse, profile.counts[is_number]).astype(np.int64)
    is_low_cardinality = len(distinct) <= MAX_LOW_CARDINALITY
    has_id_name = hints.is_id or hints.is_version or hints.is_entity
    is_smooth = not is_low_cardinality and _is_histogram_smooth(counts)
    if hints.is_quantity and (not has_id_name or (is_smooth and not hints.is_id)):
        return "number", "named like a quantity"
    is_id_like = has_id_name or np.median(np.abs(distinct)) >= _MIN_LARGE_ID
    if is_nearly_unique(profile) and (is_id_like or _is_row_number(profile, distinct)):
        return "row id", ""
    if is_id_like:
        return "category", "named like an id" if has_id_name else "large integers"
    if is_low_cardinality:
        return "category", "low cardinality"
    if not (profile.duplicate_fraction < 0.5 or is_smooth):
        return "category", "distributed like ids"
    if profile.match_fraction(r"^0\d+$") > 0.01:
        return "category", "leading zeros"
    return "number", "distributed like a quantity"
