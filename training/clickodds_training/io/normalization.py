"""Detecting each column's number or date format, and selecting the function that normalizes it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import numpy as np
import polars as pl

from clickodds.arrays import Int64Array
from clickodds.errors import InputError
from clickodds_training.config.data_settings import ParseOptions
from clickodds_training.io.data_source import ArrowTable, DataSource, LogError, add_error_location
from clickodds_training.io.dates import (
    DateOrderResolver,
    drop_missing_times,
    is_date_column,
    normalize_dates,
)
from clickodds_training.io.numbers import (
    drop_missing,
    find_decimal_marks,
    match_numbers,
    may_contain_separators,
    normalize_numbers,
    parse_number_column,
)

ColumnRole = Literal["verbatim", "category", "numeric id", "number", "time", "unknown"]
"""How a column is used. Only numbers and times are normalized: other values must match requests.

A "category" or "numeric id" must not have been rounded by a float type.
"""
ColumnNormalizer = Callable[[Any], Any]
"""Maps an Arrow string column to its normalized form."""

_DATE_SAMPLE_SIZE = 200
_NUMBER_ROLES = ("number", "numeric id", "unknown")


def _build_ambiguity_error(source: DataSource, column: str, value: str, detail: str) -> LogError:
    return LogError(f"{source.name}, column {column!r}: {value!r} could be {detail}")


def _find_candidate_marks(values: pl.Series, role: ColumnRole) -> set[str]:
    """Find the decimal marks. Non-numeric values count only if `role` is "unknown"."""
    marks = find_decimal_marks(
        values.filter(match_numbers(values)) if role != "unknown" else values
    )
    if role == "unknown" and marks == {"point"} and values.str.contains(r"^[\d,]*$").all():
        marks.add("list")  # 100,200,300 is as likely a list as a number.
    return marks


def _defer_number_normalizer(
    source: DataSource, column: str, options: ParseOptions
) -> ColumnNormalizer:
    """Select the decimal mark from the first chunk that has a separator, as a sorted log needs."""
    selected: dict[str, ColumnNormalizer] = {}

    def normalize_chunk(values: Any) -> Any:
        if not selected and may_contain_separators(values):
            roles: dict[str, ColumnRole] = {column: "number"}
            selected.update(_select_number_normalizers(source, roles, {column: values}, options))
        return selected[column](values) if selected else values

    return normalize_chunk


def _select_number_normalizers(
    source: DataSource, roles: Mapping[str, ColumnRole], head: ArrowTable, options: ParseOptions
) -> dict[str, ColumnNormalizer]:
    is_european = source.delimiter == ";"
    has_separators = (may_contain_separators(head[name]) for name in roles)
    if not (is_european or options.decimal or any(has_separators)):
        return {
            column: _defer_number_normalizer(source, column, options)
            for column, role in roles.items()
            if role == "number"
        }
    values = {column: drop_missing(head[column]) for column in roles}
    candidates = {
        column: _find_candidate_marks(values[column], role) for column, role in roles.items()
    }
    # Columns with a comma take precedence: 1.5 may be a version in a file with decimal commas.
    unambiguous_marks = {
        min(marks)
        for column, marks in candidates.items()
        if len(marks) == 1 and values[column].str.contains(",").any()
    } or {min(marks) for marks in candidates.values() if len(marks) == 1}
    file_mark = options.decimal or (min(unambiguous_marks) if len(unambiguous_marks) == 1 else None)
    normalizers: dict[str, ColumnNormalizer] = {}
    for column, marks in candidates.items():
        is_ambiguous = values[column].str.contains("[.,]" if is_european else ",")
        ambiguous_values = values[column].filter(is_ambiguous)
        if len(marks) > 1 and file_mark:
            marks &= {file_mark}
        elif len(marks) > 1 and len(ambiguous_values):
            if not (is_european and "comma" in marks and "," in ambiguous_values[0]):
                detail = "parsed in two ways; specify --decimal point or comma, or --list"
                raise _build_ambiguity_error(source, column, ambiguous_values[0], detail)
            marks = {"comma"}
        elif len(marks) > 1 and roles[column] == "number" and not is_european:
            if not may_contain_separators(head[column]):
                normalizers[column] = _defer_number_normalizer(source, column, options)
                continue
            marks = {"point"}
        elif len(marks) > 1:
            marks = {"comma" if is_european else "point"}
        if marks:
            normalizers[column] = partial(normalize_numbers, decimal_mark=marks.pop())
    return normalizers


def select_normalizers(
    source: DataSource,
    roles: Mapping[str, ColumnRole],
    head: ArrowTable,
    options: ParseOptions,
    date_orders: DateOrderResolver,
) -> dict[str, ColumnNormalizer]:
    """Select a normalizer for each column that needs one, from the first chunk `head`."""
    number_roles = {name: role for name, role in roles.items() if role in _NUMBER_ROLES}
    normalizers = _select_number_normalizers(source, number_roles, head, options)
    for column in (name for name, role in roles.items() if role in ("time", "unknown")):
        if is_date_column(drop_missing_times(head[column])[:_DATE_SAMPLE_SIZE]):
            order = date_orders.resolve_order(source, column, head)
            normalizers[column] = partial(normalize_dates, order=order)
    return normalizers


def reject_rounded_ids(
    source: DataSource, roles: Mapping[str, ColumnRole], chunk: ArrowTable, row_numbers: Int64Array
) -> None:
    """Raise `LogError` for an id that its float type cannot tell from the adjacent ids."""
    for column, limit in source.exact_integer_limits.items():
        if roles.get(column) in ("category", "numeric id"):
            is_rounded = np.abs(parse_number_column(chunk, column)) >= limit
            if is_rounded.any():
                message = (
                    "this float type rounds ids of this magnitude; "
                    "store the column as integers or strings, or list it in --numeric"
                )
                with add_error_location(source.name, source.row_unit, row_numbers):
                    raise InputError(message, row=int(is_rounded.argmax()), field=column)
