"""Result frames laid out as tables to read."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

import polars as pl

from fedsweep.metrics import METRICS, is_fraction, score_text, title
from fedsweep.pages.tabular import Cell, DisplayTable, Row
from fedsweep.results.axes import Axes, as_text


def mean_cell(row: Mapping[str, Any], name: str, digits: int = 1, **style: Any) -> Cell:
    """A mean times 100, with its interval as small print. A score in units of its own is kept."""
    if row.get(name) is None:
        return Cell("–")

    def shown(value: float) -> str:
        if name == "rank_correlation":
            return f"{value:.2f}"
        plain = name in METRICS and not is_fraction(name)
        return score_text(name, value) if plain else f"{100 * value:.{digits}f}"

    low, high = row.get(f"{name}_low"), row.get(f"{name}_high", 0.0)
    note = "" if low is None or high - low < 1e-9 else f"{shown(low)} to {shown(high)}"
    return Cell(shown(row[name]), note, **style)


def score_heading(metric: str) -> str:
    return f"Final {title(metric)}{', %' * is_fraction(metric)}"


def varying(frame: pl.DataFrame, axes: Axes) -> dict[str, str]:
    """The variants that differ between a frame's rows, with their headings."""
    names = (name for name in axes.variant if name in frame and frame[name].n_unique() > 1)
    return {name: name if "." in name else name.title() for name in names}


def listing(
    frame: pl.DataFrame, labels: dict[str, str], values: dict[str, str], digits: int = 1
) -> DisplayTable:
    """A row per row: the ``labels`` columns as text, then the ``values`` as means times 100.

    Both map a column to its heading. A value that is text already is shown as it is.
    """
    rows = [
        ["–" if row[name] is None else as_text(row[name]) for name in labels]
        + [row[v] if isinstance(row[v], str) else mean_cell(row, v, digits) for v in values]
        for row in frame.iter_rows(named=True)
    ]
    return DisplayTable([[*labels.values(), *values.values()]], rows, len(labels))


def axis_name(axis: str) -> str:
    return {"alpha": "α", "local_epochs": "local epochs"}.get(axis, axis)


def across_conditions(
    table: pl.DataFrame, labels: dict[str, str], cell: Callable[[Mapping[str, Any]], Cell]
) -> DisplayTable:
    """A frame of ``by_condition`` with its ``labels`` down, and each axis's values across."""
    cells = {
        (tuple(row[name] for name in labels), (row["axis"], row["value"])): cell(row)
        for row in table.iter_rows(named=True)
    }
    lines = dict.fromkeys(line for line, _ in cells)
    axes = list(dict.fromkeys([None, *table["axis"]]))
    columns = sorted(dict.fromkeys(column for _, column in cells), key=lambda c: axes.index(c[0]))
    rows = [[*line, *(cells.get((line, column), "–") for column in columns)] for line in lines]
    if len(columns) == 1:
        return DisplayTable([[*labels.values(), "Budget moved, %"]], rows, len(labels))
    spans = [
        Cell(axis_name(axis or ""), span=len(list(own)))
        for axis, own in groupby(axis for axis, _ in columns)
    ]
    values = (value or "All" for _, value in columns)
    return DisplayTable(
        [[""] * len(labels) + spans, [*labels.values(), *values]], rows, len(labels)
    )


def paper_table(
    table: pl.DataFrame, equal: pl.DataFrame, measure: str, order: list[str], sd: bool = False
) -> DisplayTable:
    """Tables II and III: datasets and α across; variants, local epochs and strategies down.

    Each dataset also has the halting round R. A mean has its interval, or with ``sd`` ± that.
    """

    def cell(row: Mapping[str, Any], name: str = measure) -> Cell:
        marks = {"bold": row.get(f"{name}_best"), "underline": row.get(f"{name}_beats_equal")}
        found = mean_cell(row, name, 2, **marks)
        spread = "" if row.get(f"{name}_sd") is None else f" ± {100 * row[f'{name}_sd']:.2f}"
        return replace(found, text=found.text + spread, note="") if sd else found

    def across(rows: pl.DataFrame, name: str = measure) -> Iterator[Cell | str]:
        for dataset, alphas in columns.items():
            own = {row["alpha"]: row for row in rows.filter(dataset=dataset).to_dicts()}
            first: Mapping[str, Any] = next(iter(own.values()), {})
            yield f"{first['halting_round']}/{first['rounds']}" if "rounds" in first else ""
            yield from (cell(own.get(alpha, {}), name) for alpha in alphas)

    by_dataset = table.group_by("dataset", maintain_order=True).agg(pl.col("alpha").unique().sort())
    columns, several = dict(by_dataset.rows()), table["variant"].n_unique() > 1
    equal = equal.join(table["panel", "dataset", "variant"].unique(), "panel")
    rows: list[list[Cell | str]] = []
    breaks = []
    for (variant,), part in table.group_by("variant", maintain_order=True):
        start = len(rows)
        for (epochs,), block in part.sort("local_epochs").group_by(
            "local_epochs", maintain_order=True
        ):
            breaks.append(len(rows))
            for number, strategy in enumerate(s for s in order if s in block["strategy"]):
                shown = "" if number else "–" if epochs is None else str(epochs)
                rows.append(["", shown, strategy, *across(block.filter(strategy=strategy))])
        own = equal.filter(variant=variant)
        rows.append(["", "", "Equal payout", *across(own)])
        if measure == "squared_euclidean" and own["expected"].count():
            rows.append(["", "", "Equal payout, expected", *across(own, "expected")])
        rows[start][0] = variant or ("own" if table["valuation"].n_unique() > 1 else "as dealt")
    spans = [Cell(name, span=1 + len(alphas)) for name, alphas in columns.items()]
    names = [text for alphas in columns.values() for text in ("R", *(f"α = {a:g}" for a in alphas))]
    header: list[Row] = [["", "", "", *spans], ["Variant", "e", "Strategy", *names]]
    shown_from = 0 if several else 1
    return DisplayTable(
        [row[shown_from:] for row in header],
        [row[shown_from:] for row in rows],
        labels=3 - shown_from,
        breaks=breaks[1:],
    )
