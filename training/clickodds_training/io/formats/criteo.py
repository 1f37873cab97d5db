"""Criteo's display advertising log: no header, a label, 13 counts and 26 hashed categories."""

import re

from clickodds_training.io.data_source import DataSource
from clickodds_training.io.delimited import DelimitedReader
from clickodds_training.io.files import InputFile

COUNT_COLUMNS = tuple(f"I{number}" for number in range(1, 14))
CATEGORICAL_COLUMNS = tuple(f"C{number}" for number in range(1, 27))


def detect_format(file: InputFile) -> DataSource | None:
    for delimiter in "\t,":
        values = file.first_line.split(delimiter)
        numbers = values[: -len(CATEGORICAL_COLUMNS)]
        if len(values) in (39, 40) and all(re.fullmatch(r"[-\d.]*", value) for value in numbers):
            # The competition's test file has no label.
            columns = ("click", *COUNT_COLUMNS, *CATEGORICAL_COLUMNS)[-len(values) :]
            return DelimitedReader(file, columns, delimiter).build_source("Criteo")
    return None
