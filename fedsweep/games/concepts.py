"""The solution concepts by which a sweep's stored games can be solved."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedsweep.games.nucleoli import prenucleolus
from fedsweep.games.semivalues import solve


@dataclass(frozen=True)
class Concept:
    """``solve`` maps games (..., 2^n) to values (..., n), and is told whether to ``omit_empty``.

    One that is not ``linear`` gets a single game, the weighted sum of a run's rounds, and has no
    term to omit. One that is ``estimated`` is what a sampled game gives.
    """

    meaning: str
    solve: Callable[..., np.ndarray]
    linear: bool = True
    estimated: bool = False
    most_clients: int | None = None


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
        most_clients=12,
    ),
}
