"""These sections of the report show who contributed how much in one federation, and when."""

import numpy as np
import polars as pl

from fedsweep.errors import counted
from fedsweep.games.direction import DIRECTION
from fedsweep.games.shares import to_shares
from fedsweep.metrics import is_fraction, title
from fedsweep.pages.page import Page
from fedsweep.pages.tabular import DisplayTable, format_interval
from fedsweep.results.axes import CLIENTS_DEPEND_ON_SEED, describe_axes
from fedsweep.sweep.analysis.measures import Measures
from fedsweep.sweep.report import figures, share_figures
from fedsweep.sweep.report.footnotes import NO_SHARES
from fedsweep.sweep.report.layouts import listing
from fedsweep.sweep.report.training import CURVE_CAPTION, mean_curves
from fedsweep.sweep.valuation.conventions import DIRECTION_OPTIONS, Conventions
from fedsweep.sweep.valuation.values import round_values, totals_by_halting_round

_MOST_FEDERATIONS = 12
"""The page lists the shares in each federation of named clients, if there are at most so many."""


def first_shares(page: Page, measures: Measures) -> None:
    """Add a chart and a table of the shares that a payout would give the first federation."""
    table = measures.first_shares
    runs = measures.first_set
    strategies = counted(runs["strategy"].n_unique(), "strategy", "strategies")
    introduction = (
        "A client's share is the part of a budget that it would be paid, for what it adds to the "
        f"model's {title(measures.contributions.paying.utility)} on test data."
    )
    if runs["valuation"][0] == DIRECTION:
        introduction = (
            "A client's share is the part of a budget that it would be paid by the direction rule, "
            "for its part in lowering the model's loss on test data."
        )
    introduction += f" These are from {counted(len(runs), 'run')} of {strategies}."
    if measures.runs["client_set"].n_unique() > 1:
        settings = table.select(measures.sample.axes.trial).row(0, named=True)
        introduction += f" They are those with {describe_axes(settings)}."
    page.paragraph(introduction)
    if not runs["adds_up"].all():
        page.warning(
            "Do not rely on these shares. The clients' effects do not add up, as when they hold "
            "very different data, so “fedsweep payout” will not pay by the direction rule."
        )

    prefix = "client " if table["origin"][0] == "dealt" else ""  # Such clients have only numbers.
    bars = []
    for name, share, low, high in table.select("name", "share", "share_low", "share_high").rows():
        interval = None if low is None else (low, high)
        bars.append((prefix + name, share, interval))
    if table["share_low"].count() > 0:
        caption = "A line is the share's 95% interval over repeats of the same training."
    else:
        caption = "Nothing was repeated, so the run-to-run variation of these shares is unknown."
    page.figure("client_shares", share_figures.share_bars(bars), caption, data="shares")
    by_other_rule = measures.contributions.by_other_rule[runs["index"], : len(table)].mean(axis=0)
    ranked = table.with_columns(other_share=pl.Series(by_other_rule, nan_to_null=True))
    ranked = ranked.sort("share", descending=True, maintain_order=True)
    page.table(shares_table(ranked, {}), _shares_caption(table), "shares", measures.shares)


def shares_table(table: pl.DataFrame, labels: dict[str, str]) -> DisplayTable:
    """Return a frame with a row for each client's share as a table to read, without empty columns.

    ``labels`` maps further columns, which come before the client's name, to their headings.
    """
    shown = table.select(
        *labels,
        "name",
        "share",
        "size_share",
        "^other_share$",
        luck=_range_texts(table, "share"),
        strategies=_range_texts(table, "strategy"),
        examples=pl.Series([f"{size:,}" for size in table["size"]]),
        retrained_share=pl.when(pl.col("valuation") != "retrain").then("retrained_share"),
    )
    by_direction = DIRECTION in table["valuation"]
    headings = {
        "share": "Share, %",
        "luck": "Range over repeats, %",
        "strategies": "Over strategies, %",
        "other_share": "By Shapley values, %" if by_direction else "By direction, %",
        "retrained_share": "By retraining, %",
        "size_share": "Share of examples, %",
        "examples": "Examples",
    }
    values = {
        column: heading
        for column, heading in headings.items()
        if column in shown and shown[column].count()
    }
    return listing(shown, labels | {"name": "Client"}, values)


def _range_texts(table: pl.DataFrame, name: str) -> pl.Series:
    """Return the columns ``NAME_low`` and ``NAME_high`` as text in percent, like "4.0 to 6.0"."""
    texts = []
    for low, high in table.select(f"{name}_low", f"{name}_high").rows():
        texts.append(None if low is None else format_interval((100 * low, 100 * high), ".1f"))
    return pl.Series(texts, dtype=pl.String)


def _shares_caption(table: pl.DataFrame) -> str:
    """Return the caption for a table of the clients' shares of a budget.

    It has a sentence for each of these columns that holds any value: ``share_low`` (the 95%
    interval over repeats), ``strategy_low`` (the range over strategies) and ``retrained_share``
    (the share by retraining each coalition). Without any, it is empty.
    """
    meanings = {
        "share_low": "The range over repeats is a 95% confidence interval.",
        "strategy_low": "Over strategies is the least and the most that one strategy would pay.",
        "retrained_share": "Retraining trains a model for each group of clients.",
    }
    return " ".join(text for column, text in meanings.items() if table[column].count())


def other_shares(page: Page, measures: Measures) -> None:
    """Add a table of every client's share in each federation whose dataset names its clients.

    Nothing is added unless the sweep has from 2 to 12 such federations. ``page`` is the HTML
    report, and ``measures`` holds the sweep's results.
    """
    # Named clients are few, and each set of them matters. Those that a seed made are in the CSV.
    named = measures.shares.filter(~CLIENTS_DEPEND_ON_SEED)
    if 1 < named["client_set"].n_unique() <= _MOST_FEDERATIONS:
        page.heading("Shares in each federation")
        labels = {"panel": "Dataset"}
        if named["local_epochs"].n_unique() > 1:
            labels["local_epochs"] = "e"
        page.table(shares_table(named, labels), _shares_caption(named), "named_shares", named)


def example_federation(page: Page, measures: Measures) -> None:
    """Add a section on the sweep's first federation as an example, if there are several.

    It shows each client's share, a heat map of the clients' values by round, and the learning
    curves. ``page`` is the HTML report, and ``measures`` holds the sweep's results.
    """
    if measures.has_several_federations:
        page.heading("One federation, as an example")
        first_shares(page, measures)
        _add_values_by_round(page, measures)
        _add_learning_curves(page, measures)


def round_by_round(page: Page, measures: Measures) -> None:
    """Add a heat map of the clients' values by round, and the model's learning curves.

    Nothing is added if the sweep has several federations. ``page`` is the HTML report, and
    ``measures`` holds the sweep's results.
    """
    if not measures.has_several_federations:
        page.heading("Round by round")
        _add_values_by_round(page, measures)
        _add_learning_curves(page, measures)


def _add_values_by_round(page: Page, measures: Measures) -> None:
    """Add a heat map of each client's value in each round, for the sweep's first federation.

    Nothing is added if no run has values by round, as when coalitions were retrained. A sweep of a
    single run also gets a figure of what the shares would be had counting stopped at each round.
    ``page`` is the HTML report, and ``measures`` holds the sweep's results.
    """
    paying = measures.contributions.paying
    runs = measures.runs.filter(pl.col("valuation") != "retrain")
    if runs.is_empty():
        return
    if runs["valuation"][0] == DIRECTION:
        paying = Conventions.parse(DIRECTION_OPTIONS)
    if not paying.solver.by_round:
        return
    runs = runs.filter(client_set=runs["client_set"][0])
    runs = runs.filter(rounds=runs["rounds"].max())
    stored = [measures.sample.stored[index] for index in runs["index"]]
    names = stored[0].names
    values = np.mean([round_values(run.games, paying).values for run in stored], axis=0)
    metric = title(paying.utility)
    if is_fraction(paying.utility):
        heat_map = share_figures.values_by_round(names, values * 100, f"Value, points of {metric}")
    else:
        heat_map = share_figures.values_by_round(names, values, f"Value, {metric}")
    averaged = f" (mean of {len(stored):,} runs)" if len(stored) > 1 else ""
    colours = "Blue raised that round's score and red lowered it, which can be chance."
    if runs["valuation"][0] == DIRECTION:
        colours = "A value is the client's part of the fall in the loss."
    page.figure(
        "values_by_round",
        heat_map,
        f"What each client added in each round of training, in the first federation{averaged}. "
        f"{colours} The colours go by square roots, since early rounds dwarf the rest.",
    )
    if len(measures.runs) == 1:
        running = to_shares(totals_by_halting_round(values, paying.weights), "clip")
        figure = figures.running_shares(names, running)
        page.figure("shares", figure, "Each client's share, had counting stopped at round R.")


def _add_learning_curves(page: Page, measures: Measures) -> None:
    """Add each strategy's mean test score after each round, in the first federation's settings."""
    sample = measures.sample
    curves = mean_curves(sample, measures.first_set.row(0, named=True))
    with page.footnote(NO_SHARES):
        page.figure(
            "learning_curves",
            figures.learning_curves(curves, sample.metric),
            f"The model's test {title(sample.metric)} after each round, with the first "
            f"federation's settings. {CURVE_CAPTION}",
        )
