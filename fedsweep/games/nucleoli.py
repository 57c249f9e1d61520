"""This module finds a game's nucleolus, prenucleolus and least core by linear programming.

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
_GAME_SCALE = 1e3
_TOLERANCE = 1e-9
_BATCH = 64
"""The most coalitions that are added to a linear program at a time."""


class LeastCore(NamedTuple):
    """A payoff for each player that lies in a game's least core, and the largest excess there."""

    payoffs: np.ndarray
    """The prenucleolus: the least core is a set, and this member of it treats equals equally."""
    epsilon: float
    """The smallest possible largest excess. The core is empty exactly when it is positive."""


def prenucleolus(values: ArrayLike) -> np.ndarray:
    """Return each player's payoff in the prenucleolus of a game of 2^n utilities, n ≤ 20.

    The prenucleolus always exists, and its payoffs sum to v(N) − v(∅).
    """
    return _solve(values, rational=False)


def nucleolus(values: ArrayLike) -> np.ndarray:
    """Return each player's payoff in the nucleolus of a game of 2^n utilities, n ≤ 20.

    Nobody gets less than they make alone. Raises InputError where the players alone make more than
    all together, since no nucleolus exists then.
    """
    return _solve(values, rational=True)


def least_core(values: ArrayLike) -> LeastCore:
    """Return payoffs that minimise the largest excess of any proper coalition, and that excess.

    ``values`` holds the game's 2^n utilities. A coalition's excess is its utility less its members'
    payoffs.
    """
    game, players = as_game(values)
    if players < 2:
        raise InputError("a least core needs at least 2 players")
    payoffs = prenucleolus(game)
    excesses = game - game[0] - subset_sums(payoffs)
    return LeastCore(payoffs, float(excesses[1:-1].max()))


def _solve(values: ArrayLike, rational: bool) -> np.ndarray:
    """Return a game's nucleolus if ``rational`` is true, and otherwise its prenucleolus.

    ``rational`` asks for individual rationality: no player gets less than they make alone.
    """
    game, players = as_game(values)
    exponent = np.frexp(np.abs(game).max())[1]
    normalised = np.ldexp(game, -exponent)
    alone = normalised[1 << np.arange(players)] - normalised[0]
    # Solving for the gains over standing alone keeps large additive parts out of the programs.
    gains = normalised - normalised[0] - subset_sums(alone)
    if rational and gains[-1] < 0:
        if gains[-1] < -4 * players**2 * np.finfo(float).eps:
            raise InputError(
                f"this game has no nucleolus: its players make {np.ldexp(alone.sum(), exponent):g} "
                f"alone but only {game[-1] - game[0]:g} together; the prenucleolus always exists"
            )
        gains[-1] = 0
    scale = np.abs(gains).max() / _GAME_SCALE
    extra = _minimise_excesses(gains / scale, players, rational) * scale if scale else 0.0
    return np.ldexp(alone + extra, exponent) + 0.0


def _minimise_excesses(game: np.ndarray, players: int, rational: bool) -> np.ndarray:
    """Return the payoffs that minimise the largest excess, then the next largest, and so on.

    ``game`` holds the 2^players utilities, and a coalition's excess is its utility less its
    members' payoffs. If ``rational`` is true, no payoff is negative.
    """
    payoffs = np.full(players, game[-1] / players)
    # Each row is a coalition whose total payoff is fixed. The grand coalition's always is.
    settled = np.ones((1, players))
    # The singletons keep every program bounded: any move takes from somebody.
    listed = 1 << np.arange(players)
    # There are at most n − 1 levels, since each takes a dimension from the directions in which the
    # payoffs may move.
    while len(settled) < players:
        movable = _movable_coalitions(settled)
        listed = listed[movable[listed]]
        while True:
            members = (listed[:, None] >> np.arange(players) & 1).astype(float)
            payoffs, level, duals = _minimise_largest_excess(
                members, game[listed], settled, payoffs, rational
            )
            violations = np.where(movable, game - subset_sums(payoffs) - level, 0)
            violations[listed] = 0
            violated = _most_violated(violations)
            if not violated.size:
                break
            listed = np.concatenate([listed, violated])
        for row in members[duals > _TOLERANCE]:
            extended = np.vstack([settled, row])
            if np.linalg.matrix_rank(extended) > len(settled):
                settled = extended
    return payoffs


def _movable_coalitions(settled: np.ndarray) -> np.ndarray:
    """Return whether each of the 2^n coalitions' total payoff can still change.

    ``settled`` has a row of zeros and ones for each coalition whose total payoff is fixed.
    """
    directions = np.linalg.svd(settled)[2][len(settled) :]
    movable = np.zeros(2 ** settled.shape[1], dtype=bool)
    for direction in directions:
        movable |= np.abs(subset_sums(direction)) > _TOLERANCE
    return movable


def _most_violated(violations: np.ndarray) -> np.ndarray:
    """Return the indices of the most violated constraints, to add to a linear program.

    ``violations`` says by how much each constraint is broken. Only those above the numerical
    tolerance count, and at most ``_BATCH`` of the largest are returned, in no particular order.
    """
    violated = np.flatnonzero(violations > _TOLERANCE)
    if violated.size > _BATCH:
        return violated[np.argpartition(violations[violated], -_BATCH)[-_BATCH:]]
    return violated


def _minimise_largest_excess(
    members: np.ndarray,
    utilities: np.ndarray,
    settled: np.ndarray,
    start: np.ndarray,
    rational: bool,
) -> tuple[np.ndarray, float, np.ndarray]:
    """Solve one linear program that minimises the largest excess among some coalitions.

    Returns the payoffs, that largest excess, and each coalition's dual value.

    Args:
        members: The coalitions, as rows of zeros and ones (coalitions × players).
        utilities: The utility of each of those coalitions.
        settled: Further coalitions, whose total payoff must stay as it is in ``start``.
        start: The current payoff of each player.
        rational: Whether payoffs must be non-negative.
    """
    from scipy.optimize import linprog

    players = len(start)
    result = linprog(
        c=np.append(np.zeros(players), 1),
        A_ub=-np.column_stack([members, np.ones(len(members))]),
        b_ub=-utilities,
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
