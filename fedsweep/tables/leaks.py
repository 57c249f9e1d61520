"""Two ways in which a model comes to know its test labels: a column holds them, or a row does.

Both show in how well rows that are neighbours in a column agree on the label, which needs no
model, takes any kind of column and label, and is not fooled by a column of unique values.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from fedsweep.seeds import generator
from fedsweep.tables.encoding import Column
from fedsweep.tables.groups import group_numbers
from fedsweep.tables.ids import named_like_id
from fedsweep.tables.labels import Labels
from fedsweep.tables.options import Option
from fedsweep.tables.table import Table

_FEWEST_ROWS, _MOST_ROWS = 30, 50_000
_GIVES_AWAY = {1: 0.97, 2: 0.85}
"""By the model's outputs, the agreement of a leak. Of two even classes, 0.85 is 96% right."""
_AMONG_MANY = 0.93


class _Agreement:
    """How well pairs of rows agree on the label: 0 by chance, and 1 if they never differ."""

    def __init__(self, labels: Labels) -> None:
        self.regression, self.values = labels.regression, labels.values
        if self.regression:
            self.values = pl.Series(labels.values).rank().to_numpy().astype(float)
            self.chance = 2 * self.values.var()
        else:
            self.chance = 1 - np.square(np.bincount(labels.values) / len(labels.values)).sum()

    def __call__(self, first: np.ndarray, second: np.ndarray) -> float:
        one, other = self.values[first], self.values[second]
        apart = np.square(one - other) if self.regression else one != other
        return float(1 - apart.mean() / self.chance) if len(first) else 0.0

    def error(self, pairs: int) -> float:
        """About the standard error for so many pairs that have nothing in common."""
        return float(np.sqrt(1 / max(pairs * (0.5 if self.regression else self.chance), 1e-9)))


def _in_order(column: Column, rows: np.ndarray) -> np.ndarray:
    """``rows`` by value. Categories have no order, and the file's could follow the label."""
    values = column.values[rows]
    if column.categories:
        values = generator("categories").permutation(column.categories)[values]
    return rows[np.argsort(values, kind="stable")]


def warn_of_leaks(
    tables: Sequence[Table],
    held: Sequence[tuple[Table, Sequence[Column]]],
    labels: Labels,
    groups: np.ndarray | None,
) -> None:
    """Warn of ``held`` columns that give the label away, and of undeclared groups of rows."""
    agreement, rows = _Agreement(labels), generator("neighbours").permutation(len(labels.values))
    if groups is None:
        groups = _suspected_groups(tables, labels.name, agreement, rows)
    if groups is not None:  # One person's rows agree anyway.
        rows = rows[np.sort(np.unique(groups[rows], return_index=True)[1])]
    rows, leak = rows[:_MOST_ROWS], _GIVES_AWAY.get(labels.outputs, _AMONG_MANY)
    if len(rows) < _FEWEST_ROWS or agreement.error(len(rows)) > 0.4:
        return
    for table, columns in held:
        for column in columns:
            order = _in_order(column, rows)
            if agreement(order[:-1], order[1:]) >= leak:
                table.note("leak", column=column.name, label=labels.name)


def _suspected_groups(
    tables: Sequence[Table], label: str, agreement: _Agreement, rows: np.ndarray
) -> np.ndarray | None:
    """Warn if some column's equal values look like one person's rows, and return those groups."""
    suspects = []
    for table in tables:
        for name in table.raw.columns:
            values, named = table.comparable(name), named_like_id(name)
            if values.dtype not in (pl.String, pl.Float64) or name == label:
                continue
            if within := _grouping(values, named, agreement, rows):
                suspects.append(((named, round(within, 1), values.dtype == pl.String), table, name))
    if not suspects:
        return None
    _, table, name = max(suspects, key=lambda suspect: suspect[0])
    groups = group_numbers(table, name)
    facts = {"column": name, "rows": len(groups), "count": int(groups.max()) + 1}
    tables[0].note("grouped", Option("group", repr(name)), **facts)
    return groups


def _grouping(values: pl.Series, named: bool, agreement: _Agreement, rows: np.ndarray) -> float:
    """The agreement of rows with equal values if it is high enough for groups, and else zero."""
    distinct = values.n_unique()
    if distinct < 10 or distinct > len(values) - 10 or (not named and len(values) > 30 * distinct):
        return 0.0
    rows = rows[values.is_not_null().to_numpy()[rows]]
    if not named and (values.drop_nulls().unique_counts() > len(rows) / 10).any():
        return 0.0
    column = Column.of(
        values if values.dtype.is_numeric() and not named else values.cast(pl.String)
    )
    order = _in_order(column, rows)
    first, second = order[:-1], order[1:]
    same = column.values[first] == column.values[second]
    within = agreement(first[same], second[same])
    excess = within - max(0, agreement(first[~same], second[~same]))
    least, sureness = (0.2, 2.5) if named else (0.7, 3.2)
    return within if excess >= max(least, sureness * agreement.error(same.sum())) else 0.0
