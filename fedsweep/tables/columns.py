"""This module chooses which of a table's columns are features, leaving out ids, and reads them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from fedsweep.errors import InputError
from fedsweep.tables.codes import without_codes
from fedsweep.tables.encoding import MAX_CATEGORIES, Column
from fedsweep.tables.ids import COUNTER, UNIQUE_TEXT, id_kind, named_like_counter
from fedsweep.tables.kinds import FEW
from fedsweep.tables.labels import Labels
from fedsweep.tables.options import Option
from fedsweep.tables.table import Table

MAX_ENCODED_CELLS = 200_000_000


@dataclass(frozen=True)
class Features:
    """The names of the feature columns of one table or party, and which of them are categorical.

    The columns are chosen by looking at all the rows, and later read from the rows that are kept.
    """

    names: list[str]
    categorical: list[str]
    ids: dict[str, str] = field(default_factory=dict)
    """The columns that were left out, and what kind of id each is."""
    file: int = 0
    """Which of the joined tables has these columns."""

    @classmethod
    def of(
        cls,
        table: Table,
        names: Sequence[str],
        categorical: Sequence[str],
        keep: Sequence[str],
        named: Sequence[str] | None = None,
    ) -> "Features":
        """Return the features among the columns ``names``, leaving out and logging any ids.

        Args:
            categorical: Columns that the user wants read as categories. They are never ids.
            keep: Columns that the user wants used as they are. They are never ids either.
            named: The columns that a party of a vertical federation listed one by one, or None if
                no party is paid for these columns. If it is given, a column that looks like an id
                but could be real data fails a data check, and is not just noted.
        """
        forced = table.select(categorical)
        table.log.vouched.update(table.select(keep))
        trusted = {*forced, *table.log.vouched}
        kinds = {name: id_kind(table, name) for name in names if name not in trusted}
        ids = {name: kind for name, kind in kinds.items() if kind}
        for name, kind in ids.items():
            if named is not None and _may_be_data(table, name, kind, name in named):
                what = "counter or rank" if kind == COUNTER else "id or text"
                table.doubt(what, name, example=_example_cell(table, name))
            else:
                note_id(table, name, kind)
        return cls([name for name in names if name not in ids], forced, ids)

    def without(self, file: int, name: str) -> "Features":
        """Return a copy of this set of feature columns without the column ``name``.

        This removes a column that has turned out to be an id. ``file`` is the position of that
        column's table among the input tables. If these features come from another table, they are
        returned unchanged.
        """
        if file != self.file or name not in self.names:
            return self
        return replace(self, names=[other for other in self.names if other != name])

    def read(self, table: Table, labels: Labels) -> list[Column]:
        """Parse each of these feature columns from ``table``, and return them in order.

        Each is parsed as numbers or as categories. A zero or negative number that can only mean
        "unknown", such as a blood pressure of 0, becomes a missing value. The ``labels`` help to
        tell.
        """
        return [without_codes(table, self._read_column(table, name), labels) for name in self.names]

    def _read_column(self, table: Table, name: str) -> Column:
        """Parse the column ``name`` of a table as numbers or categories, and return it.

        The result has the values, the count of missing cells, and a ``kind`` in words, such as
        "dates" or "3 categories". A message is logged if the column is empty or has too many
        categories.
        """
        if name in self.categorical:
            series, kind = table.categories(name), "categories"
        else:
            series, kind = table.typed(name)
        column = Column.of(series)
        values = series.drop_nulls()
        if column.categories > min(MAX_CATEGORIES, max(FEW, len(series) / 2)):
            table.note(
                "many categories",
                column=name,
                example=f"one is {values[0]!r:.40}",
                count=column.categories,
                most=MAX_CATEGORIES,
            )
        if values.is_empty():
            table.note("empty", column=name)
            kind = "empty"
        elif column.categories:
            kind = f"{values.n_unique():,} categories" if values.n_unique() > 1 else "one category"
        return replace(column, kind=kind, missing=series.null_count())


def _may_be_data(table: Table, name: str, kind: str, named: bool) -> bool:
    """Return whether the column ``name``, which looks like an id, could be a real feature.

    A rank looks like a row counter, and 120/80 or a date in an unknown style looks like an id.
    ``kind`` is the phrase for the sort of id that it resembles, such as "a row counter". ``named``
    says whether a party of a vertical federation listed the column by itself, and not through a
    range or pattern.
    """
    if named_like_counter(name):
        return False
    if kind == COUNTER:
        return named or not table.comparable(name).drop_nulls().is_sorted()
    return kind == UNIQUE_TEXT and _starts_with_digit(table, name)


def _starts_with_digit(table: Table, name: str) -> bool:
    """Return whether the first non-missing cell of a column starts with a digit."""
    return bool(table.present(name).drop_nulls()[0][0].isdigit())


def _example_cell(table: Table, name: str) -> str:
    """Return a phrase that quotes a column's first non-missing cell, as an example in a notice."""
    return f"one cell is {table.present(name).drop_nulls()[0]!r:.40}"


def note_id(table: Table, name: str, kind: str) -> None:
    """Log that the column ``name`` is left out of the features because it looks like an id.

    ``kind`` is the phrase for the sort of id, such as "a row counter".
    """
    what = "unread" if kind == UNIQUE_TEXT and _starts_with_digit(table, name) else "id"
    remedy = Option("keep_columns", repr(name))
    table.note(what, remedy, column=name, kind=kind, example=_example_cell(table, name))


def check_width(columns: list[Column]) -> None:
    """Refuse columns that would have too many cells once their categories are one-hot encoded."""
    cells = 0
    for column in columns:
        features = min(column.categories, MAX_CATEGORIES) or 1
        cells += len(column.values) * features
    if cells > MAX_ENCODED_CELLS:
        raise InputError(
            f"with categories as indicators the table has {cells:,} cells, and the limit is "
            f"{MAX_ENCODED_CELLS:,}; use fewer rows, or leave out columns with many categories"
        )
