"""Rejects rows whose column names indicate a caller error that would silently change scores."""

from functools import lru_cache

import numpy as np
from rapidfuzz import process
from rapidfuzz.distance import OSA

from clickodds.arrays import BoolArray
from clickodds.errors import InputError
from clickodds.inputs.json_reader import MAX_UNKNOWN_COLUMNS, TOO_MANY_COLUMNS_MESSAGE
from clickodds.inputs.raw_batch import ALL_ROWS, RawBatch
from clickodds.schema.fields import Schema

_MAX_NAME_BYTES = 128
_MAX_EDIT_DISTANCE = 2


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _extract_letters(name: str) -> str:
    return "".join(filter(str.isalpha, name.casefold()))


def is_probable_typo(name: str, column: str) -> bool:
    """Check whether two names differ only by case, punctuation or a small edit distance."""
    actual, expected = _normalize_name(name), _normalize_name(column)
    if actual == expected:
        return True
    # Numbered names (C21, C22) and short names (id, ip) are usually distinct columns.
    if _extract_letters(name) == _extract_letters(column) or max(len(actual), len(expected)) < 4:
        return False
    return OSA.distance(actual, expected) <= (1 if len(expected) < 12 else _MAX_EDIT_DISTANCE)


@lru_cache(maxsize=256)
def _normalize_names(columns: tuple[str, ...]) -> list[str]:
    return [_normalize_name(column) for column in columns]


@lru_cache(maxsize=4096)
def _find_similar_columns(name: str, columns: tuple[str, ...]) -> list[int]:
    # The native prefilter leaves few candidates for the slower comparison in Python.
    candidates = process.extract_iter(
        _normalize_name(name),
        _normalize_names(columns),
        scorer=OSA.distance,
        score_cutoff=_MAX_EDIT_DISTANCE,
    )
    return [index for _, _, index in candidates if is_probable_typo(name, columns[index])]


def _reject_typos(
    schema: Schema, batch: RawBatch, present_mask: BoolArray, is_context: bool
) -> None:
    unknown = batch.unknown_columns
    name_hashes, first_indices = np.unique(unknown[:, 3], return_index=True)
    if len(name_hashes) > MAX_UNKNOWN_COLUMNS:
        raise InputError(TOO_MANY_COLUMNS_MESSAGE)
    typos_by_column: dict[int, dict[int, str]] = {}
    for _, start, end, name_hash in unknown[first_indices].tolist():
        name = batch.decode_span(start, min(end, start + _MAX_NAME_BYTES))
        if name not in schema.left_out:
            for column in _find_similar_columns(name, batch.columns):
                typos_by_column.setdefault(column, {})[name_hash] = name
    for column, typos in typos_by_column.items():
        absent_mask = ~present_mask[:, column]
        if not absent_mask.any():
            continue
        occurrences = unknown[np.isin(unknown[:, 3], list(typos))]
        if is_context or occurrences[0, 0] == ALL_ROWS:
            rows = np.flatnonzero(absent_mask)
        else:
            occurrences = occurrences[absent_mask[occurrences[:, 0]]]
            rows = occurrences[:, 0]
        if len(rows):
            raise InputError(
                f"the model has no such field; did you mean {batch.columns[column]!r}?",
                row=None if is_context else int(rows[0]),
                field=typos[occurrences[0, 3]],
            )


def validate_column_names(schema: Schema, batch: RawBatch, context: RawBatch | None = None) -> None:
    """Reject a row that has none of the columns, or a probable typo of a column that it omits."""
    if batch.is_complete:
        return
    present_mask = batch.present_mask
    if context is not None:
        present_mask |= context.present_mask
    if present_mask.all():
        return
    if len(batch.unknown_columns):
        _reject_typos(schema, batch, present_mask, is_context=False)
    if context is not None and len(context.unknown_columns):
        _reject_typos(schema, context, present_mask, is_context=True)
    has_any_column = present_mask.any(axis=1)
    if not has_any_column.all():
        message = f"none of the model's fields is present; expected {', '.join(batch.columns)}"
        raise InputError(message, row=int(has_any_column.argmin()))
