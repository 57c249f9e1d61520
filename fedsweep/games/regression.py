"""Shapley values by regression on coalitions paired with their complements.

Let b_s be the slopes of worth on membership among the coalitions of size s. A Shapley value is an
equal part of the gain plus the mean of b_1 … b_(n−1), and b_s + b_(n−s) are the slopes of
v(S) − v(complement). So a size whose pairs were all evaluated is solved exactly, and one weighted
regression serves the rest. Sampling every size equally is sampling by leverage score (Musco and
Witter, 2025).
"""

from collections.abc import Callable
from itertools import combinations
from math import comb

import numpy as np

_SHRINKAGE = 3.0
"""Chosen on round games of digits; errors hardly change from 2 to 6."""


def least_budget(players: int) -> int:
    """Each player alone and left out, then a pair for every slope and a few to spare."""
    return 2 + 2 * (2 * players + 6)


def draw(
    worth: Callable[[np.ndarray], np.ndarray], players: int, budget: int, rng: np.random.Generator
) -> np.ndarray:
    """The empty coalition, then distinct ones up to half size, each before its complement."""
    counts = _allocate(players, budget // 2 - 1)
    drawn = [_distinct(players, size, count, rng) for size, count in counts.items()]
    smaller = np.concatenate([np.zeros((1, players), dtype=bool), *drawn])
    return np.stack([smaller, ~smaller], axis=1).reshape(-1, players)


def _pairs(players: int, size: int) -> int:
    return comb(players, size) // (2 if 2 * size == players else 1)


def _allocate(players: int, pairs: int) -> dict[int, int]:
    """Pairs by size: all single players, where round games vary most, then equally many of each.

    A size that has too few passes the rest on. The middle size is its own complement, so gets half.
    """
    counts, left = {1: players}, pairs - players
    for size in range(2, players // 2 + 1):
        sizes_left = players - 2 * size + 1
        counts[size] = min(_pairs(players, size), left, -(-2 * left // sizes_left))
        left -= counts[size]
    return counts


def _distinct(players: int, size: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """A uniform sample without replacement. At the middle size, player 0 marks a pair's first."""
    if _pairs(players, size) <= 4 * count:
        # In lexicographic order, the coalitions that hold player 0 come first.
        every = np.array(list(combinations(range(players), size)))
        chosen = every[rng.choice(_pairs(players, size), count, replace=False)]
        members = np.zeros((count, players), dtype=bool)
        np.put_along_axis(members, chosen, True, axis=1)
        return members
    found: dict[bytes, np.ndarray] = {}
    while len(found) < count:
        members = rng.permuted(np.tile(np.arange(players) < size, (count - len(found), 1)), axis=1)
        if 2 * size == players:
            members ^= ~members[:, :1]
        found.update((row.tobytes(), row) for row in members)
    return np.array(list(found.values()))


def solve(
    coalitions: np.ndarray, worths: np.ndarray, omit_empty: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Values and standard errors from the rows of ``draw``. O(rows × players²)."""
    players = coalitions.shape[1]
    members, lead = coalitions[2::2], worths[2::2] - worths[3::2]
    sizes = members.sum(1)
    counts = np.bincount(sizes)
    unseen = np.array([1 - int(n) / _pairs(players, s) for s, n in enumerate(counts)])[sizes]
    # Each pair's part in the mean over sizes, and the weight that makes its slope a plain sum.
    part = np.where(2 * sizes == players, 0.5, 1) / counts[sizes] / (players - 1)
    weights = part * players * (players - 1) / (sizes * (players - sizes))
    centred = members - sizes[:, None] / players

    sampled = unseen > 0
    values = (worths[1] - worths[0]) / players + (weights * lead * ~sampled) @ centred
    if omit_empty:
        values -= (worths[2::2][sizes == 1] - worths[0]) @ members[sizes == 1] / players
    alone = lead[sizes == 1] @ centred[sizes == 1]
    slopes, stderr = _regress(
        *(array[sampled] for array in (centred, lead, sizes, weights, unseen)),
        mass=part[sampled].sum(),
        guess=alone / (np.linalg.norm(alone) or 1),
    )
    return values + slopes - slopes.mean(), stderr


def _regress(
    centred: np.ndarray,
    lead: np.ndarray,
    sizes: np.ndarray,
    weights: np.ndarray,
    unseen: np.ndarray,
    *,
    mass: float,
    guess: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The sampled sizes' part of the values, and its standard errors.

    With barely more pairs than players, least squares would amplify noise. So the slopes shrink
    towards a multiple of ``guess``, and the residuals' own slopes are added back, which removes
    most of that bias. An additive game is recovered exactly.
    """
    from scipy.special import stdtrit

    pairs, players = centred.shape
    design = np.column_stack([centred, centred @ guess, _levels(sizes, players)])
    ridge = mass * _SHRINKAGE * (players / pairs) ** 2
    gram = design.T @ (design * weights[:, None])
    gram[range(players), range(players)] += ridge
    influence = design @ np.linalg.pinv(gram, rcond=1e-12, hermitian=True) * weights[:, None]
    leverage = np.einsum("ij,ij->i", influence, design)
    residuals = lead - design @ (lead @ influence)
    effect = (mass + ridge) * influence[:, :players] + mass * influence[:, players, None] * guess

    # Leave-one-out residuals, with the correction for a finite population.
    terms = effect**2 * (unseen * (residuals / np.maximum(1 - leverage, 1e-6)) ** 2)[:, None]
    variances = terms.sum(0)
    # A variance that rests on a few large residuals has few degrees of freedom (Satterthwaite).
    spread = np.square(terms / np.where(variances > 0, variances, 1)).sum(0)
    freedom = np.clip(2 / np.maximum(spread, 1 / pairs), 2, max(2, pairs - leverage.sum()))
    return lead @ effect, stdtrit(freedom, 0.975) / 1.96 * np.sqrt(variances)


def _levels(sizes: np.ndarray, players: int) -> np.ndarray:
    """Columns for what size alone explains: one per size, or a broken line where pairs are few."""
    knots, most = np.unique(sizes[2 * sizes < players]), max(2, len(sizes) // 8)
    if len(knots) > most:
        knots = np.unique(np.geomspace(knots[0], knots[-1], most).round())
    columns = [np.interp(sizes, knots, unit) for unit in np.eye(len(knots))]
    return np.reshape(columns, (len(knots), len(sizes))).T * (2 * sizes < players)[:, None]
