"""Checks of a partner's rows as a whole, which are made before any privacy is spent on them.

A check that fails is logged, and stops the command. None of them changes a row.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from fedsweep.clients.sums import Rows
from fedsweep.partners.summaries.dictionary import Dictionary
from fedsweep.partners.summaries.people import likely_id_columns, people_by_value
from fedsweep.tables.agreement import one_row_per_unit
from fedsweep.tables.copies import row_keys
from fedsweep.tables.encoding import Column
from fedsweep.tables.labels import Labels
from fedsweep.tables.leaks import check_leaks
from fedsweep.tables.notices import Log
from fedsweep.tables.options import Option
from fedsweep.tables.people import suspected_id_column
from fedsweep.tables.repeats import rows_without_copies, whole_row_hashes
from fedsweep.tables.scales import OTHER_UNIT, typical_size
from fedsweep.tables.table import Table

_FAR_FROM_CENTRE = 2.5
"""A column whose median lies so many scales from the dictionary's centre may be in another unit."""
_ROWS_PER_COINCIDENCE = 500
"""Real tables hold an unexplained pair of equal rows about this often."""


def check_rows(
    table: Table,
    rows: Rows,
    dictionary: Dictionary,
    id_columns: Sequence[str],
    keep_duplicates: bool,
) -> None:
    """Check a partner's rows for whatever would weaken their privacy or distort the payout.

    The checks look for one person listed as several, copied rows (unless ``keep_duplicates``),
    columns that give the label away, and units unlike those of the ``dictionary``, the agreed
    column definitions. Failures go to the table's log, so that the caller can stop. ``rows`` are
    the parsed rows of ``table``, and ``id_columns`` are the columns by which their people were
    identified.
    """
    outcome = dictionary.outcome
    persons = rows.persons
    columns = list(map(Column, dictionary.names, rows.cells))
    if outcome.levels:
        classes = rows.labels.argmax(axis=1) if outcome.outputs > 1 else rows.labels[:, 0]
        labels = Labels(outcome.column, classes.astype(int))
    else:
        labels = Labels(outcome.column, outcome.in_own_unit(rows.labels[:, 0]), regression=True)

    candidates = dict.fromkeys([*likely_id_columns(table), *dictionary.person_columns])
    other_ids = [
        name for name in candidates if name in table.raw.columns and name not in id_columns
    ]
    _doubt_split_people(table, other_ids, columns, labels, persons)
    if not keep_duplicates:
        _doubt_pasted_rows(table, rows, labels, persons)
    # Rows that are equal throughout agree on the label, whatever the columns are.
    units = persons if persons.max() + 1 < len(persons) else whole_row_hashes([table])
    check_leaks([(table, column) for column in columns], labels, units)
    if dictionary.privacy:  # Exact sums are compared with each other's, at the payer.
        for column in (*columns, Column(outcome.column, labels.values)):
            _doubt_unit(table, column, dictionary)
        _doubt_unit_of_time(table, rows, dictionary)


def _doubt_split_people(
    table: Table,
    other_ids: Sequence[str],
    columns: list[Column],
    labels: Labels,
    persons: np.ndarray,
) -> None:
    """Log a failed check for any column which shows that one person would count as several.

    ``persons`` has each row's person as a number. ``other_ids`` are columns that may identify
    people, but were not used for that: one fails if a value of it is shared by several people. If
    each row is its own person, the feature ``columns`` and ``labels`` are also searched for an
    unnoticed id.
    """
    suspects = [
        name
        for name in other_ids
        if (people_by_value(table.present(name), persons)["people"] > 1).any()
    ]
    if not suspects and persons.max() + 1 == len(persons):
        rows = one_row_per_unit(whole_row_hashes([table]))
        if found := suspected_id_column([table], columns, labels, rows):
            suspects = [found[1]]
    for name in suspects:
        table.doubt("one person as several", name, group=table.spell(Option("group", repr(name))))


def _doubt_pasted_rows(table: Table, rows: Rows, labels: Labels, persons: np.ndarray) -> None:
    """Log a failed check if rows repeat another person's more often than chance explains.

    ``rows`` and ``labels`` are parsed from ``table``, and ``persons`` has each row's person as a
    number. A few equal pairs get only a note in the table's log. A person's repeats of their own
    row do no harm, since all their rows count as one.
    """
    cells = [*rows.cells] if rows.times is None else [*rows.cells, rows.times]
    keys = row_keys([*cells, labels.values])
    own = np.flatnonzero(pl.Series(row_keys([keys, persons])).is_first_distinct())
    features = [pl.Series(column[own], nan_to_null=True) for column in cells]
    groups = persons[own] if persons.max() + 1 < len(own) else None
    unlogged = replace(table.keep(own), log=Log())  # It would log the copies as dropped.
    copies = np.delete(own, rows_without_copies([unlogged], features, labels.values[own], groups))
    if not len(copies):
        if equal := len(own) - len(np.unique(keys)):
            table.note("equal rows", rows=equal)
        return
    only_pairs = len(np.unique(keys[copies])) == len(copies)
    is_coincidence = only_pairs and len(copies) <= max(1, len(keys) / _ROWS_PER_COINCIDENCE)
    table.note(
        "possible copies" if is_coincidence else "pasted rows",
        Option("keep_duplicates"),
        rows=len(copies),
        example=f"the first is {table.place(int(copies[0]))}",
    )


def _doubt_unit(table: Table, column: Column, dictionary: Dictionary) -> None:
    """Log a failed check if a numeric column seems to be in another unit than was agreed.

    That is so if its median is a multiple or a fraction of the typical value in ``dictionary``, the
    partners' agreed column definitions, and lies at least 2.5 agreed spreads from it.
    """
    entry = dictionary.columns.get(column.name, dictionary.outcome)
    if not (entry.centre and entry.scale and entry.centre > 0):
        return
    found = typical_size(column.values[~np.isnan(column.values)])
    if found is None or found.signed:
        return
    ratio = max(found.median / entry.centre, entry.centre / found.median)
    if ratio >= OTHER_UNIT and abs(found.median - entry.centre) >= _FAR_FROM_CENTRE * entry.scale:
        example = f"its median is {found.median:.4g}, and the dictionary's centre {entry.centre:g}"
        table.doubt("unlike dictionary", column.name, example=example)


def _doubt_unit_of_time(table: Table, rows: Rows, dictionary: Dictionary) -> None:
    """Log a failed check if the times to an event seem to be in another unit than was agreed.

    ``dictionary`` holds the intervals into which the partners agreed to divide time. The check
    fails if the times lie mostly beyond the last interval, or all within the first of several.
    """
    time, ends = dictionary.outcome.time, dictionary.outcome.intervals
    if rows.times is None or not (time and ends):
        return
    median = np.median(rows.times)
    if median > ends[-1] or (len(ends) > 1 and rows.times.max() < ends[0]):
        example = (
            f"its median is {median:.4g}, and the intervals end at {ends[0]:g} to {ends[-1]:g}"
        )
        table.doubt("unlike dictionary", time, example=example)
