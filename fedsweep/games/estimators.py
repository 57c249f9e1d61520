"""This module estimates Shapley values from a limited number of coalitions.

docs/explanation/shapley-values.md compares the estimators.
"""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import numpy as np

from fedsweep.errors import InputError, unknown_name_error
from fedsweep.games import regression, walks
from fedsweep.games.coalitions import all_coalitions, as_game
from fedsweep.games.semivalues import solve

MAX_SAMPLED_PLAYERS = 200
MAX_BUDGET = 65_536

UtilityFunction = Callable[[np.ndarray], np.ndarray]
"""Maps coalitions (C × players, boolean) to their utilities (C,)."""


@dataclass(frozen=True)
class Estimate:
    """Estimated Shapley values, which sum to v(N) − v(∅), and the sample that they come from.

    ``values ± 1.96 × stderr`` is a 95% confidence interval. ``method`` is the estimator that was
    really used, or ``exact``. ``coalitions`` is a boolean matrix (coalitions × players), and
    ``worths`` has the utility of each of its rows. The estimator relies on the order of the rows,
    and some may repeat; ``evaluations`` counts the distinct ones.
    """

    values: np.ndarray
    stderr: np.ndarray
    method: str
    evaluations: int
    coalitions: np.ndarray
    worths: np.ndarray


class _Estimator(NamedTuple):
    """An estimator's three functions.

    They return the least budget for a number of players, draw the coalitions, and compute the
    values and standard errors from the coalitions' utilities.
    """

    least_budget: Callable[[int], int]
    draw: Callable[[UtilityFunction, int, int, np.random.Generator], np.ndarray]
    solve: Callable[[np.ndarray, np.ndarray, bool], tuple[np.ndarray, np.ndarray]]


ESTIMATORS = {
    "regression": _Estimator(regression.least_budget, regression.draw, regression.solve),
    "permutation": _Estimator(
        walks.least_antithetic_budget, walks.draw_antithetic, walks.solve_antithetic
    ),
    "gtg": _Estimator(walks.least_guided_budget, walks.draw_guided, walks.solve_guided),
}


def estimate_shapley(
    worth: UtilityFunction, players: int, budget: int, seed: int, method: str = "regression"
) -> Estimate:
    """Return Shapley values computed from at most ``budget`` coalitions, with standard errors.

    The values are exact if the budget covers all 2^players coalitions, and otherwise estimated.

    Args:
        worth: Maps a boolean matrix (coalitions × players) to each coalition's utility. It is asked
            for no coalition twice.
        method: The estimator: ``regression``, ``permutation`` or ``gtg``.
    """
    coalitions, utilities, method_used = sample(worth, players, budget, seed, method)
    return from_sample(method_used, coalitions, utilities)


def least_budget(method: str, players: int) -> int:
    """Return the fewest coalitions that give an estimate with a standard error, or exact values."""
    return min(int(2 ** int(players)), ESTIMATORS[method].least_budget(players))


def check_budget(method: str, players: int, budget: int) -> None:
    """Raise InputError if ``budget`` coalitions are too few to estimate Shapley values.

    ``method`` is the estimator: "regression", "permutation" or "gtg". The budget must give either
    exact values or an estimate with a standard error. An unknown method, and a budget or number of
    players out of range, also raise InputError.
    """
    if method not in ESTIMATORS:
        raise unknown_name_error("valuation method", method, ESTIMATORS)
    for name, number, limit in (
        ("number of players", players, MAX_SAMPLED_PLAYERS),
        ("valuation budget", budget, MAX_BUDGET),
    ):
        if not isinstance(number, Integral) or not 1 <= number <= limit:
            raise InputError(f"the {name} is a whole number from 1 to {limit:,}, not {number!r}")
    least = least_budget(method, players)
    if budget < least:
        raise InputError(
            f"a valuation budget of {budget} coalitions is too small for {method} with {players} "
            f"clients; the least that works is {least}"
        )


def sample(
    utility: UtilityFunction, players: int, budget: int, seed: int, method: str
) -> tuple[np.ndarray, np.ndarray, str]:
    """Draw at most ``budget`` coalitions for estimating Shapley values, and evaluate them.

    ``method`` is the estimator: "regression", "permutation" or "gtg". ``utility`` maps a boolean
    matrix (coalitions × players) to a number for each coalition. Returns such a matrix, its
    utilities, and the method really used, which is "exact" if the budget covers every coalition.
    Utilities that are not finite are returned as they are.
    """
    check_budget(method, players, budget)
    players, budget = int(players), int(budget)
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"the seed is a whole number, at least 0, not {seed!r}")
    cached_utility = _with_cache(utility)
    if 2**players <= budget:
        coalitions = all_coalitions(players)
        method = "exact"
    else:
        rng = np.random.default_rng(seed)
        coalitions = ESTIMATORS[method].draw(cached_utility, players, budget, rng)
    return coalitions, cached_utility(coalitions), method


def from_sample(
    method: str, coalitions: np.ndarray, utilities: np.ndarray, omit_empty: bool = False
) -> Estimate:
    """Estimate Shapley values from coalitions that have already been drawn and evaluated.

    Args:
        method: The estimator that drew the coalitions, or ``exact``.
        coalitions: A boolean matrix (coalitions × players), in the order in which it was drawn.
        utilities: Each coalition's utility, by any metric.
        omit_empty: Whether to leave out what a player adds to the empty coalition.
    """
    coalitions = np.asarray(coalitions, dtype=bool)
    utilities = np.asarray(utilities, dtype=float)
    if not np.isfinite(utilities).all():
        raise InputError("a game's values must be finite")
    if method == "exact":
        values = solve(as_game(utilities)[0], "shapley", omit_empty)
        stderr = np.zeros(coalitions.shape[1])
    elif method in ESTIMATORS:
        values, stderr = ESTIMATORS[method].solve(coalitions, utilities, omit_empty)
    else:
        raise unknown_name_error("valuation method", method, ESTIMATORS)
    evaluations = len(set(_coalition_keys(coalitions)))
    return Estimate(values, stderr, method, evaluations, coalitions, utilities)


def _coalition_keys(coalitions: np.ndarray) -> list[bytes]:
    """Return a hashable key for each row of a boolean matrix. Equal rows get equal keys."""
    packed = np.ascontiguousarray(np.packbits(coalitions, axis=1))
    return list(packed.view(f"V{packed.shape[1]}").ravel().tolist())


def _with_cache(utility: UtilityFunction) -> UtilityFunction:
    """Wrap a utility function so that it is asked for each coalition only once."""
    known: dict[bytes, float] = {}

    def cached_utility(coalitions: np.ndarray) -> np.ndarray:
        """Return each coalition's utility, evaluating only those that have not been seen."""
        keys = _coalition_keys(coalitions)
        new_rows = {key: row for row, key in enumerate(keys) if key not in known}
        if new_rows:
            utilities = np.asarray(utility(coalitions[list(new_rows.values())]), dtype=float)
            if utilities.shape != (len(new_rows),):
                raise InputError(
                    f"the utility function `worth` must return a number for each of the "
                    f"{len(new_rows)} coalitions it is given, not shape {utilities.shape}"
                )
            known.update(zip(new_rows, utilities.tolist(), strict=True))
        return np.array([known[key] for key in keys])

    return cached_utility
