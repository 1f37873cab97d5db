"""Runs the join process in the one worker, among all replicas, that holds the model's lease.

The process starts with the first outcome, so a service that receives none pays nothing. It is a
process because a thread would compete with requests for the GIL.
"""

import json
import subprocess
import sys
import threading
from contextlib import suppress

from clickodds.errors import ClickoddsError
from clickodds_service.outcomes.status import JoinStatus
from clickodds_service.outcomes.stores.interface import Lease, OutcomeStore, get_time_id
from clickodds_service.settings import Settings, dump_settings


class JoinSupervisor:
    def __init__(self, store: OutcomeStore, model_name: str, settings: Settings) -> None:
        self.status: JoinStatus | None = None
        """None until the model has received an outcome."""
        self._store, self._model_name, self._settings = store, model_name, settings
        self._lease = Lease(store, "join")
        self._process: subprocess.Popen[bytes] | None = None
        self._is_stopped = False
        self._lock = threading.Lock()

    def poll_store(self) -> None:
        """Expire scored rows, refresh `status`, and start or stop the join process. Blocks."""
        store = self._store
        store.trim_stream("scored", get_time_id(self._settings.outcome_wait_seconds))
        first_id, stored_status = store.get_extent("outcomes").first_id, store.read_value("status")
        if not (first_id or stored_status or store.get_extent("joined").first_id or self._process):
            return
        status = JoinStatus.model_validate_json(stored_status or b"{}")
        status.backlog_seconds = max(get_time_id() - first_id, 0) / 1e6 if first_id else 0
        self.status = status
        with self._lock:
            if self._is_stopped or not self._lease.try_acquire():
                self._stop_process()
            elif self._process is None or self._process.poll() is not None:
                self._stop_process()
                self._start_process()

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            if self._process:
                self._stop_process()
                with suppress(ClickoddsError):
                    self._lease.release()

    def _start_process(self) -> None:
        command = [sys.executable, "-P", "-m", f"{__package__}.join"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
        config = {"model": self._model_name, "settings": dump_settings(self._settings)}
        if self._process.stdin:  # The settings have secrets, so they are not in the command line.
            self._process.stdin.write(json.dumps(config, default=str).encode() + b"\n")

    def _stop_process(self) -> None:
        if self._process:
            with self._process:
                self._process.kill()  # Safe at any moment, because every step is a transaction.
            self._process = None
