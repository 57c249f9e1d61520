import datetime

import openpyxl
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from fedsweep import InputError
from fedsweep.tables.layout import TableFormat
from fedsweep.tables.reader import open_table, read_table

ROWS = [
    ["age", "rate", "typed", "seen", "member", "city"],
    [34, 1.234, "0,5", datetime.datetime(1970, 1, 2, 6), True, "Zürich"],
    [None, 2.125, "1,25", datetime.date(1970, 2, 1), False, "Lyon"],
    [29, 7, "3", datetime.date(1970, 1, 1), True, None],
]
EXPECTED = pl.DataFrame(
    {
        "age": [34.0, None, 29],
        "rate": [1.234, 2.125, 7],
        "typed": [0.5, 1.25, 3],
        "seen": [1.25, 31, 0],
        "member": ["True", "False", "True"],
        "city": ["Zürich", "Lyon", None],
    }
)


@pytest.fixture
def book(tmp_path):
    def book(hidden=(), **sheets):
        workbook = openpyxl.Workbook()
        workbook.remove(workbook.active)
        for name, rows in sheets.items():
            sheet = workbook.create_sheet(name)
            sheet.sheet_state = "hidden" if name in hidden else "visible"
            for row in rows:
                sheet.append(row)
        workbook.save(path := tmp_path / "Book.XLSX")
        return path

    return book


def test_a_sheet_reads_as_its_cells_say(book):
    assert_frame_equal(read_table(book(data=ROWS)), EXPECTED)
    assert_frame_equal(read_table(book(data=ROWS), TableFormat(decimal=",")), EXPECTED)


def test_titles_margins_totals_and_other_sheets_are_passed_over(book):
    table = [["Members, March"], [], *ROWS, ["Total", 10.359]]
    indented = [[None, *row] for row in table]
    path = book(["old"], cover=[["Read me"], ["by", "us"]], data=indented, old=ROWS)
    assert_frame_equal(read_table(path), EXPECTED)
    opened = open_table(path)
    assert "'data'" in opened.log.notes[0] and opened.lines.to_list() == [4, 5, 6]


def test_of_two_tables_one_must_be_named(book):
    path = book(north=ROWS, south=[ROWS[0], *ROWS[:0:-1]])
    with pytest.raises(InputError, match="--sheet 'north' or --sheet 'south'"):
        read_table(path)
    for name in "South", 2:
        assert_frame_equal(read_table(path, TableFormat(sheet=name)), EXPECTED.reverse())
    with pytest.raises(InputError, match="did you mean 'south'"):
        read_table(path, TableFormat(sheet="sout"))


def test_bad_workbooks_name_the_cause(book):
    with pytest.raises(InputError, match="'tbd' in row 5"):
        read_table(book(data=[*ROWS, ["tbd", *ROWS[1][1:]]]))
    with pytest.raises(InputError, match="no rows"):
        read_table(path := book(data=[]))
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match="not a readable workbook"):
        read_table(path)
