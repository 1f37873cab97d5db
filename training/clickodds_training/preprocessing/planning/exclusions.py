"""Columns that are excluded because of their name alone."""

import re

from clickodds.schema.log_columns import is_logged_column
from clickodds_training.io.data_source import to_snake_case
from clickodds_training.preprocessing.planning.presets import POST_BID_REASON

# The patterns are matched against the snake_case form of a column name.
_CLEARING_PRICE_NAME = re.compile(r"(pay|paid|paying|win|winning|clearing|settlement)_?price")
_PLACEHOLDER_NAME = re.compile(r"(column|unnamed)_\d+|index_level_\d+")


def find_exclusion_reason(name: str) -> str | None:
    """Return the reason to exclude a column based on its name alone, or None."""
    if is_logged_column(name):
        return "was added by the prediction log"
    if _PLACEHOLDER_NAME.fullmatch(to_snake_case(name)) and not name.lower().startswith("column"):
        return "has no name"
    return POST_BID_REASON if _CLEARING_PRICE_NAME.fullmatch(to_snake_case(name)) else None
