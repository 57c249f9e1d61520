"""This module states what a sweep shows, in a few plain sentences that it computes."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from fedsweep.errors import counted
from fedsweep.games.direction import DIRECTION
from fedsweep.games.shares import ROUNDING
from fedsweep.metrics import is_fraction, score_text, title
from fedsweep.sweep.analysis.conditions import by_condition, influential_axes, overall
from fedsweep.sweep.analysis.intervals import means
from fedsweep.sweep.analysis.measures import STRATEGY_CHANGE, Measures
from fedsweep.sweep.analysis.remedies import REMEDY_NAMES
from fedsweep.sweep.report.dependence import (
    Row,
    describe_dependence,
    describe_independence,
    percent_with_interval,
    result_at_each_value,
)
from fedsweep.sweep.report.direction import overlap_warning, strategy_effect_removed
from fedsweep.sweep.report.footnotes import paper_convention_remark, two_conventions
from fedsweep.sweep.report.headlines import best_methods, detection_by_method, outlying_strategy
from fedsweep.sweep.report.layouts import axis_name

# These tables give the words for the names of remedies, conventions, valuation rules and verdicts.
_REMEDY_PHRASES = {
    "neutral valuation": "valuing clients by plain averaging whatever the strategy",
    "direction rule": "valuing clients by the direction of their updates",
    "retraining": "training a model for each group of clients",
    "consensus": "averaging over strategies and repeats",
    "FedRandom": "drawing the strategy at random each round",
}
_OPTION_PHRASES = {
    "utility": "the score that is paid on",
    "empty": "what having no clients counts as",
    "weights": "how much each round counts",
    "negatives": "what becomes of a negative value",
    "round_scale": "whether each round is rescaled",
    "concept": "the rule that divides a gain",
    "halting round": "how many rounds count",
}
_VALUATION_PHRASES = {
    "own": "round by round with the run's own strategy",
    "neutral": "round by round with FedAvg",
    "direction": "by the direction rule",
    "retrain": "by retraining",
}
_VERDICT_PHRASES = {
    "identical": "paying exactly alike",
    "not shown": "no difference shown",
    "too few runs": "too few runs to tell",
    "not tested": "no repeats to test",
}


def no_replicates_warning(measures: Measures) -> str:
    """Return a warning that run-to-run variation was not measured, and how to measure it."""
    how = "set “replicates: 3” in the config and run it again; finished runs are reused"
    if measures.sample.recorded:
        how = "run the federation again with record(…, append=True)"
    return (
        "The noise floor was not measured: nothing was repeated, so differences cannot be told "
        f"from noise. To measure it, {how}."
    )


def findings(measures: Measures) -> list[str]:
    """Return a sweep's findings, each of a sentence or a few.

    The first says whether contributions depend on the strategy or, if there is only one federation,
    which client is paid most.
    """
    opening = _main_answer if measures.has_several_federations else _best_paid_client
    topics = (
        opening,
        _unfinished_recordings,
        two_conventions,
        _effect_of_strategy,
        outlying_strategy,
        best_methods,
        detection_by_method,
        strategy_effect_removed,
        overlap_warning,
        _effect_of_noise,
        _differing_pairs,
        _equivalent_strategies,
        _steadiest_remedy,
        _distance_to_truth,
        _final_scores,
        _weak_strategy,
        _most_influential_convention,
        _negative_totals,
        _runs_used,
    )
    return [finding for topic in topics for finding in topic(measures)]


def _main_answer(measures: Measures) -> Iterator[str]:
    """Yield a sentence on whether the clients' contributions depend on the strategy."""
    verdicts = measures.effects["verdict"]
    datasets = measures.runs["dataset"].unique(maintain_order=True)
    scope = f"{measures.federations:,} sets of clients on "
    scope += " and ".join(datasets) if len(datasets) < 3 else f"{len(datasets)} datasets"
    pairs = counted(len(verdicts), "pair")
    differ = (verdicts == "differ").sum()
    if verdicts.is_empty():
        yield f"This sweep values {scope}, and compares no strategies."
    elif differ:
        yield (
            f"For {scope}, contributions depend on the aggregation strategy: {differ} of "
            f"{pairs} of strategies {'differ' if differ > 1 else 'differs'} by more than noise "
            "explains."
        )
    elif (verdicts == "identical").all():
        yield f"For {scope}, every strategy gives the clients exactly the same contributions."
    elif "not shown" in verdicts:
        yield (
            f"For {scope}, no two strategies were shown to give clients different contributions. "
            "That does not show that they give the same."
        )
    else:
        yield (
            f"For {scope}, contributions differ between runs with different strategies, but there "
            "are too few replicates to tell the strategy's effect from noise."
        )


def _best_paid_client(measures: Measures) -> Iterator[str]:
    """Yield sentences on the first federation's largest share, and on its model's final score."""
    runs = measures.first_set
    metric = measures.sample.metric
    ranked = measures.first_shares.sort("share", descending=True, maintain_order=True)
    top, *others = ranked.to_dicts()
    name = f"client {top['name']}" if top["origin"] == "dealt" else top["name"]
    outcome = f"{name} has the largest share: {percent_with_interval(top, 'share')}"
    low = top["share_low"]
    if low is not None and any(other["share_high"] >= low for other in others):
        outcome += ", though another's interval overlaps that"
    if not top["share"]:
        outcome = "none would be paid, for want of a gain"
    score = score_text(metric, runs["score"].to_numpy().mean())
    averaged = ", on average" if len(runs) > 1 else ""
    yield (
        f"Of the federation's {counted(runs['clients'][0], 'client')}, {outcome}. The model ends "
        f"at {score} {title(metric)}{averaged}."
    )


def _unfinished_recordings(measures: Measures) -> Iterator[str]:
    """Yield a sentence that counts the recorded federations that have not ended, if any."""
    if "ended" not in measures.runs.columns:
        return
    unfinished = len(measures.runs.filter(~pl.col("ended")))
    if unfinished:
        yield f"Not ended, so still running or interrupted: {counted(unfinished, 'recording')}."


def _describe_budget_moved(measures: Measures, change: str) -> tuple[str, str] | None:
    """Return two texts on how much of the budget changes hands between two kinds of run.

    ``change`` is "another strategy" to compare runs that differ in strategy, or
    ``measures.noise_label`` to compare repeats that differ only by chance. If the sweep has no such
    pair of runs, the result is None.

    The first text is the amount, such as "5.0% (95% interval 4.0% to 6.0%) of the budget". The
    second, which may be empty, says how the amount varies with the sweep's settings, such as " By
    α: 8.0% at 1, 2.0% at 10."
    """
    table = measures.moves_by_condition.filter(change=change)
    whole = overall(table)
    if whole.is_empty():
        return None
    amount = f"{percent_with_interval(whole.row(0, named=True), 'budget_moved')} of the budget"
    if influential_axes(table, "budget_moved"):
        # The mean over all settings then describes none of them, so their range is given.
        settings = measures.moves_by_setting.filter(
            change=change, valuation=measures.sample.valuation
        )
        moved = settings["budget_moved"].to_numpy()
        amount = f"{moved.min():.1%} to {moved.max():.1%} of the budget, depending on the setting"
    details = describe_dependence(table, "budget_moved")
    details += describe_independence(table, "budget_moved")
    by_valuation = table.filter(pl.col("axis") == "valuation")
    if len(by_valuation) > 1:
        phrases = []
        for row in by_valuation.to_dicts():
            percent = percent_with_interval(row, "budget_moved", label_interval=False)
            phrases.append(f"{percent} when valued {_VALUATION_PHRASES[row['value']]}")
        details += f" The mean{_over_all_settings(measures)} is {', and '.join(phrases)}."
    return amount, details


def _over_all_settings(measures: Measures) -> str:
    """Return the words " over all settings" if the sweep varies a setting, or else "".

    They are appended to a sentence whose figure is averaged over settings such as the dataset or
    the number of local epochs.
    """
    varied = set(measures.sample.conditions) - {"valuation"}
    return " over all settings" if varied else ""


def _effect_of_strategy(measures: Measures) -> Iterator[str]:
    """Yield sentences on how a change of aggregation strategy changes the payout.

    They say what fraction of the budget changes hands, and how often another client is paid most.
    """
    described = _describe_budget_moved(measures, STRATEGY_CHANGE)
    if described is None:
        if not measures.sample.recorded:
            yield (
                "No two different strategies have finished on the same clients, so none are "
                "compared."
            )
        return
    amount, details = described
    if "valuation" in measures.sample.conditions:
        valued = _VALUATION_PHRASES[measures.sample.valuation]
        subject = f"With each client valued {valued}, changing the aggregation strategy"
    else:
        subject = "Changing the aggregation strategy"
    yield f"{subject} moves {amount}.{details}"
    table = measures.moves_by_condition.filter(change=STRATEGY_CHANGE)
    details = describe_dependence(table, "top_changed", lambda row: f"{row['top_changed']:.0%}")
    yield (
        "Another strategy changes the best-paid client in "
        f"{overall(table)['top_changed'][0]:.0%} of comparisons.{details}"
    )


def _effect_of_noise(measures: Measures) -> Iterator[str]:
    """Yield the report's sentences on how much payouts differ between repeats of a run.

    They give the percentage of the budget that changes hands by chance alone. If no run was
    repeated, a warning that says how to measure this is yielded instead.
    """
    described = _describe_budget_moved(measures, measures.noise_label)
    if described is None:
        yield no_replicates_warning(measures)
        return
    amount, details = described
    yield (
        f"Run-to-run variation, from {measures.noise_sources}, moves {amount}: that is the noise "
        f"floor of a single payout.{details}"
    )


def _differing_pairs(measures: Measures) -> Iterator[str]:
    """Yield the report's sentences on how many pairs of strategies pay clients differently.

    They give a count of significant differences such as "2 of 6", and repeat it for each value of
    any setting that changes it. Nothing is yielded if there are no pairs or no repeated runs, or if
    the report's first finding has said it all.
    """
    effects = measures.effects
    if effects.is_empty() or measures.noise_label not in measures.moves_overall["change"]:
        return
    counts = dict(effects["verdict"].value_counts().iter_rows())
    differing = counts.get("differ", 0)
    other_verdicts = "; ".join(
        f"{phrase}: {counts[name]}" for name, phrase in _VERDICT_PHRASES.items() if name in counts
    )
    verdict = pl.col("verdict")
    table = measures.effects_by_condition.group_by("axis", "value", maintain_order=True).agg(
        differ=(verdict == "differ").sum(),
        pairs=pl.len(),
        testable=(~verdict.is_in(["too few runs", "not tested"])).any(),
    )
    unlike_the_whole = (pl.col("differ") != differing) & pl.col("testable")
    uneven = table.drop_nulls("axis").filter(unlike_the_whole.any().over("axis"))
    if measures.has_several_federations and not other_verdicts and uneven.is_empty():
        return  # The first finding has said it all.
    aside = f" ({other_verdicts})" if other_verdicts else ""
    text = (
        "Pairs of strategies that pay differently time after time, and so not by chance: "
        f"{differing} of {len(effects)}{aside}."
    )
    for axis in uneven["axis"].unique(maintain_order=True):
        results = result_at_each_value(table, axis, "differ", _count_of_differing_pairs)
        text += f" By {axis_name(axis)}: {results}."
    if not uneven.is_empty():
        text += " Each of those counts rests on fewer runs, which can hide a difference."
    yield text


def _count_of_differing_pairs(row: Row) -> str:
    """Return how many pairs of strategies pay differently, as a phrase such as "2 of 6".

    The numbers are ``row["differ"]`` and ``row["pairs"]``. If ``row["testable"]`` is false, the
    phrase is "too few runs".
    """
    return f"{row['differ']} of {row['pairs']}" if row["testable"] else "too few runs"


def _equivalent_strategies(measures: Measures) -> Iterator[str]:
    """Yield a sentence for each strategy that is equivalent to an earlier one."""
    pairs = measures.runs.drop_nulls("twin_of")["strategy", "twin_of"].unique(maintain_order=True)
    for strategy, earlier in pairs.rows():
        sometimes_distinct = strategy in measures.contributions.distinct_runs["strategy"]
        where = " in some settings" if sometimes_distinct else ""
        yield (
            f"{strategy} is the same rule as {earlier}{where}, so averages over strategies count "
            "it once."
        )


def _steadiest_remedy(measures: Measures) -> Iterator[str]:
    """Yield which remedy most lowers the budget that a change of strategy moves, if any was run.

    A remedy is a way to make payouts steadier, such as averaging over strategies or retraining. The
    budget moved is the fraction of the money that must change hands to turn one payout into
    another. The finding is a sentence or a few for the report.
    """
    column = "between_strategies"
    table = measures.remedies_by_condition
    measured = overall(table).drop_nulls(column)
    plain = measured.filter(remedy="plain")
    if plain.is_empty() or len(measured) < 2:
        return
    best = measured.filter(pl.col("remedy") != "plain").sort(column).row(0, named=True)
    plain_moved = plain[column][0]
    if best[column] >= plain_moved - ROUNDING:
        yield "No remedy that was tried lowers the budget that a change of strategy moves."
        return
    remedy, _, rule = best["remedy"].partition(", ")
    how = _REMEDY_PHRASES[remedy]
    if rule:
        how += f", and {_REMEDY_PHRASES[REMEDY_NAMES[rule]]}"

    caveats = ""
    # The plain remedy leaves FedRandom out, and is measured only where every remedy was run.
    (moved_in_all_runs,) = measures.moves_overall.filter(change=STRATEGY_CHANGE)["budget_moved"]
    if abs(moved_in_all_runs - plain_moved) > 5e-4:
        caveats += " among the runs that the remedies share"
    high = best[f"{column}_high"]
    if high is None or high >= plain_moved:
        caveats += ", which may be chance"

    beside_plain = table.filter(remedy=best["remedy"]).join(
        table.filter(remedy="plain").select("axis", "value", plain=column),
        ["axis", "value"],
        maintain_order="left",
    )
    details = describe_dependence(
        beside_plain, column, lambda row: f"{row[column]:.1%} instead of {row['plain']:.1%}"
    )
    yield (
        f"The steadiest remedy tried is {how} (“{best['remedy']}”). With it, a change of strategy "
        f"moves {percent_with_interval(best, column)} of the budget{_over_all_settings(measures)}, "
        f"instead of {plain_moved:.1%}{caveats}.{details}"
    )


def _distance_to_truth(measures: Measures) -> Iterator[str]:
    """Yield the report's sentences on how far the clients' shares lie from the true ones.

    The true shares come from retraining a model for each coalition, if that was run. Otherwise they
    are the clients' fractions of the examples, provided that the clients differ only in size.
    Failing both, one sentence says why there is no ground truth.
    """
    if measures.contributions.truth_is_retraining:
        yield from _distance_to_retraining(measures)
    elif not measures.sample.has_partitioned_clients:
        yield "These clients are real and were not retrained, so there is no ground truth."
    elif not measures.distances["size_is_truth"].any():
        yield "These clients differ in more than size, so only retraining would give a true share."
    else:
        yield from _distance_to_sizes(measures)


def _distance_to_retraining(measures: Measures) -> Iterator[str]:
    """Yield sentences on how far cheaper payouts lie from the one that retraining gives.

    Retraining trains a model for each coalition, and is the ground truth. The cheaper ways pay by
    the clients' numbers of examples, or by their values in each round. Each sentence gives the
    fraction of the budget that goes to the wrong clients.
    """
    concept = measures.contributions.paying.concept
    phrases = {
        "size": "by size",
        concept: "round by round",
        f"{concept}, neutral": "by neutral rounds",
        DIRECTION: "by the direction rule",
    }
    introduction = "Retraining a model for each group of clients is the ground truth. "
    for method, how in phrases.items():
        table = measures.methods_by_condition.filter(method=method).drop_nulls("distance")
        for row in overall(table).to_dicts():
            yield (
                f"{introduction}Paying {how} misplaces {percent_with_interval(row, 'distance')} of "
                f"the budget{_over_all_settings(measures)}.{describe_dependence(table, 'distance')}"
            )
        introduction = ""  # Only the first method's finding has it.


def _distance_to_sizes(measures: Measures) -> Iterator[str]:
    """Yield how often a strategy's shares lie nearer the size shares than an equal payout does.

    A size share is a client's fraction of all the training examples. The finding is a sentence or a
    few for the report.
    """
    # Each row is a cell of Table II, which is one strategy in one setting.
    cells = measures.distances.filter("size_is_truth", pl.col("twin_of").is_null())
    cells = cells.join(
        measures.equal_payout, on=["panel", "alpha"], suffix="_equal", maintain_order="left"
    )
    nearer = pl.col("squared_euclidean") < pl.col("squared_euclidean_equal")
    counts = {
        "nearer": nearer.sum(),
        "fraction": nearer.mean(),
        "cells": pl.len(),
        "significant": pl.col("squared_euclidean_beats_equal").sum(),
    }
    table = by_condition(measures.sample, cells, lambda part: part.select(**counts))
    whole = table.row(0, named=True)
    aside = ""
    if (cells["seeds"] > 1).any():
        aside = f" ({whole['significant']:,} of them by a margin that its 95% interval confirms)"
    details = describe_dependence(
        table, "fraction", lambda row: f"{row['nearer']} of {row['cells']}"
    )
    yield (
        "Where clients differ only in size, a strategy's shares at its halting round lie nearer "
        f"the size shares than an equal payout does in {whole['nearer']:,} of "
        f"{counted(whole['cells'], 'combination')} of strategy and setting{aside}.{details}"
        + paper_convention_remark(measures)
    )


def _final_scores(measures: Measures) -> Iterator[str]:
    """Yield a sentence for each dataset on its models' final score, and its range by strategy."""
    if not measures.has_several_federations:
        return  # The first finding has given the score.
    metric = measures.sample.metric
    runs = measures.contributions.distinct_runs.filter(valuation=measures.sample.valuation)
    sentences = []
    for scores in means(runs, ["dataset", "strategy"], "score").partition_by("dataset"):
        lowest, highest = scores.sort("score", maintain_order=True)[[0, -1]].to_dicts()
        low, high = (score_text(metric, row["score"]) for row in (lowest, highest))
        subject = f"On {lowest['dataset']}, the final models' mean {title(metric)}"
        if low == high:
            sentences.append(f"{subject} is {low}.")
        else:
            sentences.append(
                f"{subject} ranges from {low} under {lowest['strategy']} to {high} under "
                f"{highest['strategy']}."
            )
    yield " ".join(sentences)


def _weak_strategy(measures: Measures) -> Iterator[str]:
    """Yield a warning if one strategy's final model is much worse than the best strategy's.

    That means more than ten percentage points worse, on a metric between 0 and 1 such as accuracy.
    """
    sample = measures.sample
    setting = ["panel", "alpha", "local_epochs"]
    runs = measures.runs.filter(valuation=sample.valuation)
    scores = means(runs, [*setting, "strategy"], "score").with_columns(
        best=pl.col("score").max().over(setting)
    )
    worst = scores.sort(pl.col("score") - pl.col("best")).row(0, named=True)
    if is_fraction(sample.metric) and worst["best"] - worst["score"] > 0.1:
        where = worst["panel"]
        for axis in ("alpha", "local_epochs"):
            if axis in sample.conditions and worst[axis]:
                where += f", {axis_name(axis)} = {worst[axis]:g}"
        yield (
            f"{worst['strategy']} reaches only {worst['score']:.0%} {title(sample.metric)} on "
            f"{where}, where the best strategy reaches {worst['best']:.0%}, so its "
            "settings may explain its shares; “fedsweep tune” searches for better ones."
        )


def _most_influential_convention(measures: Measures) -> Iterator[str]:
    """Yield the report's sentences on the option whose change alters the shares most.

    The options are those that turn coalitions' scores into shares, such as the metric, the rounds'
    weights and the solution concept. The text names the change, such as “weights = uniform”, and
    the percentage of the budget that it gives to other clients.
    """
    if measures.sample.valuation == DIRECTION:
        return
    # Unclipped shares are no payout, so they are passed over.
    table = measures.sensitivity_by_condition.filter(pl.col("choice") != "raw")
    largest = overall(table).sort("budget_moved", descending=True).row(0, named=True)
    option = largest["option"]
    choice = largest["choice"]
    details = describe_dependence(
        table.filter(option=option, choice=choice),
        "budget_moved",
        lambda row: f"{row['budget_moved']:.1%}",
    )
    yield (
        f"Of the choices that need no new training, {_OPTION_PHRASES[option]} matters most: "
        f"“{option} = {choice}” moves {largest['budget_moved']:.1%} of the budget"
        f"{_over_all_settings(measures)}.{details}{paper_convention_remark(measures)}"
    )


def _negative_totals(measures: Measures) -> Iterator[str]:
    """Yield the report's sentences on clients whose value over all rounds is negative.

    They say in how many runs there is such a client, which is paid nothing. If a model was also
    retrained for each coalition, they add the shares that those clients get that way. Nothing is
    yielded if there are no such clients.
    """
    contributions = measures.contributions
    valued_by_round = (~contributions.runs["valuation"].is_in(["retrain", DIRECTION])).to_numpy()
    negative = (contributions.paid_totals < -ROUNDING) & valued_by_round[:, None]
    affected = int(negative.any(axis=1).sum())
    if not affected:
        return
    retrained = contributions.retrained[negative & ~np.isnan(contributions.retrained)]
    comparison = ""
    if len(retrained):
        least = f"{retrained.min():.1%}"
        most = f"{retrained.max():.1%}"
        shares = least if least == most else f"{least} to {most}"
        comparison = f": retraining gives those clients {shares}"
    yield (
        f"In {affected:,} of {counted(valued_by_round.sum(), 'run')} valued by rounds, some "
        "client's total is negative, and is paid as zero. Values by round are noisy and depend on "
        f"the strategy, so that does not show that its data is worthless{comparison}."
    )


def _runs_used(measures: Measures) -> Iterator[str]:
    """Yield a sentence such as "This rests on 28 of 30 runs (left out: 2 failed)."

    It also counts the runs in which no client has a positive value. A warning follows if some run's
    positive and negative values nearly cancel, which makes its shares unstable.
    """
    contributions = measures.contributions
    left_out = measures.sample.left_out
    sentence = f"This rests on {len(measures.runs):,} of {counted(len(measures.scan.runs), 'run')}"
    if left_out:
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in left_out.items())
        sentence += f" (left out: {reasons})"
    no_gain = int((contributions.paid_totals <= ROUNDING).all(axis=1).sum())
    if no_gain:
        sentence += f"; in {no_gain:,} no total is positive, so averages take their shares as equal"
    yield sentence + "."
    warning = contributions.cancellation_warning()
    if warning:
        yield warning
