"""Ending in good order when a batch queue or a closed terminal says so."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def _handled(name: str, handler: Callable[[int, Any], None]) -> Iterator[bool]:
    """Whether the signal is now ours. One that the program handles, or nohup ignores, is not."""
    number = getattr(signal, name, None)
    main = threading.current_thread() is threading.main_thread()
    if number is None or not main or signal.getsignal(number) != signal.SIG_DFL:
        yield False
        return
    signal.signal(number, handler)
    try:
        yield True
    finally:
        signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Inside, SIGTERM and SIGHUP act as Ctrl-C does. A second one does not cut the ending short."""
    received = []

    def interrupt(number: int, frame: Any) -> None:
        received.append(number)
        if len(received) == 1:
            raise KeyboardInterrupt

    with _handled("SIGTERM", interrupt), _handled("SIGHUP", interrupt):
        yield


class _Late(BaseException):
    """No ``Exception``, which a library's loop of retries would swallow."""


@contextlib.contextmanager
def deadline(seconds: int) -> Iterator[None]:
    """Raise ``TimeoutError`` if the block takes longer. Only the main thread can be stopped."""

    def expire(number: int, frame: Any) -> None:
        raise _Late

    with _handled("SIGALRM", expire) as ours:
        try:
            if ours:
                signal.alarm(seconds)
            yield
        except _Late:
            raise TimeoutError(f"no answer within {seconds} s") from None
        finally:
            if ours:
                signal.alarm(0)
