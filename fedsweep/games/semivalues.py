"""Exact values that average a player's marginal contributions: Shapley, Banzhaf, leave-one-out."""

from functools import lru_cache
from math import comb
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from fedsweep.games.coalitions import all_coalitions, as_game

Semivalue = Literal["shapley", "banzhaf", "leave-one-out"]


def shapley(values: ArrayLike) -> np.ndarray:
    """Shapley values of a game of 2^n values. They sum to v(N) − v(∅)."""
    return solve(as_game(values)[0], "shapley")


def banzhaf(values: ArrayLike) -> np.ndarray:
    """Banzhaf values: each player's mean marginal contribution over the 2^(n−1) coalitions."""
    return solve(as_game(values)[0], "banzhaf")


def solve(games: np.ndarray, concept: Semivalue, omit_empty: bool = False) -> np.ndarray:
    """Solve many games at once: (..., 2^n) values to (..., n).

    Marginals are taken first, so that a null player gets exactly zero rather than rounding error.
    ``omit_empty`` leaves out each player's first, which is what it adds to the empty coalition.
    """
    players = games.shape[-1].bit_length() - 1
    without, joined, weights = _marginals(players, concept)
    first = int(omit_empty)
    return (games[..., joined[:, first:]] - games[..., without[:, first:]]) @ weights[first:]


@lru_cache(maxsize=16)
def _marginals(players: int, concept: Semivalue) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each player the coalitions without and with it, and the weight of each such pair."""
    members = all_coalitions(players)
    without = np.stack([np.flatnonzero(~members[:, i]) for i in range(players)])
    by_size = {
        "shapley": [1 / (players * comb(players - 1, size)) for size in range(players)],
        "banzhaf": [0.5 ** (players - 1)] * players,
        "leave-one-out": [0.0] * (players - 1) + [1.0],
    }[concept]
    weights = np.array(by_size)[members[without[0]].sum(axis=1)]
    return without, without | (1 << np.arange(players))[:, None], weights
