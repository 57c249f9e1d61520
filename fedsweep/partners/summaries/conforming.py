"""Reading a partner's table as the dictionary describes it, or saying where it differs.

The values that are summed come from ``cell_values``, which reads each cell by itself. The checks
here and in ``table_checks`` look at all the rows. They may stop the command, but never change a
value.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from fedsweep.clients.sums import Rows, person_row_weights
from fedsweep.errors import counted
from fedsweep.partners.summaries import cell_values, table_checks
from fedsweep.partners.summaries.cell_values import UNLISTED
from fedsweep.partners.summaries.dictionary import ColumnDescription, Dictionary
from fedsweep.partners.summaries.options import SummaryReading
from fedsweep.partners.summaries.people import FEWEST_PEOPLE, people_by_value, person_numbers
from fedsweep.tables.cells import NO_NUMBER
from fedsweep.tables.codes import check_unlisted_codes
from fedsweep.tables.dates import ORDERS
from fedsweep.tables.encoding import Column
from fedsweep.tables.notices import Log, quoted
from fedsweep.tables.options import Option, either
from fedsweep.tables.reader import open_table
from fedsweep.tables.spelling import name_key
from fedsweep.tables.table import LARGE_LOSS, NEGLIGIBLE, Table

_FAR = 0.25
"""A value that is outside its range by this much of the range is no mere extreme."""
_FEWEST_FAR = 2.5
"""Two people with such values never stop the command, however small the table is."""


def read_rows(
    path: Path, dictionary: Dictionary, options: SummaryReading, log: Log
) -> tuple[Rows, list[str]]:
    """Read and check a partner's table. Return its labelled rows, and its id columns' names.

    The table is read as ``dictionary``, the partners' agreed column definitions, describes it. The
    id columns are those that identified people. Notes go to ``log``, and a failed data check raises
    an error.
    """
    outcome = dictionary.outcome
    table = _open(path, dictionary, options, log)
    id_columns = _id_columns(table, dictionary, options)
    table = _rows_with_an_outcome(table, dictionary, id_columns)
    persons = person_numbers(table, id_columns)
    if (people := len(np.unique(persons))) < 2:
        raise table.error(f"it has {counted(people, 'person', 'people')} with an outcome")
    cells = [_column(table, name, dictionary.columns[name], persons) for name in dictionary.names]
    labels = outcome.labels(_column(table, outcome.column, outcome, persons))
    times = _times(table, outcome.time) if outcome.time else None
    rows = Rows(cells, labels, times, persons)
    table_checks.check_rows(table, rows, dictionary, id_columns, options.keep_duplicates)
    log.stop_if_in_doubt()
    return rows, id_columns


def _open(path: Path, dictionary: Dictionary, options: SummaryReading, log: Log) -> Table:
    """Open a partner's table, and rename its columns to the spellings that were agreed.

    ``dictionary`` has the partners' agreed columns and their codes for unknown, which are added to
    those in ``options``. A table that lacks one of the columns is refused. The value labels of a
    Stata, SPSS or SAS file are decoded.
    """
    outcome = dictionary.outcome
    entries: dict[str, ColumnDescription | None] = {**dictionary.columns, outcome.column: outcome}
    codes = [f"{name}={code}" for name, own in entries.items() if own for code in own.missing]
    if outcome.time:
        entries[outcome.time] = None
    format = options.model_copy(update={"missing": (*options.missing, *codes)})
    table = open_table(path, format, log, as_written=True)

    wanted = [*entries, *dictionary.person_columns]
    spare = {name_key(name): name for name in table.raw.columns if name not in wanted}
    names = {
        spare.pop(name_key(name)): name
        for name in wanted
        if name not in table.raw.columns and name_key(name) in spare
    }
    if lacking := [name for name in entries if name not in {*table.raw.columns, *names.values()}]:
        raise table.error(
            f"it lacks the dictionary's {quoted(lacking, 10)}. Name the columns as the dictionary "
            "does, and add an empty one for what you do not record"
        )
    table = replace(
        table,
        raw=table.raw.rename(names),
        value_labels={names.get(name, name): found for name, found in table.value_labels.items()},
    )
    log.vouched.update(table.select(options.keep_columns))
    decoded = [
        cell_values.decode_value_labels(table, name, entry)
        for name, entry in entries.items()
        if name in table.value_labels
    ]
    return replace(table, raw=table.raw.with_columns(decoded))


def _id_columns(table: Table, dictionary: Dictionary, options: SummaryReading) -> list[str]:
    """Return the names of the table's columns that identify a person.

    They are the partner's own choice in ``options.group``, or else those in ``dictionary``, the
    agreed column definitions. A table that lacks them is refused. The list is empty if each row is
    a different person.
    """
    if options.group:
        return table.select(options.group)
    if lacking := [name for name in dictionary.person_columns if name not in table.raw.columns]:
        raise table.error(
            f"it lacks {quoted(lacking)}, by which the dictionary identifies people. Add that "
            "column, or name your own with ",
            Option("group", "COL"),
        )
    return list(dictionary.person_columns)


def _rows_with_an_outcome(table: Table, dictionary: Dictionary, id_columns: Sequence[str]) -> Table:
    """Return the table without the rows whose label, or time to the event, is missing.

    Rows are also dropped if their class is not listed in ``dictionary``, the partners' agreed
    column definitions. If many people have such a class, an error is raised instead. ``id_columns``
    identify the people.
    """
    outcome = dictionary.outcome
    _refuse_left_out_people(table, dictionary)
    if outcome.levels:
        positions = cell_values.read_levels(table, outcome.column, outcome.levels)
        table = table.drop(
            pl.Series(positions == len(outcome.levels)), f"with no {outcome.column!r}"
        )
        positions = positions[positions < len(outcome.levels)]
        persons = person_numbers(table, id_columns)
        _refuse_common_unlisted(table, outcome.column, outcome.levels, positions, persons)
        reason = "whose outcome the dictionary does not list"
        table = table.drop(pl.Series(positions == UNLISTED), reason)
    for name, entry in (outcome.column, outcome), (outcome.time, None):
        if name and not (entry and entry.levels):
            table = table.with_values(
                pl.Series(name, _numbers(table, name, entry), nan_to_null=True)
            )
    return table


def _refuse_left_out_people(table: Table, dictionary: Dictionary) -> None:
    """Raise an error if a line that was skipped as a title, units or a total has a valid label.

    ``dictionary``, the partners' agreed column definitions, says which labels are valid. The other
    rows decide what such a line is taken for. For differential privacy, they must not decide
    whether it is summed.
    """
    outcome, place = dictionary.outcome, table.raw.columns.index(dictionary.outcome.column)
    for line, row in table.left_out:
        cell = row[place].strip() if place < len(row) else ""
        if outcome.levels:
            (position,) = cell_values.level_positions([cell], outcome.levels, (), table.format)
            has_outcome = 0 <= position < len(outcome.levels)
        else:
            number = cell_values.parse_numbers(pl.Series([cell]), outcome, table.format)
            has_outcome = not number.has_nulls()
        if has_outcome:
            raise table.error(
                f"line {line} looks like a title, units or a total, but it has a value for "
                f"{outcome.column!r}. Remove the line, or correct it if it is a person's"
            )


def _column(table: Table, name: str, entry: ColumnDescription, persons: np.ndarray) -> np.ndarray:
    """Parse and check the column ``name``, and return its clipped numbers or category indices.

    ``entry`` has the column's agreed range or categories. Numbers are clipped to the range, and are
    NaN if missing. A missing or unlisted category gets the index after the last. If many people's
    values do not fit, an error is raised; ``persons`` has each row's person as a number.
    """
    if entry.range:
        values = _numbers(table, name, entry)
        check_unlisted_codes(table, Column(name, values))
        _check_range(table, name, values, entry.range, persons)
        return values.clip(*entry.range)
    levels = entry.levels or ()
    positions = cell_values.read_levels(table, name, levels)
    _refuse_common_unlisted(table, name, levels, positions, persons)
    if unlisted := int((positions == UNLISTED).sum()):
        example = f"one is {table.text(name).filter(positions == UNLISTED)[0]!r:.40}"
        table.note("unlisted", column=name, cells=unlisted, example=example)
    return np.where(positions == UNLISTED, len(levels), positions)


def _refuse_common_unlisted(
    table: Table, name: str, levels: Sequence[str], positions: np.ndarray, persons: np.ndarray
) -> None:
    """Raise an error if a column's values outside the agreed categories are too common for slips.

    That is so if ten people share one such value, or over half of the people have any. A column in
    which both 0 and -1 were read as "no" is refused too. ``positions`` has each cell's index among
    the categories ``levels``, or −1 if it is not listed, and ``persons`` has each row's person as a
    number.
    """
    text, unlisted = table.text(name), positions == UNLISTED
    found = people_by_value(text.filter(unlisted), persons[unlisted])
    if len(found) and (
        found["people"][0] >= FEWEST_PEOPLE
        or np.average(unlisted, weights=person_row_weights(persons)) > 0.5
    ):
        raise table.error(
            f"{name!r} has {quoted(found['value'])}, where the dictionary has "
            f"{quoted(levels, 10)}. Write them as it does, or agree on more levels"
        )
    # Both can stand for no, but a table that has both means something else by one of them.
    zero, minus_one = (
        set(positions[text.is_in([t, f"{t}.0"]).fill_null(False)]) for t in ("0", "-1")
    )
    if zero & minus_one & set(range(len(levels))):
        raise table.error(
            f"{name!r} has both 0 and -1, where the dictionary has {quoted(levels)}. If -1 means "
            "unknown, pass ",
            Option("missing", repr(f"{name}=-1")),
        )


def _numbers(table: Table, name: str, entry: ColumnDescription | None) -> np.ndarray:
    """Return the column ``name`` as floats, with each cell parsed by itself and NaN if missing.

    Raise an error if the column holds text, is in another unit than was agreed, or has a cell that
    would be read differently in the light of the others. ``entry`` has the column's agreed unit and
    range, and is None for times to an event.
    """
    inferred, kind = table.typed(name)
    values = cell_values.read_numbers(table, name, entry)
    if kind == "categories":
        unread = inferred.filter(np.isnan(values)).drop_nulls()
        unread = unread.filter(~unread.str.to_lowercase().is_in(list(NO_NUMBER)))
        if len(unread) or not np.isnan(values).all():
            example = (unread if len(unread) else inferred.drop_nulls())[0]
            raise table.error(
                f"{name!r} holds text such as {example!r:.40}, and the dictionary numbers"
            )
        return values
    unit, agreed = kind.partition(" in ")[2], entry.unit if entry else ""
    if unit and agreed and name_key(unit).rstrip("s") != name_key(agreed).rstrip("s"):
        raise table.error(f"{name!r} is in {unit}, and the dictionary has it in {agreed}")
    if entry is None and kind.startswith("dates"):
        raise table.error(f"the time {name!r} must hold durations, and it has dates")
    if (differs := ~np.isclose(values, inferred.to_numpy(), 1e-12, 0, equal_nan=True)).any():
        row = int(differs.argmax())
        remedy = either(Option("decimal", repr(mark)) for mark in ".,")
        if kind.startswith("dates"):
            remedy = either(Option("date_order", order) for order in ORDERS)
            remedy.append(", or write dates as YYYY-MM-DD")
        raise table.error(
            f"{name!r} has {table.text(name)[row]!r:.40} {table.place(row)}, which can be read in "
            "more than one way, and a summary does not let other rows decide. Pass ",
            *remedy,
        )
    return values


def _check_range(
    table: Table, name: str, values: np.ndarray, ends: tuple[float, float], persons: np.ndarray
) -> None:
    """Log a column's values outside its agreed range, or raise an error if many people have them.

    ``ends`` is the range as (lowest, highest). ``persons`` has each row's person as a number, so
    that each person counts once.
    """
    low, high = ends
    excess = abs(values - values.clip(low, high))
    if not (count := int((beyond := excess > 0).sum())):
        return
    example = f"one is {values[beyond][0]:g}, {table.place(int(beyond.argmax()))}"
    weights = person_row_weights(persons)
    known, far = weights @ np.isfinite(values), weights @ (excess > _FAR * (high - low))
    if far > max(_FEWEST_FAR, NEGLIGIBLE * known) or weights @ beyond > LARGE_LOSS * known:
        table.log.stop_if_in_doubt()  # A code for unknown is the likelier cause, if one was seen.
        raise table.error(
            f"{count:,} values of {name!r} lie outside the dictionary's range of {low:g} to "
            f"{high:g}; {example}. Convert them to its unit and coding, or agree on a wider range"
        )
    table.note("clipped", column=name, cells=count, example=example)


def _times(table: Table, name: str) -> np.ndarray:
    """Return the column ``name`` as times to an event, and refuse negative ones."""
    times = _numbers(table, name, None)
    if (times < 0).any():
        raise table.error(f"the time {name!r} must hold durations, and it has negative numbers")
    return times
