"""Rows from a sheet of an Excel or OpenDocument workbook, as a text file would hold them."""

import datetime
import io
import re
from collections.abc import Iterator

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from fedsweep.errors import InputError, unknown
from fedsweep.tables.body import check_size
from fedsweep.tables.layout import Row
from fedsweep.tables.options import Option, TableError, TableFormat, either


def sheet_rows(content: bytes, format: TableFormat) -> tuple[list[Row], str | None]:
    """The rows that are not blank, and the sheet's name if it was chosen among several."""
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheet, chosen = _sheet(book, format.sheet)
        check_size(sheet.total_height + 1, sheet.total_width + 1)
        cells = sheet.to_python()
    except CalamineError as error:
        raise InputError(f"not a readable workbook ({error})") from error
    rows = enumerate(cells, sheet.start[0] + 1 if sheet.start else 1)
    texts = ((line, list(_texts(row, format.decimal or "."))) for line, row in rows)
    skip = format.skip_rows or 0
    return [at for at in texts if at[0] > skip and "".join(at[1]).strip()], chosen


def _sheet(book: CalamineWorkbook, given: str | None) -> tuple[CalamineSheet, str | None]:
    names = book.sheet_names
    if given is not None:
        numbered = {str(position): name for position, name in enumerate(names, 1)}
        name = (numbered | {n.casefold(): n for n in names}).get(given.casefold())
        if name is None:
            raise unknown("sheet", given, names)
        return book.get_sheet_by_name(name), None
    shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
    if not (sheets := [book.get_sheet_by_name(name) for name in shown]):
        raise InputError("it has no visible sheet")
    largest = max(sheets, key=lambda sheet: sheet.height * sheet.width)
    # A cover or a page of notes is far smaller than the table.
    tables = [s for s in sheets if s.width > 1 and s.height > max(2, largest.height / 5)]
    if len(tables) > 1:
        options = either(Option("sheet", repr(sheet.name)) for sheet in tables[:10])
        raise TableError(f"it has {len(tables)} sheets that could be the table; pass ", *options)
    sheet = tables[0] if tables else largest
    return sheet, sheet.name if len(sheets) > 1 else None


def _texts(row: list, decimal: str) -> Iterator[str]:
    for cell in row:
        if isinstance(cell, datetime.timedelta):
            cell = cell / datetime.timedelta(days=1)
        if isinstance(cell, float):
            # With a fourth decimal, 1.234 cannot be taken for a thousand.
            text = re.sub(r"(\.\d{3})$", r"\g<1>0", repr(cell).removesuffix(".0"))
            yield text.replace(".", decimal)
        else:
            yield str(cell)
