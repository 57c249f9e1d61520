"""What was read of a vertical federation's tables, as text for the terminal."""

from collections.abc import Iterator
from itertools import groupby

from fedsweep.errors import printable, some
from fedsweep.pages.tabular import DisplayTable
from fedsweep.statements.statement import Statement


def what_was_read(statement: Statement) -> str:
    """Return the columns, classes and rows that a vertical statement rests on."""
    lines = [f"  {line}".rstrip() for line in _lines(statement)]
    return "\n".join(["What was read", *lines, ""])


def _lines(statement: Statement) -> Iterator[str]:
    several_files = len({column["file"] for column in statement["columns"]}) > 1
    keys = ["file"] * several_files + ["name", "holder", "type"]
    rows = [
        [*(_short(column[key] or "nobody") for key in keys), f"{column['missing']:,}"]
        for column in statement["columns"]
    ]
    header = [key.replace("name", "column") for key in (*keys, "missing")]
    yield from (*DisplayTable([header], rows, len(keys)).text().splitlines(), "")
    if statement["label_range"]:
        yield "Amounts: {:,.10g} to {:,.10g}".format(*statement["label_range"])
    else:
        classes = sorted(statement["classes"].items())
        yield f"Classes: {some((f'{_short(name)} ({count:,})' for name, count in classes), 100)}"
    grouped = f" in {statement['groups']:,} groups" if statement["groups"] else ""
    whole = "" if statement["dropped"] else ", none dropped"
    yield f"Rows: {statement['rows']:,} used{grouped}{whole}"
    for each in statement["dropped"]:
        where = f"line{'s' * (each.rows > 1)} {_line_ranges(each.lines)}"
        yield printable(f"Dropped from {each.file}: {each.rows:,} {each.reason}; {where}")


def _short(text: str) -> str:
    text = printable(text)
    return text if len(text) <= 40 else f"{text[:39]}…"


def _line_ranges(lines: list[int]) -> str:
    """Line numbers written like 3, 7–9."""
    runs = ([*run] for _, run in groupby(enumerate(sorted(lines)), lambda at: at[1] - at[0]))
    return some((f"{run[0][1]}" + f"–{run[-1][1]}" * (len(run) > 1) for run in runs), 12)
