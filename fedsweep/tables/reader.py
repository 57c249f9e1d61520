"""Reading a table as users save it: delimited text, Parquet or a workbook."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from fedsweep.errors import InputError
from fedsweep.tables.body import Body, check_size
from fedsweep.tables.delimited import SAMPLE_ROWS, Delimited
from fedsweep.tables.layout import Row, TableFormat, find_layout, trimmed
from fedsweep.tables.log import Log, Wording
from fedsweep.tables.table import Table

TEXT = (".csv", ".tsv", ".tab", ".txt", ".data")
PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
SUFFIXES = (*TEXT, *PARQUET, *WORKBOOKS)
FORMATS = "CSV or other delimited text, Parquet (.parquet) and workbooks (.xlsx, .xls, .ods)"
MAX_BYTES = 2**31
_NOT_TEXT = (".json", ".jsonl", ".ndjson", ".xml", ".html", ".arff", ".zip", ".gz", ".npz")
"""Some of these would pass for delimited text."""


def read_table(
    path: str | Path, format: TableFormat | None = None, categorical: Collection[str] = ()
) -> pl.DataFrame:
    """A table as Float64 and String columns, with null for missing values.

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
    wording: Wording = str,
    narrow: bool = False,
) -> Table:
    """Read a file's cells, in the format that its name says, or else as delimited text."""
    path, format = Path(path), format or TableFormat()
    empty = Table(path, pl.DataFrame(), pl.Series(), format, log=log or Log(), wording=wording)
    suffix = path.suffix.lower()
    try:
        if suffix in _NOT_TEXT:
            raise InputError(f"{suffix} files cannot be read as a table")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"it is larger than {MAX_BYTES >> 30} GiB; use a sample of its rows")
        content = path.read_bytes()
        if suffix in PARQUET:
            table = _parquet(empty, content)
        else:
            table = _sheet(empty, content) if suffix in WORKBOOKS else _text(empty, content, narrow)
        if table.raw.is_empty():
            raise InputError("there are no rows in it")
        for name in table.raw.columns:
            if name == "*" or (name.startswith("^") and name.endswith("$")):
                raise InputError(f"polars takes the column name {name!r} for a pattern; rename it")
        return table
    except InputError as error:
        known = suffix in SUFFIXES
        raise empty.error(f"{error}" + f". Tables are read from {FORMATS}" * (not known)) from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error


def _parquet(table: Table, content: bytes) -> Table:
    try:
        scan = pl.scan_parquet(content)
        height = scan.select(pl.len()).collect().item()
        check_size(height, len(scan.collect_schema()))
        return replace(table, raw=scan.collect(), lines=pl.int_range(1, height + 1, eager=True))
    except pl.exceptions.PolarsError as error:
        raise InputError(f"not a readable Parquet file ({error})") from error


def _sheet(table: Table, content: bytes) -> Table:
    from fedsweep.tables.workbook import sheet_rows

    rows, chosen = sheet_rows(content, table.format)
    if chosen is not None:
        table.note(f"read the sheet {chosen!r}, the only one that holds a table.")
    body = Body(find_layout(rows[:SAMPLE_ROWS], table.format))
    return _filled(table, rows, body, *body.read(rows))


def _text(table: Table, content: bytes, narrow: bool) -> Table:
    encoding = table.format.encoding
    try:
        text = Delimited(content, table.format, narrow)
        body = Body(find_layout(text.sample, table.format))
        raw, lines = text.at_once(body.layout) or body.read(text.rows(body.layout))
    except UnicodeError as error:
        raise InputError(
            f"this is not {encoding.removesuffix('-sig')} text; save it as UTF-8, or name "
            "its encoding, such as --encoding cp1252 or --encoding utf-16"
        ) from error
    except LookupError as error:
        raise InputError(f"--encoding {encoding!r} is not a text encoding") from error
    return _filled(replace(table, delimiter=text.delimiter), text.sample, body, raw, lines)


def _filled(
    table: Table, sample: list[Row], body: Body, raw: pl.DataFrame, lines: pl.Series
) -> Table:
    layout = body.layout
    table = replace(table, raw=raw, lines=lines, header=bool(layout.header), top=sample[:20])
    for _, title in layout.titles:
        table.note(f"skipped {_joined(title)} above the table.")
    if layout.header is None:
        table.log.notes.append(
            f"{table.path.name} has no header, so its columns are column_1 to {raw.columns[-1]}."
        )
    if layout.units:
        table.note(f"skipped {_joined(layout.units[1])} below the header.")
    for line, row in body.skipped[:10]:
        table.note(f"skipped {_joined(row)} on line {line}.", changed=row != layout.header)
    if len(body.skipped) > 10:
        table.note(f"skipped {len(body.skipped) - 10:,} more titles and headers.")
    if totals := body.totals(raw, lines):
        is_total = pl.int_range(len(raw), eager=True).is_in(totals)
        table.drop(is_total, "of totals", warn=False)
        return table.keep(np.flatnonzero(~is_total))
    return table


def _joined(cells: list[str]) -> str:
    return f"{', '.join(filter(None, trimmed(cells)))!r:.80}"
