"""Which rows take part: those that are distinct and labelled."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from fedsweep.tables.table import Table

REPEATED = "repeating an earlier row"


def without_duplicates(tables: Sequence[Table], advise: bool = True) -> list[Table]:
    """Keep the first of rows that agree in every column, used or not, of files side by side."""
    columns = [table.comparable(name) for table in tables for name in table.raw.columns]
    frame = pl.DataFrame([column.alias(str(place)) for place, column in enumerate(columns)])
    first = frame.to_struct().is_first_distinct()
    more = " If equal rows are different people, pass --keep-duplicates." * advise
    tables[0].drop(~first, REPEATED, more, None if advise else False)
    return [table.keep(np.flatnonzero(first)) for table in tables]


def with_values(table: Table, column: pl.Series) -> Table:
    """Keep the rows where ``column`` is not missing."""
    table.drop(column.is_null(), f"with no {column.name!r}")
    return table.keep(np.flatnonzero(column.is_not_null()))
