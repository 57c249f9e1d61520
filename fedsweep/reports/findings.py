"""What a sweep shows, in a few plain sentences computed from it."""

from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl

from fedsweep.analysis.intervals import means
from fedsweep.analysis.measures import ORDER_CHANGE, STRATEGY_CHANGE, Measures
from fedsweep.analysis.values import ROUNDING
from fedsweep.errors import counted
from fedsweep.metrics import is_fraction, title
from fedsweep.reports.layouts import score_text

NO_REPLICATES = (
    "The noise floor was not measured, so these differences cannot be told from chance. To measure "
    "it, set “replicates: 3” in the config and run it again; finished runs are reused."
)


def percent(row: Mapping[str, Any], name: str) -> str:
    low, high = row[f"{name}_low"], row[f"{name}_high"]
    interval = "" if low is None else f" (95% interval {low:.1%} to {high:.1%})"
    return f"{row[name]:.1%}{interval}"


def findings(measures: Measures) -> list[str]:
    parts = (_stability, _truth) if measures.sample.has_truth else (_recorded,)
    return [sentence for part in (*parts, _conventions, _coverage) for sentence in part(measures)]


def _stability(measures: Measures) -> Iterator[str]:
    moves = {row["change"]: row for row in measures.moves_overall.iter_rows(named=True)}
    if row := moves.get(STRATEGY_CHANGE):
        yield (
            f"Changing the aggregation strategy moves {percent(row, 'budget_moved')} of the budget "
            f"between clients, and changes the best-paid client in {row['top_changed']:.0%} of "
            "comparisons."
        )
    else:
        yield "No two strategies have finished on the same clients, so none are compared."
    if ORDER_CHANGE not in moves:
        yield NO_REPLICATES
        return
    yield (
        f"Changing only the batch order moves {percent(moves[ORDER_CHANGE], 'budget_moved')}: "
        "that is the noise floor of a single payout."
    )
    if row:
        own = measures.effects.filter(pl.col("valuation") == pl.col("valuation").first())
        verdicts = dict(own["verdict"].value_counts().iter_rows())
        rest = {
            "identical": "identical payouts",
            "not shown": "no difference shown",
            "too few runs": "too few runs to tell",
            "not tested": "no replicates to test",
        }
        others = "; ".join(
            f"{text}: {verdicts[key]}" for key, text in rest.items() if key in verdicts
        )
        yield (
            f"Pairs of strategies that really pay differently: {verdicts.get('differ', 0)} of "
            f"{len(own)}{f' ({others})' if others else ''}."
        )
    steady = measures.remedies.drop_nulls("between_strategies")
    if len(plain := steady.filter(remedy="plain")) and len(steady) > 1:
        best = (
            steady.filter(pl.col("remedy") != "plain").sort("between_strategies").row(0, named=True)
        )
        yield (
            f"Of the remedies measured, the steadiest is “{best['remedy']}”: at a common halting "
            f"round a change of strategy moves {best['between_strategies']:.1%} of the budget, "
            f"against {plain['between_strategies'][0]:.1%} for plain payouts."
        )


def _truth(measures: Measures) -> Iterator[str]:
    table = measures.distances.join(measures.equal_payout, on=["panel", "alpha"], suffix="_equal")
    beaten = table.filter(pl.col("squared_euclidean") < pl.col("squared_euclidean_equal"))
    ranked = (
        table.group_by("strategy")
        .agg(pl.col("squared_euclidean").mean())
        .sort(pl.nth(1), "strategy")
    )
    ends = f"; {ranked[0, 0]} is nearest on average and {ranked[-1, 0]} farthest"
    yield (
        f"Shares lie nearer the clients' sizes than an equal payout would in {len(beaten):,} of "
        f"{counted(len(table), 'table cell')}{ends if len(ranked) > 1 else ''}."
    )
    metric = measures.sample.metric
    scores = means(measures.runs, ["panel", "strategy"], "score").with_columns(
        best=pl.col("score").max().over("panel")
    )
    worst = scores.sort(pl.col("score") - pl.col("best")).row(0, named=True)
    if is_fraction(metric) and worst["best"] - worst["score"] > 0.1:
        yield (
            f"{worst['strategy']} reaches only {worst['score']:.0%} {title(metric)} on "
            f"{worst['panel']}, where the best strategy reaches {worst['best']:.0%}, so its "
            "settings may explain its shares; “fedsweep tune” searches for better ones."
        )
    if len(planted := measures.planted):
        yield (
            f"Payouts expose the planted client in {planted['exposed'].sum()} of "
            f"{counted(len(planted), 'combination')} of scenario and strategy."
        )


def _recorded(measures: Measures) -> Iterator[str]:
    run, shares = measures.sample.stored[0], measures.contributions.shares[0]
    metric = measures.sample.metric
    top, last = int(shares.argmax()), measures.runs["halting_round"][0]
    yield (
        f"Over {counted(last, 'round')} and {counted(run.clients, 'client')}, {run.names[top]} "
        f"contributed most: {shares[top]:.1%}. The model ends at "
        f"{score_text(metric, run.outcomes[metric][-1])} {title(metric)}."
    )
    yield (
        "This is a recorded federation, so it has no ground truth, and its noise floor was not "
        "measured. To measure that, simulate it as a sweep with “replicates: 3”."
    )


def _conventions(measures: Measures) -> Iterator[str]:
    row = measures.sensitivity.sort("budget_moved", descending=True).row(0, named=True)
    yield (
        f"The convention that matters most is {row['option']}: choosing “{row['choice']}” moves "
        f"{row['budget_moved']:.1%} of the budget."
    )


def _coverage(measures: Measures) -> Iterator[str]:
    totals, left_out = measures.contributions.totals, measures.sample.left_out
    negative = int((totals < -ROUNDING).any(axis=1).sum())
    nothing = int((totals <= ROUNDING).all(axis=1).sum())
    sentence = f"This rests on {len(totals):,} of {counted(len(measures.scan.runs), 'run')}"
    if left_out:
        sentence += f" (left out: {'; '.join(f'{n:,} {why}' for why, n in left_out.items())})"
    if negative:
        sentence += f"; in {negative:,} of them a client's total is negative"
    if nothing:
        sentence += f"; in {nothing:,} no total is positive, so shares are equal"
    yield sentence + "."
