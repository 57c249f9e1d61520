"""This module lists the solution concepts, such as the Shapley value, that solve stored games.

It also turns a user's own function into such a concept.
"""

import importlib
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from fedsweep.errors import InputError, explain
from fedsweep.games.nucleoli import prenucleolus
from fedsweep.games.semivalues import solve


@dataclass(frozen=True)
class Concept:
    """A solution concept: a way to turn the utilities of coalitions into a value for each player.

    Attributes:
        meaning: A phrase that describes the concept in reports.
        solve: Maps games (..., 2^n) to values (..., n). Its argument ``omit_empty`` says whether
            to leave out what each player adds to the empty coalition.
        linear: Whether the values are linear in the game. Only then is there a term to omit.
        by_round: Whether each round is solved separately. If not, ``solve`` gets a single game,
            the weighted sum of a run's rounds.
        estimated: Whether this is the concept that a sample of the coalitions estimates.
        most_clients: The largest number of clients that it can solve for, if there is a limit.
        models_needed: Maps a number of players to how many non-empty coalitions the concept looks
            at, if that is not all of them.
    """

    meaning: str
    solve: Callable[..., np.ndarray]
    linear: bool = True
    by_round: bool = True
    estimated: bool = False
    most_clients: int | None = None
    models_needed: Callable[[int], int] | None = None


Rule = Callable[[np.ndarray], ArrayLike]
"""A user's function from a game's 2^n values, indexed by bit mask, to a number for each player."""

CONCEPTS = {
    "shapley": Concept(
        "each round is solved by the Shapley value",
        partial(solve, concept="shapley"),
        estimated=True,
    ),
    "banzhaf": Concept(
        "each round is solved by the Banzhaf value", partial(solve, concept="banzhaf")
    ),
    "leave-one-out": Concept(
        "a client gets what the grand coalition loses without it",
        partial(solve, concept="leave-one-out"),
        models_needed=lambda players: min(players + 1, 2**players - 1),
    ),
    "prenucleolus": Concept(
        "the round-weighted game is solved by its prenucleolus",
        lambda game, omit_empty: prenucleolus(game - game[0]),
        linear=False,
        by_round=False,
        most_clients=12,
    ),
}


def custom_concept(name: str, rule: Rule) -> Concept:
    """Wrap a user's function, ``rule``, as a way to value clients in place of the Shapley value.

    It is called for each round of training with the utilities of all 2^n coalitions, and must
    return n finite values, one for each client. If it fails or returns the wrong shape, the
    InputError refers to it as ``name``.
    """

    def solve_one(game: np.ndarray) -> np.ndarray:
        """Return the rule's value for each player of one game, after validating its result."""
        players = len(game).bit_length() - 1
        try:
            values = np.asarray(rule(game.copy()), dtype=float)
        except (Exception, SystemExit) as error:  # The user's code can raise anything.
            raise InputError(f"the concept {name} fails: {explain(error)}") from error
        if values.shape != (players,) or not np.isfinite(values).all():
            raise InputError(
                f"the concept {name} must return a finite number for each of {players} players, "
                f"not {values.tolist()!s:.80}"
            )
        return values

    def solve_each(games: np.ndarray, omit_empty: bool) -> np.ndarray:
        """Map games (..., 2^n) to values (..., n). ``omit_empty`` has no effect."""
        return np.apply_along_axis(solve_one, -1, games)

    return Concept(f"each round is solved by {name}", solve_each, linear=False)


def import_rule(path: str) -> Rule:
    """Import and return the function that ``path`` names as ``module:function``.

    The module is looked for in the current folder, and then among the installed packages.
    """
    folder = str(Path.cwd())
    sys.path.insert(0, folder)
    try:
        importlib.invalidate_caches()
        rule = pkgutil.resolve_name(path)
    except (Exception, SystemExit) as error:  # Importing the user's code can raise anything.
        raise InputError(
            f"cannot import the concept {path}, in {folder} or installed: {explain(error)}"
        ) from error
    finally:
        sys.path.remove(folder)
    if not callable(rule):
        raise InputError(f"the concept {path} is not a function")
    return rule
