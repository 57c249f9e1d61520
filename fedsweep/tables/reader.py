"""Reading a CSV or Parquet file as users save it.

``open_table`` reads the cells and ``Table.column`` interprets one column, so a remarks column that
nobody uses cannot stop a run. ``read_table`` does both for a whole file.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

import polars as pl

from fedsweep.errors import InputError, unknown
from fedsweep.tables import cells
from fedsweep.tables.layout import Layout, Row, TableFormat, find_layout, rows

MAX_CELLS = 50_000_000
_SAMPLE_LINES = 500
_CHUNK_CELLS = 200_000
_NUMERIC_SHARE = 0.8
"""With this share of numbers among a column's cells or values, the others are mistakes."""


@dataclass(frozen=True)
class Table:
    path: Path
    raw: pl.DataFrame
    """Cells as read: all text for a delimited file."""
    lines: pl.Series
    """Each row's line in a delimited file, or its number in a Parquet file."""
    format: TableFormat
    delimiter: str | None = None
    notes: list[str] = field(default_factory=list)
    """What was assumed in reading, for the user to see."""

    def keep(self, rows: pl.Series) -> "Table":
        """The rows at these positions."""
        return replace(self, raw=self.raw[rows], lines=self.lines[rows])

    def place(self, row: int) -> str:
        return f"{'on line' if self.delimiter else 'in row'} {self.lines[row]}"

    def text(self, name: str) -> pl.Series:
        """A column as text without surrounding spaces; null only where empty."""
        if name not in self.raw.columns:
            raise InputError(f"{self.path}: {unknown('column', name, self.raw.columns)}")
        column = self.raw[name]
        try:
            text = column.cast(pl.String).str.strip_chars()
        except pl.exceptions.PolarsError:
            raise self._error(name, f"holds {column.dtype}, not numbers or text") from None
        if column.dtype.is_float():
            text = text.str.strip_suffix(".0").set(column.is_nan(), None)
        return cells.without_missing(text, [""])

    def categories(self, name: str) -> pl.Series:
        return cells.without_missing(self.text(name), [*cells.MISSING, *self.format.missing])

    def column(self, name: str) -> pl.Series:
        """A column as Float64 if it holds numbers or dates, else as String. Missing is null."""
        if name in self.raw.columns and self.raw[name].dtype.is_numeric():
            numbers = self.raw[name].cast(pl.Float64).fill_nan(None)
        else:
            text = self.categories(name)
            present = cells.without_missing(text, cells.NO_NUMBER)
            count = present.count()
            if count and (days := cells.iso_dates(present)) is not None:
                return days
            if count and cells.looks_like_dates(present):
                raise self._error(
                    name,
                    f"has dates such as {self._cell(present, present.is_not_null())}; write "
                    "them as YYYY-MM-DD, or name the column in --categorical",
                )
            if self._plain(present):
                numbers = present.cast(pl.Float64)
            elif (parsed := self._numbers(present)) is None:
                return text
            else:
                numbers = parsed
        markers = pl.Series(self.format.missing, dtype=pl.String).cast(pl.Float64, strict=False)
        numbers = numbers.set(numbers.is_in(markers.drop_nulls().to_list()), None)
        if not (finite := numbers.is_finite()).all():
            raise self._error(
                name,
                f"has {self._cell(self.text(name), ~finite)}, which is not finite; "
                "correct it, or pass it as --missing",
            )
        return numbers

    def _plain(self, text: pl.Series) -> bool:
        """The common case: all numbers as a program writes them, and no reason to doubt that."""
        if self.format.decimal == "," or not cells.all_plain(text):
            return False
        return self.delimiter == "," or bool(text.str.contains(r"\.(\d\d?|\d{4,})$").any())

    def _numbers(self, text: pl.Series) -> pl.Series | None:
        readings = cells.readings(text)
        numeric = readings["."].is_not_null() | readings[","].is_not_null()
        if not numeric.any() or (
            numeric.sum() < _NUMERIC_SHARE * text.count()
            and text.filter(numeric).n_unique() < _NUMERIC_SHARE * text.drop_nulls().n_unique()
        ):
            return None
        mark = self.format.decimal or self._decimal_mark(text, readings)
        if (bad := text.is_not_null() & readings[mark].is_null()).any():
            cause = (
                f"does not fit the decimal mark {mark!r}; correct it, or set --decimal"
                if numeric.filter(bad)[0]
                else "is no number; correct it, pass it as --missing, or name the column in "
                "--categorical"
            )
            raise self._error(text.name, f"holds numbers, but {self._cell(text, bad)} {cause}")
        return readings[mark]

    def _decimal_mark(self, text: pl.Series, readings: dict[str, pl.Series]) -> str:
        if readings["."].count() != readings[","].count():
            return max(readings, key=lambda mark: readings[mark].count())
        differs = readings["."] != readings[","]
        if not differs.any():
            return "."
        if len(self._marks_seen) == 1:
            return next(iter(self._marks_seen))
        if self.delimiter != ";" and not text.str.contains(",", literal=True).any():
            return "."
        raise self._error(
            text.name,
            f"has {self._cell(text, differs)}, which could have decimals or thousands; "
            "pass --decimal . or --decimal ,",
        )

    @cached_property
    def _marks_seen(self) -> set[str]:
        """The decimal marks that some column of the file can only be read with."""
        marks = set()
        for name, kind in self.raw.schema.items():
            if kind == pl.String:
                text = cells.without_missing(self.categories(name), cells.NO_NUMBER)
                readings = cells.readings(text.drop_nulls().head(10_000))
                fitting = [mark for mark, numbers in readings.items() if not numbers.has_nulls()]
                if len(fitting) == 1:
                    marks.add(fitting[0])
        return marks

    def _cell(self, text: pl.Series, where: pl.Series) -> str:
        row = where.arg_true()[0]
        return f"{text[row]!r:.60} {self.place(row)}"

    def _error(self, name: str, problem: str) -> InputError:
        return InputError(f"{self.path}: column {name!r} {problem}")


def read_table(
    path: str | Path, format: TableFormat | None = None, categorical: Collection[str] = ()
) -> pl.DataFrame:
    """A CSV or Parquet file as Float64 and String columns, with null for missing values.

    Without a header the columns are ``column_1``, ``column_2`` and so on. Those named in
    ``categorical`` stay text. An ambiguous file raises InputError, naming the option to set.
    """
    table = open_table(path, format)
    forced = {name: table.categories(name) for name in categorical}
    return pl.DataFrame(
        {name: forced[name] if name in forced else table.column(name) for name in table.raw.columns}
    )


def open_table(path: str | Path, format: TableFormat | None = None) -> Table:
    """Read a file's cells: Parquet if its name says so, else delimited text."""
    path, format = Path(path), format or TableFormat()
    suffix = path.suffix.lower()
    try:
        if suffix in (".xlsx", ".xls", ".ods", ".zip", ".gz", ".json"):
            raise InputError(f"{suffix} files cannot be read; save the table as CSV or Parquet")
        table = _parquet(path, format) if suffix in (".parquet", ".pq") else _text(path, format)
        if table.raw.is_empty():
            raise InputError("there are no rows in it")
        for name in table.raw.columns:
            if name == "*" or (name.startswith("^") and name.endswith("$")):
                raise InputError(f"polars takes the column name {name!r} for a pattern; rename it")
        return table
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error


def _parquet(path: Path, format: TableFormat) -> Table:
    with path.open("rb") as file:
        try:
            scan = pl.scan_parquet(file)
            height = scan.select(pl.len()).collect().item()
            _check_size(height, len(scan.collect_schema()))
            return Table(path, scan.collect(), pl.int_range(1, height + 1, eager=True), format)
        except pl.exceptions.PolarsError as error:
            raise InputError(f"not a readable Parquet file ({error})") from error


def _text(path: Path, format: TableFormat) -> Table:
    try:
        with path.open(encoding=format.encoding, newline="") as file:
            sample = list(islice(file, (format.skip_rows or 0) + _SAMPLE_LINES))
            layout = find_layout(sample, format)
            names = _names(layout)
            body = _body(rows(chain(sample, file), layout.delimiter, layout.skipped, True), layout)
            lines: list[int] = []
            chunks = [pl.DataFrame(schema=dict.fromkeys(names, pl.String))]
            while chunk := list(islice(body, _CHUNK_CELLS // len(names) + 1)):
                lines += (line for line, _ in chunk)
                _check_size(len(lines), len(names))
                columns = zip(*(row for _, row in chunk), strict=False)
                chunks.append(pl.DataFrame(dict(zip(names, columns, strict=False))))
    except UnicodeError as error:
        raise InputError(
            f"this is not {format.encoding.removesuffix('-sig')} text; save it as UTF-8, or name "
            "its encoding, such as --encoding cp1252 or --encoding utf-16"
        ) from error
    except LookupError as error:
        raise InputError(f"--encoding {format.encoding!r} is not a text encoding") from error
    notes = [f"{path.name}: skipped {title!r:.80} above the table." for title in layout.titles]
    if layout.header is None:
        notes.append(f"{path.name} has no header, so its columns are column_1 to {names[-1]}.")
    raw = pl.concat(chunks, rechunk=True)
    return Table(path, raw, pl.Series(lines, dtype=pl.Int64), format, layout.delimiter, notes)


def _names(layout: Layout) -> list[str]:
    header = layout.header or [""] * layout.width
    names = [name or f"column_{position}" for position, name in enumerate(header, 1)]
    if any("\0" in name for name in names):
        raise UnicodeError
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InputError(f"the header on line {layout.skipped + 1} has {twice!r} twice")
    return names


def _body(table: Iterator[Row], layout: Layout) -> Iterator[Row]:
    """The rows of data. The header may recur, as it does in files that were joined end to end."""
    header = next(table)[1] if layout.header else None
    for line, row in table:
        if len(row) != layout.width and (
            len(row) < layout.width or "".join(row[layout.width :]).strip()
        ):
            raise InputError(
                f"line {line} has {len(row)} cells, but the table that starts on line "
                f"{layout.skipped + 1} has {layout.width} columns; correct or remove the line, or "
                "set --delimiter or --skip-rows"
            )
        if row != header:
            yield line, row


def _check_size(height: int, width: int) -> None:
    if height * width > MAX_CELLS:
        raise InputError(f"it has more than {MAX_CELLS:,} cells; use a sample of its rows")
