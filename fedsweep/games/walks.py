"""Shapley values from random orders of arrival: antithetic permutations, and GTG-Shapley.

A sample is the empty coalition, the grand one, and then walks. A walk lists the first 1, 2, …,
n − 1 players of an order. Where GTG truncates a walk, a grand coalition marks the place.
"""

from collections.abc import Callable

import numpy as np

Worth = Callable[[np.ndarray], np.ndarray]

TOLERANCE = 0.001
"""GTG truncates a walk whose worth has come this near to the grand coalition's."""
AUDITED = 0.5
"""The chance that a truncated walk is finished all the same, to measure what truncation hides."""


def least_antithetic_budget(players: int) -> int:
    """Two orders and their reverses."""
    return 2 + 4 * (players - 1)


def least_guided_budget(players: int) -> int:
    """Four walks."""
    return 2 + 4 * players


def _ends(players: int) -> np.ndarray:
    return np.repeat([[False], [True]], players, axis=1)


def draw_antithetic(
    worth: Worth, players: int, budget: int, rng: np.random.Generator
) -> np.ndarray:
    """Random orders, each followed by its reverse (Mitchell et al., 2022)."""
    pairs = (budget - 2) // (2 * (players - 1))
    places = rng.permuted(np.tile(np.arange(players), (pairs, 1)), axis=1)
    places = np.stack([places, players - 1 - places], axis=1).reshape(-1, 1, players)
    walks = places < np.arange(1, players)[:, None]
    return np.concatenate([_ends(players), walks.reshape(-1, players)])


def draw_guided(worth: Worth, players: int, budget: int, rng: np.random.Generator) -> np.ndarray:
    """GTG-Shapley (Liu et al., 2022): players take turns to go first, and walks stop early.

    The paper gives nothing to those who arrive after the stop, nor to anyone in a round without
    gain. That spares a harmful client its loss, and no standard error could show it. Here some
    stopped walks go on, to stand for the others, and every round is valued.
    """
    rows, turns, started = list(_ends(players)), rng.permutation(players), 0
    grand = worth(_ends(players))[1]
    while count := (budget - len(rows)) // players:
        keys = rng.random((count, players))
        keys[range(count), turns[(started + np.arange(count)) % players]] = -1
        places, audited = keys.argsort(1).argsort(1), rng.random(count) < AUDITED
        walks: list[list[np.ndarray]] = [[] for _ in range(count)]
        going, cut = np.arange(count), np.zeros(count, dtype=bool)
        for size in range(1, players):
            members = places[going] < size
            near = (np.abs(worth(members) - grand) < TOLERANCE) & (size < players - 1)
            for walk, row, stops in zip(going, members, near & ~cut[going], strict=True):
                walks[walk] += [row, rows[1]] if stops else [row]
            cut[going] |= near
            going = going[audited[going] | ~cut[going]]
        rows += [row for walk in walks for row in walk]
        started += count
    return np.array(rows)


def solve_antithetic(
    coalitions: np.ndarray, worths: np.ndarray, omit_empty: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    players = coalitions.shape[1]
    walks = coalitions[2:].reshape(-1, players - 1, players)
    steps = np.diff(worths[2:].reshape(-1, players - 1), prepend=worths[0], append=worths[1])
    if omit_empty:
        steps[:, 0] = 0
    marginals = np.take_along_axis(steps, (~walks).sum(1), axis=1)
    pairs = marginals.reshape(-1, 2, players).mean(1)
    return pairs.mean(0), _stderr(pairs, np.full(len(pairs), 1 / len(pairs)))


def solve_guided(
    coalitions: np.ndarray, worths: np.ndarray, omit_empty: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    starts = np.flatnonzero(coalitions.sum(1) == 1)
    walks = zip(np.split(coalitions, starts)[1:], np.split(worths, starts)[1:], strict=True)
    marginals = np.array([_marginals(*walk, *worths[:2]) for walk in walks])
    if omit_empty:
        marginals *= ~coalitions[starts]
    firsts = coalitions[starts].argmax(1)
    turns = np.bincount(firsts, minlength=coalitions.shape[1])
    weights = 1 / turns[firsts] / np.count_nonzero(turns)
    # Once every player has gone first, what each adds alone is known and not sampled.
    sampled = marginals * ~coalitions[starts] if turns.all() else marginals
    return weights @ marginals, _stderr(sampled, weights)


def _marginals(walk: np.ndarray, worths: np.ndarray, empty: float, grand: float) -> np.ndarray:
    """What each player adds in one walk. Those beyond a truncation share what is left."""
    mark = np.asarray(walk.all(1))
    places = (~walk[~mark]).sum(0)
    marginals = np.diff(worths[~mark], prepend=empty, append=grand)[places]
    if mark.any():
        cut = int(mark.argmax())
        late = places >= cut
        even = (grand - worths[cut - 1]) / late.sum()
        marginals[late] = even + (0 if mark[-1] else (marginals[late] - even) / AUDITED)
    return marginals


def _stderr(samples: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Standard errors of the weighted mean of samples (count × players).

    Most of a round's gain goes to whoever comes first, and in few walks a player may never be
    seen there. So a variance that looks small is raised towards the mean over all players.
    """
    from scipy.special import stdtrit

    count, players = samples.shape
    own = samples.var(0, ddof=1)
    variances = np.maximum(own, (count * own + players * own.mean()) / (count + players))
    return stdtrit(count, 0.975) / 1.96 * np.sqrt(variances * (weights @ weights))
