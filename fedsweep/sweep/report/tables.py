"""This module adds tables of results at each setting, and says what a table pools."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import polars as pl

from fedsweep.pages.page import Page
from fedsweep.pages.tabular import Cell, DisplayTable
from fedsweep.sweep.analysis.measures import Measures
from fedsweep.sweep.report.layouts import across_conditions, axis_name, mean_cell


def layout_by_condition(
    measures: Measures,
    table: pl.DataFrame,
    labels: dict[str, str],
    cell: Callable[[Mapping[str, Any]], Cell],
) -> tuple[DisplayTable, str]:
    """Lay out results from ``by_condition``, and return that with a note on what its columns pool.

    ``labels`` maps the columns that name a row to their headings, and ``cell`` turns one row of
    ``table`` into the cell that shows it.
    """
    rule = measures.sample.valuation
    if "valuation" in table["axis"]:
        note = (
            f" Except under “valuation”, every column holds only the rule {rule}, and pools the "
            "other axes."
        )
        return across_conditions(table, labels, cell, whole=f"Rule {rule}"), note
    note = " A column pools the other axes." if table["axis"].count() else ""
    return across_conditions(table, labels, cell, whole="All"), note


def add_table_by_condition(
    page: Page,
    measures: Measures,
    table: pl.DataFrame,
    labels: dict[str, str],
    column: str,
    subject: str,
    name: str,
) -> None:
    """Add a table of one result at each value of each setting, if the sweep varies any.

    Args:
        page: The page to add to.
        measures: The sweep's results.
        table: The results to show, from ``by_condition``.
        labels: The columns that name a row, with their headings.
        column: The result to show.
        subject: The result's name, which opens the caption.
        name: The table is saved as NAME_by_condition.
    """
    table = table.drop_nulls(column)
    if table["axis"].count():
        layout, note = layout_by_condition(measures, table, labels, partial(mean_cell, name=column))
        caption = f"{subject}, %, at each value of each axis.{note}"
        page.table(layout, caption, f"{name}_by_condition", table)


def pooling_note(measures: Measures, apart: Collection[str] = ()) -> str:
    """Return a sentence, led by a space, on the varied settings that a table or figure pools.

    It keeps the valuation rules and the axes in ``apart`` separate. The text is empty if no other
    setting varies.
    """
    axes = [axis for axis in measures.sample.conditions if axis not in ("valuation", *apart)]
    if len(measures.sample.strategies) > 1:
        axes.append("strategy")
    return f" Pooled over {', '.join(map(axis_name, axes))}." if axes else ""
