"""This module stacks several clients' tables, and perhaps a test table, into one.

Each file is typed on its own, so each may have its own delimiter, decimal mark and date order.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl

from fedsweep.errors import InputError, checked_name, errors_about
from fedsweep.tables.columns import note_id
from fedsweep.tables.ids import id_kind
from fedsweep.tables.labels import NO, YES, binary_labels, canonical, read_numeric_labels
from fedsweep.tables.matching import as_spelt, check_classes, common_spellings
from fedsweep.tables.options import Option
from fedsweep.tables.spelling import fold, in_natural_order
from fedsweep.tables.table import Table

TEST = -1
"""The client number that marks a row of the test table."""

_VOTERS = 8
"""The most files, and the most clients in each, that are asked whether a column is an id."""
_TypedPart = tuple[Table, pl.Series, str]
"""One file's table, its part of a column, and that part's kind in words."""


def owned_by_column(table: Table, by: str) -> tuple[list[str], Table]:
    """Assign each row to the client that the column ``by`` names.

    Returns the clients' names in natural order, and the table with its rows sorted by client. Rows
    that name no client are dropped.
    """
    text = table.categories(by, warn=True)
    if not text.count():
        raise table.error(f"the column {by!r} is empty, so it names no client")
    table = table.with_values(text)
    text = text.drop_nulls().str.replace(r"^(-?\d+)\.0+$", "$1")
    clients = sorted(text.unique(), key=in_natural_order)
    with errors_about(f"{table.path}: the column {by!r} names the clients"):
        clients = list(map(checked_name, clients))
    owners = text.cast(pl.Enum(clients)).to_physical().to_numpy().astype(int)
    return clients, replace(table, owners=owners).keep(owners.argsort(kind="stable"))


def is_id(tables: Sequence[Table], name: str) -> bool:
    """Return whether the column ``name`` is an id in the clients' tables, and log a note if it is.

    An id, such as a row counter or a patient number, is no use as a feature. Each client may number
    its rows afresh, so the largest clients are judged separately. The answer is that of the
    majority, in which each of them counts by its number of rows.
    """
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
    voter, kind = next((table, kind) for _, kind, table in votes if kind)
    note_id(voter, name, kind)
    return True


def stacked(
    tables: Sequence[Table],
    names: Sequence[str],
    categorical: Sequence[str],
    label: str,
    regression: bool,
) -> Table:
    """Stack the tables' labelled rows into one table, with the label and the features ``names``.

    Each feature is parsed as numbers or as categories, and those in ``categorical`` always as
    categories. The label is read as numbers if ``regression`` is true, and otherwise as text. All
    other columns are kept as text, since one may show which rows belong to the same person.
    """
    tables, labels = zip(
        *(_labelled_rows(table, label, regression) for table in tables), strict=True
    )
    columns = [pl.concat(labels)]
    columns += [_stack_column(tables, name, name in categorical) for name in names]
    all_names = dict.fromkeys(name for table in tables for name in table.plain_columns)
    for name in all_names:
        if name != label and name not in names:
            columns.append(pl.concat(_as_text(table, name) for table in tables))

    first_has_several_clients = np.ptp(tables[0].owners) > 0
    path = tables[0].path if first_has_several_clients else Path("the clients' files")
    lines = []
    for table in tables:
        # A row's place is then said as "on line 7 of hungary.csv".
        source = f" of {table.name}" if table.path != path else ""
        lines.append(table.lines.cast(pl.String) + source)
    owners = np.concatenate([table.owners for table in tables])
    raw = pl.DataFrame(columns)
    return replace(tables[0], path=path, raw=raw, lines=pl.concat(lines), owners=owners)


def _labelled_rows(table: Table, label: str, regression: bool) -> tuple[Table, pl.Series]:
    """Return a table's rows that have a label, and those labels as numbers or as text."""
    if regression:
        rows, labels = read_numeric_labels(table, label)
        return table.keep(rows), pl.Series(label, labels.values)
    text = table.categories(label, warn=True)
    if not text.count():
        raise table.error(f"the label {label!r} has no values")
    return table.with_values(text), text.drop_nulls()


def with_common_classes(
    table: Table, label: str, clients: Sequence[str], positive: Sequence[str | bool]
) -> tuple[Table, Sequence[str | bool]]:
    """Give each class of a stacked table's label one spelling, and check the clients' classes.

    Returns the table, and the ``positive`` classes in that spelling. If none are given and the
    clients have two classes, the default positive class is returned. A class that only the test
    table has is refused.
    """
    text = table.raw[label]
    keep_spelling = table.format.keep_spelling
    held = {
        owner: text.filter(table.owners == owner).unique(maintain_order=True).to_list()
        for owner in (*range(len(clients)), TEST)
        if owner in table.owners
    }
    spelling = common_spellings(list(held.values()), keep_spelling)
    changed = {
        old: new
        for old, new in spelling.items()
        if old.removesuffix(".0") != new.removesuffix(".0")
    }
    if changed:
        table.note_spellings(label, changed)
    text = text.replace(spelling)
    positive = [as_spelt(given, spelling) for given in positive]
    held = {owner: sorted({spelling[value] for value in values}) for owner, values in held.items()}

    training_labels = text.filter(table.owners != TEST)
    only_in_test = set(held.pop(TEST, ())) - set(training_labels.unique())
    if only_in_test:
        raise InputError(f"the test table has the class {min(only_in_test)!r}, which no client has")
    # Where the user has sorted every client's classes into two sides, their names do not matter.
    all_have_both_sides = all(
        set(classes) & set(positive) and set(classes) - set(positive) for classes in held.values()
    )
    if not all_have_both_sides:
        advice = f"; or if they do differ, pass {table.spell(Option('keep_spelling'))}"
        classes_by_client = {clients[owner]: classes for owner, classes in held.items()}
        check_classes(classes_by_client, table.log, not keep_spelling, advice)
    with errors_about(table.path):
        if not positive and training_labels.n_unique() == 2:
            positive = list(binary_labels(training_labels).positive)
    return replace(table, raw=table.raw.with_columns(text)), positive


def _as_text(table: Table, name: str) -> pl.Series:
    """Return the column ``name`` as text, normalised so that cells that mean the same are equal.

    The result is all nulls if the table lacks the column, or if it holds lists, bytes or the like.
    """
    if name not in table.plain_columns:
        return pl.Series(name, [None] * len(table.raw), pl.String)
    return table.comparable(name).cast(pl.String)


def _stack_column(tables: Sequence[Table], name: str, categorical: bool) -> pl.Series:
    """Read the column ``name`` from each table, and stack the parts as numbers or as categories.

    Categories get one spelling across the tables. Parts of different kinds or units are refused.
    """
    typed: list[_TypedPart] = []
    for table in tables:
        series, kind = (table.categories(name), "categories") if categorical else table.typed(name)
        typed.append((table, series, kind))
    filled = [(table, series, kind) for table, series, kind in typed if series.count()]
    for table, series, _ in typed:
        if filled and not series.count():
            table.note("empty", column=name)
    kinds = [kind for _, _, kind in filled]
    # One client may write yes and no where another writes 1 and 0.
    if len(set(kinds)) > 1 and all(_is_flag(series) for _, series, _ in filled):
        return _stack_column(tables, name, categorical=True)
    _check_kinds(name, filled)
    if not filled or kinds[0] != "categories":
        return pl.concat((series.cast(pl.Float64) for _, series, _ in typed), rechunk=True)
    held = [series.drop_nulls().unique(maintain_order=True).to_list() for _, series, _ in filled]
    spelling = common_spellings(held, tables[0].format.keep_spelling)
    return pl.concat(series.cast(pl.String) for _, series, _ in typed).replace(spelling)


def _is_flag(series: pl.Series) -> bool:
    """Return whether a column holds only yes and no, in words or as 1 and 0."""
    return set(canonical(series.drop_nulls().unique().cast(pl.String))) <= YES | NO


def _check_kinds(name: str, filled: Sequence[_TypedPart]) -> None:
    """Raise InputError if the column ``name`` has different types or units in different files.

    Examples are dates against numbers, and kg against lb. Numbers without a unit match any unit.
    For each file with values in the column, ``filled`` has its table, those values, and their type
    in words, such as "numbers in kg".
    """

    @cache
    def family_and_unit(kind: str) -> tuple[str, str]:
        """Split a kind such as "numbers in days" into its first word and its singular unit."""
        unit = fold(pl.Series([kind.partition(" in ")[2]]))[0]
        return re.split("[ ,]", kind)[0], re.sub(r"(?<=\w\w)(es|s|e)$", "", unit)

    if not filled:
        return
    # The first file that states a unit, if any does, is the one to compare the others with.
    ranked = sorted(filled, key=lambda part: not family_and_unit(part[2])[1])
    reference, _, usual_kind = ranked[0]
    usual_family, usual_unit = family_and_unit(usual_kind)
    for table, _, kind in ranked[1:]:
        family, unit = family_and_unit(kind)
        if family != usual_family or unit not in ("", usual_unit):
            here = table.present(name).drop_nulls()[0]
            there = reference.present(name).drop_nulls()[0]
            raise table.error(
                f"{name!r} holds {kind}, such as {here!r:.40}, but in {reference.name} "
                f"{usual_kind}, such as {there!r:.40}. Write them alike, or pass ",
                Option("ignore", repr(name)),
            )
