"""A request to erase a user's data, and the rule that finds the user's rows."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, cast

import msgspec

from clickodds.errors import InputError
from clickodds.history.events import MISSING_KEY, hash_user_ids
from clickodds.schema.log_columns import is_logged_column

_USER_COLUMN_PATTERN = re.compile(r"(?i)(user|visitor|customer|member)[_. -]?(u?id)?|u?uid")


class Erasure(msgspec.Struct, frozen=True):
    """Stored and sent to every worker, so it has the user's hash and not the id."""

    user_hash: int
    columns: tuple[str, ...] = ()
    """The columns that are known to hold the user id."""
    sequence: int = 0
    """Assigned by the journal. It increases with time."""


Eraser = Callable[[Sequence[Erasure]], None]
"""Deletes the users' data from one store. It blocks, and must be idempotent."""


@lru_cache(maxsize=256)
def select_user_columns(names: tuple[str, ...], known_columns: tuple[str, ...]) -> list[str]:
    """Prefer the known columns, then those named like a user id. Otherwise any may hold it."""
    if known_columns and (present := [name for name in known_columns if name in names]):
        return present
    conventional = list(filter(_USER_COLUMN_PATTERN.fullmatch, names))
    return conventional or [name for name in names if not is_logged_column(name)]


def hash_values(values: list[str]) -> list[int]:
    """A value that is not a valid id, such as a rounded float, matches no user."""
    try:
        return cast(list[int], hash_user_ids(values).tolist()) if values else []
    except InputError:
        if len(values) == 1:
            return [MISSING_KEY]
        return hash_values(values[: len(values) // 2]) + hash_values(values[len(values) // 2 :])


def find_erased_rows(rows: Sequence[Mapping[str, Any]], erasures: Sequence[Erasure]) -> set[int]:
    """Return the indices of the erased users' rows. `rows` have decoded JSON values."""
    hashes_by_columns = defaultdict(set)
    for erasure in erasures:
        hashes_by_columns[erasure.columns].add(erasure.user_hash)
    erased_rows = set()
    for known_columns, user_hashes in hashes_by_columns.items():
        rows_by_value = defaultdict(list)
        for index, row in enumerate(rows):
            for name in select_user_columns(tuple(row), known_columns):
                for value in row[name] if isinstance(row[name], list) else (row[name],):
                    rows_by_value[str(value)].append(index)
        value_hashes = hash_values(list(rows_by_value))
        for value_hash, indices in zip(value_hashes, rows_by_value.values(), strict=True):
            if value_hash in user_hashes:
                erased_rows.update(indices)
    return erased_rows
