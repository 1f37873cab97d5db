"""Progress bars and status messages for long-running commands."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console
from rich.text import Text

# Takes the number of step_count just completed, and a status text to show beside the bar.
ProgressCallback = Callable[[int, str], None]


class ProgressReporter:
    """Shows bars only on a terminal. Without a console, it prints nothing."""

    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(quiet=True)
        self._bars = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}"),
            rich.progress.BarColumn(),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TextColumn("{task.fields[status]}"),
            console=self._console,
            transient=True,
            refresh_per_second=4,
        )

    def print_message(self, line: str) -> None:
        self._console.print(Text(line), soft_wrap=True)

    @contextmanager
    def show_bar(self, title: str, total: int | None) -> Iterator[ProgressCallback]:
        if not self._console.is_terminal:
            yield lambda step_count, status: None
            return
        if not self._bars.tasks:
            self._bars.start()
        task_id = self._bars.add_task(title, total=total, status="")
        try:
            yield lambda step_count, status: self._bars.update(
                task_id, advance=step_count, status=status
            )
        finally:
            self._bars.remove_task(task_id)
            if not self._bars.tasks:
                self._bars.stop()
