"""The report's figures. Call them inside ``canvas.theme``."""

import textwrap

import numpy as np
import polars as pl
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedsweep.metrics import is_fraction, title
from fedsweep.pages.canvas import Plot, distinct, panels, short

MOST_PANELS = 12
"""Strategies or datasets in one figure. The tables beside it hold all of them."""
MOST_PAIRED = 8
"""Strategies in the triangle of histograms."""


def halting_density(runs: pl.DataFrame, strategies: list[str]) -> Figure:
    """Figure 1. Each R covers the stretch of training that ends at it, so bars are comparable."""
    strategies = strategies[: 2 * MOST_PANELS]
    figure, axes = panels(len(strategies), 4, (2.6, 2.0), sharex=True, sharey=True)
    edges = np.linspace(0, 100, min(20, int(runs["rounds"].to_numpy().min())) + 1)
    for ax, strategy, label in zip(axes, strategies, distinct(strategies, 26), strict=True):
        percent = 100 * runs.filter(strategy=strategy)["optimal_fraction"].to_numpy()
        sns.histplot(x=percent - 1e-6, bins=edges, stat="density", alpha=0.55, ax=ax)
        ax.axvline(percent.mean(), color="C3", linestyle="--")
        ax.set(title=f"{label}\nmean {percent.mean():.0f}%", xlim=(0, 100), ylabel="")
    figure.supxlabel("Optimal halting round R, % of the run's rounds", fontsize="medium")
    figure.supylabel("Density", fontsize="medium")
    return figure


def _bins(discrepancies: pl.DataFrame) -> np.ndarray:
    """Symmetric bins, in points of the budget, with one centred on zero."""
    reach = min(100, max(1, 100 * np.abs(discrepancies["discrepancy"].to_numpy()).max()))
    return np.linspace(-reach, reach, 42) * 1.001


def _points(discrepancies: pl.DataFrame) -> np.ndarray:
    return 100 * discrepancies["discrepancy"].clip(-1, 1).to_numpy()


def discrepancies_by_dataset(discrepancies: pl.DataFrame) -> Figure:
    """Figure 2."""
    groups = discrepancies.partition_by("panel")[:MOST_PANELS]
    columns = 2 if len(groups) <= 4 else 3
    size = (6.5, 3.2) if len(groups) == 1 else (10 / columns, 2.8)
    figure, axes = panels(len(groups), columns, size, sharex=True)
    bins = _bins(discrepancies)
    for ax, group in zip(axes, groups, strict=True):
        for (alpha,), part in group.partition_by("alpha", as_dict=True).items():
            colour = f"C{discrepancies['alpha'].unique().sort().to_list().index(alpha) % 10}"
            label = f"α = {alpha or 0:g}"
            style = {"element": "step", "alpha": 0.15, "color": colour, "label": label}
            sns.histplot(x=_points(part), bins=bins, stat="percent", ax=ax, **style)
        ax.set(title=textwrap.fill(short(group["panel"][0], 64), 32), ylabel="% of clients")
        if group["alpha"].count():
            ax.legend(frameon=False)
    figure.supxlabel("A client's share under one strategy minus another, points", fontsize="medium")
    return figure


def discrepancies_by_pair(discrepancies: pl.DataFrame, strategies: list[str]) -> Figure:
    """Figure 3: a triangle of histograms, all on the same horizontal axis."""
    strategies = strategies[:MOST_PAIRED]
    labels = [textwrap.fill(label, 14) for label in distinct(strategies, 24)]
    side, bins = len(strategies) - 1, _bins(discrepancies)
    inches = max(3.6, 1.4 * side + 0.9), max(3, 1.05 * side + 0.9)
    figure = Plot(inches)
    margins = {"left": 0.6 / inches[0], "bottom": 1.05 / inches[1], "right": 0.98, "top": 0.98}
    grid = figure.add_gridspec(side, side, wspace=0.12, hspace=0.15, **margins)
    groups = discrepancies.partition_by("strategy", "strategy_b", as_dict=True)
    for column, first in enumerate(strategies[:-1]):
        for row, second in enumerate(strategies[column + 1 :], start=column):
            ax = figure.add_subplot(grid[row, column])
            if (first, second) in groups:
                points = _points(groups[first, second])
                counts, _ = np.histogram(points, bins)
                ax.stairs(counts, bins, fill=True, alpha=0.8)
                widest = f"max {np.abs(points).max():.0f}"
                ax.text(1, 0.95, widest, ha="right", va="top", size=7, transform=ax.transAxes)
            ax.set(xlim=(bins[0], bins[-1]), yticks=[])
            ax.xaxis.set_major_locator(MaxNLocator(3, symmetric=True, prune="both"))
            ax.tick_params(labelbottom=row == side - 1)
            ax.spines["left"].set_visible(False)
            ax.set_xlabel(labels[column] if row == side - 1 else "")
            ax.set_ylabel(labels[row + 1] if column == 0 else "", size=8)
    figure.supxlabel("Column's share minus row's, points", fontsize="medium")
    return figure


def moved_by_pair(pairs: pl.DataFrame, strategies: list[str]) -> Figure:
    """A heat map of ``same_round`` by ``strategy`` and ``strategy_b``, for many strategies."""
    places = {name: place for place, name in enumerate(strategies[: 2 * MOST_PANELS])}
    moved = np.full((len(places), len(places)), np.nan)
    for first, second, part in pairs["strategy", "strategy_b", "same_round"].rows():
        if first in places and second in places:
            moved[places[first], places[second]] = moved[places[second], places[first]] = 100 * part
    figure, (ax,) = panels(1, 1, (3.6 + 0.28 * len(places), 1.9 + 0.28 * len(places)))
    labels = distinct(list(places))
    style = {"cmap": "rocket_r", "vmin": 0, "cbar_kws": {"label": "Budget moved, %"}}
    sns.heatmap(moved, xticklabels=labels, yticklabels=labels, ax=ax, **style)
    return figure


def noise_beside_strategy(moves: pl.DataFrame) -> Figure:
    """Bars from ``means`` of ``budget_moved`` by ``strategy`` and ``change``."""
    strategies = moves["strategy"].unique(maintain_order=True).to_list()[: 2 * MOST_PANELS]
    changes = moves["change"].unique(maintain_order=True).to_list()
    figure, (ax,) = panels(1, 1, (7.5, 1.1 + 0.42 * len(strategies)))
    shown = moves.filter(pl.col("strategy").is_in(strategies)).with_columns(
        pl.col("^budget_moved.*$") * 100
    )
    options = {"order": strategies, "hue_order": changes, "errorbar": None, "orient": "h"}
    sns.barplot(shown.to_pandas(), x="budget_moved", y="strategy", hue="change", ax=ax, **options)
    for row in shown.drop_nulls("budget_moved_low").iter_rows(named=True):
        offset = 0.8 * ((changes.index(row["change"]) + 0.5) / len(changes) - 0.5)
        y = strategies.index(row["strategy"]) + offset
        ax.hlines(y, row["budget_moved_low"], row["budget_moved_high"], color="0.15")
    ax.set_yticks(range(len(strategies)), distinct(strategies))
    ax.set(xlabel="Budget that changes hands, %", ylabel="", ylim=(len(strategies) - 0.5, -0.5))
    sns.move_legend(ax, "lower center", bbox_to_anchor=(0.5, 1), ncol=2, title=None, frameon=False)
    return figure


def learning_curves(curves: dict[str, np.ndarray], metric: str) -> Figure:
    """By strategy, the score after each round."""
    shown, scale = list(curves.items())[: 2 * MOST_PANELS], 100 if is_fraction(metric) else 1
    figure, (ax,) = panels(1, 1, (7.5, max(3.2, 0.19 * len(shown))))
    labels = distinct(list(curves))
    for number, (_, curve) in enumerate(shown):
        style = {"linestyle": ("-", "--", ":")[number // 10], "marker": "." * (len(curve) < 30)}
        ax.plot(np.arange(1, len(curve) + 1), scale * curve, label=labels[number], **style)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="Round", ylabel=f"Test {title(metric)}{', %' * (scale > 1)}")
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def running_shares(names: list[str], shares: np.ndarray) -> Figure:
    """One run's shares (rounds × clients) at every halting round."""
    figure, (ax,) = panels(1, 1, (7.5, 3.2))
    rounds, labels = np.arange(1, len(shares) + 1), distinct(names)
    for rank, client in enumerate(np.argsort(-shares[-1], kind="stable")):
        style = {"label": labels[client]} if rank < 10 else {"color": "0.8", "zorder": 0}
        ax.plot(rounds, 100 * shares[:, client], marker="o" if len(rounds) < 30 else "", **style)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="Halting round R", ylabel="Share, %")
    figure.legend(title="Client", loc="outside right upper", frameon=False)
    return figure
