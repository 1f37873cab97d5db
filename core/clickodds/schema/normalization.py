"""The rules that decide which spellings of a field's value are equal."""

from typing import Annotated, Literal, get_args

import pydantic

from clickodds.schema.base import FrozenModel

# The null values that pandas, R, SQL dumps and spreadsheets write, besides the empty string.
NULL_TOKENS = (
    *("null", "NULL", "Null", "None", "nan", "NaN", "NA", "N/A", "n/a", "#N/A", "<NA>", "\\N"),
)
AmbiguousNullToken = Literal["NA", "N/A", "n/a", "None"]
"""The null tokens that can also be values, as NA is North America or Namibia."""
AMBIGUOUS_NULL_TOKENS: tuple[AmbiguousNullToken, ...] = get_args(AmbiguousNullToken)
DEFAULT_SEPARATORS = ",|;"
SUPPORTED_SEPARATORS = DEFAULT_SEPARATORS + "^ \t#/:&+~>"


def _validate_separators(separators: str) -> str:
    if not set(separators) <= set(SUPPORTED_SEPARATORS):
        raise ValueError(f"separators must be among {SUPPORTED_SEPARATORS!r}, not {separators!r}")
    return separators


class Normalization(FrozenModel):
    """Attribute names are stored in the manifest. The defaults are the rules of bundle format 1."""

    null_tokens: tuple[str, ...] = NULL_TOKENS
    """The values that are missing, besides "". Only a numeric field adds to the default."""
    unicode: bool = False
    """Apply NFC, replace Unicode spaces by U+0020, and delete U+200B and U+FEFF."""
    leading_zeros: bool = False
    """Whether 007 differs from 7."""
    trailing_zeros: bool = False
    """Whether 4.10 differs from 4.1. In either case, 7.0 equals 7."""
    separators: Annotated[str, pydantic.AfterValidator(_validate_separators)] = DEFAULT_SEPARATORS
    """Each of these characters separates a list's items."""
    list_literals: bool = False
    """Parse a list that is printed by JSON, Python, NumPy or SQL, such as `['a', 'b']`."""
    unordered: bool = False
    """Truncate a list to the items with the lowest hashes, instead of its first items."""
