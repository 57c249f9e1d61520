"""Shutting down cleanly on Ctrl-C, or on a signal from a batch queue or a closed terminal."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

TERMINATION_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)
]
_REPEAT_AFTER_SECONDS = 0.2

# The termination signal that this process is already shutting down for, if there is one.
_received: list[int] = []


def wait_until(done: Callable[[], object]) -> None:
    """Poll ``done`` until it returns a true value. Ctrl-C interrupts the wait."""
    # A wait on a lock would ignore Ctrl-C once polars has been imported.
    while not done():
        time.sleep(0.02)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Make SIGTERM and SIGHUP raise ``KeyboardInterrupt`` inside the block, as Ctrl-C does.

    Only the first signal raises, so a second does not cut the clean-up short. A signal that the
    program handles itself, or that nohup ignores, is left alone. An interrupt that Python discards
    is repeated. Outside the main thread, this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    taken_over = [
        number for number in TERMINATION_SIGNALS if signal.getsignal(number) == signal.SIG_DFL
    ]
    previous_hook = sys.unraisablehook
    sys.unraisablehook = partial(_repeat_discarded_interrupt, previous_hook)
    for number in taken_over:
        signal.signal(number, _interrupt_once)
    try:
        yield
    finally:
        for number in taken_over:
            signal.signal(number, signal.SIG_DFL)
        sys.unraisablehook = previous_hook
        if taken_over:  # A block within another takes over nothing, and leaves this to the outer.
            _received.clear()


def _interrupt_once(number: int, frame: Any) -> None:
    """Raise ``KeyboardInterrupt`` for the first termination signal, and ignore later ones."""
    if not _received:
        _received.append(number)
        raise KeyboardInterrupt


def _repeat_discarded_interrupt(previous_hook: Callable[[Any], object], discarded: Any) -> None:
    """Send a signal again if Python has discarded the ``KeyboardInterrupt`` that it raised.

    Python discards any exception raised in a finalizer, and Ray runs one after every task. Other
    discarded exceptions are passed to ``previous_hook``.
    """
    if not issubclass(discarded.exc_type, KeyboardInterrupt):
        previous_hook(discarded)
        return
    number = _received.pop() if _received else signal.SIGINT
    # A signal sent at once would arrive inside this hook, and be discarded too.
    threading.Timer(_REPEAT_AFTER_SECONDS, signal.raise_signal, [number]).start()
