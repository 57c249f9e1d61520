"""The solution concepts by which a sweep's stored games can be solved."""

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
    """``solve`` maps games (..., 2^n) to values (..., n), and is told whether to ``omit_empty``.

    One that does not go ``by_round`` gets a single game, the weighted sum of a run's rounds. Only a
    ``linear`` one has a term to omit. One that is ``estimated`` is what a sampled game gives.
    """

    meaning: str
    solve: Callable[..., np.ndarray]
    linear: bool = True
    by_round: bool = True
    estimated: bool = False
    most_clients: int | None = None


Rule = Callable[[np.ndarray], ArrayLike]
"""A user's own: from a game's 2^n values, indexed by bit mask, to a number for each player."""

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
    ),
    "prenucleolus": Concept(
        "the round-weighted game is solved by its prenucleolus",
        lambda game, omit_empty: prenucleolus(game - game[0]),
        linear=False,
        by_round=False,
        most_clients=12,
    ),
}


def own_concept(name: str, rule: Rule) -> Concept:
    def one(game: np.ndarray) -> np.ndarray:
        players = len(game).bit_length() - 1
        try:
            values = np.asarray(rule(game.copy()), dtype=float)
        except Exception as error:  # The user's code can raise anything.
            raise InputError(f"the concept {name} fails: {explain(error)}") from error
        if values.shape != (players,) or not np.isfinite(values).all():
            raise InputError(
                f"the concept {name} must return a finite number for each of {players} players, "
                f"not {values.tolist()!s:.80}"
            )
        return values

    def solve_each(games: np.ndarray, omit_empty: bool) -> np.ndarray:
        return np.apply_along_axis(one, -1, games)

    return Concept(f"each round is solved by {name}", solve_each, linear=False)


def import_rule(path: str) -> Rule:
    """``module:function``, from the current folder or installed."""
    sys.path.insert(0, folder := str(Path.cwd()))
    try:
        importlib.invalidate_caches()
        rule = pkgutil.resolve_name(path)
    except Exception as error:  # Importing the user's code can raise anything.
        raise InputError(
            f"cannot import the concept {path}, in {folder} or installed: {explain(error)}"
        ) from error
    finally:
        sys.path.remove(folder)
    if not callable(rule):
        raise InputError(f"the concept {path} is not a function")
    return rule
