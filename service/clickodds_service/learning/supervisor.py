"""Runs the learner beside a replica, as a child process that is restarted if it exits."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

_POLL_SECONDS, _STOP_TIMEOUT_SECONDS = 1, 10


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


def _run_child(run_learner: Callable[[], None]) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    run_learner()


@contextmanager
def supervise_learner(run_learner: Callable[[], None]) -> Iterator[None]:
    """`run_learner` must be picklable."""
    create_process = partial(
        multiprocessing.get_context("spawn").Process, target=_run_child, args=(run_learner,)
    )
    stop_event = threading.Event()

    def restart_until_stopped() -> None:
        while not stop_event.is_set():
            process = create_process()
            process.start()
            while not stop_event.wait(_POLL_SECONDS) and process.is_alive():
                pass
            process.terminate()
            process.join(_STOP_TIMEOUT_SECONDS)
            process.kill()

    thread = threading.Thread(target=restart_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
