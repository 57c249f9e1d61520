"""Cooperative games: a game is a vector of 2^n values indexed by bit mask (player i is bit i)."""

from fedsweep.games.bankruptcy import (
    adjusted_proportional,
    bankruptcy_game,
    constrained_equal_awards,
    constrained_equal_losses,
    proportional,
    random_arrival,
    talmud,
)
from fedsweep.games.estimators import Estimate, estimate_shapley
from fedsweep.games.nucleoli import least_core, nucleolus, prenucleolus
from fedsweep.games.semivalues import banzhaf, shapley

__all__ = [
    "Estimate",
    "adjusted_proportional",
    "bankruptcy_game",
    "banzhaf",
    "constrained_equal_awards",
    "constrained_equal_losses",
    "estimate_shapley",
    "least_core",
    "nucleolus",
    "prenucleolus",
    "proportional",
    "random_arrival",
    "shapley",
    "talmud",
]
