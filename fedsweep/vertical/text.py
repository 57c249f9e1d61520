"""Describes what was read of a vertical federation's tables, as text for the terminal."""

from collections.abc import Iterator

from fedsweep.errors import join_at_most, printable
from fedsweep.pages.tabular import DisplayTable
from fedsweep.statements.statement import Statement


def describe_data(statement: Statement) -> str:
    """Return text that lists the columns, classes and rows behind a vertical payout."""
    lines = [*_column_table(statement), "", _describe_label(statement), *_describe_rows(statement)]
    indented = [f"  {line}".rstrip() for line in lines]
    return "\n".join(["What was read", *indented, ""])


def _column_table(statement: Statement) -> list[str]:
    """Return the lines of a table with each column's holder, type and number of missing cells."""
    keys = ["name", "holder", "type"]
    header = ["column", "holder", "type", "missing"]
    if len({column["file"] for column in statement["columns"]}) > 1:
        keys.insert(0, "file")
        header.insert(0, "file")
    rows = []
    for column in statement["columns"]:
        cells = [_shorten(column[key] or "nobody") for key in keys]
        rows.append([*cells, f"{column['missing']:,}"])
    return DisplayTable([header], rows, len(keys)).text().splitlines()


def _describe_label(statement: Statement) -> str:
    """Return a line with a numeric label's range, or with each class and its number of rows."""
    if statement["label_range"]:
        low, high = statement["label_range"]
        return f"Amounts: {low:,.10g} to {high:,.10g}"
    classes = sorted(statement["classes"].items())
    counts = (f"{_shorten(name)} ({count:,})" for name, count in classes)
    return f"Classes: {join_at_most(counts, 100)}"


def _describe_rows(statement: Statement) -> Iterator[str]:
    """Yield a line on the rows that were used, and one for each set of rows that was dropped."""
    grouped = f" in {statement['groups']:,} groups" if statement["groups"] else ""
    none_dropped = "" if statement["dropped"] else ", none dropped"
    yield f"Rows: {statement['rows']:,} used{grouped}{none_dropped}"
    for dropped in statement["dropped"]:
        noun = "lines" if dropped.rows > 1 else "line"
        where = f"{noun} {_format_ranges(dropped.lines)}"
        yield printable(f"Dropped from {dropped.file}: {dropped.rows:,} {dropped.reason}; {where}")


def _shorten(text: str) -> str:
    """Make text safe to print, and cut it to at most 40 characters."""
    text = printable(text)
    return text if len(text) <= 40 else f"{text[:39]}…"


def _format_ranges(lines: list[int]) -> str:
    """Write line numbers with consecutive ones joined, as in "3, 7–9". Long lists are cut short."""
    ranges: list[list[int]] = []
    for line in sorted(lines):
        if ranges and line == ranges[-1][1] + 1:
            ranges[-1][1] = line
        else:
            ranges.append([line, line])
    return join_at_most(
        (f"{first}–{last}" if last > first else f"{first}" for first, last in ranges), 12
    )
