"""The join process. A worker starts it, sends its configuration and then holds its stdin open."""

import json
import logging
import logging.config
import os
import signal
import sys
import threading
import time

import pyarrow as pa

from clickodds.errors import ClickoddsError, ConflictError
from clickodds_service.observability.logging_config import build_logging_config
from clickodds_service.outcomes.join.joiner import Joiner
from clickodds_service.outcomes.join.parquet_log import ParquetLog
from clickodds_service.outcomes.stores.factory import find_joined_log_directory, open_outcome_store
from clickodds_service.settings import Settings

_STEP_SECONDS = 0.25
"""Also the time that another worker has to write the scored row of a claimed outcome."""
_STATUS_INTERVAL_SECONDS = 0.5
_MIN_EXPORT_INTERVAL_SECONDS, _MAX_EXPORT_INTERVAL_SECONDS = 1, 10
_EXPORT_IDLE_RATIO = 20
_RETRY_SECONDS = 0.5
logger = logging.getLogger("clickodds_service.outcomes.join")


class JoinProcess:
    def __init__(self, model_name: str, settings: Settings) -> None:
        self._model_name, self._settings = model_name, settings
        self._store = open_outcome_store(model_name, settings)
        directory = find_joined_log_directory(model_name, settings)
        self._log = directory and ParquetLog(directory, settings.joined_log_max_bytes)
        self._exported_id = 0
        self._next_export_time = 0.0
        self._last_warning = ""

    def run_forever(self) -> None:
        while True:
            try:
                self._run_joiner(Joiner(self._store, self._settings))
            except ConflictError:
                pass  # An erasure changed the streams, so the state is rebuilt.
            except ClickoddsError as error:
                self._warn_once(str(error))
            time.sleep(_RETRY_SECONDS)

    def _run_joiner(self, joiner: Joiner) -> None:
        next_status_time, published_status = 0.0, b""
        while True:
            now, entries = time.time(), self._store.claim_outcomes()
            # Entries from a backlog are old enough already.
            age_seconds = max(now - entries[-1].id / 1e6, 0) if entries else 0
            time.sleep(max(_STEP_SECONDS - age_seconds, 0))
            joiner.join_outcomes(entries, now)
            before_id = joiner.select_expired_entries()
            if time.monotonic() >= self._next_export_time or before_id > self._exported_id + 1:
                self._export_rows()
            if before_id:
                joiner.trim_entries(before_id)
            if time.monotonic() >= next_status_time:
                next_status_time = time.monotonic() + _STATUS_INTERVAL_SECONDS
                status = joiner.compute_status().model_dump_json().encode()
                if status != published_status:
                    self._store.swap_value("status", None, published_status := status)

    def _export_rows(self) -> None:
        """A failure does not stop the join. The rows are retried while the stream retains them."""
        start_time = time.thread_time()
        try:
            if self._log:
                self._exported_id = self._log.export_rows(self._store)
        except (OSError, pa.ArrowException) as error:
            self._warn_once(f"cannot write the joined rows: {error}")
        idle_seconds = _EXPORT_IDLE_RATIO * (time.thread_time() - start_time)
        self._next_export_time = time.monotonic() + min(
            max(idle_seconds, _MIN_EXPORT_INTERVAL_SECONDS), _MAX_EXPORT_INTERVAL_SECONDS
        )

    def _warn_once(self, message: str) -> None:
        if message != self._last_warning:
            logger.warning("%s", message, extra={"model": self._model_name})
        self._last_warning = message


def _exit_at_end_of_input() -> None:
    """The worker holds the lease, so this process must not outlive it."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    config = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_at_end_of_input, daemon=True).start()
    settings = Settings(**config["settings"])
    logging.config.dictConfig(build_logging_config(settings.log_level))
    pa.set_cpu_count(1)
    JoinProcess(config["model"], settings).run_forever()


if __name__ == "__main__":
    main()
