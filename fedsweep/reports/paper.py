"""The report's sections that give the paper's tables and figures."""

import polars as pl

from fedsweep.analysis.distances import MEASURES, PAPER_SETUP, beside_published
from fedsweep.analysis.exports import distance_table
from fedsweep.analysis.measures import Measures
from fedsweep.pages.page import Page
from fedsweep.reports import figures
from fedsweep.reports.layouts import listing, paper_table, varying
from fedsweep.valuation.conventions import CHOICES

PAPER = "On the Volatility of Shapley-Based Contribution Metrics in Federated Learning"


def distances(page: Page, measures: Measures) -> None:
    if not measures.sample.has_truth:
        return
    page.heading("Distance to the size shares")
    page.paragraph(
        "A client's size share is its part of all the examples. The paper takes it for the ground "
        "truth, and counts rounds only up to a halting round R, which it fits for each strategy. "
        "No payout does that. e is the epochs that a client trains in a round."
    )
    if len(measures.runs.filter((pl.col("split") == "label") | (pl.col("scenario") != "clean"))):
        page.warning(
            "With label skew or a planted client, size is no longer the ground truth. In those "
            "columns a distance, and the halting round fitted to it, is no measure of error."
        )
    table, order = measures.distances, measures.sample.strategies
    captions = (
        "Table II. Squared Euclidean distance × 100, at each strategy's halting round; lower is "
        "better. The equal payout is measured on the same seeds; below it is what the paper's "
        "Lemma 1 expects of it over all seeds.",
        "Table III. Chebyshev distance × 100: the worst client's gap, in points.",
    )
    for measure, caption in zip(MEASURES, captions, strict=True):
        layout = paper_table(table, measures.equal_payout, measure, order)
        marks = " Underlined entries beat the equal payout; the best of each column is bold."
        page.table(layout, caption + marks, measure, _wide(table, measures.equal_payout, measure))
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
    caption = (
        "All × 100. The paper states neither its client optimiser nor its empty coalition. Here "
        f"{CHOICES['empty'][measures.conventions.empty]}."
    )
    page.table(listing(table, labels, values, 2), caption, "published", distance_table(table))


def halting(page: Page, measures: Measures) -> None:
    runs = measures.runs.drop_nulls("optimal_fraction")
    if runs.is_empty():
        return
    page.heading("The halting round")
    if not measures.conventions.solver.by_round:
        concept = measures.conventions.concept
        page.paragraph(f"Halting rounds are chosen by Shapley values, then used for the {concept}.")
    page.figure(
        "halting_density",
        figures.halting_density(
            runs, [s for s in measures.sample.strategies if s in runs["strategy"]]
        ),
        "Figure 1. The density of the round at which a run's shares are nearest its size shares. "
        "The dashed line is the strategy's mean, which the tables use unless R is fixed.",
    )
    table = measures.halting
    values = {
        "optimal_fraction": "Mean optimal R, %",
        "in_sample": "Distance, in sample",
        "held_out": "Distance, R from other seeds",
    }
    page.table(
        listing(table, varying(table, measures.sample.axes) | {"strategy": "Strategy"}, values, 2),
        "Squared Euclidean distance × 100. The paper scores R on the runs that chose it; the last "
        "column leaves each run's own seed out of the choice, so it needs two seeds.",
        "halting",
        table,
    )
    page.data("optimal_rounds", measures.runs.select("run_id", "strategy", "^optimal_.*$"))


def discrepancies(page: Page, measures: Measures) -> None:
    found = measures.discrepancies
    if found.is_empty():
        return
    page.heading("Discrepancies between strategies")
    page.figure(
        "discrepancies_by_dataset",
        figures.discrepancies_by_dataset(found),
        "Figure 2. Client-wise differences over all pairs of strategies, with the same split, "
        "seed and local epochs. 10 points are a tenth of the whole budget.",
    )
    page.figure(
        "discrepancies_by_pair",
        figures.discrepancies_by_pair(found, measures.sample.strategies),
        "Figure 3. The same for each pair of strategies, on one horizontal scale. “max” is the "
        f"largest difference in points. It shows the first {figures.MOST_PAIRED} strategies at "
        "most.",
    )
    page.data("discrepancies", found)
