"""Formats that are recognized only to name them in an error, since they could pass for CSV."""

import re

from clickodds_training.io.data_source import LogError
from clickodds_training.io.files import InputFile
from clickodds_training.io.formats.line_patterns import NUMBER_PATTERN

_PATTERNS = {
    # A label, an optional importance and tag, and namespaces; no label; or a contextual bandit.
    "Vowpal Wabbit": re.compile(
        rf"({NUMBER_PATTERN}(:[-\d.:]+)?( +{NUMBER_PATTERN}){{0,2}} +([^\s|,;]+ *)?|shared +)\|"
        r"|\|[^\s|]* +[^\s|]+( +[^\s|]+)*( +\|[^\s|]*( +[^\s|]+)+)*\s*$"
    ),
    "libsvm": re.compile(rf"(#.*\n)*{NUMBER_PATTERN}(\s+qid:\d+)?\s+\d+:{NUMBER_PATTERN}(\s|$)"),
}


def detect_format(file: InputFile) -> None:
    head = file.read_head().lstrip()
    for name, pattern in _PATTERNS.items():
        if pattern.match(file.first_line) or (head.startswith("#") and pattern.match(head)):
            raise LogError(
                f"{file.path}: the {name} format is not supported; "
                "convert the file to CSV, Parquet or libffm"
            )
