"""The error that asks the user to fix their input, and helpers for wording messages."""

import contextlib
import difflib
import linecache
import re
import sys
import traceback
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

_LIBRARIES = {
    "fedsweep",
    "cloudpickle",
    "flwr",
    "numba",
    "numpy",
    "polars",
    "ray",
    "scipy",
    "torch",
}
"""A traceback's frame is the user's code unless it is in one of these or the standard library."""
_USER_FRAME_PREFIX = "  at "
_MOST_USER_FRAMES = 5
_MOST_CHOICES = 40
_DIRECTION_CONTROLS = re.compile("[\u202a-\u202e\u2066-\u2069]")
"""Unicode's embeddings, overrides and isolates, which can reverse the text that follows them."""
_UNPRINTABLE_CATEGORIES = ("Cc", "Cs", "Zl", "Zp")
"""Unicode's control characters, surrogates, line separator and paragraph separator."""


class InputError(ValueError):
    """Input that fedsweep cannot use.

    The message names the cause. The command line prints it and exits with status 2.
    """


def unknown_name_error(what: str, given: str, known: Iterable[str]) -> InputError:
    """Return an error that says ``given`` is not among ``known``, and suggests the nearest name.

    ``what`` is the noun for such a name, such as "metric". The caller raises the error.
    """
    names = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(given.lower(), names, n=1)
    hint = f"did you mean {names[nearest[0]]!r}? " if nearest else ""
    choices = join_at_most((printable(name[:120]) for name in names.values()), _MOST_CHOICES)
    return InputError(f"unknown {what} {given!r:.200}; {hint}choose from: {choices}")


def join_at_most(texts: Iterable[str], most: int) -> str:
    """Join the first ``most`` texts with commas, and end with an ellipsis if there are more."""
    all_texts = list(texts)
    joined = ", ".join(all_texts[:most])
    return f"{joined}, …" if len(all_texts) > most else joined


def printable(text: str) -> str:
    """Return the text on one line, with newlines and other unprintable characters as escapes.

    The result is safe to print, since it holds nothing that a terminal would act on.
    """
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    """Return the text with its newlines kept, and other unprintable characters as escapes."""
    return "\n".join(map(printable, text.split("\n")))


def escape_direction_controls(text: str) -> str:
    """Return the text with Unicode's direction controls as escapes, so they reverse nothing."""
    return _DIRECTION_CONTROLS.sub(lambda match: printable(match[0]), text)


def checked_name(text: str) -> str:
    """Return a name that the user chose, or refuse it if it is blank, too long or unprintable."""
    unprintable = any(unicodedata.category(char) in _UNPRINTABLE_CATEGORIES for char in text)
    if not text.strip() or len(text) > 120 or unprintable or _DIRECTION_CONTROLS.search(text):
        raise InputError(f"a name is 1 to 120 printable characters, not {text!r:.130}")
    return text


def counted(number: int, noun: str, plural: str = "") -> str:
    """Return a number with its noun, such as "1 run" or "1,200 runs".

    ``plural`` is needed only for a noun whose plural is not made by adding "s".
    """
    if number != 1:
        noun = plural or f"{noun}s"
    return f"{number:,} {noun}"


def byte_size(count: float) -> str:
    """Return a number of bytes as text, such as "3.4 GB" or "250 MB"."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"


def duration(seconds: float) -> str:
    """Return a length of time in a unit that suits it, such as "45 s", "12 min" or "3.5 h"."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:,.1f} h"


@contextlib.contextmanager
def errors_about(subject: object) -> Iterator[None]:
    """Put ``subject`` and a colon before the message of any ``InputError`` raised in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from None


def explain(error: BaseException) -> str:
    """Return an exception's type and message, then the traceback's lines in the user's own code.

    The tracebacks of the exception's causes count too. Only the last five such lines are given.
    """
    causes = [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)
    user_lines = [line for cause in causes for line in _user_code_lines(cause)]
    return "\n".join([f"{type(error).__name__}: {error}", *user_lines[-_MOST_USER_FRAMES:]])


def _user_code_lines(error: BaseException) -> Iterator[str]:
    """Yield the place and source of each frame of a traceback that is in the user's own code."""
    for frame, line_number in traceback.walk_tb(error.__traceback__):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _LIBRARIES or package in sys.stdlib_module_names:
            continue
        file = frame.f_code.co_filename
        place = f"{Path(file).name}, line {line_number}, in {frame.f_code.co_name}"
        source = linecache.getline(file, line_number).strip()
        yield f"{_USER_FRAME_PREFIX}{place}: {source}"


def headline(cause: str) -> str:
    """Shorten the text of a failure to its first line and the lines about the user's own code.

    The latter are the lines that ``explain`` wrote. The full traceback is left out.
    """
    first_line, *other_lines = cause.splitlines() or [""]
    user_lines = [line for line in other_lines if line.startswith(_USER_FRAME_PREFIX)]
    return "\n".join([first_line, *user_lines])
