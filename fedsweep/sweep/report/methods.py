"""These sections of the report compare the valuation methods.

One table gives an overview. Further sections show whether each method finds corrupted clients,
whether removing its best clients hurts most, and what accuracy an estimator buys for its cost.
"""

from collections.abc import Mapping
from itertools import product
from typing import Any

import polars as pl

from fedsweep.games.estimators import ESTIMATORS
from fedsweep.metrics import is_fraction, title
from fedsweep.pages.page import Page
from fedsweep.pages.tabular import Cell, DisplayTable
from fedsweep.sweep.analysis.intervals import means
from fedsweep.sweep.analysis.measures import Measures
from fedsweep.sweep.analysis.method_list import COSTS
from fedsweep.sweep.analysis.removal import removal_effects
from fedsweep.sweep.report import method_figures
from fedsweep.sweep.report.layouts import listing, mean_cell, number_texts, setting_headings
from fedsweep.sweep.report.tables import add_table_by_condition, pooling_note

_MOST_REMOVAL_FIGURES = 4


def overview(page: Page, measures: Measures) -> None:
    """Add the table that compares all methods, and the figure of their steadiness and cost."""
    table = measures.methods
    page.heading("Valuation methods compared")
    page.paragraph(
        f"{_describe_ground_truth(measures)} Shapley, Banzhaf and leave-one-out are rules that "
        "divide each round's gain; “size” pays by examples and “equal” pays all alike."
    )
    values = {
        "distance": "Budget misplaced, %",
        "rank_correlation": "Rank correlation",
        "detection_auroc": "Detection AUROC",
        "clean_auroc": "AUROC when clean",
        "by_strategy": "Moved by strategy, %",
        "by_luck": "Moved by noise, %",
        "estimator_error": "Error against exact, %",
        "federations": "Federations trained",
        "models_scored": "Models scored",
        "seconds": "Seconds",
    }
    page.table(
        listing(
            table.with_columns(number_texts(table[name]) for name in COSTS),
            {"method": "Method"},
            {name: heading for name, heading in values.items() if table[name].count()},
        ),
        "Rows are in the order of their means, and those with overlapping intervals may tie. A "
        "rank correlation of 1 orders the clients as the truth does, and 0 no better than chance. "
        "Costs are of one run, and seconds include its training." + pooling_note(measures),
        "methods",
        table,
    )
    _add_steadiness_figure(page, measures)
    column = "distance" if table["distance"].count() else "by_luck"
    subject = values[column].removesuffix(", %")
    labels = {"method": "Method"}
    by_condition = measures.methods_by_condition
    add_table_by_condition(page, measures, by_condition, labels, column, subject, "methods")


def _describe_ground_truth(measures: Measures) -> str:
    """Return sentences on which shares count as the true ones, or on how to get a ground truth."""
    if measures.contributions.truth_is_retraining:
        return (
            "The ground truth is retraining: a model is trained for each group of clients, and a "
            "client is worth what it adds to them on average. That row is not ranked."
        )
    if measures.methods["distance"].count():
        return (
            "Where examples are partitioned at random, a client's share of them stands in for the "
            "ground truth, so “size” is not ranked. For the truth itself, set “valuation: "
            "{rule: [own, retrain]}”."
        )
    return "There is no ground truth here; “valuation: {rule: [own, retrain]}” would give one."


def _add_steadiness_figure(page: Page, measures: Measures) -> None:
    """Add the figure of the budget that each method moves against its cost, if any was measured."""
    table = measures.methods
    table = table.filter(pl.col("method").is_in([m.name for m in measures.main_methods]))
    cost = "seconds" if (table["seconds"] > 0).any() else "models_scored"
    table = table.filter(pl.col(cost) > 0)
    titles = {"by_strategy": "Under another strategy", "by_luck": "In a repeated run"}
    changes = {column: name for column, name in titles.items() if table[column].count()}
    if changes and len(table) > 1:
        page.figure(
            "steadiness_against_cost",
            method_figures.steadiness_against_cost(table, changes, cost),
            "Steadiness against cost; the lower left is best. Lines are 95% intervals over seeds. "
            "Paying by size or equally costs nothing and never moves, so neither is drawn.",
            data="methods",
        )


def detection(page: Page, measures: Measures) -> None:
    """Add the section on whether each method finds the clients that a scenario corrupted."""
    table = measures.detection
    if measures.planted.is_empty():
        return
    page.heading("Are the corrupted clients found?")
    page.paragraph(
        "A scenario corrupts some clients on purpose. The AUROC is the chance that one of them "
        "gets less for its size than an honest client: 1 is perfect, and paying by size scores "
        "0.5. A client may be paid little anyway, so the control is the same clients' AUROC in the "
        "clean runs with the same seeds. A method finds the corruption only as far as it beats "
        "that."
    )
    if not table["clean_auroc"].count():
        page.warning("There is no control. Add clean to “scenarios”; finished runs are reused.")
    if len(table):
        caption = "Each method's AUROC. Lines are 95% intervals over seeds." + pooling_note(
            measures, apart=("scenario",)
        )
        page.figure("detection", method_figures.detection(table), caption, data="detection")
        caption = "The same AUROCs. The CSV file has their intervals."
        page.table(_detection_layout(table), caption, "detection", table)
    values = {
        "share": "Their share, %",
        "clean_share": "When clean, %",
        "size_share": "Their size share, %",
        "detection_auroc": "AUROC",
        "clean_auroc": "When clean",
        "singled_out": "Singled out, % of runs",
    }
    labels = setting_headings(measures.planted, "Scenario") | {"strategy": "Strategy"}
    page.table(
        listing(measures.planted, labels, values),
        "What a payout gives the corrupted clients together, by rule and strategy. They are "
        "singled out when nobody is paid less for their size; duplicates, when they and their "
        "original are paid more alike than any other two. Runs in which that is so without any "
        "corruption do not count.",
        "planted",
        measures.planted,
    )


def _detection_layout(table: pl.DataFrame) -> DisplayTable:
    """Return a table of AUROCs with the methods down and the scenarios across."""

    def cell(row: Mapping[str, Any]) -> Cell:
        """Return an AUROC, with that of the clean runs as small print."""
        clean = "" if row["clean_auroc"] is None else f"clean {row['clean_auroc']:.2f}"
        return Cell(f"{row['detection_auroc']:.2f}", clean)

    cells = {(row["method"], row["scenario"]): cell(row) for row in table.to_dicts()}
    scenarios = table["scenario"].unique(maintain_order=True).to_list()
    rows = [
        [method, *(cells.get((method, scenario), "–") for scenario in scenarios)]
        for method in table["method"].unique(maintain_order=True)
    ]
    return DisplayTable([["Method", *scenarios]], rows)


def removal(page: Page, measures: Measures) -> None:
    """Add the section on how the retrained model suffers as each method's clients are removed."""
    curves = measures.removal
    if curves.is_empty():
        return
    page.heading("Does removing the best clients hurt most?")
    page.paragraph(
        "Clients leave one by one, in the order of a method's values, and the others train a new "
        "model. Under a good method the score falls fastest when the best leave first, and slowest "
        "when the worst do. The scores are those of the retrained coalitions, so a method that is "
        "itself computed from them has an advantage."
    )
    metric = measures.contributions.paying.utility
    pooled = pooling_note(measures, apart=("dataset",))
    page.data("removal", curves)
    parts = curves.partition_by("dataset", "clients")
    for number, part in enumerate(parts[:_MOST_REMOVAL_FIGURES], start=1):
        present = set(part["method"].unique()) - {"equal"}  # Its order is the random one.
        names = [method.name for method in measures.main_methods if method.name in present]
        caption = f"Removal curves on {part['dataset'][0]}. Bands are 95% intervals over seeds."
        if number == _MOST_REMOVAL_FIGURES < len(parts):
            caption += " For the other datasets, use “--where”."
        name = "removal" if number == 1 else f"removal_{number}"
        figure = method_figures.removal(part, names, metric)
        page.figure(name, figure, caption + pooled, data="removal")
    table = removal_effects(curves)
    ranked = table.sort("dataset", "best_first", descending=[False, _lower_is_better(measures)])
    rows = [
        [row["dataset"], row["method"], *(_score_gap(row, name, metric) for name in _GAPS)]
        for row in ranked.to_dicts()
    ]
    unit = "points of " if is_fraction(metric) else ""
    page.table(
        DisplayTable([["Dataset", "Method", *_GAPS.values()]], rows, labels=2),
        f"The mean gap to the random order, in {unit}{title(metric)}. The methods whose best "
        f"clients are missed most come first.{pooled}",
        "removal_effects",
        ranked,
    )


_GAPS = {"best_first": "Best removed first", "worst_first": "Worst removed first"}


def _lower_is_better(measures: Measures) -> bool:
    """Return whether a lower score is better in the metric that is paid on."""
    scales = measures.sample.stored[0].games[0].scales
    return scales[measures.contributions.paying.utility].lower_is_better


def _score_gap(row: Mapping[str, Any], column: str, metric: str) -> Cell:
    """Return a cell with a difference between two scores in ``metric``, and its interval."""
    return mean_cell({metric + end: row[column + end] for end in ("", "_low", "_high")}, metric)


def estimators(page: Page, measures: Measures) -> None:
    """Add the section on each estimator's error, and on the evaluations that it spent."""
    runs = measures.estimators
    if runs.is_empty() and not measures.settings.estimator_budgets:
        return
    page.heading("What does an estimator buy for its cost?")
    page.paragraph(
        "An estimator scores only a sample of each round's coalitions, up to its budget. Its error "
        "is the part of the money that would have to move to reach the exact Shapley shares of the "
        "same training. The relative error is the Euclidean distance between the estimated and the "
        "exact values, over the length of the exact ones."
    )
    _name_untried_budgets(page, measures)
    if runs.is_empty():
        return
    by = ["dataset", "valuation", "method", "budget"]
    table = means(runs, by, "error", "relative_error", "evaluations")
    table = table.sort("dataset", "valuation", pl.col("method") == "exact", "method", "budget")
    if table["error"].null_count():
        page.warning(
            "Some errors are unknown, since those runs have no exact values. Add a budget of 2ⁿ, "
            "for n clients, to “grid: {valuation.budget: […]}”."
        )
    if table["error"].count():
        page.figure(
            "estimators",
            method_figures.estimator_errors(table.drop_nulls("error")),
            "Each estimator's error at each budget. Lines are 95% intervals over seeds.",
            data="estimators",
        )
    labels = {"dataset": "Dataset", "valuation": "Rule", "method": "Estimator", "budget": "Budget"}
    values = {
        "evaluations": "Evaluations in a round",
        "error": "Error, %",
        "relative_error": "Relative error, %",
    }
    page.table(
        listing(table.with_columns(number_texts(table["evaluations"])), labels, values),
        "An evaluation is one different coalition's score."
        + pooling_note(measures, apart=("dataset", "valuation.method", "valuation.budget")),
        "estimators",
        table,
    )


def _name_untried_budgets(page: Page, measures: Measures) -> None:
    """Add a warning that names the estimators and budgets that were asked for, but have no row."""
    tried = set(measures.estimators["method", "budget"].unique().rows())
    untried = [
        f"{estimator} at {budget}"
        for estimator, budget in product(ESTIMATORS, measures.settings.estimator_budgets)
        if (estimator, budget) not in tried
    ]
    if untried:
        page.warning(
            f"Not tried: {', '.join(untried)}. An estimator needs exact games, and a budget that "
            "is large enough for it but does not cover every coalition."
        )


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
