"""These sections of the report give the tables and figures of the paper, arXiv 2405.08044."""

import polars as pl

from fedsweep.errors import counted
from fedsweep.pages.page import Page
from fedsweep.sweep.analysis.distances import MEASURES, PAPER_SETUP, beside_published, typical_miss
from fedsweep.sweep.analysis.exports import distance_table
from fedsweep.sweep.analysis.measures import Measures
from fedsweep.sweep.report import figures
from fedsweep.sweep.report.facets import Facets
from fedsweep.sweep.report.layouts import listing, paper_table, variant_headings
from fedsweep.sweep.valuation.conventions import CHOICES

_MOST_PAIR_FIGURES = 4
"""Figure 3, which compares strategies in pairs, is drawn for so many datasets and variants."""
PAPER = "On the Volatility of Shapley-Based Contribution Metrics in Federated Learning"


def distances(page: Page, measures: Measures) -> None:
    """Add Tables II and III: how far each strategy's shares lie from the shares of examples.

    These are tables of arXiv 2405.08044, made from this sweep's results in ``measures`` and added
    to the report's ``page``.
    """
    if not measures.sample.has_partitioned_clients:
        return
    page.heading("Distance to the size shares")
    table = measures.distances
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
            "With label skew or a corrupted client, size is no longer the ground truth. In those "
            "rows a distance, and the halting round fitted to it, is no measure of error, so "
            "nothing there is marked."
        )
    lemma = " “Expected” is the paper's Lemma 1: an equal payout's mean over all possible seeds."
    captions = (
        ("Table II", "Squared Euclidean distance × 100; lower is better." + lemma),
        ("Table III", "Chebyshev distance × 100: the worst client's gap, in points."),
    )
    for measure, (number, caption) in zip(MEASURES, captions, strict=True):
        _add_distance_table(page, measures, measure, number, caption)
    page.download("distances", distance_table(table), "Both tables with their intervals.")


def _add_distance_table(
    page: Page, measures: Measures, measure: str, number: str, caption: str
) -> None:
    """Add one distance's table with 95% intervals, and again with deviations if there are any.

    ``measure`` is "squared_euclidean" or "chebyshev", between the clients' shares and their
    fractions of the examples. ``number`` is the table's number in the paper (arXiv 2405.08044). The
    deviations are standard deviations between seeds.
    """
    table = measures.distances
    equal = measures.equal_payout
    order = measures.sample.strategies
    layout = paper_table(table, equal, measure, order)
    page.table(layout, f"{number}. {caption}", measure, _wide_frame(table, equal, measure))
    if table[f"{measure}_sd"].count():
        page.table(
            paper_table(table, equal, measure, order, sd=True),
            f"{number} again, as the mean ± the standard deviation between seeds.",
            f"{measure}_sd",
        )


def _wide_frame(table: pl.DataFrame, equal: pl.DataFrame, measure: str) -> pl.DataFrame:
    """Return one distance times 100, with strategies down and each dataset and α across.

    ``table`` has the strategies' mean distances between the clients' shares and their fractions of
    the examples, and ``equal`` has those of an equal payout. ``measure`` names the distance's
    column. α is the Dirichlet concentration by which the data is partitioned.
    """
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
    """Add the sweep's distances beside the paper's, for any settings that both have.

    The paper is arXiv 2405.08044. The distances are between the clients' shares and their fractions
    of the examples. ``page`` is the report, and ``measures`` holds the sweep's results.
    """
    table = beside_published(measures.distances)
    if table.is_empty():
        return
    page.heading("Beside the published figures")
    page.paragraph(f"From Tables II and III of “{PAPER}” (arXiv 2405.08044), over 70 seeds.")
    _warn_of_other_setups(page, measures, table["dataset"])
    values = {
        "squared_euclidean": "Squared Euclidean",
        "published_squared_euclidean": "Published",
        "chebyshev": "Chebyshev",
        "published_chebyshev": "Published",
    }
    labels = {"dataset": "Dataset", "local_epochs": "e", "alpha": "α", "strategy": "Strategy"}
    labels = variant_headings(table, measures.sample.axes) | labels
    chosen = measures.conventions
    caption = (
        "All × 100. The paper states neither its client optimiser nor its conventions. Here "
        f"{CHOICES['empty'][chosen.empty]}, and {CHOICES['round_scale'][chosen.round_scale]}."
    )
    layout = listing(table, labels, values, digits=2)
    page.table(layout, caption, "published", distance_table(table))
    for (valuation,), rows in table.group_by("valuation", maintain_order=True):
        game = "neutral game" if valuation == "neutral" else "strategies' own games"
        page.paragraph(
            f"With the {game}, a squared distance misses the published one by a factor of "
            f"{typical_miss(rows):.1f}, in the geometric mean of {counted(len(rows), 'cell')}."
        )


def _warn_of_other_setups(page: Page, measures: Measures, datasets: pl.Series) -> None:
    """Add a warning to the report for each dataset trained otherwise than in arXiv 2405.08044.

    ``datasets`` names those whose results are compared with that paper's. One gets a warning if the
    sweep in ``measures`` used another total of epochs or of training images.
    """
    for (dataset,), runs in measures.runs.group_by("dataset", maintain_order=True):
        epochs = runs["rounds"][0] * runs["local_epochs"][0]
        images = int(measures.sample.stored[runs["index"][0]].sizes.sum())
        if dataset not in datasets:
            continue
        _, paper_epochs, paper_images = PAPER_SETUP[dataset]
        if epochs != paper_epochs or images != paper_images:
            page.warning(
                f"{dataset} here has {epochs:,} epochs on {images:,} images, and the paper's "
                f"{paper_epochs:,} on {paper_images:,}: expect a gap."
            )


def halting(page: Page, measures: Measures) -> None:
    """Add the report's section on the best round at which to stop counting clients' values.

    A run's best round is where the clients' shares lie nearest their fractions of the examples. The
    section has a figure of its density for each strategy (Figure 1 of arXiv 2405.08044), and a
    table of its mean and of the distances that remain. It is left out if no run has such a round.
    ``page`` is the HTML report, and ``measures`` holds the sweep's results.
    """
    runs = measures.optimal_rounds
    if runs.is_empty():
        return
    page.heading("The halting round")
    if not measures.conventions.solver.by_round:
        concept = measures.conventions.concept
        page.paragraph(f"Halting rounds are chosen by Shapley values, then used for the {concept}.")
    facets = Facets(runs)
    order = [name for name in measures.sample.strategies if name in runs["strategy"]]
    used = "fixed" if measures.conventions.halting_round else "the mean over all datasets, α and e"
    page.figure(
        "halting_density",
        figures.halting_density(facets, order),
        "Figure 1. The round at which a run's shares are nearest its size shares. With fewer than "
        f"{figures.FEW_POINTS} runs, each is a circle. Otherwise the curve is their density, at a "
        "common height, with a 95% band from resampling the seeds. The black dot is the mean. The "
        f"vertical line is the R of Tables II and III, which is {used}, in whole rounds."
        f"{facets.caption}",
        data="optimal_rounds",
    )
    table = measures.halting
    values = {
        "optimal_fraction": "Mean optimal R, %",
        "in_sample": "Distance, in sample",
        "held_out": "Distance, R from other seeds",
    }
    labels = variant_headings(table, measures.sample.axes) | {"strategy": "Strategy"}
    page.table(
        listing(table, labels, values, digits=2),
        "Over all datasets, α and e. Distances are squared, and × 100. The paper scores R on the "
        "runs that chose it; the last column leaves each run's own seed out of the choice, so it "
        "needs two seeds.",
        "halting",
        table,
    )
    page.data("optimal_rounds", runs.drop("panel"))


def discrepancies(page: Page, measures: Measures) -> None:
    """Add the report's histograms of how a client's share differs between two strategies.

    They are drawn by dataset and by pair of strategies, as in Figures 2 and 3 of arXiv 2405.08044,
    unless there are no two distinct strategies. ``page`` is the HTML report, and ``measures`` holds
    the sweep's results.
    """
    table = measures.discrepancies
    if not table.is_empty():
        page.data("discrepancies", table.drop("panel"))
    without_equivalents = table.filter(~pl.col("twin"))
    if without_equivalents.is_empty():
        return
    page.heading("Discrepancies between strategies")
    page.paragraph(
        "A discrepancy is one client's share under one strategy minus its share under another, "
        "with the same clients, seed and replicate, each at its R of Tables II and III or else at "
        "the last round. 10 points are a tenth of the whole budget."
    )
    facets = Facets(without_equivalents)
    page.figure(
        "discrepancies_by_dataset",
        figures.discrepancies_by_dataset(facets),
        f"Figure 2. Discrepancies over all pairs of different strategies. Where there are few, "
        f"ticks mark each.{facets.caption}",
        data="discrepancies",
    )
    _add_pair_figures(page, table, measures.sample.strategies)


def _add_pair_figures(page: Page, table: pl.DataFrame, strategies: list[str]) -> None:
    """Add Figure 3, which compares strategies in pairs, for the first few datasets and variants.

    The figure, numbered as in arXiv 2405.08044, has a histogram for each pair. It shows ``table``,
    the differences in a client's share between two strategies. A variant is an unusual setting,
    such as label skew or a corrupted client.
    """
    panels = table.partition_by("panel")
    for number, rows in enumerate(panels[:_MOST_PAIR_FIGURES], start=1):
        present = {*rows["strategy"].unique(), *rows["strategy_b"].unique()}
        order = [name for name in strategies if name in present]
        letter = "abcd"[number - 1] if len(panels) > 1 else ""
        caption = (
            f"Figure 3{letter}. Each pair of strategies on {rows['panel'][0]}. “max” is the "
            "largest discrepancy in points. Where there are few, ticks mark each."
        )
        if rows["local_epochs"].n_unique() > 1:
            caption += " Local epochs are pooled."
        if len(order) > figures.MOST_PAIRED:
            caption += f" These are the first {figures.MOST_PAIRED} strategies."
        if number == _MOST_PAIR_FIGURES and len(panels) > _MOST_PAIR_FIGURES:
            caption += " For the other datasets and variants, use “--where”."
        name = "discrepancies_by_pair" if number == 1 else f"discrepancies_by_pair_{number}"
        page.figure(name, figures.discrepancies_by_pair(rows, order), caption, data="discrepancies")
