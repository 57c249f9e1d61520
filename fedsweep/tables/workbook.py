"""This module reads an Excel or OpenDocument workbook's rows as a text file would hold them."""

import contextlib
import io
import pickle
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import Any

from fedsweep.errors import InputError, unknown_name_error
from fedsweep.limits import most_expanded, too_expanded
from fedsweep.tables.body import check_size
from fedsweep.tables.layout import Row
from fedsweep.tables.options import Option, TableError, TableFormat, either

_FAR = 1000
"""A last row that lies this many rows below the one before it is no part of the table."""
_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})(\d{1,7})"[^<>]{0,200}(?<!/)><[vif]')


def sheet_rows(content: bytes, format: TableFormat) -> tuple[list[Row], str | None]:
    """Read the sheet that holds the table in a workbook's bytes, and return its non-blank rows.

    Each row is its number and a list of its cells as text. ``format`` may name the sheet, and rows
    to skip. The second result is the sheet's name if it was chosen among several, and otherwise
    None.
    """
    sheet = _read_in_subprocess(content, format)
    if "error" in sheet:
        raise InputError(sheet["error"])
    if "known" in sheet:
        raise unknown_name_error("sheet", str(format.sheet), sheet["known"])
    candidates = sheet.get("candidates")
    if candidates:
        options = either(Option("sheet", repr(name)) for name in candidates[:10])
        raise TableError(
            f"it has {len(candidates)} sheets that could be the table; pass ", *options
        )
    rows = [row for row in sheet["rows"] if row[0] > (format.skip_rows or 0)]
    if len(rows) > 1:
        check_size(len(rows), len(rows[0][1]))
        last_line, last_cells = rows[-1]
        first_filled = next(k for k, cell in enumerate(last_cells) if cell.strip())
        _refuse_stray(_column_letters(sheet["left"] + first_filled), last_line, rows[-2][0])
    return rows, sheet["chosen"]


def _read_in_subprocess(content: bytes, format: TableFormat) -> Any:
    """Parse a workbook's bytes in a child process with a memory limit, and return its result.

    The child runs ``sheets.py``, with the sheet and decimal mark that ``format`` gives. The result
    is the dict from ``sheets.read``, which has the sheet's ``rows`` as text, or else says why no
    sheet could be read. Raises InputError if the child fails or runs out of memory.
    """
    arguments = [str(most_expanded(len(content))), format.decimal or "."]
    if format.sheet is not None:
        arguments.append(format.sheet)
    # With -P, the modules beside it do not hide Python's own.
    command = [sys.executable, "-P", str(Path(__file__).with_name("sheets.py")), *arguments]
    result = subprocess.run(command, input=content, capture_output=True)
    if result.returncode:
        if not re.search(rb"MemoryError|memory allocation|capacity overflow", result.stderr):
            raise InputError(f"not a readable workbook ({result.stderr[-200:].decode('latin-1')})")
        _refuse_stray_in_xlsx(content)
        raise too_expanded(len(content), "save the table as CSV; else look for a stray cell")
    return pickle.loads(result.stdout)


def _column_letters(column: int) -> str:
    """Return a spreadsheet column's letters, given its number from 0: A for 0, and AA for 26."""
    return (_column_letters(column // 26 - 1) if column >= 26 else "") + chr(ord("A") + column % 26)


def _refuse_stray(column: str, row: int, above: int) -> None:
    """Raise InputError if a sheet's last filled cell lies far below the rest of the table.

    ``column`` and ``row`` are that cell's letters and number, and ``above`` is the number of the
    nearest filled row above it.
    """
    if row - above > _FAR:
        raise InputError(
            f"the cell {column}{row} lies far below the table, which ends in row {above:,}; "
            "delete that cell"
        )


def _refuse_stray_in_xlsx(content: bytes) -> None:
    """Search an xlsx file's XML for a stray cell far below the table, and refuse it if found.

    The blank cells above such a cell may be what made the workbook run out of memory.
    """
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(content)) as book:
        sheets = [member for member in book.infolist() if "/worksheets/" in member.filename]
        if sum(sheet.file_size for sheet in sheets) > most_expanded(len(content)):
            return
        for sheet in sheets:
            cells = _FILLED_CELL.finditer(book.read(sheet))
            column_by_row = {int(cell[2]): cell[1].decode() for cell in cells}
            rows = sorted(column_by_row)
            if len(rows) > 1:
                _refuse_stray(column_by_row[rows[-1]], rows[-1], rows[-2])
