"""Advisory locks that mark files as in use. The kernel releases them when a process exits."""

import fcntl
import os
from pathlib import Path


def acquire_file_lock(path: Path, mode: int) -> int:
    """Lock a file or directory with `flock`. Close the returned descriptor to release it."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        fcntl.flock(descriptor, mode)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def is_file_locked(path: Path, mode: int) -> bool:
    """Whether `path` has a lock that conflicts with a lock of `mode`."""
    try:
        os.close(acquire_file_lock(path, mode | fcntl.LOCK_NB))
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
