"""Infers which spellings a categorical field must keep apart."""

from collections.abc import Mapping

import polars as pl

from clickodds.schema.normalization import AMBIGUOUS_NULL_TOKENS, NULL_TOKENS, Normalization
from clickodds_training.preprocessing.profiling.names import get_name_hints
from clickodds_training.preprocessing.profiling.sketch import ColumnProfile

_REGION_CODE = r"^[A-Z]{2,5}$"


def has_trailing_zero_collision(values: pl.Series) -> bool:
    """Return whether `values` spell one fraction in two ways, such as 4.1 and 4.10."""
    fractions = values.filter(values.str.contains(r"^\d+\.\d*[1-9]0*$"))
    return len(fractions) > 1 and fractions.str.strip_chars_end("0").n_unique() < len(fractions)


def _has_leading_zero_collision(values: pl.Series) -> bool:
    integers = values.filter(values.str.contains(r"^\d*[1-9]\d*$"))
    return len(integers) > 1 and integers.str.strip_chars_start("0").n_unique() < len(integers)


def _may_hold_region_na(name: str, profile: ColumnProfile) -> bool:
    if get_name_hints(name).is_region:
        return profile.match_fraction(r"\p{L}") > 0.9
    return profile.match_fraction(_REGION_CODE) > 0.9


def writes_null_as_na(profiles: Mapping[str, ColumnProfile]) -> bool:
    """Return whether the log's writer, such as R, spells every missing value NA."""
    return any(
        profile.null_tokens == {"NA"} and not _may_hold_region_na(name, profile)
        for name, profile in profiles.items()
    )


def find_literal_tokens(name: str, profile: ColumnProfile, *, is_na_null: bool) -> frozenset[str]:
    """Return the null tokens that are values in this column."""
    tokens = profile.null_tokens.intersection(AMBIGUOUS_NULL_TOKENS)
    if not tokens or profile.match_fraction(r"^[-+\d., ]+$") == 1:
        return frozenset()
    if tokens < profile.null_tokens:  # The column has another spelling for a missing value.
        return tokens
    return tokens & {"NA"} if not is_na_null and _may_hold_region_na(name, profile) else frozenset()


def infer_normalization(
    name: str, values: pl.Series, literal_tokens: frozenset[str]
) -> Normalization:
    """`values` are the distinct values of a categorical field, or the distinct items of a list."""
    return Normalization(
        null_tokens=tuple(token for token in NULL_TOKENS if token not in literal_tokens),
        unicode=True,
        leading_zeros=_has_leading_zero_collision(values),
        # A version 4.10 may be released after training on 4.1.
        trailing_zeros=get_name_hints(name).is_version or has_trailing_zero_collision(values),
    )
