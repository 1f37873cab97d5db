"""Parquet files."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from clickodds_training.io.data_source import DataSource, LogError
from clickodds_training.io.dataframes import ROW_CHUNK_SIZE, build_typed_source
from clickodds_training.io.files import BLOCK_BYTES, InputFile


@contextmanager
def _open_parquet(file: InputFile) -> Iterator[Any]:
    try:
        with pq.ParquetFile(file.path, buffer_size=BLOCK_BYTES, pre_buffer=False) as reader:
            yield reader
    except (OSError, pa.ArrowException) as error:
        message = str(error).splitlines()[0]
        raise LogError(f"{file.path}: is truncated or corrupt ({message})") from None


def detect_format(file: InputFile) -> DataSource | None:
    if not file.magic_bytes.startswith(b"PAR1"):
        return None

    def read_batches(columns: list[str]) -> Iterator[Any]:
        with _open_parquet(file) as reader:
            yield from reader.iter_batches(ROW_CHUNK_SIZE, columns=columns)

    with _open_parquet(file) as reader:
        return build_typed_source(str(file.path), "Parquet", reader.schema_arrow, read_batches)
