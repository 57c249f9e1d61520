"""A program that reads a workbook from standard input, under a limit on its memory.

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
    book = CalamineWorkbook.from_filelike(io.BytesIO(content))
    names = book.sheet_names
    shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
    if given is not None:
        numbered = {str(position): name for position, name in enumerate(names, 1)}
        if (name := (numbered | {n.casefold(): n for n in names}).get(given.casefold())) is None:
            return {"known": names}
        shown = [name]
    if not (sheets := [book.get_sheet_by_name(name) for name in shown]):
        return {"error": "it has no visible sheet"}
    largest = max(sheets, key=lambda sheet: sheet.height * sheet.width)
    # A cover or a page of notes is far smaller than the table.
    tables = [s for s in sheets if s.width > 1 and s.height > max(2, largest.height / 5)]
    if len(tables) > 1:
        return {"candidates": [sheet.name for sheet in tables]}
    sheet = tables[0] if tables else largest
    top, left = sheet.start or (0, 0)
    texts = (list(_texts(row, decimal)) for row in sheet.to_python())
    rows = [(line, row) for line, row in enumerate(texts, top + 1) if "".join(row).strip()]
    return {"rows": rows, "left": left, "chosen": sheet.name if len(sheets) > 1 else None}


def _texts(row: list[Any], decimal: str) -> Iterator[str]:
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
        found = read(sys.stdin.buffer.read(), *sys.argv[2:])
    except CalamineError as error:
        found = {"error": f"not a readable workbook ({error})"}
    pickle.dump(found, sys.stdout.buffer)
