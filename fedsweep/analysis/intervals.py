"""Means with 95% intervals by Student's t. A seed's runs are dependent, so it counts once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl


def reach(stderr: Any, count: Any) -> np.ndarray:
    """Half a 95% interval, for a standard error that rests on so many observations."""
    from scipy.special import stdtrit

    return stdtrit(count - 1, 0.975) * stderr


def means(frame: pl.DataFrame, by: Sequence[str], *values: str) -> pl.DataFrame:
    """Each group's mean of each value, with ``VALUE_low`` and ``VALUE_high`` for its 95% interval.

    ``count`` is the group's rows and ``seeds`` its seeds. One seed gives no interval.
    """
    keys = list(by) or ["everything"]
    groups = (
        frame.with_columns(everything=0)
        .group_by(*keys, "seed", maintain_order=True)
        .agg(
            *(pl.col(value).cast(pl.Float64).sum() for value in values),
            *(pl.col(value).count().alias(f"{value}_n") for value in values),
            count=pl.len(),
        )
        .group_by(keys, maintain_order=True)
        .agg(
            pl.col("count").sum(),
            pl.len().alias("seeds"),
            *(pl.col(name).sort_by("seed") for value in values for name in (value, f"{value}_n")),
        )
    )
    columns = []
    for value in values:
        rows = [_interval(*row) for row in groups.select(value, f"{value}_n").iter_rows()]
        names = (value, f"{value}_low", f"{value}_high")
        columns += pl.DataFrame(rows, dict.fromkeys(names, pl.Float64), orient="row").get_columns()
    return groups.select(*by, "count", "seeds").with_columns(columns)


def _interval(sums: list[float], counts: list[int]) -> tuple[float | None, ...]:
    total, count = np.array([sums, counts])[:, np.array(counts) > 0]
    if (seeds := len(count)) < 2:
        return (total[0] / count[0] if seeds else None), None, None
    mean = total.sum() / count.sum()
    half = reach((total - mean * count).std(ddof=1) / count.mean() / np.sqrt(seeds), seeds)
    return mean, mean - half, mean + half
