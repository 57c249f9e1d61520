"""This module drops the rows that only repeat another."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from fedsweep.tables.copies import copied_rows, row_keys
from fedsweep.tables.ids import named_like_counter
from fedsweep.tables.options import Option
from fedsweep.tables.table import Table

_REPEATED = "repeating an earlier row"
_KEEP = Option("keep_duplicates")


def whole_row_hashes(tables: Sequence[Table]) -> np.ndarray:
    """Return a hash of each row over every column, used or not, of tables that lie side by side."""
    return row_keys([table.comparable(name) for table in tables for name in table.plain_columns])


def without_equal_rows(table: Table, what: str = "dropped") -> Table:
    """Return the table without each row that equals an earlier one, and log the dropped rows.

    ``what`` names the template of the logged message. With "dropped" it says how many rows were
    dropped and why. With "duplicates" it also names the option that would keep them.
    """
    is_repeat = ~pl.Series(whole_row_hashes([table])).is_first_distinct()
    return table.drop(is_repeat, _REPEATED, what, remedy=_KEEP)


def rows_without_copies(
    tables: Sequence[Table],
    features: Sequence[pl.Series],
    labels: np.ndarray,
    groups: np.ndarray | None = None,
) -> np.ndarray:
    """Return the positions of the rows that are not copies, and log the copies as dropped.

    A copy repeats an earlier row's features and label more often than chance explains. The
    ``tables`` have the same rows side by side, and ``groups`` gives each row's person, if known.
    """
    owners = np.zeros(len(labels), int) if tables[0].owners is None else tables[0].owners
    whole = row_keys([whole_row_hashes(tables), owners])
    copied = copied_rows(features, pl.Series(labels).cast(pl.Float64), owners, groups, whole)
    # Rows that are equal even in an id that tells all others apart are copies, however coarse.
    first = pl.Series(whole).is_first_distinct()
    if not first.all():
        for table in tables:
            for name in filter(named_like_counter, table.plain_columns):
                ids = table.comparable(name)
                if pl.Series(row_keys([ids, owners])).n_unique() == first.sum():
                    copied |= (~first & ids.is_not_null()).to_numpy()
    tables[0].drop(pl.Series(copied), _REPEATED, "copies", remedy=_KEEP)
    return np.flatnonzero(~copied)
