"""Ways to steady payouts, beside plain ones: consensus, FedRandom, neutral valuation, retraining.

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

from fedsweep.games.money import budget_moved
from fedsweep.seeds import generator
from fedsweep.sweep.analysis.conditions import means_by_condition
from fedsweep.sweep.analysis.contributions import Contributions

MEASURES = ("between_replicates", "between_strategies", "distance", "score", "federations")
_NAMES = {"own": "plain", "neutral": "neutral valuation", "retrain": "retraining"}


def remedies(contributions: Contributions) -> pl.DataFrame:
    """A row per condition and remedy. ``federations`` is the cost of one payout.

    Where a remedy was run for only some trials, all are compared on those.
    """
    runs, sample = contributions.distinct, contributions.sample
    keys = [axis for axis in sample.axes.trial if axis != "valuation"]
    trials = runs.group_by(*keys, maintain_order=True).agg(
        pl.struct("valuation", "algorithm", "strategy", "replicate", "index", "score").alias("runs")
    )
    rows = [
        [{"place": place, **row} for row in _trial(own, contributions)]
        for place, own in enumerate(trials["runs"].to_list())
    ]
    most = max(map(len, rows), default=0)
    schema = {"place": pl.Int64, "remedy": pl.String, **dict.fromkeys(MEASURES, pl.Float64)}
    frame = pl.DataFrame([row for trial in rows if len(trial) == most for row in trial], schema)
    frame = frame.hstack(trials.drop("runs")[frame["place"]]).with_columns(most_of_distance=2.0)
    return sample.named(means_by_condition(sample, frame.fill_nan(None), ["remedy"], *MEASURES))


def _trial(runs: list[dict[str, Any]], contributions: Contributions) -> Iterator[dict[str, Any]]:
    families: dict[tuple[int, bool], list[dict[str, Any]]] = defaultdict(list)
    for run in runs:
        random = run["algorithm"] == "FedRandom" and run["valuation"] != "retrain"
        families[list(_NAMES).index(run["valuation"]), random].append(run)
    for (_, random), family in sorted(families.items()):
        places = [
            np.unique_inverse([run[key] for run in family])[1] for key in ("strategy", "replicate")
        ]
        index = np.full([place.max() + 1 for place in places], -1)
        index[*places] = [run["index"] for run in family]
        valuation, score = family[0]["valuation"], np.mean([run["score"] for run in family])
        if not random:
            yield _row(_NAMES[valuation], contributions, index, (), score)
        # An average of other strategies in each replicate would differ for that reason alone.
        whole = index[:, (index >= 0).all(axis=0)]
        if valuation != "retrain" and whole.size > (not random):
            name = ("FedRandom" if random else "consensus") + ", neutral" * (valuation == "neutral")
            yield _row(name, contributions, whole, (1,) if random else (0, 1), score)


def _row(
    remedy: str,
    contributions: Contributions,
    index: np.ndarray,
    averaged: tuple[int, ...],
    score: Any,
) -> dict[str, Any]:
    """``index`` is (strategies × replicates), or −1. A payout is a mean over ``averaged``."""
    shares = np.where(index[..., None] >= 0, contributions.paid[index], np.nan)
    gaps = (shares - contributions.truth[index]).mean(averaged)
    run = contributions.sample.stored[index.max()]
    trained = run.models_scored if run.retrained else 1
    return {
        "remedy": remedy,
        "between_strategies": _moved(shares, 0, averaged),
        "between_replicates": _moved(shares, 1, averaged),
        "distance": _mean(np.square(gaps).sum(-1)),
        "score": score,
        "federations": float(trained * np.prod([shares.shape[axis] for axis in averaged])),
    }


def _mean(values: np.ndarray) -> float | None:
    return float(known.mean()) if len(known := values[~np.isnan(values)]) else None


def _moved(shares: np.ndarray, axis: int, averaged: tuple[int, ...]) -> float | None:
    """The mean budget moved between two payouts that differ along ``axis``."""
    if 1 - axis in averaged:
        shares = shares.mean(1 - axis, keepdims=True)
    shares, count = np.moveaxis(shares, axis, 0), shares.shape[axis]
    if count < 2:
        return None
    if axis not in averaged:
        first, second = np.triu_indices(count, 1)
        return _mean(budget_moved(shares[first], shares[second]))
    a, b = np.tensordot(_halvings(count), shares, 1)
    return float(budget_moved(a, b).mean())


@cache
def _halvings(count: int) -> np.ndarray:
    """Averaging weights (2 × ways × count) for the two halves: every way, or a sample of them."""
    if count <= 8:
        chosen = [list(half) for half in combinations(range(count), count // 2)]
    else:
        rng = generator("halvings", count)
        chosen = [rng.permutation(count)[: count // 2].tolist() for _ in range(70)]
    first = np.array([np.isin(np.arange(count), half) for half in chosen])
    halves = np.stack([first, ~first])
    return halves / halves.sum(2, keepdims=True)
