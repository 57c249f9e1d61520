"""Saying in words how a result depends on the axes that a sweep varies."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import polars as pl

from fedsweep.sweep.analysis.conditions import changed_by
from fedsweep.sweep.report.layouts import axis_name

Row = Mapping[str, Any]
_MOST_AXES, _MOST_VALUES = 3, 6


def percent(row: Row, name: str, say_what: bool = True) -> str:
    """A value that is the same under every seed has no interval to show."""
    low, high = (f"{row[f'{name}_{end}'] or 0:.1%}" for end in ("low", "high"))
    interval = "" if low == high else f" ({'95% interval ' * say_what}{low} to {high})"
    return f"{row[name]:.1%}{interval}"


def at_each_value(
    table: pl.DataFrame, axis: str, name: str, words: Callable[[Row], str] | None = None
) -> str:
    """A result at each value of an axis, or of many values at those with the least and the most."""
    rows = table.filter(axis=axis).drop_nulls(name)
    if len(rows) > _MOST_VALUES:
        rows = rows.sort(name)[[0, -1]]
    said = words or (lambda row: percent(row, name, say_what=False))
    return ", ".join(f"{said(row)} at {row['value']}" for row in rows.iter_rows(named=True))


def dependence(table: pl.DataFrame, name: str, words: Callable[[Row], str] | None = None) -> str:
    """Sentences on the axes that change a result in a frame of ``by_condition``, if it has axes."""
    changing = changed_by(table, name)
    text = "".join(
        f" By {axis_name(axis)}: {at_each_value(table, axis, name, words)}."
        for axis in changing[:_MOST_AXES]
    )
    if further := changing[_MOST_AXES:]:
        text += f" It also changes with {axis_list(further, 'and')}."
    return text


def independence(table: pl.DataFrame, name: str) -> str:
    """A sentence on the other axes, which were compared and change the result little."""
    compared = table.drop_nulls(["axis", name]).filter(pl.len().over("axis") > 1)["axis"]
    changing = (*changed_by(table, name), "valuation")
    rest = [axis for axis in compared.unique(maintain_order=True) if axis not in changing]
    return f" Its mean differs little by {axis_list(rest, 'or')}." if rest else ""


def axis_list(axes: Sequence[str], last: str) -> str:
    names = list(map(axis_name, axes))
    return f" {last} ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
