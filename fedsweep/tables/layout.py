"""This module finds where the table is among a file's rows: its first line, header and width."""

import re
from collections import Counter
from dataclasses import dataclass

import polars as pl

from fedsweep.errors import InputError
from fedsweep.tables.cells import NO_NUMBER, is_number
from fedsweep.tables.options import Option, TableError, TableFormat, either
from fedsweep.tables.spelling import name_key

Row = tuple[int, list[str]]
"""The number of a row's first line, and its cells."""

_MAY_BE_NUMBER = re.compile(r"[\W\d]|USD|EUR|GBP|CHF|(?i:inf$)")
_YEAR = re.compile(r"(?:1[89]|20)\d\d")


@dataclass(frozen=True)
class Layout:
    """The position and shape of a table within a file. Lines count from 1."""

    start: int
    """The line of the header, or of the first row where there is none."""
    body: int
    """The first line that may hold data."""
    titles: list[Row]
    """Text above the table, unless the user asked to skip it."""
    units: Row | None
    """A second row of words below the header."""
    header: list[str] | None
    width: int
    numeric: list[int]
    """The columns that hold mostly numbers."""

    @property
    def names(self) -> list[str]:
        """The columns' names, with ``column_N`` for any without one. A repeated name is refused."""
        header = self.header or [""] * self.width
        names = [name or f"column_{position}" for position, name in enumerate(header, 1)]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            problem = f"the header on line {self.start} has {twice!r} twice; rename one"
            if self.units:
                advice = ", or if the names are on the next line pass "
                raise TableError(problem, advice, Option("skip_rows", self.start))
            raise TableError(problem)
        return names

    @property
    def recognisable(self) -> bool:
        """Whether this table's header can be told from data if it recurs further down the file.

        It is false if there is no header, or if the header is 0, 1, 2, …, since a row of data could
        be the same.
        """
        return self.header is not None and not _is_numbered_header(self.header)


def usual_width(rows: list[Row]) -> tuple[int, int]:
    """Return the commonest number of cells in a row, and how many rows have that number.

    Rows of a single cell are ignored, and a tie goes to the wider. With no other rows it is (1, 0).
    """
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    return max(widths.items(), key=lambda item: item[::-1], default=(1, 0))


def trimmed(cells: list[str]) -> list[str]:
    """Return a row's cells without surrounding spaces, and without empty cells at the end."""
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def is_title(cells: list[str], width: int) -> bool:
    """Return whether a row is a title or comment, in a table that has ``width`` columns.

    A title starts with words and is far narrower than the table, apart from the empty cells with
    which spreadsheets pad it. A comment starts with "# ".
    """
    filled = trimmed(cells)
    if width <= 1 or not filled:
        return False
    if filled[0].startswith("# "):
        return True
    narrow = len(cells) <= width / 2 or len(filled) <= max(1, min((width - 1) // 2, 3))
    # The first cell has a letter, or is a rule such as -----.
    return narrow and bool(re.search(r"[^\W\d_]|^[`=*~_-]{3}", filled[0]))


def find_layout(sample: list[Row], given: TableFormat) -> Layout:
    """Work out where a table's header and data begin in a file, and what its columns are.

    ``sample`` has the file's first rows, each as (line number, cells), and ``given`` has the user's
    options, such as the lines to skip. The result gives the header's names if there are any, the
    first line of data, the number of columns, those that are numeric, and any rows of titles or
    units. Where the rows are ambiguous, the InputError names the option that would settle it.
    """
    if not sample:
        raise InputError("there are no rows in it")
    rows = list(sample)
    width = usual_width(sample)[0]
    titles = []
    while given.skip_rows is None and len(rows) > 1 and is_title(rows[0][1], width):
        titles.append(rows.pop(0))
    body = _without_repeated_headers(
        rows[0][1], [cells for _, cells in rows[1:] if len(cells) == width]
    )
    columns = _ColumnSample(rows[0][1], body)

    units = None
    may_have_units = given.header is not False and len(body) > 2 and rows[1][1] == body[0]
    if may_have_units and columns.is_second_heading(body[0], given.missing):
        units = rows[1]
        body = body[1:]
        # A first row with many gaps names groups of columns, so the second row is the header.
        if given.skip_rows is None and _count_filled(rows[0][1]) < _count_filled(units[1]) - 1:
            titles.append(rows.pop(0))
            columns = _ColumnSample(units[1], body)
            units = None

    line, first = rows[0][0], trimmed(rows[0][1])
    has_header = given.header
    if has_header is None:
        has_header = not body or columns.is_header(line, first)
    if has_header:
        return _layout_with_header(rows[0], units, body, titles, columns.numeric)
    widest = max(len(trimmed(cells)) for cells in [first, *body])
    return Layout(line, line, titles, None, None, widest, columns.numeric)


def _layout_with_header(
    header: Row, units: Row | None, body: list[list[str]], titles: list[Row], numeric: list[int]
) -> Layout:
    """Return the column names and first line of data, as a Layout, of a table with this header.

    A row is a line number and its cells. ``units`` is any second row of headings, ``body`` is a
    sample of the data rows, and ``titles`` has the rows of text above the header. ``numeric`` has
    the positions of the columns that hold mostly numbers.
    """
    line, cells = header
    names = trimmed(cells)
    # An empty name at the end is a column if most rows fill it, and else a stray delimiter.
    median_width = sorted(len(trimmed(row)) for row in body or [names])[len(body) // 2]
    names += [""] * (min(median_width, len(cells)) - len(names))
    if units and len(trimmed(units[1])) > len(names):
        units = None  # It is wider than the header, and will be refused as such.
    first_data_line = (units[0] if units else line) + 1
    return Layout(line, first_data_line, titles, units, names, len(names), numeric)


def _without_repeated_headers(first: list[str], rows: list[list[str]]) -> list[list[str]]:
    """Return the rows without any that may repeat the file's first row, ``first``, as a header.

    A header recurs where several exported tables were pasted end to end. Such repeats would make
    ``first`` look like an ordinary row of data.
    """
    has_number = [any(map(_MAY_BE_NUMBER.match, map(str.strip, row))) for row in rows]
    mostly_numbers = sum(has_number) > len(rows) / 2
    keys = set(map(name_key, first))

    def resembles_first(row: list[str]) -> bool:
        """Return whether a row has enough of the first row's names to be another header."""
        shared = len(keys.intersection(map(name_key, row)))
        return shared >= len(keys) / 2 if mostly_numbers else shared == len(keys) == len(row)

    return [
        row
        for row, numeric in zip(rows, has_number, strict=True)
        if row != first and (numeric or not resembles_first(row))
    ]


def _count_filled(cells: list[str]) -> int:
    """Return the number of cells that are not blank."""
    return sum(bool(cell.strip()) for cell in cells)


def _is_numbered_header(cells: list[str]) -> bool:
    """Return whether a row is 0, 1, 2, …, the names that pandas gives to unnamed columns."""
    if cells[0] == "":  # This is the name of pandas's index.
        cells = cells[1:]
    return cells == [str(position) for position in range(len(cells))]


class _ColumnSample:
    """The cells below a file's first row, to tell a row of names from one of data."""

    def __init__(self, first: list[str], body: list[list[str]]) -> None:
        """Prepare to judge whether a file's first row, ``first``, is a header or a row of data.

        ``body`` has the rows below it. This collects each column's non-missing cells from them, and
        finds which columns are mostly numbers.
        """
        self.below = [
            [cell for cell in map(str.strip, column) if cell.lower() not in NO_NUMBER]
            for column in zip(*body, strict=True)
        ]
        cells = {*map(str.strip, first)}.union(*self.below)
        values = pl.Series([cell for cell in cells if _MAY_BE_NUMBER.match(cell)], dtype=pl.String)
        self.numbers = set(values.filter(is_number(values)))
        self.numeric = [
            position
            for position, below in enumerate(self.below)
            if sum(cell in self.numbers for cell in below) > len(below) / 2
        ]

    def is_second_heading(self, row: list[str], missing: tuple[str, ...]) -> bool:
        """Return whether the body's first row is a second row of headings, such as units.

        Such a row has words above numbers or repeating categories, and no cell that looks like
        data. ``missing`` has the user's markers for a missing value.
        """
        absent = NO_NUMBER.union(map(str.lower, missing))
        filled = {
            k: cell for k, cell in enumerate(map(str.strip, row)) if cell.lower() not in absent
        }
        repeating = [k for k in filled if min(Counter(self.below[k][1:]).values(), default=0) > 1]
        telling = filled.keys() & {*self.numeric, *repeating}
        if not (len(telling) > 1 or 0 < len(telling) == len(filled)):
            return False
        return not any(
            cell in self.numbers if k in self.numeric else cell in self.below[k][1:]
            for k, cell in filled.items()
        )

    def is_header(self, line: int, first: list[str]) -> bool:
        """Return whether the row ``first``, on this line, is a header and not a row of data.

        A header has words above numbers, and data has numbers and categories like those below it.
        Raises TableError if the row has both.
        """
        if _is_numbered_header(first):
            return True
        like_data = 0
        has_number = False
        unlike = []
        numeric = set(self.numeric)
        for position, (top, below) in enumerate(zip(first, self.below, strict=False)):
            if top.lower() in NO_NUMBER or not below:
                continue
            # A year above cells that are not years could be the column's name.
            if _YEAR.fullmatch(top):
                years_below = sum(bool(_YEAR.fullmatch(cell)) for cell in below)
                if years_below < len(below) / 2:
                    continue
            if top in (self.numbers if position in numeric else below):
                like_data += 1
                has_number = has_number or position in numeric
            elif position in numeric or min(Counter(below).values()) > 1:
                unlike.append(top)
        if like_data >= len(unlike) > 0:
            raise TableError(
                f"line {line} could be a header or a row: it has values like those below it, but "
                f"{unlike[0]!r} is unlike the rest of its column; pass ",
                *either(Option("header", given) for given in (True, False)),
            )
        # A category may bear its column's name, as "treatment" does beside "placebo".
        return not like_data or (len(unlike) > like_data and not has_number)
