"""This module tests which pairs of strategies pay differently by more than noise explains."""

from functools import partial

import numpy as np
import polars as pl

from fedsweep.games.money import budget_moved
from fedsweep.games.shares import ROUNDING
from fedsweep.results.axes import CLIENTS_DEPEND_ON_SEED
from fedsweep.sweep.analysis.conditions import by_condition
from fedsweep.sweep.analysis.contributions import Contributions
from fedsweep.sweep.analysis.intervals import means
from fedsweep.sweep.analysis.significance import LEVEL, holm, sign_flip_p, too_few_replicates
from fedsweep.sweep.analysis.stability import paired_shares, strategy_pairs


def effects(contributions: Contributions) -> pl.DataFrame:
    """Return a table of tests of whether two strategies pay the same clients differently.

    Each row names ``strategy`` and ``strategy_b``, with a corrected p-value ``p`` and a
    ``verdict``: "differ", "not shown", "identical", "too few runs" or "not tested". ``same_round``
    is the mean fraction of the budget that changes hands between the two. ``own_round`` is the
    same, with each strategy counted only up to the last round fitted to it.

    The rows are given for the whole sweep, and again for each value of each varied setting, which
    the columns ``axis`` and ``value`` name. The p-values are corrected for the other pairs at the
    same setting.
    """
    pairs = strategy_pairs(contributions.distinct_runs)
    pairs = pairs.sort("order", "order_b", maintain_order=True)
    pairs = pairs.with_columns(
        own_round=budget_moved(*paired_shares(pairs, contributions.shares)),
        same_round=budget_moved(*paired_shares(pairs, contributions.paid)),
    )
    # The test compares shares at one halting round. Each strategy's own is fitted to these same
    # runs, and a chance gap between two of those would repeat in every replicate like an effect.
    test_all = partial(_test_all_strategies, shares=contributions.paid)
    return by_condition(contributions.sample, pairs, test_all)


def _test_all_strategies(pairs: pl.DataFrame, shares: np.ndarray) -> pl.DataFrame:
    """Return a row for each two strategies among pairs of runs, with its p-value and verdict.

    Each row of ``pairs`` is two runs that differ only in strategy, and ``shares`` is runs ×
    clients. The test is of whether the two strategies pay differently, and the p-values have Holm's
    correction.
    """
    by = ["valuation", "strategy", "strategy_b"]
    groups = pairs.partition_by(by, maintain_order=True)
    flips = max(100 * len(groups), 9999 if len(pairs) < 10_000 else 1999)
    tests = [_test_two_strategies(group, shares, flips) for group in groups]
    raw_p_values = [p for p, _ in tests if p is not None]
    corrected = iter(holm(raw_p_values))
    p_values = []
    verdicts = []
    for raw_p, repeats in tests:
        p = None if raw_p is None else next(corrected)
        p_values.append(p)
        verdicts.append(_verdict(p, repeats, tests=len(raw_p_values)))
    return means(pairs, by, "own_round", "same_round").with_columns(
        p=pl.Series(p_values, dtype=pl.Float64), verdict=pl.Series(verdicts, dtype=pl.String)
    )


def _verdict(p: float | None, repeats: int | None, tests: int) -> str:
    """Return in words the outcome of a test of whether two strategies pay differently.

    It is "identical", "not tested", "differ", "too few runs" or "not shown". ``p`` is the corrected
    p-value, or None without a test. ``repeats`` counts the repeated runs behind it, and is None if
    the shares were all identical. ``tests`` is how many pairs of strategies were tested.
    """
    if repeats is None:
        return "identical"
    if p is None:
        return "not tested"
    if p <= LEVEL:
        return "differ"
    return "too few runs" if too_few_replicates(repeats, tests) else "not shown"


def _test_two_strategies(
    pairs: pl.DataFrame, shares: np.ndarray, flips: int
) -> tuple[float | None, int | None]:
    """Return the p-value that two strategies pay alike, and the number of repeats behind it.

    A repeat is a replicate beyond the first. Without repeats the p-value is None, and if no share
    differs then both results are None.

    Each row of ``pairs`` is a run of each strategy on the same clients, and ``shares`` is runs ×
    clients. ``flips`` is how many random sign flips the test draws.
    """
    first, second = paired_shares(pairs, shares)
    if np.abs(first - second).max() <= ROUNDING:
        return None, None
    pairs = _with_seeds_as_replicates(pairs)
    # Trials of one dataset, α and seed share their batch order, so they are reversed together.
    # They form one block, in which each has a slot.
    positions = pairs.select(
        pl.struct("dataset", "alpha", "seed").rank("dense") - 1,
        slot=pl.struct("trial", "within").rank("dense").over("dataset", "alpha", "seed") - 1,
        replicate="replicate",
    )
    block, slot, replicate = positions.to_numpy().T
    blocks = block.max() + 1
    repeats = pairs.n_unique(["dataset", "alpha", "seed", "replicate"]) - blocks
    if not repeats:
        return None, 0
    differences = np.zeros((blocks, replicate.max() + 1, slot.max() + 1, first.shape[1]))
    differences[block, replicate, slot] = first - second
    return sign_flip_p(differences.reshape(*differences.shape[:2], -1), flips), int(repeats)


def _with_seeds_as_replicates(pairs: pl.DataFrame) -> pl.DataFrame:
    """Relabel the runs of named clients with several seeds, so that each seed is a replicate.

    Named clients stay the same under every seed, so their seeds are what repeats. Their original
    replicate moves to the column ``within``, which is 0 for all other runs.

    Named clients are those that the dataset itself defines, and not a random partition. A replicate
    is a repeat of a run on the same clients with other randomness, such as the batch order.
    """
    seeds_repeat = ~CLIENTS_DEPEND_ON_SEED & (pl.col("seed").n_unique().over("dataset") > 1)
    seed_rank = pl.col("seed").rank("dense") - 1
    return pairs.with_columns(
        seed=pl.when(~seeds_repeat).then("seed"),
        trial=pl.when(seeds_repeat).then("client_set").otherwise("trial"),
        within=pl.when(seeds_repeat).then("replicate").otherwise(0),
        replicate=pl.when(seeds_repeat).then(seed_rank).otherwise("replicate"),
    )
