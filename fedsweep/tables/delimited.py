"""This module reads rows from delimited text, such as CSV, and detects the delimiter."""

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
"""The sample ends early after this many lines in succession that hold nothing but numbers."""
_WIDE_ROWS = 100
_WIDE_CHARACTERS = 30_000
"""The sample also ends once it has ``_WIDE_ROWS`` lines and about this many characters."""
_NUMERIC = re.compile(r"[-+\d.eE,;\t|]*\d\r?\n")
# In order of preference: in "1,5;2,5" the semicolon is the delimiter.
_DELIMITERS = "\t;|,"
_LONGEST_CELL = 2**24

csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))


class Delimited:
    """A file of delimited text, with its delimiter and a sample of its first rows."""

    def __init__(self, content: bytes, format: TableFormat, narrow: bool) -> None:
        """Read the first lines of a CSV-like file's bytes, and choose its delimiter.

        The delimiter is the one that splits those lines most consistently. ``format`` has the
        user's encoding, and any delimiter or number of lines to skip. A table of a single column is
        refused, unless ``narrow`` is true.
        """
        self.content = content
        self.encoding = format.encoding
        self.skip = format.skip_rows or 0
        file = io.TextIOWrapper(io.BytesIO(content), format.encoding, newline="")
        self.rest = (line.removeprefix("\ufeff") or "\n" for line in file)
        self.lines = _read_first_lines(self.rest, self.skip)
        first = self.lines[0].strip('"\r\n') if self.lines else ""
        if "\0" in first:
            raise UnicodeError

        candidates = format.delimiter or _DELIMITERS
        if not self.skip and len(first) == 5 and first[:4] == "sep=":  # Excel's way of naming it.
            self.skip = 1
            candidates = format.delimiter or first[4]
        text = "".join(self.lines)
        present = [mark for mark in candidates if mark in text] or [candidates[-1]]
        samples = {
            mark: list(_parse_rows(self.lines, mark, self.skip, strict=False)) for mark in present
        }
        self.delimiter = max(samples, key=lambda mark: usual_width(samples[mark])[1])
        self.sample = samples[self.delimiter]
        if self.sample and usual_width(self.sample)[0] < 2 and not narrow:
            raise TableError(
                f"line {self.sample[0][0]} has only one column; if the columns are not separated "
                f"by {' or '.join(map(repr, candidates))}, say how, such as ",
                Option("delimiter", "space"),
            )

    def rows(self, layout: Layout) -> Iterator[Row]:
        """Return an iterator over this text file's non-blank rows, as (line number, cells).

        It begins at ``layout.start``, the line of the table's header or first row.
        """
        return _parse_rows(
            chain(self.lines, self.rest), self.delimiter, layout.start - 1, strict=True
        )

    def at_once(self, layout: Layout) -> tuple[pl.DataFrame, pl.Series] | None:
        """Parse all the data rows of this CSV-like file with polars's fast parser, if that is safe.

        ``layout`` gives the columns' names and the first line of data. Returns a frame of text, and
        each row's line number in the file. Returns None where that parser could misread the file:
        if a row may be short or span lines, or a column of numbers holds any word.
        """
        names = layout.names
        above = self.lines[: layout.body - 1]
        start = len("".join(above).encode())
        if self.content.startswith(codecs.BOM_UTF8):
            start += len(codecs.BOM_UTF8)
        # A repeated header would show as a word in this column of numbers.
        named_numeric = (k for k in layout.numeric if k < len(names) and not names[k].isdigit())
        witness = next(named_numeric, None if layout.recognisable else 0)
        if witness is None or not self._is_simple_text(start):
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
        column = raw.to_series(witness)
        if column.cast(pl.Float64, strict=False).null_count() > column.null_count():
            return None
        lines = pl.int_range(len(raw), eager=True) + layout.body
        return self._without_blank_rows(raw, lines, start)

    def _is_simple_text(self, start: int) -> bool:
        """Return whether the file is UTF-8 with an ordinary delimiter and ordinary line endings.

        It must also have no quotes or byte-order marks from the byte offset ``start`` on.
        """
        return (
            codecs.lookup(self.encoding).name in ("utf-8", "utf-8-sig")
            and self.delimiter.isascii()
            and self.delimiter != " "
            and not any(line.endswith("\r") or "\0" in line for line in self.lines)
            and not any(self.content.find(byte, start) >= 0 for byte in (b'"', codecs.BOM_UTF8[:1]))
        )

    def _without_blank_rows(
        self, raw: pl.DataFrame, lines: pl.Series, start: int
    ) -> tuple[pl.DataFrame, pl.Series] | None:
        """Drop the all-null rows from the parsed text ``raw``, and from its line numbers ``lines``.

        Returns both. Returns None if a line of the file may have had too few cells, which the
        parser would have padded with nulls unnoticed. ``start`` is the byte offset at which the
        rows begin in the file.
        """
        if not raw.to_series(-1).has_nulls():
            return raw, lines
        filled = raw.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
        raw, lines = raw.filter(filled), lines.filter(filled)
        if not raw.to_series(-1).has_nulls():
            return raw, lines
        # polars pads a short row with nulls, so only the number of delimiters can reveal one.
        expected = len(raw) * (raw.width - 1)
        if filled.all() and self.content.count(self.delimiter.encode(), start) == expected:
            return raw, lines
        return None


def _read_first_lines(lines: Iterator[str], skip: int) -> list[str]:
    """Take ``skip`` lines from an iterator, and then enough to show the table's layout."""
    taken = list(islice(lines, skip))
    numeric_run = 0
    for line in islice(lines, SAMPLE_ROWS):
        taken.append(line)
        numeric_run = numeric_run + 1 if _NUMERIC.fullmatch(line) else 0
        if numeric_run == _NUMERIC_ROWS:
            break
        if len(taken) >= skip + _WIDE_ROWS and len(taken) * len(line) > _WIDE_CHARACTERS:
            break
    return taken


def _parse_rows(lines: Iterable[str], delimiter: str, skip: int, strict: bool) -> Iterator[Row]:
    """Yield the line number and cells of each non-blank row, after skipping ``skip`` lines.

    With ``strict``, a stray or unclosed quote raises InputError.
    """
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
