"""Limits on the size of files, and on how far a compressed one may expand.

A few compressed kilobytes can stand for more than any memory.
"""

from pathlib import Path

from fedsweep.errors import InputError

_ANY_FILE, _RATIO = 2**28, 100


def read_at_most(path: Path, most_bytes: int) -> bytes:
    """Return a file's content, or refuse a larger file without reading the rest of it."""
    with path.open("rb") as file:
        content = file.read(most_bytes + 1)
    if len(content) > most_bytes:
        limit = f"{most_bytes >> 20} MiB" if most_bytes >> 20 else f"{most_bytes >> 10} KiB"
        raise InputError(f"it is over {limit}, which is the limit for such a file")
    return content


def most_expanded(size: int) -> int:
    """The bytes that a file of this size may stand for."""
    return _ANY_FILE + _RATIO * size


def too_expanded(size: int, remedy: str, found: int | None = None) -> InputError:
    amount = "more than that" if found is None else f"{found / 2**20:,.0f} MiB"
    return InputError(
        f"a file of {size:,} bytes may expand to {most_expanded(size) // 2**20:,} MiB, and this "
        f"one expands to {amount}. If that is right, {remedy}"
    )


def check_expansion(expanded: int, size: int, remedy: str = "save it as CSV") -> None:
    if expanded > most_expanded(size):
        raise too_expanded(size, remedy, expanded)
