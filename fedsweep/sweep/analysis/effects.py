"""Which pairs of strategies really pay differently."""

from functools import partial

import numpy as np
import polars as pl

from fedsweep.games.money import budget_moved
from fedsweep.games.shares import ROUNDING
from fedsweep.results.axes import SEEDED
from fedsweep.sweep.analysis.conditions import by_condition
from fedsweep.sweep.analysis.contributions import Contributions
from fedsweep.sweep.analysis.intervals import means
from fedsweep.sweep.analysis.significance import LEVEL, holm, sign_flip_p, too_few
from fedsweep.sweep.analysis.stability import sides, strategy_pairs


def effects(contributions: Contributions) -> pl.DataFrame:
    """A row per condition and pair of strategies, with a ``verdict``, and ``p`` as corrected for
    that condition's pairs.

    Shares are compared at one halting round. Each strategy's own R is fitted to these same runs,
    and a chance gap between two of them would repeat in every replicate like a real effect.
    """
    pairs = strategy_pairs(contributions.distinct).sort("order", "order_b", maintain_order=True)
    pairs = pairs.with_columns(
        own_round=budget_moved(*sides(pairs, contributions.shares)),
        same_round=budget_moved(*sides(pairs, contributions.paid)),
    )
    return by_condition(contributions.sample, pairs, partial(_tested, shares=contributions.paid))


def _tested(pairs: pl.DataFrame, shares: np.ndarray) -> pl.DataFrame:
    by = ["valuation", "strategy", "strategy_b"]
    groups = pairs.partition_by(by, maintain_order=True)
    flips = max(100 * len(groups), 9999 if len(pairs) < 10_000 else 1999)
    tests = [_test(group, shares, flips) for group in groups]
    raw = [p for p, _ in tests if p is not None]
    corrected = iter(holm(raw))
    p_values, verdicts = [None if p is None else next(corrected) for p, _ in tests], []
    for p, (_, repeats) in zip(p_values, tests, strict=True):
        if repeats is None:
            verdicts.append("identical")
        elif p is None:
            verdicts.append("not tested")
        elif p <= LEVEL:
            verdicts.append("differ")
        else:
            verdicts.append("too few runs" if too_few(repeats, len(raw)) else "not shown")
    return means(pairs, by, "own_round", "same_round").with_columns(
        p=pl.Series(p_values, dtype=pl.Float64), verdict=pl.Series(verdicts, dtype=pl.String)
    )


def _test(pairs: pl.DataFrame, shares: np.ndarray, flips: int) -> tuple[float | None, int | None]:
    """The p-value if there is one, and the repeats behind it. Neither if no share differs."""
    a, b = sides(pairs, shares)
    if np.abs(a - b).max() <= ROUNDING:
        return None, None
    # Trials of one dataset, α and seed share their batch order, so they are reversed together.
    # Named clients stay the same under every seed, so their seeds are what repeats.
    seeded = ~SEEDED & (pl.col("seed").n_unique().over("dataset") > 1)
    pairs = pairs.with_columns(
        seed=pl.when(~seeded).then("seed"),
        trial=pl.when(seeded).then("client_set").otherwise("trial"),
        within=pl.when(seeded).then("replicate").otherwise(0),
        replicate=pl.when(seeded).then(pl.col("seed").rank("dense") - 1).otherwise("replicate"),
    )
    draw, slot, replicate = (
        pairs.select(
            pl.struct("dataset", "alpha", "seed").rank("dense") - 1,
            slot=pl.struct("trial", "within").rank("dense").over("dataset", "alpha", "seed") - 1,
            replicate="replicate",
        )
        .to_numpy()
        .T
    )
    repeats = pairs.n_unique(["dataset", "alpha", "seed", "replicate"]) - (draw.max() + 1)
    if not repeats:
        return None, 0
    differences = np.zeros((draw.max() + 1, replicate.max() + 1, slot.max() + 1, a.shape[1]))
    differences[draw, replicate, slot] = a - b
    return sign_flip_p(differences.reshape(*differences.shape[:2], -1), flips), int(repeats)
