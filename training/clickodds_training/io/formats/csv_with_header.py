"""CSV and TSV files with a header, including spreadsheet exports."""

import csv
import io
import re
from itertools import islice
from statistics import mode
from typing import NamedTuple

from clickodds_training.io.data_source import DataSource, LogError, find_column, normalize_header
from clickodds_training.io.delimited import DelimitedReader
from clickodds_training.io.files import INVALID_UTF8_MESSAGE, InputFile

_FORMAT_NAMES = {",": "CSV", "\t": "TSV", ";": "CSV with semicolons", "|": "CSV with bars"}
_SAMPLE_ROWS = 200
_MAX_TITLE_ROWS = 20


class _Row(NamedTuple):
    values: list[str]
    last_line_number: int


def _count_nonempty(values: list[str]) -> int:
    return sum(bool(value.strip()) for value in values)


def _count_numbers(values: list[str]) -> int:
    return sum(bool(re.fullmatch(r"\s*[-+]?\d[\d.,]*\s*", value)) for value in values)


def _parse_sample(text: str, delimiter: str) -> list[_Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    rows = []
    try:
        for values in islice(filter(_count_nonempty, reader), _SAMPLE_ROWS):
            rows.append(_Row(values, reader.line_num))
    except csv.Error:
        pass  # A value exceeds the csv module's size limit. Arrow parses it or reports the error.
    return rows


def _skip_title_rows(rows: list[_Row]) -> list[_Row]:
    """A row is a title only if a row of names with more non-empty values follows it."""
    column_count = mode(len(row.values) for row in reversed(rows))
    for index, (values, _) in enumerate(rows[:_MAX_TITLE_ROWS]):
        nonempty_count = _count_nonempty(values)
        is_mostly_nonempty = len(values) == column_count and nonempty_count > column_count // 2
        if is_mostly_nonempty and not _count_numbers(values):
            return rows[index:]
        if nonempty_count > max(2, column_count // 2):
            break
    header_indices = (index for index, row in enumerate(rows) if _count_nonempty(row.values) > 1)
    return rows[next(header_indices, 0) :]


def _score_delimiter(rows: list[_Row]) -> tuple[bool, bool, int]:
    """Return a sort key that is highest for the delimiter that splits all rows consistently."""
    header = rows[0].values
    consistent_count = sum(len(row.values) == len(header) for row in rows)
    is_consistent = len(header) > 1 and 2 * consistent_count > len(rows)
    has_other_delimiter = re.search(r"[;\t]", "".join(header))
    return is_consistent, not has_other_delimiter, len(header)


def _is_header(values: list[str], file: InputFile) -> bool:
    """A row with many numbers is a header only if something else distinguishes it from data."""
    if _count_numbers(values) < _count_nonempty(values) / 3:
        return True
    names = normalize_header(values)
    if len(set(names)) < len(names):
        return False
    # A data frame built from an array has columns named 0, 1, 2 and so on.
    if {"0", "1", "2"} <= set(names) or find_column(file.parse_options.labels[0], names):
        return True
    return bool(file.expected_columns) and set(file.expected_columns) <= set(names)


def detect_format(file: InputFile) -> DataSource | None:
    # Excel's optional first line, such as "sep=;", is blanked and then skipped like a title.
    text = re.sub(r'\A"?sep=."?.*', "", file.read_head())
    samples = {
        delimiter: _skip_title_rows(rows)
        for delimiter in _FORMAT_NAMES
        if (rows := _parse_sample(text, delimiter))
    }
    if not samples:
        if text.strip():
            raise LogError(f"{file.path}: is not a table with a header")
        return None
    delimiter = max(samples, key=lambda candidate: _score_delimiter(samples[candidate]))
    header, line_number = samples[delimiter][0]
    if "\ufffd" in "".join(header):
        raise LogError(f"{file.path}, row {line_number}: {INVALID_UTF8_MESSAGE}")
    if not _is_header(header, file):
        message = (
            "expected a header, found values; add a line with the column names, "
            "or if these are the names, specify the label with --label"
        )
        raise LogError(f"{file.path}, row {line_number}: {message}")
    reader = DelimitedReader(file, normalize_header(header), delimiter, line_number, quoted=True)
    return reader.build_source(_FORMAT_NAMES[delimiter])
