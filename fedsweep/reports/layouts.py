"""Result frames laid out as tables to read."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import polars as pl

from fedsweep.metrics import METRICS, is_fraction, score_text, title
from fedsweep.pages.tabular import Cell, Row, Table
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
) -> Table:
    """A row per row: the ``labels`` columns as text, then the ``values`` as means times 100.

    Both map a column to its heading. A value that is text already is shown as it is.
    """
    rows = [
        ["–" if row[name] is None else as_text(row[name]) for name in labels]
        + [row[v] if isinstance(row[v], str) else mean_cell(row, v, digits) for v in values]
        for row in frame.iter_rows(named=True)
    ]
    return Table([[*labels.values(), *values.values()]], rows, len(labels))


def paper_table(table: pl.DataFrame, equal: pl.DataFrame, measure: str, order: list[str]) -> Table:
    """Tables II and III: datasets and α across, local epochs and strategies down.

    What beats the equal payout on the same seeds is underlined, and each column's best is bold.
    """
    panels = table["panel"].unique(maintain_order=True).to_list()
    equals = {(row["panel"], row["alpha"]): row for row in equal.iter_rows(named=True)}
    columns = sorted(equals, key=lambda column: (panels.index(column[0]), column[1]))
    cells = {
        (row["local_epochs"], row["strategy"], row["panel"], row["alpha"]): row
        for row in table.with_columns(
            best=pl.col(measure) <= pl.col(measure).min().over("panel", "alpha") + 1e-12
        ).iter_rows(named=True)
    }
    lines = sorted({key[:2] for key in cells}, key=lambda line: (line[0], order.index(line[1])))
    rows: list[Row] = []
    breaks = []
    for epochs, block in groupby(lines, lambda line: line[0]):
        breaks.append(len(rows))
        for number, line in enumerate(block):
            row: list[Cell | str] = ["" if number else str(epochs), line[1]]
            for column in columns:
                found = cells.get((*line, *column), {})
                beats = bool(found) and found[measure] < equals[column][measure]
                row.append(mean_cell(found, measure, 2, bold=found.get("best"), underline=beats))
            rows.append(row)
    breaks.append(len(rows))
    rows.append(
        ["", "Equal payout", *(mean_cell(equals[column], measure, 2) for column in columns)]
    )
    if measure == "squared_euclidean" and equal["expected"].count():
        expected = (mean_cell(equals[column], "expected", 2) for column in columns)
        rows.append(["", "Equal payout, expected", *expected])
    spans = [Cell(name, span=len(list(group))) for name, group in groupby(c[0] for c in columns)]
    header: list[Row] = [["", "", *spans], ["e", "Strategy", *(f"α = {c[1]:g}" for c in columns)]]
    return Table(header, rows, labels=2, breaks=breaks[1:])
