"""Progress on standard error, shown as bars on a terminal and as an occasional line in a log."""

import datetime
import time
from types import TracebackType
from typing import Self

from rich import progress
from rich.console import Console

from fedsweep.errors import printable_lines

_SECONDS_BETWEEN_LOG_LINES = 15


class _Console(Console):
    """A Rich console that falls silent when its pipe is closed, so that the work can go on."""

    def on_broken_pipe(self) -> None:
        """Stop printing. Rich's own handler would exit, from whichever thread it is on."""
        self.quiet = True


class Bars:
    """A context manager that shows progress bars and messages on standard error.

    If standard error is not a terminal, the bars' state is printed as a line every few seconds.
    """

    def __init__(self) -> None:
        """Prepare a display of progress on standard error, which draws bars only on a terminal."""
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
        self._last_logged_at = time.monotonic()
        self._already_said: set[str] = set()

    def __enter__(self) -> Self:
        """Start drawing the bars."""
        self._bars.start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """Stop drawing the bars. In a log, print their final state unless the block failed."""
        if self._console.is_terminal:
            self._bars.stop()
        elif error is None:
            self._print_log_line()

    def add(self, title: str, total: int) -> progress.TaskID:
        """Add a bar that is full at ``total`` steps, and return its id for ``update``."""
        return self._bars.add_task(title, total=total)

    def update(
        self, bar: progress.TaskID, advance: int | None = None, completed: int | None = None
    ) -> None:
        """Move a bar by ``advance`` steps, or set it to ``completed`` steps."""
        self._bars.update(bar, advance=advance, completed=completed)
        if self._console.is_terminal:
            return
        if time.monotonic() - self._last_logged_at > _SECONDS_BETWEEN_LOG_LINES:
            self._print_log_line()

    def say(self, message: str) -> None:
        """Print a message above the bars, if it is not empty, and escape what is unprintable."""
        if message:
            self._console.print(printable_lines(message))

    def say_once(self, message: str) -> None:
        """Print a message above the bars, unless this method has printed it before."""
        if message not in self._already_said:
            self._already_said.add(message)
            self.say(message)

    def _print_log_line(self) -> None:
        """Print every bar's count on one line, with the time left for the first unfinished bar."""
        self._last_logged_at = time.monotonic()
        parts = []
        earlier_bars_finished = True
        for bar in self._bars.tasks:
            part = f"{bar.description} {bar.completed:,.0f}/{bar.total:,.0f}"
            # A later bar waits for an earlier one, so its own pace says nothing yet.
            seconds_left = bar.time_remaining if earlier_bars_finished else None
            if seconds_left:
                part += f", {datetime.timedelta(seconds=seconds_left)} left"
            parts.append(part)
            if not bar.finished:
                earlier_bars_finished = False
        if parts:
            self.say("; ".join(parts))
