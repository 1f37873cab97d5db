"""The example request, which the service shows without a token. It must identify nobody."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from clickodds.schema.fields import Field, Schema

_MIN_ROW_COUNT, _MIN_ROW_FRACTION = 30, 0.02
_TIME_PLACEHOLDERS = {
    "auto": "2024-05-01T12:00:00Z",
    "yymmddhh": "24050112",
    "yyyymmdd": "20240501",
}
_USER_AGENT_PLACEHOLDER = "Mozilla/5.0 (Windows NT 10.0) Chrome/120.0 Safari/537.36"
_DOCUMENTATION_ADDRESS = "192.0.2.1"


def _get_placeholder(field: Field | None) -> str:
    """Return a valid value that is not from the log. An empty string is a missing value."""
    if field is None or field.kind == "vector" or field.positions:
        return ""
    if field.derive in ("weekday", "hour"):
        return _TIME_PLACEHOLDERS.get(field.time_format, "")
    if field.derive:
        return _DOCUMENTATION_ADDRESS if field.derive == "network" else _USER_AGENT_PLACEHOLDER
    return "0" if field.kind == "number" else "example"


def build_example_row(schema: Schema, sample: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """Return each column's most frequent value in `sample` if it is common, else a placeholder.

    User ids, IP addresses and email addresses are replaced regardless of their frequency.
    """
    fields = {field.column: field for field in schema.fields}
    fields |= {field.column: field for field in schema.fields if field.derive}
    hidden_columns = {field.column for field in schema.fields if field.derive == "network"}
    if schema.feed:
        hidden_columns.add(schema.feed.user)
    if schema.position_field:  # Without it, the example is scored at the reference position.
        hidden_columns.add(schema.position_field.column)
    example = {}
    for column, values in sample.items():
        example[column] = _get_placeholder(fields.get(column))
        min_count = max(_MIN_ROW_COUNT, _MIN_ROW_FRACTION * len(values))
        for value, count in Counter(values).most_common(1):
            if count >= min_count and column not in hidden_columns and "@" not in str(value):
                example[column] = value
    return example
