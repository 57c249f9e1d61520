"""Three ways to steady payouts, beside plain ones: consensus, FedRandom and neutral valuation.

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

from fedsweep.analysis.contributions import Contributions
from fedsweep.analysis.intervals import means
from fedsweep.games.money import budget_moved
from fedsweep.seeds import generator

MEASURES = ("between_replicates", "between_strategies", "distance", "score", "federations")


def remedies(contributions: Contributions) -> pl.DataFrame:
    """A row per remedy that the sweep allows. ``federations`` is the cost of one payout.

    Where a remedy was run for only some trials, all are compared on those.
    """
    runs = contributions.runs.drop_nulls("alpha").filter(split="size", scenario="clean")
    keys = [axis for axis in contributions.sample.axes.trial if axis != "valuation"]
    rows = []
    for trial in runs.partition_by(keys):
        truth = contributions.sample.size_shares[trial["index"][0]]
        found = list(_trial(trial, contributions.paid, truth))
        rows.append([{"seed": trial["seed"][0], **row} for row in found])
    most = max(map(len, rows), default=0)
    schema = {"seed": pl.Int64, "remedy": pl.String, **dict.fromkeys(MEASURES, pl.Float64)}
    frame = pl.DataFrame([row for trial in rows if len(trial) == most for row in trial], schema)
    return contributions.sample.named(means(frame, ["remedy"], *MEASURES))


def _trial(trial: pl.DataFrame, paid: np.ndarray, truth: np.ndarray) -> Iterator[dict[str, Any]]:
    families: dict[tuple[str, bool], dict[str, list[tuple[int, float]]]] = defaultdict(dict)
    for valuation, algorithm, strategy, index, score in trial.select(
        "valuation", "algorithm", "strategy", "index", "score"
    ).iter_rows():
        family = families[valuation, algorithm == "FedRandom"]
        family.setdefault(strategy, []).append((index, score))
    for (valuation, random), family in sorted(families.items(), key=_reading_order):
        replicates = min(map(len, family.values()))
        table = np.array([members[:replicates] for members in family.values()])
        shares, score = paid[table[..., 0].astype(int)], table[..., 1].mean()
        neutral = valuation == "neutral"
        if not random:
            name = "neutral valuation" if neutral else "plain"
            yield _row(name, shares, (), truth, score)
        if random or shares[..., 0].size > 1:
            name = ("FedRandom" if random else "consensus") + ", neutral" * neutral
            yield _row(name, shares, (1,) if random else (0, 1), truth, score)


def _reading_order(item: tuple[tuple[str, bool], Any]) -> tuple[bool, bool]:
    return item[0][0] != "own", item[0][1]


def _row(
    remedy: str, shares: np.ndarray, averaged: tuple[int, ...], truth: np.ndarray, score: float
) -> dict[str, Any]:
    """``shares`` is (strategies × replicates × clients); a payout is its mean over ``averaged``."""
    return {
        "remedy": remedy,
        "between_strategies": _moved(shares, 0, averaged),
        "between_replicates": _moved(shares, 1, averaged),
        "distance": np.square(shares.mean(averaged) - truth).sum(-1).mean(),
        "score": score,
        "federations": float(np.prod([shares.shape[axis] for axis in averaged])),
    }


def _moved(shares: np.ndarray, axis: int, averaged: tuple[int, ...]) -> float | None:
    """The mean budget moved between two payouts that differ along ``axis``."""
    if 1 - axis in averaged:
        shares = shares.mean(1 - axis, keepdims=True)
    shares, count = np.moveaxis(shares, axis, 0), shares.shape[axis]
    if count < 2:
        return None
    if axis not in averaged:
        first, second = np.triu_indices(count, 1)
        return float(budget_moved(shares[first], shares[second]).mean())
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
