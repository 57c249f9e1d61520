"""What a sweep shows, in a few plain sentences computed from it."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from fedsweep.errors import counted
from fedsweep.games.shares import ROUNDING
from fedsweep.metrics import is_fraction, score_text, title
from fedsweep.sweep.analysis.conditions import by_condition, changed_by, overall
from fedsweep.sweep.analysis.intervals import means
from fedsweep.sweep.analysis.measures import STRATEGY_CHANGE, Measures
from fedsweep.sweep.report.dependence import Row, at_each_value, dependence, independence, percent
from fedsweep.sweep.report.layouts import axis_name

_REMEDIES = {
    "neutral valuation": "valuing clients by plain averaging whatever the strategy",
    "retraining": "training a model for each group of clients",
    "consensus": "averaging over strategies and repeats",
    "FedRandom": "drawing the strategy at random each round",
}
_OPTIONS = {
    "utility": "the score that is paid on",
    "empty": "what having no clients counts as",
    "weights": "how much each round counts",
    "negatives": "what becomes of a negative value",
    "round_scale": "whether each round is rescaled",
    "concept": "the rule that divides a gain",
    "halting round": "how many rounds count",
}
_VALUED = {
    "own": "round by round with its own strategy",
    "neutral": "neutrally",
    "retrain": "by retraining",
}
_VERDICTS = {
    "identical": "paying exactly alike",
    "not shown": "no difference shown",
    "too few runs": "too few runs to tell",
    "not tested": "no repeats to test",
}


def no_replicates(measures: Measures) -> str:
    how = "set “replicates: 3” in the config and run it again; finished runs are reused"
    if measures.sample.recorded:
        how = "run the federation again with record(…, append=True)"
    return (
        "The noise floor was not measured: nothing was repeated, so differences cannot be told "
        f"from luck. To measure it, {how}."
    )


def findings(measures: Measures) -> list[str]:
    """The first sentence is the study's answer, or for one federation its best-paid client."""
    parts = (_answer if measures.several else _leader, _recordings, _strategy, _luck, _pairs)
    more = (_twins, _remedy, _truth, _planted, _learning, _conventions, _coverage)
    return [sentence for part in (*parts, *more) for sentence in part(measures)]


def _answer(measures: Measures) -> Iterator[str]:
    runs, verdicts = measures.runs, measures.effects["verdict"]
    datasets = runs["dataset"].unique(maintain_order=True)
    scope = f"{measures.federations:,} sets of clients on "
    scope += " and ".join(datasets) if len(datasets) < 3 else f"{len(datasets)} datasets"
    pairs = counted(len(verdicts), "pair")
    if verdicts.is_empty():
        yield f"This sweep values {scope}, and compares no strategies."
    elif differ := (verdicts == "differ").sum():
        yield (
            f"For {scope}, contributions depend on the aggregation strategy: {differ} of "
            f"{pairs} of strategies {'differ' if differ > 1 else 'differs'} by more than luck "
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
            "are too few replicates to tell the strategy's effect from luck."
        )


def _leader(measures: Measures) -> Iterator[str]:
    runs, metric = measures.first_set, measures.sample.metric
    top, *others = measures.first_shares.sort(
        "share", descending=True, maintain_order=True
    ).to_dicts()
    name = f"client {top['name']}" if top["origin"] == "dealt" else top["name"]
    most = f"{name} has the largest share: {percent(top, 'share')}"
    if top["share_low"] is not None and any(o["share_high"] >= top["share_low"] for o in others):
        most += ", though another's interval overlaps that"
    yield (
        f"Of the federation's {counted(runs['clients'][0], 'client')}, "
        f"{most if top['share'] else 'none would be paid, for want of a gain'}. The model ends at "
        f"{score_text(metric, runs['score'].to_numpy().mean())} {title(metric)}"
        f"{', on average' * (len(runs) > 1)}."
    )


def _recordings(measures: Measures) -> Iterator[str]:
    runs = measures.runs
    if "ended" in runs.columns and (open_ := len(runs.filter(~pl.col("ended")))):
        yield f"Not ended, so still running or interrupted: {counted(open_, 'recording')}."


def _moved(measures: Measures, change: str) -> tuple[str, str] | None:
    """The budget that a change moves, and further sentences on what that depends on.

    Where an axis changes it, the mean over all settings describes none, so their range is given.
    """
    table = measures.moves_by_condition.filter(change=change)
    if (whole := overall(table)).is_empty():
        return None
    amount = f"{percent(whole.row(0, named=True), 'budget_moved')} of the budget"
    if changed_by(table, "budget_moved"):
        settings = measures.moves_by_setting.filter(
            change=change, valuation=measures.sample.valuation
        )
        each = settings["budget_moved"].to_numpy()
        amount = f"{each.min():.1%} to {each.max():.1%} of the budget, depending on the setting"
    more = dependence(table, "budget_moved") + independence(table, "budget_moved")
    others = table.filter(pl.col("axis") == "valuation")
    if len(others) > 1:
        ways = (
            f"{percent(r, 'budget_moved', False)} {_VALUED[r['value']]}" for r in others.to_dicts()
        )
        more += f" By valuation{_pooled(measures)}: {', '.join(ways)}."
    return amount, more


def _pooled(measures: Measures) -> str:
    return " over all settings" * bool(set(measures.sample.conditions) - {"valuation"})


def _valued(measures: Measures) -> str:
    several = "valuation" in measures.sample.conditions
    return f"With each client valued {_VALUED[measures.sample.valuation]}, " * several


def _strategy(measures: Measures) -> Iterator[str]:
    if moved := _moved(measures, STRATEGY_CHANGE):
        start = f"{_valued(measures)}changing the aggregation strategy moves {moved[0]}."
        yield start[0].upper() + start[1:] + moved[1]
        table = measures.moves_by_condition.filter(change=STRATEGY_CHANGE)
        yield (
            "Another strategy changes the best-paid client in "
            f"{overall(table)['top_changed'][0]:.0%} of comparisons."
            + dependence(table, "top_changed", lambda r: f"{r['top_changed']:.0%}")
        )
    elif not measures.sample.recorded:
        yield "No two different strategies have finished on the same clients, so none are compared."


def _luck(measures: Measures) -> Iterator[str]:
    if moved := _moved(measures, measures.luck):
        yield (
            f"Luck alone, with {measures.luck_means}, moves {moved[0]}: that is the noise floor of "
            f"a single payout.{moved[1]}"
        )
    else:
        yield no_replicates(measures)


def _pairs(measures: Measures) -> Iterator[str]:
    def count(row: Row) -> str:
        return f"{row['differ']} of {row['pairs']}" if row["testable"] else "too few runs"

    whole, verdict = measures.effects, pl.col("verdict")
    if whole.is_empty() or measures.luck not in measures.moves_overall["change"]:
        return
    verdicts = dict(whole["verdict"].value_counts().iter_rows())
    others = "; ".join(f"{_VERDICTS[key]}: {verdicts[key]}" for key in _VERDICTS if key in verdicts)
    table = measures.effects_by_condition.group_by("axis", "value", maintain_order=True).agg(
        differ=(verdict == "differ").sum(),
        pairs=pl.len(),
        testable=(~verdict.is_in(["too few runs", "not tested"])).any(),
    )
    uneven = table.drop_nulls("axis").filter(
        ((pl.col("differ") != verdicts.get("differ", 0)) & pl.col("testable")).any().over("axis")
    )
    if measures.several and not others and uneven.is_empty():
        return  # The first sentence has said it all.
    yield (
        "Pairs of strategies that pay differently time after time, and so not by luck: "
        f"{verdicts.get('differ', 0)} of {len(whole)}{f' ({others})' * bool(others)}."
    ) + "".join(
        f" By {axis_name(axis)}: {at_each_value(table, axis, 'differ', count)}."
        for axis in uneven["axis"].unique(maintain_order=True)
    )


def _twins(measures: Measures) -> Iterator[str]:
    pairs = measures.runs.drop_nulls("twin_of")["strategy", "twin_of"].unique(maintain_order=True)
    for twin, first in pairs.rows():
        everywhere = twin not in measures.contributions.distinct["strategy"]
        yield (
            f"{twin} is the same rule as {first}{' in some settings' * (not everywhere)}, so "
            "averages over strategies count it once."
        )


def _remedy(measures: Measures) -> Iterator[str]:
    name, table = "between_strategies", measures.remedies_by_condition
    steady = overall(table).drop_nulls(name)
    if not (len(plain := steady.filter(remedy="plain")) and len(steady) > 1):
        return
    best = steady.filter(pl.col("remedy") != "plain").sort(name).row(0, named=True)
    if best[name] >= (before := plain[name][0]) - ROUNDING:
        yield "No remedy that was tried lowers the budget that a change of strategy moves."
        return
    remedy, _, neutral = best["remedy"].partition(", ")
    how = _REMEDIES[remedy] + f", and {_REMEDIES['neutral valuation']}" * bool(neutral)
    (headline,) = measures.moves_overall.filter(change=STRATEGY_CHANGE)["budget_moved"]
    # The plain remedy leaves FedRandom out, and is measured only where every remedy was run.
    basis = " among the runs that the remedies share" * (abs(headline - before) > 5e-4)
    both = table.filter(remedy=best["remedy"]).join(
        table.filter(remedy="plain").select("axis", "value", plain=name),
        ["axis", "value"],
        maintain_order="left",
    )
    unsure = best[f"{name}_high"] is None or best[f"{name}_high"] >= before
    yield (
        f"The steadiest remedy tried is {how} (“{best['remedy']}”). With it, a change of strategy "
        f"moves {percent(best, name)} of the budget{_pooled(measures)}, instead of "
        f"{before:.1%}{basis}{', which may be chance' * unsure}."
        + dependence(both, name, lambda row: f"{row[name]:.1%} instead of {row['plain']:.1%}")
    )


def _truth(measures: Measures) -> Iterator[str]:
    if measures.contributions.by_retraining:
        yield from _beside_retraining(measures)
    elif not measures.sample.has_truth:
        yield "These clients are real and were not retrained, so there is no ground truth."
    elif not measures.distances["size_is_truth"].any():
        yield "These clients differ in more than size, so only retraining would give a true share."
    else:
        yield from _beside_sizes(measures)


def _beside_retraining(measures: Measures) -> Iterator[str]:
    concept, table = measures.contributions.paying.concept, measures.methods_by_condition
    ways = {
        "size": "by size",
        concept: "round by round",
        f"{concept}, neutral": "by neutral rounds",
    }
    for number, (method, how) in enumerate(ways.items()):
        own = table.filter(method=method).drop_nulls("distance")
        truth = "Retraining a model for each group of clients is the ground truth. " * (not number)
        for row in overall(own).to_dicts():
            yield (
                f"{truth}Paying {how} misplaces {percent(row, 'distance')} of the budget"
                f"{_pooled(measures)}.{dependence(own, 'distance')}"
            )


def _beside_sizes(measures: Measures) -> Iterator[str]:
    """Counts cells of Table II: a strategy in one setting."""
    cells = measures.distances.filter("size_is_truth", pl.col("twin_of").is_null())
    cells = cells.join(
        measures.equal_payout, on=["panel", "alpha"], suffix="_equal", maintain_order="left"
    )
    nearer = pl.col("squared_euclidean") < pl.col("squared_euclidean_equal")
    counts = {"nearer": nearer.sum(), "part": nearer.mean(), "cells": pl.len()}
    counts["sure"] = pl.col("squared_euclidean_beats_equal").sum()
    table = by_condition(measures.sample, cells, lambda part: part.select(**counts))
    whole = table.row(0, named=True)
    sure = f" ({whole['sure']:,} of them by a margin that its 95% interval confirms)"
    sure *= bool((cells["seeds"] > 1).any())
    yield (
        "Where clients differ only in size, a strategy's shares at its halting round lie nearer "
        f"the size shares than an equal payout does in {whole['nearer']:,} of "
        f"{counted(whole['cells'], 'combination')} of strategy and setting{sure}."
        + dependence(table, "part", lambda row: f"{row['nearer']} of {row['cells']}")
    )


def _planted(measures: Measures) -> Iterator[str]:
    if len(planted := measures.planted):
        yield (
            f"The client that was spoilt on purpose stands out in {planted['exposed'].sum()} of "
            f"{counted(len(planted), 'combination')} of scenario, setting and strategy."
        )


def _learning(measures: Measures) -> Iterator[str]:
    metric = measures.sample.metric
    setting, runs = (
        ["panel", "alpha", "local_epochs"],
        measures.runs.filter(valuation=measures.sample.valuation),
    )
    scores = means(runs, [*setting, "strategy"], "score").with_columns(
        best=pl.col("score").max().over(setting)
    )
    worst = scores.sort(pl.col("score") - pl.col("best")).row(0, named=True)
    if is_fraction(metric) and worst["best"] - worst["score"] > 0.1:
        varied = (
            axis for axis in setting[1:] if axis in measures.sample.conditions and worst[axis]
        )
        where = ", ".join([worst["panel"], *(f"{axis_name(a)} = {worst[a]:g}" for a in varied)])
        yield (
            f"{worst['strategy']} reaches only {worst['score']:.0%} {title(metric)} on "
            f"{where}, where the best strategy reaches {worst['best']:.0%}, so its "
            "settings may explain its shares; “fedsweep tune” searches for better ones."
        )


def _conventions(measures: Measures) -> Iterator[str]:
    """Raw shares are no payout, so they are passed over."""
    table = measures.sensitivity_by_condition.filter(pl.col("choice") != "raw")
    row = overall(table).sort("budget_moved", descending=True).row(0, named=True)
    own = table.filter(option=row["option"], choice=row["choice"])
    yield (
        f"Of the choices that need no new training, {_OPTIONS[row['option']]} matters most: "
        f"“{row['option']} = {row['choice']}” moves {row['budget_moved']:.1%} of the budget"
        f"{_pooled(measures)}."
        + dependence(own, "budget_moved", lambda row: f"{row['budget_moved']:.1%}")
    )


def _coverage(measures: Measures) -> Iterator[str]:
    found, left_out = measures.contributions, measures.sample.left_out
    by_round = (found.runs["valuation"] != "retrain").to_numpy()
    negative = (found.paid_totals < -ROUNDING) & by_round[:, None]
    if runs := int(negative.any(axis=1).sum()):
        retrained = found.retrained[negative & ~np.isnan(found.retrained)]
        ends = [f"{end:.1%}" for end in np.sort(retrained)[[0, -1]]] if len(retrained) else []
        paid = f": retraining gives those clients {' to '.join(dict.fromkeys(ends))}" * bool(ends)
        yield (
            f"In {runs:,} of {counted(by_round.sum(), 'run')} valued by rounds, some client's "
            "total is negative, and is paid as zero. Values by round are noisy and depend on the "
            f"strategy, so that does not show that its data is worthless{paid}."
        )
    sentence = f"This rests on {len(by_round):,} of {counted(len(measures.scan.runs), 'run')}"
    if left_out:
        sentence += f" (left out: {'; '.join(f'{n:,} {why}' for why, n in left_out.items())})"
    if nothing := int((found.paid_totals <= ROUNDING).all(axis=1).sum()):
        sentence += f"; in {nothing:,} no total is positive, so averages take their shares as equal"
    yield sentence + "."
    yield from filter(None, [found.cancelling()])
