"""Standard output and error that cannot fail a command whose work is done."""

import io
import os
import sys
from typing import Any


class _Stream(io.FileIO):
    """Once its reader has gone, as ``head`` does, what is written is dropped."""

    abandoned = False

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            self.abandoned = True
            return len(data)


def open_streams() -> None:
    """A character that a stream's encoding lacks is written as an escape."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if (
            given := getattr(sys, name)
        ) is None:  # Or the next file to be opened would take its place.
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            os.set_inheritable(number, True)
        if number:
            raw = io.BufferedWriter(_Stream(number, "w", closefd=False))
            encoding = given.encoding if given else "utf-8"
            setattr(
                sys, name, io.TextIOWrapper(raw, encoding, "backslashreplace", line_buffering=True)
            )


def write_data(text: str) -> bool:
    """Write to standard output in UTF-8, whatever the locale. False once nobody reads it."""
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()
    return not getattr(getattr(sys.stdout.buffer, "raw", None), "abandoned", False)
