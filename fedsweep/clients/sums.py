"""Reduces a partner's rows to their means and sums of products, which is all that valuing needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedsweep.clients.features import Design

Kind = Literal["two classes", "classes", "amounts", "time"]
"""What a label is: binary, of more classes, numeric ("amounts"), or a time to an event."""

MAX_CLASSES = 100
"""The most classes that rows can be valued with."""
CELLS_AT_ONCE = 4_000_000
"""About how many entries of a matrix of rows and features are held in memory at a time."""
_SIGNIFICANT_DIGITS = 7


@dataclass(frozen=True)
class Rows:
    """One partner's data, with an array of ``cells`` for each column.

    ``labels`` is (rows, outputs), and holds a numeric label or indicators of classes. Where the
    label marks an event, ``times`` has the time until the event or the end of follow-up. Rows with
    the same number in ``groups`` are one person's.
    """

    cells: Sequence[np.ndarray]
    labels: np.ndarray
    times: np.ndarray | None = None
    groups: np.ndarray | None = None

    @property
    def persons(self) -> np.ndarray:
        """Each row's person, by number. Without ``groups``, each row is another person."""
        return np.arange(len(self.labels)) if self.groups is None else self.groups

    def weights(self) -> np.ndarray:
        """Return a weight for each row, which is below 1 if its person has other rows like it.

        A person with m rows gets 1 / (1 + (m − 1)ρ) for each, where ρ is the correlation between
        one person's labels. Otherwise a model would be credited with remembering people.
        """
        if self.groups is None or not np.ptp(self.labels, axis=0).any():
            return np.ones(len(self.labels))
        _, group, sizes = np.unique(self.groups, return_inverse=True, return_counts=True)
        centred = self.labels - self.labels.mean(axis=0)
        squares = np.square(centred).sum()
        squared_totals = sum(np.square(np.bincount(group, column)).sum() for column in centred.T)
        pairs = max(1, sizes @ (sizes - 1))
        covariance = (squared_totals - squares) / pairs
        correlation = covariance / (squares / len(centred))
        return 1 / (1 + (sizes[group] - 1) * np.clip(correlation, 0, 1))


def person_row_weights(persons: np.ndarray) -> np.ndarray:
    """Return 1 / m for each row of a person who has m rows. ``persons`` has each row's person."""
    _, person, rows = np.unique(persons, return_inverse=True, return_counts=True)
    return 1 / rows[person]


@dataclass(frozen=True)
class NoiseVariances:
    """The variance of the privacy noise in one entry of each of a partner's sums."""

    moment: float = 0.0
    gram: float = 0.0
    """This is for an entry off the diagonal. One on the diagonal has twice as much."""
    feature_sum: float = 0.0
    outcome_sum: float = 0.0


@dataclass(frozen=True)
class Sums:
    """The ``means`` of one partner's columns, and their sums of ``products`` about those means.

    The columns are the features and then the label's outputs. ``count`` is the effective number of
    independent rows. ``cases`` counts positive labels or events, and ``missing`` is the fraction of
    cells without a value. From a private summary every number is an estimate, ``rows`` counts
    people, and ``missing`` is not known.
    """

    rows: int
    count: float
    cases: int | None
    missing: float | None
    means: np.ndarray
    products: np.ndarray
    noise: NoiseVariances = NoiseVariances()


def rounded(numbers: np.ndarray) -> list[float]:
    """Round numbers to the seven significant digits that a partner's summary file holds."""
    return [float(f"{number:.{_SIGNIFICANT_DIGITS}g}") for number in numbers]


def compute_sums(rows: Rows, design: Design, kind: Kind, missing: float) -> Sums:
    """Return the weighted means and centred sums of products of a partner's features and labels.

    ``rows`` is the partner's data, and ``design`` encodes its columns as features. A row weighs
    less if its person has other rows like it. ``kind`` is the label's type: "two classes",
    "classes", "amounts" (numbers) or "time". For a time to an event, the products are a Cox model's
    information and score instead. ``missing`` is the fraction of the table's cells without a value,
    which is only passed on to the result.
    """
    weights = rows.weights()
    count = weights.sum()
    width = design.width + rows.labels.shape[1]
    means = np.zeros(width)
    products = np.zeros((width, width))
    step = max(1, CELLS_AT_ONCE // width)
    for start in range(0, len(rows.labels), step):
        part = slice(start, start + step)
        block = np.c_[design.features(rows.cells, part), rows.labels[part]]
        means += weights[part] @ block / count
        block *= np.sqrt(weights[part])[:, None]
        products += block.T @ block
    products -= count * np.outer(means, means)
    if rows.times is not None:
        centred = design.features(rows.cells) - means[:-1]
        products = _cox_products(centred, rows.labels[:, 0], rows.times, weights, design.linear)
    cases = int(rows.labels.sum()) if kind in ("two classes", "time") else None
    return Sums(len(rows.labels), float(count), cases, missing, means, products)


def martingale_residuals(events: np.ndarray, times: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each row's event, 1 or 0, less the partner's own cumulative hazard up to its time."""
    _, time_index = np.unique(times, return_inverse=True)
    at_risk = np.bincount(time_index, weights)[::-1].cumsum()[::-1]
    return events - (np.bincount(time_index, weights * events) / at_risk).cumsum()[time_index]


def _cox_products(
    x: np.ndarray, events: np.ndarray, times: np.ndarray, weights: np.ndarray, linear: int
) -> np.ndarray:
    """Return a Cox model's information and score at zero, laid out like sums of products.

    The result is [[information, score], [score, the label's sum of squares]], with Breslow's
    treatment of ties. ``x`` is (rows, features), and its first ``linear`` features are linear.
    """
    _, time_index = np.unique(times, return_inverse=True)
    at_risk = np.bincount(time_index, weights)[::-1].cumsum()[::-1]
    events_by_time = np.bincount(time_index, weights * events)
    has_event = events_by_time > 0
    residuals = martingale_residuals(events, times, weights)
    hazard = events - residuals
    sums_by_time = np.stack([np.bincount(time_index, weights * column) for column in x.T], axis=1)
    risk_set_means = (sums_by_time[::-1].cumsum(axis=0)[::-1] / at_risk[:, None])[has_event]
    information = (x.T * weights * hazard) @ x
    information -= (risk_set_means.T * events_by_time[has_event]) @ risk_set_means
    score = x.T @ (weights * residuals)

    # A score has the variance of its information, so each row's label is given a variance of one,
    # or more if the linear features alone explain that much. The other features have no say in
    # this, since by chance they explain all of a small partner's rows.
    inverse = np.linalg.pinv(information[:linear, :linear], 1e-9, hermitian=True)
    explained = score[:linear] @ inverse @ score[:linear]
    squares = max(weights.sum() - 1, 1.05 * explained) if has_event.any() else 0.0
    return np.block([[information, score[:, None]], [score, squares]])
