"""This module computes exact Shapley, Banzhaf and leave-one-out values.

Each is a semivalue: a weighted mean of what a player adds to the coalitions of the other players.
"""

from functools import lru_cache
from math import comb
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from fedsweep.games.coalitions import all_coalitions, as_game

Semivalue = Literal["shapley", "banzhaf", "leave-one-out"]


def shapley(values: ArrayLike) -> np.ndarray:
    """Return each player's exact Shapley value, given 2^n utilities indexed by bit mask.

    The values sum to v(N) − v(∅), the utility of all the players less that of none.
    """
    return solve(as_game(values)[0], "shapley")


def banzhaf(values: ArrayLike) -> np.ndarray:
    """Return each player's Banzhaf value, given 2^n utilities indexed by bit mask.

    This is the player's mean marginal contribution to the 2^(n−1) coalitions of the others.
    """
    return solve(as_game(values)[0], "banzhaf")


def solve(games: np.ndarray, concept: Semivalue, omit_empty: bool = False) -> np.ndarray:
    """Return the players' exact values (..., n) for a batch of games of utilities (..., 2^n).

    Utilities are indexed by the coalition's bit mask, and ``concept`` is "shapley", "banzhaf" or
    "leave-one-out". With ``omit_empty``, a player's marginal contribution to the empty coalition is
    not counted in its value.
    """
    players = games.shape[-1].bit_length() - 1
    without, joined, weights = _marginal_pairs(players, concept)
    # Each player's first pair is the empty coalition and the player alone.
    first = 1 if omit_empty else 0
    # Subtracting before weighting gives a null player exactly zero, rather than rounding error.
    marginals = games[..., joined[:, first:]] - games[..., without[:, first:]]
    return marginals @ weights[first:]


@lru_cache(maxsize=16)
def _marginal_pairs(players: int, concept: Semivalue) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the pairs of coalitions whose differences are the players' marginal contributions.

    The results are the bit masks of the coalitions without each player, those of the same
    coalitions with the player, both (players, 2^(n−1)), and each pair's weight, (2^(n−1),).
    """
    members = all_coalitions(players)
    without = np.stack([np.flatnonzero(~members[:, i]) for i in range(players)])
    weight_by_size = {
        "shapley": [1 / (players * comb(players - 1, size)) for size in range(players)],
        "banzhaf": [0.5 ** (players - 1)] * players,
        "leave-one-out": [0.0] * (players - 1) + [1.0],
    }[concept]
    weights = np.array(weight_by_size)[members[without[0]].sum(axis=1)]
    return without, without | (1 << np.arange(players))[:, None], weights
