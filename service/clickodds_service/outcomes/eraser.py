"""The outcome stores' part of /v1/forget. Every worker runs it, and only the first scans it all."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from clickodds.filesystem import write_atomically
from clickodds_service.observability.erasure import Erasure
from clickodds_service.outcomes.recorder import OutcomeRecorder
from clickodds_service.outcomes.stores.interface import STREAMS, Lease, OutcomeStore, get_time_id

_LEASE_SECONDS = 30
_CLOCK_MARGIN_SECONDS = 5
_PROGRESS_NAME = "erased"


class OutcomeEraser:
    def __init__(
        self,
        store: OutcomeStore,
        recorder: OutcomeRecorder,
        log_directory: Path | None,
        max_log_bytes: int,
    ) -> None:
        self._store, self._recorder = store, recorder
        self._log_directory, self._max_log_bytes = log_directory, max_log_bytes
        self._start_id = get_time_id()

    def erase_users(self, erasures: Sequence[Erasure]) -> None:
        """An `Eraser`. It imports pyarrow only if there are rows to scan."""
        self._recorder.flush_rows()
        if any(self._store.get_extent(stream).first_id for stream in STREAMS):
            lease = Lease(self._store, "erasure", _LEASE_SECONDS)
            while not lease.try_acquire():
                time.sleep(0.05)
            try:
                self._erase_from_streams(erasures)
            finally:
                lease.release()
        else:
            self._store.purge_deleted_data()
        if self._log_directory and self._log_directory.exists():
            self._erase_from_files(erasures, self._log_directory)

    def _plan_scan(self, erasures: Sequence[Erasure], progress: bytes) -> tuple[list[Erasure], int]:
        """Return the erasures to apply, and the time id after which data must be scanned.

        After another worker's scan, only the rows that this worker wrote since can remain.
        """
        erased_sequence = int(progress or 0)
        pending = [
            each for each in erasures if each.sequence > min(erased_sequence, self._start_id)
        ]
        if not pending or pending[-1].sequence > erased_sequence:
            return pending, 0
        return pending, pending[0].sequence - _CLOCK_MARGIN_SECONDS * 10**6

    def _erase_from_streams(self, erasures: Sequence[Erasure]) -> None:
        pending, after_id = self._plan_scan(erasures, self._store.read_value(_PROGRESS_NAME))
        if pending:
            from clickodds_service.outcomes.join.erasure import erase_stream_rows

            erase_stream_rows(self._store, pending, after_id)
            if not after_id:
                self._store.swap_value(_PROGRESS_NAME, None, b"%d" % pending[-1].sequence)

    def _erase_from_files(self, erasures: Sequence[Erasure], directory: Path) -> None:
        path = directory / f".{_PROGRESS_NAME}"
        pending, after_id = self._plan_scan(erasures, path.read_bytes() if path.exists() else b"")
        if pending:
            from clickodds_service.outcomes.join.erasure import find_table_rows
            from clickodds_service.outcomes.join.parquet_log import ParquetLog

            log = ParquetLog(directory, self._max_log_bytes)
            with log.lock:
                log.erase_rows(partial(find_table_rows, erasures=pending), 1000 * after_id)
                if not after_id:
                    with write_atomically(path) as temporary_path:
                        temporary_path.write_text(str(pending[-1].sequence))
