"""Rows from delimited text."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

import polars as pl

from fedsweep.errors import InputError
from fedsweep.tables.body import MAX_CELLS, check_size
from fedsweep.tables.layout import Layout, Row, usual_width
from fedsweep.tables.options import Option, TableError, TableFormat

SAMPLE_ROWS = 500
_NUMERIC_ROWS = 12
"""So many lines of nothing but numbers are sample enough."""
_WIDE_ROWS, _WIDE = 100, 30_000
"""So are so many lines, once they hold so many characters."""
_NUMERIC = re.compile(r"[-+\d.eE,;\t|]*\d\r?\n")
# In order of preference: in "1,5;2,5" the semicolon is the delimiter.
_DELIMITERS = "\t;|,"
_LONGEST_CELL = 2**24

csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))


class Delimited:
    """``narrow`` lets a table have a single column."""

    def __init__(self, content: bytes, format: TableFormat, narrow: bool) -> None:
        self.content, self.encoding, self.skip = content, format.encoding, format.skip_rows or 0
        file = io.TextIOWrapper(io.BytesIO(content), format.encoding, newline="")
        self.rest = (line.removeprefix("\ufeff") or "\n" for line in file)
        self.lines, numeric = list(islice(self.rest, self.skip)), 0
        for line in islice(self.rest, SAMPLE_ROWS):
            self.lines.append(line)
            if (numeric := numeric + 1 if _NUMERIC.fullmatch(line) else 0) == _NUMERIC_ROWS:
                break
            if len(self.lines) >= self.skip + _WIDE_ROWS and len(self.lines) * len(line) > _WIDE:
                break
        first = self.lines[0].strip('"\r\n') if self.lines else ""
        if "\0" in first:
            raise UnicodeError
        marks = format.delimiter or _DELIMITERS
        if not self.skip and len(first) == 5 and first[:4] == "sep=":  # Excel's way of naming it.
            self.skip, marks = 1, format.delimiter or first[4]
        text = "".join(self.lines)
        samples = {
            mark: list(_rows(self.lines, mark, self.skip, strict=False))
            for mark in [mark for mark in marks if mark in text] or marks[-1]
        }
        self.delimiter = max(samples, key=lambda mark: usual_width(samples[mark])[1])
        self.sample = samples[self.delimiter]
        if self.sample and usual_width(self.sample)[0] < 2 and not narrow:
            raise TableError(
                f"line {self.sample[0][0]} has only one column; if the columns are not separated "
                f"by {' or '.join(map(repr, marks))}, say how, such as ",
                Option("delimiter", "space"),
            )

    def rows(self, layout: Layout) -> Iterator[Row]:
        return _rows(chain(self.lines, self.rest), self.delimiter, layout.start - 1, strict=True)

    def at_once(self, layout: Layout) -> tuple[pl.DataFrame, pl.Series] | None:
        """The cells and their lines by polars's parser, where that is sure to read them rightly.

        It is not if a row may be short or span lines, or a column of numbers holds any word.
        """
        names, above = layout.names, self.lines[: layout.body - 1]
        start = len("".join(above).encode()) + 3 * self.content.startswith(codecs.BOM_UTF8)
        words = (at for at in layout.numeric if at < len(names) and not names[at].isdigit())
        witness = next(words, None if layout.recognisable else 0)
        if (
            witness is None
            or codecs.lookup(self.encoding).name not in ("utf-8", "utf-8-sig")
            or not self.delimiter.isascii()
            or self.delimiter == " "
            or any(line.endswith("\r") or "\0" in line for line in self.lines)
            or any(self.content.find(byte, start) >= 0 for byte in (b'"', codecs.BOM_UTF8[:1]))
        ):
            return None
        if len(self.content) / len(self.lines[-1]) * len(names) > MAX_CELLS:
            check_size(self.content.count(self.delimiter.encode(), start), 1)
        try:
            raw = pl.read_csv(
                self.content,
                has_header=False,
                skip_lines=len(above),
                separator=self.delimiter,
                quote_char=None,
                schema=dict.fromkeys(names, pl.String),
            )
        except pl.exceptions.PolarsError:
            return None
        check_size(*raw.shape)
        lines, column = pl.int_range(len(raw), eager=True) + layout.body, raw.to_series(witness)
        if column.cast(pl.Float64, strict=False).null_count() > column.null_count():
            return None
        if raw.to_series(-1).has_nulls():
            filled = raw.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
            raw, lines = raw.filter(filled), lines.filter(filled)
            if raw.to_series(-1).has_nulls() and (
                not filled.all()
                or self.content.count(self.delimiter.encode(), start) != len(raw) * (raw.width - 1)
            ):
                return None
        return raw, lines


def _rows(lines: Iterable[str], delimiter: str, skip: int, strict: bool) -> Iterator[Row]:
    """The rows that are not blank."""
    lines = islice(lines, skip, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = skip + 1
    try:
        for cells in reader:
            if any(cell.strip("\x1a").strip() for cell in cells):
                yield line, cells
            line = skip + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"line {line} has an unclosed quote, or a cell beyond the limit of "
                f"{_LONGEST_CELL:,} characters"
            ) from error
        raise InputError(f"line {line} has a stray or unclosed quote ({error})") from error
