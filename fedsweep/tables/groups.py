"""This module keeps each group of rows, such as one person's, on one side of a train/test split."""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from fedsweep.tables.encoding import Column
from fedsweep.tables.table import Table


def group_numbers(table: Table, names: Sequence[str]) -> np.ndarray:
    """Return each row's group, where a group is the rows that agree in the columns ``names``.

    Groups are numbered from 0 as they appear. A row with a missing value is a group of its own.
    """
    for name in names:
        table.text(name)  # It refuses lists and the like.
    parts = [table.comparable(name).cast(pl.String) for name in names]
    values = pl.select(pl.concat_str(parts, separator="\x1f")).to_series()
    unique_placeholders = "\0" + pl.int_range(len(values), eager=True).cast(pl.String)
    return Column.of(values.fill_null(unique_placeholders)).values


def split_groups(
    split: Callable[[np.ndarray], Sequence[np.ndarray]],
    strata: np.ndarray,
    groups: np.ndarray | None,
) -> list[np.ndarray]:
    """Return the positions of the training rows and of the test rows, keeping each group together.

    Args:
        split: Given the stratum of each item, returns the positions of the items on each side.
        strata: Each row's stratum, such as its class. A group counts as its rarest stratum.
        groups: Each row's group, numbered from 0, or None to split the rows one by one.
    """
    if groups is None:
        return list(split(strata))
    _, codes, sizes = np.unique(strata, return_inverse=True, return_counts=True)
    rarest = np.full(groups.max() + 1, len(sizes))
    rank_by_size = sizes.argsort(kind="stable").argsort()
    np.minimum.at(rarest, groups, rank_by_size[codes])
    return [np.flatnonzero(np.isin(groups, side)) for side in split(rarest)]
