"""Each client's share as a payout gives it, and how far luck and the strategy move it."""

from typing import Any

import numpy as np
import polars as pl

from fedsweep.sweep.analysis.contributions import Contributions
from fedsweep.sweep.valuation.retraining import Retrained
from fedsweep.sweep.valuation.stored import evidence_of
from fedsweep.sweep.valuation.values import gained
from fedsweep.sweep.valuation.variation import group_means, luck_half_width


def client_shares(contributions: Contributions, runs: pl.DataFrame | None = None) -> pl.DataFrame:
    """A row for each set of clients among these ``runs``, and each client.

    ``share_low`` and ``share_high`` are luck's 95% interval. ``strategy_low`` and ``strategy_high``
    are the least and the most under one strategy.
    """
    sample, runs = contributions.sample, contributions.runs if runs is None else runs
    sets = runs.group_by("client_set", maintain_order=True).agg("index", "strategy")
    parts = [_of_set(contributions, index, strategy) for _, index, strategy in sets.rows()]
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    axes = sample.runs[columns.pop("index")].select(
        *sample.axes.clients, "panel", "client_set", "origin"
    )
    return axes.hstack(pl.DataFrame(columns).fill_nan(None))


def _of_set(contributions: Contributions, index: list[int], strategy: list[str]) -> dict[str, Any]:
    sample, stored = contributions.sample, [contributions.sample.stored[i] for i in index]
    first, own = stored[0], (index, slice(stored[0].clients))
    each, unknown = contributions.paid[own], np.full(first.clients, np.nan)
    if first.retrained:
        pooled = Retrained(evidence_of(stored, contributions.paying))
        share, luck = pooled.shares, pooled.luck
        strategies = pooled.shares_from(group_means(strategy, pooled.totals))
    else:
        metric = contributions.paying.utility
        gains = np.array(
            [gained(r.games, metric, its) for r, its in zip(stored, each, strict=True)]
        )
        # A payout leaves out the runs that made no gain, and without any it pays nobody.
        counting = np.flatnonzero(gains) if gains.any() else range(len(stored))
        each = each[counting] * gains.any()
        stored, strategy = [stored[k] for k in counting], [strategy[k] for k in counting]
        share = each.mean(axis=0)
        luck = luck_half_width([(run.seed, run.replicate) for run in stored], each)
        strategies = group_means(strategy, each)
    luck = unknown if luck is None else luck
    return {
        "index": np.full(first.clients, index[0]),
        "client": np.arange(first.clients),
        "name": first.names,
        "size": first.sizes,
        "share": share,
        "share_low": (share - luck).clip(0, 1),
        "share_high": (share + luck).clip(0, 1),
        "strategy_low": strategies.min(axis=0) if len(strategies) > 1 else unknown,
        "strategy_high": strategies.max(axis=0) if len(strategies) > 1 else unknown,
        "size_share": sample.size_shares[index[0], : first.clients],
        "retrained_share": contributions.retrained[own].mean(axis=0),
        "runs": np.full(first.clients, len(index)),
    }
