"""A table's cells, and each column's meaning.

A column is interpreted only when it is asked for, so remarks that nobody uses cannot stop a run.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fedsweep.errors import InputError, some
from fedsweep.tables import cells
from fedsweep.tables.kinds import Cells, OddCell, if_unknown
from fedsweep.tables.layout import Row
from fedsweep.tables.notices import Dropped, Log, quoted
from fedsweep.tables.options import Option, Spelling, TableFormat, as_flag, worded
from fedsweep.tables.selection import UnknownColumn, one_column, select
from fedsweep.tables.spelling import fold, name_key, respellings

LARGE_LOSS = 0.2
NEGLIGIBLE = 0.02
"""A fraction of the rows that moves too little money to stop a command for."""


@dataclass(frozen=True)
class Table:
    path: Path
    raw: pl.DataFrame
    """Cells as read: text, except from a typed format, and for a large file's measurements."""
    lines: pl.Series
    """Each row's line in a delimited file, or its number in another."""
    format: TableFormat
    delimiter: str | None = None
    log: Log = field(default_factory=Log)
    spell: Spelling = as_flag
    header: bool = True
    top: list[Row] = field(default_factory=list)
    """The file's first rows, whatever they were taken for."""
    owners: Any = None
    """An array of each row's client by number, where the table holds named clients."""
    left_out: list[Row] = field(default_factory=list)
    """The rows that stood among the data, but were taken for units, titles, headers or totals."""
    value_labels: Mapping[str, Mapping[Any, str]] = field(default_factory=dict)
    """By column, the labels that a Stata, SPSS or SAS file gives its codes."""

    @property
    def name(self) -> str:
        """The file's name, as notices and statements give it."""
        return self.log.name_of(self.path)

    def note(self, what: str, remedy: Option | None = None, **facts: Any) -> None:
        """Log a notice about this file. The keywords are those of ``Log.add``."""
        self.log.add(what, self.name, remedy=remedy and self.spell(remedy), **facts)

    def doubt(self, what: str, column: str, **facts: Any) -> None:
        """Log what will stop the command, unless the user has vouched for the column."""
        if column in self.log.vouched:
            self.note("vouched", column=column)
        else:
            self.note(what, Option("keep_columns", repr(column)), column=column, **facts)

    def error(self, *parts: str | Option) -> InputError:
        return InputError(f"{self.path}: {worded(parts, self.spell)}")

    def keep(self, rows: pl.Series | np.ndarray) -> "Table":
        """The rows at these positions."""
        if np.array_equal(rows, np.arange(len(self.raw))):
            return self
        owners = None if self.owners is None else self.owners[rows]
        return replace(self, raw=self.raw[rows], lines=self.lines[rows], owners=owners)

    def drop(self, where: pl.Series, reason: str, what: str = "dropped", **facts: Any) -> "Table":
        """The table without these rows. That gets a note, or a warning if they are many."""
        if rows := int(where.sum()):
            self.log.dropped.append(Dropped(self.name, reason, self.lines.filter(where).to_list()))
            first = f"the first is {self.place(where.arg_true()[0])}"
            usual: dict[str, Any] = {
                "example": first,
                "rows": rows,
                "warn": rows >= LARGE_LOSS * len(where),
            }
            self.note(what, reason=reason, **usual | facts)
        return self.keep(np.flatnonzero(~where))

    def with_values(self, column: pl.Series) -> "Table":
        """The table without the rows in which ``column`` is missing."""
        return self.drop(column.is_null(), f"with no {column.name!r}")

    def place(self, row: int) -> str:
        return f"{'on line' if self.delimiter else 'in row'} {self.lines[row]}"

    def find(self, given: str) -> str:
        """One column, by name or position."""
        try:
            return given if given in self._names else one_column(given, self.raw.columns)
        except UnknownColumn as error:
            raise self._unknown(error) from None

    @cached_property
    def _names(self) -> set[str]:
        return set(self.raw.columns)

    @property
    def plain_columns(self) -> list[str]:
        """The names of all columns but those of lists, bytes and the like."""
        schema = self.raw.schema
        return [name for name, kind in schema.items() if not kind.is_nested() and kind != pl.Binary]

    def select(self, given: Sequence[str], *spare: str | None) -> list[str]:
        """Columns by names, positions, ranges and patterns, which pass over the ``spare`` ones."""
        try:
            return select(given, self.raw.columns, set(filter(None, spare)))
        except UnknownColumn as error:
            raise self._unknown(error) from None

    def _unknown(self, error: UnknownColumn) -> InputError:
        for line, row in self.top:
            if name_key(error.given) in map(name_key, row) and not any(map(str.isdigit, row)):
                return self.error(
                    f"{error.given!r} is not among the columns' names, but line {line} has it; if "
                    f"that is the header, pass ",
                    Option("skip_rows", line - 1),
                    *() if self.header else (" and ", Option("header")),
                )
        return self.error(str(error))

    def text(self, name: str) -> pl.Series:
        """A column as text without surrounding spaces; null only where empty."""
        column = self.raw[self.find(name)]
        if column.dtype == pl.Duration:
            column = column.dt.total_microseconds() / 86_400e6
        try:
            text = column.cast(pl.String).str.strip_chars()
        except pl.exceptions.PolarsError:
            raise self.error(f"column {name!r} holds {column.dtype}, not numbers or text") from None
        if column.dtype.is_float():
            text = text.str.strip_suffix(".0").set(column.is_nan(), None)
        return text.set(text == "", None)

    def markers(self, name: str) -> list[str]:
        """The user's markers for a missing value: those for any column, and ``name=VALUE``."""
        known, found = set(map(name_key, self.raw.columns)) if self.format.missing else (), []
        for marker in self.format.missing:
            column, _, value = marker.rpartition("=")
            if not column or name_key(column) not in known:
                found.append(marker)
            elif name_key(column) == name_key(name):
                found.append(value)
        return found

    def present(self, name: str) -> pl.Series:
        """A column as text, with null for every marker of a missing value."""
        text = cells.without_missing(self.text(name), self.markers(name))
        present = cells.without_missing(text, cells.MISSING)
        # Namibia or North America, among other such codes.
        if (text == "NA").any() and present.count():
            odd = (~present.str.contains("^[A-Z]{2}$")).sum()
            if odd <= min(max(1, present.count() / 20), present.count() - 2):
                return text.zip_with((text == "NA").fill_null(False), present)
        return present

    def categories(self, name: str, warn: bool = False) -> pl.Series:
        """A column as text in which each category has one spelling."""
        text = self.present(name)
        if (text == "NA").any():
            self.note("NA", Option("missing", "'NA'"), column=name)
        if self.format.keep_spelling or not (usual := respellings(text)):
            return text
        self.note_spellings(name, usual, warn)
        return text.replace(usual)

    def note_spellings(self, name: str, usual: dict[str, str], warn: bool = False) -> None:
        """Say that these spellings in a column are read as their usual ones."""
        pairs = some((f"{given!r:.40} as {own!r:.40}" for given, own in usual.items()), 3)
        remedy = Option("keep_spelling")
        self.note(
            "respelt", remedy, column=name, count=len(usual), example=f"read {pairs}", warn=warn
        )

    def comparable(self, name: str) -> pl.Series:
        """A column in which cells that say the same are equal. It never raises."""
        numbers = self._plain(name)
        if numbers is not None:
            numbers = self.without_markers(name, numbers)
        else:
            if self.raw[name].dtype.is_nested() or self.raw[name].dtype == pl.Binary:
                return self.raw[name]
            text = self.present(name)
            if not cells.all_plain(text):
                return text if self.format.keep_spelling else _folded(text)
            numbers = text.cast(pl.Float64)
        # Long ids have more digits than a float.
        ends = pl.Series([numbers.min(), numbers.max()], dtype=pl.Float64).to_numpy()
        if (np.abs(ends) >= 2**53).any():
            return self.text(name)
        return numbers.fill_nan(None) if math.isnan(numbers.sum()) else numbers

    def column(self, name: str) -> pl.Series:
        """A column as Float64 if it holds numbers or dates, else as String. Missing is null."""
        return self.typed(name)[0]

    def typed(self, name: str) -> tuple[pl.Series, str]:
        """The column as ``column`` gives it, and its kind in words, such as "numbers in kg"."""
        numbers, kind = self._plain(name := self.find(name)), "numbers"
        if numbers is None:
            present = cells.without_missing(self.present(name), cells.NO_NUMBER)
            try:
                found = (given := Cells(present, self.format, self._decimal_mark)).as_numbers()
            except OddCell as odd:
                raise self._odd(name, odd) from None
            if found is None:
                if mixed := given.mixture():
                    codes = self.spell(Option("categorical", repr(name)))
                    self.doubt("mixed", name, codes=codes, example=f"it has {quoted(mixed)}")
                return self.categories(name), "categories"
            numbers, kind = found.values, f"{found.kind} {found.detail}".strip()
            if found.detail:
                self.note("read as", column=name, kind=kind)
        numbers = self.without_markers(name, numbers)
        if not math.isfinite(numbers.sum()):
            numbers = numbers.fill_nan(None)
            if (infinite := numbers.is_infinite()).any():
                value = self.text(name).filter(infinite)[0]
                raise self._odd(
                    name, OddCell(value, "has", ", which is not finite", *if_unknown(value))
                )
        return numbers, kind

    def without_markers(self, name: str, numbers: pl.Series) -> pl.Series:
        """Return a column's numbers, with null where one is the user's marker for missing."""
        if not self.format.missing:
            return numbers
        markers = pl.Series(self.markers(name), dtype=pl.String).cast(pl.Float64, strict=False)
        return numbers.set(numbers.is_in(markers.drop_nulls().to_list()), None)

    def _plain(self, name: str) -> pl.Series | None:
        """The common case: all numbers as a program writes them, and no reason to doubt that."""
        text = self.raw[name]
        if text.dtype.is_numeric():
            return text.cast(pl.Float64)
        if text.dtype != pl.String or self.format.decimal == ",":
            return None
        numbers = self._cast[name]
        if not text.null_count() == numbers.null_count() < len(text):
            return None
        settled = self.delimiter == "," or text.head(99).str.contains(r"\.(\d\d?|\d{4,})$").any()
        return numbers if settled or not text.str.contains(".", literal=True).any() else None

    @cached_property
    def _cast(self) -> pl.DataFrame:
        return self.raw.cast({pl.String: pl.Float64}, strict=False)

    def _decimal_mark(self, written: pl.Series) -> str | None:
        """The decimal mark to assume for numbers such as 1.234, which fit either mark."""
        if len(self._marks_seen) == 1:
            return next(iter(self._marks_seen))
        doubtful = self.delimiter == ";" or written.str.contains(",", literal=True).any()
        return None if doubtful else "."

    @cached_property
    def _marks_seen(self) -> set[str]:
        """The decimal marks that some column of the file can only be read with."""
        marks = set()
        for name, kind in self.raw.schema.items():
            if kind == pl.String:
                text = cells.without_missing(self.present(name), cells.NO_NUMBER)
                readings = cells.readings(text.drop_nulls().head(10_000))
                fitting = [mark for mark, numbers in readings.items() if not numbers.has_nulls()]
                if len(fitting) == 1:
                    marks.add(fitting[0])
        return marks

    def _odd(self, name: str, odd: OddCell) -> InputError:
        row = (self.text(name) == odd.value).arg_true()[0]
        cell = f"{odd.value!r:.60} {self.place(row)}"
        return self.error(f"column {name!r} {odd.before} {cell}", *odd.after)


def _folded(text: pl.Series) -> pl.Series:
    values = text.drop_nulls().unique()
    return text.replace(values, fold(values))
