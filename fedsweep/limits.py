"""How far a compressed file may expand. A few kilobytes can stand for more than any memory."""

from fedsweep.errors import InputError

_ANY_FILE, _RATIO = 2**28, 100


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
