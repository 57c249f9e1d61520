"""Limits on the size of files, and on how far a compressed file may expand.

A few compressed kilobytes can expand to more than any machine's memory.
"""

from pathlib import Path

from fedsweep.errors import InputError

_BASE_ALLOWANCE_BYTES = 2**28
"""Any compressed file may expand to this size, however small it is."""
_MOST_EXPANSION_RATIO = 100
"""Beyond the base allowance, each compressed byte may expand to this many."""


def read_at_most(path: Path, most_bytes: int) -> bytes:
    """Return a file's content, or refuse a file over ``most_bytes`` without reading the rest."""
    with path.open("rb") as file:
        content = file.read(most_bytes + 1)
    if len(content) > most_bytes:
        mebibytes = most_bytes // 2**20
        limit = f"{mebibytes} MiB" if mebibytes else f"{most_bytes // 2**10} KiB"
        raise InputError(f"it is over {limit}, which is the limit for such a file")
    return content


def most_expanded(size: int) -> int:
    """Return the most bytes that a compressed file of ``size`` bytes is allowed to expand to."""
    return _BASE_ALLOWANCE_BYTES + _MOST_EXPANSION_RATIO * size


def too_expanded(size: int, remedy: str, found: int | None = None) -> InputError:
    """Return the error for a compressed file of ``size`` bytes that expands past the limit.

    ``remedy`` tells the user what to do, and ``found`` is the expanded size in bytes, if known.
    """
    expanded = "more than that" if found is None else f"{found / 2**20:,.0f} MiB"
    return InputError(
        f"a file of {size:,} bytes may expand to {most_expanded(size) // 2**20:,} MiB, and this "
        f"one expands to {expanded}. If that is right, {remedy}"
    )


def check_expansion(expanded: int, size: int, remedy: str = "save it as CSV") -> None:
    """Refuse a compressed file of ``size`` bytes if its ``expanded`` bytes are past the limit."""
    if expanded > most_expanded(size):
        raise too_expanded(size, remedy, expanded)
