"""The differentially private mechanism: sums to which one person adds a bounded amount, with noise.

The guarantee rests on three facts.

1. A row's contribution to a release depends only on that row, the dictionary and earlier releases.
2. It is clipped to the release's bound, and a person's rows are averaged. So adding or removing a
   person moves the release by at most that bound.
3. Each release gets Gaussian noise in proportion to its bound. Their parts of ρ sum to the whole,
   and zCDP allows each release to depend on the noisy results of earlier ones.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from fedsweep.clients.sums import CELLS_AT_ONCE, Rows, person_row_weights, rounded
from fedsweep.partners.summaries import noise
from fedsweep.partners.summaries.calibration import (
    BUDGET_FRACTIONS,
    Calibration,
    Release,
    clip_norms,
    clipping_factors,
)
from fedsweep.partners.summaries.dictionary import Dictionary
from fedsweep.partners.summaries.encoding import encode
from fedsweep.partners.summaries.privacy import Privacy

_ROUNDING_MARGIN = 1.001
"""The noise is this much larger than the bound needs, to cover rounding errors in the sums."""


def private_releases(rows: Rows, dictionary: Dictionary, privacy: Privacy) -> dict[str, Release]:
    """Return a partner's differentially private vectors of sums, by names such as "counts".

    ``dictionary`` has the agreed columns, which say how ``rows`` become features. Each vector is
    clipped per person and gets Gaussian noise. Each call draws new noise, and so spends the (ε, δ)
    in ``privacy`` again.
    """
    releases: dict[str, Release] = {}
    for name in BUDGET_FRACTIONS[dictionary.outcome.kind]:
        known = Calibration(dictionary, dict(releases))
        deviation = noise_deviation(name, known, privacy)
        noisy = noise.add_gaussian_noise(clipped_sums(name, rows, known), deviation)
        releases[name] = Release(bound=known.bound(name), noise=deviation, values=rounded(noisy))
    return releases


def noise_deviation(release: str, known: Calibration, privacy: Privacy) -> float:
    """Return the standard deviation of the Gaussian noise for one vector of a partner's sums.

    ``release`` names the vector, such as "gram", and decides its part of the budget ``privacy``.
    Its clipping bound follows from ``known``, which holds the noisy vectors that were made before
    it.
    """
    fraction = BUDGET_FRACTIONS[known.dictionary.outcome.kind][release]
    multiplier = noise.noise_multiplier(privacy) / np.sqrt(fraction)
    return float(_ROUNDING_MARGIN * multiplier * known.bound(release))


def clipped_sums(release: str, rows: Rows, known: Calibration) -> np.ndarray:
    """Return one vector of sums over a partner's rows, clipped per person but without noise.

    ``release`` names the vector, such as "counts" or "gram". ``known`` has the clipping bounds and
    the means that follow from earlier noisy sums. The result must never leave the partner.
    """
    total = np.zeros(known.size(release))
    for block in _blocks(rows, known):
        total += _SUMS[release](block, known)
    return total


@dataclass(frozen=True)
class _Block:
    """Some of a partner's rows. The ``weights`` of all of one person's rows sum to 1."""

    cells: list[np.ndarray]
    labels: np.ndarray
    times: np.ndarray
    weights: np.ndarray

    def clipped_sum(self, vectors: np.ndarray, bound: float) -> np.ndarray:
        """Clip a vector for each row to ``bound``, and sum them with the rows' weights."""
        return self.weights @ clip_norms(vectors, bound)


def _blocks(rows: Rows, known: Calibration) -> Iterator[_Block]:
    """Yield the rows a few at a time, so that their features fit in memory.

    In each block, a row has the weight 1 / m if its person has m rows. ``known`` gives the number
    of features, which decides the size of a block.
    """
    weights = person_row_weights(rows.persons)
    times = np.zeros(len(weights)) if rows.times is None else rows.times
    step = max(1, CELLS_AT_ONCE // (known.features + rows.labels.shape[1]))
    for start in range(0, len(weights), step):
        part = slice(start, start + step)
        cells = [column[part] for column in rows.cells]
        yield _Block(cells, rows.labels[part], times[part], weights[part])


def _counts(block: _Block, known: Calibration) -> np.ndarray:
    """Count the people in a block of rows by their label, with each person's rows counting as one.

    Classes get a count each, and a numeric label gets only the total. For a time to an event, entry
    0 counts those with no event by the last interval's end, and entry i those with an event in
    interval i. ``known`` gives the kind of label and the intervals.
    """
    kind = known.dictionary.outcome.kind
    if kind == "amounts":
        return np.array([block.weights.sum()])
    if kind == "classes":
        return block.weights @ block.labels
    category = block.labels[:, 0].astype(int)
    if kind == "time":
        edges = known.interval_edges
        interval = np.searchsorted(edges, block.times).clip(min=1)
        category = np.where(block.times <= edges[-1], category * interval, 0)
    return np.bincount(category, block.weights, known.size("counts"))


def _follow_up(block: _Block, known: Calibration) -> np.ndarray:
    """Count the people in a block of rows by when their observation stopped, for survival data.

    The result has a count for the end of each of the time intervals in ``known``. Someone who left
    a quarter of the way through an interval counts as a quarter at its end, and as three quarters
    at its start. The time at risk in each interval follows from these counts.
    """
    edges = np.arange(len(known.interval_edges))
    position = np.interp(block.times, known.interval_edges, edges)
    nearness = np.maximum(0, 1 - np.abs(position[:, None] - edges[1:]))
    return block.clipped_sum(nearness, known.bound("follow_up"))


def _outcome_sum(block: _Block, known: Calibration) -> np.ndarray:
    """Sum a standardised numeric label over a block of rows, as an array of one entry.

    Each label is clipped to the bound in ``known``, and each person's rows are averaged.
    """
    return block.clipped_sum(block.labels, known.bound("outcome_sum"))


def _outcome_squares(block: _Block, known: Calibration) -> np.ndarray:
    """Sum the squared distances of a numeric label from its mean, over a block of rows.

    ``known`` gives the noisy mean, and the bound to which each square is clipped. Each person's
    rows are averaged. The result has one entry.
    """
    residuals, _ = _residuals_and_row_weights(block, known)
    return block.clipped_sum(residuals**2, known.bound("outcome_squares"))


def _feature_sums(block: _Block, known: Calibration) -> np.ndarray:
    """Sum the feature vectors of a block of rows, each clipped to the norm bound in ``known``.

    Each person's rows are averaged. A missing value counts as zero, the column's agreed centre.
    """
    features = np.nan_to_num(encode(known.dictionary, block.cells))
    return block.clipped_sum(features, known.bound("feature_sums"))


def _moment(block: _Block, known: Calibration) -> np.ndarray:
    """Return Xᵀy for a block of rows, as features × label columns, flattened.

    X is the centred features, and y is the label less its expected value. ``known`` gives the noisy
    means, and the bound to which each row's contribution is clipped. Each person's rows are
    averaged.
    """
    features = _centred_features(block, known)
    residuals, _ = _residuals_and_row_weights(block, known)
    norms = np.linalg.norm(features, axis=1) * np.linalg.norm(residuals, axis=1)
    weights = block.weights * clipping_factors(norms, known.bound("moment"))
    return ((features.T * weights) @ residuals).ravel()


def _gram(block: _Block, known: Calibration) -> np.ndarray:
    """Return XᵀX for the centred features of a block of rows, as its flattened lower triangle.

    Entries off the diagonal are multiplied by √2, as in ``pack_symmetric``. ``known`` gives the
    noisy means, and the bound to which each row's contribution is clipped. Each person's rows are
    averaged. For a time to an event, each row is weighted by its cumulative hazard.
    """
    features = _centred_features(block, known)
    _, row_weights = _residuals_and_row_weights(block, known)
    norms = row_weights * np.square(features).sum(axis=1)
    weights = block.weights * row_weights * clipping_factors(norms, known.bound("gram"))
    return pack_symmetric((features.T * weights) @ features)


_SUMS: dict[str, Callable[[_Block, Calibration], np.ndarray]] = {
    "counts": _counts,
    "follow_up": _follow_up,
    "outcome_sum": _outcome_sum,
    "outcome_squares": _outcome_squares,
    "feature_sums": _feature_sums,
    "moment": _moment,
    "gram": _gram,
}


def _centred_features(block: _Block, known: Calibration) -> np.ndarray:
    """Return a block of rows' features less their noisy means, clipped, as (rows, features).

    ``known`` gives the means and the bound on a row's norm. A missing value is put at the mean.

    Xᵀy and XᵀX use the same clipped features. They are then the sums of a true regression on
    slightly shortened rows, and the two errors of clipping nearly cancel in a partner's value.
    """
    centred = encode(known.dictionary, block.cells) - known.feature_means
    return clip_norms(np.nan_to_num(centred), known.radius)


def _residuals_and_row_weights(block: _Block, known: Calibration) -> tuple[np.ndarray, np.ndarray]:
    """Return each label less its expected value (rows × label columns), and each row's weight.

    The weights are for XᵀX. The expected value is the noisy mean in ``known``, and the weights are
    1, except for a time to an event. There, both the expected number of events and the weight are
    the cumulative hazard at the row's time, and follow-up is cut off where that reaches its limit.
    """
    kind = known.dictionary.outcome.kind
    if kind == "time":
        edges, hazards = known.interval_edges, known.cumulative_hazards
        last_time = np.interp(known.outcome_limit, hazards, edges)
        expected = np.interp(np.minimum(block.times, last_time), edges, hazards)
        events = block.labels[:, 0] * (block.times <= last_time)
        return (events - expected)[:, None], expected
    residuals = block.labels - known.outcome_means
    if kind == "amounts":
        residuals = residuals.clip(-known.outcome_limit, known.outcome_limit)
    return residuals, np.ones(len(residuals))


def pack_symmetric(matrix: np.ndarray) -> np.ndarray:
    """Return a symmetric matrix's lower triangle as a vector with the same Euclidean norm.

    An entry off the diagonal stands for two, so it is multiplied by √2.
    """
    rows, columns = np.tril_indices(len(matrix))
    return matrix[rows, columns] * np.where(rows == columns, 1, np.sqrt(2))


def unpack_symmetric(packed: np.ndarray, size: int) -> np.ndarray:
    """Rebuild a symmetric ``size`` × ``size`` matrix from its flattened lower triangle.

    This undoes ``pack_symmetric``, so entries off the diagonal are divided by √2.
    """
    rows, columns = np.tril_indices(size)
    matrix = np.zeros((size, size))
    entries = packed / np.where(rows == columns, 1, np.sqrt(2))
    matrix[rows, columns] = matrix[columns, rows] = entries
    return matrix
