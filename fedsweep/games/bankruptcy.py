"""Rules that divide an estate among claims which may add up to more than it.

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
    """Check a problem, and bring it to claims ≥ 0 and 0 ≤ estate ≤ their total."""
    try:
        estate, amounts = float(estate), np.asarray(claims, dtype=float)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"the estate and the claims must be numbers: {error}") from error
    if amounts.ndim != 1 or not amounts.size:
        raise InputError("the claims must be a list of at least one number")
    if not abs(estate) <= MAX_AMOUNT:
        raise InputError(f"the estate must be finite and at most {MAX_AMOUNT:g}, not {estate}")
    if (bad := np.flatnonzero(~(np.abs(amounts) <= MAX_AMOUNT))).size:
        raise InputError(
            f"claim {bad[0] + 1} must be finite and at most {MAX_AMOUNT:g}, not {amounts[bad[0]]}"
        )
    amounts = np.maximum(amounts, 0.0)
    return min(max(0.0, estate), float(amounts.sum())), amounts


def bankruptcy_game(estate: float, claims: ArrayLike) -> np.ndarray:
    """The 2^n values v(S) = max(0, estate − the claims outside S), for up to 20 claims."""
    estate, claims = as_problem(estate, claims)
    if len(claims) > MAX_PLAYERS:
        raise InputError(f"a game of {len(claims)} claims is too large; the limit is {MAX_PLAYERS}")
    return np.maximum(estate - subset_sums(claims)[::-1], 0)


def talmud(estate: float, claims: ArrayLike) -> np.ndarray:
    """The Talmud rule, which is the bankruptcy game's nucleolus (Aumann and Maschler, 1985).

    Equal awards until everyone has half their claim, then equal losses. O(n log n).
    """
    estate, claims = as_problem(estate, claims)
    total = claims.sum()
    if estate <= total / 2:
        return _fill(estate, claims / 2)
    return claims - _fill(total - estate, claims / 2)


def proportional(estate: float, claims: ArrayLike) -> np.ndarray:
    """Everyone gets the same fraction of their claim."""
    estate, claims = as_problem(estate, claims)
    return claims * (estate / claims.sum() if estate else 0.0)


def constrained_equal_awards(estate: float, claims: ArrayLike) -> np.ndarray:
    """Everyone gets the same, but no more than their claim."""
    estate, claims = as_problem(estate, claims)
    return claims if estate == claims.sum() else _fill(estate, claims)


def constrained_equal_losses(estate: float, claims: ArrayLike) -> np.ndarray:
    """Everyone loses the same, but no more than their claim."""
    estate, claims = as_problem(estate, claims)
    if estate == claims.sum():
        return claims
    # Working from the gaps to the largest claim keeps an estate that is tiny beside the claims.
    gaps = claims.max() - claims
    ordered = np.sort(gaps)
    largest_award = ((estate + np.cumsum(ordered)) / np.arange(1, len(gaps) + 1)).min()
    return np.clip(largest_award - gaps, 0, claims)


def adjusted_proportional(estate: float, claims: ArrayLike) -> np.ndarray:
    """First what nobody else claims; the rest in proportion to the claims left, capped at it."""
    estate, claims = as_problem(estate, claims)
    if estate == claims.sum():
        return claims
    # Others' claims are summed directly: total − own would lose them beside one huge claim.
    before = np.append(0, np.cumsum(claims)[:-1])
    after = np.append(np.cumsum(claims[::-1])[-2::-1], 0)
    conceded = np.clip(estate - (before + after), 0, claims)
    rest = max(estate - conceded.sum(), 0)
    return conceded + proportional(rest, np.minimum(claims - conceded, rest))


def random_arrival(estate: float, claims: ArrayLike, seed: int = 0) -> np.ndarray:
    """The mean award when claimants queue in random order: the bankruptcy game's Shapley value.

    Exact for up to 20 positive claims. Beyond that it is ``sampled_arrival`` with this ``seed``.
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
    by_size = np.array([1 / (players * comb(players - 1, size)) for size in range(players)])
    weights = by_size[subset_sums(np.ones(players - 1, dtype=np.int8))]
    for claim, position in zip(*np.unique(ordered, return_index=True), strict=True):
        left = estate - subset_sums(np.delete(ordered, position))
        awards[claims == claim] = min(np.clip(left, 0, claim) @ weights, claim)
    return awards


def arrival_is_sampled(estate: float, claims: ArrayLike) -> bool:
    estate, claims = as_problem(estate, claims)
    return bool(np.count_nonzero(claims) > MAX_PLAYERS and 0 < estate < claims.sum())


def sampled_arrival(
    estate: float, claims: ArrayLike, queues: int | None = None, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Random-arrival awards and their standard errors, from queues served from both ends.

    The default is 20,000 queues, falling to 50 as the claims grow from 500 to 200,000. Equal claims
    get their mean award; their standard error is that of one of them, so it errs on the high side.
    """
    estate, claims = as_problem(estate, claims)
    if queues is None:
        queues = min(max(10**7 // len(claims), 50), 20_000)
    if queues < 2:
        raise InputError(f"a standard error needs at least 2 queues, not {queues}")
    rng = generator("arrival", seed)
    total, squares = np.zeros(len(claims)), np.zeros(len(claims))
    batch = max(1, 10**6 // len(claims))
    for start in range(0, queues, batch):
        order = np.tile(np.arange(len(claims)), (min(batch, queues - start), 1))
        rng.permuted(order, axis=1, out=order)
        queued = claims[order]
        paid = (_serve(estate, queued) + _serve(estate, queued[:, ::-1])[:, ::-1]).ravel() / 2
        total += np.bincount(order.ravel(), paid)
        squares += np.bincount(order.ravel(), paid**2)
    mean = total / queues
    stderr = np.sqrt(np.maximum(squares / queues - mean**2, 0) / (queues - 1))
    _, group, sizes = np.unique(claims, return_inverse=True, return_counts=True)
    return np.minimum((np.bincount(group, mean) / sizes)[group], claims), stderr


def _serve(estate: float, queues: np.ndarray) -> np.ndarray:
    """What each place in each queue gets when everyone is paid in full while the estate lasts."""
    ahead = np.zeros_like(queues)
    np.cumsum(queues[:, :-1], axis=1, out=ahead[:, 1:])
    return np.clip(estate - ahead, 0, queues)


def _fill(amount: float, caps: np.ndarray) -> np.ndarray:
    """Share ``amount`` equally, nobody above their cap."""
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
