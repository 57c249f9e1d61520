"""Shutting down cleanly on Ctrl-C, or on a signal from a batch queue or a closed terminal."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

TERMINATION_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)
]


def wait_until(done: Callable[[], object]) -> None:
    """Poll ``done`` until it returns a true value. Ctrl-C interrupts the wait."""
    # A wait on a lock would ignore Ctrl-C once polars has been imported.
    while not done():
        time.sleep(0.02)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Make SIGTERM and SIGHUP raise ``KeyboardInterrupt`` inside the block, as Ctrl-C does.

    Only the first signal raises, so a second does not cut the clean-up short. A signal that the
    program handles itself, or that nohup ignores, is left alone. Outside the main thread, this
    does nothing.
    """
    received = []

    def interrupt(number: int, frame: Any) -> None:
        """Raise ``KeyboardInterrupt`` for the first signal, and ignore later ones."""
        received.append(number)
        if len(received) == 1:
            raise KeyboardInterrupt

    taken_over = []
    if threading.current_thread() is threading.main_thread():
        taken_over = [
            number for number in TERMINATION_SIGNALS if signal.getsignal(number) == signal.SIG_DFL
        ]
    for number in taken_over:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number in taken_over:
            signal.signal(number, signal.SIG_DFL)
