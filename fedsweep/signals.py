"""Ending in good order when a batch queue or a closed terminal says so."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

ENDINGS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def wait_until(done: Callable[[], object]) -> None:
    """Wait in a way that Ctrl-C ends. Once polars is imported, a wait on a lock ignores it."""
    while not done():
        time.sleep(0.02)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Inside, SIGTERM and SIGHUP act as Ctrl-C does. A second one does not cut the ending short.

    A signal that the program handles itself, or that nohup ignores, is left alone.
    """
    received = []

    def interrupt(number: int, frame: Any) -> None:
        received.append(number)
        if len(received) == 1:
            raise KeyboardInterrupt

    main = threading.current_thread() is threading.main_thread()
    ours = [number for number in ENDINGS if main and signal.getsignal(number) == signal.SIG_DFL]
    for number in ours:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number in ours:
            signal.signal(number, signal.SIG_DFL)
