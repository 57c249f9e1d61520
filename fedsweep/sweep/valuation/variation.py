"""95% confidence intervals for the mean of repeated runs on the same clients."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def half_width(stderr: Any, count: Any) -> np.ndarray:
    """Half a 95% interval by Student's t, for a standard error from ``count`` observations."""
    from scipy.special import stdtrit

    return stdtrit(count - 1, 0.975) * stderr


def group_means(groups: Sequence[Any], values: np.ndarray) -> np.ndarray:
    """The mean of the rows of ``values`` in each group, in order of first appearance."""
    rows: dict[Any, list[int]] = {}
    for row, group in enumerate(groups):
        rows.setdefault(group, []).append(row)
    return np.array([values[own].mean(axis=0) for own in rows.values()])


def luck_half_width(draws: Sequence[tuple[int, int]], values: np.ndarray) -> np.ndarray | None:
    """Half the 95% interval of the runs' mean, given each run's seed and replicate. None for one.

    A seed's replicates share its test rows, so where there are several seeds each counts once.
    """
    seeds = [seed for seed, _ in draws]
    units = group_means(seeds if len(set(seeds)) > 1 else draws, values)
    count = len(units)
    return half_width(units.std(axis=0, ddof=1) / np.sqrt(count), count) if count > 1 else None
