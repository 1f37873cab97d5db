"""Keeps the mature rows as Parquet files that `train` and `evaluate` read, within a size limit."""

import os
from bisect import bisect_right
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from filelock import FileLock

from clickodds.filesystem import write_atomically
from clickodds.schema.log_columns import LOGGED_SEQUENCE, LOGGED_STAGE, get_label_time_column
from clickodds_service.outcomes.messages import Stage
from clickodds_service.outcomes.reader import JoinedTable, parse_cursor, read_joined_rows
from clickodds_service.outcomes.stores.interface import OutcomeStore, get_time_id

_MAX_APPEND_BYTES = 256 * 1024
"""A smaller file is rewritten with the next rows, so that light traffic makes few files."""
_CURSOR_NAME = "export-cursor"


def _get_first_sequence(path: Path) -> int:
    return int(path.name.split("-")[1])


def _write_table(table: Any, path: Path) -> None:
    with write_atomically(path, durable=True) as temporary_path:
        temporary_path.touch(mode=0o600)
        pq.write_table(table, temporary_path, write_statistics=False)


def _read_table(path: Path) -> Any:
    with pq.ParquetFile(path) as file:
        return file.read(use_threads=False)


class ParquetLog:
    """Every write is idempotent, so a crash before the cursor is stored repeats no row."""

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self._directory, self._max_bytes = directory, max_bytes
        self.lock = FileLock(directory / ".lock")

    def export_rows(self, store: OutcomeStore) -> int:
        """Write the new mature rows and late positives. Return the last exported entry's id."""
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        cursor, end_id = store.read_value(_CURSOR_NAME).decode(), get_time_id()
        while parse_cursor(cursor)[0] < end_id:
            with self.lock:  # Held from the read, so that an erased row is not written again.
                batch = read_joined_rows(store, cursor, (Stage.MATURE, Stage.LATE_POSITIVE))
                if batch.cursor == cursor:
                    break
                for joined in batch.tables:
                    self._write_rows(joined)
                self._delete_oldest_files()
            cursor = batch.cursor
            store.swap_value(_CURSOR_NAME, None, cursor.encode())
        return parse_cursor(cursor)[0]

    def erase_rows(self, find_rows: Callable[[Any], Any], since_ns: int = 0) -> None:
        """Delete the rows of the mask that `find_rows` returns, in files modified since then."""
        with self.lock:
            for path in self._list_files():
                if path.stat().st_mtime_ns >= since_ns:
                    table = _read_table(path)
                    if (mask := find_rows(table)).any():
                        _write_table(table.filter(~mask), path)
            self._delete_oldest_files()

    def _list_files(self, layout: str = "[0-9a-f]" * 8) -> list[Path]:
        """Only matching files are ever deleted, because users may keep others in the directory."""
        return sorted(self._directory.glob(f"joined-{'[0-9]' * 16}-{layout}.parquet"))

    def _write_rows(self, joined: JoinedTable) -> None:
        layout, table = f"{joined.layout_id:08x}", joined.table.drop_columns(LOGGED_STAGE)
        is_mature = joined.table[LOGGED_STAGE].to_numpy() == Stage.MATURE
        if is_mature.any():
            self._append_rows(table.filter(is_mature), layout)
        if not is_mature.all():
            self._correct_labels(table.filter(~is_mature), layout, joined.labels)

    def _append_rows(self, table: Any, layout: str) -> None:
        for path in self._list_files(layout)[-1:]:
            written = pq.read_table(path, columns=[LOGGED_SEQUENCE])[LOGGED_SEQUENCE].to_numpy()
            table = table.filter(table[LOGGED_SEQUENCE].to_numpy() > written.max(initial=0))
            if not len(table):
                return
            if path.stat().st_size < min(_MAX_APPEND_BYTES, self._max_bytes // 16):
                _write_table(pa.concat_tables([_read_table(path).cast(table.schema), table]), path)
                return
        first_sequence = table[LOGGED_SEQUENCE][0].as_py()
        _write_table(table, self._directory / f"joined-{first_sequence:016}-{layout}.parquet")

    def _correct_labels(self, positives: Any, layout: str, labels: tuple[str, ...]) -> None:
        paths = self._list_files(layout)
        first_sequences = list(map(_get_first_sequence, paths))
        sequences = positives[LOGGED_SEQUENCE].to_pylist()
        for index in {bisect_right(first_sequences, each) - 1 for each in sequences} - {-1}:
            table = _read_table(paths[index])
            for label in labels:
                rows = positives.filter(positives[label].to_numpy() == 1)
                matches = pc.index_in(
                    table[LOGGED_SEQUENCE], rows[LOGGED_SEQUENCE].combine_chunks()
                )
                for name in (label, get_label_time_column(label)):
                    values = pc.coalesce(rows[name].take(matches), table[name])
                    table = table.set_column(table.column_names.index(name), name, values)
            _write_table(table, paths[index])

    def _delete_oldest_files(self) -> None:
        for path in self._directory.glob(".*.partial"):  # Left by a crash.
            path.unlink()
        paths = self._list_files()[::-1]
        total_bytes = np.cumsum(list(map(os.path.getsize, paths)))
        for index in np.flatnonzero(total_bytes[1:] > self._max_bytes):
            paths[index + 1].unlink()
