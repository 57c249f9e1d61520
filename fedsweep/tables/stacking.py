"""Stacking several clients' tables, and perhaps a test table, into one.

Each file is typed on its own, so each may have its own delimiter, decimal mark and date order.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl

from fedsweep.errors import InputError, about, as_name
from fedsweep.tables.columns import note_id
from fedsweep.tables.ids import id_kind
from fedsweep.tables.labels import NO, YES, binary_labels, canonical, read_amounts
from fedsweep.tables.matching import as_spelt, check_classes, one_spelling
from fedsweep.tables.options import Option
from fedsweep.tables.spelling import fold, in_natural_order
from fedsweep.tables.table import Table

TEST = -1
"""The owner of a row of the test table."""

_VOTERS = 8
_Typed = tuple[Table, pl.Series, str]
"""One file's part of a column, and its kind."""


def owned_by_column(table: Table, by: str) -> tuple[list[str], Table]:
    """The clients that a column names, and the table with its rows in their order."""
    text = table.categories(by, warn=True)
    if not text.count():
        raise table.error(f"the column {by!r} is empty, so it names no client")
    table = table.with_values(text)
    text = text.drop_nulls().str.replace(r"^(-?\d+)\.0+$", "$1")
    clients = sorted(text.unique(), key=in_natural_order)
    with about(f"{table.path}: the column {by!r} names the clients"):
        clients = list(map(as_name, clients))
    owners = text.cast(pl.Enum(clients)).to_physical().to_numpy().astype(int)
    return clients, replace(table, owners=owners).keep(owners.argsort(kind="stable"))


def is_id(tables: Sequence[Table], name: str) -> bool:
    """Each client numbers its rows afresh, so the largest vote, each with its number of rows."""
    votes: list[tuple[int, str | None, Table]] = []
    holding = (table for table in tables if name in table.raw.columns)
    for whole in sorted(holding, key=lambda table: -len(table.raw))[:_VOTERS]:
        column = replace(whole, raw=whole.raw.select(name), header=whole.raw.columns[0] == name)
        sizes = np.bincount(whole.owners)
        for owner in np.argsort(-sizes)[: min(_VOTERS, np.count_nonzero(sizes))]:
            table = column.keep(np.flatnonzero(whole.owners == owner))
            votes.append((len(table.raw), id_kind(table, name), table))
    if sum(rows if kind else -rows for rows, kind, _ in votes) <= 0:
        return False
    note_id(*next((table, name, kind) for _, kind, table in votes if kind))
    return True


def stacked(
    tables: Sequence[Table],
    names: Sequence[str],
    categorical: Sequence[str],
    label: str,
    regression: bool,
) -> Table:
    """One table of the rows that have a label, with the label and the columns ``names``.

    The other columns are there as text, in which to look for groups.
    """
    tables, labels = zip(*(_labelled(table, label, regression) for table in tables), strict=True)
    columns = [pl.concat(labels), *(_column(tables, name, name in categorical) for name in names)]
    others = dict.fromkeys(name for table in tables for name in table.plain_columns)
    for name in (name for name in others if name not in (label, *names)):
        columns.append(pl.concat(_as_text(table, name) for table in tables))
    path = tables[0].path if np.ptp(tables[0].owners) else Path("the clients' files")
    # A row's place is then said as "on line 7 of hungary.csv".
    lines = [t.lines.cast(pl.String) + f" of {t.name}" * (t.path != path) for t in tables]
    owners = np.concatenate([table.owners for table in tables])
    raw = pl.DataFrame(columns)
    return replace(tables[0], path=path, raw=raw, lines=pl.concat(lines), owners=owners)


def _labelled(table: Table, label: str, regression: bool) -> tuple[Table, pl.Series]:
    if regression:
        rows, labels = read_amounts(table, label)
        return table.keep(rows), pl.Series(label, labels.values)
    text = table.categories(label, warn=True)
    if not text.count():
        raise table.error(f"the label {label!r} has no values")
    return table.with_values(text), text.drop_nulls()


def with_common_classes(
    table: Table, label: str, clients: Sequence[str], positive: Sequence[str | bool]
) -> tuple[Table, Sequence[str | bool]]:
    """A stacked table in which all clients spell each class alike, and its positive classes."""
    text, keep = table.raw[label], table.format.keep_spelling
    held = {
        owner: text.filter(table.owners == owner).unique(maintain_order=True).to_list()
        for owner in (*range(len(clients)), TEST)
        if owner in table.owners
    }
    spelling = one_spelling(list(held.values()), keep)
    if changed := {
        a: b for a, b in spelling.items() if a.removesuffix(".0") != b.removesuffix(".0")
    }:
        table.note_spellings(label, changed)
    text, positive = text.replace(spelling), [as_spelt(given, spelling) for given in positive]
    held = {owner: sorted({spelling[value] for value in own}) for owner, own in held.items()}
    trained = text.filter(table.owners != TEST)
    if strange := set(held.pop(TEST, ())) - set(trained.unique()):
        raise InputError(f"the test table has the class {min(strange)!r}, which no client has")
    # Where the user has sorted every client's classes into two sides, their names do not matter.
    if not all(set(own) & set(positive) and set(own) - set(positive) for own in held.values()):
        advice = f"; or if they do differ, pass {table.spell(Option('keep_spelling'))}"
        check_classes({clients[k]: own for k, own in held.items()}, table.log, not keep, advice)
    with about(table.path):
        if not positive and trained.n_unique() == 2:
            positive = list(binary_labels(trained).positive)
    return replace(table, raw=table.raw.with_columns(text)), positive


def _as_text(table: Table, name: str) -> pl.Series:
    if name not in table.plain_columns:
        return pl.Series(name, [None] * len(table.raw), pl.String)
    return table.comparable(name).cast(pl.String)


def _column(tables: Sequence[Table], name: str, categorical: bool) -> pl.Series:
    typed = [
        (t, *((t.categories(name), "categories") if categorical else t.typed(name))) for t in tables
    ]
    filled = [(table, series, kind) for table, series, kind in typed if series.count()]
    for table, series, _ in typed:
        if filled and not series.count():
            table.note("empty", column=name)
    if len({kind for _, _, kind in filled}) > 1 and all(_is_flag(s) for _, s, _ in filled):
        return _column(tables, name, categorical=True)
    _check_kinds(name, filled)
    if not filled or filled[0][2] != "categories":
        return pl.concat((series.cast(pl.Float64) for _, series, _ in typed), rechunk=True)
    held = [series.drop_nulls().unique(maintain_order=True).to_list() for _, series, _ in filled]
    spelling = one_spelling(held, tables[0].format.keep_spelling)
    return pl.concat(series.cast(pl.String) for _, series, _ in typed).replace(spelling)


def _is_flag(series: pl.Series) -> bool:
    """Whether it holds only yes and no, in words or as 1 and 0."""
    return set(canonical(series.drop_nulls().unique().cast(pl.String))) <= YES | NO


def _check_kinds(name: str, filled: Sequence[_Typed]) -> None:
    """Refuse a column whose kind or unit differs between files. Bare numbers match any unit."""

    @cache
    def meaning(kind: str) -> tuple[str, str]:
        unit = fold(pl.Series([kind.partition(" in ")[2]]))[0]
        return re.split("[ ,]", kind)[0], re.sub(r"(?<=\w\w)(es|s|e)$", "", unit)

    ranked = sorted(filled, key=lambda found: not meaning(found[2])[1])
    for table, _, kind in ranked[1:]:
        (other, _, usual), (family, unit) = ranked[0], meaning(kind)
        if family != meaning(usual)[0] or unit not in ("", meaning(usual)[1]):
            here, there = (t.present(name).drop_nulls()[0] for t in (table, other))
            raise table.error(
                f"{name!r} holds {kind}, such as {here!r:.40}, but in {other.name} {usual}, "
                f"such as {there!r:.40}. Write them alike, or pass ",
                Option("ignore", repr(name)),
            )
