"""Columns and classes that several clients have each written their own way."""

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
    """The tables with each column named as in the first that has it, and all those names."""
    names: list[str] = []
    renamed = []
    for table in tables:
        free = [name for name in names if name not in table.raw.columns]
        usual = {name_key(name): name for name in free}
        own = [name for name in table.raw.columns if name not in names]
        keys = list(map(name_key, own))
        pairs = {
            name: usual[key]
            for name, key in zip(own, keys, strict=True)
            if key in usual and keys.count(key) == 1
        }
        if pairs:
            table.note("renamed", pairs=[f"{own!r} as {name!r}" for own, name in pairs.items()])
        names += [name for name in own if name not in pairs]
        renamed.append(replace(table, raw=table.raw.rename(pairs)))
    return renamed, names


def check_columns(tables: Sequence[Table], names: Sequence[str]) -> None:
    """Refuse a table that lacks any of these."""
    for table in tables:
        if lacking := [name for name in names if name not in table.raw.columns]:
            other = next(t for t in tables if lacking[0] in t.raw.columns)
            extra = [n for n in table.raw.columns if n in names and n not in other.raw.columns]
            instead = f", and has {quoted(extra, 6)}, which that lacks" if extra else ""
            raise table.error(
                f"it lacks {quoted(lacking, 6)} of {other.name}{instead}. Name the columns "
                "alike, or leave them out with ",
                Option("ignore", repr(",".join([*lacking, *extra][:10]))),
            )


def spelling_keys(values: Sequence[str], keep_spelling: bool) -> list[str]:
    """Return a key for each value, which is equal for two spellings of one category."""
    text = pl.Series(values, dtype=pl.String)
    if keep_spelling:
        return text.str.replace(r"^(-?\d+)[.,]0*$", "$1").to_list()
    return fold(canonical(text)).to_list()


def one_spelling(held: Sequence[Sequence[str]], keep_spelling: bool = False) -> dict[str, str]:
    """Each of the values that clients hold, with the first that means the same.

    Where each has at most one word for yes and one for no, and nothing else, those are matched too.
    """
    keyed = [
        dict(zip(values, spelling_keys(values, keep_spelling), strict=True)) for values in held
    ]
    distinct = [set(own.values()) for own in keyed]
    binary = all(len(k & YES) < 2 and len(k & NO) < 2 and k <= YES | NO for k in distinct)
    first: dict[object, str] = {}
    return {
        value: first.setdefault(key in YES if binary and not keep_spelling else key, value)
        for own in keyed
        for value, key in own.items()
    }


def as_spelt(given: str | bool, spelling: Mapping[str, str]) -> str | bool:
    """A class that a user names as any one client writes it."""
    if isinstance(given, bool):
        return given
    by_key = dict(zip(spelling_keys(list(spelling), False), spelling.values(), strict=True))
    return spelling.get(given) or by_key.get(spelling_keys([given], False)[0], given)


def check_classes(
    held: Mapping[str, Sequence[str]], log: Log, strict: bool, advice: str = ""
) -> None:
    """Warn of a client with classes that nobody else has, in place of some that all others have.

    That may be skew, or other words for the same classes. If ``strict``, the latter is refused.
    """
    for name, own in held.items():
        others = [set(values) for other, values in held.items() if other != name]
        only = sorted(set(own).difference(*others))
        lacking = sorted(set.intersection(*others) - set(own)) if others else []
        if only and lacking:
            found = f"{name!r} has {quoted(only, 6)} where all others have {quoted(lacking, 6)}"
            binary = max(map(len, held.values())) <= 2
            if strict and (binary or any(_alike(a, b) for a in only[:50] for b in lacking[:50])):
                raise InputError(f"the classes differ: {found}. Write them alike{advice}")
            log.add("other classes", client=name, example=found)


def _alike(one: str, other: str) -> bool:
    """A number beside a word, or two words that differ by a slip."""
    first, second = (re.sub(r"[\d.,+-]", "", text).lower() for text in (one, other))
    if not (first and second):
        return first != second
    return first != second and difflib.SequenceMatcher(None, first, second).ratio() >= 0.8
