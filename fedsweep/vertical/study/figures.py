"""The figures of the vertical study. Scores are in points, which are hundredths."""

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from fedsweep.metrics import title
from fedsweep.pages.canvas import Plot, panels, short
from fedsweep.vertical.study.analysis import Solution, solve
from fedsweep.vertical.study.stored import VerticalRun

_GREY, _ORANGE, _GREEN = "#c4c8cf", "#de8f05", "#029e73"


def payoffs(runs: list[VerticalRun], metric: str) -> Plot:
    """Figure 1: each party's claim and payoff against the estate."""
    figure, cells = _grid(runs, metric)
    for axes, solution in cells:
        places, awards = np.arange(len(solution.names)), 100 * solution.division.awards
        axes.bar(
            places, 100 * max(solution.division.estate, 0), 0.86, color="#e4e6ea", label="estate"
        )
        hatched = {"fill": False, "hatch": "////", "edgecolor": "#525c6e", "linewidth": 0.6}
        axes.bar(places - 0.19, 100 * solution.claims, 0.36, label="claim", **hatched)  # type: ignore[arg-type]
        axes.bar(places + 0.19, awards, 0.36, color=_ORANGE, label="payoff (nucleolus)")
        low, high = 100 * solution.gains.award_intervals("talmud")[0].T
        if not np.isnan(low).any():
            axes.vlines(places + 0.19, low, high, "#1c2330", linewidth=1, label="95% interval")
    return _finished(figure)


def beside_shapley(runs: list[VerticalRun], metric: str) -> Plot:
    """Figure 2: claim, nucleolus and Shapley value."""
    figure, cells = _grid(runs, metric)
    for axes, solution in cells:
        places = np.arange(len(solution.names))
        for shift, values, colour, label in (
            (-0.27, solution.claims, _GREY, "claim"),
            (0, solution.division.awards, _ORANGE, "nucleolus"),
            (0.27, solution.shapley, _GREEN, "Shapley value"),
        ):
            axes.bar(places + shift, 100 * values, 0.27, color=colour, label=label)
    return _finished(figure)


def _grid(runs: list[VerticalRun], metric: str) -> tuple[Plot, list[tuple[Axes, Solution]]]:
    """A titled panel per run, in rows of one dataset where every dataset has the same runs."""
    columns = min(len({run.parties for run in runs}), 4)
    figure, grid = panels(len(runs), columns, (3.4, 2.4))
    cells = [(axes, solve(run, metric)) for axes, run in zip(grid, runs, strict=True)]
    leaders: dict[str, Axes] = {}
    for run, (axes, solution) in zip(runs, cells, strict=True):
        estate = solution.division.estate
        pressure = f"ΣC = {solution.claims.sum() / estate:.2f} E" if estate > 0 else "no estate"
        axes.set_title(f"{short(run.dataset, 22)}, seed {run.seed}\nn = {run.parties}, {pressure}")
        ticks = range(0, run.parties, -(-run.parties // 8))
        axes.set_xticks(ticks, [solution.names[tick] for tick in ticks])
        if (leader := leaders.setdefault(run.dataset, axes)) is axes:
            axes.set_ylabel(f"{title(metric)} points")
        else:
            axes.sharey(leader)
    return figure, cells


def _finished(figure: Plot) -> Plot:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    columns = 4 if figure.get_figwidth() > 6 else 2
    figure.legend(handles, labels, loc="outside upper center", ncols=columns, frameon=False)
    return figure


def agreement(parties: pl.DataFrame) -> Plot:
    """Every party of every run: its share under the nucleolus against that under Shapley."""
    groups = parties.filter(pl.col("estate") > 0).partition_by("dataset", maintain_order=True)
    figure, grid = panels(len(groups), 4, (2.7, 2.7), sharex=True, sharey=True)
    for axes, group in zip(grid, groups, strict=True):
        axes.axline((0, 0), slope=1, color=_GREY, linewidth=1, zorder=0)
        axes.scatter(group["shapley"] / group["estate"], group["share"], 12, _ORANGE, alpha=0.6)
        axes.set(title=short(group["dataset"][0], 22), xlabel="Shapley share")
        axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    grid[0].set_ylabel("nucleolus share")
    return figure
