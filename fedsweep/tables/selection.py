"""Naming columns: by name, position, range or pattern."""

import csv
import re
from collections.abc import Collection, Sequence

from fedsweep.errors import InputError, unknown


def split_list(text: str, whole: Collection[str] = ()) -> list[str]:
    """Comma-separated items; one that holds a comma is quoted, or is among ``whole``."""
    if text in whole:
        return [text]
    items = next(csv.reader([text.replace("\n", " ").replace("\r", " ")], skipinitialspace=True))
    return [item.strip() for item in items if item.strip()]


def one_column(given: str, names: Sequence[str]) -> str:
    """The column with this name, else in another letter case, else at this position from 1."""
    if (found := _find(given, names)) is None:
        raise unknown("column", given, names)
    return found


def select(given: Sequence[str], names: Sequence[str], spare: Collection[str] = ()) -> list[str]:
    """Expand names, positions, ranges (``age:chol``, ``3-7``) and patterns (``word_*``).

    A column's own name always wins. Patterns pass over the ``spare`` columns.
    """
    items = [item for text in given for item in split_list(text, names)]
    return list(dict.fromkeys(name for item in items for name in _expand(item, names, spare)))


def _find(given: str, names: Sequence[str]) -> str | None:
    if given in names:
        return given
    alike = [name for name in names if name.strip().casefold() == given.strip().casefold()]
    if len(alike) == 1:
        return alike[0]
    if re.fullmatch(r"\d{1,9}", given) and 1 <= int(given) <= len(names):
        return names[int(given) - 1]
    return None


def _expand(item: str, names: Sequence[str], spare: Collection[str]) -> Sequence[str]:
    if (found := _find(item, names)) is not None:
        return [found]
    if ends := re.fullmatch(r"(\d+)-(\d+)", item) or re.fullmatch(r"([^:]+):([^:]+)", item):
        first, last = (names.index(one_column(end, names)) for end in ends.groups())
        if first > last:
            raise InputError(f"the range {item!r} runs backwards")
        return names[first : last + 1]
    pattern = ".*".join(map(re.escape, item.split("*")))
    if matches := [name for name in names if name not in spare and re.fullmatch(pattern, name)]:
        return matches
    raise unknown("column", item, names)
