"""Progress on standard error: bars on a terminal, and a line now and then in a log."""

import datetime
import time
from types import TracebackType
from typing import Self

from rich import progress
from rich.console import Console

from fedsweep.errors import printable_lines

_LOG_SECONDS = 15


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit, from whichever thread it is on. The work goes on unwatched instead."""
        self.quiet = True


class Bars:
    def __init__(self) -> None:
        self._console = _Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=self._console,
            disable=not self._console.is_terminal,
            speed_estimate_period=3600,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._logged, self._said = time.monotonic(), set[str]()

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._console.is_terminal:
            self._bars.stop()
        elif error is None:
            self._log()

    def add(self, title: str, total: int) -> progress.TaskID:
        return self._bars.add_task(title, total=total)

    def update(
        self, bar: progress.TaskID, advance: int | None = None, completed: int | None = None
    ) -> None:
        self._bars.update(bar, advance=advance, completed=completed)
        if not self._console.is_terminal and time.monotonic() - self._logged > _LOG_SECONDS:
            self._log()

    def say(self, message: str) -> None:
        if message:
            self._console.print(printable_lines(message))

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.say(message)

    def _log(self) -> None:
        self._logged = time.monotonic()
        parts, waiting = [], False
        for bar in self._bars.tasks:
            # A later bar waits for an earlier one, so its own pace says nothing yet.
            left, waiting = None if waiting else bar.time_remaining, waiting or not bar.finished
            clock = f", {datetime.timedelta(seconds=left)} left" if left else ""
            parts.append(f"{bar.description} {bar.completed:,.0f}/{bar.total:,.0f}{clock}")
        if parts:
            self.say("; ".join(parts))
