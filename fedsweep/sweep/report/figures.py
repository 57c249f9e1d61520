"""This module draws the report's figures on strategies. Call it inside ``canvas.theme``."""

from itertools import combinations
from typing import Any

import numpy as np
import polars as pl
import seaborn as sns
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from fedsweep.metrics import is_fraction, title
from fedsweep.pages.canvas import COLUMN_WIDTH, Plot, panels, shorten_labels
from fedsweep.seeds import generator
from fedsweep.sweep.analysis.intervals import means
from fedsweep.sweep.report.facets import Facets
from fedsweep.sweep.valuation.variation import group_means

MOST_STRATEGIES = 24
"""The most strategies in one figure. The tables beside it hold all of them."""
MOST_PAIRED = 8
"""The most strategies in the figure that compares them in pairs."""
FEW_POINTS = 20
"""Fewer points than this are drawn one by one, since they say too little about a density."""


def halting_density(facets: Facets, strategies: list[str]) -> Plot:
    """Draw the density of each strategy's optimal halting rounds, as in the paper's Figure 1.

    A run's optimal halting round is the round at which to stop counting values so that the clients'
    shares lie nearest their fractions of the training examples. ``facets`` holds a row for each
    run, divided among the figure's panels. Each panel has a ridge for each strategy. The paper is
    arXiv 2405.08044.
    """
    strategies = strategies[:MOST_STRATEGIES]
    figure, drawn = facets.draw(0.9 + 0.32 * len(strategies))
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
    """Draw each strategy's optimal rounds, with their mean and the strategy's halting round.

    A few runs are drawn one by one, and more as a density. ``ax`` is the matplotlib axes.
    """
    for row, strategy in enumerate(strategies):
        strategy_runs = runs.filter(strategy=strategy)
        if strategy_runs.is_empty():
            continue
        fractions = strategy_runs["optimal_fraction"].to_numpy()
        if len(fractions) < FEW_POINTS:
            _draw_stacked_points(ax, fractions, -row)
        else:
            _draw_density(ax, strategy_runs, -row)
        used = (strategy_runs["halting_round"] / strategy_runs["rounds"]).unique().to_numpy()
        ax.plot(100 * fractions.mean(), -row, "o", color="0.15", ms=3, clip_on=False)
        ax.vlines(100 * used, -row, 0.85 - row, color="C3", linewidth=1.4, clip_on=False)
    ax.set_yticks(0.3 - np.arange(len(strategies)), shorten_labels(strategies, 22))
    ax.tick_params(axis="y", length=0)
    ax.set(xlim=(-3, 103), ylim=(0.7 - len(strategies), 1))


def _draw_stacked_points(ax: Any, fractions: np.ndarray, baseline: float) -> None:
    """Draw a circle for each fraction, in percent. Equal ones are piled above the baseline."""
    values, counts = np.unique_counts(fractions)
    step = min(0.18, 0.6 / counts.max())
    levels = np.concatenate([np.arange(count) for count in counts])
    x, y = 100 * values.repeat(counts), baseline + 0.2 + step * levels
    ax.hlines(baseline, 0, 100, color="0.85", linewidth=0.6, zorder=0)
    ax.plot(x, y, "o", color="C0", mfc="none", ms=4, mew=0.8)


def _draw_density(ax: Any, runs: pl.DataFrame, baseline: float) -> None:
    """Draw the Gaussian kernel density of the runs' optimal fractions, reflected at 0 and 1.

    Its band holds 95% of the densities that come from resampling the seeds.
    """
    x = np.linspace(0, 1, 201)
    fractions = runs["optimal_fraction"].to_numpy()
    # The width is Silverman's. Rounds are whole, so the kernel is at least half a round wide.
    half_round = 0.5 / runs["rounds"].to_numpy().min()
    width = max(1.06 * fractions.std() * len(fractions) ** -0.2, half_round)
    centres = np.array([-fractions, fractions, 2 - fractions])
    kernels = np.exp(-0.5 * np.square((x - centres[..., None]) / width)).sum(axis=0)
    by_seed = group_means(runs["seed"].to_list(), kernels)
    seeds = len(by_seed)
    weights = generator("density").multinomial(seeds, np.full(seeds, 1 / seeds), 400) / seeds
    band = np.quantile(weights @ by_seed, [0.025, 0.975], axis=0)
    scale = 0.85 / band.max()
    ax.fill_between(100 * x, *(baseline + scale * band), color="C0", alpha=0.3, linewidth=0)
    ax.plot(100 * x, baseline + scale * by_seed.mean(axis=0), color="C0", linewidth=0.9)
    ax.hlines(baseline, 0, 100, color="0.85", linewidth=0.6, zorder=0)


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
        if len(points) < FEW_POINTS:
            sns.rugplot(x=points, height=0.08, color="0.15", ax=ax)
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
    This is Figure 3 of arXiv 2405.08044, for the first eight ``strategies``. The pairs stand one
    below another, so that the figure fits a paper's column. All have the same height.
    """
    strategies = strategies[:MOST_PAIRED]
    names = dict(zip(strategies, shorten_labels(strategies, 18), strict=True))
    by_pair = discrepancies.partition_by("strategy", "strategy_b", as_dict=True)
    pairs = [pair for pair in combinations(strategies, 2) if pair in by_pair]
    row_height = 0.27 if len(pairs) > 10 else 0.42
    figure, (ax,) = panels(1, 1, (COLUMN_WIDTH, 0.6 + row_height * len(pairs)), COLUMN_WIDTH)
    bins = _bin_edges(discrepancies)
    alphas = discrepancies["alpha"].unique().sort().to_list()
    outlines = {}
    for row, pair in enumerate(pairs):
        outlines.update(_draw_histograms(ax, by_pair[pair], row, bins, alphas))
    labels = [f"{names[first]}\n− {names[second]}" for first, second in pairs]
    ax.set_yticks(0.4 - np.arange(len(pairs)), labels, size=7, linespacing=1.1)
    ax.tick_params(axis="y", length=0)
    ax.tick_params(axis="x", labelsize=8)
    ax.set(xlim=1.03 * bins[[0, -1]], ylim=(0.8 - len(pairs), 1))
    ax.set_xlabel("Difference in share, points", size=8)
    ax.spines["left"].set_visible(False)
    if len(outlines) > 1:
        legend = {f"α = {alpha:g}": outlines[alpha] for alpha in sorted(outlines)}
        figure.legend(
            legend.values(), legend, loc="outside upper center", ncol=3, frameon=False, fontsize=7
        )
    return figure


def _draw_histograms(
    ax: Any, discrepancies: pl.DataFrame, row: int, bins: np.ndarray, alphas: list[Any]
) -> dict[Any, Line2D]:
    """Draw each α's differences on the baseline y = −``row``, and return the lines by α.

    ``discrepancies`` has the differences in clients' shares between two strategies. A few get a
    tick each, and more get a histogram whose edges, in percentage points, are ``bins``. ``alphas``
    lists all values of the Dirichlet concentration α, which fixes their colours.
    """
    points = {
        alpha: _in_points(part)
        for (alpha,), part in discrepancies.partition_by("alpha", as_dict=True).items()
    }
    densities = {alpha: np.histogram(points[alpha], bins, density=True)[0] for alpha in points}
    scale = 0.8 / max(density.max() for density in densities.values())
    ax.hlines(-row, bins[0], bins[-1], color="0.85", linewidth=0.6, zorder=0)
    outlines = {}
    for alpha, density in densities.items():
        style = {"color": f"C{alphas.index(alpha) % 10}", "linewidth": 0.8}
        if len(points[alpha]) < FEW_POINTS:
            height = 0.55 / len(alphas)
            bottom = alphas.index(alpha) * height - row
            ax.vlines(points[alpha], bottom, bottom + height, **style)
        else:
            ax.plot(bins.repeat(2), np.pad(scale * density.repeat(2), 1) - row, **style)
        outlines[alpha] = Line2D([], [], **style)  # type: ignore[arg-type]
    widest = f"max {np.abs(_in_points(discrepancies)).max():.0f}"
    ax.text(bins[-1], 0.88 - row, widest, ha="right", va="top", size=7, in_layout=False)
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
    """Draw the model's test score after each round, with its band, for each strategy's name.

    A curve is an array (3, rounds) of the mean, and the low and high ends of its interval.
    """
    shown = list(curves.values())[:MOST_STRATEGIES]
    scale = 100 if is_fraction(metric) else 1
    unit = ", %" if is_fraction(metric) else ""
    figure, (ax,) = panels(1, 1, (7.5, max(3.2, 0.19 * len(shown))))
    labels = shorten_labels(list(curves))
    for number, curve in enumerate(shown):
        mean, low, high = scale * (curve.clip(max=1) if is_fraction(metric) else curve)
        rounds = np.arange(1, len(mean) + 1)
        colour = f"C{number % 10}"
        ax.fill_between(rounds, low, high, color=colour, alpha=0.15, linewidth=0)
        ax.plot(
            rounds,
            mean,
            color=colour,
            label=labels[number],
            linestyle=("-", "--", ":")[number // 10],  # The colours repeat after ten lines.
            marker="." if len(mean) < 30 else "",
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
