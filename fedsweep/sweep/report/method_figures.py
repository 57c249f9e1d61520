"""This module draws the figures that compare valuation methods. Call it inside ``canvas.theme``.

Each is drawn at the width of a paper's column or page.
"""

import textwrap
from typing import Any

import numpy as np
import polars as pl
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from fedsweep.metrics import is_fraction, title
from fedsweep.pages.canvas import COLUMN_WIDTH, PAGE_WIDTH, Plot, panels, shorten_labels
from fedsweep.sweep.analysis.intervals import means

MOST_METHODS = 24
MOST_SCENARIOS = 12
"""The most methods and scenarios in one figure. The tables beside it hold all of them."""
_MARKERS = "os^Dv<>p"
_SMALL = 8
"""The size of small text, in points."""


def _mean_and_ends(rows: pl.DataFrame, column: str) -> np.ndarray:
    """Return a column's means, and their intervals' low and high ends or NaN, as (3, rows)."""
    return rows.select(column, f"{column}_low", f"{column}_high").to_numpy().T


def detection(table: pl.DataFrame) -> Plot:
    """Draw each method's AUROC in each scenario, beside that of the same clients when clean."""
    by_method = table.group_by("method", maintain_order=True).agg(pl.mean("detection_auroc"))
    ranked = by_method.sort("detection_auroc", descending=True, maintain_order=True)
    methods = ranked["method"].to_list()[:MOST_METHODS]
    scenarios = table.filter(pl.col("method").is_in(methods)).partition_by("scenario")
    scenarios = scenarios[:MOST_SCENARIOS]
    columns = len(scenarios) if len(scenarios) <= 5 else 4
    width = COLUMN_WIDTH if columns == 1 else PAGE_WIDTH / columns
    size = (width, 0.9 + 0.19 * len(methods))
    figure, axes = panels(len(scenarios), columns, size, COLUMN_WIDTH, sharex=True, sharey=True)
    styles: dict[str, dict[str, Any]] = {
        "clean_auroc": {"color": "0.55", "mfc": "white", "label": "When clean"},
        "detection_auroc": {"color": "C0", "label": "Corrupted"},
    }
    titles = shorten_labels([rows["scenario"][0] for rows in scenarios], 50)
    for ax, rows, name in zip(axes, scenarios, titles, strict=True):
        ax.axvline(0.5, color="0.8", linewidth=0.8, zorder=0)
        for offset, (column, style) in zip((0.17, -0.17), styles.items(), strict=True):
            y = np.array([methods.index(method) for method in rows["method"]]) + offset
            mean, low, high = _mean_and_ends(rows, column)
            ax.hlines(y, low, high, color=style["color"], linewidth=0.8)
            if rows[column].count():
                ax.plot(mean, y, "o", ms=3.5, mew=0.8, **style)
        ax.set_title(textwrap.fill(name, max(14, round(9 * width))), size=_SMALL)
        ax.set(xlim=(-0.05, 1.05), ylim=(len(methods) - 0.5, -0.5))
        ax.set_xticks([0, 0.5, 1], ["0", "0.5", "1"])
        ax.set_yticks(range(len(methods)), shorten_labels(methods), size=_SMALL)
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside upper right", ncol=2, frameon=False
    )
    figure.supxlabel("AUROC of finding the corrupted clients", fontsize="medium")
    return figure


def removal(curves: pl.DataFrame, methods: list[str], metric: str) -> Plot:
    """Draw a panel for each method, with its mean removal curves and their 95% bands."""
    methods = methods[:MOST_METHODS]
    columns = 5 if len(methods) in (5, 9, 10, 13, 14, 15) else min(4, len(methods))
    size = (PAGE_WIDTH / columns, 1.5 if len(methods) > columns else 2.1)
    figure, axes = panels(len(methods), columns, size, sharex=True, sharey=True)
    scale = 100 if is_fraction(metric) else 1
    styles = {
        "best": ("Best removed first", "C3", "-"),
        "worst": ("Worst removed first", "C0", "--"),
        "random": ("Random order", "0.3", ":"),
    }
    for ax, method, name in zip(axes, methods, shorten_labels(methods, 34), strict=True):
        table = means(curves.filter(method=method), ["order", "removed"], "score")
        for order, (label, colour, line) in styles.items():
            rows = table.filter(order=order).sort("removed")
            mean, low, high = scale * _mean_and_ends(rows, "score")
            ax.fill_between(rows["removed"], low, high, color=colour, alpha=0.15, linewidth=0)
            ax.plot(rows["removed"], mean, line, color=colour, label=label, linewidth=1.2)
        ax.set_title(textwrap.fill(name, 20), size=_SMALL)
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    if is_fraction(metric):
        low, high = axes[0].get_ylim()
        axes[0].set_ylim(max(low, -2), min(high, 101))
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside upper center", ncol=3, frameon=False
    )
    figure.supxlabel("Clients removed", fontsize="medium")
    unit = ", %" if is_fraction(metric) else ""
    figure.supylabel(f"Test {title(metric)} after retraining{unit}", fontsize="medium")
    return figure


def estimator_errors(table: pl.DataFrame) -> Plot:
    """Draw each estimator's error against its evaluations, in a panel for each dataset and rule."""
    parts = table.partition_by("dataset", "valuation")[:MOST_SCENARIOS]
    figure, axes = panels(len(parts), 2, (COLUMN_WIDTH, 2.4), COLUMN_WIDTH, sharey=True)
    estimators = sorted(set(table["method"]) - {"exact"})
    handles = {}
    names = shorten_labels([f"{rows['dataset'][0]}, {rows['valuation'][0]}" for rows in parts], 40)
    for ax, rows, name in zip(axes, parts, names, strict=True):
        for (method,), points in rows.sort("budget").group_by("method", maintain_order=True):
            mean, low, high = 100 * _mean_and_ends(points, "error")
            style: dict[str, Any] = {"color": "0.15", "marker": "*", "linestyle": "", "ms": 7}
            if method in estimators:
                number = estimators.index(method)
                style = {"color": f"C{number}", "marker": _MARKERS[number], "ms": 4}
            ax.vlines(points["evaluations"], low, high, color=style["color"], linewidth=0.8)
            (handles[method],) = ax.plot(points["evaluations"], mean, clip_on=False, **style)
        ax.set_xlim(left=0)
        if len(parts) > 1:
            ax.set_title(name, size=_SMALL)
    axes[0].set_ylim(bottom=0)
    figure.legend(
        handles.values(),
        handles,
        loc="outside upper center",
        ncol=2,
        frameon=False,
        fontsize=_SMALL,
    )
    figure.supxlabel("Coalitions evaluated in a round", fontsize="medium")
    figure.supylabel("Budget misplaced, %", fontsize="medium")
    return figure


def steadiness_against_cost(table: pl.DataFrame, changes: dict[str, str], cost: str) -> Plot:
    """Draw the budget that each method moves against its ``cost``, on a logarithmic axis.

    ``changes`` maps the columns of ``table`` that get a panel to those panels' titles.
    """
    table = table.head(MOST_METHODS).sort("method")
    size = (PAGE_WIDTH / len(changes), 2.9 + 0.17 * np.ceil(len(table) / 3))
    figure, axes = panels(len(changes), 2, size, sharex=True, sharey=True)
    styles = _styles_by_name(table["method"].to_list())
    for ax, (column, name) in zip(axes, changes.items(), strict=True):
        ends = 100 * _mean_and_ends(table, column).T
        for x, (mean, low, high), style in zip(table[cost], ends, styles, strict=True):
            ax.vlines(x, low, high, color=style["color"], linewidth=0.7, alpha=0.6)
            ax.plot(x, mean, zorder=3, **style)
        ax.set_xscale("log")
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        ax.xaxis.set_major_formatter("{x:g}")
        ax.xaxis.set_minor_formatter(NullFormatter())
        ax.set_title(name, size="medium")
        ax.set_xlabel("Seconds for a run" if cost == "seconds" else "Models scored in a run")
    axes[0].set_ylim(bottom=0)
    axes[0].set_ylabel("Budget moved, %")
    figure.legend(
        [Line2D([], [], **style) for style in styles],
        shorten_labels(table["method"].to_list(), 32),
        loc="outside lower center",
        ncol=3,
        frameon=False,
        fontsize=_SMALL,
    )
    return figure


def _styles_by_name(methods: list[str]) -> list[dict[str, Any]]:
    """Return a marker for each name such as "shapley, neutral": a colour and a shape by its parts.

    The markers are hollow, so that those which coincide all show.
    """
    parts = [method.partition(", ") for method in methods]
    concepts = list(dict.fromkeys(concept for concept, _, _ in parts))
    variants = sorted({variant for _, _, variant in parts})
    return [
        {
            "color": f"C{concepts.index(concept) % 10}",
            "marker": _MARKERS[variants.index(variant) % len(_MARKERS)],
            "markersize": 5.5,
            "markerfacecolor": "none",
            "markeredgewidth": 1.2,
            "linestyle": "",
        }
        for concept, _, variant in parts
    ]
