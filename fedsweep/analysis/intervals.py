"""Means with bootstrap intervals. Seeds are resampled whole, since their runs are dependent."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import polars as pl

from fedsweep.seeds import generator

_RESAMPLES = 1000


@lru_cache(maxsize=8)
def _draws(seeds: int) -> np.ndarray:
    counts = generator("bootstrap", seeds).multinomial(seeds, [1 / seeds] * seeds, _RESAMPLES)
    return counts.astype(float)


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
    table = np.array([sums, counts]).T
    table = table[table[:, 1] > 0]
    if len(table) < 2:
        return (table[0, 0] / table[0, 1] if len(table) else None), None, None
    resampled = _draws(len(table)) @ table
    low, high = np.quantile(resampled[:, 0] / resampled[:, 1], (0.025, 0.975))
    return table[:, 0].sum() / table[:, 1].sum(), low, high
