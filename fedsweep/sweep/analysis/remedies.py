"""This module compares plain payouts with remedies that should make them steadier.

The remedies are consensus, which averages over strategies and replicates; FedRandom; neutral
valuation; and retraining.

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
_REMEDY_NAMES = {"own": "plain", "neutral": "neutral valuation", "retrain": "retraining"}
"""For each valuation rule, the name of the remedy that pays by a single run of it."""
# These are the first two axes of an array that is strategies × replicates × clients.
_STRATEGY_AXIS = 0
_REPLICATE_AXIS = 1


def remedies(contributions: Contributions) -> pl.DataFrame:
    """Return the stability, error and cost of each way to steady payouts, overall and by setting.

    The remedies are averaging over strategies and repeats, drawing a strategy each round
    (FedRandom), valuing by plain averaging, and retraining. ``federations`` is how many must be
    trained for one payout. Where a remedy was run for only some sets of clients, all remedies are
    compared on those.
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
    """Yield a row for each remedy that can be measured on some runs of the same clients.

    A remedy is a way to make payouts steadier, such as averaging over strategies or retraining.
    Each row is a dict of its name, stability, error and cost. ``contributions`` holds the shares in
    all runs.
    """
    families: dict[tuple[int, bool], list[dict[str, Any]]] = defaultdict(list)
    for run in runs:
        draws_strategies = (
            draws_other_strategies(run["algorithm"]) and run["valuation"] != "retrain"
        )
        rule_order = list(_REMEDY_NAMES).index(run["valuation"])
        families[rule_order, draws_strategies].append(run)
    for (_, draws_strategies), family in sorted(families.items()):
        grid = _run_grid(family)
        valuation = family[0]["valuation"]
        score = np.mean([run["score"] for run in family])
        if not draws_strategies:
            yield _judge_remedy(_REMEDY_NAMES[valuation], contributions, grid, (), score)
        if valuation == "retrain":
            continue
        # An average of other strategies in each replicate would differ for that reason alone. So
        # averages use only the replicates that every strategy has.
        complete = grid[:, (grid >= 0).all(axis=0)]
        suffix = ", neutral" if valuation == "neutral" else ""
        if draws_strategies and complete.size > 0:
            yield _judge_remedy(
                f"FedRandom{suffix}", contributions, complete, (_REPLICATE_AXIS,), score
            )
        elif not draws_strategies and complete.size > 1:
            both_axes = (_STRATEGY_AXIS, _REPLICATE_AXIS)
            yield _judge_remedy(f"consensus{suffix}", contributions, complete, both_axes, score)


def _run_grid(runs: list[dict[str, Any]]) -> np.ndarray:
    """Return the runs' indices as an array (strategies × replicates), with −1 for a missing run."""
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
    """Return one remedy's stability, error and cost on one set of clients, as a table's row.

    Args:
        remedy: The remedy's name.
        contributions: The shares in all runs of the sweep.
        grid: The indices of the runs to use (strategies × replicates), with −1 for a missing run.
        averaged: The axes of ``grid`` over which one payout averages the shares.
        score: The mean score of the final models.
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
