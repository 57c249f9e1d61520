"""Reasons to look twice at a payout before paying it."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from fedsweep.vertical.claims import Gains
from fedsweep.vertical.parties import VerticalData
from fedsweep.vertical.trials import Trials

COPY_CORRELATION = 0.95
_FEW_TEST_ROWS = 20


def like_noise(gains: Gains) -> np.ndarray:
    """Per party, whether its claim's interval reaches zero. Never so for one split."""
    return gains.interval(gains.claims)[:, 0] <= 0


def copies(likeness: np.ndarray) -> list[tuple[int, int]]:
    pairs = combinations(range(len(likeness)), 2)
    return [pair for pair in pairs if likeness[pair] >= COPY_CORRELATION]


def cautions(data: VerticalData, trials: Trials, gains: Gains, metric: str) -> Iterator[str]:
    names, labels = list(data.parties), data.labels.values
    if len(gains.estates) < 2:
        yield "One split gives no intervals and no test against noise; raise --repeats to pay."
    if gains.estate > 0 and gains.interval(gains.estates)[0] <= 0:
        yield "The estate can't be told from noise: the parties together may add nothing."
    highs = gains.interval(gains.claims)[:, 1]
    for name, doubtful, high in zip(names, like_noise(gains), highs, strict=True):
        if doubtful and high < 0:
            yield f"{name!r} makes the active party's model worse."
        elif doubtful:
            yield f"The claim of {name!r} can't be told from noise."
    for first, second in copies(trials.likeness):
        yield (
            f"{names[first]!r} and {names[second]!r} look like copies: their partial scores "
            f"correlate at {trials.likeness[first, second]:.3f}. Each is paid, so together they "
            "can take more than one would."
        )
    auc = trials.scores["auc"].mean(axis=0)
    for party, name in enumerate(names):
        if auc[0] < 0.9999 < auc[trials.coalitions.index(1 << party)]:
            yield f"{name!r} predicts the label perfectly. Does one of its columns give it away?"
    if metric == "f1" and not trials.scores["f1"][:, 0].any():
        yield (
            "The active party alone never finds a positive row, so its F1 is 0 and claims depend "
            "on crossing the decision threshold; --metric auc has no threshold."
        )
    rarer = min(labels.sum(), (~labels).sum()) * gains.test_ratio / (1 + gains.test_ratio)
    if rarer < _FEW_TEST_ROWS:
        yield f"Each split tests on only about {rarer:.0f} rows of the rarer class."
