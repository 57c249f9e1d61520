"""This program reads a workbook from standard input, under a limit on its memory.

calamine builds a whole sheet, with a copy of a shared text in each cell, before its size can be
asked. So it runs in a process of its own, which loads nothing else so as to start quickly.

Arguments: the limit in bytes; the decimal mark; and the sheet's name or number, if one is given.
It writes a pickled dict with the ``rows`` as text, or with what stands in the way.
"""

import contextlib
import datetime
import io
import pickle
import re
import sys
from collections.abc import Iterator
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum


def read(content: bytes, decimal: str, given: str | None = None) -> dict[str, Any]:
    """Choose the sheet of a workbook that holds the table, and return its rows as text.

    ``given`` is a sheet's name or position from 1, and ``decimal`` is the decimal mark to write.

    On success the dict has the non-blank ``rows`` with their numbers, the count of empty columns to
    their ``left``, and the sheet's name if it was ``chosen`` among several. Otherwise it has an
    ``error``, the ``known`` names where ``given`` is none of them, or several ``candidates``.
    """
    book = CalamineWorkbook.from_filelike(io.BytesIO(content))
    names = book.sheet_names
    shown = [
        sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible
    ]
    if given is not None:
        numbered = {str(position): name for position, name in enumerate(names, 1)}
        named = {name.casefold(): name for name in names}
        wanted = (numbered | named).get(given.casefold())
        if wanted is None:
            return {"known": names}
        shown = [wanted]
    sheets = [book.get_sheet_by_name(name) for name in shown]
    if not sheets:
        return {"error": "it has no visible sheet"}
    largest = max(sheets, key=lambda sheet: sheet.height * sheet.width)
    # A cover or a page of notes is far smaller than the table.
    tables = [
        sheet for sheet in sheets if sheet.width > 1 and sheet.height > max(2, largest.height / 5)
    ]
    if len(tables) > 1:
        return {"candidates": [sheet.name for sheet in tables]}
    sheet = tables[0] if tables else largest
    top, left = sheet.start or (0, 0)
    texts = (list(_cells_as_text(row, decimal)) for row in sheet.to_python())
    rows = [(line, row) for line, row in enumerate(texts, top + 1) if "".join(row).strip()]
    return {"rows": rows, "left": left, "chosen": sheet.name if len(sheets) > 1 else None}


def _cells_as_text(row: list[Any], decimal: str) -> Iterator[str]:
    """Yield each of a row's cells as text, with a duration as a number of days."""
    for cell in row:
        if isinstance(cell, datetime.timedelta):
            cell = cell / datetime.timedelta(days=1)
        if isinstance(cell, float):
            # With a fourth decimal, 1.234 cannot be taken for a thousand.
            text = re.sub(r"(\.\d{3})$", r"\g<1>0", repr(cell).removesuffix(".0"))
            yield text.replace(".", decimal)
        else:
            yield str(cell)


if __name__ == "__main__":
    with contextlib.suppress(ImportError, ValueError):  # Windows has no such limit.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv[1]),) * 2)
    try:
        result = read(sys.stdin.buffer.read(), *sys.argv[2:])
    except CalamineError as error:
        result = {"error": f"not a readable workbook ({error})"}
    pickle.dump(result, sys.stdout.buffer)
