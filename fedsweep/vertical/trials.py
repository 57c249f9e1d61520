"""Training coalitions of passive parties, always with the active party, over repeated splits.

A coalition is a bit mask over the passive parties, so 0 is the active party alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fedsweep.metrics import Predictions, evaluate
from fedsweep.seeds import generator
from fedsweep.vertical.config import Method
from fedsweep.vertical.parties import VerticalData
from fedsweep.vertical.training import Party, fit

STUDY_METRICS = ("f1", "accuracy", "auc")
"""Those that a vertical study stores."""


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
    data: VerticalData,
    method: Method,
    seed: int,
    coalitions: Sequence[int] | None = None,
    progress: Callable[[int, int], None] | None = None,
    metrics: Sequence[str] = STUDY_METRICS,
) -> Trials:
    """Train and score ``coalitions`` (default: the needed ones) on each of the same splits."""
    count, labels = len(data.parties), data.labels.values
    coalitions = list(coalitions or needed_coalitions(count, method.retrain))
    scores = np.empty((len(metrics), method.repeats, len(coalitions)))
    likeness = np.zeros((count, count))
    for repeat in range(method.repeats):
        train, test = split(labels, method.test_size, seed, repeat)
        active = Party(data.active, train, test)
        parties = [Party(columns, train, test) for columns in data.parties.values()]
        singly = np.zeros((count, len(test)))
        for position, coalition in enumerate(coalitions):
            members = [active, *(party for i, party in enumerate(parties) if coalition >> i & 1)]
            intercept = fit(labels[train].astype(float), members, method.c).intercept
            partial = [party.test_scores() for party in members]
            logits = np.column_stack([np.zeros(len(test)), intercept + np.sum(partial, axis=0)])
            predictions = Predictions(logits[None], labels[test].astype(int))
            scores[:, repeat, position] = evaluate(metrics, predictions)[0]
            if coalition.bit_count() == 1:
                singly[coalition.bit_length() - 1] = partial[1]
            if progress:
                progress(repeat * len(coalitions) + position + 1, method.repeats * len(coalitions))
        likeness += _correlations(singly) / method.repeats
    return Trials(
        coalitions, dict(zip(metrics, scores, strict=True)), likeness, len(test) / len(train)
    )


def _correlations(rows: np.ndarray) -> np.ndarray:
    """As np.corrcoef, except that a constant row is like no other."""
    centred = rows - rows.mean(axis=1, keepdims=True)
    lengths = np.linalg.norm(centred, axis=1, keepdims=True)
    unit = centred / np.where(lengths > 1e-12, lengths, np.inf)
    return unit @ unit.T
