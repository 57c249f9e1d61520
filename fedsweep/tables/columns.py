"""A table's columns as features, with warnings about those that cannot be used as they are."""

from collections.abc import Collection, Sequence

from fedsweep.errors import InputError
from fedsweep.tables.encoding import MAX_CATEGORIES, Column
from fedsweep.tables.reader import Table

MAX_ENCODED_CELLS = 200_000_000


def read_columns(
    table: Table, names: Sequence[str], categorical: Collection[str], warnings: list[str]
) -> list[Column]:
    columns = []
    for name in names:
        series = table.categories(name) if name in categorical else table.column(name)
        columns.append(column := Column.of(series))
        if column.categories > min(MAX_CATEGORIES, max(20, len(series) / 2)):
            warnings.append(
                f"The column {name!r} is text with {column.categories:,} different values, such as "
                f"{series.drop_nulls()[0]!r:.40}. It is read as categories, of which at most "
                f"{MAX_CATEGORIES} are used."
            )
        elif series.null_count() == len(series):
            warnings.append(f"The column {name!r} has no values.")
    return columns


def check_width(columns: list[Column]) -> None:
    cells = sum(len(c.values) * (min(c.categories, MAX_CATEGORIES) or 1) for c in columns)
    if cells > MAX_ENCODED_CELLS:
        raise InputError(
            f"with categories as indicators the table has {cells:,} cells, and the limit is "
            f"{MAX_ENCODED_CELLS:,}; use fewer rows, or leave out columns with many categories"
        )
