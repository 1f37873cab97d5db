"""Parsing the lines of a sparse text format, such as libFM, with a regular expression."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from clickodds.arrays import Int64Array
from clickodds_training.io.data_source import LogError
from clickodds_training.io.files import InputFile

NUMBER_PATTERN = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"


def parse_lines(
    file: InputFile, pattern: str, expected: str
) -> Iterator[tuple[pl.DataFrame, Int64Array]]:
    """Yield the named groups of `pattern` for the non-blank lines, with their line numbers."""
    for block, first_line_number in file.read_numbered_blocks():
        lines = pl.Series(block.decode(errors="replace").split("\n"))
        is_nonblank = lines.str.contains(r"\S")
        line_numbers = first_line_number + np.flatnonzero(is_nonblank.to_numpy())
        frame = lines.filter(is_nonblank).str.extract_groups(pattern).struct.unnest()
        if len(invalid := frame.to_series().is_null().arg_true()):
            raise LogError(f"{file.path}, line {line_numbers[invalid[0]]}: expected {expected}")
        yield frame, line_numbers
