"""The one error that means "fix the input", and help with wording it."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Input that fedsweep cannot use. The message names the cause; the command line exits 2."""


def unknown(what: str, given: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among ``known``, suggesting the nearest one."""
    names = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(given.lower(), names, n=1)
    hint = f"did you mean {names[nearest[0]]!r}? " if nearest else ""
    return InputError(f"unknown {what} {given!r}; {hint}choose from: {', '.join(names.values())}")
