"""Checkpoints, from which an interrupted training run resumes.

A run is a fixed sequence of fits, each a pure function of the data and the settings. A restarted
run therefore repeats the short fits, and resumes each long one from its last checkpoint.
"""

import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from clickodds.filesystem import write_atomically

StateDict = dict[str, Any]
CHECKPOINT_DIRECTORY_PREFIX = ".resume-"
_RETENTION_SECONDS = 7 * 24 * 3600
# The interval after a checkpoint is at least this multiple of the time that writing it took.
_MIN_INTERVAL_TO_WRITE_RATIO = 20


class Checkpoint:
    """The checkpoint file of one fit. A `path` of None disables it."""

    def __init__(self, path: Path | None, interval_seconds: float) -> None:
        self._path, self._interval_seconds = path, interval_seconds
        self._next_save_time = time.monotonic() + interval_seconds

    def load(self) -> StateDict | None:
        if self._path is None or not self._path.exists():
            return None
        state: StateDict = torch.load(self._path, map_location="cpu", weights_only=True)
        return state

    def save_if_due(self, get_state: Callable[[], StateDict], is_final: bool) -> None:
        """Save if the interval has elapsed, or at the end of a fit that has a checkpoint."""
        if self._path is None:
            return
        start_time = time.monotonic()
        if start_time < self._next_save_time and not (is_final and self._path.exists()):
            return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with (
            write_atomically(self._path, durable=True) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            try:
                torch.save(get_state(), file)
            except RuntimeError as error:  # torch wraps the OSError of a full disk.
                raise error.__context__ or error from None
        end_time = time.monotonic()
        min_interval = _MIN_INTERVAL_TO_WRITE_RATIO * (end_time - start_time)
        self._next_save_time = end_time + max(self._interval_seconds, min_interval)


class CheckpointManager:
    """The checkpoints of one run. A `directory` of None disables them."""

    def __init__(self, directory: Path | None = None, interval_seconds: float = 0) -> None:
        self.directory, self._interval_seconds = directory, interval_seconds
        self._fit_count = 0

    def create_checkpoint(self) -> Checkpoint:
        """Return the checkpoint of the run's next fit."""
        self._fit_count += 1
        path = self.directory and self.directory / f"fit-{self._fit_count}.pt"
        return Checkpoint(path, self._interval_seconds)

    def delete_checkpoints(self) -> None:
        """Delete this run's checkpoints, and those of other runs past the retention period."""
        if self.directory is None:
            return
        cutoff_time = time.time() - _RETENTION_SECONDS
        for directory in self.directory.parent.glob(f"{CHECKPOINT_DIRECTORY_PREFIX}*"):
            with suppress(OSError):  # Another run may be deleting it.
                if directory == self.directory or directory.stat().st_mtime < cutoff_time:
                    shutil.rmtree(directory)
