"""Drafting a dictionary from one table, in round numbers and with none of its rare values.

The draft is not differentially private. It only leaves out what fewer than ten people share, so
somebody must read it before it is sent to anyone.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
import yaml

from fedsweep.clients.sums import person_row_weights
from fedsweep.errors import InputError
from fedsweep.partners.summaries.dictionary import EACH_ROW, Dictionary
from fedsweep.partners.summaries.options import DraftOptions
from fedsweep.partners.summaries.people import (
    FEWEST_PEOPLE,
    likely_id_columns,
    people_by_value,
    person_numbers,
)
from fedsweep.partners.summaries.privacy import DEFAULT_PRIVACY
from fedsweep.tables.agreement import one_row_per_unit
from fedsweep.tables.codes import lies_above_zero
from fedsweep.tables.encoding import MAX_CATEGORIES, Column
from fedsweep.tables.labels import canonical, names_an_event, two_sided
from fedsweep.tables.loader import Data, Target, load
from fedsweep.tables.people import suspected_id_column
from fedsweep.tables.repeats import whole_row_hashes
from fedsweep.tables.table import Table
from fedsweep.yamlfile import validated

_MOST_CODES, _INTERVALS = 7, 5
_GUIDE = f"""\
# All partners must summarise with the same version of this file, so agree on it first.
#
# Read it before you share it. It was drafted from real rows and has no noise, so the privacy
# guarantee does not cover it. It holds no level that under {FEWEST_PEOPLE} people have.
#
# privacy    the guarantee of each summary. Smaller numbers protect more, and add more noise.
# person     the column that identifies people, or `row` if no person has two rows.
# unit       what every partner must convert the column to. Please fill these in.
# range      the values that are possible. A few beyond it are clipped; more stop `summary`.
# centre     a typical value, and scale a typical spread. Round numbers serve well.
# levels     the categories. Add any that are common elsewhere. For numbers that are codes, write
#            levels in place of the range, centre and scale.
# missing    codes that mean unknown in this column, beside blanks, NA and ?.
# positive   the outcome's levels that count as a case.
# intervals  for a time to an event, the times that divide the follow-up. The last one ends it.
#
# Each column adds noise, so remove any that says nothing about the outcome. Where the absence of a
# value says something, add `missing_indicator: true` to its column.
"""


def draft(table: Table, options: DraftOptions) -> str:
    """Return the YAML text of a data dictionary that describes this table.

    A data dictionary is the file on which partners agree before they summarise their tables. It
    gives the label, each column's categories or rounded range, the column that identifies people,
    and the privacy guarantee. Values that under ten people have are left out, and an ``InputError``
    is raised if that leaves no label or no column.
    """
    data, id_columns = _load(table, options)
    used = data.tables[0]
    persons = person_numbers(used, id_columns)
    columns = {}
    for column in data.held[0]:
        if column.categories:
            entry = _levels(used.categories(column.name), persons)
        else:
            entry = _numbers(column, persons)
        if entry:
            columns[column.name] = _with_missing(entry, table.markers(column.name))
        else:
            used.note("too rare", column=column.name, least=FEWEST_PEOPLE)
    outcome = _outcome(data, options, persons)
    if not (outcome and columns):
        raise InputError(
            f"{table.path} has too few people to draft from: a dictionary holds no value that "
            f"under {FEWEST_PEOPLE} people have"
        )
    person = list(id_columns or EACH_ROW)
    content = {
        "dictionary": 1,
        "privacy": DEFAULT_PRIVACY.model_dump(),
        "person": person if len(person) > 1 else person[0],
        "outcome": _with_missing(outcome, table.markers(data.labels.name)),
        "columns": columns,
    }
    validated(Dictionary, content, table.path)
    text = yaml.safe_dump(content, sort_keys=False, default_flow_style=None, allow_unicode=True)
    return _GUIDE + text


def _load(table: Table, options: DraftOptions) -> tuple[Data, Sequence[str]]:
    """Load a table as ``fedsweep value`` would, and find the columns that identify people.

    Return the parsed features and labels, and the names of those id columns. The ids are the ones
    that ``options`` name, or else are guessed. There are none if each row is a different person.
    """
    target = Target(
        options.label, options.regression, options.positive, options.ignore, options.time
    )
    if options.person == EACH_ROW:
        return load([table], target, options), ()
    table.log.vouched.update(table.select(options.keep_columns))
    likely = [name for name in likely_id_columns(table) if name != table.find(options.label)]
    id_columns = table.select(options.person or options.group or likely[:1])
    data = load([table], target, options.model_copy(update={"group": id_columns}))
    if data.groups is not None and not id_columns:
        rows = one_row_per_unit(whole_row_hashes(data.tables))
        if found := suspected_id_column(data.tables, data.held[0], data.labels, rows):
            id_columns = [found[1]]
    return data, id_columns


def _outcome(data: Data, options: DraftOptions, persons: np.ndarray) -> dict[str, Any]:
    """Return the label's entry for a data dictionary, the file that defines partners' columns.

    The entry has the label's ``column``. A numeric label adds ``unit``, ``range``, ``centre`` and
    ``scale``. Classes add their ``levels`` and any ``positive`` ones, and a time to an event adds
    ``time`` and ``intervals`` too. ``persons`` has each row's person as a number. The result is
    empty if too few people have the label's values for them to be disclosed.
    """
    table, labels = data.tables[0], two_sided(data.labels)
    outcome: dict[str, Any] = {"column": labels.name}
    if labels.regression:
        entry = _numbers(Column(labels.name, labels.values), persons)
        entry.pop("missing", None)
        return entry and outcome | entry

    counts = people_by_value(canonical(table.categories(labels.name)), persons)
    common = set(counts.filter(pl.col("people") >= FEWEST_PEOPLE)["value"])
    # A class that the user has named, or a plain yes or no, says nothing about anybody.
    harmless = set(labels.positive) if options.positive else set()
    if names_an_event(labels):
        harmless.update(labels.classes)
    keys = canonical(pl.Series(list(labels.classes)))
    levels = harmless | {n for n, key in zip(labels.classes, keys, strict=True) if key in common}
    if len(levels) < 2 or not set(labels.positive) < levels:
        return {}
    outcome["levels"] = _plain(sorted(levels))
    if labels.positive:
        outcome["positive"] = _plain(labels.positive)
    if options.time and data.times is not None:
        if not (intervals := _intervals(data.times, labels.values.astype(bool), persons)):
            return {}
        outcome |= {"time": table.find(options.time), "intervals": intervals}
    return outcome


def _with_missing(entry: dict[str, Any], markers: list[str]) -> dict[str, Any]:
    """Return a column's description with ``markers`` added to its list under ``missing``.

    ``markers`` are codes that stand for an unknown value, such as "-99". If there are no codes at
    all, ``entry`` is returned unchanged.
    """
    missing = [*entry.get("missing", ()), *markers]
    return entry | {"missing": missing} if missing else entry


def _plain(names: list[str]) -> list[str]:
    """Return class names with whole numbers written plainly, so that "1.0" becomes "1".

    Other names are unchanged.
    """
    keys = canonical(pl.Series(names, dtype=pl.String))
    return [
        key if key.lstrip("-").isdigit() else name for name, key in zip(names, keys, strict=True)
    ]


def _levels(text: pl.Series, persons: np.ndarray) -> dict[str, Any]:
    """Return ``{"levels": [...]}`` with a column's categories that at least ten people have.

    ``persons`` has each row's person as a number. At most ``MAX_CATEGORIES`` of the commonest are
    kept, in sorted order. The result is empty if none is common enough to name.
    """
    counts = people_by_value(text, persons)
    common = counts.filter(pl.col("people") >= FEWEST_PEOPLE)["value"].head(MAX_CATEGORIES)
    return {"levels": sorted(common)} if len(common) else {}


def _usual_span(values: np.ndarray, persons: np.ndarray) -> tuple[float, float] | None:
    """Return the tenth lowest and tenth highest person's value, or None if those do not differ.

    ``persons`` has the number of the person to whom each value belongs. The result is also None
    with fewer than twenty people.
    """
    frame = pl.DataFrame({"value": values, "person": persons})
    ends = frame.group_by("person").agg(low=pl.min("value"), high=pl.max("value"))
    if len(ends) < 2 * FEWEST_PEOPLE:
        return None
    low, high = ends["low"].sort()[FEWEST_PEOPLE - 1], ends["high"].sort()[-FEWEST_PEOPLE]
    return (low, high) if low < high else None


def _numbers(column: Column, persons: np.ndarray) -> dict[str, Any]:
    """Return a numeric column's ``unit`` and its rounded ``range``, ``centre`` and ``scale``.

    The values of the nine most extreme people at either end are clipped first, so that the result
    does not reveal them. ``persons`` has each row's person as a number. If zero looks like a code
    for unknown, the dict also has ``missing: [0]``. It is empty if too few people have a value, or
    differ in it.
    """
    known = ~np.isnan(column.values)
    if not (span := _usual_span(column.values[known], persons[known])):
        return {}
    low, high = span
    usual, weights = column.values[known].clip(low, high), person_row_weights(persons[known])
    mean = np.average(usual, weights=weights)
    spread = np.sqrt(np.average(np.square(usual - mean), weights=weights))
    step = _leading_power_of_ten(spread)
    are_codes = len(set(usual)) <= _MOST_CODES and (usual % 1 == 0).all()
    if not are_codes:
        coarse, room = _leading_power_of_ten(high - low), (high - low) / 2
        least = math.floor((low - room) / coarse) * coarse
        low, high = max(least, 0) if low >= 0 else least, math.ceil((high + room) / coarse) * coarse
    is_date = column.kind.startswith("dates")
    entry = {
        "unit": "days since 1970" if is_date else column.kind.partition(" in ")[2],
        "range": [_short(low), _short(high)],
        "centre": _short(round(mean / step) * step),
        "scale": _short(round(spread / step) * step),
    }
    return entry | {"missing": [0]} if lies_above_zero(column.values[known], 1 / 3) else entry


def _intervals(times: np.ndarray, events: np.ndarray, persons: np.ndarray) -> list[float]:
    """Return round times that divide the follow-up into intervals with about as many events.

    For each row, ``times`` has how long it was observed, ``events`` whether that ended in the
    event, and ``persons`` its person's number. The result has the ends of up to five intervals in
    ascending order, and is empty if too few people differ in their times.
    """
    span = _usual_span(times, persons)
    if span is None:
        return []
    last_step = _leading_power_of_ten(span[1])
    ends = {_short(math.ceil(span[1] / last_step) * last_step)}
    if event_span := _usual_span(times[events], persons[events]):
        inner = np.quantile(times[events].clip(*event_span), np.arange(1, _INTERVALS) / _INTERVALS)
        ends.update(_short(float(f"{time:.1g}")) for time in inner if time > 0)
    return sorted(ends)


def _leading_power_of_ten(number: float) -> float:
    """Return the largest power of ten that is at most a positive number: 100 for 345."""
    return 10.0 ** math.floor(math.log10(number))


def _short(number: float) -> float:
    """Round a number to ten significant digits, and return it as an int if it is whole."""
    rounded = float(f"{number:.10g}")
    return int(rounded) if rounded.is_integer() else rounded
