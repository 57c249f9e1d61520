"""The vertical study's report: the paper's Figures 1 and 2, and its axiom table."""

from typing import Any

import polars as pl

from fedsweep.errors import InputError
from fedsweep.metrics import title
from fedsweep.pages.canvas import theme
from fedsweep.pages.page import Page
from fedsweep.results.record import Record, Scan
from fedsweep.vertical.study import figures, tables
from fedsweep.vertical.study.analysis import Outcomes
from fedsweep.vertical.study.stored import VerticalRun

_MOST_PANELS = 24


def compose(record: Record, scan: Scan, options: dict[str, Any]) -> tuple[Page, str]:
    """The page of the finished runs, and a summary to print."""
    outcomes = Outcomes(record, scan, options)
    if not outcomes.finished:
        raise InputError(f"no run in {record.folder} has finished, so there is nothing to report")
    # Each seed deals other columns, so H1 of one is not H1 of another and bars cannot be averaged.
    cells: dict[tuple[str, int], VerticalRun] = {}
    for run in outcomes.finished:
        cells.setdefault((run.dataset, run.parties), run)
    shown = list(cells.values())
    page = Page(f"{record.manifest['name']}: nucleolus payouts in vertical federations")
    with theme():
        summary = _overview(page, outcomes)
        _payoffs(page, outcomes, shown)
        _axioms(page, outcomes, shown)
    _data(page, record, shown)
    return page, summary


def _overview(page: Page, outcomes: Outcomes) -> str:
    metric, done, total = title(outcomes.metric), len(outcomes.finished), len(outcomes.runs)
    page.paragraph(
        f"The estate is the test {metric} that all passive parties add to the active party's own, "
        "and a party's claim is what it adds singly. The Talmud rule, which gives the nucleolus, "
        "divides the estate among the claims. The method is that of “Using the Nucleolus for "
        f"Incentive Allocation in Vertical Federated Learning”. Scores are {metric} × 100."
    )
    if done < total:
        page.warning(f"Only {done:,} of {total:,} runs have finished; the rest are left out.")
    page.heading("Results")
    summary = tables.summarise(outcomes.runs, outcomes.parties)
    table = tables.summary_table(summary)
    page.table(
        table,
        "Means over seeds of the score of the active party alone, the score with all parties, and "
        "the estate (± its standard deviation). Claims / estate is a median. A run is bankrupt if "
        "its claims exceed its estate; otherwise any rule pays them in full. Moved by Shapley is "
        "the part of a budget that would change hands if the Shapley value were paid instead. A "
        "claim is like noise if its 95% interval reaches zero.",
        "summary",
        summary,
    )
    page.data("runs", outcomes.runs)
    page.data("parties", outcomes.parties)
    classes = {run.dataset: ", ".join(run.positive) for run in outcomes.finished}
    positive = "; ".join(f"{dataset}: {values}" for dataset, values in classes.items() if values)
    text = f"{metric} × 100, mean over seeds\n{table.text()}"
    return f"{text}\nPositive class of {positive}" if positive else text


def _payoffs(page: Page, outcomes: Outcomes, shown: list[VerticalRun]) -> None:
    page.heading("Estate, claims and payoffs")
    if len(shown) > _MOST_PANELS:
        page.warning(f"The figures show {_MOST_PANELS} of {len(shown)} cells; parties.csv has all.")
    page.figure(
        "figure-1-payoffs",
        figures.payoffs(shown[:_MOST_PANELS], outcomes.metric),
        "Figure 1. One seed's deal of the columns per panel, among n passive parties. ΣC is the "
        "sum of the claims and E the estate. A negative claim counts as zero.",
    )
    page.heading("Nucleolus beside Shapley")
    page.figure(
        "figure-2-shapley",
        figures.beside_shapley(shown[:_MOST_PANELS], outcomes.metric),
        "Figure 2. The nucleolus and the Shapley value of the same bankruptcy games.",
    )
    drawn = outcomes.parties.filter(
        pl.col("estate") > 0, pl.col("dataset").is_in([run.dataset for run in shown[:_MOST_PANELS]])
    )
    if len(drawn):
        page.figure(
            "shares",
            figures.agreement(drawn),
            "Every party of every run with an estate. On the line, both rules pay the same.",
        )


def _axioms(page: Page, outcomes: Outcomes, shown: list[VerticalRun]) -> None:
    fewest = min(run.parties for run in shown)
    page.heading("Fairness axioms")
    page.table(
        tables.axiom_table([run for run in shown if run.parties == fewest], outcomes.metric),
        f"The runs of Figure 1 with {fewest} parties, then with H{fewest + 1} added and trained "
        f"like the others. For the null player it holds Gaussian noise; for symmetry, a copy of "
        f"H{fewest}'s columns. Awards sum to the estate, or to the claims where those are less.",
        "axioms",
        outcomes.axioms,
    )
    page.paragraph(
        "The rules meet both axioms exactly, but claims are measured. Noise can get a positive "
        "claim by chance, and equal pay for equal claims means that a party can gain by entering "
        "twice. This is how much either mattered, and how often the warnings of “fedsweep "
        "vertical” would have caught it."
    )
    stress = tables.stress(outcomes.axioms)
    page.table(
        tables.stress_table(stress),
        "Over all seeds and numbers of parties. A share is award / estate.",
        "noise-and-clones",
        stress,
    )


def _data(page: Page, record: Record, shown: list[VerticalRun]) -> None:
    config, datasets = record.manifest["config"], {run.dataset: run for run in shown}
    page.heading("Data and settings")
    page.table(tables.dataset_table(list(datasets.values())))
    page.bullets(
        [
            "Each seed deals the columns at random and evenly among all the parties.",
            f"Estate and claims are means over {config['repeats']} stratified splits, each testing "
            f"on {config['test_size']:.0%} of the rows.",
            f"The model is vertical logistic regression with C = {config['c']:g}, simulated with "
            "no encryption.",
            *(f"{name}: {note}" for name, run in datasets.items() for note in run.notes),
        ]
    )
