"""This module picks out a file's rows of data.

A file may be several exports pasted end to end, so titles, headers and totals can stand anywhere.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import polars as pl

from fedsweep.errors import InputError, counted
from fedsweep.tables.layout import Layout, Row, is_title, trimmed
from fedsweep.tables.options import Option, TableError
from fedsweep.tables.spelling import name_key

MAX_CELLS = 60_000_000
_CHUNK_CELLS = 200_000
_MAX_PENDING_ROWS = 50
"""The most rows in succession that can be taken for titles above a further header."""
_TOTAL = re.compile(
    r"(?i)(?:(?:grand |sub-?)?tota(?:le?s?|al|ux)|summ?[ae]?|gesamt(?:summe|ergebnis)?|итого"
    r"|合[計计]|总计):?"
)


def check_size(height: int, width: int) -> None:
    """Refuse a table of ``height`` rows and ``width`` columns if it has too many cells."""
    if height * width > MAX_CELLS:
        raise InputError(f"it has more than {MAX_CELLS:,} cells; use a sample of its rows")


@dataclass
class Body:
    """A reader of the data rows below a table's header, which records the rows that it skips."""

    layout: Layout
    skipped: list[Row] = field(default_factory=list)
    """Titles, footers and further headers."""
    ends: list[int] = field(default_factory=list)
    """The last line of each export but the last."""

    def read(self, rows: Iterable[Row]) -> tuple[pl.DataFrame, pl.Series]:
        """Collect a file's rows of data into a frame of text, and return it with their lines.

        Each of ``rows`` is a line number and a list of cells. Titles, footers and repeated headers
        are left out. The second result has the line number in the file of each row of the frame.
        """
        names = self.layout.names
        data = self._data_rows(rows)
        lines: list[int] = []
        chunks = [pl.DataFrame(schema=dict.fromkeys(names, pl.String))]
        while chunk := list(islice(data, _CHUNK_CELLS // len(names) + 1)):
            lines.extend(line for line, _ in chunk)
            check_size(len(lines), len(names))
            columns = zip(*(row for _, row in chunk), strict=False)
            chunks.append(pl.DataFrame(dict(zip(names, columns, strict=False))))
        return pl.concat(chunks, rechunk=True), pl.Series(lines, dtype=pl.Int64)

    def totals(self, raw: pl.DataFrame, lines: pl.Series) -> list[int]:
        """Return the positions of the rows of ``raw`` that hold totals, and not data.

        A file may be several exported tables pasted end to end. A row of totals is the last of one
        of them, and its first filled cell is a word such as "Total" that no ordinary row has in
        that column. ``raw`` holds the data rows as text, and ``lines`` has each row's line number.
        """
        last_rows = {len(raw) - 1, *(int(lines.search_sorted(end)) for end in self.ends)}
        total_rows = []
        for row in sorted(row for row in last_rows if 0 < row < len(raw)):
            filled = ((name, cell) for name, cell in raw.row(row, named=True).items() if cell)
            name, cell = next(filled, ("", ""))
            if _TOTAL.fullmatch(cell.strip()) and last_rows.issuperset(
                (raw[name] == cell).arg_true()
            ):
                total_rows.append(row)
        return total_rows

    def _data_rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yield those of a file's ``rows`` that hold data, each as (line number, cells).

        If the header is repeated further down with its columns in another order, the cells below it
        are put back in the first header's order. Titles, footers, rows of units and repeated
        headers are not yielded, but added to ``self.skipped``.
        """
        layout = self.layout
        width = layout.width
        header = _HeaderMatcher(layout) if layout.recognisable else None
        pending: list[Row] = []  # Titles if a header follows, and otherwise data or mistakes.
        order = None  # Where each column is in the current export, if the columns have moved.
        last_line = 0
        for line, row in rows:
            if line < layout.body:
                continue
            new_order = header.order_in(line, row) if header else None
            if new_order is not None:
                yield from self._end_export(pending, order, last_line)
                self.skipped.append((line, row))
                pending = []
                order = new_order if new_order != sorted(new_order) else None
            elif layout.units and row == layout.units[1]:
                self.skipped.append((line, row))
            elif (len(row) != width or not row[-1]) and is_title(row, width):
                pending.append((line, row))
                if len(pending) > _MAX_PENDING_ROWS:
                    last_line = pending[0][0]
                    yield self._aligned(pending.pop(0), order)
            else:
                if pending:
                    yield from (self._aligned(earlier, order) for earlier in pending)
                    pending = []
                last_line = line
                regular = order is None and len(row) == width
                yield (line, row) if regular else self._aligned((line, row), order)
        # Rows of a single cell at the end of the file are footers.
        while pending and len(pending[-1][1]) == 1:
            self.skipped.append(pending.pop())
        yield from (self._aligned(earlier, order) for earlier in pending)

    def _end_export(self, pending: list[Row], order: list[int] | None, last_line: int) -> list[Row]:
        """Record where one of a file's pasted tables ends, and return its last rows of data.

        A file may be several exported tables pasted end to end, and this is called at each repeated
        header. ``pending`` holds the nearly empty rows just above that header. Those that are
        titles of the next table are skipped, and the others are returned as data. ``order`` gives
        each column's position in the finished table, or is None if no column has moved.
        ``last_line`` is that table's last line of data before the pending rows.
        """
        titles = [row for row in pending if self._surely_title(row[1])]
        data = [self._aligned(row, order) for row in pending if row not in titles]
        self.skipped += titles
        self.ends.append(data[-1][0] if data else last_line)
        return data

    def _surely_title(self, row: list[str]) -> bool:
        """Return whether a nearly empty row just above a repeated header is a title, not data."""
        # A row that is padded to the table's width could be an id whose every value is missing.
        return len(row) < self.layout.width or " " in row[0].strip() or bool(self.layout.titles)

    def _aligned(self, numbered_row: Row, order: list[int] | None) -> Row:
        """Return a (line number, cells) pair with the cells in the order of the first header.

        ``order`` gives each column's position in this row, or is None if no column has moved.
        Raises TableError if the row has too few cells, or filled cells beyond the table's width.
        """
        line, row = numbered_row
        layout = self.layout
        if len(row) < layout.width or "".join(row[layout.width :]).strip():
            problem = (
                f"line {line} has {counted(len(row), 'cell')}, but the table that starts on line "
                f"{layout.start} has {layout.width} columns; correct or remove the line"
            )
            if layout.header and line == layout.start + 1:
                advice = ", or if the table starts there pass "
                raise TableError(problem, advice, Option("skip_rows", line - 1))
            raise TableError(problem)
        if order is None:
            return line, row
        return line, [row[column] for column in order]


class _HeaderMatcher:
    """A matcher that recognises a table's header when it is repeated further down the file.

    The repeat may differ in case, spacing or order, or in a few of its names.
    """

    def __init__(self, layout: Layout) -> None:
        """Prepare to recognise a table's header where it is repeated further down the file.

        ``layout`` gives the header's names, which are indexed, and the columns that hold numbers.
        Those numeric columns whose names are words are noted, since they tell a header from data
        quickly.
        """
        self.keys = [name_key(name) for name in layout.header or ()]
        self.named_numeric = [
            column
            for column in layout.numeric
            if column < layout.width and self.keys[column][:1].isalpha()
        ]
        self.initials = {key[:1] for key in self.keys} - {""}

    def order_in(self, line: int, row: list[str]) -> list[int] | None:
        """Return the position of each column in a repeated header, or None if ``row`` is not one.

        Item k of the list says where the first header's column k stands in ``row``. Raises
        InputError, naming the ``line``, for a header whose columns cannot be matched with the first
        header's.
        """
        if len(row) < len(self.keys) or self._surely_data(row):
            return None
        keys = [name_key(name) for name in trimmed(row)]
        keys += [""] * (len(self.keys) - len(keys))
        places = {key: place for place, key in enumerate(keys)}
        if keys == self.keys:
            return list(range(len(keys)))
        known = [key for key in self.keys if key and key in places]
        complete = len(known) == sum(map(bool, self.keys))
        # Without numbers to tell by, a row that says "smoker" under smoker is data.
        if not complete and not (self.named_numeric and len(known) >= max(2, len(self.keys) / 2)):
            return None
        order = [places.get(key, place) for place, key in enumerate(self.keys)]
        if sorted(order) != list(range(len(keys))):
            raise InputError(
                f"line {line} starts a second table whose columns differ from the first's; give "
                "both the same columns"
            )
        return order

    def _surely_data(self, row: list[str]) -> bool:
        """Return whether one cell is enough to show that a row is data and not a repeated header.

        This is a quick test that settles nearly every row. If the table has a numeric column whose
        name is a word, the row is data when its cell there starts with a digit that starts no
        column's name. Otherwise it is data when its first cell is filled and is not the name of a
        column.
        """
        if self.named_numeric:
            cell = row[self.named_numeric[0]].lstrip("-")[:1]
            return cell.isdigit() and cell not in self.initials
        return bool(row[0]) and name_key(row[0]) not in self.keys
