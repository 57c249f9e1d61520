"""A table's columns as features, without those that are ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fedsweep.errors import InputError
from fedsweep.tables.encoding import MAX_CATEGORIES, Column
from fedsweep.tables.ids import UNIQUE_TEXT, id_kind
from fedsweep.tables.kinds import FEW
from fedsweep.tables.table import Table

MAX_ENCODED_CELLS = 200_000_000


@dataclass(frozen=True)
class Features:
    """Some columns of a table. They are chosen on all its rows, and read on those that are kept."""

    names: list[str]
    categorical: list[str]
    ids: dict[str, str]
    """Those left out, and what each is."""

    @classmethod
    def of(
        cls, table: Table, names: Sequence[str], categorical: Sequence[str], keep: Sequence[str]
    ) -> "Features":
        forced = table.select(categorical)
        trusted = {*forced, *table.select(keep)}
        ids = {n: kind for n in names if n not in trusted and (kind := id_kind(table, n))}
        for name, kind in ids.items():
            left_out(table, name, kind)
        return cls([name for name in names if name not in ids], forced, ids)

    def read(self, table: Table) -> list[Column]:
        return [self._column(table, name) for name in self.names]

    def _column(self, table: Table, name: str) -> Column:
        forced = name in self.categorical
        series, kind = (table.categories(name), "categories") if forced else table.typed(name)
        column, values = Column.of(series), series.drop_nulls()
        if column.categories > min(MAX_CATEGORIES, max(FEW, len(series) / 2)):
            table.note(
                f"the column {name!r} is text with {column.categories:,} different values, such as "
                f"{values[0]!r:.40}. It is read as categories, of which at most {MAX_CATEGORIES} "
                "are used.",
                warn=True,
            )
        if values.is_empty():
            table.note(f"the column {name!r} has no values.", warn=True)
            kind = "empty"
        elif column.categories:
            kind = f"{values.n_unique():,} categories" if values.n_unique() > 1 else "one category"
        return replace(column, kind=kind, missing=series.null_count())


def left_out(table: Table, name: str, kind: str) -> None:
    """Say that a column is taken for this kind of id."""
    # Such as 120/80, or a date in a style that is not known.
    first = table.present(name).drop_nulls()[0]
    doubtful = kind == UNIQUE_TEXT and first[0].isdigit()
    fix = "write it as numbers" if doubtful else f"pass --keep-columns {name!r}"
    table.note(
        f"left out {name!r}, which looks like {kind}, such as {first!r:.40}; if it is data, {fix}.",
        warn=doubtful,
        changed=True,
    )


def check_width(columns: list[Column]) -> None:
    cells = sum(len(c.values) * (min(c.categories, MAX_CATEGORIES) or 1) for c in columns)
    if cells > MAX_ENCODED_CELLS:
        raise InputError(
            f"with categories as indicators the table has {cells:,} cells, and the limit is "
            f"{MAX_ENCODED_CELLS:,}; use fewer rows, or leave out columns with many categories"
        )
