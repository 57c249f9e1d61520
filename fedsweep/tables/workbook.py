"""Rows from a sheet of an Excel or OpenDocument workbook, as a text file would hold them."""

import contextlib
import io
import pickle
import re
import subprocess
import sys
import zipfile
from pathlib import Path

from fedsweep.errors import InputError, unknown
from fedsweep.limits import most_expanded, too_expanded
from fedsweep.tables.body import check_size
from fedsweep.tables.layout import Row
from fedsweep.tables.options import Option, TableError, TableFormat, either

_FAR = 1000
"""A last row that lies this many rows below the one before it is no part of the table."""
_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})(\d{1,7})"[^<>]{0,200}(?<!/)><[vif]')


def sheet_rows(content: bytes, format: TableFormat) -> tuple[list[Row], str | None]:
    """The rows that are not blank, and the sheet's name if it was chosen among several."""
    arguments = [str(most_expanded(len(content))), format.decimal or "."]
    arguments += [] if format.sheet is None else [format.sheet]
    # With -P, the modules beside it do not hide Python's own.
    command = [sys.executable, "-P", str(Path(__file__).with_name("sheets.py")), *arguments]
    result = subprocess.run(command, input=content, capture_output=True)
    if result.returncode:
        if not re.search(rb"MemoryError|memory allocation|capacity overflow", result.stderr):
            raise InputError(f"not a readable workbook ({result.stderr[-200:].decode('latin-1')})")
        _refuse_stray_in_xlsx(content)
        raise too_expanded(len(content), "save the table as CSV; else look for a stray cell")
    found = pickle.loads(result.stdout)
    if "error" in found:
        raise InputError(found["error"])
    if "known" in found:
        raise unknown("sheet", str(format.sheet), found["known"])
    if names := found.get("candidates"):
        options = either(Option("sheet", repr(name)) for name in names[:10])
        raise TableError(f"it has {len(names)} sheets that could be the table; pass ", *options)
    rows = [row for row in found["rows"] if row[0] > (format.skip_rows or 0)]
    if len(rows) > 1:
        check_size(len(rows), len(rows[0][1]))
        column = found["left"] + next(at for at, cell in enumerate(rows[-1][1]) if cell.strip())
        _refuse_stray(_letters(column), rows[-1][0], rows[-2][0])
    return rows, found["chosen"]


def _letters(column: int) -> str:
    """A column's name, from its number from 0."""
    return (_letters(column // 26 - 1) if column >= 26 else "") + chr(ord("A") + column % 26)


def _refuse_stray(column: str, row: int, above: int) -> None:
    if row - above > _FAR:
        raise InputError(
            f"the cell {column}{row} lies far below the table, which ends in row {above:,}; "
            "delete that cell"
        )


def _refuse_stray_in_xlsx(content: bytes) -> None:
    """The blank cells above a stray one may be what filled the memory."""
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(content)) as book:
        sheets = [each for each in book.infolist() if "/worksheets/" in each.filename]
        for sheet in sheets * (sum(s.file_size for s in sheets) <= most_expanded(len(content))):
            rows = {int(at[2]): at[1].decode() for at in _FILLED_CELL.finditer(book.read(sheet))}
            if len(lines := sorted(rows)) > 1:
                _refuse_stray(rows[lines[-1]], lines[-1], lines[-2])
