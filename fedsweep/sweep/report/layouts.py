"""This module lays out frames of results as tables for people to read."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

import polars as pl

from fedsweep.metrics import METRICS, is_fraction, score_text, title
from fedsweep.pages.tabular import Cell, DisplayTable, Row
from fedsweep.results.axes import Axes, as_text


def mean_cell(row: Mapping[str, Any], name: str, digits: int = 1, **style: Any) -> Cell:
    """Return a cell with the mean in column ``name``, and its 95% interval as small print.

    A fraction is shown times 100, with ``digits`` decimals. ``style`` is passed on to ``Cell``.
    """
    if row.get(name) is None:
        return Cell("–")
    low = row.get(f"{name}_low")
    high = row.get(f"{name}_high", 0.0)
    if low is None or high - low < 1e-9:
        interval = ""
    else:
        interval = f"{_number_text(low, name, digits)} to {_number_text(high, name, digits)}"
    return Cell(_number_text(row[name], name, digits), interval, **style)


def _number_text(value: float, column: str, digits: int) -> str:
    """Return a number times 100, unless it is a correlation, an AUROC or in units of its own.

    ``column`` is the name of the number's column, which tells its kind. A number that is multiplied
    by 100 gets ``digits`` decimals.
    """
    if column in ("rank_correlation", "detection_auroc", "clean_auroc"):
        return f"{value:.2f}"
    if column in METRICS and not is_fraction(column):
        return score_text(column, value)
    return f"{100 * value:.{digits}f}"


def score_heading(metric: str) -> str:
    """Return the heading for a column of final scores, such as "Final accuracy, %"."""
    unit = ", %" if is_fraction(metric) else ""
    return f"Final {title(metric)}{unit}"


def number_texts(costs: pl.Series) -> pl.Series:
    """Return counts or costs as text: whole from 100 up, and to three significant digits below."""
    texts = [None if x is None else f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for x in costs]
    return pl.Series(costs.name, texts, pl.String)


def setting_headings(table: pl.DataFrame, panel_heading: str = "Dataset") -> dict[str, str]:
    """Return the headings, by column, of the settings that label the rows of ``table``.

    An example is ``{"panel": "Dataset", "alpha": "α", "local_epochs": "e"}``. ``alpha`` is included
    if it has values, and ``local_epochs`` if it varies. ``panel_heading`` heads the column
    ``panel``, which holds the dataset's name with any unusual settings.
    """
    headings = {"panel": panel_heading}
    if table["alpha"].count():
        headings["alpha"] = "α"
    if "local_epochs" in table and table["local_epochs"].n_unique() > 1:
        headings["local_epochs"] = "e"
    return headings


def variant_headings(frame: pl.DataFrame, axes: Axes) -> dict[str, str]:
    """Return a heading for each optional setting's column that varies in ``frame``.

    An example is ``{"split": "Split", "scenario": "Scenario"}``. ``axes.variant`` lists the columns
    to consider, such as how the data is partitioned and which client is corrupted.
    """
    headings = {}
    for name in axes.variant:
        if name in frame and frame[name].n_unique() > 1:
            headings[name] = name if "." in name else name.title()
    return headings


def listing(
    frame: pl.DataFrame, labels: dict[str, str], values: dict[str, str], digits: int = 1
) -> DisplayTable:
    """Return a frame as a table: its ``labels`` columns as text, then its ``values`` times 100.

    Both dicts map a column to its heading. A value that is text already is shown as it is.
    """
    rows = []
    for row in frame.iter_rows(named=True):
        cells: list[Cell | str] = []
        for name in labels:
            cells.append("–" if row[name] is None else as_text(row[name]))
        for name in values:
            cells.append(row[name] if isinstance(row[name], str) else mean_cell(row, name, digits))
        rows.append(cells)
    return DisplayTable([[*labels.values(), *values.values()]], rows, len(labels))


def axis_name(axis: str) -> str:
    """Return a setting's name as the report writes it, such as "α" for "alpha"."""
    return {"alpha": "α", "local_epochs": "local epochs"}.get(axis, axis)


def across_conditions(
    table: pl.DataFrame,
    labels: dict[str, str],
    cell: Callable[[Mapping[str, Any]], Cell],
    whole: str,
) -> DisplayTable:
    """Return a table with a column for the whole sweep, and one for each value of each setting.

    Args:
        table: The results, from ``by_condition``.
        labels: The columns that name a row, with their headings.
        cell: Turns one row of ``table`` into the cell that shows it.
        whole: The heading of the column for the whole sweep.
    """
    cells = {}
    for row in table.iter_rows(named=True):
        row_labels = tuple(row[name] for name in labels)
        cells[row_labels, (row["axis"], row["value"])] = cell(row)
    axis_order = list(dict.fromkeys([None, *table["axis"]]))
    conditions = list(dict.fromkeys(condition for _, condition in cells))
    conditions.sort(key=lambda condition: axis_order.index(condition[0]))
    rows = []
    for row_labels in dict.fromkeys(row_labels for row_labels, _ in cells):
        results = [cells.get((row_labels, condition), "–") for condition in conditions]
        rows.append([*row_labels, *results])
    if len(conditions) == 1:
        return DisplayTable([[*labels.values(), "Budget moved, %"]], rows, len(labels))
    axis_header: list[Cell | str] = ["" for _ in labels]
    for axis, columns in groupby(axis for axis, _ in conditions):
        axis_header.append(Cell(axis_name(axis or ""), span=len(list(columns))))
    value_header = [*labels.values(), *(value or whole for _, value in conditions)]
    return DisplayTable([axis_header, value_header], rows, len(labels))


def paper_table(
    table: pl.DataFrame, equal: pl.DataFrame, measure: str, order: list[str], sd: bool = False
) -> DisplayTable:
    """Lay out a table of how far the clients' shares lie from their fractions of the examples.

    The layout is that of Tables II and III of arXiv 2405.08044. Datasets and the Dirichlet
    concentration α go across, and each dataset also has a column for R, the last round whose values
    count. Unusual settings such as label skew, local epochs and strategies go down.

    Args:
        table: The strategies' mean distances, from ``distances``.
        equal: An equal payout's mean distances, from ``equal_payout``.
        measure: The distance to show, "squared_euclidean" or "chebyshev".
        order: The strategies, in the order of their rows.
        sd: Whether to show the standard deviation between seeds instead of the 95% interval.
    """
    by_dataset = table.group_by("dataset", maintain_order=True).agg(pl.col("alpha").unique().sort())
    alphas_by_dataset = dict(by_dataset.rows())
    equal = equal.join(table["panel", "dataset", "variant"].unique(), "panel")
    usual_variant = "own" if table["valuation"].n_unique() > 1 else "default"
    rows: list[list[Cell | str]] = []
    breaks = []
    for (variant,), variant_rows in table.group_by("variant", maintain_order=True):
        first_row = len(rows)
        by_epochs = variant_rows.sort("local_epochs").group_by("local_epochs", maintain_order=True)
        for (epochs,), block in by_epochs:
            breaks.append(len(rows))
            epochs_label = "–" if epochs is None else str(epochs)
            strategies = [name for name in order if name in block["strategy"]]
            for strategy in strategies:
                results = block.filter(strategy=strategy)
                cells = _distance_cells(results, measure, alphas_by_dataset, sd)
                rows.append(["", epochs_label, strategy, *cells])
                epochs_label = ""  # Only a block's first row shows it.
        equal_rows = equal.filter(variant=variant)
        cells = _distance_cells(equal_rows, measure, alphas_by_dataset, sd)
        rows.append(["", "", "Equal payout", *cells])
        if measure == "squared_euclidean" and equal_rows["expected"].count():
            cells = _distance_cells(equal_rows, "expected", alphas_by_dataset, sd)
            rows.append(["", "", "Equal payout, expected", *cells])
        rows[first_row][0] = variant or usual_variant
    # The column of variants is left out if there is only one.
    first_column = 0 if table["variant"].n_unique() > 1 else 1
    return DisplayTable(
        [row[first_column:] for row in _paper_header(alphas_by_dataset)],
        [row[first_column:] for row in rows],
        labels=3 - first_column,
        breaks=breaks[1:],
    )


def _paper_header(alphas_by_dataset: Mapping[str, list[float]]) -> list[Row]:
    """Return the two header rows of a table with a group of columns for each dataset.

    The first row has the datasets' names. The second has "Variant", "e" (local epochs) and
    "Strategy", and then for each dataset "R" (the last round whose values count) and a heading such
    as "α = 10" for each of its Dirichlet concentrations.
    """
    datasets: list[Cell | str] = ["", "", ""]
    columns = ["Variant", "e", "Strategy"]
    for dataset, alphas in alphas_by_dataset.items():
        datasets.append(Cell(dataset, span=1 + len(alphas)))
        columns.append("R")
        columns += [f"α = {alpha:g}" for alpha in alphas]
    return [datasets, columns]


def _distance_cells(
    results: pl.DataFrame, column: str, alphas_by_dataset: Mapping[str, list[float]], sd: bool
) -> list[Cell | str]:
    """Return one row's cells: for each dataset its halting round, then the distance at each α.

    ``results`` has the mean distances, in ``column``, between the clients' shares and their
    fractions of the examples. A halting round is the last round whose values count towards the
    shares. α is the Dirichlet concentration by which the data is partitioned. With ``sd``, cells
    show the standard deviation instead of the 95% interval.
    """
    cells: list[Cell | str] = []
    for dataset, alphas in alphas_by_dataset.items():
        by_alpha = {row["alpha"]: row for row in results.filter(dataset=dataset).to_dicts()}
        first: Mapping[str, Any] = next(iter(by_alpha.values()), {})
        cells.append(f"{first['halting_round']}/{first['rounds']}" if "rounds" in first else "")
        cells += [_distance_cell(by_alpha.get(alpha, {}), column, sd) for alpha in alphas]
    return cells


def _distance_cell(row: Mapping[str, Any], column: str, sd: bool) -> Cell:
    """Return a mean distance, bold if it is the best and underlined if it beats an equal payout.

    The result is a table's cell for ``row[column]``, a distance between the clients' shares and
    their fractions of the examples. Its small print is the 95% interval or, with ``sd``, the
    standard deviation between seeds.
    """
    cell = mean_cell(
        row,
        column,
        digits=2,
        bold=row.get(f"{column}_best"),
        underline=row.get(f"{column}_beats_equal"),
    )
    if not sd:
        return cell
    deviation = row.get(f"{column}_sd")
    spread = "" if deviation is None else f" ± {100 * deviation:.2f}"
    return replace(cell, text=cell.text + spread, note="")
