"""This module compares plain payouts with remedies that should make them steadier.

The remedies are consensus, which averages over strategies and replicates; FedRandom; neutral
valuation; the direction rule; and retraining.

An average is compared only with another that shares no run with it; otherwise it would look steady
merely for being compared with itself. So a consensus is measured on halves of what was run, and the
full one moves less than is shown.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np
import polars as pl

from fedsweep.builtin_strategies import draws_other_strategies
from fedsweep.games.money import budget_moved
from fedsweep.seeds import generator
from fedsweep.sweep.analysis.conditions import means_by_condition
from fedsweep.sweep.analysis.contributions import Contributions

MEASURES = ("between_replicates", "between_strategies", "distance", "score", "federations")
REMEDY_NAMES = {
    "own": "plain",
    "neutral": "neutral valuation",
    "direction": "direction rule",
    "retrain": "retraining",
}
"""For each valuation rule, the name of the remedy that pays by a single run of it."""
# These are the first two axes of an array that is strategies × replicates × clients.
_STRATEGY_AXIS = 0
_REPLICATE_AXIS = 1


def remedies(contributions: Contributions) -> pl.DataFrame:
    """Return a table that compares the ways to make payouts steadier from run to run.

    A row is one ``remedy``, such as "plain" (none), "consensus" (averaging over strategies and
    repeats) or "retraining" (a model for each coalition). ``between_replicates`` and
    ``between_strategies`` are the fractions of the budget that change hands in a repeat and under
    another strategy. ``distance`` is the squared distance to the true shares, and ``federations``
    is how many must be trained for one payout. A column named after the metric has the final score.

    The other remedies are "FedRandom" (drawing a strategy each round) and "neutral valuation"
    (building coalitions' models by plain averaging). Where a remedy was run for only some sets of
    clients, all are compared on those. The rows are given for the whole sweep, and again for each
    value of each varied setting, which the columns ``axis`` and ``value`` name.
    """
    sample = contributions.sample
    keys = [axis for axis in sample.axes.trial if axis != "valuation"]
    trials = contributions.distinct_runs.group_by(*keys, maintain_order=True).agg(
        pl.struct("valuation", "algorithm", "strategy", "replicate", "index", "score").alias("runs")
    )
    rows_by_trial = [list(_judge_trial(runs, contributions)) for runs in trials["runs"].to_list()]
    most_remedies = max(map(len, rows_by_trial), default=0)
    rows = []
    for position, trial_rows in enumerate(rows_by_trial):
        if len(trial_rows) == most_remedies:
            rows += [{"position": position, **row} for row in trial_rows]
    schema = {"position": pl.Int64, "remedy": pl.String, **dict.fromkeys(MEASURES, pl.Float64)}
    frame = pl.DataFrame(rows, schema)
    frame = frame.hstack(trials.drop("runs")[frame["position"]]).with_columns(most_of_distance=2.0)
    table = means_by_condition(sample, frame.fill_nan(None), ["remedy"], *MEASURES)
    return sample.with_metric_name(table)


def _judge_trial(
    runs: list[dict[str, Any]], contributions: Contributions
) -> Iterator[dict[str, Any]]:
    """Yield a dict of results for each way of steadying payouts that some runs allow.

    ``runs`` are on the same clients, and each has a "valuation", "algorithm", "strategy",
    "replicate", final "score" and "index" into ``contributions``, which holds the shares.

    A result has the "remedy" (such as "plain", "consensus" or "retraining"), the fractions of the
    budget that change hands "between_strategies" and "between_replicates", the squared "distance"
    to the true shares, the mean "score", and the "federations" trained per payout.
    """
    families: dict[tuple[int, bool], list[dict[str, Any]]] = defaultdict(list)
    for run in runs:
        draws_strategies = (
            draws_other_strategies(run["algorithm"]) and run["valuation"] != "retrain"
        )
        rule_order = list(REMEDY_NAMES).index(run["valuation"])
        families[rule_order, draws_strategies].append(run)
    for (_, draws_strategies), family in sorted(families.items()):
        grid = _run_grid(family)
        valuation = family[0]["valuation"]
        score = np.mean([run["score"] for run in family])
        if not draws_strategies:
            yield _judge_remedy(REMEDY_NAMES[valuation], contributions, grid, (), score)
        if valuation == "retrain":
            continue
        # An average of other strategies in each replicate would differ for that reason alone. So
        # averages use only the replicates that every strategy has.
        complete = grid[:, (grid >= 0).all(axis=0)]
        suffix = "" if valuation == "own" else f", {valuation}"
        if draws_strategies and complete.size > 0:
            yield _judge_remedy(
                f"FedRandom{suffix}", contributions, complete, (_REPLICATE_AXIS,), score
            )
        elif not draws_strategies and complete.size > 1:
            both_axes = (_STRATEGY_AXIS, _REPLICATE_AXIS)
            yield _judge_remedy(f"consensus{suffix}", contributions, complete, both_axes, score)


def _run_grid(runs: list[dict[str, Any]]) -> np.ndarray:
    """Arrange runs in an integer array with a row per strategy and a column per repeat.

    Each run is a dict with a "strategy", a "replicate" (the number of the repeat) and an "index".
    An entry of the array is that index, or −1 where there is no such run.
    """
    _, rows = np.unique_inverse([run["strategy"] for run in runs])
    _, columns = np.unique_inverse([run["replicate"] for run in runs])
    grid = np.full((rows.max() + 1, columns.max() + 1), -1)
    grid[rows, columns] = [run["index"] for run in runs]
    return grid


def _judge_remedy(
    remedy: str,
    contributions: Contributions,
    grid: np.ndarray,
    averaged: tuple[int, ...],
    score: Any,
) -> dict[str, Any]:
    """Return a dict of how well one way of steadying payouts does on one set of clients.

    ``remedy`` is its name, such as "consensus". ``grid`` (strategies × repeats) has the indices in
    ``contributions`` of the runs to use, with −1 for a missing run. One payout averages the shares
    over the axes of ``grid`` in ``averaged``. ``score`` is the final models' mean score.

    Besides "remedy" and "score", the dict has the fractions of the budget that change hands
    "between_strategies" and "between_replicates", the squared "distance" to the true shares, and
    the "federations" trained per payout.
    """
    shares = np.where(grid[..., None] >= 0, contributions.paid[grid], np.nan)
    gaps = (shares - contributions.truth[grid]).mean(averaged)
    run = contributions.sample.stored[grid.max()]
    federations_per_run = run.models_scored if run.retrained else 1
    runs_per_payout = np.prod([shares.shape[axis] for axis in averaged])
    return {
        "remedy": remedy,
        "between_strategies": _mean_budget_moved(shares, _STRATEGY_AXIS, averaged),
        "between_replicates": _mean_budget_moved(shares, _REPLICATE_AXIS, averaged),
        "distance": _mean_without_nan(np.square(gaps).sum(-1)),
        "score": score,
        "federations": float(federations_per_run * runs_per_payout),
    }


def _mean_without_nan(values: np.ndarray) -> float | None:
    """Return the mean of the values that are not NaN, or None if there are none."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else None


def _mean_budget_moved(shares: np.ndarray, axis: int, averaged: tuple[int, ...]) -> float | None:
    """Return the mean budget moved between two payouts that differ along ``axis``, or None.

    ``shares`` is strategies × replicates × clients. If a payout averages over ``axis`` itself, the
    two payouts are the means of two halves of that axis.

    The budget moved is the fraction of the money that must change hands to turn one payout into
    another. ``averaged`` lists the axes of ``shares`` over which one payout averages.
    """
    other_axis = 1 - axis
    if other_axis in averaged:
        shares = shares.mean(other_axis, keepdims=True)
    shares = np.moveaxis(shares, axis, 0)
    count = len(shares)
    if count < 2:
        return None
    if axis not in averaged:
        first, second = np.triu_indices(count, 1)
        return _mean_without_nan(budget_moved(shares[first], shares[second]))
    first_halves, second_halves = np.tensordot(_halving_weights(count), shares, 1)
    return float(budget_moved(first_halves, second_halves).mean())


@cache
def _halving_weights(count: int) -> np.ndarray:
    """Return weights (2 × splits × count) that average each half, for splits of ``count`` items.

    Up to 8 items are split in every possible way, and more in 70 random ways.
    """
    if count <= 8:
        chosen = [list(half) for half in combinations(range(count), count // 2)]
    else:
        rng = generator("halvings", count)
        chosen = [rng.permutation(count)[: count // 2].tolist() for _ in range(70)]
    in_first_half = np.array([np.isin(np.arange(count), half) for half in chosen])
    halves = np.stack([in_first_half, ~in_first_half])
    return halves / halves.sum(2, keepdims=True)
