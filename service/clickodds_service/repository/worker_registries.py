"""Implementations of `WorkerRegistry`."""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

from clickodds.filesystem import write_atomically
from clickodds_service.redis.model_registry import RedisModelRegistry
from clickodds_service.repository.file_locks import acquire_file_lock, is_file_locked
from clickodds_service.repository.rollout_state import WorkerStatus

# A heartbeat expires after three seconds by the Redis clock. The hash fields `since` and `last` are
# the start and end of the current period of uninterrupted heartbeats.
_READ_CLOCK = "local time = redis.call('TIME') local now = time[1] + time[2] / 1e6"
_HEARTBEAT_SCRIPT = f"""{_READ_CLOCK}
local last = redis.call('HGET', KEYS[1], 'last')
if not last or now - last > 1.5 then redis.call('HSET', KEYS[1], 'since', now) end
redis.call('HSET', KEYS[1], 'last', now, ARGV[1], now .. ' ' .. ARGV[2])
"""
_LIST_WORKERS_SCRIPT = f"""{_READ_CLOCK}
local fields, statuses = redis.call('HGETALL', KEYS[1]), {{}}
for i = 1, #fields, 2 do
  local timestamp, status = string.match(fields[i + 1], '^(%S+) (.*)$')
  if timestamp and now - timestamp < 3 then statuses[#statuses + 1] = status
  elseif timestamp then redis.call('HDEL', KEYS[1], fields[i]) end
end
return {{tostring(now - (redis.call('HGET', KEYS[1], 'since') or 0)), statuses}}
"""
_REGISTRATION_GRACE_SECONDS = 0.8


class LocalWorkerRegistry:
    """A status file per worker. A worker is alive while it holds the matching lock file."""

    def __init__(self, state_directory: Path) -> None:
        self._directory = state_directory / "workers"
        self._registrations: dict[str, tuple[WorkerStatus, int]] = {}
        """By worker id: the last status written, and the lock's file descriptor."""

    def send_heartbeat(self, status: WorkerStatus) -> None:
        lock_path = self._directory / f"{status.worker}.lock"
        last_status, descriptor = self._registrations.get(status.worker, (None, -1))
        if last_status is None or not lock_path.exists():
            self.deregister_worker(status.worker)
            self._directory.mkdir(parents=True, exist_ok=True)
            lock_path.touch()
            last_status, descriptor = None, acquire_file_lock(lock_path, fcntl.LOCK_EX)
        if status != last_status:
            with write_atomically(lock_path.with_suffix(".json")) as temporary_path:
                temporary_path.write_text(status.model_dump_json())
        self._registrations[status.worker] = (status, descriptor)

    def deregister_worker(self, worker_id: str) -> None:
        for suffix in (".json", ".lock"):
            (self._directory / f"{worker_id}{suffix}").unlink(missing_ok=True)
        if worker_id in self._registrations:
            os.close(self._registrations.pop(worker_id)[1])

    def list_workers(self) -> list[WorkerStatus]:
        statuses = []
        for path in sorted(self._directory.glob("*.json")):
            if is_file_locked(path.with_suffix(".lock"), fcntl.LOCK_SH):
                with suppress(FileNotFoundError):
                    statuses.append(WorkerStatus.model_validate_json(path.read_bytes()))
            else:
                self.deregister_worker(path.stem)
        return statuses


class RedisWorkerRegistry:
    """A Redis hash of timestamped heartbeats."""

    def __init__(self, registry: RedisModelRegistry) -> None:
        self._registry = registry
        self._key = registry.get_key("workers")

    def send_heartbeat(self, status: WorkerStatus) -> None:
        with self._registry.sync_client() as client:
            client.eval(_HEARTBEAT_SCRIPT, 1, self._key, status.worker, status.model_dump_json())

    def deregister_worker(self, worker_id: str) -> None:
        with self._registry.sync_client() as client:
            client.hdel(self._key, worker_id)

    def list_workers(self) -> list[WorkerStatus]:
        while True:
            with self._registry.sync_client() as client:
                uptime_seconds, encoded_statuses = client.eval(_LIST_WORKERS_SCRIPT, 1, self._key)
            # Immediately after an outage or a flush, some workers have not registered again yet.
            if not (encoded_statuses and 0 <= float(uptime_seconds) < _REGISTRATION_GRACE_SECONDS):
                break
            time.sleep(_REGISTRATION_GRACE_SECONDS - float(uptime_seconds))
        statuses = map(WorkerStatus.model_validate_json, encoded_statuses)
        return sorted(statuses, key=lambda status: (status.replica, status.pid))
