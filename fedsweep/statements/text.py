"""This module formats a statement for the terminal, the only place that quotes a table's cells."""

from fedsweep.errors import printable
from fedsweep.statements.statement import Statement


def as_text(statement: Statement, with_notes: bool = True) -> str:
    """Return a payout report as plain text: its headline, summary, table, notes and warnings.

    Without ``with_notes``, the notes are left out.
    """
    lines = []
    for warning in statement.headline:
        lines += [printable(warning), ""]
    for sentence in [*statement.valuation.explanation.summary, *statement.terms_text]:
        lines.append(printable(sentence))
    lines += ["", statement.table().text(), ""]
    if with_notes:
        for note in statement["notes"]:
            lines.append(f"Note: {printable(statement.examples.get(note, note))}")
    for warning in statement.further_warnings:
        lines.append(f"Warning: {printable(statement.examples.get(warning, warning))}")
    return "\n".join(lines).rstrip()
