"""Throttling of background work, such as loading a bundle, to protect request latency."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

Item = TypeVar("Item")

_SLEEP_TO_CPU_TIME_RATIO = 7
_throttling_enabled = threading.Event()


def enable_throttling() -> None:
    """Call when the process starts to accept requests. Until then, work runs at full speed."""
    _throttling_enabled.set()


def throttle_iteration(items: Iterable[Item]) -> Iterator[Item]:
    """Sleep after each item in proportion to the CPU time spent producing and consuming it.

    A lower thread priority is not an alternative: a preempted thread may hold the GIL.
    """
    start_time = time.thread_time()
    for item in items:
        yield item
        if _throttling_enabled.is_set():
            time.sleep(_SLEEP_TO_CPU_TIME_RATIO * (time.thread_time() - start_time))
            start_time = time.thread_time()


def acquire_load_lock(lock_path: Path) -> AbstractContextManager[object]:
    """Serialize work that cannot be throttled, so that it occupies one core per replica."""
    return FileLock(lock_path) if _throttling_enabled.is_set() else nullcontext()
