"""Where the table is among a file's rows: its first line, header and width."""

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
        header = self.header or [""] * self.width
        names = [name or f"column_{position}" for position, name in enumerate(header, 1)]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            advice = ", or if the names are on the next line pass ", Option("skip_rows", self.start)
            problem = f"the header on line {self.start} has {twice!r} twice; rename one"
            raise TableError(problem, *advice if self.units else ())
        return names

    @property
    def recognisable(self) -> bool:
        """Whether a row like the header is one. A row of data could be 0, 1, 2."""
        return self.header is not None and not _counts(self.header)


def usual_width(rows: list[Row]) -> tuple[int, int]:
    """The commonest number of cells above one, and how many rows have it."""
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    return max(widths.items(), key=lambda item: item[::-1], default=(1, 0))


def trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def is_title(cells: list[str], width: int) -> bool:
    """Words at the left of a row far narrower than the table. Spreadsheets pad it with empties."""
    filled = trimmed(cells)
    narrow = len(cells) <= width / 2 or len(filled) <= max(1, min((width - 1) // 2, 3))
    words = bool(filled and re.search(r"[^\W\d_]|^[`=*~_-]{3}", filled[0]))
    return width > 1 and bool(filled) and (filled[0].startswith("# ") or (narrow and words))


def find_layout(sample: list[Row], given: TableFormat) -> Layout:
    """Work out the layout from a file's first rows, or say which option would settle it."""
    if not sample:
        raise InputError("there are no rows in it")
    rows, titles, width = list(sample), [], usual_width(sample)[0]
    while given.skip_rows is None and len(rows) > 1 and is_title(rows[0][1], width):
        titles.append(rows.pop(0))
    body = _unlike(rows[0][1], [cells for _, cells in rows[1:] if len(cells) == width])
    columns, second = _Columns(rows[0][1], body), None
    if given.header is not False and len(body) > 2 and rows[1][1] == body[0]:
        if columns.all_words(body[0], given.missing):
            second, body = rows[1], body[1:]
        # Names of groups of columns, each above the first of its own.
        if second and given.skip_rows is None and _filled(rows[0][1]) < _filled(second[1]) - 1:
            titles.append(rows.pop(0))
            columns, second = _Columns(second[1], body), None
    line, first = rows[0][0], trimmed(rows[0][1])
    if given.header or (given.header is None and (not body or columns.is_header(line, first))):
        # An empty name at the end is a column if most rows fill it, and else a stray delimiter.
        usual = sorted(len(trimmed(cells)) for cells in body or [first])[len(body) // 2]
        first += [""] * (min(usual, len(rows[0][1])) - len(first))
        if second and len(trimmed(second[1])) > len(first):
            second = None  # It is wider than the header, and will be refused as such.
        after = (second[0] if second else line) + 1
        return Layout(line, after, titles, second, first, len(first), columns.numeric)
    filled = max(len(trimmed(cells)) for cells in [first, *body])
    return Layout(line, line, titles, None, None, filled, columns.numeric)


def _unlike(first: list[str], rows: list[list[str]]) -> list[list[str]]:
    """Without those that may be a second export's header, which would make ``first`` look usual."""
    numbered = [any(map(_MAY_BE_NUMBER.match, map(str.strip, row))) for row in rows]
    keys, among_numbers = set(map(name_key, first)), sum(numbered) > len(rows) / 2

    def alike(row: list[str]) -> bool:
        shared = len(keys.intersection(map(name_key, row)))
        return shared >= len(keys) / 2 if among_numbers else shared == len(keys) == len(row)

    pairs = zip(rows, numbered, strict=True)
    return [row for row, number in pairs if row != first and (number or not alike(row))]


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _counts(cells: list[str]) -> bool:
    """Whether these are the names that pandas gives to unnamed columns."""
    cells = cells[cells[0] == "" :]
    return cells == [str(position) for position in range(len(cells))]


class _Columns:
    """The cells below a file's first row, to tell a row of names from one of data."""

    def __init__(self, first: list[str], body: list[list[str]]) -> None:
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

    def all_words(self, row: list[str], missing: tuple[str, ...]) -> bool:
        """Whether the first row of the body has words above numbers, and nothing like data."""
        absent = NO_NUMBER.union(map(str.lower, missing))
        named = {at: c for at, c in enumerate(map(str.strip, row)) if c.lower() not in absent}
        repeating = (at for at in named if min(Counter(self.below[at][1:]).values(), default=0) > 1)
        words = named.keys() & {*self.numeric, *repeating}
        return (len(words) > 1 or 0 < len(words) == len(named)) and not any(
            cell in self.numbers if at in self.numeric else cell in self.below[at][1:]
            for at, cell in named.items()
        )

    def is_header(self, line: int, first: list[str]) -> bool:
        """A header has words above numbers; data has numbers and categories like the rest."""
        if _counts(first):
            return True
        like_data, unlike, numeric = 0, [], set(self.numeric)
        for position, (top, below) in enumerate(zip(first, self.below, strict=False)):
            if top.lower() in NO_NUMBER or not below:
                continue
            if (
                _YEAR.fullmatch(top)
                and sum(map(bool, map(_YEAR.fullmatch, below))) < len(below) / 2
            ):
                continue
            if top in (self.numbers if position in numeric else below):
                like_data += 1
            elif position in numeric or min(Counter(below).values()) > 1:
                unlike.append(top)
        if like_data >= len(unlike) > 0:
            raise TableError(
                f"line {line} could be a header or a row: it has values like those below it, but "
                f"{unlike[0]!r} is unlike the rest of its column; pass ",
                *either(Option("header", given) for given in (True, False)),
            )
        return not like_data
