"""This module reads a table from delimited text, Parquet, a workbook or a statistics file."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import polars as pl

from fedsweep.errors import InputError, join_at_most
from fedsweep.tables.body import Body
from fedsweep.tables.delimited import SAMPLE_ROWS, Delimited
from fedsweep.tables.layout import Row, find_layout, trimmed
from fedsweep.tables.notices import Log
from fedsweep.tables.options import Option, Spelling, TableError, TableFormat, as_flag, either
from fedsweep.tables.table import Table

TEXT = (".csv", ".tsv", ".tab", ".txt", ".data")
PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
STATISTICAL = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
"""The suffixes of Stata, SPSS and SAS files, each with the function of pyreadstat that reads it."""
SUFFIXES = (*TEXT, *PARQUET, *WORKBOOKS, *STATISTICAL)
FORMATS = (
    "CSV or other delimited text, Parquet (.parquet), workbooks (.xlsx, .xls, .ods), and files of "
    "Stata (.dta), SPSS (.sav) and SAS (.sas7bdat, .xpt)"
)
MAX_BYTES = 2**31
_MANY_CELLS = 1_000_000
"""In a table with more cells than this, measurements are stored as floats to save memory."""
_NOT_TEXT = (".json", ".jsonl", ".ndjson", ".xml", ".html", ".arff")
"""These formats are refused by name, since some of them would pass for delimited text."""
_BINARY = (
    ".zip",
    ".gz",
    ".bz2",
    ".xz",
    ".zst",
    ".7z",
    ".rar",
    ".tar",
    ".npz",
    ".npy",
    ".mat",
    ".rds",
    ".rda",
    ".rdata",
    ".pkl",
    ".pickle",
    ".feather",
    ".arrow",
    ".orc",
    ".avro",
    ".h5",
    ".hdf5",
    ".db",
    ".sqlite",
    ".duckdb",
    ".mdb",
    ".accdb",
    ".dbf",
    ".jmp",
    ".numbers",
    ".pdf",
    ".doc",
    ".docx",
    ".png",
    ".jpg",
    ".jpeg",
)


def read_table(
    path: str | Path, format: TableFormat | None = None, categorical: Collection[str] = ()
) -> pl.DataFrame:
    """Read a table into a frame of Float64 and String columns, with null for missing values.

    Without a header the columns are ``column_1``, ``column_2`` and so on. Those named in
    ``categorical`` stay text. An ambiguous file raises InputError, naming the option to set.
    """
    table = open_table(path, format)
    forced = {table.find(name): table.categories(name) for name in categorical}
    return pl.DataFrame(
        [forced[name] if name in forced else table.column(name) for name in table.raw.columns]
    )


def open_table(
    path: str | Path,
    format: TableFormat | None = None,
    log: Log | None = None,
    spell: Spelling = as_flag,
    narrow: bool = False,
    as_written: bool = False,
) -> Table:
    """Read a file's cells into a ``Table``, whose columns are interpreted only when asked for.

    The file is read in the format that its suffix says, or else as delimited text.

    Args:
        path: The file, or a folder that holds exactly one table.
        log: Where to record what is inferred about the file.
        spell: Writes the options that messages advise, as flags or as a config's keys.
        narrow: Whether delimited text may have just one column.
        as_written: Whether to convert no cell on the evidence of other rows. Text then stays text,
            and the codes in a Stata, SPSS or SAS file are not replaced by their labels.
    """
    path = table_in(Path(path))
    format = format or TableFormat()
    empty = Table(path, pl.DataFrame(), pl.Series(), format, log=log or Log(), spell=spell)
    suffix = path.suffix.lower()
    try:
        table = _read_file(empty, suffix, narrow, as_written)
        _check_contents(table.raw)
        plain = table.delimiter == "," and not format.decimal and not as_written
        if plain and table.raw.height * table.raw.width > _MANY_CELLS:
            return replace(table, raw=pl.DataFrame([_compact(column) for column in table.raw]))
        return table
    except InputError as error:
        parts = error.parts if isinstance(error, TableError) else (str(error),)
        formats = "" if suffix in SUFFIXES else f". Tables are read from {FORMATS}"
        raise empty.error(*parts, formats) from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error


def _read_file(empty: Table, suffix: str, narrow: bool, as_written: bool) -> Table:
    """Return the table ``empty``, which has a path but no cells yet, filled from its file.

    The file name's ``suffix`` chooses the reader. With ``narrow``, delimited text may have just one
    column. With ``as_written``, the numeric codes in a Stata, SPSS or SAS file are not replaced by
    their text labels. Raises InputError for an unsupported or oversized file.
    """
    if suffix in _NOT_TEXT:
        raise InputError(f"{suffix} files cannot be read as a table")
    if suffix in _BINARY:
        raise InputError(f"{suffix} is a binary format that cannot be read as a table")
    if empty.path.stat().st_size > MAX_BYTES:
        raise InputError(f"it is larger than {MAX_BYTES >> 30} GiB; use a sample of its rows")
    content = empty.path.read_bytes()
    if suffix in PARQUET or suffix in STATISTICAL:
        return _read_typed_file(empty, content, suffix, as_written)
    if suffix in WORKBOOKS:
        return _read_workbook(empty, content)
    return _read_delimited(empty, content, narrow)


def _check_contents(raw: pl.DataFrame) -> None:
    """Refuse a table that has no rows, or a column name that polars would take for a pattern."""
    if raw.is_empty():
        raise InputError("there are no rows in it")
    for name in raw.columns:
        if name == "*" or (name.startswith("^") and name.endswith("$")):
            raise InputError(f"polars takes the column name {name!r} for a pattern; rename it")


def _compact(column: pl.Series) -> pl.Series:
    """Convert a text column of plain decimal measurements to floats, which take half the memory.

    Any other column, such as one of codes, is returned unchanged.
    """
    first = column.head(99)
    if first.n_unique() < 50 or not first.str.contains(r"\.\d*[1-9]").any():
        return column
    numbers = column.cast(pl.Float64, strict=False)
    return numbers.rechunk() if numbers.null_count() == column.null_count() else column


def table_in(path: Path) -> Path:
    """Return the path of the one table in a folder, or ``path`` itself if it is not a folder.

    Hidden files, lock files and a README do not count. Raises InputError for none or several.
    """
    if not path.is_dir():
        return path
    files = sorted(file for file in path.iterdir() if file.suffix.lower() in SUFFIXES)
    tables = [file for file in files if not file.name.lower().startswith((".", "~$", "readme"))]
    if not tables:
        raise InputError(f"the folder {path} holds no table")
    if len(tables) > 1:
        names = join_at_most((table.name for table in tables), 5)
        raise InputError(
            f"the folder {path} holds {len(tables)} tables ({names}); name one of them"
        )
    return tables[0]


def _read_typed_file(table: Table, content: bytes, suffix: str, as_written: bool) -> Table:
    """Return the table filled from a Parquet, Stata, SPSS or SAS file's bytes, ``content``.

    These files give their columns' names and types, and ``suffix`` says which format it is. Numeric
    codes are replaced by the text labels that the file defines for them, unless ``as_written`` is
    true.
    """
    if suffix in PARQUET:
        from fedsweep.tables.parquet import read_parquet

        raw = read_parquet(content)
    else:
        from fedsweep.tables.statistical import read_statistical, with_labels

        raw, value_labels = read_statistical(content, STATISTICAL[suffix])
        table = replace(table, value_labels=value_labels)
        if not as_written:
            raw = with_labels(raw, value_labels)
    return replace(table, raw=raw, lines=pl.int_range(1, len(raw) + 1, eager=True))


def _read_workbook(table: Table, content: bytes) -> Table:
    """Return a copy of the empty ``table`` with the cells of a workbook's bytes, ``content``.

    The workbook is an Excel or OpenDocument file. The table's own options say which sheet to read,
    and how.
    """
    from fedsweep.tables.workbook import sheet_rows

    rows, chosen = sheet_rows(content, table.format)
    if chosen is not None:
        table.note("sheet", sheet=chosen)
    body = Body(find_layout(rows[:SAMPLE_ROWS], table.format))
    return _fill_table(table, rows, body, *body.read(rows))


def _read_delimited(table: Table, content: bytes, narrow: bool) -> Table:
    """Return a copy of the empty ``table`` with the cells of a CSV-like file's bytes.

    The delimiter and the header are detected, unless the table's options give them. A file with a
    single column is refused, unless ``narrow`` is true.
    """
    encoding = table.format.encoding
    try:
        text = Delimited(content, table.format, narrow)
        body = Body(find_layout(text.sample, table.format))
        raw, lines = text.at_once(body.layout) or body.read(text.rows(body.layout))
    except UnicodeError as error:
        if b"\0\0\0\0" in content[:10_000]:  # No encoding of text has that.
            raise InputError("this is a binary file, and not delimited text") from error
        raise TableError(
            f"this is not {encoding.removesuffix('-sig')} text; save it as UTF-8, or name "
            "its encoding, such as ",
            *either(Option("encoding", name) for name in ("cp1252", "utf-16")),
        ) from error
    except LookupError as error:
        raise TableError(Option("encoding", repr(encoding)), " is not a text encoding") from error
    return _fill_table(replace(table, delimiter=text.delimiter), text.sample, body, raw, lines)


def _fill_table(
    table: Table, sample: list[Row], body: Body, raw: pl.DataFrame, lines: pl.Series
) -> Table:
    """Return the table with the cells ``raw``, less any rows of totals, and log what was skipped.

    ``sample`` has the file's first rows, and ``lines`` has the line number of each row of ``raw``.
    ``body`` is the reader of the data rows, which knows the header and the titles and footers that
    it skipped.
    """
    layout = body.layout
    table = replace(table, raw=raw, lines=lines, header=bool(layout.header), top=sample[:20])
    if layout.titles:
        table.note("titles", lines=len(layout.titles), example=_quote_rows(layout.titles))
    if layout.header is None:
        table.note("no header", last=raw.columns[-1])
    if layout.units:
        table.note("units", example=_quote_rows([layout.units]))
    if body.skipped:
        table.note("further titles", lines=len(body.skipped), example=_quote_rows(body.skipped))
    totals = body.totals(raw, lines)
    left_out = list(body.skipped)
    for row in totals:
        left_out.append((lines[row], [cell or "" for cell in raw.row(row)]))
    if layout.units:
        left_out.append(layout.units)
    if layout.header is None:
        left_out += layout.titles
    table = replace(table, left_out=left_out)
    if totals:
        return table.drop(pl.int_range(len(raw), eager=True).is_in(totals), "of totals", warn=False)
    return table


def _quote_rows(rows: list[Row]) -> str:
    """Return a phrase that quotes up to ten rows with their line numbers, as a notice's example."""
    texts = ((line, ", ".join(filter(None, trimmed(cells)))) for line, cells in rows)
    return "found " + join_at_most((f"{text!r:.80} on line {line}" for line, text in texts), 10)
