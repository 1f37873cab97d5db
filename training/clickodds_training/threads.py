"""An ordered, multithreaded map over a stream. Arrow, numba and onnxruntime release the GIL."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import TypeVar

import numpy as np
import polars as pl

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 8  # Items are fetched serially, which cannot keep more threads busy.
_MMAP_THRESHOLD_BYTES = 30 << 20


def map_in_order(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, but in a thread pool, with a bounded number of items in flight.

    Each thread fetches its own item, in order, so the item is already in that CPU's cache.
    """
    thread_count = min(pl.thread_pool_size(), _MAX_THREADS)  # Polars honors cgroup CPU quotas.
    # Freeing a block this large raises glibc's mmap threshold, so smaller blocks are reused.
    np.empty(_MMAP_THRESHOLD_BYTES, np.uint8)
    if thread_count == 1:
        yield from map(function, items)
        return
    stream, condition, next_index = iter(items), threading.Condition(), 0

    def process_item(index: int) -> list[Result]:
        nonlocal next_index
        with condition:
            condition.wait_for(lambda: next_index == index)
            try:
                item = next(stream)
            except StopIteration:
                return []
            finally:
                next_index += 1
                condition.notify_all()
        return [function(item)]

    with ThreadPoolExecutor(thread_count) as pool:
        futures = (pool.submit(process_item, index) for index in count())
        pending = deque(next(futures) for _ in range(thread_count + 1))
        while results := pending.popleft().result():
            pending.append(next(futures))
            yield results.pop()
