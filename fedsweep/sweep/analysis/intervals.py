"""Means with 95% intervals. A seed's runs are dependent, so it counts once. See docs/method.md."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from fedsweep.sweep.valuation.variation import half_width

_FRACTIONS = {
    *("budget_moved", "pairs_swapped", "own_round", "same_round", "sampling", "optimal_fraction"),
    *("between_replicates", "between_strategies", "by_strategy", "by_luck", "rank_correlation"),
    *("share", "size_share", "clean_share", "chebyshev", "distance"),
}
_MOST = dict.fromkeys(_FRACTIONS, 1) | dict.fromkeys(
    ("squared_euclidean", "in_sample", "held_out"), 2
)
"""No interval goes beyond the most that is possible, unless raw shares take the values there."""
_SKEW = 2
"""The long side of a skewed sample widens by this many times its mean's skewness."""
_MOST_INDEPENDENT = 2.5
"""However much seeds differ, one seed's answers count as up to this many independent ones."""


def means(frame: pl.DataFrame, by: Sequence[str], *values: str) -> pl.DataFrame:
    """Each group's mean of each value, with ``VALUE_low`` and ``VALUE_high`` for its 95% interval.

    ``count`` is the group's rows and ``seeds`` its seeds. One seed gives no interval. Where values
    often tie by chance, ``spread_of_VALUE`` is the least standard deviation to assume of a row.
    ``most_of_VALUE`` is the most that a row's value could be, where that depends on the row.
    """
    keys = list(by) or ["everything"]
    limits = [_most(frame, value).alias(f"most_of_{value}") for value in values]
    groups = (
        frame.with_columns(*limits, everything=0)
        .group_by(*keys, "seed", maintain_order=True)
        .agg(
            *(pl.col(value).cast(pl.Float64).sum() for value in values),
            *(pl.col(value).count().alias(f"{value}_n") for value in values),
            *(pl.col(f"most_of_{value}").max() for value in values),
            count=pl.len(),
        )
        .group_by(keys, maintain_order=True)
        .agg(
            pl.col("count").sum(),
            pl.len().alias("seeds"),
            *(pl.col(f"most_of_{value}").max() for value in values),
            *(pl.col(name).sort_by("seed") for value in values for name in (value, f"{value}_n")),
        )
    )
    columns = []
    for value in values:
        spread = max(
            frame.get_column(f"spread_of_{value}", default=pl.Series([0.0])).to_list(), default=0
        )
        ends: Callable[..., tuple[float, float]] = _of_proportion
        if frame[value].dtype != pl.Boolean:
            known = frame[value].drop_nulls().cast(pl.Float64).to_numpy()
            least = -1 if value == "rank_correlation" else 0 if (known >= 0).all() else -np.inf
            ends = partial(_of_mean, least=least)
        rows = [
            _interval(sums, n, ends, spread, most)
            for sums, n, most in groups.select(value, f"{value}_n", f"most_of_{value}").iter_rows()
        ]
        names = (value, f"{value}_low", f"{value}_high")
        columns += pl.DataFrame(rows, dict.fromkeys(names, pl.Float64), orient="row").get_columns()
    return groups.select(*by, "count", "seeds").with_columns(columns)


def _most(frame: pl.DataFrame, value: str) -> pl.Expr:
    name = f"most_of_{value}"
    most = pl.col(name) if name in frame else pl.lit(_MOST.get(value, np.inf), pl.Float64)
    return pl.when(pl.col(value).cast(pl.Float64) > most + 1e-9).then(np.inf).otherwise(most)


def _interval(
    sums: list[float], counts: list[int], ends: Any, spread: float, most: float
) -> tuple[float | None, ...]:
    total, count = np.array([sums, counts])[:, np.array(counts) > 0]
    if (seeds := len(count)) < 2:
        return (total[0] / count[0] if seeds else None), None, None
    mean = total.sum() / count.sum()
    residuals = (total - mean * count) / count.mean()
    half = half_width(
        max(residuals.std(ddof=1), spread / np.sqrt(count.mean())) / np.sqrt(seeds), seeds
    )
    low, high = ends(mean, half, residuals, count.mean())
    return mean, min(low, mean), max(min(high, most), mean)


def _of_mean(
    mean: float, half: float, residuals: np.ndarray, rows: float, least: float
) -> tuple[float, float]:
    """Student's t, whose long side is multiplied by 1 + 2 × |skewness| / √seeds.

    What cannot be negative has a long upper tail, which a few seeds seldom show. So its upper end
    is at least that of the same interval on a log scale, up to three times as far.
    """
    spread = residuals.std()
    skew = _SKEW * np.mean((residuals / spread) ** 3) / np.sqrt(len(residuals)) if spread else 0
    low, high = mean - half * (1 + max(-skew, 0)), mean + half * (1 + max(skew, 0))
    if least == 0 and mean > 0:
        high = max(high, min(mean * np.exp(half / mean), mean + 3 * half))
    return max(low, least), high


def _of_proportion(
    mean: float, half: float, residuals: np.ndarray, rows: float
) -> tuple[float, float]:
    """Wilson's, for as many independent answers as would give the spread between the seeds."""
    seeds, z = len(residuals), 1.96
    worth = mean * (1 - mean) * (z / half) ** 2 if half > 1e-12 else 0
    ratio = z**2 / np.clip(worth, seeds * min(np.sqrt(rows), _MOST_INDEPENDENT), seeds * rows)
    centre, width = mean + ratio / 2, np.sqrt(ratio * mean * (1 - mean) + ratio**2 / 4)
    return max(0, (centre - width) / (1 + ratio)), min(1, (centre + width) / (1 + ratio))
