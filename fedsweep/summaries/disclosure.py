"""The rules that keep single rows from being read out of a summary.

This is disclosure control, and not differential privacy. See docs/partners.md.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedsweep.errors import counted
from fedsweep.summaries.features import Design, mean_of
from fedsweep.summaries.sums import Kind, Rows
from fedsweep.tables.table import Table

SMALL_GROUP = 10
"""Fewer people than this must not differ from all the others in a column."""
SMALL_CLASS, SMALL_CELL = 5, 3
"""The fewest people with one outcome, and in a cell of two indicators, unless there are none."""
FEWEST_ROWS, ROWS_A_FEATURE, MOST_LEVERAGE = 30, 3, 0.9


def fewest_rows(features: int) -> int:
    return max(FEWEST_ROWS, ROWS_A_FEATURE * features)


def class_of(labels: np.ndarray) -> np.ndarray:
    return labels.argmax(axis=1) if labels.shape[1] > 1 else labels[:, 0].astype(int)


def controlled(table: Table, rows: Rows, design: Design, kind: Kind) -> tuple[Rows, list[str], int]:
    """The rows as they may be summed, the columns that lost detail, and the features that vary.

    It refuses a table that is too small to hide its rows.
    """
    classes = None if kind == "amounts" else class_of(rows.labels)
    person = (
        np.arange(len(rows.labels)) if rows.groups is None else np.unique_inverse(rows.groups)[1]
    )
    visits = np.bincount(person)
    # Every count is of people, to whom each of their rows adds a part.
    people, weights = len(visits), (1 + 1e-6) / visits[person]
    _check_size(table, people, 0)
    if classes is not None:
        sizes = np.array([len(set(person[classes == own])) for own in np.unique(classes)])
        if len(sizes) < 2 or sizes.min() < SMALL_CLASS:
            found = (
                "everybody"
                if len(sizes) < 2
                else f"only {counted(sizes.min(), 'person', 'people')}"
            )
            raise table.error(
                f"one outcome has {found}, which a summary would expose. It needs two outcomes or "
                f"more, each in {SMALL_CLASS} people or more; remove the others, or merge classes"
            )
    cells, coarsened = [column.copy() for column in rows.cells], set()
    while exposed := next(_exposed(cells, classes, weights), None):
        column, marked = exposed
        _hide(cells[column], marked, weights)
        coarsened.add(design.variables[column].name)
    x = design.features(cells)
    x = x[:, np.ptp(x, axis=0) > 1e-12]
    _check_size(table, people, x.shape[1])
    x = np.c_[np.ones(len(x)), x, rows.labels]
    basis, lengths, _ = np.linalg.svd(x, full_matrices=False)
    basis = basis[:, lengths > 1e-9 * lengths[0]]
    together = sum(np.square(np.bincount(person, column)) for column in basis.T) / visits
    leverage = np.maximum(np.square(basis).sum(axis=1), together[person])
    if leverage.max() > MOST_LEVERAGE:
        raise table.error(
            f"the row {table.place(int(leverage.argmax()))} is so unlike the others that it could "
            "be read out of a summary; correct it or remove it"
        )
    return replace(rows, cells=cells), sorted(coarsened), x.shape[1] - 1 - rows.labels.shape[1]


def _check_size(table: Table, people: int, features: int) -> None:
    if people < (least := fewest_rows(features)):
        of = f" of {features:,} features" * bool(features)
        raise table.error(
            f"{people:,} people are too few to hide in a summary{of}, which needs {least:,}. Wait "
            "for more rows, or agree on fewer columns and levels"
        )


def _indicators(column: np.ndarray) -> Iterator[tuple[np.ndarray, bool]]:
    """The sets of rows that a column tells from the rest, and whether sums count them."""
    if column.dtype.kind == "i":
        levels, counts = np.unique(column, return_counts=True)
        # The commonest level goes last, since hiding it hides the whole column.
        for level in levels[np.argsort(counts, kind="stable")] if len(levels) > 1 else ():
            yield column == level, True
        return
    missing = np.isnan(column)
    if 0 < missing.sum() < len(column):
        yield missing, True
    values, counts = np.unique(column[~missing], return_counts=True)
    if len(values) > 1:
        yield ~missing & (column != values[counts.argmax()]), len(values) == 2


def _exposed(
    cells: list[np.ndarray], classes: np.ndarray | None, weights: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Each column with a set of its rows that sums would single out, the most telling first."""
    found = [(at, *each) for at, column in enumerate(cells) for each in _indicators(column)]
    for at, marked, counts in found:
        unlisted = cells[at].dtype.kind == "i" and cells[at][marked][0] < 0
        blank = np.isnan(cells[at])
        rest = ~marked & (blank[marked][0] | ~blank)  # Of those with a value, if these have one.
        if unlisted or min(weights @ marked, weights @ rest if counts else np.inf) < SMALL_GROUP:
            yield at, marked
    counting = sorted(
        ((at, marked) for at, marked, counts in found if counts),
        key=lambda f: min(f[1].sum(), (~f[1]).sum()),
    )
    for at, marked in counting:
        # Nearly all of a group having one outcome tells each member's.
        tallies = (
            []
            if classes is None
            else [np.bincount(classes[s], weights[s]) for s in (marked, ~marked)]
        )
        if any(tally.sum() - tally.max() < SMALL_CELL for tally in tallies):
            yield at, marked
    if counting:
        marks = np.array([marked for _, marked in counting], float)
        both, sizes = (marks * weights) @ marks.T, marks @ weights
        only = sizes - both
        corners = np.array([both, only, only.T, weights.sum() - sizes - only.T])
        for place in np.flatnonzero(((corners > 1e-4) & (corners < SMALL_CELL)).any(axis=(0, 2))):
            yield counting[place]


def _hide(column: np.ndarray, marked: np.ndarray, weights: np.ndarray) -> None:
    """Make these rows look like the commonest of the others, or the others like them."""
    if column.dtype.kind == "i":
        levels, counts = np.unique(column, return_counts=True)
        commonest = levels[np.where(levels < 0, 0, counts).argmax()]
        column[marked if column[marked][0] != commonest else slice(None)] = commonest
    elif np.isnan(column[marked][0]):
        values, counts = np.unique(column[~marked], return_counts=True)
        usual = values[counts.argmax()] if len(values) <= 2 else mean_of(column, 0)
        fill = weights @ ~marked >= SMALL_GROUP
        column[:] = np.where(marked, usual, column) if fill else np.nan
    else:
        column[marked] = column[~marked & ~np.isnan(column)][0]
