"""This module estimates Shapley values by regression on coalitions paired with their complements.

Let b_s be the slopes of utility on membership among the coalitions of size s. A Shapley value is an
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
"""The strength of the ridge penalty. It was chosen on the games of federated rounds on digit
images, where errors hardly change from 2 to 6.
"""


def least_budget(players: int) -> int:
    """Return the fewest coalitions from which regression can estimate Shapley values.

    That covers the empty and grand coalitions, each player alone and left out, one more coalition
    and its complement for each player's coefficient, and a few such pairs to spare.
    """
    return 2 + 2 * (2 * players + 6)


def draw(
    utility: Callable[[np.ndarray], np.ndarray], players: int, budget: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample at most ``budget`` coalitions from which to estimate Shapley values by regression.

    The result is a boolean matrix (coalitions × players). The even rows are the empty coalition and
    then distinct coalitions of up to half the players. Each is followed by its complement.
    ``utility`` is not called, since the draw does not depend on the utilities.
    """
    counts = _allocate_pairs(players, budget // 2 - 1)
    drawn = [_draw_distinct(players, size, count, rng) for size, count in counts.items()]
    smaller = np.concatenate([np.zeros((1, players), dtype=bool), *drawn])
    return np.stack([smaller, ~smaller], axis=1).reshape(-1, players)


def _count_pairs(players: int, size: int) -> int:
    """Count the ways to split the players into two coalitions, the smaller of ``size`` players.

    That is C(players, size), or half of it if the two coalitions are equally large.
    """
    return comb(players, size) // (2 if 2 * size == players else 1)


def _allocate_pairs(players: int, pairs: int) -> dict[int, int]:
    """Decide how many coalitions of each size to sample, and return the count by size.

    Each coalition is evaluated with its complement, so sizes go up to half the players, and
    ``pairs`` is the total to divide. Every coalition of one player is included, since utilities in
    a round of training vary most there. The other sizes get equally many, and a size that has too
    few coalitions passes the rest on. The middle size is its own complement, so it gets half as
    many.
    """
    counts = {1: players}
    left = pairs - players
    for size in range(2, players // 2 + 1):
        sizes_left = players - 2 * size + 1
        even_share = -(-2 * left // sizes_left)  # This division rounds up.
        counts[size] = min(_count_pairs(players, size), left, even_share)
        left -= counts[size]
    return counts


def _draw_distinct(players: int, size: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw ``count`` different coalitions of one size uniformly, as a matrix (count × players).

    At exactly half the players, only coalitions that hold player 0 are drawn, so that none is the
    complement of another.
    """
    if _count_pairs(players, size) <= 4 * count:
        # In lexicographic order, the coalitions that hold player 0 come first.
        candidates = np.array(list(combinations(range(players), size)))
        chosen = candidates[rng.choice(_count_pairs(players, size), count, replace=False)]
        members = np.zeros((count, players), dtype=bool)
        np.put_along_axis(members, chosen, True, axis=1)
        return members
    drawn: dict[bytes, np.ndarray] = {}
    while len(drawn) < count:
        members = rng.permuted(np.tile(np.arange(players) < size, (count - len(drawn), 1)), axis=1)
        if 2 * size == players:
            members ^= ~members[:, :1]
        drawn.update((row.tobytes(), row) for row in members)
    return np.array(list(drawn.values()))


def solve(
    coalitions: np.ndarray, utilities: np.ndarray, omit_empty: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return the estimated Shapley values and their standard errors, each of shape (players,).

    ``coalitions`` must be in the order that ``draw`` returned, with their ``utilities``.
    ``omit_empty`` leaves out what a player adds to the empty coalition. The cost is O(coalitions ×
    players²).
    """
    players = coalitions.shape[1]
    members = coalitions[2::2]
    differences = utilities[2::2] - utilities[3::2]
    sizes = members.sum(1)
    counts = np.bincount(sizes)
    unseen_by_size = [
        1 - int(count) / _count_pairs(players, size) for size, count in enumerate(counts)
    ]
    unseen = np.array(unseen_by_size)[sizes]
    # Each pair's part in the mean over sizes, and the weight that makes its slope a plain sum.
    part = np.where(2 * sizes == players, 0.5, 1) / counts[sizes] / (players - 1)
    weights = part * players * (players - 1) / (sizes * (players - sizes))
    centred = members - sizes[:, None] / players

    # The sizes whose pairs were all evaluated are summed exactly.
    sampled = unseen > 0
    values = (utilities[1] - utilities[0]) / players + (weights * differences * ~sampled) @ centred
    if omit_empty:
        values -= (utilities[2::2][sizes == 1] - utilities[0]) @ members[sizes == 1] / players

    singleton_slopes = differences[sizes == 1] @ centred[sizes == 1]
    slopes, stderr = _regress(
        centred[sampled],
        differences[sampled],
        sizes[sampled],
        weights[sampled],
        unseen[sampled],
        mass=part[sampled].sum(),
        guess=singleton_slopes / (np.linalg.norm(singleton_slopes) or 1),
    )
    return values + slopes - slopes.mean(), stderr


def _regress(
    centred: np.ndarray,
    differences: np.ndarray,
    sizes: np.ndarray,
    weights: np.ndarray,
    unseen: np.ndarray,
    *,
    mass: float,
    guess: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the part of each Shapley value that comes from coalition sizes that were sampled.

    Returns that part and its standard error, each (players,). A pair is a coalition and its
    complement. The difference of their utilities is regressed on membership, with a slope for each
    player.

    With barely more pairs than players, least squares would amplify noise. So the slopes shrink
    towards a multiple of ``guess``, and the residuals' own slopes are added back, which removes
    most of that bias. An additive game is recovered exactly.

    Args:
        centred: Membership of each pair's smaller coalition, less its mean, (pairs, players).
        differences: The smaller coalition's utility less its complement's, (pairs,).
        sizes: The size of the smaller coalition, (pairs,).
        weights: Each pair's weight in the regression, (pairs,).
        unseen: For each pair, the fraction of the pairs of its size that were not drawn.
        mass: The total weight of these sizes in the mean over all sizes.
        guess: A unit vector in the expected direction of the slopes, or zeros, (players,).
    """
    from scipy.special import stdtrit

    pairs, players = centred.shape
    design = np.column_stack([centred, centred @ guess, _size_columns(sizes, players)])
    ridge = mass * _SHRINKAGE * (players / pairs) ** 2
    gram = design.T @ (design * weights[:, None])
    gram[range(players), range(players)] += ridge
    influence = design @ np.linalg.pinv(gram, rcond=1e-12, hermitian=True) * weights[:, None]
    leverage = np.einsum("ij,ij->i", influence, design)
    residuals = differences - design @ (differences @ influence)
    effect = (mass + ridge) * influence[:, :players] + mass * influence[:, players, None] * guess

    # Leave-one-out residuals, with the correction for a finite population.
    terms = effect**2 * (unseen * (residuals / np.maximum(1 - leverage, 1e-6)) ** 2)[:, None]
    variances = terms.sum(0)
    # A variance that rests on a few large residuals has few degrees of freedom (Satterthwaite).
    concentration = np.square(terms / np.where(variances > 0, variances, 1)).sum(0)
    degrees_of_freedom = np.clip(
        2 / np.maximum(concentration, 1 / pairs), 2, max(2, pairs - leverage.sum())
    )
    return differences @ effect, stdtrit(degrees_of_freedom, 0.975) / 1.96 * np.sqrt(variances)


def _size_columns(sizes: np.ndarray, players: int) -> np.ndarray:
    """Return columns of a design matrix that model the effect of a coalition's size on utility.

    ``sizes`` has the size of the smaller side of each sampled pair of a coalition and its
    complement, and the result has a row for each pair. There is an indicator column for each size,
    or a piecewise linear basis where the pairs are few. Coalitions of exactly half the players get
    zeros.
    """
    knots = np.unique(sizes[2 * sizes < players])
    max_knots = max(2, len(sizes) // 8)
    if len(knots) > max_knots:
        knots = np.unique(np.geomspace(knots[0], knots[-1], max_knots).round())
    columns = [np.interp(sizes, knots, unit) for unit in np.eye(len(knots))]
    return np.reshape(columns, (len(knots), len(sizes))).T * (2 * sizes < players)[:, None]
