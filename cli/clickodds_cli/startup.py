"""Reduces the start-up time of commands."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Disable the collector during slow imports, then exempt all existing objects from it.

    Objects created by imports live until exit, so scanning them is wasted time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
