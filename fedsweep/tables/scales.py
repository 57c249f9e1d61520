"""This module finds the clients whose values in a column lie on a scale of their own.

Sites of many sizes lie all along a line, whereas two units lie in two clusters.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

MOST_LEVELS = 7
"""A column with no more distinct values than this is taken to hold codes."""
OTHER_UNIT = 1.8
"""The least ratio between two medians that suggests different units."""
_STARK_RATIO = 8
_CHANCE_Z_SCORE = 4
_OTHER_UNIT_SPREAD = 2.0
"""The least ratio between two spreads that suggests different units, for values of both signs."""


class TypicalSize(NamedTuple):
    """The magnitude of one client's values in a column, from which units can be compared.

    ``signed`` says whether over 5% of the values are negative, and ``spread`` is a robust standard
    deviation. ``median`` and ``log_spread``, the spread of the logarithms, describe only the
    positive values.
    """

    rows: int
    signed: bool
    spread: float
    median: float
    log_spread: float

    def rounded(self) -> "TypicalSize":
        """Return a copy of these statistics of a column, rounded to two significant digits.

        The fields ``spread``, ``median`` and ``log_spread`` are rounded. That is precise enough to
        tell whether two clients measure the column in different units.
        """
        spread, median, log_spread = (float(f"{number:.2g}") for number in self[2:])
        return TypicalSize(self.rows, self.signed, spread, median, log_spread)


def typical_size(values: np.ndarray, most_codes: int = MOST_LEVELS) -> TypicalSize | None:
    """Return the median and spread of a column's values.

    Returns None if there are at most ``most_codes`` distinct values, which are probably codes.
    """
    if len(np.unique(values)) <= most_codes:
        return None
    logs = np.log(values[values > 0]) if values.max() > 0 else np.zeros(1)
    signed = bool((values < 0).mean() > 0.05)
    median = float(np.exp(np.median(logs)))
    return TypicalSize(
        len(values), signed, _robust_deviation(values), median, _robust_deviation(logs)
    )


class OtherScale(NamedTuple):
    """Some clients whose values in a column are ``ratio`` times as large as the others'."""

    odd: tuple[Any, ...]
    usual: Any
    """One of the other clients."""
    ratio: float
    example: str
    """A phrase that compares their medians or spreads."""
    stark: bool
    """Whether the gap is far wider than any other difference between or within the clients."""


def find_other_scale(scales: Mapping[Any, TypicalSize]) -> OtherScale | None:
    """Find the clients whose values in a column could be in another unit than the others', or None.

    ``scales`` has the median and spread of each client's values.
    """
    statistic = "median"
    least_gap = np.log(OTHER_UNIT)
    if any(scale.signed for scale in scales.values()):
        statistic = "spread"
        least_gap = np.log(_OTHER_UNIT_SPREAD)
        scales = {client: scale for client, scale in scales.items() if scale.rows >= 30}
    sizes = {client: getattr(scale, statistic) for client, scale in scales.items()}
    clients = sorted((client for client in sizes if sizes[client] > 0), key=sizes.__getitem__)
    gaps = np.diff(np.log([sizes[client] for client in clients]))
    if not len(gaps):
        return None
    split = gaps.argmax() + 1
    clusters = clients[:split], clients[split:]
    minority, majority = sorted(
        clusters, key=lambda side: (len(side), sum(scales[client].rows for client in side))
    )
    odd_size, usual_size = (np.median([sizes[c] for c in side]) for side in (minority, majority))
    ratio = float(odd_size / usual_size)
    gap, between_clients = gaps.max(), gaps.sum() - gaps.max()
    within_clients = sum(np.median([scales[c].log_spread for c in side]) for side in clusters)
    # The gap must stand out from the other gaps, or be comparable and leave no overlap in values.
    stands_out = gap >= 2 * between_clients or gap >= max(between_clients / 2, 2 * within_clients)
    # A median of n values has a standard error of about 1.25 spreads / √n.
    rows = np.array([sum(scales[client].rows for client in side) for side in clusters])
    by_chance = _CHANCE_Z_SCORE * 1.25 * within_clients / 2 * np.sqrt(np.sum(1 / rows))
    if abs(np.log(ratio)) < max(least_gap, by_chance) or not stands_out:
        return None
    odd, usual = minority[0], majority[len(majority) // 2]
    example = f"its {statistic} is {sizes[odd]:.4g} there, and {sizes[usual]:.4g} at the other"
    stark = gap >= max(np.log(_STARK_RATIO), 2 * (between_clients + within_clients))
    return OtherScale(tuple(minority), usual, ratio, example, bool(stark))


def _robust_deviation(values: np.ndarray) -> float:
    """Return a robust estimate of the standard deviation, from the interquartile range."""
    ordered = np.sort(values)
    return float((ordered[-1 - len(values) // 4] - ordered[len(values) // 4]) / 1.349)
