"""A fit's progress bar, on standard error."""

import sys
import time
from collections.abc import Mapping

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_LINES = 10.0


class ProgressBar:
    """Redrawn on a terminal. A log or a notebook gets a line now and then, and one at the end."""

    def __init__(self) -> None:
        self._progress = Progress(
            "fit",
            BarColumn(20),
            "{task.completed:,}/{task.total:,} batches",
            TimeRemainingColumn(compact=True, elapsed_when_finished=True),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True, force_jupyter=False),
            redirect_stdout=sys.stdout.isatty(),  # it would end up on standard error
            refresh_per_second=4,
        )
        self._printed_at = 0.0

    def start(self, total: int) -> None:
        self._task = self._progress.add_task("", total=total)
        self._printed_at = time.monotonic()
        self._progress.start()

    def advance(self, batches: int) -> None:
        self._progress.advance(self._task, batches)
        if not self._progress.console.is_interactive and time.monotonic() - self._printed_at > _SECONDS_BETWEEN_LINES:
            self._printed_at = time.monotonic()
            self._progress.print(self._progress.get_renderable())

    def show(self, metrics: Mapping[str, float]) -> None:
        shown = [f"{name} {value:.4g}" for name, value in metrics.items()]
        self._progress.update(self._task, description=", ".join(shown[:3]))

    def stop(self) -> None:
        if self._progress.tasks:
            self._progress.live.stop()
            if not self._progress.console.is_interactive:
                self._progress.console.line()
