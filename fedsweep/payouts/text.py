"""A statement as text for the terminal, which is the one place that shows examples of cells."""

from collections.abc import Iterator
from itertools import groupby

from fedsweep.errors import printable, some
from fedsweep.pages.tabular import Table
from fedsweep.payouts.statement import Statement


def as_text(statement: Statement, with_notes: bool = True) -> str:
    lines = [f"  {line}".rstrip() for line in _what_was_read(statement)]
    lines = ["What was read", *lines, ""] if lines else []
    lines += [line for text in statement.headline for line in (printable(text), "")]
    lines += [
        *map(printable, [*statement.valuation.explanation.summary, *statement.terms_text]),
        "",
    ]
    lines += [statement.table().text(), ""]
    for kind, texts in (
        ("Note", statement["notes"] * with_notes),
        ("Warning", statement.further_warnings),
    ):
        lines += [f"{kind}: {printable(statement.examples.get(text, text))}" for text in texts]
    return "\n".join(lines).rstrip()


def _what_was_read(statement: Statement) -> Iterator[str]:
    """The columns, classes and rows of a statement that lists them."""
    if "columns" not in statement:
        return
    several_files = len({column["file"] for column in statement["columns"]}) > 1
    keys = ["file"] * several_files + ["name", "holder", "type"]
    rows = [
        [*(_short(column[key] or "nobody") for key in keys), f"{column['missing']:,}"]
        for column in statement["columns"]
    ]
    header = [key.replace("name", "column") for key in (*keys, "missing")]
    yield from (*Table([header], rows, len(keys)).text().splitlines(), "")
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
