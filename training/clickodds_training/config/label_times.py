"""The options for delayed labels, which `train` and `evaluate` share."""

import re
from collections.abc import Mapping
from datetime import date, timedelta
from typing import Annotated, Any

import pydantic

from clickodds.schema.base import FrozenModel

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_DURATION_PATTERN = re.compile(
    r"(\d+(?:\.\d+)?) *(s|secs?|seconds?|m|mins?|minutes?|h|hours?|d|days?|w|weeks?)"
)


def _parse_duration(value: Any) -> Any:
    if isinstance(value, timedelta):
        return value
    if not (match := _DURATION_PATTERN.fullmatch(str(value).strip().lower())):
        raise ValueError("expected a duration with a unit, such as 30m, 12h or 7d")
    return timedelta(seconds=min(float(match[1]) * _UNIT_SECONDS[match[2][0]], 1e10))


def _parse_label_times(value: Any) -> dict[str, Any]:
    """Accept a mapping, or one or more strings of the form "LABEL=COLUMN"."""
    if isinstance(value, Mapping):
        return dict(value)
    columns = {}
    for text in value if isinstance(value, list | tuple) else [value]:
        label, _, column = map(str.strip, str(text).partition("="))
        if not (label and column) or label in columns:
            raise ValueError(
                "expected LABEL=COLUMN once per label, as in conversion=conversion_time"
            )
        columns[label] = column
    return columns


def _format_time(value: Any) -> str:
    return value.isoformat() if isinstance(value, date) else str(value)


Duration = Annotated[
    timedelta, pydantic.Field(gt=timedelta(0)), pydantic.BeforeValidator(_parse_duration)
]


class LabelTimeOptions(FrozenModel):
    label_time: Annotated[dict[str, str], pydantic.BeforeValidator(_parse_label_times)] = {}
    """By label, the column with the time at which it became positive."""
    label_window: Duration | None = None
    """The attribution window of those labels. Default: unlimited."""
    as_of: Annotated[str, pydantic.BeforeValidator(_format_time)] | None = None
    """When the log was cut. Default: its latest time."""
