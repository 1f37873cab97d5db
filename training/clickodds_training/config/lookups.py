"""The `lookup` setting: a path or data frame for each key column."""

from collections.abc import Mapping
from typing import Annotated, Any

import pydantic

from clickodds.errors import InputError


def parse_lookups(value: Any) -> dict[str, Any]:
    """Accept a mapping, or one or more strings of the form "COLUMN=FILE"."""
    if isinstance(value, Mapping):
        return dict(value)
    tables = {}
    for text in value if isinstance(value, list | tuple) else [value]:
        key, _, path = text.partition("=") if isinstance(text, str) else ("", "", "")
        if not (key.strip() and path):
            raise InputError("--lookup expects COLUMN=FILE, such as user_id=users.csv")
        if (key := key.strip()) in tables:
            raise InputError(f"--lookup names the key {key!r} twice; merge its tables into one")
        tables[key] = path
    return tables


TableInput = Annotated[Any, pydantic.PlainSerializer(str, when_used="json-unless-none")]
Lookups = Annotated[dict[str, TableInput], pydantic.BeforeValidator(parse_lookups)]
