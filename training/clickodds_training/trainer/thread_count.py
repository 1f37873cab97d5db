"""The number of threads that torch computes with."""

from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl
import torch


@contextmanager
def limit_thread_count(max_count: int | None = None) -> Iterator[None]:
    """Temporarily lower torch's thread count to `max_count`, and to the cgroup's CPU quota."""
    previous_count = torch.get_num_threads()
    quota = pl.thread_pool_size()  # Polars reads the quota, while torch counts the host's cores.
    torch.set_num_threads(min(previous_count, quota, max_count or quota))
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
