"""These are the report's sections. Each adds itself to a page, unless it does not apply."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import polars as pl

from fedsweep.pages.page import Page
from fedsweep.pages.tabular import Cell
from fedsweep.sweep.analysis import stability
from fedsweep.sweep.analysis.corruption import EXPOSED
from fedsweep.sweep.analysis.intervals import means
from fedsweep.sweep.analysis.measures import Measures
from fedsweep.sweep.analysis.methods import COSTS
from fedsweep.sweep.report import figures, opening, paper
from fedsweep.sweep.report.facets import Facets
from fedsweep.sweep.report.findings import no_replicates_warning
from fedsweep.sweep.report.layouts import across_conditions, listing, mean_cell, score_heading

SECTIONS: list[Callable[[Page, Measures], None]] = []
"""The report's sections, in the order of this file."""


def section(write: Callable[[Page, Measures], None]) -> Callable[[Page, Measures], None]:
    """Register a function as the report's next section, and return it unchanged."""
    SECTIONS.append(write)
    return write


def _add_table_by_condition(
    page: Page, table: pl.DataFrame, labels: dict[str, str], column: str, subject: str, name: str
) -> None:
    """Add a table of one result at each value of each setting, if the sweep varies any.

    Args:
        page: The page to add to.
        table: The results, from ``by_condition``.
        labels: The columns that name a row, with their headings.
        column: The result to show.
        subject: The result's name, which opens the caption.
        name: The table is saved as NAME_by_condition.
    """
    table = table.drop_nulls(column)
    if not table["axis"].count():
        return
    layout = across_conditions(table, labels, partial(mean_cell, name=column))
    caption = f"{subject}, %, at each value of each axis. A column pools the other axes"
    if "valuation" in table["axis"]:
        caption += ", except that valuations are never pooled"
    page.table(layout, caption + ".", f"{name}_by_condition", table)


def _setting_headings(table: pl.DataFrame, panel_heading: str = "Dataset") -> dict[str, str]:
    """Return the headings, by column, of the settings that label the rows of ``table``.

    An example is ``{"panel": "Dataset", "alpha": "α", "local_epochs": "e"}``. ``alpha`` is included
    if it has values, and ``local_epochs`` if it varies. ``panel_heading`` heads the column
    ``panel``, which holds the dataset's name with any unusual settings.
    """
    headings = {"panel": panel_heading}
    if table["alpha"].count():
        headings["alpha"] = "α"
    if "local_epochs" in table and table["local_epochs"].n_unique() > 1:
        headings["local_epochs"] = "e"
    return headings


def _pooling_note(measures: Measures) -> str:
    """Return " This table pools all settings." to end a caption, or "" if no setting varies.

    The settings are those of the sweep in ``measures``, such as the dataset or the number of local
    epochs, over which a table averages.
    """
    varied = set(measures.sample.conditions) - {"valuation"}
    return " This table pools all settings." if varied else ""


def _cost_text(cost: float | None) -> str | None:
    """Return a cost as a whole number from 100 up, and to three significant digits below that."""
    if cost is None:
        return None
    return f"{cost:,.0f}" if cost >= 100 else f"{cost:.3g}"


section(opening.other_shares)
section(opening.round_by_round)


@section
def noise_floor(page: Page, measures: Measures) -> None:
    """Add the section that compares the budget moved by another strategy with that by noise.

    The budget moved is the fraction of the money that must change hands to turn one payout into
    another. Noise is the variation between repeated runs with the same clients and strategy.
    """
    if measures.moves.is_empty() and not measures.sample.has_partitioned_clients:
        return
    page.heading("Strategy, or just luck?")
    if measures.noise_label not in measures.moves["change"]:
        page.warning(no_replicates_warning(measures))
    page.data("noise", stability.noise(measures.contributions))
    if measures.moves.is_empty():
        return
    page.paragraph(
        "The budget moved between two payouts is the money that would have to change hands to turn "
        "one into the other. Here two runs on the same clients are each paid as “fedsweep payout” "
        "would pay them. They differ in the aggregation strategy, which is how the server merges "
        f"the clients' models; or by luck, which here means {measures.noise_sources}."
    )
    facets = Facets(measures.moves_by_strategy)
    page.figure(
        "noise_floor",
        figures.noise_beside_strategy(facets, measures.sample.strategies),
        "The budget moved between two runs, one of them with the strategy that is named. Lines are "
        f"95% intervals over seeds, and are cut at the end of the axis.{facets.caption}",
    )
    _add_movement_tables(page, measures)


def _add_movement_tables(page: Page, measures: Measures) -> None:
    """Add tables of how far payouts differ between strategies, and between repeated runs.

    They give results at each value of each varied setting, and in each combination of settings.
    ``page`` is the report, and ``measures`` holds the sweep's results.
    """
    labels = {"change": "What changes"}
    _add_table_by_condition(
        page, measures.moves_by_condition, labels, "budget_moved", "Budget moved", "movement"
    )
    table = measures.moves_by_setting
    headings = ("Budget moved, %", "Ranking flips, %", "Best-paid changes, %", "Pairs swapped, %")
    values = dict(zip(stability.MOVES, headings, strict=True))
    layout = listing(table, _setting_headings(table) | labels, values)
    caption = "A ranking flips when any two clients change places."
    if measures.sample.has_partitioned_clients:
        caption += (
            " α says how evenly examples were dealt: the lower, the more unequal the clients."
        )
    page.table(layout, caption, "movement", table)


@section
def pairs(page: Page, measures: Measures) -> None:
    """Add the section that tests, for each pair of strategies, whether they pay differently."""
    effects = measures.effects_by_condition
    if effects.is_empty():
        return
    page.heading("Which strategies differ?")
    if len(measures.sample.strategies) > figures.MOST_PAIRED:
        figure = figures.moved_by_pair(measures.effects, measures.sample.strategies)
        page.figure(
            "moved_by_pair",
            figure,
            "The budget moved between each two strategies, over all settings.",
        )
    caption = (
        "The budget moved, %. Two strategies differ if their difference repeats from one replicate "
        "to the next. p is the chance of so much agreement by luck (a sign-flip test over the "
        "seeds, with Holm's correction within each column), and must be at most 5%. A real "
        "difference can be smaller than luck's."
    )
    if effects["axis"].count():
        caption += " A column that pools settings shows a difference in some of them, not in each."
    labels = {"strategy": "Strategy", "strategy_b": "Against"}
    layout = across_conditions(effects, labels, _verdict_cell)
    page.table(layout, caption, "strategy_pairs", effects)


def _verdict_cell(row: Mapping[str, Any]) -> Cell:
    """Return a table's cell that shows whether two strategies pay clients differently.

    Its text is ``row["same_round"]``, the fraction of the budget that changes hands between them,
    in percent. Below it are ``row["verdict"]`` and the p-value ``row["p"]``, as in "differ, p =
    0.012". The cell is bold if the verdict is "differ".
    """
    note = row["verdict"]
    if row["p"] is not None:
        note += f", p = {row['p']:.3f}".replace("= 0.000", "< 0.001")
    return Cell(f"{100 * row['same_round']:.1f}", note, bold=row["verdict"] == "differ")


section(paper.distances)
section(paper.published)
section(paper.halting)
section(paper.discrepancies)


@section
def methods(page: Page, measures: Measures) -> None:
    """Add the section that compares valuation methods by their error, stability and cost."""
    table = measures.methods
    page.heading("Valuation methods compared")
    truth = _describe_ground_truth(measures)
    page.paragraph(
        f"{truth} Shapley, Banzhaf and leave-one-out are rules that divide each round's gain; "
        "“size” pays by examples and “equal” pays all alike."
    )
    values = {
        "distance": "Budget misplaced, %",
        "rank_correlation": "Rank correlation",
        "by_strategy": "Moved by strategy, %",
        "by_luck": "Moved by luck, %",
        "planted_found": "Planted found, %",
        "federations": "Federations trained",
        "models_scored": "Models scored",
        "seconds": "Seconds",
    }
    costs = [pl.Series(name, list(map(_cost_text, table[name])), pl.String) for name in COSTS]
    page.table(
        listing(
            table.with_columns(costs),
            {"method": "Method"},
            {name: heading for name, heading in values.items() if table[name].count()},
        ),
        "Rows are in the order of their means, and those with overlapping intervals may tie. A "
        "rank correlation of 1 orders the clients as the truth does, and 0 no better than chance. "
        "Costs are of one run, and seconds include its training." + _pooling_note(measures),
        "methods",
        table,
    )
    column = "distance" if table["distance"].count() else "by_luck"
    subject = values[column].removesuffix(", %")
    _add_table_by_condition(
        page, measures.methods_by_condition, {"method": "Method"}, column, subject, "methods"
    )


def _describe_ground_truth(measures: Measures) -> str:
    """Return sentences for the report on which shares count as the true ones in this sweep.

    They are those from retraining a model for each coalition, if that was run, or else the clients'
    fractions of the examples, if these were partitioned at random. Otherwise the text says that
    there is no ground truth, and how to get one.
    """
    if measures.contributions.truth_is_retraining:
        return (
            "The ground truth is retraining: a model is trained for each group of clients, and a "
            "client is worth what it adds to them on average. That row is not ranked."
        )
    if measures.methods["distance"].count():
        return (
            "Where examples are dealt at random, a client's share of them stands in for the ground "
            "truth, so “size” is not ranked. For the truth itself, set “valuation: "
            "{rule: [own, retrain]}”."
        )
    return "There is no ground truth here; “valuation: {rule: [own, retrain]}” would give one."


@section
def sampling(page: Page, measures: Measures) -> None:
    """Add the section on the error that comes from scoring only a sample of the coalitions."""
    if measures.sampling.is_empty():
        return
    page.heading("What sampling adds")
    values = {"sampling": "Another sample, %", "budget_moved": "Noise floor, %"}
    page.table(
        listing(measures.sampling, {"panel": "Dataset", "strategy": "Strategy"}, values),
        "With many clients, only a sample of their groups (coalitions) is scored. This is the "
        "budget expected to move if only that sample were drawn again, from the estimates' "
        "standard errors. Replicates draw their own coalitions, so the noise floor includes it. A "
        "larger valuation.budget lowers it.",
        "sampling",
        measures.sampling,
    )


@section
def learning(page: Page, measures: Measures) -> None:
    """Add a table of the final models' test scores, for each setting and strategy."""
    if len(measures.runs) == 1:
        return
    page.heading("What the models learned")
    metric = measures.sample.metric
    runs = measures.runs.filter(valuation=measures.sample.valuation)  # All train alike.
    scores = measures.sample.with_metric_name(
        means(runs, ["panel", "alpha", "local_epochs", "strategy"], "score")
    )
    labels = _setting_headings(scores) | {"strategy": "Strategy"}
    layout = listing(scores, labels, {metric: score_heading(metric)})
    page.table(layout, "On test data, after the last round.", metric, scores)


@section
def corrupted_client(page: Page, measures: Measures) -> None:
    """Add the section on whether payouts expose the client that a scenario corrupted.

    A scenario corrupts one client on purpose, as by adding label noise or making it a copy of
    another. A payout exposes it if its share stands out from the others'.
    """
    if measures.planted.is_empty():
        return
    page.heading("Is the planted client exposed?")
    page.paragraph("A scenario spoils one client on purpose, to see whether its pay shows it.")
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
            _setting_headings(measures.planted, "Scenario") | {"strategy": "Strategy"},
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
    """Add the section that compares ways to make payouts steadier, if the sweep allows any."""
    table = measures.remedies
    if len(table) < 2:
        return
    page.heading("Steadier payouts")
    page.paragraph(
        "Neutral valuation scores clients by plain averaging, whatever strategy trains the model. "
        "Consensus averages the shares over strategies and replicates. FedRandom draws the "
        "strategy at random each round. Retraining trains a federation for each group of clients."
    )
    truth = "retraining" if measures.contributions.truth_is_retraining else "sizes"
    values = {
        "between_replicates": "Moved by luck, %",
        "between_strategies": "Moved by strategy, %",
        "distance": f"Distance to {truth} × 100",
        measures.sample.metric: score_heading(measures.sample.metric),
        "federations": "Federations per payout",
    }
    cost = pl.Series(list(map(_cost_text, table["federations"])))
    page.table(
        listing(
            table.with_columns(federations=cost),
            {"remedy": "Payout"},
            {name: heading for name, heading in values.items() if table[name].count()},
            digits=2,
        ),
        "Shares as a payout gives them. The distance is squared, and is over the settings that "
        "have a ground truth. An average's movement is between two halves of it that share no run. "
        "FedRandom moves by strategy only if the sweep has several pools of strategies to draw "
        "from." + _pooling_note(measures),
        "remedies",
        table,
    )
    column = "between_strategies" if table["between_strategies"].count() else "between_replicates"
    subject = values[column].removesuffix(", %")
    _add_table_by_condition(
        page, measures.remedies_by_condition, {"remedy": "Payout"}, column, subject, "remedies"
    )
    if not measures.sample.recorded:
        _suggest_remedies(page, table["remedy"])


def _suggest_remedies(page: Page, tried: pl.Series) -> None:
    """Add to the report a line on how to enable each untried way of steadying payouts.

    The ways are "neutral valuation", "retraining" and "FedRandom", and ``tried`` has the names of
    those that the sweep ran. An example is "To compare FedRandom too, add FedRandom to
    “strategies”."
    """
    instructions = {
        "neutral valuation": "set “valuation: {rule: [own, neutral]}”",
        "retraining": "add retrain to “valuation.rule”",
        "FedRandom": "add FedRandom to “strategies”",
    }
    for remedy, how in instructions.items():
        if remedy not in tried:
            page.paragraph(f"To compare {remedy} too, {how}.")


@section
def conventions(page: Page, measures: Measures) -> None:
    """Add the report's section on the options by which coalitions' scores became shares.

    It lists the options in use, such as the metric, the rounds' weights and the solution concept. A
    table then gives the percentage of the budget that would change hands if each were changed.
    ``page`` is the HTML report, and ``measures`` holds the sweep's results.
    """
    page.heading("Conventions")
    page.paragraph(
        "These choices lie between the stored scores and a share. A coalition is a group of "
        "clients."
    )
    chosen = measures.conventions
    default_round = "the last round"
    if measures.sample.has_partitioned_clients:
        default_round = "each strategy's mean optimal R"
    halting = f"halting round: {chosen.halting_round or default_round}"
    scale = measures.sample.stored[0].games[0].scales[chosen.utility]
    page.bullets([*chosen.meanings(scale.lower_is_better), halting])
    if replace(chosen, negatives="clip") != measures.contributions.paying:
        page.paragraph(
            "No payout follows the config's “report” section or rescales rounds. Nor, therefore, "
            "does what this page says of shares as a payout gives them."
        )
    page.table(
        across_conditions(
            measures.sensitivity_by_condition,
            {"option": "Option", "choice": "Changed to"},
            partial(mean_cell, name="budget_moved"),
        ),
        "The budget moved, %, when one option changes and the halting rounds stay. Raw shares can "
        "be negative, so they can move more than the whole budget. Each option is a flag "
        "of “fedsweep report”, and needs no retraining. Options that some run cannot support "
        "(a sampled game has only Shapley values) are not listed.",
        "sensitivity",
        measures.sensitivity_by_condition,
    )


section(opening.example_federation)
