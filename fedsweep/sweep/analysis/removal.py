"""This module gives removal curves: the retrained model's score as clients leave, one by one.

A good method ranks the clients so that losing its best hurts most, and losing its worst hurts
least. A sweep that retrains every coalition has stored each point of these curves already.
"""

from functools import cache

import numpy as np
import polars as pl

from fedsweep.games.coalitions import all_coalitions
from fedsweep.games.shares import ROUNDING
from fedsweep.sweep.analysis.contributions import Contributions
from fedsweep.sweep.analysis.intervals import means
from fedsweep.sweep.analysis.method_list import ValuationMethod

ORDERS = ("best", "worst", "random")
"""Which clients are removed first."""
_SCHEMA = {
    "index": pl.UInt32,
    "method": pl.String,
    "order": pl.String,
    "removed": pl.Int64,
    "score": pl.Float64,
}


def removal_curves(contributions: Contributions, methods: list[ValuationMethod]) -> pl.DataFrame:
    """Return a row for each point of each method's removal curves in each run, beside its settings.

    ``order`` is one of ``ORDERS``, and ``removed`` is the number of clients that have left, from 0
    to all but one. ``score`` is that of the model which the others train, in the metric that is
    paid on. A run has curves only if every coalition of its clients was retrained.
    """
    stored = contributions.sample.stored
    metric = contributions.paying.utility

    @cache
    def mean_game(retrained: tuple[int, ...]) -> np.ndarray | None:
        """Return each coalition's mean score in those of these runs that retrained all, or None."""
        games = [stored[index].games[0] for index in retrained]
        scores = [game.scores[metric][0] for game in games if game.complete]
        return np.mean(scores, axis=0) if scores else None

    rows = []
    for method in methods:
        for index in method.runs["index"]:
            scores = mean_game(contributions.retrained_runs.get(index, ()))
            if scores is None:
                continue
            values = method.totals[index, : stored[index].clients]
            for order, ranking in zip(ORDERS, (values, -values, 0 * values), strict=True):
                curve = enumerate(_curve(scores, ranking).tolist())
                rows += [(index, method.name, order, removed, score) for removed, score in curve]
    settings = contributions.runs.select(
        "index", "run_id", *contributions.sample.axes.selectors, "clients"
    )
    points = pl.DataFrame(rows, _SCHEMA, orient="row")
    return settings.join(points, "index", maintain_order="right").drop("index")


def _curve(scores: np.ndarray, ranking: np.ndarray) -> np.ndarray:
    """Return the score after removing 0, 1, ... clients, those with the highest ``ranking`` first.

    ``scores`` has every coalition's score, by bit mask. Where clients tie, the result is the mean
    over all of their orders. So if all tie, it is the exact mean over random orders.
    """
    count = len(ranking)
    kept = all_coalitions(count)
    highest_kept = np.where(kept, ranking, -np.inf).max(axis=1)
    lowest_removed = np.where(kept, np.inf, ranking).min(axis=1)
    on_curve = highest_kept <= lowest_removed + ROUNDING
    removed = count - kept[on_curve].sum(axis=1)
    return (np.bincount(removed, scores[on_curve]) / np.bincount(removed))[:count]


def removal_effects(curves: pl.DataFrame) -> pl.DataFrame:
    """Return how far each method's removal curves lie from the random one, on each dataset.

    ``curves`` comes from ``removal_curves``. ``best_first`` and ``worst_first`` are the score less
    that in random order, averaged over the points at which some client has left.
    """
    score = pl.col("score")
    mean_by_order = {order: score.filter(pl.col("order") == order).mean() for order in ORDERS}
    by_run = (
        curves.filter(pl.col("removed") > 0)
        .group_by("dataset", "method", "run_id", "seed", maintain_order=True)
        .agg(
            best_first=mean_by_order["best"] - mean_by_order["random"],
            worst_first=mean_by_order["worst"] - mean_by_order["random"],
        )
    )
    return means(by_run, ["dataset", "method"], "best_first", "worst_first")
