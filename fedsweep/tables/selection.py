"""This module finds the columns that a user refers to by name, position, range or pattern."""

import csv
import re
from collections.abc import Collection, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator

from fedsweep.errors import InputError, unknown_name_error
from fedsweep.tables.spelling import name_key
from fedsweep.yamlfile import as_list


class UnknownColumn(InputError):
    """The error for a name, position or pattern that matches none of a table's columns."""

    def __init__(self, given: str, names: Sequence[str]) -> None:
        """Create the error for a column, ``given``, that is not among a table's column ``names``.

        The message suggests the most similar name, and ``given`` is kept as an attribute.
        """
        super().__init__(str(unknown_name_error("column", given, names)))
        self.given = given


def split_list(text: str, whole: Collection[str] = ()) -> list[str]:
    """Split text at its commas into a list of items, without surrounding spaces or empty items.

    An item that holds a comma must be quoted. Text that is among ``whole`` is not split at all.
    """
    if text in whole:
        return [text]
    items = next(csv.reader([text.replace("\n", " ").replace("\r", " ")], skipinitialspace=True))
    return [item.strip() for item in items if item.strip()]


def _parse_classes(given: Any) -> Any:
    """Convert a config setting that names classes to a list of those names.

    ``given`` is a list, or comma-separated text such as "a, b". Each item becomes text, except that
    True and False, which is how YAML reads yes and no, stay booleans.
    """
    items = split_list(given) if isinstance(given, str) else as_list(given)
    return [item if isinstance(item, bool) else str(item) for item in items]


Classes = Annotated[tuple[bool | str, ...], BeforeValidator(_parse_classes)]
"""Values of a label, as a list or between commas."""


def one_column(given: str, names: Sequence[str]) -> str:
    """Return the one of the column ``names`` that a user means by ``given``.

    That is an exact name, a position from 1, or a name in another case or spacing. Raises
    UnknownColumn if there is none.
    """
    name = _find_column(given, names)
    if name is None:
        raise UnknownColumn(given, names)
    return name


def select(given: Sequence[str], names: Sequence[str], spare: Collection[str] = ()) -> list[str]:
    """Return the columns among ``names`` that a user's selection ``given`` stands for, once each.

    It may have names, positions, ranges (``age:chol``, ``3-7``) and patterns (``word_*``). A
    column's own name always wins. Patterns never match the ``spare`` columns.
    """
    items = [item for text in given for item in split_list(text, names)]
    selected: list[str] = []
    for item in items:
        selected += _expand(item, names, spare)
    return list(dict.fromkeys(selected))


def _find_column(given: str, names: Sequence[str]) -> str | None:
    """Return the column with this name, position from 1, or nearly this name, or else None."""
    if given in names:
        return given
    if re.fullmatch(r"\d{1,9}", given) and 1 <= int(given) <= len(names):
        return names[int(given) - 1]
    if re.fullmatch(r"\d+-\d+", given):
        return None
    for key in str.casefold, name_key:
        alike = [name for name in names if key(name.strip()) == key(given.strip())]
        if len(alike) == 1:
            return alike[0]
    return None


def _expand(item: str, names: Sequence[str], spare: Collection[str]) -> Sequence[str]:
    """Return the columns among ``names`` that one ``item`` of a user's selection stands for.

    The item is a name, a position from 1, a range (``age:chol``, ``3-7``) or a pattern
    (``word_*``). A pattern never matches the columns in ``spare``. Raises UnknownColumn if nothing
    matches.
    """
    column = _find_column(item, names)
    if column is not None:
        return [column]
    ends = re.fullmatch(r"(\d+)-(\d+)", item) or re.fullmatch(r"([^:]+):([^:]+)", item)
    if ends:
        first, last = (names.index(one_column(end, names)) for end in ends.groups())
        if first > last:
            raise InputError(f"the range {item!r} runs backwards")
        return names[first : last + 1]
    pattern = ".*".join(map(re.escape, item.split("*")))
    for case in re.NOFLAG, re.IGNORECASE:
        matches = [
            name for name in names if name not in spare and re.fullmatch(pattern, name, case)
        ]
        if matches:
            return matches
    raise UnknownColumn(item, names)
