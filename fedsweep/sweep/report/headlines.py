"""This module names the strategy that stands apart, and the valuation methods that did best."""

from collections.abc import Iterator

import polars as pl

from fedsweep.games.shares import ROUNDING
from fedsweep.sweep.analysis.intervals import means
from fedsweep.sweep.analysis.measures import STRATEGY_CHANGE, Measures
from fedsweep.sweep.report.dependence import percent_with_interval

_MOST_NAMED = 8
"""The finding on corrupted clients names at most this many methods."""


def outlying_strategy(measures: Measures) -> Iterator[str]:
    """Yield which strategy's payouts lie farthest from the others', if there are three or more."""
    rule = measures.sample.valuation
    pairs = measures.moves.filter(change=STRATEGY_CHANGE, valuation=rule)
    both_sides = measures.moves_by_strategy.filter(change=STRATEGY_CHANGE, valuation=rule)
    if both_sides["strategy"].n_unique() < 3:
        return
    ranked = means(both_sides, ["strategy"], "budget_moved")
    first, second = ranked.sort("budget_moved", descending=True).head(2).to_dicts()
    name = first["strategy"]
    others = pairs.filter(pl.col("strategy") != name, pl.col("strategy_b") != name)
    if first["budget_moved"] <= ROUNDING or others.is_empty():
        return
    under_rule = f" under the rule {rule}" if "valuation" in measures.sample.conditions else ""
    text = (
        f"The outlier{under_rule} is {name}: a change between it and another strategy moves "
        f"{percent_with_interval(first, 'budget_moved')} of the budget, and one among the others "
        f"{others['budget_moved'].to_numpy().mean():.1%}."
    )
    if (second["budget_moved_high"] or second["budget_moved"]) >= first["budget_moved"]:
        text += f" {second['strategy']} may lie as far out, at {second['budget_moved']:.1%}."
    yield text


def best_methods(measures: Measures) -> Iterator[str]:
    """Yield which valuation method lies nearest the ground truth, and which is the steadiest."""
    table = measures.methods
    main = table.filter(pl.col("method").is_in([method.name for method in measures.main_methods]))
    truth = "retraining" if measures.contributions.truth_is_retraining else "the size shares"
    # The retrained games are the truth itself, so no concept that solves them is a rival.
    rivals = main.filter(~pl.col("method").str.contains(", retrained", literal=True))
    sentences = []
    if rivals["distance"].count() > 1:
        nearest = _least_two(rivals, "distance")
        apart = "Retraining apart, the" if len(rivals) < len(main) else "The"
        sentences.append(
            f"{apart} method that did best, by its distance from {truth}, is {nearest}"
        )
    trained = rivals.filter(pl.col("federations") > 0)
    for column, change in (("by_strategy", "another strategy"), ("by_luck", "a repeated run")):
        if trained[column].count() > 1:
            steadiest = _least_two(trained, column)
            sentences.append(
                f"Of the methods that train once, the steadiest under {change} is {steadiest}"
            )
            break
    if sentences:
        yield " ".join(sentences)


def _least_two(methods: pl.DataFrame, column: str) -> str:
    """Return the end of a sentence on the two methods with the least of the budget in a column."""
    ranked = methods.drop_nulls(column).sort(column, maintain_order=True)
    first, second = ranked.head(2).to_dicts()
    verb = "misplaces" if column == "distance" else "moves"
    is_clear = first[f"{column}_high"] is not None and first[f"{column}_high"] < second[column]
    return (
        f"“{first['method']}”, which {verb} {percent_with_interval(first, column)} of the budget; "
        f"“{second['method']}” follows with {second[column]:.1%}"
        f"{'' if is_clear else ', which may be a tie'}."
    )


def detection_by_method(measures: Measures) -> Iterator[str]:
    """Yield how well the best method, each rule and each measure find the corrupted clients."""
    names = [method.name for method in measures.main_methods if not method.is_free]
    table = measures.methods.filter(pl.col("method").is_in(names)).drop_nulls("detection_auroc")
    if table.is_empty():
        return
    best, *others = table.sort("detection_auroc", descending=True, maintain_order=True).to_dicts()
    by_payout = (measures.contributions.paying.concept, "direction")
    measured = {name for run in measures.sample.stored for name in run.measures}
    rules = [row for row in others if row["method"].partition(", ")[0] in (*by_payout, *measured)]
    results = []
    for row in [best, *rules][:_MOST_NAMED]:
        clean = "" if row["clean_auroc"] is None else f" ({row['clean_auroc']:.2f} when clean)"
        results.append(f"“{row['method']}” {row['detection_auroc']:.2f}{clean}")
    text = (
        f"The corrupted clients are found best by “{best['method']}”. The AUROC, where 1 is "
        f"perfect and 0.5 is chance, is: {'; '.join(results)}."
    )
    if best["clean_auroc"] is None:
        text += " There is no control; add clean to “scenarios” for one."
    yield text
