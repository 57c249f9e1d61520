"""This module has the rules that divide an estate among claims that may add up to more than it.

Every rule takes an estate and a vector of claims and returns a vector of awards. The literature
assumes 0 ≤ estate ≤ total claims. Outside that, a negative claim counts as zero, an estate of zero
or less pays nothing, and an estate above the total pays every claim in full and no more.
"""

from collections.abc import Callable
from math import comb

import numpy as np
from numpy.typing import ArrayLike

from fedsweep.errors import InputError
from fedsweep.games.coalitions import MAX_PLAYERS
from fedsweep.games.subsets import subset_sums
from fedsweep.seeds import generator

Rule = Callable[[float, ArrayLike], np.ndarray]

MAX_AMOUNT = 1e100
"""Larger estates and claims are refused, so that no sum or square of them overflows."""


def as_problem(estate: float, claims: ArrayLike) -> tuple[float, np.ndarray]:
    """Validate a sum to divide, ``estate``, and the claims on it, and return both as floats.

    Negative claims become zero, and the estate is clipped to lie between zero and the total of the
    claims, as the bankruptcy rules assume. Raises InputError for anything but finite numbers of a
    reasonable size.
    """
    try:
        estate, amounts = float(estate), np.asarray(claims, dtype=float)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"the estate and the claims must be numbers: {error}") from error
    if amounts.ndim != 1 or not amounts.size:
        raise InputError("the claims must be a list of at least one number")
    if not abs(estate) <= MAX_AMOUNT:
        raise InputError(f"the estate must be finite and at most {MAX_AMOUNT:g}, not {estate}")
    bad = np.flatnonzero(~(np.abs(amounts) <= MAX_AMOUNT))
    if bad.size:
        raise InputError(
            f"claim {bad[0] + 1} must be finite and at most {MAX_AMOUNT:g}, not {amounts[bad[0]]}"
        )
    amounts = np.maximum(amounts, 0.0)
    return min(max(0.0, estate), float(amounts.sum())), amounts


def bankruptcy_game(estate: float, claims: ArrayLike) -> np.ndarray:
    """Return the cooperative game of a bankruptcy problem with up to 20 claims.

    A coalition's utility is what remains after paying everyone else in full: v(S) = max(0, estate −
    the claims outside S). The 2^n utilities are indexed by bit mask.
    """
    estate, claims = as_problem(estate, claims)
    if len(claims) > MAX_PLAYERS:
        raise InputError(f"a game of {len(claims)} claims is too large; the limit is {MAX_PLAYERS}")
    return np.maximum(estate - subset_sums(claims)[::-1], 0)


def talmud(estate: float, claims: ArrayLike) -> np.ndarray:
    """Divide the sum ``estate`` among ``claims`` by the Talmud rule, and return each award.

    Awards are equal until everyone has half their claim, and beyond that losses are equal. This is
    the nucleolus of the bankruptcy game (Aumann and Maschler, 1985). It takes O(n log n) time.
    """
    estate, claims = as_problem(estate, claims)
    total = claims.sum()
    if estate <= total / 2:
        return _share_equally(estate, claims / 2)
    return claims - _share_equally(total - estate, claims / 2)


def proportional(estate: float, claims: ArrayLike) -> np.ndarray:
    """Divide the sum ``estate`` in proportion to ``claims``, and return each claimant's award.

    Everyone gets the same fraction of their claim, and at most all of it.
    """
    estate, claims = as_problem(estate, claims)
    return claims * (estate / claims.sum() if estate else 0.0)


def constrained_equal_awards(estate: float, claims: ArrayLike) -> np.ndarray:
    """Divide the sum ``estate`` equally among claimants, and return each one's award.

    Nobody gets more than their entry in ``claims``. What that leaves is shared equally by the rest.
    """
    estate, claims = as_problem(estate, claims)
    return claims if estate == claims.sum() else _share_equally(estate, claims)


def constrained_equal_losses(estate: float, claims: ArrayLike) -> np.ndarray:
    """Divide the sum ``estate`` among ``claims`` with equal losses, and return each award.

    Every award falls short of its claim by the same amount, except that none is below zero.
    """
    estate, claims = as_problem(estate, claims)
    if estate == claims.sum():
        return claims
    # Working from the gaps to the largest claim keeps an estate that is tiny beside the claims.
    gaps = claims.max() - claims
    ordered = np.sort(gaps)
    largest_award = ((estate + np.cumsum(ordered)) / np.arange(1, len(gaps) + 1)).min()
    return np.clip(largest_award - gaps, 0, claims)


def adjusted_proportional(estate: float, claims: ArrayLike) -> np.ndarray:
    """Return each claimant's award under the adjusted proportional rule.

    Each claimant first gets the part of the estate that the others do not claim. The rest is
    divided in proportion to the remaining claims, each of which is capped at that rest.
    """
    estate, claims = as_problem(estate, claims)
    if estate == claims.sum():
        return claims
    # Others' claims are summed directly: total − own would lose them beside one huge claim.
    earlier_claims = np.append(0, np.cumsum(claims)[:-1])
    later_claims = np.append(np.cumsum(claims[::-1])[-2::-1], 0)
    conceded = np.clip(estate - (earlier_claims + later_claims), 0, claims)
    rest = max(estate - conceded.sum(), 0)
    return conceded + proportional(rest, np.minimum(claims - conceded, rest))


def random_arrival(estate: float, claims: ArrayLike, seed: int = 0) -> np.ndarray:
    """Return each claimant's mean award when claimants are paid in full in a random order.

    This is the Shapley value of the bankruptcy game. It is exact for up to 20 positive claims.
    Beyond that it is estimated from random orders, which ``seed`` determines.
    """
    estate, claims = as_problem(estate, claims)
    if estate == claims.sum():
        return claims
    if arrival_is_sampled(estate, claims):
        return sampled_arrival(estate, claims, seed=seed)[0]
    awards = np.zeros(len(claims))
    # Sorted, equal claims have the same others in the same order, so their awards match exactly.
    ordered = np.sort(claims[claims > 0])
    players = len(ordered)
    if players > MAX_PLAYERS:
        return awards
    weight_by_size = np.array([1 / (players * comb(players - 1, size)) for size in range(players)])
    weights = weight_by_size[subset_sums(np.ones(players - 1, dtype=np.int8))]
    for claim, position in zip(*np.unique(ordered, return_index=True), strict=True):
        remaining = estate - subset_sums(np.delete(ordered, position))
        awards[claims == claim] = min(np.clip(remaining, 0, claim) @ weights, claim)
    return awards


def arrival_is_sampled(estate: float, claims: ArrayLike) -> bool:
    """Return whether the random-arrival rule must use sampling to divide ``estate``.

    That rule gives each claimant their mean award over all orders in which the ``claims`` could be
    paid. It samples orders if there are more than 20 positive claims, and the sum to divide is
    positive but does not cover them all.
    """
    estate, claims = as_problem(estate, claims)
    return bool(np.count_nonzero(claims) > MAX_PLAYERS and 0 < estate < claims.sum())


def sampled_arrival(
    estate: float, claims: ArrayLike, queues: int | None = None, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate each claimant's mean award when ``estate`` pays the claims in a random order.

    Returns the awards and their standard errors. ``queues`` random orders of the claimants are
    drawn, and each is paid in full until the money runs out, once from each end. The default is
    20,000 queues, falling to 50 as the claims grow from 500 to 200,000. Equal claims get their mean
    award; their standard error is that of one of them, so it errs on the high side.
    """
    estate, claims = as_problem(estate, claims)
    if queues is None:
        queues = min(max(10**7 // len(claims), 50), 20_000)
    if queues < 2:
        raise InputError(f"a standard error needs at least 2 queues, not {queues}")
    rng = generator("arrival", seed)
    total = np.zeros(len(claims))
    squares = np.zeros(len(claims))
    batch = max(1, 10**6 // len(claims))
    for start in range(0, queues, batch):
        order = np.tile(np.arange(len(claims)), (min(batch, queues - start), 1))
        rng.permuted(order, axis=1, out=order)
        queued = claims[order]
        forwards = _pay_in_order(estate, queued)
        backwards = _pay_in_order(estate, queued[:, ::-1])[:, ::-1]
        paid = (forwards + backwards).ravel() / 2
        total += np.bincount(order.ravel(), paid)
        squares += np.bincount(order.ravel(), paid**2)
    mean = total / queues
    stderr = np.sqrt(np.maximum(squares / queues - mean**2, 0) / (queues - 1))
    _, group, sizes = np.unique(claims, return_inverse=True, return_counts=True)
    mean_of_equal_claims = np.bincount(group, mean) / sizes
    return np.minimum(mean_of_equal_claims[group], claims), stderr


def _pay_in_order(estate: float, queues: np.ndarray) -> np.ndarray:
    """Return the awards when each queue's claims are paid in order until the estate runs out.

    ``queues`` holds claims in their order of arrival. It and the result are (queues, claimants).
    """
    ahead = np.zeros_like(queues)
    np.cumsum(queues[:, :-1], axis=1, out=ahead[:, 1:])
    return np.clip(estate - ahead, 0, queues)


def _share_equally(amount: float, caps: np.ndarray) -> np.ndarray:
    """Return awards that sum to ``amount`` and are equal, except that none exceeds its cap."""
    below = np.append(0, np.cumsum(np.sort(caps))[:-1])
    # Capping the k smallest and sharing the rest never overshoots the level, and one k hits it.
    level = ((amount - below) / np.arange(len(caps), 0, -1)).max()
    return np.minimum(caps, level)


RULES: dict[str, Rule] = {
    "talmud": talmud,
    "proportional": proportional,
    "constrained-equal-awards": constrained_equal_awards,
    "constrained-equal-losses": constrained_equal_losses,
    "adjusted-proportional": adjusted_proportional,
    "random-arrival": random_arrival,
}
