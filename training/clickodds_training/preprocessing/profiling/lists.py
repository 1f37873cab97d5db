"""Detects lists and float vectors, in any of their text forms."""

import re
from collections import Counter
from itertools import chain

import numpy as np
import polars as pl

from clickodds.errors import InputError
from clickodds.kernels.rewriting import parse_list_literal, split_list
from clickodds.schema.fields import MAX_VECTOR_DIMENSION, Field
from clickodds.schema.normalization import (
    AMBIGUOUS_NULL_TOKENS,
    DEFAULT_SEPARATORS,
    SUPPORTED_SEPARATORS,
    Normalization,
)
from clickodds_training.preprocessing.profiling.sketch import ColumnProfile
from clickodds_training.preprocessing.profiling.spellings import infer_normalization

MAX_SLOTS = 64
"""A list gets more slots, up to `_MAX_LIST_SLOTS`, only if over 1% of its values need them."""
_MAX_LIST_SLOTS = 256
_VECTOR_SAMPLE_SIZE = 256
_FLOAT = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_VECTOR = rf"^[\[({{\s]*{_FLOAT}([,|;\s\x1f]+{_FLOAT})*[\])}}\s\x1f]*$"
_ID_ITEM = re.compile(r"(?=\D*\d)[\w.-]+")

ItemLists = list[list[str]]


def _split_values(profile: ColumnProfile, separators: str) -> ItemLists:
    rules = Normalization(separators=separators, list_literals=True, null_tokens=())
    return [split_list(text, rules) for text in profile.values]


def _compute_position_overlap(lists: ItemLists) -> float:
    """A list's first items also occur in later positions. The words of "New York" do not."""
    lists = [items for items in lists if len(items) > 1]
    first = {items[0] for items in lists}
    later = {item for items in lists for item in items[1:]}
    return len(first & later) / max(len(first), len(later)) if len(lists) >= 6 else 0.0


def _has_repeated_items(lists: ItemLists) -> bool:
    return len(set(chain.from_iterable(lists))) < sum(map(len, lists)) / 2


def _is_variable_id_sequence(lists: ItemLists) -> bool:
    """Recognize lists from a vocabulary so large that the sample repeats few items."""
    items = list(chain.from_iterable(lists))
    id_count = sum(_ID_ITEM.fullmatch(item) is not None for item in items)
    return id_count >= 0.95 * len(items) and len(set(map(len, lists))) > 1


def _combines_single_values(lists: ItemLists) -> bool:
    """Recognize rare lists, whose items are what the other rows hold alone."""
    single_values = {items[0] for items in lists if len(items) == 1}
    combined = [item for items in lists if len(items) > 1 for item in items]
    return len(combined) >= 6 and sum(map(single_values.__contains__, combined)) >= 0.8 * len(
        combined
    )


def _is_common(profile: ColumnProfile, mask: pl.Series) -> bool:
    return profile.compute_fraction(mask) > 0.05 or float(mask.sum()) > 0.5 * len(mask)


def is_list_literal(profile: ColumnProfile) -> bool:
    """Return whether the values are printed lists, and not objects or bracketed words."""
    if profile.match_fraction(r"[\]})]$") < 0.9 or profile.match_fraction(r"^\{.*[\"']:") > 0.1:
        return False
    lists = [parse_list_literal(text) for text in profile.values]
    if profile.compute_fraction([items is not None for items in lists]) < 0.9:
        return False
    return any(items and len(items) > 1 for items in lists) or (
        profile.match_fraction(r"^\[[\"'\d]") > 0.5
    )


def find_separators(profile: ColumnProfile, *, is_declared: bool = False) -> str | None:
    """Return the separators of a column of lists, or None if its values have one item each.

    Args:
        is_declared: `--list` names the column, so weaker evidence identifies a separator.
    """
    values = profile.values
    is_url = values.str.contains("://", literal=True)
    has_caret = _is_common(profile, values.str.contains(r"\S\^\S") & ~is_url)
    separators = DEFAULT_SEPARATORS + "^" * has_caret
    if is_declared and (has_caret or values.str.contains(r"[,|;\x1f]").any()):
        return separators
    if has_caret or _is_common(profile, values.str.contains(r"[|\x1f]|[,;]\S") & ~is_url):
        lists = _split_values(profile, separators)
        row_item_count = profile.counts @ np.array([len(items) for items in lists])
        is_repeated = len(set(chain.from_iterable(lists))) < row_item_count / 2
        return separators if is_repeated or _is_variable_id_sequence(lists) else None
    for candidate in (DEFAULT_SEPARATORS, "^"):
        if values.str.contains_any(list(candidate)).any() and _combines_single_values(
            _split_values(profile, candidate)
        ):
            return "".join(dict.fromkeys(DEFAULT_SEPARATORS + candidate))
    if not values.str.contains_any(list(SUPPORTED_SEPARATORS)).any():
        return None
    for separator in SUPPORTED_SEPARATORS:
        if not _is_common(profile, values.str.contains(separator, literal=True) & ~is_url):
            continue
        lists = _split_values(profile, separator)
        is_list = _compute_position_overlap(lists) >= 0.6
        if separator == " ":
            is_list |= _is_variable_id_sequence(lists)
        elif separator not in DEFAULT_SEPARATORS:  # Not a ratio such as 16:9, or a time.
            is_list &= len(set(map(len, lists))) > 1
        if is_list or (is_declared and _has_repeated_items(lists)):
            return "".join(dict.fromkeys(DEFAULT_SEPARATORS + separator))
    return None


def is_numeric_list(profile: ColumnProfile, *, has_decimal_comma: bool) -> bool:
    """Tell tags such as `25,17` or `101 202` from numbers with a decimal or thousands separator.

    Raises:
        InputError: The values support both readings.
    """
    values = profile.values
    if not (values.str.contains("[, ]").any() and values.str.contains(r"^[\d, ]+$").all()):
        return False
    lists = _split_values(profile, ", ")
    suffixes = {item for items in lists for item in items[1:] if len(item) > 1}
    # A tenth of a number's digit groups start with 0, and no tag does.
    if any(item.startswith("0") for item in suffixes):
        return False
    # No number is written as `12,54,60`, although one such value may be a typo.
    if len(suffixes) >= 50 or values.str.contains(r",\d+,\d\d?$").sum() >= 3:
        return True
    overlap = _compute_position_overlap(lists)
    has_equal_pair = any(len(items) == 2 and items[0] == items[1] for items in lists)
    if overlap >= 0.6 and (suffixes or not has_equal_pair):
        return len(suffixes) >= 20 or not has_decimal_comma
    if has_decimal_comma or not 0 < profile.match_fraction(",") < 0.8:
        return False  # Unlike lists, decimal numbers seldom lack the comma.
    is_combination = _combines_single_values(lists)
    if is_combination and len(suffixes) >= 20:
        return True
    if overlap >= 0.6 or len(suffixes) >= (8 if is_combination else 20):
        example = values.filter(values.str.contains(","))[0]
        message = "could be a list or a number; specify --list, or --decimal comma"
        raise InputError(f"{example!r} {message}")
    return False


def find_vector_dimension(profile: ColumnProfile, *, is_declared: bool = False) -> int | None:
    """Return the length of a column of float vectors, or None for any other column.

    Args:
        is_declared: `--numeric` names the column, so the components may be integers.
    """
    values = profile.values.head(_VECTOR_SAMPLE_SIZE)
    values = values.filter(~values.str.contains(r"^[\[({\s\])}]*$"))
    is_vector = values.str.contains(_VECTOR)
    if not len(values) or is_vector.sum() < 0.9 * len(values):
        return None
    vectors = values.filter(is_vector).str.extract_all(_FLOAT)
    dimension, count = Counter(vectors.list.len()).most_common(1)[0]
    components = vectors.explode(empty_as_null=False).cast(pl.Float64)
    is_multi_hot = dimension >= 4 and components.n_unique() <= 2
    if not (is_declared or is_multi_hot or (components % 1 != 0).any()):
        return None
    if not is_declared and count < 0.9 * len(vectors):
        return None
    if dimension > MAX_VECTOR_DIMENSION:
        message = f"has vectors of {dimension} numbers, but the limit is {MAX_VECTOR_DIMENSION}"
        raise InputError(f"{message}; exclude it with --ignore")
    return int(dimension)


def create_list_field(field: Field, profile: ColumnProfile, separators: str) -> Field:
    """Return `field` as a list, with the slot count and normalization that its values need."""
    lists = _split_values(profile, separators)
    items = pl.Series(sorted(set(chain.from_iterable(lists))), dtype=pl.String)
    # A null token stands for a whole list. Beside other items, NA is an item. None may be Python's.
    listed = {item for items in lists if len(items) > 1 for item in items}
    literal_tokens = frozenset(listed.intersection(AMBIGUOUS_NULL_TOKENS) - {"None"})
    rules = infer_normalization(field.name, items, literal_tokens).model_copy(
        update={"separators": separators, "list_literals": True, "unordered": True}
    )
    lengths = [len(items) for items in lists] or [8]
    weights = profile.counts if lists and profile.sampling_rate == 1 else None
    percentile = np.quantile(lengths, 0.99, method="inverted_cdf", weights=weights)
    slots = min(max(*lengths, 1), int(np.clip(percentile, MAX_SLOTS, _MAX_LIST_SLOTS)))
    return field.model_copy(update={"kind": "list", "slots": slots, "normalization": rules})
