"""How long each rule takes on this machine, by number of parties."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import polars as pl

from fedsweep.games.bankruptcy import RULES, bankruptcy_game, random_arrival
from fedsweep.games.nucleoli import nucleolus
from fedsweep.seeds import generator

_FEW = (2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 18, 20)
_MANY = (30, 100, 1_000, 10_000, 100_000)
_LONG_ENOUGH = 0.02


def time_rules() -> pl.DataFrame:
    """``rule``, ``parties``, ``seconds``, for random claims that sum to 1.5 times the estate."""
    rows = []
    for parties in _FEW + _MANY:
        claims = generator("timed claims", parties).random(parties)
        for rule, work in _rules(parties):
            rows.append((rule, parties, _seconds(partial(work, claims.sum() / 1.5, claims))))
    return pl.DataFrame(rows, ["rule", "parties", "seconds"], orient="row")


def _rules(parties: int) -> Iterator[tuple[str, Callable[[float, np.ndarray], object]]]:
    """The slow ones stop early, so that the report does not wait for them."""
    yield from ((name, rule) for name, rule in RULES.items() if rule is not random_arrival)
    if parties <= 100:
        yield f"Shapley, {'exact' if parties in _FEW else 'sampled'}", random_arrival
    if parties <= 16:
        yield "nucleolus by LP", lambda estate, claims: nucleolus(bankruptcy_game(estate, claims))


def _seconds(work: Callable[[], object]) -> float:
    """The best of two to five calls; the first may include an import."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 5 and sum(times) < _LONG_ENOUGH):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
