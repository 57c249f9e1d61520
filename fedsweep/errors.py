"""The one error that means "fix the input", and help with wording errors."""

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
_OWN_LINE = "  at "
_MOST_CHOICES = 40
_REVERSING = re.compile("[\u202a-\u202e\u2066-\u2069]")
"""Unicode's embeddings, overrides and isolates."""


class InputError(ValueError):
    """Input that fedsweep cannot use. The message names the cause; the command line exits 2."""


def unknown(what: str, given: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among ``known``, suggesting the nearest one."""
    names = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(given.lower(), names, n=1)
    hint = f"did you mean {names[nearest[0]]!r}? " if nearest else ""
    choices = some((printable(name[:120]) for name in names.values()), _MOST_CHOICES)
    return InputError(f"unknown {what} {given!r:.200}; {hint}choose from: {choices}")


def some(texts: Iterable[str], most: int) -> str:
    """The first few texts between commas, and an ellipsis if there are more."""
    every = list(texts)
    return ", ".join(every[:most]) + ", …" * (len(every) > most)


def printable(text: str) -> str:
    """The text on one line, with characters that a terminal would act on written as escapes."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def in_written_order(text: str) -> str:
    """The text, with the characters that would reverse what follows them written as escapes."""
    return _REVERSING.sub(lambda found: printable(found[0]), text)


def as_name(text: str) -> str:
    """Check a user's label for something."""
    controls = any(unicodedata.category(each) in ("Cc", "Cs", "Zl", "Zp") for each in text)
    if not text.strip() or len(text) > 120 or controls or _REVERSING.search(text):
        raise InputError(f"a name is 1 to 120 printable characters, not {text!r:.130}")
    return text


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


@contextlib.contextmanager
def about(subject: object) -> Iterator[None]:
    """Say what an ``InputError`` from inside is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from None


def explain(error: BaseException) -> str:
    """An exception, followed by the lines of the user's own code that it passed through."""
    lines, causes = [], [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)
    for frame, number in (at for each in causes for at in traceback.walk_tb(each.__traceback__)):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _LIBRARIES and package not in sys.stdlib_module_names:
            file, function = frame.f_code.co_filename, frame.f_code.co_name
            source = linecache.getline(file, number).strip()
            lines.append(f"{_OWN_LINE}{Path(file).name}, line {number}, in {function}: {source}")
    return "\n".join([f"{type(error).__name__}: {error}", *lines[-5:]])


def headline(cause: str) -> str:
    """A stored cause's first line, and the user's own lines from ``explain``."""
    first, *rest = cause.splitlines() or [""]
    return "\n".join([first, *(line for line in rest if line.startswith(_OWN_LINE))])
