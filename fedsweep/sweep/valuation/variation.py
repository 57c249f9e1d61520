"""This module gives 95% confidence intervals for the mean of repeated runs on the same clients."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def half_width(stderr: Any, count: Any) -> np.ndarray:
    """Return half the width of Student's 95% interval for a mean of ``count`` observations."""
    from scipy.special import stdtrit

    return stdtrit(count - 1, 0.975) * stderr


def group_means(groups: Sequence[Any], values: np.ndarray) -> np.ndarray:
    """Return each group's mean row of ``values``, in the order in which the groups first appear.

    ``groups`` has a label for each row of ``values``.
    """
    rows_by_group: dict[Any, list[int]] = {}
    for row, group in enumerate(groups):
        rows_by_group.setdefault(group, []).append(row)
    return np.array([values[rows].mean(axis=0) for rows in rows_by_group.values()])


def run_to_run_half_width(
    seeds_and_replicates: Sequence[tuple[int, int]], values: np.ndarray
) -> np.ndarray | None:
    """Return half the width of the 95% interval for the mean of ``values``, a row for each run.

    If all runs have the same seed and replicate, there is no interval and the result is None.
    """
    seeds = [seed for seed, _ in seeds_and_replicates]
    # A seed's replicates share its test rows, so where there are several seeds each counts once.
    groups = seeds if len(set(seeds)) > 1 else seeds_and_replicates
    observations = group_means(groups, values)
    count = len(observations)
    if count < 2:
        return None
    return half_width(observations.std(axis=0, ddof=1) / np.sqrt(count), count)
