"""This module matches up the column names and classes that clients have spelt in different ways."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import polars as pl

from fedsweep.errors import InputError
from fedsweep.tables.labels import NO, YES, canonical
from fedsweep.tables.notices import Log, quoted
from fedsweep.tables.options import Option
from fedsweep.tables.spelling import fold, name_key
from fedsweep.tables.table import Table


def with_common_names(tables: Sequence[Table]) -> tuple[list[Table], list[str]]:
    """Rename columns that differ only in case, spacing or punctuation to their first spelling.

    Returns the renamed tables, and the names of all their columns in order of appearance.
    """
    names: list[str] = []
    renamed = []
    for table in tables:
        unmatched = [name for name in names if name not in table.raw.columns]
        name_by_key = {name_key(name): name for name in unmatched}
        new_names = [name for name in table.raw.columns if name not in names]
        keys = list(map(name_key, new_names))
        renames = {
            name: name_by_key[key]
            for name, key in zip(new_names, keys, strict=True)
            if key in name_by_key and keys.count(key) == 1
        }
        if renames:
            table.note("renamed", pairs=[f"{old!r} as {new!r}" for old, new in renames.items()])
        names += [name for name in new_names if name not in renames]
        renamed.append(replace(table, raw=table.raw.rename(renames)))
    return renamed, names


def check_columns(tables: Sequence[Table], names: Sequence[str]) -> None:
    """Refuse the first table that lacks any of the columns ``names``."""
    for table in tables:
        lacking = [name for name in names if name not in table.raw.columns]
        if not lacking:
            continue
        other = next(holder for holder in tables if lacking[0] in holder.raw.columns)
        extra = [
            name for name in table.raw.columns if name in names and name not in other.raw.columns
        ]
        instead = f", and has {quoted(extra, 6)}, which that lacks" if extra else ""
        raise table.error(
            f"it lacks {quoted(lacking, 6)} of {other.name}{instead}. Name the columns "
            "alike, or leave them out with ",
            Option("ignore", repr(",".join([*lacking, *extra][:10]))),
        )


def spelling_keys(values: Sequence[str], keep_spelling: bool) -> list[str]:
    """Return a key for each value, which is equal for two spellings of one category.

    The keys ignore case, accents and spacing. With ``keep_spelling``, only whole numbers such as 1
    and 1.0 get the same key.
    """
    text = pl.Series(values, dtype=pl.String)
    if keep_spelling:
        return text.str.replace(r"^(-?\d+)[.,]0*$", "$1").to_list()
    return fold(canonical(text)).to_list()


def common_spellings(held: Sequence[Sequence[str]], keep_spelling: bool = False) -> dict[str, str]:
    """Map every value that any client has to the first spelling that means the same.

    ``held`` lists each client's distinct values. Where each client has at most one word for yes and
    one for no, and nothing else, those are matched too, such as Y with true. With
    ``keep_spelling``, only whole numbers such as 1 and 1.0 are matched.
    """
    keys_by_client = [
        dict(zip(values, spelling_keys(values, keep_spelling), strict=True)) for values in held
    ]
    binary = all(_is_yes_or_no(set(keys.values())) for keys in keys_by_client)
    first_by_meaning: dict[object, str] = {}
    spelling = {}
    for keys in keys_by_client:
        for value, key in keys.items():
            meaning = (key in YES) if binary and not keep_spelling else key
            spelling[value] = first_by_meaning.setdefault(meaning, value)
    return spelling


def _is_yes_or_no(keys: set[str]) -> bool:
    """Return whether a set has at most one word for yes, one for no, and nothing else."""
    return len(keys & YES) < 2 and len(keys & NO) < 2 and keys <= YES | NO


def as_spelt(given: str | bool, spelling: Mapping[str, str]) -> str | bool:
    """Return the common spelling of a class that a user has named in any client's spelling.

    ``spelling`` maps each client's spelling to the common one. A boolean or an unknown name is
    returned unchanged.
    """
    if isinstance(given, bool):
        return given
    by_key = dict(zip(spelling_keys(list(spelling), False), spelling.values(), strict=True))
    return spelling.get(given) or by_key.get(spelling_keys([given], False)[0], given)


def check_classes(
    held: Mapping[str, Sequence[str]], log: Log, strict: bool, advice: str = ""
) -> None:
    """Log a warning for each client that seems to name its classes differently from the rest.

    Such a client has a class that no other has, and lacks one that all the others have. ``held``
    maps each client's name to its classes. The cause may be label skew, or other words for the same
    classes. If ``strict``, what looks like the latter raises InputError, whose message ends with
    ``advice``.
    """
    for name, classes in held.items():
        others = [set(values) for other, values in held.items() if other != name]
        only = sorted(set(classes).difference(*others))
        lacking = sorted(set.intersection(*others) - set(classes)) if others else []
        if only and lacking:
            difference = (
                f"{name!r} has {quoted(only, 6)} where all others have {quoted(lacking, 6)}"
            )
            binary = max(map(len, held.values())) <= 2
            if strict and (
                binary or any(_may_be_same_class(a, b) for a in only[:50] for b in lacking[:50])
            ):
                raise InputError(f"the classes differ: {difference}. Write them alike{advice}")
            log.add("other classes", client=name, example=difference)


def _may_be_same_class(one: str, other: str) -> bool:
    """Return whether two classes may be the same: a number and a word, or nearly equal words."""
    first, second = (re.sub(r"[\d.,+-]", "", text).lower() for text in (one, other))
    if not (first and second):
        return first != second
    return first != second and difflib.SequenceMatcher(None, first, second).ratio() >= 0.8
