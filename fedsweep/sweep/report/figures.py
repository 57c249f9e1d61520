"""The report's figures. Call them inside ``canvas.theme``."""

import textwrap

import numpy as np
import polars as pl
import seaborn as sns
from matplotlib.lines import Line2D
from matplotlib.markers import TICKDOWN
from matplotlib.ticker import MaxNLocator

from fedsweep.metrics import is_fraction, title
from fedsweep.pages.canvas import Plot, distinct, panels
from fedsweep.sweep.analysis.intervals import means
from fedsweep.sweep.report.facets import Facets

MOST_STRATEGIES = 24
"""Strategies in one figure. The tables beside it hold all of them."""
MOST_PAIRED = 8
"""Strategies in the triangle of histograms."""


def halting_density(facets: Facets, strategies: list[str]) -> Plot:
    """Figure 1, from ``optimal_rounds``: in each panel, a ridge for each strategy."""
    strategies, x = strategies[:MOST_STRATEGIES], np.linspace(0, 1, 201)
    figure, drawn = facets.draw(0.9 + 0.27 * len(strategies))
    for ax, runs in drawn:
        curves = {}
        for place, strategy in enumerate(strategies):
            if len(own := runs.filter(strategy=strategy)):
                fractions = own["optimal_fraction"].to_numpy()
                curves[place] = _density(fractions, 1 / own["rounds"].to_numpy().min(), x)
                used = 100 * (own["halting_round"] / own["rounds"]).unique().to_numpy()
                ax.plot(100 * fractions.mean(), -place, "o", color="0.15", ms=3, clip_on=False)
                ax.vlines(used, -place, 0.85 - place, color="C3", linewidth=1.4, clip_on=False)
        for place, curve in curves.items():
            top = 0.85 * curve / curve.max() - place
            ax.fill_between(100 * x, -place, top, color="C0", alpha=0.45, linewidth=0)
        ax.set_yticks(0.3 - np.arange(len(strategies)), distinct(strategies, 22))
        ax.tick_params(axis="y", length=0)
        ax.set(xlim=(0, 100), ylim=(0.7 - len(strategies), 1))
    marks = {
        "Mean in this panel": Line2D([], [], marker="o", color="0.15", ms=3, linestyle=""),
        "R in the tables": Line2D([], [], marker="|", color="C3", ms=10, mew=1.4, linestyle=""),
    }
    figure.legend(marks.values(), marks, loc="outside upper center", ncol=2, frameon=False)
    figure.supxlabel("Optimal halting round R, % of the run's rounds", fontsize="medium")
    return figure


def _density(fractions: np.ndarray, one_round: float, x: np.ndarray) -> np.ndarray:
    """A Gaussian kernel estimate, reflected at 0 and 1, whose width is Silverman's.

    Rounds are whole, so the kernel is at least half a round wide.
    """
    width = max(1.06 * fractions.std() * len(fractions) ** -0.2, one_round / 2)
    values, counts = np.unique_counts(np.concatenate([-fractions, fractions, 2 - fractions]))
    return np.exp(-0.5 * np.square((x[:, None] - values) / width)) @ counts


def _bins(discrepancies: pl.DataFrame) -> np.ndarray:
    """Symmetric bins, in points of the budget, with one centred on zero."""
    reach = min(100, max(1, 100 * np.abs(discrepancies["discrepancy"].to_numpy()).max()))
    return np.linspace(-reach, reach, 42) * 1.001


def _points(discrepancies: pl.DataFrame) -> np.ndarray:
    return 100 * discrepancies["discrepancy"].to_numpy().clip(-1, 1)


def discrepancies_by_dataset(facets: Facets) -> Plot:
    """Figure 2. The sign depends only on which strategy is listed first."""
    figure, drawn = facets.draw(2.1, sharey=False)
    bins = _bins(facets.rows)
    for ax, group in drawn:
        points = _points(group)
        counts, _ = np.histogram(points, bins)
        bars = {"x": bins[:-1], "weights": counts, "bins": list(bins), "element": "step"}
        sns.histplot(**bars, stat="percent", alpha=0.45, ax=ax)
        most, usual = np.abs(points).max(), np.quantile(np.abs(points), 0.95)
        spread = f"95% within ±{usual:.1f}\nlargest {most:.1f}"
        ax.text(1, 1, spread, ha="right", va="top", size=7.5, transform=ax.transAxes)
        ax.set(ylabel="")
    figure.supxlabel("A client's share under one strategy minus another, points", fontsize="medium")
    figure.supylabel("% of differences", fontsize="medium")
    return figure


def discrepancies_by_pair(discrepancies: pl.DataFrame, strategies: list[str]) -> Plot:
    """Figure 3: a triangle of histograms, each as high as the others, with an outline for each α.

    A column's histograms are stacked in one axes, since axes are slow to make and to draw.
    """
    strategies = strategies[:MOST_PAIRED]
    labels = [textwrap.fill(label, 14) for label in distinct(strategies, 24)]
    side, bins = len(strategies) - 1, _bins(discrepancies)
    figure, axes = panels(side, side, (max(1.5, 5.5 / side), max(2.9, 1.05 * side + 0.6)))
    ticks = np.array(MaxNLocator(3, symmetric=True).tick_values(bins[0], bins[-1]))
    ticks = ticks[np.abs(ticks) < 0.9 * bins[-1]]
    groups = discrepancies.partition_by("strategy", "strategy_b", as_dict=True)
    alphas, outlines = discrepancies["alpha"].unique().sort().to_list(), {}
    for column, ax in enumerate(axes):
        for row in range(column, side):
            if (own := groups.get((strategies[column], strategies[row + 1]))) is None:
                continue
            densities = {
                alpha: np.histogram(_points(part), bins, density=True)[0]
                for (alpha,), part in own.partition_by("alpha", as_dict=True).items()
            }
            scale = 0.85 / max(density.max() for density in densities.values())
            for alpha, density in densities.items():
                heights = np.pad(scale * density.repeat(2), 1) - row
                colour = f"C{alphas.index(alpha) % 10}"
                (outlines[alpha],) = ax.plot(bins.repeat(2), heights, color=colour, linewidth=0.9)
            widest = f"max {np.abs(_points(own)).max():.0f}"
            ax.text(bins[-1], 0.85 - row, widest, ha="right", va="top", size=7, in_layout=False)
        floors = -np.arange(column, side - 1)
        ax.hlines(floors, bins[0], bins[-1], color="0.15", linewidth=1)
        ax.scatter(*np.meshgrid(ticks, floors), s=20, c="0.15", marker=TICKDOWN, linewidths=1)
        ax.set(xlim=bins[[0, -1]], xticks=ticks, xlabel=labels[column], ylim=(1 - side, 1))
        ax.set_yticks([])
        ax.spines["left"].set_visible(False)
    axes[0].set_yticks(0.4 - np.arange(side), labels[1:], rotation=90, va="center", size=8)
    axes[0].tick_params(axis="y", length=0)
    if len(outlines) > 1:
        legend = {f"α = {alpha:g}": outlines[alpha] for alpha in sorted(outlines)}
        figure.legend(legend.values(), legend, loc="outside upper center", ncol=5, frameon=False)
    figure.supxlabel("Column's share minus row's, points", fontsize="medium")
    return figure


def moved_by_pair(pairs: pl.DataFrame, strategies: list[str]) -> Plot:
    """A heat map of ``same_round`` by ``strategy`` and ``strategy_b``, for many strategies."""
    places = {name: place for place, name in enumerate(strategies[:MOST_STRATEGIES])}
    moved = np.full((len(places), len(places)), np.nan)
    for first, second, part in pairs["strategy", "strategy_b", "same_round"].rows():
        if first in places and second in places:
            moved[places[first], places[second]] = moved[places[second], places[first]] = 100 * part
    figure, (ax,) = panels(1, 1, (3.6 + 0.28 * len(places), 1.9 + 0.28 * len(places)))
    labels = distinct(list(places))
    style = {"cmap": "rocket_r", "vmin": 0, "cbar_kws": {"label": "Budget moved, %"}}
    sns.heatmap(moved, xticklabels=labels, yticklabels=labels, ax=ax, **style)
    return figure


def noise_beside_strategy(facets: Facets, order: list[str]) -> Plot:
    """In each panel, the mean ``budget_moved`` by ``strategy`` and ``change``."""
    strategies = [name for name in order if name in facets.rows["strategy"]][:MOST_STRATEGIES]
    changes = facets.rows["change"].unique(maintain_order=True).to_list()
    figure, drawn = facets.draw(0.9 + 0.3 * len(strategies))
    bars, height, longest = {}, 0.8 / len(changes), 0.0
    for ax, moves in drawn:
        moves = moves.filter(pl.col("strategy").is_in(strategies))
        for (change,), own in means(moves, ["change", "strategy"], "budget_moved").group_by(
            "change"
        ):
            number, ends = changes.index(change), 100 * own.select("^budget_moved.*$").to_numpy().T
            y = (
                np.array(list(map(strategies.index, own["strategy"])))
                - 0.4
                + (number + 0.5) * height
            )
            bars[change] = ax.barh(y, ends[0], height, color=f"C{number}", linewidth=0)
            ax.hlines(y, *ends[1:], color="0.15", linewidth=0.8)
            longest = max(longest, ends[0].max())
        ax.set_yticks(range(len(strategies)), distinct(strategies, 22))
        ax.set(ylim=(len(strategies) - 0.5, -0.5))
    for ax, _ in drawn:  # Or a few seeds' wide intervals would leave the bars no room.
        ax.set_xlim(0, min(ax.get_xlim()[1], 2 * longest or 1))
    legend = {change: bars[change] for change in changes if change in bars}
    figure.legend(legend.values(), legend, loc="outside upper center", ncol=2, frameon=False)
    figure.supxlabel("Budget that changes hands, %", fontsize="medium")
    return figure


def learning_curves(curves: dict[str, np.ndarray], metric: str) -> Plot:
    """By strategy, the score after each round."""
    shown, scale = list(curves.items())[:MOST_STRATEGIES], 100 if is_fraction(metric) else 1
    figure, (ax,) = panels(1, 1, (7.5, max(3.2, 0.19 * len(shown))))
    labels = distinct(list(curves))
    for number, (_, curve) in enumerate(shown):
        style = {"linestyle": ("-", "--", ":")[number // 10], "marker": "." * (len(curve) < 30)}
        ax.plot(np.arange(1, len(curve) + 1), scale * curve, label=labels[number], **style)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="Round", ylabel=f"Test {title(metric)}{', %' * (scale > 1)}")
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def running_shares(names: list[str], shares: np.ndarray) -> Plot:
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
