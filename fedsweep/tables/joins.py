"""This module joins several parties' files, so that their rows are the same people in one order."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import polars as pl

from fedsweep.errors import InputError, counted
from fedsweep.tables.options import Option
from fedsweep.tables.spelling import narrow
from fedsweep.tables.table import LARGE_LOSS, Table

Join = Literal["exact", "ignore-zeros", "ignore-case", "ignore-both", "row-order"]

UNMATCHED = "whose id does not match in every file"
_SEPARATOR = "\x1f"
"""Separates the parts of an id that is made of several columns."""


def _strip_leading_zeros(ids: pl.Series) -> pl.Series:
    """Remove the leading zeros from every run of digits, so that A007 becomes A7."""
    return ids.str.replace_all(r"(^|\D)0+(\d)", "${1}${2}")


_LOOSE_JOINS: dict[str, tuple[str, Callable[[pl.Series], pl.Series]]] = {
    "ignore-zeros": ("leading zeros", _strip_leading_zeros),
    "ignore-case": ("letter case", lambda ids: ids.str.to_lowercase()),
    "ignore-both": (
        "leading zeros and letter case",
        lambda ids: _strip_leading_zeros(ids).str.to_lowercase(),
    ),
}
"""For each loose join, what it ignores, and the function that removes that from the ids."""


def check_lengths(tables: Sequence[Table]) -> None:
    """Refuse tables with different numbers of rows, which cannot be joined by row order."""
    for table in tables[1:]:
        if len(table.raw) != len(tables[0].raw):
            raise InputError(
                f"a join by row order needs as many rows in every file, but {tables[0].path} has "
                f"{len(tables[0].raw):,} and {table.path} {len(table.raw):,}; an empty row is not "
                "counted, so write NA in it"
            )


def joined(
    tables: Sequence[Table], ids: Sequence[Sequence[str]], how: Join | None, min_matched: float
) -> list[Table]:
    """Return each table with only the rows whose id is in every table, in the first table's order.

    Args:
        ids: For each table, the columns that make up its id.
        how: Which differences between ids to ignore: "exact" for none, "ignore-zeros" for leading
            zeros, "ignore-case" or "ignore-both". With None, ids must be equal, and an InputError
            is raised if a looser match would find more.
        min_matched: A data check fails if less than this fraction of the first table is kept.
    """
    tables = list(tables)
    for place, names in enumerate(ids):
        for name in names:
            tables[place] = tables[place].with_values(tables[place].text(name))
    written = [_read_ids(table, names) for table, names in zip(tables, ids, strict=True)]
    keys = written
    if how in _LOOSE_JOINS:
        _, loosen = _LOOSE_JOINS[how]
        keys = [loosen(table_ids) for table_ids in written]
    for table, table_keys in zip(tables, keys, strict=True):
        _check_unique(table, table_keys)

    shared = _shared_ids(keys)
    if how is None and len(shared) < min(map(len, keys)):
        _check_looser(tables, keys, len(shared))
    _check_enough_matches(tables, keys, len(shared), min_matched)
    return [
        _keep_shared_rows(table, table_keys, table_ids, shared)
        for table, table_keys, table_ids in zip(tables, keys, written, strict=True)
    ]


def _check_enough_matches(
    tables: Sequence[Table], keys: list[pl.Series], matching: int, min_matched: float
) -> None:
    """Refuse a join that keeps no rows, or under ``min_matched`` of the first table's rows.

    ``keys`` has each table's ids, of which ``matching`` are in every table.
    """
    if not matching:
        culprit = next(k for k in range(1, len(keys)) if _shared_ids(keys[: k + 1]).is_empty())
        raise InputError(
            f"no id in {tables[culprit].path} matches the other files': it has "
            f"{_quote_ids(keys[culprit])} where they have "
            f"{_quote_ids(_shared_ids(keys[:culprit]))}; ids are compared as text"
        )
    fraction = matching / len(keys[0])
    if fraction < min_matched:
        remedy = Option("min_matched", math.floor(100 * fraction) / 100)
        tables[0].note("most unmatched", remedy, kept=matching, rows=len(keys[0]))
        tables[0].log.stop_if_in_doubt()


def _keep_shared_rows(
    table: Table, keys: pl.Series, written: pl.Series, shared: pl.Series
) -> Table:
    """Return the rows whose id is in ``shared``, in that order, and log the rest as dropped.

    ``shared`` holds the ids that every joined table has. ``keys`` has each row's id in the form
    that is compared, and ``written`` has the same ids in the form that messages show.
    """
    lost = ~keys.is_in(shared.implode())
    table.drop(
        lost,
        UNMATCHED,
        "many unmatched" if lost.sum() >= LARGE_LOSS * len(keys) else "unmatched",
        example=f"they include {_quote_ids(written.filter(lost))}",
        lost=lost.sum(),
        rows=len(keys),
        kept=len(shared),
        warn=True,
    )
    return table.keep(shared.replace_strict(keys, pl.Series(np.arange(len(keys)))))


def _read_ids(table: Table, names: Sequence[str]) -> pl.Series:
    """Return each row's id as one text, made from the columns ``names``."""
    # A column of whole numbers with a gap in it comes out of pandas as 17.0.
    parts = [
        narrow(table.text(name).str.normalize("NFC")).str.replace(r"^(\d+)\.0$", "$1")
        for name in names
    ]
    return pl.select(pl.concat_str(parts, separator=_SEPARATOR)).to_series()


def _shared_ids(keys: Sequence[pl.Series]) -> pl.Series:
    """Return the ids that are in every one of the series, in the order of the first."""
    shared = keys[0]
    for other in keys[1:]:
        shared = shared.filter(shared.is_in(other.implode()))
    return shared


def _quote_ids(keys: pl.Series, most: int = 3) -> str:
    """Quote the first few ids for a message."""
    return ", ".join(f"{key.replace(_SEPARATOR, ' / ')!r:.60}" for key in keys.head(most))


def _check_unique(table: Table, keys: pl.Series) -> None:
    """Refuse a table in which two rows have the same id. ``keys`` has each row's id."""
    repeated = keys.is_duplicated()
    if repeated.any():
        key = keys.filter(repeated)
        first, second = (keys == key[0]).arg_true()[:2]
        raise InputError(
            f"{table.path}: the id {_quote_ids(key, 1)} is {table.place(first)} and again "
            f"{table.place(second)}; a join needs one row per id, so list under `id` every column "
            "that tells rows apart"
        )


def _check_looser(tables: Sequence[Table], keys: list[pl.Series], matching: int) -> None:
    """Refuse an exact join if ignoring leading zeros or letter case would match more rows.

    ``keys`` has each table's ids, of which ``matching`` are in every table as they are written.
    """
    loosened = {}
    for join, (_, loosen) in _LOOSE_JOINS.items():
        loose_keys = [loosen(table_keys) for table_keys in keys]
        # Ids that would then repeat within a file show that the difference means something.
        if all(table_keys.is_unique().all() for table_keys in loose_keys):
            loosened[join] = loose_keys
    matches = {join: _shared_ids(loose_keys) for join, loose_keys in loosened.items()}
    how = max(matches, key=lambda join: len(matches[join]), default=None)
    if how is None or len(matches[how]) <= matching:
        return

    # As an example, find an id that only the looser join matches, as two files write it.
    difference, loosen = _LOOSE_JOINS[how]
    already_matched = matches[how].is_in(loosen(_shared_ids(keys)).implode())
    gained = matches[how].filter(~already_matched)[0]
    spelt = [
        exact.filter(loose == gained) for exact, loose in zip(keys, loosened[how], strict=True)
    ]
    other = next(k for k, spelling in enumerate(spelt) if spelling[0] != spelt[0][0])
    raise InputError(
        f"the ids differ in {difference}: {tables[0].path.name} has {_quote_ids(spelt[0])} where "
        f"{tables[other].path.name} has {_quote_ids(spelt[other])}. As written "
        f"{counted(matching, 'row')} would match, and {len(matches[how]):,} with --join {how}; if "
        "these are different ids, pass --join exact"
    )
