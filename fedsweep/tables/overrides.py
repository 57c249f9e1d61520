"""This module logs the options by which a user overrode a data check, so that statements say so."""

from fedsweep.tables.notices import Log, quoted
from fedsweep.tables.options import Option, Spelling, TableFormat, TableUse
from fedsweep.tables.table import Table


def note_overrides(table: Table, use: TableUse) -> None:
    """Log a warning for each option that switches a check off, and a note of the other options.

    The other options go by their names alone, since a value could be a cell of the table.
    """
    log = table.log
    if log.as_in_paper:
        return
    if use.keep_duplicates:
        effect = "copied rows are paid like any others"
        log.add("override", option=table.spell(Option("keep_duplicates")), effect=effect)
    note_kept_columns(log, table.spell)
    defaults = TableFormat()
    given = [key for key, default in defaults if getattr(table.format, key) != default]
    given += [key for key in ("categorical", "group") if getattr(use, key)]
    if given:
        names = [table.spell(Option(key, "…")) for key in given]
        log.add("reading options", options=[name.removesuffix("…").strip(": ") for name in names])


def note_kept_columns(log: Log, spell: Spelling) -> None:
    """Log a warning that names the columns whose data checks the user switched off, if any."""
    if log.vouched:
        option = spell(Option("keep_columns", quoted(sorted(log.vouched), len(log.vouched))))
        log.add("override", option=option, effect="those columns are used as they are")
