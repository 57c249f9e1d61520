"""The report's sections that give the paper's tables and figures."""

from functools import partial

import polars as pl

from fedsweep.errors import counted
from fedsweep.pages.page import Page
from fedsweep.sweep.analysis.distances import MEASURES, PAPER_SETUP, beside_published, typical_miss
from fedsweep.sweep.analysis.exports import distance_table
from fedsweep.sweep.analysis.measures import Measures
from fedsweep.sweep.report import figures
from fedsweep.sweep.report.facets import Facets
from fedsweep.sweep.report.layouts import listing, paper_table, varying
from fedsweep.sweep.valuation.conventions import CHOICES

_MOST_TRIANGLES = 4
PAPER = "On the Volatility of Shapley-Based Contribution Metrics in Federated Learning"


def distances(page: Page, measures: Measures) -> None:
    if not measures.sample.has_truth:
        return
    page.heading("Distance to the size shares")
    table, order = measures.distances, measures.sample.strategies
    fitted = "the mean of its runs' optimal rounds, over all datasets, α and e in this report"
    page.paragraph(
        "A client's size share is its part of all the examples. The paper takes it for the ground "
        "truth, and counts rounds only up to a halting round R, which no payout does. Here a "
        f"strategy's R is {'fixed' if measures.conventions.halting_round else fitted}, and is "
        "shown out of the run's rounds. e is the epochs that a client trains in a round. An entry "
        "is underlined if its gain over the equal payout on the same seeds has a 95% interval "
        "above zero, and bold if its interval lies below that of every other strategy in its cell."
    )
    if not table["size_is_truth"].all():
        page.warning(
            "With label skew or a planted client, size is no longer the ground truth. In those "
            "rows a distance, and the halting round fitted to it, is no measure of error, so "
            "nothing there is marked."
        )
    lemma = " “Expected” is the paper's Lemma 1: an equal payout's mean over all possible seeds."
    captions = (
        ("Table II", "Squared Euclidean distance × 100; lower is better." + lemma),
        ("Table III", "Chebyshev distance × 100: the worst client's gap, in points."),
    )
    for measure, (number, caption) in zip(MEASURES, captions, strict=True):
        layout = partial(paper_table, table, measures.equal_payout, measure, order)
        wide = _wide(table, measures.equal_payout, measure)
        page.table(layout(), f"{number}. {caption}", measure, wide)
        if table[f"{measure}_sd"].count():
            caption = f"{number} again, as the mean ± the standard deviation between seeds."
            page.table(layout(sd=True), caption, f"{measure}_sd")
    page.data("distances", distance_table(table))


def _wide(table: pl.DataFrame, equal: pl.DataFrame, measure: str) -> pl.DataFrame:
    """The paper's layout as a frame, times 100."""
    rows = pl.concat([table, equal.with_columns(strategy=pl.lit("Equal payout"))], how="diagonal")
    if measure == "squared_euclidean":
        expected = equal.with_columns(
            squared_euclidean="expected", strategy=pl.lit("Equal payout, expected")
        )
        rows = pl.concat([rows, expected.drop_nulls(measure)], how="diagonal")
    return rows.select(
        "local_epochs",
        "strategy",
        pl.col(measure) * 100,
        column=pl.format("dataset={} alpha={}", "panel", "alpha"),
    ).pivot(on="column", values=measure)


def published(page: Page, measures: Measures) -> None:
    table = beside_published(measures.distances)
    if table.is_empty():
        return
    page.heading("Beside the published figures")
    page.paragraph(f"From Tables II and III of “{PAPER}” (arXiv 2405.08044), over 70 seeds.")
    for (dataset,), runs in measures.runs.group_by("dataset", maintain_order=True):
        epochs = runs["rounds"][0] * runs["local_epochs"][0]
        images = int(measures.sample.stored[runs["index"][0]].sizes.sum())
        if dataset in table["dataset"] and (epochs, images) != PAPER_SETUP[dataset][1:]:
            page.warning(
                f"{dataset} here has {epochs:,} epochs on {images:,} images, and the paper's "
                f"{PAPER_SETUP[dataset][1]:,} on {PAPER_SETUP[dataset][2]:,}: expect a gap."
            )
    values = {
        "squared_euclidean": "Squared Euclidean",
        "published_squared_euclidean": "Published",
        "chebyshev": "Chebyshev",
        "published_chebyshev": "Published",
    }
    labels = {"dataset": "Dataset", "local_epochs": "e", "alpha": "α", "strategy": "Strategy"}
    labels = varying(table, measures.sample.axes) | labels
    chosen = measures.conventions
    caption = (
        "All × 100. The paper states neither its client optimiser nor its conventions. Here "
        f"{CHOICES['empty'][chosen.empty]}, and {CHOICES['round_scale'][chosen.round_scale]}."
    )
    page.table(listing(table, labels, values, 2), caption, "published", distance_table(table))
    for (valuation,), own in table.group_by("valuation", maintain_order=True):
        game = "neutral game" if valuation == "neutral" else "strategies' own games"
        page.paragraph(
            f"With the {game}, a squared distance misses the published one by a factor of "
            f"{typical_miss(own):.1f}, in the geometric mean of {counted(len(own), 'cell')}."
        )


def halting(page: Page, measures: Measures) -> None:
    runs = measures.optimal_rounds
    if runs.is_empty():
        return
    page.heading("The halting round")
    if not measures.conventions.solver.by_round:
        concept = measures.conventions.concept
        page.paragraph(f"Halting rounds are chosen by Shapley values, then used for the {concept}.")
    facets, order = Facets(runs), [s for s in measures.sample.strategies if s in runs["strategy"]]
    used = "fixed" if measures.conventions.halting_round else "the mean over all datasets, α and e"
    page.figure(
        "halting_density",
        figures.halting_density(facets, order),
        "Figure 1. The density of the round at which a run's shares are nearest its size shares, "
        "each scaled to the same height. The dot is the mean in that panel. The vertical line is "
        f"the R of Tables II and III, which is {used}, in whole rounds.{facets.caption}",
    )
    table = measures.halting
    values = {
        "optimal_fraction": "Mean optimal R, %",
        "in_sample": "Distance, in sample",
        "held_out": "Distance, R from other seeds",
    }
    page.table(
        listing(table, varying(table, measures.sample.axes) | {"strategy": "Strategy"}, values, 2),
        "Over all datasets, α and e. Distances are squared, and × 100. The paper scores R on the "
        "runs that chose it; the last column leaves each run's own seed out of the choice, so it "
        "needs two seeds.",
        "halting",
        table,
    )
    page.data("optimal_rounds", runs.drop("panel"))


def discrepancies(page: Page, measures: Measures) -> None:
    found = measures.discrepancies
    if not found.is_empty():
        page.data("discrepancies", found.drop("panel"))
    if (distinct := found.filter(~pl.col("twin"))).is_empty():
        return
    page.heading("Discrepancies between strategies")
    page.paragraph(
        "A discrepancy is one client's share under one strategy minus its share under another, "
        "with the same clients, seed and replicate, each at its R of Tables II and III or else at "
        "the last round. 10 points are a tenth of the whole budget."
    )
    facets = Facets(distinct)
    page.figure(
        "discrepancies_by_dataset",
        figures.discrepancies_by_dataset(facets),
        f"Figure 2. Discrepancies over all pairs of different strategies.{facets.caption}",
    )
    panels = found.partition_by("panel")
    for number, own in enumerate(panels[:_MOST_TRIANGLES], start=1):
        present = {*own["strategy"].unique(), *own["strategy_b"].unique()}
        order = [name for name in measures.sample.strategies if name in present]
        caption = f"Figure 3{' abcd'[number] * (len(panels) > 1)}. Each pair of strategies on "
        caption += f"{own['panel'][0]}. “max” is the largest discrepancy in points."
        caption += " Local epochs are pooled." * (own["local_epochs"].n_unique() > 1)
        if len(order) > figures.MOST_PAIRED:
            caption += f" These are the first {figures.MOST_PAIRED} strategies."
        if number == _MOST_TRIANGLES < len(panels):
            caption += " For the other datasets and variants, use “--where”."
        name = "discrepancies_by_pair" + f"_{number}" * (number > 1)
        page.figure(name, figures.discrepancies_by_pair(own, order), caption)
