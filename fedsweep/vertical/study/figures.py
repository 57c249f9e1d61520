"""Draws the figures of the vertical study. Scores are in points, which are hundredths."""

import math

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from fedsweep.metrics import title
from fedsweep.pages.canvas import Plot, panels, shorten_label
from fedsweep.vertical.study.analysis import Solution, solve
from fedsweep.vertical.study.stored import VerticalRun

_GREY = "#c4c8cf"
_ORANGE = "#de8f05"
_GREEN = "#029e73"


def plot_payoffs(runs: list[VerticalRun], metric: str) -> Plot:
    """Draw bar charts of what each passive party adds and is paid, with a panel for each run.

    A party has a bar for its claim, which is the gain in ``metric`` from it alone, and one for its
    payoff by the nucleolus, with a 95% interval. A bar behind them shows the estate, which is all
    parties' joint gain. This is Figure 1 of "Using the Nucleolus for Incentive Allocation in
    Vertical Federated Learning".
    """
    figure, solved_panels = _make_panels(runs, metric)
    for axes, solution in solved_panels:
        positions = np.arange(len(solution.names))
        estate = 100 * max(solution.division.estate, 0)
        awards = 100 * solution.division.awards
        axes.bar(positions, estate, 0.86, color="#e4e6ea", label="estate")
        axes.bar(
            positions - 0.19,
            100 * solution.claims,
            0.36,
            label="claim",
            fill=False,
            hatch="////",
            edgecolor="#525c6e",
            linewidth=0.6,
        )
        axes.bar(positions + 0.19, awards, 0.36, color=_ORANGE, label="payoff (nucleolus)")
        award_intervals, _ = solution.gains.award_intervals("talmud")
        low, high = 100 * award_intervals.T
        if not np.isnan(low).any():
            axes.vlines(positions + 0.19, low, high, "#1c2330", linewidth=1, label="95% interval")
    _add_legend(figure)
    return figure


def plot_nucleolus_and_shapley(runs: list[VerticalRun], metric: str) -> Plot:
    """Draw each party's claim, nucleolus and Shapley value as bars, in a panel for each run.

    A claim is the gain in ``metric`` from one party alone. The other two divide the parties' joint
    gain. This is Figure 2 of "Using the Nucleolus for Incentive Allocation in Vertical Federated
    Learning".
    """
    figure, solved_panels = _make_panels(runs, metric)
    for axes, solution in solved_panels:
        positions = np.arange(len(solution.names))
        for shift, values, colour, label in (
            (-0.27, solution.claims, _GREY, "claim"),
            (0, solution.division.awards, _ORANGE, "nucleolus"),
            (0.27, solution.shapley, _GREEN, "Shapley value"),
        ):
            axes.bar(positions + shift, 100 * values, 0.27, color=colour, label=label)
    _add_legend(figure)
    return figure


def _make_panels(runs: list[VerticalRun], metric: str) -> tuple[Plot, list[tuple[Axes, Solution]]]:
    """Create a figure with a titled, empty panel for each run, ready for bars by party.

    Return the figure, and for each run a pair of its axes and its payout, which is the joint gain
    in ``metric`` divided among its parties. If every dataset has the same runs, each row of panels
    is one dataset's.
    """
    columns = min(len({run.parties for run in runs}), 4)
    figure, grid = panels(len(runs), columns, (3.4, 2.4))
    solved_panels = []
    first_panels: dict[str, Axes] = {}
    for axes, run in zip(grid, runs, strict=True):
        solution = solve(run, metric)
        estate = solution.division.estate
        claims = f"ΣC = {solution.claims.sum() / estate:.2f} E" if estate > 0 else "no estate"
        axes.set_title(
            f"{shorten_label(run.dataset, 22)}, seed {run.seed}\nn = {run.parties}, {claims}"
        )
        ticks = range(0, run.parties, math.ceil(run.parties / 8))
        axes.set_xticks(ticks, [solution.names[tick] for tick in ticks])
        if run.dataset in first_panels:
            axes.sharey(first_panels[run.dataset])
        else:
            first_panels[run.dataset] = axes
            axes.set_ylabel(f"{title(metric)} points")
        solved_panels.append((axes, solution))
    return figure, solved_panels


def _add_legend(figure: Plot) -> None:
    """Put the first panel's legend above the whole figure."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    columns = 4 if figure.get_figwidth() > 6 else 2
    figure.legend(handles, labels, loc="outside upper center", ncols=columns, frameon=False)


def plot_share_agreement(parties: pl.DataFrame) -> Plot:
    """Scatter every party's nucleolus share against its Shapley share, in a panel per dataset."""
    groups = parties.filter(pl.col("estate") > 0).partition_by("dataset", maintain_order=True)
    figure, grid = panels(len(groups), 4, (2.7, 2.7), sharex=True, sharey=True)
    for axes, group in zip(grid, groups, strict=True):
        axes.axline((0, 0), slope=1, color=_GREY, linewidth=1, zorder=0)
        axes.scatter(group["shapley"] / group["estate"], group["share"], 12, _ORANGE, alpha=0.6)
        axes.set(title=shorten_label(group["dataset"][0], 22), xlabel="Shapley share")
        axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    grid[0].set_ylabel("nucleolus share")
    return figure
