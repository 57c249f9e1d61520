"""Training coalitions of passive parties, always with the active party, over repeated splits.

A coalition is a bit mask over the passive parties, so 0 is the active party alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fedsweep.seeds import generator
from fedsweep.vertical.config import Method
from fedsweep.vertical.holdings import Holdings
from fedsweep.vertical.metrics import METRICS, evaluate
from fedsweep.vertical.training import Party, fit


@dataclass(frozen=True)
class Trials:
    coalitions: list[int]
    scores: dict[str, np.ndarray]
    """Per metric, splits × coalitions."""
    likeness: np.ndarray
    """Parties × parties: the mean correlation of their partial scores, each trained singly."""
    test_ratio: float
    """Test rows per training row."""


def needed_coalitions(parties: int, retrain: bool = False) -> list[int]:
    """Nobody, each party singly and everybody: n + 2 trainings. With ``retrain``, all 2^n."""
    if retrain:
        return list(range(2**parties))
    return sorted({0, *(1 << party for party in range(parties)), 2**parties - 1})


def split(labels: np.ndarray, test_size: float, seed: int, repeat: int) -> list[np.ndarray]:
    """Training and test rows, each with both classes in about the table's proportions."""
    order = generator("vertical split", seed, repeat).permutation(len(labels))
    test = np.zeros(len(labels), dtype=bool)
    for members in order[labels[order]], order[~labels[order]]:
        test[members[: min(max(round(test_size * len(members)), 1), len(members) - 1)]] = True
    return [np.flatnonzero(~test), np.flatnonzero(test)]


def run_trials(
    holdings: Holdings,
    method: Method,
    seed: int,
    coalitions: Sequence[int] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Trials:
    """Train and score ``coalitions`` (default: the needed ones) on each of the same splits."""
    count, labels = len(holdings.parties), holdings.labels.values
    coalitions = list(coalitions or needed_coalitions(count, method.retrain))
    scores = {metric: np.empty((method.repeats, len(coalitions))) for metric in METRICS}
    likeness = np.zeros((count, count))
    for repeat in range(method.repeats):
        train, test = split(labels, method.test_size, seed, repeat)
        active = Party(holdings.active, train, test)
        parties = [Party(columns, train, test) for columns in holdings.parties.values()]
        singly = np.zeros((count, len(test)))
        for position, coalition in enumerate(coalitions):
            members = [active, *(party for i, party in enumerate(parties) if coalition >> i & 1)]
            intercept = fit(labels[train].astype(float), members, method.c).intercept
            partial = [party.test_scores() for party in members]
            for metric, score in evaluate(
                labels[test], intercept + np.sum(partial, axis=0)
            ).items():
                scores[metric][repeat, position] = score
            if coalition.bit_count() == 1:
                singly[coalition.bit_length() - 1] = partial[1]
            if progress:
                progress(repeat * len(coalitions) + position + 1, method.repeats * len(coalitions))
        likeness += _correlations(singly) / method.repeats
    return Trials(coalitions, scores, likeness, len(test) / len(train))


def _correlations(rows: np.ndarray) -> np.ndarray:
    """As np.corrcoef, except that a constant row is like no other."""
    centred = rows - rows.mean(axis=1, keepdims=True)
    lengths = np.linalg.norm(centred, axis=1, keepdims=True)
    unit = centred / np.where(lengths > 1e-12, lengths, np.inf)
    return unit @ unit.T
