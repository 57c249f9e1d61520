"""Shapley values within a budget of coalitions. See docs/method.md."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import numpy as np

from fedsweep.errors import InputError, unknown
from fedsweep.games import regression, walks
from fedsweep.games.coalitions import all_coalitions, as_game
from fedsweep.games.semivalues import solve

MAX_SAMPLED_PLAYERS = 200
MAX_BUDGET = 65_536

Worth = Callable[[np.ndarray], np.ndarray]
"""Maps coalitions (C × players, boolean) to their worths (C,)."""


@dataclass(frozen=True)
class Estimate:
    """Shapley values that sum to v(N) − v(∅), and the sample behind them.

    ``values ± 1.96 × stderr`` is a 95% interval. ``method`` is the one really used. The order of
    ``coalitions`` carries the method's design, and some may repeat; ``evaluations`` counts the
    distinct ones.
    """

    values: np.ndarray
    stderr: np.ndarray
    method: str
    evaluations: int
    coalitions: np.ndarray
    worths: np.ndarray


class _Method(NamedTuple):
    least_budget: Callable[[int], int]
    draw: Callable[[Worth, int, int, np.random.Generator], np.ndarray]
    solve: Callable[[np.ndarray, np.ndarray, bool], tuple[np.ndarray, np.ndarray]]


_METHODS = {
    "regression": _Method(regression.least_budget, regression.draw, regression.solve),
    "permutation": _Method(
        walks.least_antithetic_budget, walks.draw_antithetic, walks.solve_antithetic
    ),
    "gtg": _Method(walks.least_guided_budget, walks.draw_guided, walks.solve_guided),
}


def estimate_shapley(
    worth: Worth, players: int, budget: int, seed: int, method: str = "regression"
) -> Estimate:
    """Shapley values from at most ``budget`` coalitions: exact if all 2^players fit, else sampled.

    ``worth`` maps a boolean matrix (coalitions × players) to a vector, and is asked for no
    coalition twice. ``method`` is ``regression``, ``permutation`` or ``gtg``.
    """
    coalitions, worths, used = sample(worth, players, budget, seed, method)
    return from_sample(used, coalitions, worths)


def check_budget(method: str, players: int, budget: int) -> None:
    """Refuse a budget that gives neither exact values nor an estimate with a standard error."""
    if method not in _METHODS:
        raise unknown("valuation method", method, _METHODS)
    for name, number, limit in (
        ("number of players", players, MAX_SAMPLED_PLAYERS),
        ("valuation budget", budget, MAX_BUDGET),
    ):
        if not isinstance(number, Integral) or not 1 <= number <= limit:
            raise InputError(f"the {name} is a whole number from 1 to {limit:,}, not {number!r}")
    least = min(2 ** int(players), _METHODS[method].least_budget(players))
    if budget < least:
        raise InputError(
            f"a valuation budget of {budget} coalitions is too small for {method} with {players} "
            f"clients; the least that works is {least}"
        )


def sample(
    worth: Worth, players: int, budget: int, seed: int, method: str
) -> tuple[np.ndarray, np.ndarray, str]:
    """Draw and evaluate at most ``budget`` rows: coalitions, worths, and the method really used.

    Worths that are not finite are passed on.
    """
    check_budget(method, players, budget)
    players, budget = int(players), int(budget)
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"the seed is a whole number, at least 0, not {seed!r}")
    once = _remembering(worth)
    if 2**players <= budget:
        coalitions, method = all_coalitions(players), "exact"
    else:
        coalitions = _METHODS[method].draw(once, players, budget, np.random.default_rng(seed))
    return coalitions, once(coalitions), method


def from_sample(
    method: str, coalitions: np.ndarray, worths: np.ndarray, omit_empty: bool = False
) -> Estimate:
    """The estimate from rows in the order that ``method`` drew them, for any measure of worth.

    ``omit_empty`` leaves out what a player adds to the empty coalition.
    """
    coalitions, worths = np.asarray(coalitions, dtype=bool), np.asarray(worths, dtype=float)
    if not np.isfinite(worths).all():
        raise InputError("a game's values must be finite")
    if method == "exact":
        values = solve(as_game(worths)[0], "shapley", omit_empty)
        stderr = np.zeros(coalitions.shape[1])
    elif method in _METHODS:
        values, stderr = _METHODS[method].solve(coalitions, worths, omit_empty)
    else:
        raise unknown("valuation method", method, _METHODS)
    return Estimate(values, stderr, method, len(set(_keys(coalitions))), coalitions, worths)


def _keys(coalitions: np.ndarray) -> list[bytes]:
    packed = np.ascontiguousarray(np.packbits(coalitions, axis=1))
    return list(packed.view(f"V{packed.shape[1]}").ravel().tolist())


def _remembering(worth: Worth) -> Worth:
    known: dict[bytes, float] = {}

    def once(coalitions: np.ndarray) -> np.ndarray:
        keys = _keys(coalitions)
        if new := {key: row for row, key in enumerate(keys) if key not in known}:
            worths = np.asarray(worth(coalitions[list(new.values())]), dtype=float)
            if worths.shape != (len(new),):
                raise InputError(
                    f"worth must return a number for each of the {len(new)} coalitions it is "
                    f"given, not shape {worths.shape}"
                )
            known.update(zip(new, worths.tolist(), strict=True))
        return np.array([known[key] for key in keys])

    return once
