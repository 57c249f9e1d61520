"""These are the report's sections. Each adds itself to a page, unless it does not apply."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import polars as pl

from fedsweep.games.direction import DIRECTION
from fedsweep.pages.page import Page
from fedsweep.pages.tabular import Cell
from fedsweep.sweep.analysis import stability
from fedsweep.sweep.analysis.intervals import means
from fedsweep.sweep.analysis.measures import Measures
from fedsweep.sweep.report import direction, figures, methods, opening, paper
from fedsweep.sweep.report.facets import Facets
from fedsweep.sweep.report.findings import no_replicates_warning
from fedsweep.sweep.report.footnotes import NO_SHARES, paper_shares, payout_shares
from fedsweep.sweep.report.layouts import (
    listing,
    mean_cell,
    number_texts,
    score_heading,
    setting_headings,
)
from fedsweep.sweep.report.tables import add_table_by_condition, layout_by_condition, pooling_note
from fedsweep.sweep.valuation.rule_texts import DIRECTION_CONVENTIONS


def noise_floor(page: Page, measures: Measures) -> None:
    """Add the section that compares the budget moved by another strategy with that by noise.

    The budget moved is the fraction of the money that must change hands to turn one payout into
    another. Noise is the variation between repeated runs with the same clients and strategy.
    """
    if measures.moves.is_empty() and not measures.sample.has_partitioned_clients:
        return
    page.heading("Strategy, or just noise?")
    if measures.noise_label not in measures.moves["change"]:
        page.warning(no_replicates_warning(measures))
    if measures.moves.is_empty():
        page.data("noise", stability.noise(measures.contributions))
        return
    page.paragraph(
        "The budget moved between two payouts is the money that would have to change hands to turn "
        "one into the other. Here two runs on the same clients are each paid as “fedsweep payout” "
        "would pay them. They differ in the aggregation strategy, which is how the server merges "
        f"the clients' models; or only by noise, which here means {measures.noise_sources}."
    )
    facets = Facets(measures.moves_by_strategy)
    page.figure(
        "noise_floor",
        figures.noise_beside_strategy(facets, measures.sample.strategies),
        "The budget moved between two runs, one of them with the strategy that is named. Lines are "
        f"95% intervals over seeds, and are cut at the end of the axis.{facets.caption}",
    )
    _add_movement_tables(page, measures)
    page.download(
        "noise",
        stability.noise(measures.contributions),
        "The noise floor of each strategy in each setting, as by_luck. Its column budget_moved is "
        "for the paper's shares.",
    )


def _add_movement_tables(page: Page, measures: Measures) -> None:
    """Add tables of how far payouts differ between strategies, and between repeated runs.

    They give results at each value of each varied setting, and in each combination of settings.
    ``page`` is the report, and ``measures`` holds the sweep's results.
    """
    labels = {"change": "What changes"}
    add_table_by_condition(
        page,
        measures,
        measures.moves_by_condition,
        labels,
        "budget_moved",
        "Budget moved",
        "movement",
    )
    table = measures.moves_by_setting
    headings = ("Budget moved, %", "Ranking flips, %", "Best-paid changes, %", "Pairs swapped, %")
    values = dict(zip(stability.MOVES, headings, strict=True))
    layout = listing(table, setting_headings(table) | labels, values)
    caption = "A ranking flips when any two clients change places."
    if measures.sample.has_partitioned_clients:
        caption += (
            " α says how evenly examples were partitioned: the lower, the more unequal the clients."
        )
    page.table(layout, caption, "movement", table)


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
            "The budget moved between each two strategies, over all settings, with the rule "
            f"{measures.sample.valuation}.",
            data="strategy_pairs",
        )
    caption = (
        "The budget moved, %. Two strategies differ if their difference repeats from one replicate "
        "to the next. p is the chance of so much agreement under noise alone (a sign-flip test "
        "over the seeds, with Holm's correction within each column), and must be at most 5%. A "
        "real difference can be smaller than the noise."
    )
    if effects["axis"].count():
        caption += " A column that pools settings shows a difference in some of them, not in each."
    labels = {"strategy": "Strategy", "strategy_b": "Against"}
    layout, note = layout_by_condition(measures, effects, labels, _verdict_cell)
    page.table(layout, caption + note, "strategy_pairs", effects)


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
    labels = setting_headings(scores) | {"strategy": "Strategy"}
    layout = listing(scores, labels, {metric: score_heading(metric)})
    page.table(layout, "On test data, after the last round.", metric, scores)


def remedies(page: Page, measures: Measures) -> None:
    """Add the section that compares ways to make payouts steadier, if the sweep allows any."""
    table = measures.remedies
    if len(table) < 2:
        return
    page.heading("Steadier payouts")
    page.paragraph(
        "Neutral valuation scores clients by plain averaging, whatever strategy trains the model. "
        "The direction rule values the clients' updates without the strategy, at one length each. "
        "Consensus averages the shares over strategies and replicates. FedRandom draws the "
        "strategy at random each round. Retraining trains a federation for each group of clients."
    )
    truth = "retraining" if measures.contributions.truth_is_retraining else "sizes"
    values = {
        "between_replicates": "Moved by noise, %",
        "between_strategies": "Moved by strategy, %",
        "distance": f"Distance to {truth} × 100",
        measures.sample.metric: score_heading(measures.sample.metric),
        "federations": "Federations per payout",
    }
    page.table(
        listing(
            table.with_columns(number_texts(table["federations"])),
            {"remedy": "Payout"},
            {name: heading for name, heading in values.items() if table[name].count()},
            digits=2,
        ),
        "Shares as a payout gives them. The distance is squared, and is over the settings that "
        "have a ground truth. An average's movement is between two halves of it that share no run. "
        "FedRandom moves by strategy only if the sweep has several pools of strategies to draw "
        "from." + pooling_note(measures),
        "remedies",
        table,
    )
    column = "between_strategies" if table["between_strategies"].count() else "between_replicates"
    subject = values[column].removesuffix(", %")
    add_table_by_condition(
        page,
        measures,
        measures.remedies_by_condition,
        {"remedy": "Payout"},
        column,
        subject,
        "remedies",
    )
    if not measures.sample.recorded:
        _suggest_remedies(page, table["remedy"])


def _suggest_remedies(page: Page, tried: pl.Series) -> None:
    """Add to the report a line on how to enable each untried way of steadying payouts.

    The ways are "neutral valuation", "direction rule", "retraining" and "FedRandom", and ``tried``
    has the names of those that the sweep ran. An example is "To compare FedRandom too, add
    FedRandom to “strategies”."
    """
    instructions = {
        "neutral valuation": "set “valuation: {rule: [own, neutral]}”",
        "direction rule": "add direction to “valuation.rule”",
        "retraining": "add retrain to “valuation.rule”",
        "FedRandom": "add FedRandom to “strategies”",
    }
    for remedy, how in instructions.items():
        if remedy not in tried:
            article = "the " if remedy.endswith("rule") else ""
            page.paragraph(f"To compare {article}{remedy} too, {how}.")


def conventions(page: Page, measures: Measures) -> None:
    """Add the report's section on the options by which coalitions' scores became shares.

    It lists the options in use, such as the metric, the rounds' weights and the solution concept. A
    table then gives the percentage of the budget that would change hands if each were changed.
    ``page`` is the HTML report, and ``measures`` holds the sweep's results.
    """
    page.heading("Conventions")
    if measures.sample.valuation == DIRECTION:
        page.bullets(DIRECTION_CONVENTIONS)
        return
    page.paragraph(
        "These choices lie between the stored scores and a share. A coalition is a group of "
        "clients."
    )
    if DIRECTION in measures.runs["valuation"]:
        page.paragraph("None applies to the direction rule, unless a halting round is fixed.")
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
    layout, note = layout_by_condition(
        measures,
        measures.sensitivity_by_condition,
        {"option": "Option", "choice": "Changed to"},
        partial(mean_cell, name="budget_moved"),
    )
    page.table(
        layout,
        "The budget moved, %, when one option changes and the halting rounds stay. Raw shares can "
        "be negative, so they can move more than the whole budget. Each option is a flag "
        "of “fedsweep report”, and needs no retraining. Options that some run cannot support "
        "(a sampled game has only Shapley values) are not listed." + note,
        "sensitivity",
        measures.sensitivity_by_condition,
    )


def _no_shares(measures: Measures) -> str:
    """Return the footnote for results that no convention changes."""
    return NO_SHARES


SECTIONS: list[tuple[Callable[[Page, Measures], None], Callable[[Measures], str]]] = [
    (opening.other_shares, payout_shares),
    (opening.round_by_round, payout_shares),
    (noise_floor, payout_shares),
    (pairs, payout_shares),
    (direction.direction_rule, _no_shares),
    (methods.overview, payout_shares),
    (methods.detection, payout_shares),
    (methods.removal, payout_shares),
    (methods.estimators, payout_shares),
    (methods.sampling, payout_shares),
    (paper.distances, paper_shares),
    (paper.published, paper_shares),
    (paper.halting, paper_shares),
    (paper.discrepancies, paper_shares),
    (learning, _no_shares),
    (remedies, payout_shares),
    (conventions, paper_shares),
    (opening.example_federation, payout_shares),
]
"""The report's sections in order, each with the footnote that names its conventions."""
