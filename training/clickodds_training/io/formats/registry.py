"""The supported file formats. To add one, write its `detect_format` and list it here."""

from collections.abc import Callable

from clickodds_training.io.data_source import DataSource, LogError
from clickodds_training.io.files import InputFile
from clickodds_training.io.formats import (
    criteo,
    csv_with_header,
    ipinyou,
    json_lines,
    libffm,
    libfm,
    openrtb,
    parquet,
    unsupported,
)

FormatDetector = Callable[[InputFile], DataSource | None]
"""Returns None for a file in another format, and raises `LogError` for an invalid one."""

# The first match wins, so a specific format precedes the general one that would also accept it.
FORMAT_DETECTORS: tuple[FormatDetector, ...] = (
    parquet.detect_format,
    openrtb.detect_format,
    json_lines.detect_format,
    criteo.detect_format,
    ipinyou.detect_format,
    libffm.detect_format,
    libfm.detect_format,
    unsupported.detect_format,
    csv_with_header.detect_format,
)


def open_source(file: InputFile) -> DataSource:
    for detect_format in FORMAT_DETECTORS:
        if (source := detect_format(file)) is not None:
            return source
    raise LogError(f"{file.path}: the file is empty")
