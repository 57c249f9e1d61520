"""Naming columns: by name, position, range or pattern."""

import csv
import re
from collections.abc import Collection, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator

from fedsweep.errors import InputError, unknown
from fedsweep.tables.spelling import name_key
from fedsweep.yamlfile import listed


class UnknownColumn(InputError):
    def __init__(self, given: str, names: Sequence[str]) -> None:
        super().__init__(str(unknown("column", given, names)))
        self.given = given


def split_list(text: str, whole: Collection[str] = ()) -> list[str]:
    """Comma-separated items; one that holds a comma is quoted, or is among ``whole``."""
    if text in whole:
        return [text]
    items = next(csv.reader([text.replace("\n", " ").replace("\r", " ")], skipinitialspace=True))
    return [item.strip() for item in items if item.strip()]


def _classes(given: Any) -> Any:
    items = split_list(given) if isinstance(given, str) else listed(given)
    return [item if isinstance(item, bool) else str(item) for item in items]


Classes = Annotated[tuple[bool | str, ...], BeforeValidator(_classes)]
"""Values of a label, as a list or between commas."""


def one_column(given: str, names: Sequence[str]) -> str:
    """The column with this name, else in another case or spacing, else at this position from 1."""
    if (found := _find(given, names)) is None:
        raise UnknownColumn(given, names)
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
    if re.fullmatch(r"\d{1,9}", given) and 1 <= int(given) <= len(names):
        return names[int(given) - 1]
    if re.fullmatch(r"\d+-\d+", given):
        return None
    for key in str.casefold, name_key:
        if len(alike := [name for name in names if key(name.strip()) == key(given.strip())]) == 1:
            return alike[0]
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
    for case in re.NOFLAG, re.IGNORECASE:
        if matches := [n for n in names if n not in spare and re.fullmatch(pattern, n, case)]:
            return matches
    raise UnknownColumn(item, names)
