"""Cooperative games, and the rules that divide a game's value among its players.

A game of n players is a vector of 2^n utilities, one for each coalition. The vector is indexed by
bit mask: player i belongs to a coalition if bit i of its index is set.
"""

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
