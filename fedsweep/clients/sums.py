"""All that the rule needs of a partner's rows: their means, and their sums of products."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedsweep.clients.features import Design

Kind = Literal["two classes", "classes", "amounts", "time"]

MAX_CLASSES = 100
"""The most classes that rows can be valued with."""
CELLS_AT_ONCE = 4_000_000
_DIGITS = 7


@dataclass(frozen=True)
class Rows:
    """One partner's rows. ``labels`` is rows × outputs: amounts, or indicators of classes.

    Rows with one number in ``groups`` are one person's.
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
        """A person's rows count for less each, as far as their labels go together.

        Otherwise a model would be credited with remembering people.
        """
        if self.groups is None or not np.ptp(self.labels, axis=0).any():
            return np.ones(len(self.labels))
        _, group, sizes = np.unique(self.groups, return_inverse=True, return_counts=True)
        centred = self.labels - self.labels.mean(axis=0)
        squares = np.square(centred).sum()
        across = sum(np.square(np.bincount(group, column)).sum() for column in centred.T) - squares
        correlation = across / max(1, sizes @ (sizes - 1)) / (squares / len(centred))
        return 1 / (1 + (sizes[group] - 1) * np.clip(correlation, 0, 1))


def parts_of_a_person(persons: np.ndarray) -> np.ndarray:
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
    """``means`` and ``products`` are of the features and then the outputs, about those means.

    ``count`` is how many independent rows the ``rows`` are worth. ``missing`` is a share of cells.
    From a private summary every number is an estimate, ``rows`` counts people, and ``missing`` is
    not known.
    """

    rows: int
    count: float
    cases: int | None
    missing: float | None
    means: np.ndarray
    products: np.ndarray
    noise: NoiseVariances = NoiseVariances()


def rounded(numbers: np.ndarray) -> list[float]:
    """Return numbers to the seven digits that a summary holds."""
    return [float(f"{number:.{_DIGITS}g}") for number in numbers]


def sums_of(rows: Rows, design: Design, kind: Kind, missing: float) -> Sums:
    weights, total, width = rows.weights(), len(rows.labels), design.width + rows.labels.shape[1]
    means, products, count = np.zeros(width), np.zeros((width, width)), weights.sum()
    step = max(1, CELLS_AT_ONCE // width)
    for part in (slice(start, start + step) for start in range(0, total, step)):
        block = np.c_[design.features(rows.cells, part), rows.labels[part]]
        means += weights[part] @ block / count
        block *= np.sqrt(weights[part])[:, None]
        products += block.T @ block
    products -= count * np.outer(means, means)
    if rows.times is not None:
        centred = design.features(rows.cells) - means[:-1]
        products = _cox(centred, rows.labels[:, 0], rows.times, weights, design.linear)
    cases = int(rows.labels.sum()) if kind in ("two classes", "time") else None
    return Sums(total, float(count), cases, missing, means, products)


def _cox(
    x: np.ndarray, events: np.ndarray, times: np.ndarray, weights: np.ndarray, linear: int
) -> np.ndarray:
    """The information and the score of a Cox model at zero, with Breslow's treatment of ties.

    The score sums the martingale residuals of the partner's own cumulative hazard. A score has the
    variance of its information, so each row's label is given a variance of one, or more if the
    first ``linear`` features alone explain that much. The random features have no say in this,
    since by chance they explain all of a small partner's rows.
    """
    _, moment = np.unique(times, return_inverse=True)
    at_risk = np.bincount(moment, weights)[::-1].cumsum()[::-1]
    ended = np.bincount(moment, weights * events)
    hazard = (ended / at_risk).cumsum()[moment]
    left = np.stack([np.bincount(moment, weights * column) for column in x.T], axis=1)
    usual = (left[::-1].cumsum(axis=0)[::-1] / at_risk[:, None])[ended > 0]
    information = (x.T * weights * hazard) @ x - (usual.T * ended[ended > 0]) @ usual
    score = x.T @ (weights * (events - hazard))
    inverse = np.linalg.pinv(information[:linear, :linear], 1e-9, hermitian=True)
    explained = score[:linear] @ inverse @ score[:linear]
    squares = max(weights.sum() - 1, 1.05 * explained) * ended.any()
    return np.block([[information, score[:, None]], [score, squares]])
