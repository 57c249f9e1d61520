"""Where the table is in a delimited text file: its delimiter, first line, header and width."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import polars as pl
from pydantic import ConfigDict, NonNegativeInt, field_validator

from fedsweep.errors import InputError
from fedsweep.tables.cells import NO_NUMBER, is_number, without_missing
from fedsweep.yamlfile import Section

# In order of preference: in "1,5;2,5" the semicolon is the delimiter.
_DELIMITERS = "\t;|,"

Row = tuple[int, list[str]]


class TableFormat(Section):
    """How a text file is written. What is left unset is worked out from the file."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    header: bool | None = None
    skip_rows: NonNegativeInt | None = None
    """Lines above the table."""
    encoding: str = "utf-8-sig"
    missing: tuple[str, ...] = ()
    """More markers for a missing value."""

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, given: str | None) -> str | None:
        given = {"tab": "\t", "\\t": "\t", "space": " "}.get(given or "", given)
        if given is not None and (len(given) != 1 or given in '"\r\n'):
            raise InputError(f"must be one character, 'tab' or 'space', not {given!r}")
        return given


@dataclass(frozen=True)
class Layout:
    delimiter: str
    skipped: int
    """Lines above the header, or above the first row where there is no header."""
    titles: list[str]
    """Text found among those lines, unless the user asked to skip them."""
    header: list[str] | None
    width: int


def rows(lines: Iterable[str], delimiter: str, skip: int, strict: bool) -> Iterator[Row]:
    """The rows that are not blank, each with the number of its first line."""
    lines = iter(lines)
    for _ in zip(range(skip), lines, strict=False):
        pass
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = skip + 1
    try:
        for cells in reader:
            if any(cell.strip(" \t\x1a") for cell in cells):
                yield line, cells
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line} has a stray or unclosed quote ({error})") from error


def find_layout(sample: list[str], given: TableFormat) -> Layout:
    """Work out the layout from the first lines of a file, or say which option would settle it."""
    skip, delimiters = given.skip_rows or 0, given.delimiter or _DELIMITERS
    # Excel's way of naming the delimiter.
    if not skip and sample and len(hint := sample[0].strip('"\r\n')) == 5 and hint[:4] == "sep=":
        skip, delimiters = 1, given.delimiter or hint[4]
    parsed = {mark: list(rows(sample, mark, skip, strict=False)) for mark in delimiters}
    delimiter = max(parsed, key=lambda mark: _usual_width(parsed[mark])[1])
    table, titles = parsed[delimiter], []
    if not table:
        raise InputError("there are no rows in it")
    width = _usual_width(table)[0]
    if width < 2:
        raise InputError(
            f"line {table[0][0]} has only one column; if the columns are not separated by "
            f"{' or '.join(map(repr, delimiters))}, say how with --delimiter"
        )
    while given.skip_rows is None and len(table) > 1 and _is_title(table[0][1], width):
        titles.append(_joined(table.pop(0)[1], delimiter))
    line, first = table[0][0], _trimmed(table[0][1])
    body = [cells for _, cells in table[1:] if len(cells) == width and cells != table[0][1]]
    if _is_header(line, first, body) if given.header is None else given.header:
        return Layout(delimiter, line - 1, titles, first, len(first))
    filled = max(len(_trimmed(cells)) for cells in [first, *body])
    return Layout(delimiter, line - 1, titles, None, filled)


def _usual_width(table: list[Row]) -> tuple[int, int]:
    """The commonest number of cells above one, and how many rows have it."""
    widths = Counter(len(cells) for _, cells in table if len(cells) > 1)
    return max(widths.items(), key=lambda item: item[::-1], default=(1, 0))


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _joined(cells: list[str], delimiter: str) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerow(_trimmed(cells))
    return text.getvalue().strip()


def _is_title(cells: list[str], width: int) -> bool:
    """Words at the left of a row far narrower than the table. Spreadsheets pad it with empties."""
    filled = _trimmed(cells)
    narrow = len(cells) <= width / 2 or len(filled) <= max(1, min((width - 1) // 2, 3))
    return bool(filled) and (
        filled[0].startswith("# ") or (narrow and any(letter.isalpha() for letter in filled[0]))
    )


def _is_header(line: int, first: list[str], body: list[list[str]]) -> bool:
    """A header has words above numbers; a row of data has numbers and categories like the rest."""
    if not body or first == [str(position) for position in range(len(first))]:
        return True
    like_data, unlike = 0, []
    top_is_number = is_number(pl.Series(first, dtype=pl.String))
    for top, numeric, column in zip(first, top_is_number, zip(*body, strict=True), strict=False):
        below = without_missing(pl.Series(column).str.strip_chars(), NO_NUMBER).drop_nulls()
        if top.lower() in NO_NUMBER or below.is_empty():
            continue
        among_numbers = is_number(below).sum() > len(below) / 2
        if numeric if among_numbers else top in below:
            like_data += 1
        elif among_numbers or (below.unique_counts() > 1).all():
            unlike.append(top)
    if like_data >= len(unlike) > 0:
        raise InputError(
            f"line {line} could be a header or a row: it has values like those below it, but "
            f"{unlike[0]!r} is unlike the rest of its column; pass --header or --no-header"
        )
    return not like_data
