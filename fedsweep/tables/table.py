"""A ``Table`` holds a file's cells, and reads each column as text, numbers or categories.

A column is interpreted only when it is asked for, so a column of remarks that nobody uses cannot
stop a run.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fedsweep.errors import InputError, join_at_most
from fedsweep.tables import cells
from fedsweep.tables.kinds import Cells, Numbers, OddCell, missing_value_advice
from fedsweep.tables.layout import Row
from fedsweep.tables.notices import Dropped, Log, quoted
from fedsweep.tables.options import Option, Spelling, TableFormat, as_flag, join_message
from fedsweep.tables.selection import UnknownColumn, one_column, select
from fedsweep.tables.spelling import fold, name_key, respellings

LARGE_LOSS = 0.2
"""Dropping at least this fraction of the rows gets a warning, and not just a note."""
NEGLIGIBLE = 0.02
"""A fraction of the rows that moves too little money to stop a command for."""


@dataclass(frozen=True)
class Table:
    """The cells of one file, with the options for reading them and the log of what was inferred."""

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
        """The file's name for messages and reports, with only enough folders to make it unique."""
        return self.log.name_of(self.path)

    def note(self, what: str, remedy: Option | None = None, **facts: Any) -> None:
        """Log a message to the user about how this file was read.

        ``what`` is the kind of message, which chooses its template, and ``remedy`` is an option
        that would change the reading. The keywords are those of ``Log.add``: ``example`` quotes
        cells, ``warn`` makes it a warning, and the others fill in the template.
        """
        self.log.add(what, self.name, remedy=remedy and self.spell(remedy), **facts)

    def doubt(self, what: str, column: str, **facts: Any) -> None:
        """Log that a data check failed for a column, which will later stop the command.

        ``what`` names the check and chooses the message's template, which ``facts`` fill in. If the
        user has asked to keep the column as it is, only a note is logged.
        """
        if column in self.log.vouched:
            self.note("vouched", column=column)
        else:
            self.note(what, Option("keep_columns", repr(column)), column=column, **facts)

    def error(self, *parts: str | Option) -> InputError:
        """Return an InputError whose message is this file's path and then the ``parts``, joined.

        A part is a text, or an option to suggest. An option is written as the user would give it,
        such as ``--skip-rows 2``.
        """
        return InputError(f"{self.path}: {join_message(parts, self.spell)}")

    def keep(self, rows: pl.Series | np.ndarray) -> "Table":
        """Return a table of only the rows at these positions, in that order."""
        if np.array_equal(rows, np.arange(len(self.raw))):
            return self
        owners = None if self.owners is None else self.owners[rows]
        return replace(self, raw=self.raw[rows], lines=self.lines[rows], owners=owners)

    def drop(self, where: pl.Series, reason: str, what: str = "dropped", **facts: Any) -> "Table":
        """Return the table without the rows that the mask ``where`` marks, and log them.

        ``what`` chooses the message's template, and ``reason`` completes the phrase "dropped 3 rows
        …". ``facts`` add to or replace the values that fill in the template. The message is a
        warning if the rows are many.
        """
        rows = int(where.sum())
        if rows:
            self.log.dropped.append(Dropped(self.name, reason, self.lines.filter(where).to_list()))
            defaults: dict[str, Any] = {
                "example": f"the first is {self.place(where.arg_true()[0])}",
                "rows": rows,
                "warn": rows >= LARGE_LOSS * len(where),
            }
            self.note(what, reason=reason, **(defaults | facts))
        return self.keep(np.flatnonzero(~where))

    def with_values(self, column: pl.Series) -> "Table":
        """Return the table without the rows where ``column`` is null, and log them as dropped."""
        return self.drop(column.is_null(), f"with no {column.name!r}")

    def place(self, row: int) -> str:
        """Return a phrase for where a row is in the file, such as "on line 7" or "in row 7"."""
        return f"{'on line' if self.delimiter else 'in row'} {self.lines[row]}"

    def find(self, given: str) -> str:
        """Return the name of the column that a user means by a name or a position from 1."""
        try:
            return given if given in self._names else one_column(given, self.raw.columns)
        except UnknownColumn as error:
            raise self._unknown_column_error(error) from None

    @cached_property
    def _names(self) -> set[str]:
        """The columns' names as a set, for quick look-up."""
        return set(self.raw.columns)

    @property
    def plain_columns(self) -> list[str]:
        """The names of all columns but those of lists, bytes and the like."""
        schema = self.raw.schema
        return [name for name, kind in schema.items() if not kind.is_nested() and kind != pl.Binary]

    def select(self, given: Sequence[str], *spare: str | None) -> list[str]:
        """Return the names of this table's columns that the user's selection ``given`` stands for.

        An item may be a name, a position from 1, a range (``age:chol``, ``3-7``) or a pattern
        (``word_*``). Patterns never match the columns named in ``spare``, such as the label. Raises
        InputError for an item that matches no column.
        """
        try:
            return select(given, self.raw.columns, set(filter(None, spare)))
        except UnknownColumn as error:
            raise self._unknown_column_error(error) from None

    def _unknown_column_error(self, error: UnknownColumn) -> InputError:
        """Return the InputError to raise when the user names a column that this table lacks.

        ``error`` has the name that was given. If that name is in one of the file's first rows, the
        header was probably misread, so the message suggests the options that make that row the
        header.
        """
        for line, row in self.top:
            if name_key(error.given) in map(name_key, row) and not any(map(str.isdigit, row)):
                advice: list[str | Option] = [Option("skip_rows", line - 1)]
                if not self.header:
                    advice += [" and ", Option("header")]
                return self.error(
                    f"{error.given!r} is not among the columns' names, but line {line} has it; if "
                    f"that is the header, pass ",
                    *advice,
                )
        return self.error(str(error))

    def text(self, name: str) -> pl.Series:
        """Return a column as text without surrounding spaces, with null only for empty cells."""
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
        """Return the texts that the user has declared to mean missing in the column ``name``.

        They come from the ``missing`` option. An entry such as ``999`` applies to every column, and
        one such as ``age=999`` only to the column that it names.
        """
        if not self.format.missing:
            return []
        column_keys = set(map(name_key, self.raw.columns))
        markers = []
        for marker in self.format.missing:
            column, _, value = marker.rpartition("=")
            if not column or name_key(column) not in column_keys:
                markers.append(marker)
            elif name_key(column) == name_key(name):
                markers.append(value)
        return markers

    def present(self, name: str) -> pl.Series:
        """Return the column ``name`` as text, with null in each cell that stands for missing.

        Those are empty cells, usual markers such as NA, and any markers that the user has declared.
        Among other codes of two capitals, such as countries, NA is kept as a value.
        """
        text = cells.without_missing(self.text(name), self.markers(name))
        present = cells.without_missing(text, cells.MISSING)
        # Among other codes of two capitals, NA is a value, such as Namibia or North America.
        if (text == "NA").any() and present.count():
            odd = (~present.str.contains("^[A-Z]{2}$")).sum()
            if odd <= min(max(1, present.count() / 20), present.count() - 2):
                return text.zip_with((text == "NA").fill_null(False), present)
        return present

    def categories(self, name: str, warn: bool = False) -> pl.Series:
        """Return a column as text in which each category has one spelling, and missing is null.

        Merged spellings are logged as a note, or with ``warn`` as a warning.
        """
        text = self.present(name)
        if (text == "NA").any():
            self.note("NA", Option("missing", "'NA'"), column=name)
        if self.format.keep_spelling:
            return text
        usual = respellings(text)
        if not usual:
            return text
        self.note_spellings(name, usual, warn)
        return text.replace(usual)

    def note_spellings(self, name: str, usual: dict[str, str], warn: bool = False) -> None:
        """Log that variant spellings of categories in the column ``name`` have been merged.

        ``usual`` maps each variant to the spelling that replaces it. With ``warn``, the message is
        a warning and not a note.
        """
        pairs = join_at_most(
            (f"{given!r:.40} as {spelling!r:.40}" for given, spelling in usual.items()), 3
        )
        remedy = Option("keep_spelling")
        self.note(
            "respelt", remedy, column=name, count=len(usual), example=f"read {pairs}", warn=warn
        )

    def comparable(self, name: str) -> pl.Series:
        """Return a column in a form in which cells that mean the same are equal.

        Plain numbers become floats, and other text is normalised. A cell that does not fit its
        column raises no error, so this is safe for columns that no model uses.
        """
        numbers = self._plain_numbers(name)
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
        """Return a column as Float64 if it holds numbers or dates, and otherwise as String.

        Missing values are null.
        """
        return self.typed(name)[0]

    def typed(self, name: str) -> tuple[pl.Series, str]:
        """Return a column as Float64 or String, and its kind in words, such as "numbers in kg".

        Missing values are null. Raises InputError for a cell that does not fit the column's kind.
        """
        name = self.find(name)
        numbers = self._plain_numbers(name)
        kind = "numbers"
        if numbers is None:
            parsed = self._parse_text(name)
            if parsed is None:
                return self.categories(name), "categories"
            numbers = parsed.values
            kind = f"{parsed.kind} {parsed.detail}".strip()
            if parsed.detail:
                self.note("read as", column=name, kind=kind)
        numbers = self.without_markers(name, numbers)
        if not math.isfinite(numbers.sum()):
            numbers = numbers.fill_nan(None)
            infinite = numbers.is_infinite()
            if infinite.any():
                value = self.text(name).filter(infinite)[0]
                odd = OddCell(value, "has", ", which is not finite", *missing_value_advice(value))
                raise self._odd_cell_error(name, odd)
        return numbers, kind

    def _parse_text(self, name: str) -> Numbers | None:
        """Parse a column's text as numbers, dates or times, or return None for categories.

        A column that mixes text with numbers or dates gives None too, and fails a data check.
        """
        present = cells.without_missing(self.present(name), cells.NO_NUMBER)
        column = Cells(present, self.format, self._decimal_mark)
        try:
            parsed = column.as_numbers()
        except OddCell as odd:
            raise self._odd_cell_error(name, odd) from None
        if parsed is None:
            mixed = column.mixture()
            if mixed:
                codes = self.spell(Option("categorical", repr(name)))
                self.doubt("mixed", name, codes=codes, example=f"it has {quoted(mixed)}")
        return parsed

    def without_markers(self, name: str, numbers: pl.Series) -> pl.Series:
        """Return ``numbers`` with null in place of any code that means missing, such as 999.

        ``numbers`` holds the values of the column ``name``. The codes are those that the user has
        declared for that column, or for all columns.
        """
        if not self.format.missing:
            return numbers
        markers = pl.Series(self.markers(name), dtype=pl.String).cast(pl.Float64, strict=False)
        return numbers.set(numbers.is_in(markers.drop_nulls().to_list()), None)

    def _plain_numbers(self, name: str) -> pl.Series | None:
        """Return a column as floats if every cell is an unambiguous plain number, or else None.

        This is the fast path for the common case.
        """
        text = self.raw[name]
        if text.dtype.is_numeric():
            return text.cast(pl.Float64)
        if text.dtype != pl.String or self.format.decimal == ",":
            return None
        numbers = self._as_floats[name]
        if not text.null_count() == numbers.null_count() < len(text):
            return None
        # In 1.234 the point could separate thousands. Commas as delimiters rule that out, and so
        # does a number with other than three decimals.
        settled = self.delimiter == "," or text.head(99).str.contains(r"\.(\d\d?|\d{4,})$").any()
        return numbers if settled or not text.str.contains(".", literal=True).any() else None

    @cached_property
    def _as_floats(self) -> pl.DataFrame:
        """The table with its text cast to floats, and null where a cell is no plain number."""
        return self.raw.cast({pl.String: pl.Float64}, strict=False)

    def _decimal_mark(self, written: pl.Series) -> str | None:
        """Return the decimal mark, "." or ",", to assume for numbers such as 1.234 that fit either.

        ``written`` holds those numbers as text. Returns None if neither the file's other columns
        nor its delimiter settle it.
        """
        if len(self._marks_seen) == 1:
            return next(iter(self._marks_seen))
        ambiguous = self.delimiter == ";" or written.str.contains(",", literal=True).any()
        return None if ambiguous else "."

    @cached_property
    def _marks_seen(self) -> set[str]:
        """The decimal marks, of "." and ",", that the file clearly uses.

        A mark counts if some column parses as numbers with that mark and not with the other.
        """
        marks = set()
        for name, kind in self.raw.schema.items():
            if kind == pl.String:
                text = cells.without_missing(self.present(name), cells.NO_NUMBER)
                readings = cells.readings(text.drop_nulls().head(10_000))
                fitting = [mark for mark, numbers in readings.items() if not numbers.has_nulls()]
                if len(fitting) == 1:
                    marks.add(fitting[0])
        return marks

    def _odd_cell_error(self, name: str, odd: OddCell) -> InputError:
        """Return the InputError to raise for a cell that does not fit the column ``name``.

        ``odd`` has the cell's text and the fault. The message adds the file and line, as in "a.csv:
        column 'age' holds numbers, but 'abc' on line 7 is no number".
        """
        row = (self.text(name) == odd.value).arg_true()[0]
        cell = f"{odd.value!r:.60} {self.place(row)}"
        return self.error(f"column {name!r} {odd.before} {cell}", *odd.after)


def _folded(text: pl.Series) -> pl.Series:
    """Normalise the case, accents and spacing of a column's text, once for each distinct value."""
    values = text.drop_nulls().unique()
    return text.replace(values, fold(values))
