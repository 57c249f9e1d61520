"""Runs a user's own function, such as a loader, so that it cannot end or garble a command."""

import contextlib
import os
import sys
from collections.abc import Iterator

from fedsweep.errors import InputError, explain


@contextlib.contextmanager
def guest_code(subject: str) -> Iterator[None]:
    """Run a block of a user's code, and turn whatever it raises into an ``InputError``.

    That includes ``sys.exit``, which would otherwise end the command as if it had succeeded. The
    message starts with ``subject``. What the code prints goes to standard error, since standard
    output may carry JSON or CSV.
    """
    try:
        with _printing_to_standard_error():
            yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error.__cause__
    except (Exception, SystemExit) as error:
        raise InputError(f"{subject}: {explain(error)}") from error


@contextlib.contextmanager
def _printing_to_standard_error() -> Iterator[None]:
    """Send standard output to standard error, also that of compiled code and of other programs."""
    streams = [stream for stream in (sys.stdout, sys.__stdout__) if stream is not None]
    for stream in streams:
        stream.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        for stream in streams:
            stream.flush()
        os.dup2(original, 1)
        os.close(original)
