"""This module gives each client's share in a payout, and how far noise and the strategy move it."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl

from fedsweep.games.direction import is_direction
from fedsweep.sweep.analysis.contributions import Contributions
from fedsweep.sweep.valuation.gain import GainTest
from fedsweep.sweep.valuation.retraining import Retrained
from fedsweep.sweep.valuation.stored import evidence_of
from fedsweep.sweep.valuation.values import made_a_gain
from fedsweep.sweep.valuation.variation import group_means, run_to_run_half_width


class _PooledShares(NamedTuple):
    """The shares that several runs on the same clients give together."""

    shares: np.ndarray
    margins: np.ndarray | None
    """Half of each share's 95% interval over repeated runs, or None without repeats."""
    by_strategy: np.ndarray
    """The shares that each strategy's runs give (strategies × clients)."""


def client_shares(contributions: Contributions, runs: pl.DataFrame | None = None) -> pl.DataFrame:
    """Return a table with a row for each client of each federation, pooling its runs.

    A row has a client's ``name``, its ``size`` in examples and its ``share`` of the budget.
    ``share_low`` and ``share_high`` are the 95% interval over repeated runs, and ``strategy_low``
    and ``strategy_high`` are the least and the most that one strategy would pay. ``size_share`` is
    its fraction of the examples, and ``retrained_share`` its share by retraining each coalition, if
    that was run.

    ``contributions`` holds the shares in all of the sweep's runs. ``runs`` has the rows of
    ``contributions.runs`` to use, by default all.
    """
    sample = contributions.sample
    if runs is None:
        runs = contributions.runs
    client_sets = runs.group_by("client_set", maintain_order=True).agg("index", "strategy")
    parts = [
        _columns_for_client_set(contributions, indices, strategies)
        for _, indices, strategies in client_sets.rows()
    ]
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    settings = sample.runs[columns.pop("index")].select(
        *sample.axes.clients, "panel", "client_set", "origin"
    )
    return settings.hstack(pl.DataFrame(columns).fill_nan(None))


def _columns_for_client_set(
    contributions: Contributions, indices: list[int], strategies: list[str]
) -> dict[str, Any]:
    """Return a table's columns, by name, with an entry for each client of one federation.

    ``indices`` are the positions of its runs in ``contributions``, and ``strategies`` has each
    run's strategy. The keys include "client", "name", "size", "share" (of the budget), "share_low"
    and "share_high" (its 95% interval), and "strategy_low" and "strategy_high" (the least and the
    most that one strategy would pay). What is unknown is NaN.
    """
    sample = contributions.sample
    first = sample.stored[indices[0]]
    if first.retrained:
        pooled = _pool_retrained_runs(contributions, indices, strategies)
    else:
        pooled = _pool_runs_by_round(contributions, indices, strategies)
    unknown = np.full(first.clients, np.nan)
    margins = unknown if pooled.margins is None else pooled.margins
    several_strategies = len(pooled.by_strategy) > 1
    return {
        "index": np.full(first.clients, indices[0]),
        "client": np.arange(first.clients),
        "name": first.names,
        "size": first.sizes,
        "share": pooled.shares,
        "share_low": (pooled.shares - margins).clip(0, 1),
        "share_high": (pooled.shares + margins).clip(0, 1),
        "strategy_low": pooled.by_strategy.min(axis=0) if several_strategies else unknown,
        "strategy_high": pooled.by_strategy.max(axis=0) if several_strategies else unknown,
        "size_share": sample.size_shares[indices[0], : first.clients],
        "retrained_share": contributions.retrained[indices, : first.clients].mean(axis=0),
        "runs": np.full(first.clients, len(indices)),
    }


def _pool_retrained_runs(
    contributions: Contributions, indices: list[int], strategies: list[str]
) -> _PooledShares:
    """Return the shares that solve the mean game of some retrained runs on the same clients.

    Such runs train a model for each coalition, and the mean game is the mean of those models'
    scores. ``indices`` are the runs' positions in ``contributions``, and ``strategies`` has each
    one's strategy. The result also has the shares' 95% margins, and the shares by strategy.
    """
    stored = [contributions.sample.stored[index] for index in indices]
    solved = Retrained(evidence_of(stored, contributions.paying))
    by_strategy = solved.shares_from_totals(group_means(strategies, solved.totals))
    return _PooledShares(solved.shares, solved.luck, by_strategy)


def _pool_runs_by_round(
    contributions: Contributions, indices: list[int], strategies: list[str]
) -> _PooledShares:
    """Return the mean shares of some runs on the same clients that were valued round by round.

    ``indices`` are the runs' positions in ``contributions``, and ``strategies`` has each one's
    strategy. Runs whose model did not improve are left out. The result also has the shares' 95%
    margins, and the shares by strategy.
    """
    stored = [contributions.sample.stored[index] for index in indices]
    shares = contributions.paid[indices, : stored[0].clients]
    games = [run.games for run in stored]
    metric = contributions.paying.utility
    if is_direction(games[0]):
        metric = contributions.sample.metric
    gained = np.array(
        [made_a_gain(run, metric, row) for run, row in zip(games, shares, strict=True)]
    )
    gain_test = GainTest.of(games, metric, contributions.sample.metric)
    may_be_chance = gain_test.test_examples and gain_test.why_no_gain(games)
    # A payout leaves out the runs that made no gain, and without any it pays nobody.
    if gained.any() and not may_be_chance:
        kept = np.flatnonzero(gained)
        shares = shares[kept]
        stored = [stored[position] for position in kept]
        strategies = [strategies[position] for position in kept]
    else:
        shares = np.zeros_like(shares)
    margins = run_to_run_half_width([(run.seed, run.replicate) for run in stored], shares)
    return _PooledShares(shares.mean(axis=0), margins, group_means(strategies, shares))
