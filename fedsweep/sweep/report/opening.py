"""Who contributed how much in one federation, and how that came about."""

import numpy as np
import polars as pl

from fedsweep.errors import counted
from fedsweep.games.shares import to_shares
from fedsweep.metrics import is_fraction, title
from fedsweep.pages.page import Page
from fedsweep.pages.tabular import DisplayTable, span
from fedsweep.results.axes import SEEDED, described
from fedsweep.sweep.analysis.measures import Measures
from fedsweep.sweep.report import figures, share_figures
from fedsweep.sweep.report.layouts import listing
from fedsweep.sweep.valuation.values import round_values, totals_by_halting_round

_MOST_SETS = 12


def first_shares(page: Page, measures: Measures) -> None:
    """The shares that ``fedsweep payout`` gives for the first federation."""
    table, runs = measures.first_shares, measures.first_set
    count = measures.runs["client_set"].n_unique()
    strategies = counted(runs["strategy"].n_unique(), "strategy", "strategies")
    which = " They are those with " * (count > 1)
    page.paragraph(
        "A client's share is the part of a budget that it would be paid, for what it adds to the "
        f"model's {title(measures.contributions.paying.utility)} on test data. These are from "
        f"{counted(len(runs), 'run')} of {strategies}."
        + which
        + f"{_described(measures, table)}." * (count > 1)
    )
    rows = table.select("name", "share", "share_low", "share_high").rows()
    named = "client " * (table["origin"][0] == "dealt")
    bars = [
        (named + n, share, None if low is None else (low, high)) for n, share, low, high in rows
    ]
    lucky = table["share_low"].count() > 0
    trust = "A line is the share's 95% interval over repeats of the same training."
    none = "Nothing was repeated, so how far luck moves these shares is unknown."
    page.figure("client_shares", share_figures.share_bars(bars), trust if lucky else none)
    ranked = table.sort("share", descending=True, maintain_order=True)
    page.table(shares_table(ranked, {}), _caption(table), "shares", measures.shares)


def _described(measures: Measures, table: pl.DataFrame) -> str:
    return described(table.select(measures.sample.axes.trial).row(0, named=True))


def shares_table(table: pl.DataFrame, labels: dict[str, str]) -> DisplayTable:
    def spans(name: str) -> pl.Series:
        ends = table.select(f"{name}_low", f"{name}_high").rows()
        return pl.Series(
            [None if a is None else span((100 * a, 100 * b), ".1f") for a, b in ends],
            dtype=pl.String,
        )

    shown = table.select(
        *labels,
        *("name", "share", "size_share"),
        luck=spans("share"),
        strategies=spans("strategy"),
        examples=pl.Series([f"{size:,}" for size in table["size"]]),
        retrained_share=pl.when(pl.col("valuation") != "retrain").then("retrained_share"),
    )
    values = {
        "share": "Share, %",
        "luck": "Luck's range, %",
        "strategies": "Over strategies, %",
        "retrained_share": "By retraining, %",
        "size_share": "Share of examples, %",
        "examples": "Examples",
    }
    return listing(
        shown, labels | {"name": "Client"}, {k: v for k, v in values.items() if shown[k].count()}
    )


def _caption(table: pl.DataFrame) -> str:
    meanings = {
        "share_low": "Luck's range is the 95% interval over repeats.",
        "strategy_low": "Over strategies is the least and the most that one strategy would pay.",
        "retrained_share": "Retraining trains a model for each group of clients.",
    }
    return " ".join(text for column, text in meanings.items() if table[column].count())


def other_shares(page: Page, measures: Measures) -> None:
    """Named clients are few, and each set of them matters. Those of a seed are in the CSV."""
    real = measures.shares.filter(~SEEDED)
    if 1 < real["client_set"].n_unique() <= _MOST_SETS:
        page.heading("Shares in each federation")
        labels = {"panel": "Dataset"} | (
            {"local_epochs": "e"} if real["local_epochs"].n_unique() > 1 else {}
        )
        page.table(shares_table(real, labels), _caption(real))


def example(page: Page, measures: Measures) -> None:
    """A study of many federations shows one of them, after its results."""
    if measures.several:
        page.heading("One federation, as an example")
        first_shares(page, measures)
        _course(page, measures)


def course(page: Page, measures: Measures) -> None:
    if not measures.several:
        page.heading("Round by round")
        _course(page, measures)


def _course(page: Page, measures: Measures) -> None:
    sample, paying, runs = measures.sample, measures.contributions.paying, measures.first_set
    by_round = measures.runs.filter(pl.col("valuation") != "retrain")
    if len(by_round) and paying.solver.by_round:
        by_round = by_round.filter(client_set=by_round["client_set"][0])
        by_round = by_round.filter(rounds=by_round["rounds"].max())
        stored = [sample.stored[index] for index in by_round["index"]]
        values = np.mean([round_values(run.games, paying).values for run in stored], axis=0)
        points = is_fraction(paying.utility)
        unit = f"Value, {'points of ' * points}{title(paying.utility)}"
        page.figure(
            "values_by_round",
            share_figures.values_by_round(stored[0].names, values * (100 if points else 1), unit),
            "What each client added in each round of training, in the first federation"
            f"{f' (mean of {len(stored):,} runs)' * (len(stored) > 1)}. Blue raised that round's "
            "score and red lowered it, which can be chance. The colours go by square roots, since "
            "early rounds dwarf the rest.",
        )
        if len(measures.runs) == 1:
            running = to_shares(totals_by_halting_round(values, paying.weights), "clip")
            figure = figures.running_shares(stored[0].names, running)
            page.figure("shares", figure, "Each client's share, had counting stopped at round R.")
    cell = [pl.col(axis).eq_missing(runs[axis][0]) for axis in sample.axes.trial if axis != "seed"]
    curves = {}
    for (strategy,), own in (
        measures.runs.filter(cell).sort("order").group_by("strategy", maintain_order=True)
    ):
        own = own.filter(rounds=own["rounds"].max())
        curves[str(strategy)] = np.mean(
            [sample.stored[i].curves[sample.metric] for i in own["index"]], 0
        )
    page.figure(
        "learning_curves",
        figures.learning_curves(curves, sample.metric),
        f"The model's test {title(sample.metric)} after each round, with the first federation's "
        "settings, as the mean over seeds and repeats.",
    )
