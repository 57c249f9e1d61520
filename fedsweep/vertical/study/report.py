"""Composes the vertical study's report: the paper's Figures 1 and 2, and its axiom table."""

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

_MAX_PANELS = 24


def compose(record: Record, scan: Scan, options: dict[str, Any]) -> tuple[Page, str]:
    """Return the report's page on a vertical study's finished runs, and a summary to print.

    ``record`` is the sweep's folder, and ``scan`` lists its runs. ``options`` may override the
    config's metric, under the key ``utility``.
    """
    outcomes = Outcomes(record, scan, options)
    if not outcomes.finished:
        raise InputError(f"no run in {record.folder} has finished, so there is nothing to report")
    # Each seed partitions the columns differently, so party H1 of one is not H1 of another, and
    # bars cannot be averaged. The first seed stands for each dataset and number of parties.
    first_runs: dict[tuple[str, int], VerticalRun] = {}
    for run in outcomes.finished:
        first_runs.setdefault((run.dataset, run.parties), run)
    examples = list(first_runs.values())
    page = Page(
        f"{record.manifest['name']}: nucleolus payouts in vertical federations", links_to_files=True
    )
    with theme():
        summary = _add_overview(page, outcomes)
        _add_payoff_figures(page, outcomes, examples)
        _add_axiom_tables(page, outcomes, examples)
    _add_data_section(page, record, examples)
    return page, summary


def _add_overview(page: Page, outcomes: Outcomes) -> str:
    """Add to a report's page an introduction, and a table of a sweep's mean scores and gains.

    ``outcomes`` holds the results of the sweep's vertical federations. The table has a row for each
    dataset and number of parties. Return it as text to print in the terminal.
    """
    metric = title(outcomes.metric)
    done = len(outcomes.finished)
    total = len(outcomes.runs)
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
    page.download("runs", outcomes.runs, "Every run.")
    page.download("parties", outcomes.parties, "Every party of every run.")
    classes = {run.dataset: ", ".join(run.positive) for run in outcomes.finished}
    positive = "; ".join(f"{dataset}: {values}" for dataset, values in classes.items() if values)
    text = f"{metric} × 100, mean over seeds\n{table.text()}"
    return f"{text}\nPositive class of {positive}" if positive else text


def _add_payoff_figures(page: Page, outcomes: Outcomes, examples: list[VerticalRun]) -> None:
    """Add to a report's page the figures that compare payouts by nucleolus and Shapley value.

    Each of the first 24 runs in ``examples`` gets bar charts of what its parties add and are paid.
    A scatter plot shows the two shares of every party in all of those datasets' runs, which
    ``outcomes`` holds.
    """
    page.heading("Estate, claims and payoffs")
    drawn = examples[:_MAX_PANELS]
    if len(examples) > _MAX_PANELS:
        page.warning(
            f"The figures show {_MAX_PANELS} of {len(examples)} cells; parties.csv has all."
        )
    page.figure(
        "figure-1-payoffs",
        figures.plot_payoffs(drawn, outcomes.metric),
        "Figure 1. One seed's partition of the columns per panel, among n passive parties. ΣC is "
        "the sum of the claims and E the estate. A negative claim counts as zero.",
    )
    page.heading("Nucleolus beside Shapley")
    page.figure(
        "figure-2-shapley",
        figures.plot_nucleolus_and_shapley(drawn, outcomes.metric),
        "Figure 2. The nucleolus and the Shapley value of the same bankruptcy games.",
    )
    parties = outcomes.parties.filter(
        pl.col("estate") > 0, pl.col("dataset").is_in([run.dataset for run in drawn])
    )
    if len(parties):
        page.figure(
            "shares",
            figures.plot_share_agreement(parties),
            "Every party of every run with an estate. On the line, both rules pay the same.",
        )


def _add_axiom_tables(page: Page, outcomes: Outcomes, examples: list[VerticalRun]) -> None:
    """Add the tables that show what a party of noise and a cloned party would be paid.

    One table shows those of the ``examples``, a run for each dataset and number of parties, that
    have the fewest parties. The other sums up all the sweep's runs, which ``outcomes`` holds.
    """
    fewest = min(run.parties for run in examples)
    page.heading("Fairness axioms")
    page.table(
        tables.axiom_table([run for run in examples if run.parties == fewest], outcomes.metric),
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
    noise_and_clones = tables.summarise_noise_and_clones(outcomes.axioms)
    page.table(
        tables.noise_and_clones_table(noise_and_clones),
        "Over all seeds and numbers of parties. A share is award / estate.",
        "noise-and-clones",
        noise_and_clones,
    )


def _add_data_section(page: Page, record: Record, examples: list[VerticalRun]) -> None:
    """Add the table of datasets, the study's settings, and the notes from reading the data.

    ``record`` is the sweep's folder, which has its config. ``examples`` has at least one finished
    run of each dataset. The section is added to the report's ``page``.
    """
    config = record.manifest["config"]
    datasets = {run.dataset: run for run in examples}
    page.heading("Data and settings")
    page.table(tables.dataset_table(list(datasets.values())), name="datasets")
    page.bullets(
        [
            "Each seed partitions the columns at random and evenly among all the parties.",
            f"Estate and claims are means over {config['repeats']} stratified splits, each testing "
            f"on {config['test_size']:.0%} of the rows.",
            f"The model is vertical logistic regression with C = {config['c']:g}, simulated with "
            "no encryption.",
            *(f"{name}: {note}" for name, run in datasets.items() for note in run.notes),
        ]
    )
