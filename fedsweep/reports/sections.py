"""The report's sections. Each adds itself to a page, or nothing where it does not apply."""

from collections.abc import Callable

import polars as pl

from fedsweep.analysis import stability
from fedsweep.analysis.conventions import CHOICES
from fedsweep.analysis.distances import MEASURES, PAPER_SETUP, beside_published
from fedsweep.analysis.exports import distance_table
from fedsweep.analysis.intervals import means
from fedsweep.analysis.measures import ORDER_CHANGE, Measures
from fedsweep.analysis.planted import EXPOSED
from fedsweep.analysis.values import round_values, to_shares, totals_by_halting_round
from fedsweep.reports import figures
from fedsweep.reports.findings import NO_REPLICATES
from fedsweep.reports.layouts import listing, paper_table, score_heading
from fedsweep.reports.page import Page

PAPER = "On the Volatility of Shapley-Based Contribution Metrics in Federated Learning"


SECTIONS: list[Callable[[Page, Measures], None]] = []
"""In the order of this file."""


def section(write: Callable[[Page, Measures], None]) -> Callable[[Page, Measures], None]:
    SECTIONS.append(write)
    return write


def _varying(frame: pl.DataFrame, measures: Measures) -> dict[str, str]:
    varying = (n for n in measures.sample.axes.variant if n in frame and frame[n].n_unique() > 1)
    return {name: name if "." in name else name.title() for name in varying}


@section
def shares(page: Page, measures: Measures) -> None:
    """Where there is one run, who contributed how much."""
    if len(measures.runs) > 1:
        return
    run, conventions = measures.sample.stored[0], measures.conventions
    page.heading("Who contributed how much")
    table = measures.contributions.by_client().with_columns(examples=pl.Series(run.sizes).cast(str))
    values = {"share": "Share, %", "examples": "Examples", "size_share": "Share of examples, %"}
    caption = f"Shares at halting round {table['halting_round'][0]}."
    page.table(listing(table, {"name": "Client"}, values, 2), caption)
    if conventions.solver.by_round:
        raw = totals_by_halting_round(round_values(run, conventions).values, conventions.weights)
        figure = figures.running_shares(run.names, to_shares(raw, conventions.negatives))
        page.figure("shares", figure, "Each client's share, had counting stopped at round R.")


@section
def noise_floor(page: Page, measures: Measures) -> None:
    if not measures.sample.has_truth:
        return
    page.heading("Strategy, or just noise?")
    if ORDER_CHANGE not in measures.moves["change"]:
        page.warning(NO_REPLICATES)
    page.data("noise", stability.noise(measures.contributions))
    if measures.moves.is_empty():
        return
    page.figure(
        "noise_floor",
        figures.noise_beside_strategy(measures.moves_by_strategy),
        "The part of the budget that changes hands (half the L1 distance of the shares) between "
        "two runs on the same clients and initial model. Lines are 95% intervals over seeds.",
    )
    table = means(measures.moves, ["panel", "alpha", "change"], *stability.MOVES)
    panels = pl.Enum(table["panel"].unique(maintain_order=True))
    table = table.sort(pl.col("panel").cast(panels), "alpha", "change")
    headings = ("Budget moved, %", "Ranking flips, %", "Best-paid changes, %", "Pairs swapped, %")
    page.table(
        listing(
            table,
            {"panel": "Dataset", "alpha": "α", "change": "What changes"},
            dict(zip(stability.MOVES, headings, strict=True)),
        ),
        "A ranking flips when any two clients change places.",
        "movement",
        table,
    )
    if len(effects := measures.effects):
        p = pl.Series(["–" if p is None else f"{p:.3f}" for p in effects["p"]])
        page.table(
            listing(
                effects.with_columns(p=p),
                _varying(effects, measures) | {"strategy": "Strategy", "strategy_b": "Against"},
                {
                    "own_round": "Moved at own R, %",
                    "same_round": "Moved at the same R, %",
                    "p": "p",
                    "verdict": "Verdict",
                },
            ),
            "Two strategies differ if their difference repeats across replicates, pooled over "
            "seeds: a sign-flip test at the same R (the fixed one, or else all rounds), with "
            "Holm's correction, at 5%. A real effect can lie below the noise floor.",
            "strategy_pairs",
            effects,
        )


@section
def sampling(page: Page, measures: Measures) -> None:
    if measures.sampling.is_empty():
        return
    page.heading("What sampling adds")
    values = {"sampling": "Another sample, %", "budget_moved": "Noise floor, %"}
    page.table(
        listing(measures.sampling, {"panel": "Dataset", "strategy": "Strategy"}, values),
        "The budget expected to move if only the coalitions were drawn again, from the estimates' "
        "standard errors. Replicates draw their own coalitions, so the noise floor includes it. A "
        "larger valuation.budget lowers it.",
        "sampling",
        measures.sampling,
    )


@section
def distances(page: Page, measures: Measures) -> None:
    if not measures.sample.has_truth:
        return
    page.heading("Distance to the size shares")
    if len(measures.runs.filter((pl.col("split") == "label") | (pl.col("scenario") != "clean"))):
        page.warning(
            "With label skew or a planted client, size is no longer the ground truth. In those "
            "columns a distance, and the halting round fitted to it, is no measure of error."
        )
    table, order = measures.distances, measures.sample.strategies
    captions = (
        "Table II. Squared Euclidean distance × 100, at each strategy's halting round; lower is "
        "better. The equal payout's is Lemma 1's expectation for Dirichlet sizes, else measured.",
        "Table III. Chebyshev distance × 100: the worst client's gap, in points. The equal "
        "payout's is measured on these same splits.",
    )
    for measure, caption in zip(MEASURES, captions, strict=True):
        layout = paper_table(table, measures.equal_payout, measure, order)
        marks = " Underlined entries beat the equal payout; the best of each column is bold."
        page.table(layout, caption + marks, measure, _wide(table, measures.equal_payout, measure))
    page.data("distances", distance_table(table))
    metric = measures.sample.metric
    scores = measures.sample.named(means(measures.runs, ["panel", "strategy"], "score"))
    labels = {"panel": "Dataset", "strategy": "Strategy"}
    layout = listing(scores, labels, {metric: score_heading(metric)})
    page.table(layout, "What the models learned.", metric, scores)


def _wide(table: pl.DataFrame, equal: pl.DataFrame, measure: str) -> pl.DataFrame:
    """The paper's layout as a frame, times 100."""
    rows = pl.concat([table, equal.with_columns(strategy=pl.lit("Equal payout"))], how="diagonal")
    return rows.select(
        "local_epochs",
        "strategy",
        pl.col(measure) * 100,
        column=pl.format("dataset={} alpha={}", "panel", "alpha"),
    ).pivot(on="column", values=measure)


@section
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


@section
def halting(page: Page, measures: Measures) -> None:
    if not measures.sample.has_truth:
        return
    page.heading("The halting round")
    if not measures.conventions.solver.by_round:
        concept = measures.conventions.concept
        page.paragraph(f"Halting rounds are chosen by Shapley values, then used for the {concept}.")
    page.figure(
        "halting_density",
        figures.halting_density(measures.runs, measures.sample.strategies),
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
        listing(table, _varying(table, measures) | {"strategy": "Strategy"}, values, 2),
        "Squared Euclidean distance × 100. The paper scores R on the runs that chose it; the last "
        "column leaves each run's own seed out of the choice, so it needs two seeds.",
        "halting",
        table,
    )
    page.data("optimal_rounds", measures.runs.select("run_id", "strategy", "^optimal_.*$"))


@section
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
        f"largest difference in points. Figures show at most {figures.MOST_PANELS} strategies.",
    )
    page.data("discrepancies", found)


@section
def planted(page: Page, measures: Measures) -> None:
    if measures.planted.is_empty():
        return
    page.heading("Is the planted client exposed?")
    exposed = pl.when("exposed").then(pl.lit("yes")).otherwise(pl.lit("no"))
    values = {
        "share": "Its share, %",
        "size_share": "Its size share, %",
        "clean_share": "Its share when clean, %",
        "singled_out": "Singled out, % of runs",
        "exposed": "Exposed",
    }
    page.table(
        listing(
            measures.planted.with_columns(exposed=exposed),
            {"panel": "Scenario", "strategy": "Strategy"},
            values,
        ),
        "Shares as a payout gives them. A noisy client or free rider is singled out when nobody is "
        "paid less for its size; a duplicate, when it and its original are paid more alike than "
        f"any other two. Exposed means in at least {EXPOSED:.0%} of runs.",
        "planted",
        measures.planted,
    )


@section
def remedies(page: Page, measures: Measures) -> None:
    table = measures.remedies
    if len(table) < 2:
        return
    page.heading("Steadier payouts")
    values = {
        "between_replicates": "Moved by training seed, %",
        "between_strategies": "Moved by strategy, %",
        "distance": "Distance to sizes × 100",
        measures.sample.metric: score_heading(measures.sample.metric),
        "federations": "Federations per payout",
    }
    cost = pl.Series([f"{count:.3g}" for count in table["federations"]])
    page.table(
        listing(table.with_columns(federations=cost), {"remedy": "Payout"}, values, 2),
        "Shares at the same R, on clean size splits. Consensus averages over strategies and "
        "replicates, and FedRandom over its replicates; their movement is between disjoint halves "
        "of what they average. FedRandom moves by strategy only if the sweep has several pools.",
        "remedies",
        table,
    )
    for remedy, how in (
        ("neutral valuation", "set “valuation: {rule: [own, neutral]}”"),
        ("FedRandom", "add FedRandom to “strategies”"),
    ):
        if remedy not in table["remedy"]:
            page.paragraph(f"To compare {remedy} too, {how}.")


@section
def conventions(page: Page, measures: Measures) -> None:
    page.heading("Conventions")
    chosen = measures.conventions
    fitted = "each strategy's mean optimal R" if measures.sample.has_truth else "the last round"
    halting = f"halting round: {chosen.halting_round or fitted}"
    meanings = chosen.meanings(measures.sample.stored[0].metric(chosen.utility).lower_is_better)
    page.bullets([*(f"{key}: {meaning}" for key, meaning in meanings.items()), halting])
    page.table(
        listing(
            measures.sensitivity,
            {"option": "Option", "choice": "Changed to"},
            {"budget_moved": "Budget moved, %"},
        ),
        "How far payouts move when one option changes and the halting rounds stay. Each is a flag "
        "of “fedsweep report”, and needs no retraining. Options that some run cannot support "
        "(a sampled game has only Shapley values) are not listed.",
        "sensitivity",
        measures.sensitivity,
    )
