"""This module estimates Shapley values from random orders in which the players arrive.

There are two estimators: antithetic permutations, and GTG-Shapley (guided truncation).

A sample is the empty coalition, the grand one, and then walks. A walk lists the first 1, 2, …,
n − 1 players of an order. Where GTG truncates a walk, a grand coalition marks the place.
"""

from collections.abc import Callable

import numpy as np

UtilityFunction = Callable[[np.ndarray], np.ndarray]
"""Maps coalitions (C × players, boolean) to their utilities (C,)."""

TOLERANCE = 0.001
"""GTG truncates a walk whose utility has come this near to the grand coalition's."""
AUDIT_PROBABILITY = 0.5
"""The chance that a truncated walk is finished all the same, to measure what truncation hides."""


def least_antithetic_budget(players: int) -> int:
    """Return the fewest coalitions that the permutation estimator needs.

    That covers the empty and grand coalitions, and two orders of arrival with their reverses.
    """
    return 2 + 4 * (players - 1)


def least_guided_budget(players: int) -> int:
    """Return the fewest coalitions that GTG-Shapley needs.

    That covers the empty and grand coalitions, and four orders of arrival.
    """
    return 2 + 4 * players


def _empty_and_grand(players: int) -> np.ndarray:
    """Return the empty coalition and the grand coalition, as a boolean matrix (2, players)."""
    return np.repeat([[False], [True]], players, axis=1)


def draw_antithetic(
    utility: UtilityFunction, players: int, budget: int, rng: np.random.Generator
) -> np.ndarray:
    """Return at most ``budget`` coalitions from random orders of arrival and their reverses.

    The result is a boolean matrix (coalitions × players): the empty and grand coalitions, and then
    the first 1, 2, …, n − 1 players of each order (Mitchell et al., 2022). ``utility`` is not
    called, since the draw does not adapt.
    """
    pairs = (budget - 2) // (2 * (players - 1))
    places = rng.permuted(np.tile(np.arange(players), (pairs, 1)), axis=1)
    places = np.stack([places, players - 1 - places], axis=1).reshape(-1, 1, players)
    walks = places < np.arange(1, players)[:, None]
    return np.concatenate([_empty_and_grand(players), walks.reshape(-1, players)])


def draw_guided(
    utility: UtilityFunction, players: int, budget: int, rng: np.random.Generator
) -> np.ndarray:
    """Return at most ``budget`` coalitions (coalitions × players) drawn by GTG-Shapley.

    Players take turns to arrive first, and an order of arrival stops early once its utility is
    close to the grand coalition's (Liu et al., 2022).

    The paper gives nothing to those who arrive after the stop, nor to anyone in a round without
    gain. That spares a harmful client its loss, and no standard error could show it. Here some
    stopped walks go on, to stand for the others, and every round is valued.
    """
    rows = list(_empty_and_grand(players))
    turns = rng.permutation(players)
    grand_utility = utility(_empty_and_grand(players))[1]
    started = 0
    # A walk takes at most one row for each player. Those that stop early leave room for more.
    while count := (budget - len(rows)) // players:
        keys = rng.random((count, players))
        first_players = turns[(started + np.arange(count)) % players]
        keys[range(count), first_players] = -1
        places = keys.argsort(1).argsort(1)
        audited = rng.random(count) < AUDIT_PROBABILITY
        for walk in _truncated_walks(utility, places, audited, grand_utility):
            rows += walk
        started += count
    return np.array(rows)


def _truncated_walks(
    utility: UtilityFunction, places: np.ndarray, audited: np.ndarray, grand_utility: float
) -> list[list[np.ndarray]]:
    """Follow several orders of arrival at once, and return the coalitions that each one visits.

    A grand coalition is inserted where an order's utility first comes close to ``grand_utility``.

    Args:
        utility: Maps coalitions (C × players, boolean) to their utilities (C,).
        places: Each player's position in each order, (orders, players).
        audited: Whether each order continues beyond the point of truncation, (orders,).
    """
    count, players = places.shape
    grand_coalition = np.ones(players, dtype=bool)
    walks: list[list[np.ndarray]] = [[] for _ in range(count)]
    active = np.arange(count)
    truncated = np.zeros(count, dtype=bool)
    for size in range(1, players):
        members = places[active] < size
        near = (np.abs(utility(members) - grand_utility) < TOLERANCE) & (size < players - 1)
        for walk, row, stops in zip(active, members, near & ~truncated[active], strict=True):
            walks[walk].append(row)
            if stops:
                walks[walk].append(grand_coalition)
        truncated[active] |= near
        active = active[audited[active] | ~truncated[active]]
    return walks


def solve_antithetic(
    coalitions: np.ndarray, utilities: np.ndarray, omit_empty: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return Shapley values and standard errors from the sample that ``draw_antithetic`` made.

    Both have shape (players,). ``omit_empty`` leaves out what a player adds to the empty coalition.
    """
    players = coalitions.shape[1]
    walks = coalitions[2:].reshape(-1, players - 1, players)
    steps = np.diff(
        utilities[2:].reshape(-1, players - 1), prepend=utilities[0], append=utilities[1]
    )
    if omit_empty:
        steps[:, 0] = 0
    marginals = np.take_along_axis(steps, (~walks).sum(1), axis=1)
    pairs = marginals.reshape(-1, 2, players).mean(1)
    return pairs.mean(0), _standard_errors(pairs, np.full(len(pairs), 1 / len(pairs)))


def solve_guided(
    coalitions: np.ndarray, utilities: np.ndarray, omit_empty: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return Shapley values and standard errors from the sample that ``draw_guided`` made.

    Both have shape (players,). ``omit_empty`` leaves out what a player adds to the empty coalition.
    """
    starts = np.flatnonzero(coalitions.sum(1) == 1)
    walks = zip(np.split(coalitions, starts)[1:], np.split(utilities, starts)[1:], strict=True)
    empty, grand = utilities[:2]
    marginals = np.array([_walk_marginals(walk, scores, empty, grand) for walk, scores in walks])
    if omit_empty:
        marginals *= ~coalitions[starts]
    first_players = coalitions[starts].argmax(1)
    turns = np.bincount(first_players, minlength=coalitions.shape[1])
    weights = 1 / turns[first_players] / np.count_nonzero(turns)
    # Once every player has gone first, what each adds alone is known and not sampled.
    sampled = marginals * ~coalitions[starts] if turns.all() else marginals
    return weights @ marginals, _standard_errors(sampled, weights)


def _walk_marginals(
    walk: np.ndarray, utilities: np.ndarray, empty: float, grand: float
) -> np.ndarray:
    """Return each player's marginal contribution in one order of arrival, of shape (players,).

    ``walk`` lists the order's growing coalitions, with their ``utilities``. ``empty`` and ``grand``
    are the utilities of no players and of all. Players beyond a truncation share the rest equally.
    """
    is_marker = np.asarray(walk.all(1))
    places = (~walk[~is_marker]).sum(0)
    marginals = np.diff(utilities[~is_marker], prepend=empty, append=grand)[places]
    if is_marker.any():
        cut = int(is_marker.argmax())
        late = places >= cut
        equal_share = (grand - utilities[cut - 1]) / late.sum()
        # An audited walk goes on after its marker, and stands for those that stopped there.
        audited = not is_marker[-1]
        correction = (marginals[late] - equal_share) / AUDIT_PROBABILITY if audited else 0
        marginals[late] = equal_share + correction
    return marginals


def _standard_errors(samples: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the standard error of each player's Shapley estimate, of shape (players,).

    The estimate is the mean, with these ``weights``, of marginal contributions from random orders
    of arrival, ``samples`` (count × players). Most of a training round's gain goes to whoever comes
    first, and with few orders a player may never be seen there. So a variance that looks small is
    raised towards the mean over all players.
    """
    from scipy.special import stdtrit

    count, players = samples.shape
    observed = samples.var(0, ddof=1)
    variances = np.maximum(
        observed, (count * observed + players * observed.mean()) / (count + players)
    )
    return stdtrit(count, 0.975) / 1.96 * np.sqrt(variances * (weights @ weights))
