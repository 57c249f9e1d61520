"""The nucleolus, prenucleolus and least core of any game, by a sequence of linear programs.

A coalition's excess is v(S) − x(S). The nucleolus (Schmeidler, 1969) makes the largest excess as
small as possible, then the next largest, and so on. Each program settles one level. It may fix only
the coalitions with a positive dual: others can be tight at the vertex the solver happened to return
and slack elsewhere on the optimal face.

A program lists only the coalitions that have been found to matter and adds the most violated until
none is left, so its size does not grow with 2^n.

As with ``shapley``, v(∅) is the baseline: it is subtracted from every value.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fedsweep.errors import InputError
from fedsweep.games.coalitions import as_game
from fedsweep.games.subsets import subset_sums

# HiGHS's tolerances are absolute, so every game is brought to this size before it is solved.
_SIZE = 1e3
_TOLERANCE = 1e-9
_BATCH = 64


class LeastCore(NamedTuple):
    payoffs: np.ndarray
    """The prenucleolus: the least core is a set, and this member of it treats equals equally."""
    epsilon: float
    """The smallest possible largest excess. The core is empty exactly when it is positive."""


def prenucleolus(values: ArrayLike) -> np.ndarray:
    """The prenucleolus of 2^n values, n ≤ 20. It always exists; its sum is v(N) − v(∅)."""
    return _solve(values, rational=False)


def nucleolus(values: ArrayLike) -> np.ndarray:
    """The nucleolus of a game of 2^n values, n ≤ 20: nobody gets less than they make alone.

    Raises InputError where the players alone make more than all together, since none exists then.
    """
    return _solve(values, rational=True)


def least_core(values: ArrayLike) -> LeastCore:
    """Payoffs that minimise the largest excess over proper coalitions, and that excess."""
    game, players = as_game(values)
    if players < 2:
        raise InputError("a least core needs at least 2 players")
    payoffs = prenucleolus(game)
    return LeastCore(payoffs, float((game - game[0] - subset_sums(payoffs))[1:-1].max()))


def _solve(values: ArrayLike, rational: bool) -> np.ndarray:
    """Solve for the gains over standing alone, which keeps large additive parts out of the LP."""
    game, players = as_game(values)
    exponent = np.frexp(np.abs(game).max())[1]
    unit = np.ldexp(game, -exponent)
    alone = unit[1 << np.arange(players)] - unit[0]
    gains = unit - unit[0] - subset_sums(alone)
    if rational and gains[-1] < 0:
        if gains[-1] < -4 * players**2 * np.finfo(float).eps:
            raise InputError(
                f"this game has no nucleolus: its players make {np.ldexp(alone.sum(), exponent):g} "
                f"alone but only {game[-1] - game[0]:g} together; the prenucleolus always exists"
            )
        gains[-1] = 0
    scale = np.abs(gains).max() / _SIZE
    extra = _minimise_excesses(gains / scale, players, rational) * scale if scale else 0.0
    return np.ldexp(alone + extra, exponent) + 0.0


def _minimise_excesses(game: np.ndarray, players: int, rational: bool) -> np.ndarray:
    """At most n − 1 levels: each takes a dimension from the directions the payoffs may move in."""
    payoffs = np.full(players, game[-1] / players)
    settled = np.ones((1, players))
    # The singletons keep every program bounded: any move takes from somebody.
    listed = 1 << np.arange(players)
    while len(settled) < players:
        directions = np.linalg.svd(settled)[2][len(settled) :]
        movable = np.zeros(len(game), dtype=bool)
        for direction in directions:
            movable |= np.abs(subset_sums(direction)) > _TOLERANCE
        listed = listed[movable[listed]]
        while True:
            members = (listed[:, None] >> np.arange(players) & 1).astype(float)
            payoffs, level, duals = _level(members, game[listed], settled, payoffs, rational)
            above = np.where(movable, game - subset_sums(payoffs) - level, 0)
            above[listed] = 0
            violated = np.flatnonzero(above > _TOLERANCE)
            if not violated.size:
                break
            if violated.size > _BATCH:
                violated = violated[np.argpartition(above[violated], -_BATCH)[-_BATCH:]]
            listed = np.concatenate([listed, violated])
        for row in members[duals > _TOLERANCE]:
            wider = np.vstack([settled, row])
            if np.linalg.matrix_rank(wider) > len(settled):
                settled = wider
    return payoffs


def _level(
    members: np.ndarray, worth: np.ndarray, settled: np.ndarray, start: np.ndarray, rational: bool
) -> tuple[np.ndarray, float, np.ndarray]:
    """Minimise the largest excess of ``members`` while ``settled`` keep their pay at ``start``."""
    from scipy.optimize import linprog

    players = len(start)
    result = linprog(
        c=np.append(np.zeros(players), 1),
        A_ub=-np.column_stack([members, np.ones(len(members))]),
        b_ub=-worth,
        A_eq=np.column_stack([settled, np.zeros(len(settled))]),
        b_eq=settled @ start,
        bounds=[(0 if rational else None, None)] * players + [(None, None)],
        method="highs-ds",
        options={"presolve": False, "primal_feasibility_tolerance": _TOLERANCE},
    )
    if not result.success:
        raise ArithmeticError(f"a linear program for the nucleolus failed: {result.message}")
    payoffs = np.maximum(result.x[:-1], 0) if rational else result.x[:-1]
    return payoffs, result.x[-1], -result.ineqlin.marginals
