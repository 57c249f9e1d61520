"""This module lists a game's coalitions, and validates a game's vector of utilities.

A coalition is written either as a bit mask, in which player i is bit i, or as a row of a boolean
matrix (coalitions × players).
"""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from fedsweep.errors import InputError

MAX_PLAYERS = 20
"""The most players whose coalitions are ever listed in full."""


@lru_cache(maxsize=16)
def all_coalitions(players: int) -> np.ndarray:
    """Return a read-only boolean matrix (2^players, players) of each coalition's members.

    Row k is the coalition whose bit mask is k.
    """
    members = (np.arange(2**players)[:, None] >> np.arange(players) & 1).astype(bool)
    members.flags.writeable = False
    return members


def as_game(values: ArrayLike) -> tuple[np.ndarray, int]:
    """Validate a game's 2^n utilities, and return them as floats with the number of players n."""
    try:
        game = np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"a game is a vector of numbers: {error}") from error
    players = game.size.bit_length() - 1
    if game.ndim != 1 or players < 1 or game.size != 2**players:
        raise InputError(f"a game is a vector of 2^n values, but this has shape {game.shape}")
    if players > MAX_PLAYERS:
        raise InputError(f"this game has {players} players; the limit is {MAX_PLAYERS}")
    if not np.isfinite(game).all():
        raise InputError("a game's values must be finite")
    return game, players
