"""Which rows take part: those that are distinct, labelled, and in every party's file."""

from collections.abc import Sequence

import polars as pl

from fedsweep.errors import InputError
from fedsweep.tables.reader import Table


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def without_duplicates(table: Table, notes: list[str]) -> Table:
    """Keep the first of rows that agree in every column of the file, used or not."""
    trimmed = table.raw.with_columns(pl.selectors.string().str.strip_chars())
    first = trimmed.to_struct().is_first_distinct()
    if dropped := len(first) - first.sum():
        notes.append(f"{table.path.name}: dropped {_rows(int(dropped))} repeating an earlier row.")
    return table.keep(first.arg_true())


def with_values(table: Table, column: pl.Series, notes: list[str]) -> Table:
    """Keep the rows where ``column`` is not missing."""
    if column.has_nulls():
        notes.append(
            f"{table.path.name}: dropped {_rows(column.null_count())} with no {column.name!r}, "
            f"the first {table.place(column.is_null().arg_true()[0])}."
        )
    return table.keep(column.is_not_null().arg_true())


def joined(
    tables: Sequence[Table], ids: Sequence[str], warnings: list[str]
) -> tuple[list[Table], dict[str, int]]:
    """The rows whose id is in every table, in the first one's order; and how many each lost."""
    tables = [with_values(t, t.text(name), warnings) for t, name in zip(tables, ids, strict=True)]
    keys = [_keys(table, name) for table, name in zip(tables, ids, strict=True)]
    shared = keys[0]
    for table, key in zip(tables[1:], keys[1:], strict=True):
        matching = shared.filter(shared.is_in(key.implode()))
        if matching.is_empty():
            raise InputError(
                f"no id in {table.path} matches the other files': it has {key.head(3).to_list()} "
                f"where they have {shared.head(3).to_list()}; ids are compared as text"
            )
        shared = matching
    aligned, unmatched = [], {}
    for table, key in zip(tables, keys, strict=True):
        lost = key.filter(~key.is_in(shared.implode()))
        unmatched[str(table.path)] = len(lost)
        if len(lost):
            warnings.append(
                f"{table.path.name}: left out {len(lost):,} of {_rows(len(key))} whose id does not "
                f"match in every file, such as {', '.join(map(repr, lost.head(3)))}."
            )
        positions = shared.replace_strict(key, pl.int_range(len(key), eager=True))
        aligned.append(table.keep(positions))
    return aligned, unmatched


def _keys(table: Table, name: str) -> pl.Series:
    # A column of whole numbers with a gap in it comes out of pandas as 17.0.
    keys = table.text(name).str.replace(r"^(\d+)\.0$", "$1")
    if (repeated := keys.is_duplicated()).any():
        key = keys.filter(repeated)[0]
        first, second = (keys == key).arg_true()[:2]
        raise InputError(
            f"{table.path}: the id {key!r} is {table.place(first)} and again "
            f"{table.place(second)}; a join needs one row per id"
        )
    return keys
