"""This module says in words how a result depends on the settings (axes) that a sweep varies.

Its tables come from ``by_condition``, so their columns ``axis`` and ``value`` name a setting.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import polars as pl

from fedsweep.sweep.analysis.conditions import influential_axes
from fedsweep.sweep.report.layouts import axis_name

Row = Mapping[str, Any]
_MOST_AXES = 3
"""A result is spelt out along this many axes, and further ones are only named."""
_MOST_VALUES = 6
"""For an axis with more values than this, only the least and the greatest result are given."""


def percent_with_interval(row: Row, column: str, label_interval: bool = True) -> str:
    """Return a mean as text such as "5.0% (95% interval 4.0% to 6.0%)".

    ``row`` holds the mean in ``column``, and the interval's ends in ``COLUMN_low`` and
    ``COLUMN_high``. Without ``label_interval``, the words "95% interval" are left out.
    """
    low = f"{row[f'{column}_low'] or 0:.1%}"
    high = f"{row[f'{column}_high'] or 0:.1%}"
    mean = f"{row[column]:.1%}"
    if low == high:  # A value that is the same under every seed has no interval to show.
        return mean
    label = "95% interval " if label_interval else ""
    return f"{mean} ({label}{low} to {high})"


def result_at_each_value(
    table: pl.DataFrame, axis: str, column: str, describe: Callable[[Row], str] | None = None
) -> str:
    """Return a phrase such as "5.0% at 1, 2.0% at 10" for a result at each value of a setting.

    ``describe`` turns a row into text, and by default gives a percentage with its interval. For a
    setting with many values, only the least and the greatest result are given.

    ``table`` has a row for the whole sweep and for each value of each varied setting, which its
    columns ``axis`` and ``value`` name. ``axis`` is the setting to describe, and ``column`` holds
    the result.
    """
    rows = table.filter(axis=axis).drop_nulls(column)
    if len(rows) > _MOST_VALUES:
        rows = rows.sort(column)[[0, -1]]
    phrases = []
    for row in rows.iter_rows(named=True):
        if describe is None:
            result = percent_with_interval(row, column, label_interval=False)
        else:
            result = describe(row)
        phrases.append(f"{result} at {row['value']}")
    return ", ".join(phrases)


def describe_dependence(
    table: pl.DataFrame, column: str, describe: Callable[[Row], str] | None = None
) -> str:
    """Return sentences such as " By α: 8.0% at 1, 2.0% at 10." on how a result varies.

    There is one for each of up to three settings that change the result notably, and any further
    ones are only named. Each starts with a space, for appending. The text is empty if no setting
    matters.

    ``table`` has a row for the whole sweep and for each value of each varied setting, which its
    columns ``axis`` and ``value`` name. The result is in ``column``, and ``describe`` turns a row
    into text, by default a percentage.
    """
    axes = influential_axes(table, column)
    text = ""
    for axis in axes[:_MOST_AXES]:
        text += f" By {axis_name(axis)}: {result_at_each_value(table, axis, column, describe)}."
    if len(axes) > _MOST_AXES:
        text += f" It also changes with {_list_axes(axes[_MOST_AXES:], 'and')}."
    return text


def describe_independence(table: pl.DataFrame, column: str) -> str:
    """Return a sentence, led by a space, on any varied settings that barely change a result.

    ``table`` has a row for the whole sweep and for each value of each varied setting, which its
    columns ``axis`` and ``value`` name. The result is in ``column``. The text is empty if there are
    no such settings.
    """
    compared = table.drop_nulls(["axis", column]).filter(pl.len().over("axis") > 1)["axis"]
    excluded = (*influential_axes(table, column), "valuation")
    axes = [axis for axis in compared.unique(maintain_order=True) if axis not in excluded]
    if not axes:
        return ""
    return f" Its mean differs little by {_list_axes(axes, 'or')}."


def _list_axes(axes: Sequence[str], conjunction: str) -> str:
    """Return the names of one or more settings as a phrase, such as "dataset, α and split"."""
    *others, last = [axis_name(axis) for axis in axes]
    if not others:
        return last
    return f"{', '.join(others)} {conjunction} {last}"
