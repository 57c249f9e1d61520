"""Describes what was read of a vertical federation's tables, as text for the terminal."""

from collections.abc import Iterator

from fedsweep.errors import join_at_most, printable
from fedsweep.pages.tabular import DisplayTable
from fedsweep.statements.statement import Statement


def describe_data(statement: Statement) -> str:
    """Return text for the terminal on the data that a vertical federation was valued on.

    Under the heading "What was read", it has a table of the columns and who holds them, the label's
    classes or range, and the rows that were used and dropped. ``statement`` is the payout's result,
    which records these facts.
    """
    lines = [*_column_table(statement), "", _describe_label(statement), *_describe_rows(statement)]
    indented = [f"  {line}".rstrip() for line in lines]
    return "\n".join(["What was read", *indented, ""])


def _column_table(statement: Statement) -> list[str]:
    """Return the lines of a text table that describes each column of the parties' data.

    Each line has a column's name, the party that holds it, its type and its number of missing
    values, and also its file if there are several. ``statement`` is a payout's result, which lists
    these under "columns".
    """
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
    """Return a line on the predicted column, such as "Classes: no (700), yes (300)".

    The counts are of rows. A numeric label gives its range, as in "Amounts: 0 to 250".
    ``statement`` is a payout's result, which records these facts.
    """
    if statement["label_range"]:
        low, high = statement["label_range"]
        return f"Amounts: {low:,.10g} to {high:,.10g}"
    classes = sorted(statement["classes"].items())
    counts = (f"{_shorten(name)} ({count:,})" for name, count in classes)
    return f"Classes: {join_at_most(counts, 100)}"


def _describe_rows(statement: Statement) -> Iterator[str]:
    """Yield lines on how many of the data's rows were used, and on which were dropped.

    The first is like "Rows: 1,000 used, none dropped". Each further one gives a file, a number of
    dropped rows, the reason and their line numbers. ``statement`` is a payout's result, which
    records these facts.
    """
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
