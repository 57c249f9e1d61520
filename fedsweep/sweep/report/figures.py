"""This module draws the report's figures on strategies. Call it inside ``canvas.theme``."""

import textwrap
from typing import Any

import numpy as np
import polars as pl
import seaborn as sns
from matplotlib.lines import Line2D
from matplotlib.markers import TICKDOWN
from matplotlib.ticker import MaxNLocator

from fedsweep.metrics import is_fraction, title
from fedsweep.pages.canvas import Plot, panels, shorten_labels
from fedsweep.sweep.analysis.intervals import means
from fedsweep.sweep.report.facets import Facets

MOST_STRATEGIES = 24
"""The most strategies in one figure. The tables beside it hold all of them."""
MOST_PAIRED = 8
"""The most strategies in the triangle of histograms that compares them in pairs."""


def halting_density(facets: Facets, strategies: list[str]) -> Plot:
    """Draw the density of each strategy's optimal halting rounds, as in the paper's Figure 1.

    A run's optimal halting round is the round at which to stop counting values so that the clients'
    shares lie nearest their fractions of the training examples. ``facets`` holds a row for each
    run, divided among the figure's panels. Each panel has a ridge for each strategy. The paper is
    arXiv 2405.08044.
    """
    strategies = strategies[:MOST_STRATEGIES]
    figure, drawn = facets.draw(0.9 + 0.27 * len(strategies))
    for ax, runs in drawn:
        _draw_ridges(ax, runs, strategies)
    marks = {
        "Mean in this panel": Line2D([], [], marker="o", color="0.15", ms=3, linestyle=""),
        "R in the tables": Line2D([], [], marker="|", color="C3", ms=10, mew=1.4, linestyle=""),
    }
    figure.legend(marks.values(), marks, loc="outside upper center", ncol=2, frameon=False)
    figure.supxlabel("Optimal halting round R, % of the run's rounds", fontsize="medium")
    return figure


def _draw_ridges(ax: Any, runs: pl.DataFrame, strategies: list[str]) -> None:
    """Draw each strategy's density of optimal rounds, with its mean and its halting round.

    A run's optimal halting round is the round at which to stop counting values so that the clients'
    shares lie nearest their fractions of the training examples. A dot marks the mean, and a line
    marks the round that the report uses for the strategy. ``ax`` is the matplotlib axes.
    """
    x = np.linspace(0, 1, 201)
    curves = {}
    for row, strategy in enumerate(strategies):
        strategy_runs = runs.filter(strategy=strategy)
        if strategy_runs.is_empty():
            continue
        fractions = strategy_runs["optimal_fraction"].to_numpy()
        curves[row] = _density(fractions, 1 / strategy_runs["rounds"].to_numpy().min(), x)
        used = (strategy_runs["halting_round"] / strategy_runs["rounds"]).unique().to_numpy()
        ax.plot(100 * fractions.mean(), -row, "o", color="0.15", ms=3, clip_on=False)
        ax.vlines(100 * used, -row, 0.85 - row, color="C3", linewidth=1.4, clip_on=False)
    for row, curve in curves.items():
        top = 0.85 * curve / curve.max() - row
        ax.fill_between(100 * x, -row, top, color="C0", alpha=0.45, linewidth=0)
    ax.set_yticks(0.3 - np.arange(len(strategies)), shorten_labels(strategies, 22))
    ax.tick_params(axis="y", length=0)
    ax.set(xlim=(0, 100), ylim=(0.7 - len(strategies), 1))


def _density(fractions: np.ndarray, one_round: float, x: np.ndarray) -> np.ndarray:
    """Return an unscaled Gaussian kernel density of ``fractions`` at ``x``, reflected at 0 and 1.

    ``one_round`` is one round's length as a fraction of the run.
    """
    # The width is Silverman's. Rounds are whole, so the kernel is at least half a round wide.
    width = max(1.06 * fractions.std() * len(fractions) ** -0.2, one_round / 2)
    values, counts = np.unique_counts(np.concatenate([-fractions, fractions, 2 - fractions]))
    return np.exp(-0.5 * np.square((x[:, None] - values) / width)) @ counts


def _bin_edges(discrepancies: pl.DataFrame) -> np.ndarray:
    """Return 42 histogram edges in percentage points, symmetric about zero.

    They cover the column ``discrepancy``, which holds differences in a client's share between two
    strategies, up to ±100 points. The middle bin is centred on zero.
    """
    reach = min(100, max(1, 100 * np.abs(discrepancies["discrepancy"].to_numpy()).max()))
    return np.linspace(-reach, reach, 42) * 1.001


def _in_points(discrepancies: pl.DataFrame) -> np.ndarray:
    """Return differences between shares in percentage points, clipped to ±100."""
    return 100 * discrepancies["discrepancy"].to_numpy().clip(-1, 1)


def discrepancies_by_dataset(facets: Facets) -> Plot:
    """Draw histograms of how much a client's share differs between two strategies.

    ``facets`` holds the differences in its column ``discrepancy``, divided into a subplot for each
    dataset and setting. A difference's sign depends only on which strategy is listed first. This is
    Figure 2 of arXiv 2405.08044.
    """
    figure, drawn = facets.draw(2.1, sharey=False)
    bins = _bin_edges(facets.rows)
    for ax, discrepancies in drawn:
        points = _in_points(discrepancies)
        counts, _ = np.histogram(points, bins)
        sns.histplot(
            x=bins[:-1],
            weights=counts,
            bins=list(bins),
            element="step",
            stat="percent",
            alpha=0.45,
            ax=ax,
        )
        sizes = np.abs(points)
        spread = f"95% within ±{np.quantile(sizes, 0.95):.1f}\nlargest {sizes.max():.1f}"
        ax.text(1, 1, spread, ha="right", va="top", size=7.5, transform=ax.transAxes)
        ax.set(ylabel="")
    figure.supxlabel("A client's share under one strategy minus another, points", fontsize="medium")
    figure.supylabel("% of differences", fontsize="medium")
    return figure


def discrepancies_by_pair(discrepancies: pl.DataFrame, strategies: list[str]) -> Plot:
    """Draw, for each pair of strategies, a histogram of how the clients' shares differ.

    ``discrepancies`` has the columns ``strategy``, ``strategy_b``, ``discrepancy`` (a client's
    share under the first less that under the second) and ``alpha`` (the Dirichlet concentration).
    The histograms form a triangle of the first eight ``strategies``, as in Figure 3 of arXiv
    2405.08044. All have the same height, and each has an outline for each α.
    """
    strategies = strategies[:MOST_PAIRED]
    labels = [textwrap.fill(label, 14) for label in shorten_labels(strategies, 24)]
    side = len(strategies) - 1
    bins = _bin_edges(discrepancies)
    # A column's histograms are stacked in one axes, since axes are slow to make and to draw.
    figure, axes = panels(side, side, (max(1.5, 5.5 / side), max(2.9, 1.05 * side + 0.6)))
    ticks = np.array(MaxNLocator(3, symmetric=True).tick_values(bins[0], bins[-1]))
    ticks = ticks[np.abs(ticks) < 0.9 * bins[-1]]
    by_pair = discrepancies.partition_by("strategy", "strategy_b", as_dict=True)
    alphas = discrepancies["alpha"].unique().sort().to_list()
    outlines = {}
    for column, ax in enumerate(axes):
        for row in range(column, side):
            pair = by_pair.get((strategies[column], strategies[row + 1]))
            if pair is not None:
                outlines.update(_draw_histograms(ax, pair, row, bins, alphas))
        baselines = -np.arange(column, side - 1)
        ax.hlines(baselines, bins[0], bins[-1], color="0.15", linewidth=1)
        ax.scatter(*np.meshgrid(ticks, baselines), s=20, c="0.15", marker=TICKDOWN, linewidths=1)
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


def _draw_histograms(
    ax: Any, discrepancies: pl.DataFrame, row: int, bins: np.ndarray, alphas: list[Any]
) -> dict[Any, Line2D]:
    """Outline a histogram for each α on the baseline y = −``row``, and return the lines by α.

    ``discrepancies`` has the differences in clients' shares between two strategies, and ``bins``
    the edges in percentage points. α is the Dirichlet concentration by which the data is
    partitioned. ``alphas`` lists all its values, which fixes their colours.
    """
    densities = {
        alpha: np.histogram(_in_points(part), bins, density=True)[0]
        for (alpha,), part in discrepancies.partition_by("alpha", as_dict=True).items()
    }
    scale = 0.85 / max(density.max() for density in densities.values())
    outlines = {}
    for alpha, density in densities.items():
        heights = np.pad(scale * density.repeat(2), 1) - row
        colour = f"C{alphas.index(alpha) % 10}"
        outlines[alpha] = ax.plot(bins.repeat(2), heights, color=colour, linewidth=0.9)[0]
    widest = f"max {np.abs(_in_points(discrepancies)).max():.0f}"
    ax.text(bins[-1], 0.85 - row, widest, ha="right", va="top", size=7, in_layout=False)
    return outlines


def moved_by_pair(pairs: pl.DataFrame, strategies: list[str]) -> Plot:
    """Draw a heat map of how differently each two strategies pay the clients.

    ``pairs`` has the columns ``strategy``, ``strategy_b`` and ``same_round``, the fraction of the
    budget that changes hands between the two. The first 24 ``strategies`` are the map's rows and
    columns, in order.
    """
    positions = {name: index for index, name in enumerate(strategies[:MOST_STRATEGIES])}
    count = len(positions)
    moved = np.full((count, count), np.nan)
    for first, second, fraction in pairs["strategy", "strategy_b", "same_round"].rows():
        if first in positions and second in positions:
            moved[positions[first], positions[second]] = 100 * fraction
            moved[positions[second], positions[first]] = 100 * fraction
    figure, (ax,) = panels(1, 1, (3.6 + 0.28 * count, 1.9 + 0.28 * count))
    labels = shorten_labels(list(positions))
    sns.heatmap(
        moved,
        xticklabels=labels,
        yticklabels=labels,
        ax=ax,
        cmap="rocket_r",
        vmin=0,
        cbar_kws={"label": "Budget moved, %"},
    )
    return figure


def noise_beside_strategy(facets: Facets, order: list[str]) -> Plot:
    """Draw, for each strategy, bars of the budget that noise moves and that another strategy does.

    The budget moved is the fraction of the money that must change hands to turn one payout into
    another. Noise is the variation between repeated runs with the same clients and strategy.
    ``facets`` holds a row for each pair of runs, divided among the figure's panels, and ``order``
    lists the strategies.
    """
    strategies = [name for name in order if name in facets.rows["strategy"]][:MOST_STRATEGIES]
    changes = facets.rows["change"].unique(maintain_order=True).to_list()
    figure, drawn = facets.draw(0.9 + 0.3 * len(strategies))
    bars = {}
    bar_height = 0.8 / len(changes)
    longest_bar = 0.0
    for ax, moves in drawn:
        moves = moves.filter(pl.col("strategy").is_in(strategies))
        mean_moves = means(moves, ["change", "strategy"], "budget_moved")
        for (change,), rows in mean_moves.group_by("change"):
            number = changes.index(change)
            mean, low, high = 100 * rows.select("^budget_moved.*$").to_numpy().T
            centres = np.array([strategies.index(name) for name in rows["strategy"]])
            y = centres - 0.4 + (number + 0.5) * bar_height
            bars[change] = ax.barh(y, mean, bar_height, color=f"C{number}", linewidth=0)
            ax.hlines(y, low, high, color="0.15", linewidth=0.8)
            longest_bar = max(longest_bar, mean.max())
        ax.set_yticks(range(len(strategies)), shorten_labels(strategies, 22))
        ax.set(ylim=(len(strategies) - 0.5, -0.5))
    # Cut the axis, or a few seeds' wide intervals would leave the bars no room.
    for ax, _ in drawn:
        ax.set_xlim(0, min(ax.get_xlim()[1], 2 * longest_bar or 1))
    legend = {change: bars[change] for change in changes if change in bars}
    figure.legend(legend.values(), legend, loc="outside upper center", ncol=2, frameon=False)
    figure.supxlabel("Budget that changes hands, %", fontsize="medium")
    return figure


def learning_curves(curves: dict[str, np.ndarray], metric: str) -> Plot:
    """Draw the model's test score after each round, given a curve for each strategy's name."""
    shown = list(curves.values())[:MOST_STRATEGIES]
    scale = 100 if is_fraction(metric) else 1
    unit = ", %" if is_fraction(metric) else ""
    figure, (ax,) = panels(1, 1, (7.5, max(3.2, 0.19 * len(shown))))
    labels = shorten_labels(list(curves))
    for number, curve in enumerate(shown):
        ax.plot(
            np.arange(1, len(curve) + 1),
            scale * curve,
            label=labels[number],
            linestyle=("-", "--", ":")[number // 10],  # The colours repeat after ten lines.
            marker="." if len(curve) < 30 else "",
        )
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="Round", ylabel=f"Test {title(metric)}{unit}")
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def running_shares(names: list[str], shares: np.ndarray) -> Plot:
    """Draw one run's shares (rounds × clients) against the round at which counting stops.

    The ten clients with the largest final shares get a colour and a label, and the rest are grey.
    """
    figure, (ax,) = panels(1, 1, (7.5, 3.2))
    rounds = np.arange(1, len(shares) + 1)
    labels = shorten_labels(names)
    for rank, client in enumerate(np.argsort(-shares[-1], kind="stable")):
        style = {"label": labels[client]} if rank < 10 else {"color": "0.8", "zorder": 0}
        ax.plot(rounds, 100 * shares[:, client], marker="o" if len(rounds) < 30 else "", **style)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="Halting round R", ylabel="Share, %")
    figure.legend(title="Client", loc="outside right upper", frameon=False)
    return figure
