"""A statement as text for the terminal, which is the one place that shows examples of cells."""

from fedsweep.errors import printable
from fedsweep.statements.statement import Statement


def as_text(statement: Statement, with_notes: bool = True) -> str:
    lines = [line for text in statement.headline for line in (printable(text), "")]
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
