"""Each client's share as a payout gives it, and how far luck and the strategy move it."""

from typing import Any

import numpy as np
import polars as pl

from fedsweep.analysis.contributions import Contributions
from fedsweep.analysis.intervals import reach
from fedsweep.analysis.retrained import Retrained
from fedsweep.analysis.values import to_shares


def client_shares(contributions: Contributions, runs: pl.DataFrame | None = None) -> pl.DataFrame:
    """A row for each set of clients among these ``runs``, and each client.

    ``share_low`` and ``share_high`` are luck's 95% interval. ``strategy_low`` and ``strategy_high``
    are the least and the most under one strategy.
    """
    sample, runs = contributions.sample, contributions.runs if runs is None else runs
    sets = runs.group_by("client_set", maintain_order=True).agg(
        "index", "order", draw=pl.struct("seed", "replicate").rank("dense")
    )
    parts = [_of_set(contributions, *map(np.array, row)) for row in sets.drop("client_set").rows()]
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    axes = sample.runs[columns.pop("index")].select(*sample.axes.clients, "panel", "client_set")
    return axes.hstack(pl.DataFrame(columns).fill_nan(None))


def _of_set(
    contributions: Contributions, index: np.ndarray, strategy: np.ndarray, draw: np.ndarray
) -> dict[str, Any]:
    sample, first = contributions.sample, contributions.sample.stored[index[0]]
    own = (index, slice(first.clients))
    each, unknown = contributions.paid[own], np.full(first.clients, np.nan)

    def by(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.array([values[groups == group].mean(axis=0) for group in np.unique(groups)])

    if first.retrained:
        pooled = Retrained([sample.stored[i] for i in index], contributions.paying)
        share, luck = pooled.shares, unknown if pooled.luck is None else pooled.luck
        strategies = to_shares(by(strategy, pooled.each), "clip")
    else:
        share, strategies, draws = each.mean(axis=0), by(strategy, each), by(draw, each)
        count = len(draws)
        luck = reach(draws.std(axis=0, ddof=1) / np.sqrt(count), count) if count > 1 else unknown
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
