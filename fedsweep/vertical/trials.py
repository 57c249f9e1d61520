"""Trains coalitions of passive parties, always with the active party, over repeated splits.

A coalition is a bit mask over the passive parties, so 0 is the active party alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from fedsweep.errors import InputError
from fedsweep.metrics import METRICS, Predictions, evaluate
from fedsweep.seeds import generator
from fedsweep.tables.groups import split_groups
from fedsweep.vertical.claims import Gains
from fedsweep.vertical.config import Method
from fedsweep.vertical.losses import loss_for
from fedsweep.vertical.parties import VerticalData
from fedsweep.vertical.training import Party, fit

STUDY_METRICS = ("f1", "accuracy", "auc")
"""The metrics that a vertical study stores."""


@dataclass(frozen=True)
class Trials:
    """The test scores of some coalitions' models, on each of several train/test splits."""

    coalitions: list[int]
    scores: dict[str, np.ndarray]
    """Each metric's scores, (splits, coalitions)."""
    likeness: np.ndarray
    """The mean correlation between parties' partial scores, (parties, parties).

    Each party's scores come from the model that it trains with the active party alone.
    """
    test_ratio: float
    """The number of test rows for each training row."""
    min_predicted_class_ratio: float = 1.0
    """The least ratio, in any coalition, of a class's predicted rows to its true ones."""

    def gains(self, metric: str, parties: Sequence[int] | None = None) -> Gains:
        """Return how much some passive parties improve the label holder's test ``metric``.

        The result has, for each train/test split, the gain from each party alone and from all of
        them together. ``metric`` is a name such as "auc". ``parties`` are indices, and default to
        all. A positive gain is always an improvement.
        """
        sign = -1 if METRICS[metric].lower_is_better else 1
        utilities = self.scores[metric] * sign
        singletons = [1 << party for party in parties or range(len(self.likeness))]
        return Gains.of(self.coalitions, utilities, singletons, self.test_ratio)


def needed_coalitions(parties: int, retrain: bool = False) -> list[int]:
    """Return the bit masks of the coalitions to train, in ascending order.

    These are nobody, each party singly and everybody, so n parties need n + 2 trainings. With
    ``retrain``, they are all 2^n coalitions.
    """
    if retrain:
        return list(range(2**parties))
    singletons = [1 << party for party in range(parties)]
    return sorted({0, *singletons, 2**parties - 1})


def split(labels: np.ndarray, test_size: float, seed: int, repeat: int) -> list[np.ndarray]:
    """Return the row numbers of a random training set and test set, stratified by label.

    About ``test_size`` of each class is tested on. A class with two or more rows is on both sides.

    ``seed`` and ``repeat``, which is the number of the split, decide the random draw.
    """
    order = generator("vertical split", seed, repeat).permutation(len(labels))
    is_test = np.zeros(len(labels), dtype=bool)
    for label in np.unique(labels):
        members = order[labels[order] == label]
        count = min(max(round(test_size * len(members)), 1), len(members) - 1)
        is_test[members[:count]] = True
    return [np.flatnonzero(~is_test), np.flatnonzero(is_test)]


def _split_keeping_groups(
    data: VerticalData, test_size: float, seed: int, repeat: int
) -> list[np.ndarray]:
    """Return [training row numbers, test row numbers] of a random split, stratified by label.

    Rows with the same number in ``data.groups``, such as one person's, stay on one side.
    ``test_size`` is the fraction to test on. ``seed`` and ``repeat``, which is the number of the
    split, decide the draw.
    """
    rule = partial(split, test_size=test_size, seed=seed, repeat=repeat)
    sides = split_groups(rule, data.labels.strata, data.groups)
    if data.groups is None:
        return sides
    if any(len(np.unique(data.labels.values[rows])) < 2 for rows in sides):
        raise InputError(
            f"with only {data.groups.max() + 1:,} groups, one side of a split has no two different "
            "labels; --group needs a column with more values"
        )
    return sides


class _SplitTrainer:
    """Trains and scores coalitions on one train/test split, whose features it encodes only once."""

    def __init__(self, data: VerticalData, train: np.ndarray, test: np.ndarray, c: float) -> None:
        """Encode every party's columns as features, for the ``train`` and ``test`` row numbers.

        ``data`` has the labels and the parties' columns of a vertical federation. ``c`` is the
        inverse strength of the L2 penalty of the linear models that will be trained.
        """
        labels = data.labels.values
        self.c = c
        self.regression = data.labels.regression
        self.loss = loss_for(labels[train], data.labels.outputs)
        self.truth = labels[test] if self.regression else labels[test].astype(int)
        self.label_scale = float(labels[train].std()) or 1.0
        self.active = Party(data.active, train, test)
        self.passive = [Party(columns, train, test) for columns in data.parties.values()]
        self.solo_scores = np.zeros((len(self.passive), len(test) * self.loss.intercept.size))
        """Each passive party's partial test scores, once it has trained as the only one."""

    def train(self, coalition: int) -> np.ndarray:
        """Train a linear model on the columns of the label holder and of some passive parties.

        ``coalition`` is a bit mask of those passive parties. Return the model's logits or predicted
        numbers on the test rows, as (test rows, outputs).
        """
        passive = [party for bit, party in enumerate(self.passive) if coalition >> bit & 1]
        members = [self.active, *passive]
        intercept = fit(self.loss, members, self.c).intercept
        partial_scores = [party.test_scores() for party in members]
        if len(passive) == 1:
            self.solo_scores[coalition.bit_length() - 1] = partial_scores[1].ravel()
        return self.loss.outputs(intercept + np.sum(partial_scores, axis=0))

    def score(self, outputs: np.ndarray, metrics: Sequence[str]) -> np.ndarray:
        """Return each metric's score for a model's outputs on the test rows."""
        predictions = Predictions(outputs[None], self.truth, 1, self.regression, self.label_scale)
        return evaluate(metrics, predictions)[0]


def run_trials(
    data: VerticalData,
    method: Method,
    seed: int,
    coalitions: Sequence[int] | None = None,
    progress: Callable[[int, int], None] | None = None,
    metrics: Sequence[str] = STUDY_METRICS,
) -> Trials:
    """Train and score a linear model for each coalition, on the same train/test splits.

    ``data`` has the labels and the parties' columns, and ``method`` gives the number of splits, the
    test size and the penalty. The result has an array of (splits, coalitions) for each of the
    ``metrics``, and the correlations between the parties' predictions.

    ``coalitions`` are bit masks of the passive parties that join the label holder. The default is
    none, each singly and all, or with ``method.retrain`` every coalition. ``progress`` is called
    after each training, with the number done and their total.
    """
    parties = len(data.parties)
    classes = data.labels.outputs
    coalitions = list(coalitions or needed_coalitions(parties, method.retrain))
    scores = np.empty((len(metrics), method.repeats, len(coalitions)))
    likeness = np.zeros((parties, parties))
    predicted_counts = np.zeros((len(coalitions), classes))
    true_counts = np.zeros(classes)
    test_rows = 0
    # These products are too small to share, and a thread that waits for a busy core holds all up.
    with threadpool_limits(1, "blas"):
        for repeat in range(method.repeats):
            train, test = _split_keeping_groups(data, method.test_size, seed, repeat)
            trainer = _SplitTrainer(data, train, test, method.c)
            for index, coalition in enumerate(coalitions):
                outputs = trainer.train(coalition)
                scores[:, repeat, index] = trainer.score(outputs, metrics)
                predicted_counts[index] += np.bincount(outputs.argmax(axis=1), minlength=classes)
                if progress:
                    progress(repeat * len(coalitions) + index + 1, scores[0].size)
            likeness += _correlations(trainer.solo_scores) / method.repeats
            true_counts += np.bincount(data.labels.strata[test].astype(int), minlength=classes)
            test_rows += len(test)

    training_rows = method.repeats * len(data.labels.values) - test_rows
    present = true_counts > 0
    return Trials(
        coalitions=coalitions,
        scores=dict(zip(metrics, scores, strict=True)),
        likeness=likeness,
        test_ratio=test_rows / training_rows,
        min_predicted_class_ratio=(predicted_counts[:, present] / true_counts[present]).min(),
    )


def _correlations(rows: np.ndarray) -> np.ndarray:
    """Return the correlation between each pair of rows. A constant row gets 0, and not NaN."""
    centred = rows - rows.mean(axis=1, keepdims=True)
    lengths = np.linalg.norm(centred, axis=1, keepdims=True)
    unit = centred / np.where(lengths > 1e-12, lengths, np.inf)
    return unit @ unit.T
