"""Resolving input paths, and reading files with transparent decompression and transcoding."""

import codecs
import glob
import io
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from clickodds.errors import InputError
from clickodds.filesystem import validate_local_path
from clickodds_training.config.data_settings import ParseOptions
from clickodds_training.io.data_source import LogError

BLOCK_BYTES = 2 << 20
"""The size of one read, which also limits the length of a row."""
ROW_TOO_LONG_MESSAGE = f"a row is longer than {BLOCK_BYTES >> 20} MB"
INVALID_UTF8_MESSAGE = "is not UTF-8 text; save it as UTF-8, or specify --encoding"

_HEAD_BYTES = 256 << 10
_COMPRESSION_BY_MAGIC = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\x28\xb5\x2f\xfd": "zstd"}
_UNSUPPORTED_BY_MAGIC = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xfd7zXZ": "an xz archive",
}
_TABLE_FORMAT_BY_PATTERN = {
    "_delta_log/*.json": "a Delta Lake",
    ".hoodie/hoodie.properties": "a Hudi",
    "metadata/*.metadata.json": "an Iceberg",
}


def _walk_directory(directory: Path) -> Iterator[Path]:
    """Skips names that start with a dot or an underscore, such as Spark's _SUCCESS marker."""
    for path in sorted(directory.iterdir()):
        if not path.name.startswith((".", "_")):
            yield from _walk_directory(path) if path.is_dir() else [path]


def _reject_table_formats(files: Iterable[Path]) -> None:
    """A table's directory keeps superseded data files, so reading them all would repeat rows."""
    for directory in {parent for file in files for parent in file.absolute().parents}:
        for pattern, name in _TABLE_FORMAT_BY_PATTERN.items():
            if any(directory.glob(pattern)):
                raise LogError(
                    f"{directory}: is {name} table, which may contain deleted rows; "
                    "export its current snapshot to Parquet, or pass it as a data frame"
                )


def list_files(names: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Expand files, directories and glob patterns to a list of distinct files, in order."""
    files_by_resolved_path: dict[Path, Path] = {}
    for name in names:
        path = Path(name).expanduser()
        validate_local_path(path)
        matches = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
        files = [
            file
            for match in map(Path, sorted(matches))
            for file in (_walk_directory(match) if match.is_dir() else [match])
        ]
        if not files:
            raise LogError(f"{name}: {'contains no files' if path.is_dir() else 'no such file'}")
        if files != [path]:
            _reject_table_formats(files)
        for file in files:
            if not file.is_file():
                raise LogError(f"{file}: not a regular file; a log is read more than once")
            files_by_resolved_path.setdefault(file.resolve(), file)
    if not files_by_resolved_path:
        raise InputError("no input file was specified")
    return list(files_by_resolved_path.values())


def count_lines(block: bytes) -> int:
    # `bytes.count` is 10 times slower.
    newline_count = np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n"))
    return int(newline_count) + (not block.endswith(b"\n"))


def is_last_line_too_long(block: bytes) -> bool:
    return len(block) - block.rfind(b"\n", 0, -1) > BLOCK_BYTES


@dataclass(frozen=True)
class InputFile:
    path: Path
    parse_options: ParseOptions
    input_paths: tuple[Path, ...] = ()
    """All input files, which a format may search for a companion file."""
    expected_columns: Sequence[str] = ()

    @cached_property
    def magic_bytes(self) -> bytes:
        with self.path.open("rb") as file:
            return file.read(8)

    @contextmanager
    def open(self) -> Iterator[Any]:
        """Open an Arrow stream of the decompressed text in UTF-8."""
        for magic, description in _UNSUPPORTED_BY_MAGIC.items():
            if self.magic_bytes.startswith(magic):
                raise LogError(f"{self.path}: is {description}; extract it, or save it as CSV")
        compressions = (
            name
            for magic, name in _COMPRESSION_BY_MAGIC.items()
            if self.magic_bytes.startswith(magic)
        )
        try:
            stream = pa.input_stream(self.path, compression=next(compressions, None))
            yield pa.transcoding_input_stream(stream, self.parse_options.encoding, "utf-8")
        except UnicodeError:
            raise LogError(f"{self.path}: {INVALID_UTF8_MESSAGE}") from None
        except (OSError, pa.ArrowException) as error:
            if getattr(error, "errno", None):  # A system error, not invalid content.
                raise
            raise LogError(f"{self.path}: is truncated or corrupt ({error})") from None

    @contextmanager
    def open_native(self, offset: int) -> Iterator[Any]:
        """Like `open`, but start at byte `offset` and yield a stream that never calls Python.

        Arrow's read-ahead thread requires that. Transcoding runs in Python, so other encodings
        go through a temporary file.
        """
        with self.open() as stream:
            for position in range(0, offset, BLOCK_BYTES):  # A compressed stream cannot seek.
                stream.read(min(BLOCK_BYTES, offset - position))
            if self.parse_options.encoding == "utf-8":
                yield stream
                return
            with tempfile.NamedTemporaryFile() as transcoded_file:
                shutil.copyfileobj(stream, transcoded_file, BLOCK_BYTES)
                transcoded_file.flush()
                yield pa.OSFile(transcoded_file.name)

    def read_head(self) -> str:
        """Read the first lines, for format detection.

        The result is not cached, since a log may have thousands of files.
        """
        with self.open() as stream:
            head: bytes = stream.read(_HEAD_BYTES)
            if b"\0" in head[:1024]:
                raise UnicodeError
            if len(head) == _HEAD_BYTES:
                head = head[: head.rfind(b"\n") + 1] or head
            return head.decode("utf-8-sig", errors="replace")

    @cached_property
    def first_line(self) -> str:
        return self.read_head().lstrip("\r\n ").partition("\n")[0].rstrip("\r")

    def read_blocks(self) -> Iterator[bytes]:
        """Yield blocks that end at a newline, unless the last line exceeds `BLOCK_BYTES`."""
        with self.open() as stream:
            reader = io.BufferedReader(stream)
            while block := reader.read(BLOCK_BYTES):
                yield block + reader.readline(BLOCK_BYTES)

    def read_numbered_blocks(self) -> Iterator[tuple[bytes, int]]:
        """Yield blocks of complete lines, each with the number of its first line."""
        line_number = 1
        for block in self.read_blocks():
            if is_last_line_too_long(block):
                last_line_number = line_number + count_lines(block) - 1
                raise LogError(f"{self.path}, line {last_line_number}: {ROW_TOO_LONG_MESSAGE}")
            text = block.removeprefix(codecs.BOM_UTF8) if line_number == 1 else block
            yield text.removesuffix(b"\n"), line_number
            line_number += count_lines(block)
