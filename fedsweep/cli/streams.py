"""Sets up standard output and error so that writing to them cannot fail a command."""

import io
import os
import sys
from typing import Any


class _PipeSafeStream(io.FileIO):
    """An output stream that drops what is written once its reader has gone, as ``head`` does."""

    abandoned = False

    def write(self, data: Any) -> int:
        """Write bytes and return how many. On a broken pipe, set ``abandoned`` and drop them."""
        try:
            return super().write(data)
        except BrokenPipeError:
            self.abandoned = True
            return len(data)


def open_streams() -> None:
    """Replace ``sys.stdout`` and ``sys.stderr`` with streams that survive a closed pipe.

    A character that a stream's encoding lacks is written as an escape. A standard stream that is
    closed is pointed at the null device.
    """
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        original = getattr(sys, name)
        if original is None:
            # Otherwise the next file to be opened would take this descriptor.
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            os.set_inheritable(descriptor, True)
        if name != "stdin":
            buffer = io.BufferedWriter(_PipeSafeStream(descriptor, "w", closefd=False))
            encoding = original.encoding if original else "utf-8"
            stream = io.TextIOWrapper(buffer, encoding, "backslashreplace", line_buffering=True)
            setattr(sys, name, stream)


def write_data(text: str) -> bool:
    """Write to standard output in UTF-8, whatever the locale. Return False if nobody reads it."""
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()
    raw = getattr(sys.stdout.buffer, "raw", None)
    return not getattr(raw, "abandoned", False)
