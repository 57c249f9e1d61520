"""This module computes means with 95% confidence intervals. See docs/explanation/statistics.md.

The runs of one seed depend on each other, so each seed counts as one observation.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import polars as pl

from fedsweep.sweep.valuation.variation import half_width

_UPPER_BOUNDS = {
    "budget_moved": 1,
    "pairs_swapped": 1,
    "own_round": 1,
    "same_round": 1,
    "sampling": 1,
    "optimal_fraction": 1,
    "between_replicates": 1,
    "between_strategies": 1,
    "by_strategy": 1,
    "by_luck": 1,
    "rank_correlation": 1,
    "detection_auroc": 1,
    "clean_auroc": 1,
    "estimator_error": 1,
    "error": 1,
    "share": 1,
    "size_share": 1,
    "clean_share": 1,
    "chebyshev": 1,
    "distance": 1,
    "squared_euclidean": 2,
    "in_sample": 2,
    "held_out": 2,
}
"""Each column's largest possible value, where intervals stop unless unclipped shares exceed it."""
_SIGNED = ("best_first", "worst_first")
"""The columns that could be negative, even where no row is."""
_SKEW_WIDENING = 2
"""The long side of a skewed sample's interval widens by this many times its mean's skewness."""
_MOST_INDEPENDENT = 2.5
"""However much seeds differ, one seed's yes-or-no outcomes count as up to this many independent."""

_IntervalRule = Callable[[float, float, np.ndarray, float], tuple[float, float]]
"""Returns an interval's ends, given the mean, Student's half width, each seed's residual, and the
mean number of rows in a seed."""


def means(frame: pl.DataFrame, by: Sequence[str], *values: str) -> pl.DataFrame:
    """Return the mean of each of the columns ``values`` in each group, with its 95% interval.

    The result has the columns ``by``; ``count`` and ``seeds``, the group's numbers of rows and of
    seeds; and ``VALUE``, ``VALUE_low`` and ``VALUE_high``. One seed gives no interval.

    ``frame`` needs a column ``seed``, and may have two more for each value. ``spread_of_VALUE`` is
    the least standard deviation to assume of a row, for values that often tie by chance.
    ``most_of_VALUE`` is the most that a row's value could be, where that depends on the row.
    """
    groups = _sums_by_seed(frame, by, values)
    columns = []
    for value in values:
        spreads = frame.get_column(f"spread_of_{value}", default=pl.Series([0.0]))
        least_spread = max(spreads.to_list(), default=0)
        rule = _interval_rule(frame, value)
        by_group = groups.select(value, f"{value}_n", f"most_of_{value}")
        rows = [
            _mean_and_interval(sums, counts, rule, least_spread, upper_bound)
            for sums, counts, upper_bound in by_group.iter_rows()
        ]
        names = (value, f"{value}_low", f"{value}_high")
        columns += pl.DataFrame(rows, dict.fromkeys(names, pl.Float64), orient="row").get_columns()
    return groups.select(*by, "count", "seeds").with_columns(columns)


def _sums_by_seed(frame: pl.DataFrame, by: Sequence[str], values: Sequence[str]) -> pl.DataFrame:
    """Return a row per group, with lists of each seed's sum (``VALUE``) and count (``VALUE_n``).

    Rows are grouped by the columns ``by``, and ``VALUE`` stands for each of the columns ``values``.
    The result also counts each group's rows and seeds, and has each value's upper bound.
    """
    keys = list(by) or ["everything"]
    bounds = [_upper_bound(frame, value).alias(f"most_of_{value}") for value in values]
    largest_bounds = [pl.col(f"most_of_{value}").max() for value in values]
    sums = [pl.col(value).cast(pl.Float64).sum() for value in values]
    counts = [pl.col(value).count().alias(f"{value}_n") for value in values]
    lists = [pl.col(name).sort_by("seed") for value in values for name in (value, f"{value}_n")]
    return (
        frame.with_columns(*bounds, everything=0)
        .group_by(*keys, "seed", maintain_order=True)
        .agg(*sums, *counts, *largest_bounds, count=pl.len())
        .group_by(keys, maintain_order=True)
        .agg(pl.col("count").sum(), pl.len().alias("seeds"), *largest_bounds, *lists)
    )


def _upper_bound(frame: pl.DataFrame, value: str) -> pl.Expr:
    """Return the most that each row's value could be, or infinity for a row that exceeds that.

    ``value`` names a column. Its bound comes from the column ``most_of_VALUE`` if the frame has
    one, and otherwise from a table of known bounds.
    """
    name = f"most_of_{value}"
    bound = pl.col(name) if name in frame else pl.lit(_UPPER_BOUNDS.get(value, np.inf), pl.Float64)
    return pl.when(pl.col(value).cast(pl.Float64) > bound + 1e-9).then(np.inf).otherwise(bound)


def _interval_rule(frame: pl.DataFrame, value: str) -> _IntervalRule:
    """Return the function that computes a 95% interval for the mean of column ``value``.

    It gives Wilson's interval for a boolean column, and otherwise Student's, widened for skew. It
    takes the mean, Student's half width, each seed's residual and the mean number of rows in a
    seed, and returns (low, high).
    """
    if frame[value].dtype == pl.Boolean:
        return _wilson_interval
    known = frame[value].drop_nulls().cast(pl.Float64).to_numpy()
    lower_bound = -np.inf
    if value == "rank_correlation":
        lower_bound = -1
    elif value not in _SIGNED and (known >= 0).all():
        lower_bound = 0
    return partial(_skewed_t_interval, lower_bound=lower_bound)


def _mean_and_interval(
    sums: list[float],
    counts: list[int],
    rule: _IntervalRule,
    least_spread: float,
    upper_bound: float,
) -> tuple[float | None, ...]:
    """Return one group's (mean, low, high) from each seed's sum and count. Unknowns are None.

    Low and high are the ends of a 95% confidence interval, which needs two seeds. ``rule`` computes
    them from the mean and Student's half width. ``least_spread`` is the least standard deviation to
    assume of a row, and ``upper_bound`` caps the high end.
    """
    seed_sums, seed_counts = np.array([sums, counts])[:, np.array(counts) > 0]
    seeds = len(seed_counts)
    if seeds == 0:
        return None, None, None
    if seeds == 1:
        return seed_sums[0] / seed_counts[0], None, None
    mean = seed_sums.sum() / seed_counts.sum()
    rows_per_seed = seed_counts.mean()
    residuals = (seed_sums - mean * seed_counts) / rows_per_seed
    deviation = max(residuals.std(ddof=1), least_spread / np.sqrt(rows_per_seed))
    margin = half_width(deviation / np.sqrt(seeds), seeds)
    low, high = rule(mean, margin, residuals, rows_per_seed)  # type: ignore[arg-type]
    return mean, min(low, mean), max(min(high, upper_bound), mean)


def _skewed_t_interval(
    mean: float, margin: float, residuals: np.ndarray, rows_per_seed: float, lower_bound: float
) -> tuple[float, float]:
    """Return ``mean`` ± ``margin``, with the long side widened by 1 + 2 × |skewness| / √seeds.

    ``residuals`` has each seed's deviation from the mean, and gives the skewness. The low end stops
    at ``lower_bound``. If that is 0, the high end may be widened further, as on a log scale.
    ``rows_per_seed`` is not used.
    """
    spread = residuals.std()
    skew = 0
    if spread:
        skew = _SKEW_WIDENING * np.mean((residuals / spread) ** 3) / np.sqrt(len(residuals))
    low = mean - margin * (1 + max(-skew, 0))
    high = mean + margin * (1 + max(skew, 0))
    if lower_bound == 0 and mean > 0:
        # What cannot be negative has a long upper tail, which a few seeds seldom show. So its upper
        # end is at least that of the same interval on a log scale, up to three times as far.
        high = max(high, min(mean * np.exp(margin / mean), mean + 3 * margin))
    return max(low, lower_bound), high


def _wilson_interval(
    mean: float, margin: float, residuals: np.ndarray, rows_per_seed: float
) -> tuple[float, float]:
    """Return Wilson's interval for a proportion, at the sample size that the seeds' spread implies.

    That size is the number of independent outcomes that would give the half width ``margin``.

    ``mean`` is the proportion. ``residuals`` has an entry for each seed, and only its length is
    used. ``rows_per_seed`` is the mean number of outcomes in a seed, which bounds the size.
    """
    seeds = len(residuals)
    z = 1.96
    implied_size = mean * (1 - mean) * (z / margin) ** 2 if margin > 1e-12 else 0
    least_size = seeds * min(np.sqrt(rows_per_seed), _MOST_INDEPENDENT)
    ratio = z**2 / np.clip(implied_size, least_size, seeds * rows_per_seed)
    centre = mean + ratio / 2
    width = np.sqrt(ratio * mean * (1 - mean) + ratio**2 / 4)
    return max(0, (centre - width) / (1 + ratio)), min(1, (centre + width) / (1 + ratio))
