"""A table's columns as features, without those that are ids."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from fedsweep.errors import InputError
from fedsweep.tables.encoding import MAX_CATEGORIES, Column
from fedsweep.tables.ids import UNIQUE_TEXT, id_kind
from fedsweep.tables.kinds import FEW
from fedsweep.tables.options import Option
from fedsweep.tables.table import Table

MAX_ENCODED_CELLS = 200_000_000


@dataclass(frozen=True)
class Features:
    """One holder's columns. They are chosen on all the rows, and read on the rows that are kept."""

    names: list[str]
    categorical: list[str]
    ids: dict[str, str] = field(default_factory=dict)
    """The columns that were left out, and what kind of id each is."""
    file: int = 0
    """Which of the joined tables has these columns."""

    @classmethod
    def of(
        cls, table: Table, names: Sequence[str], categorical: Sequence[str], keep: Sequence[str]
    ) -> "Features":
        forced = table.select(categorical)
        trusted = {*forced, *table.select(keep)}
        ids = {n: kind for n in names if n not in trusted and (kind := id_kind(table, n))}
        for name, kind in ids.items():
            note_id(table, name, kind)
        return cls([name for name in names if name not in ids], forced, ids)

    def read(self, table: Table) -> list[Column]:
        return [self._column(table, name) for name in self.names]

    def _column(self, table: Table, name: str) -> Column:
        forced = name in self.categorical
        series, kind = (table.categories(name), "categories") if forced else table.typed(name)
        column, values = Column.of(series), series.drop_nulls()
        if column.categories > min(MAX_CATEGORIES, max(FEW, len(series) / 2)):
            facts = {"count": column.categories, "most": MAX_CATEGORIES}
            table.note(
                "many categories", None, column=name, example=f"one is {values[0]!r:.40}", **facts
            )
        if values.is_empty():
            table.note("empty", column=name)
            kind = "empty"
        elif column.categories:
            kind = f"{values.n_unique():,} categories" if values.n_unique() > 1 else "one category"
        return replace(column, kind=kind, missing=series.null_count())


def note_id(table: Table, name: str, kind: str) -> None:
    """Say that a column is left out as this kind of id."""
    first = table.present(name).drop_nulls()[0]
    # Text that starts with a digit may be data, such as 120/80 or a date in an unknown style.
    what = "unread" if kind == UNIQUE_TEXT and first[0].isdigit() else "id"
    remedy = Option("keep_columns", repr(name))
    table.note(what, remedy, column=name, kind=kind, example=f"one cell is {first!r:.40}")


def check_width(columns: list[Column]) -> None:
    cells = sum(len(c.values) * (min(c.categories, MAX_CATEGORIES) or 1) for c in columns)
    if cells > MAX_ENCODED_CELLS:
        raise InputError(
            f"with categories as indicators the table has {cells:,} cells, and the limit is "
            f"{MAX_ENCODED_CELLS:,}; use fewer rows, or leave out columns with many categories"
        )
