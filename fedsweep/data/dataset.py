"""A labelled dataset in the one layout that the engine reads."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedsweep.errors import InputError
from fedsweep.metrics import Predictions, base_rate_outputs, evaluate
from fedsweep.seeds import generator

MAX_CLASSES = 10_000
MAX_AMOUNTS = 2**24
"""Training rows. The kernels hold their numbers as floats."""


@dataclass(frozen=True)
class Dataset:
    """Examples as (N, channels, height, width) or (N, features), uint8 or float32.

    Labels count from 0 and stand for the classes in ``names``.
    Where the examples come from named ``clients``, ``owners`` has each training row's. Test rows
    with one number in ``test_groups`` are one person's. With ``test_owners``, models are scored
    within each client's test rows, so that knowing a client's base rate earns nothing. Rows
    whose owner there is −1 are not scored.
    """

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    classes: int
    names: tuple[str, ...] = ()
    clients: tuple[str, ...] = ()
    owners: np.ndarray | None = None
    test_groups: np.ndarray | None = None
    sided: bool = False
    """Whether class 1 is known to be the positive one."""
    regression: bool = False
    """Whether the labels are numbers to predict. A model then has one output."""
    test_owners: np.ndarray | None = None
    integers: bool = False
    """Whether the examples were given as rows of integers, such as token ids."""

    @cached_property
    def label_moments(self) -> tuple[float, float]:
        """The training amounts' mean and deviation, by which a model's output is scaled."""
        return float(self.y_train.mean()), float(self.y_train.std()) or 1.0

    def class_weights(self, given: str | tuple[float, ...]) -> np.ndarray:
        """A loss weight for each class. ``balanced`` weights are inverse to the class sizes."""
        if given != "balanced":
            return np.array(given)
        counts = np.bincount(self.y_train, minlength=self.classes)
        return counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)

    def scores(
        self,
        outputs: np.ndarray | None,
        metrics: Sequence[str],
        positive: int | None,
        rows: np.ndarray | None = None,
    ) -> np.ndarray:
        """The test scores (models × metrics) of these outputs. None stands for the base rate."""
        (mean, deviation), labels = self.label_moments, self.y_test
        if outputs is None and self.regression:
            outputs = np.full((1, len(labels), 1), mean)
        elif outputs is None:
            outputs = base_rate_outputs(self.y_train, self.classes, len(labels))
        elif self.regression:
            outputs = mean + deviation * outputs.astype(float)
        if rows is None and self.test_owners is None:
            whole = Predictions(outputs, labels, positive or 0, self.regression, deviation)
            return evaluate(metrics, whole)
        parts = self._scored_together(np.arange(len(labels)) if rows is None else rows)
        pieces = [(outputs[:, part], labels[part]) for part in parts]
        if self.regression and self.test_owners is not None:
            centred = [(o - o.mean(axis=1, keepdims=True), y - y.mean()) for o, y in pieces]
            pieces = [(np.hstack([o for o, _ in centred]), np.hstack([y for _, y in centred]))]
        scores = [
            evaluate(metrics, Predictions(own, y, positive or 0, self.regression, deviation))
            for own, y in pieces
        ]
        # A client's rarer class is what limits how much its score can tell.
        weights = [1 if len(pieces) == 1 else len(y) * y.var() for _, y in pieces]
        return np.average(scores, axis=0, weights=weights)

    def _scored_together(self, rows: np.ndarray) -> list[np.ndarray]:
        """These test rows; or those of each client that has two labels among them, if any has."""
        if self.test_owners is None:
            return [rows]
        parts = (rows[self.test_owners[rows] == owner] for owner in range(len(self.clients)))
        return [part for part in parts if len(part) and np.ptp(self.y_test[part])] or [rows]

    def can_be_scored(self) -> bool:
        owners = np.zeros(len(self.y_test)) if self.test_owners is None else self.test_owners
        return any(np.ptp(self.y_test[owners == owner]) for owner in set(owners) - {-1})

    def resample(self, seed: int) -> np.ndarray:
        """A bootstrap sample of test rows, by whole groups, with two labels if the set has."""
        rng, rows = np.random.default_rng(seed), np.arange(len(self.y_test))
        groups = rows if self.test_groups is None else np.unique_inverse(self.test_groups)[1]
        count = groups.max() + 1
        while True:
            drawn = rows.repeat(rng.multinomial(count, np.full(count, 1 / count))[groups])
            if np.ptp(self.y_test[drawn]) or not np.ptp(self.y_test):
                return drawn

    def check_test_set(self, name: str) -> None:
        if self.y_test.min() == self.y_test.max():
            raise InputError(
                f"datasets.{name}: all {len(self.y_test):,} test rows have the same label, on "
                "which the metrics mean nothing; use a larger test set"
            )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one example."""
        return self.x_train.shape[1:]

    def fingerprint(self) -> str:
        """A hash of the content, whatever file format or compression it came in."""
        return fingerprint([self.x_train, self.y_train, self.x_test, self.y_test])

    def subset(self, train_size: int | None, test_size: int | None) -> "Dataset":
        """A fixed random sample, so that a file sorted by class still yields every class."""
        train = self._leading(generator("subset", "train_size"), train_size)
        test = generator("subset", "test_size").permutation(len(self.y_test))[:test_size]
        return self._of(train, slice(None) if test_size is None else np.sort(test))

    def held_out(self, fraction: float) -> "Dataset":
        """Drop the test set, and put a fixed part of the training set in its place."""
        rows = generator("validation").permutation(len(self.y_train))
        rows = self._each_client_first(rows[::-1])[::-1]
        count = min(max(1, round(fraction * len(rows))), len(rows) - len(self.clients))
        held, kept = np.split(rows, [count])
        twice = replace(self, x_test=self.x_train, y_test=self.y_train, test_groups=None)
        twice = replace(twice, test_owners=None if self.test_owners is None else self.owners)
        return twice._of(kept, held)

    def _leading(self, rng: np.random.Generator, count: int | None) -> np.ndarray | slice:
        if count is None:
            return slice(None)
        return np.sort(self._each_client_first(rng.permutation(len(self.y_train)))[:count])

    def _each_client_first(self, rows: np.ndarray) -> np.ndarray:
        """So that a part of them leaves no named client without a row."""
        if self.owners is None:
            return rows
        firsts = np.unique(self.owners[rows], return_index=True)[1]
        return np.concatenate([rows[firsts], np.delete(rows, firsts)])

    def _of(self, train: np.ndarray | slice, test: np.ndarray | slice) -> "Dataset":
        return replace(
            self,
            x_train=self.x_train[train],
            y_train=self.y_train[train],
            x_test=self.x_test[test],
            y_test=self.y_test[test],
            owners=None if self.owners is None else self.owners[train],
            test_groups=None if self.test_groups is None else self.test_groups[test],
            test_owners=None if self.test_owners is None else self.test_owners[test],
        )


def fingerprint(arrays: Iterable[np.ndarray]) -> str:
    content = hashlib.sha256()
    for array in arrays:
        content.update(f"{array.dtype.name}{array.shape}".encode())
        content.update(np.ascontiguousarray(array).data)
    return content.hexdigest()


def from_arrays(
    x_train: np.ndarray,
    y_train: np.ndarray,
    x_test: np.ndarray,
    y_test: np.ndarray,
    *,
    regression: bool = False,
) -> Dataset:
    """Check arrays as users store them. Classes may be any whole numbers, or text."""
    integers = are_integers(x_train)
    x_train, x_test = as_examples(x_train, "x_train"), as_examples(x_test, "x_test")
    y_train, y_test = as_labels(y_train, x_train, "train"), as_labels(y_test, x_test, "test")
    if x_train.shape[1:] != x_test.shape[1:]:
        raise InputError(
            f"x_train's examples have shape {x_train.shape[1:]} but x_test's {x_test.shape[1:]}"
        )
    if x_train.dtype != x_test.dtype:
        raise InputError("one of x_train and x_test holds bytes (0 to 255) and the other does not")
    if regression:
        return Dataset(
            x_train,
            as_amounts(y_train, "train"),
            x_test,
            as_amounts(y_test, "test"),
            1,
            regression=True,
            integers=integers,
        )
    labels = np.concatenate([y_train, y_test])
    if not are_classes(labels):
        raise InputError(
            "y_train and y_test must hold class labels, but have fractions or NaN; for amounts, "
            "set metrics: [r2]"
        )
    names, labels = np.unique(labels, return_inverse=True)
    y_train, y_test = np.split(labels.astype(np.int64), [len(y_train)])
    if y_train.min() == y_train.max():
        raise InputError("y_train has only one class; classification needs at least two")
    if not np.isin(y_test, y_train).any():
        raise InputError("y_train and y_test have no label in common")
    if len(names) > MAX_CLASSES:
        raise InputError(f"the labels have {len(names):,} classes; the limit is {MAX_CLASSES:,}")
    names = names.astype(int) if names.dtype.kind == "f" else names
    words = tuple(names.astype(str).tolist())
    return Dataset(x_train, y_train, x_test, y_test, len(names), words, integers=integers)


def are_integers(x: np.ndarray) -> bool:
    return x.ndim == 2 and x.dtype.kind in "iu"


def are_classes(y: np.ndarray) -> bool:
    return y.dtype.kind != "f" or bool((np.isfinite(y) & (y == y.round())).all())


def as_amounts(y: np.ndarray, part: str) -> np.ndarray:
    if y.dtype.kind not in "buif" or not np.isfinite(y).all():
        raise InputError(f"the metrics score amounts, so y_{part} must hold finite numbers")
    if part == "train" and y.min() == y.max():
        raise InputError("y_train has one value throughout")
    if len(y) > MAX_AMOUNTS:
        raise InputError(f"y_{part} has {len(y):,} amounts; the limit is {MAX_AMOUNTS:,}")
    return y.astype(float)


def as_examples(x: np.ndarray, name: str) -> np.ndarray:
    if x.dtype.kind not in "buif" or x.ndim not in (2, 3, 4) or x.size == 0:
        raise InputError(
            f"{name} must hold numbers shaped (N, H, W), (N, H, W, C), (N, C, H, W) or "
            f"(N, features), not {x.dtype} {x.shape}"
        )
    if x.ndim == 3:
        x = x[:, None]
    elif x.ndim == 4 and x.shape[3] <= x.shape[1]:
        x = x.transpose(0, 3, 1, 2)
    are_bytes = x.dtype.kind != "f" and x.ndim == 4 and x.min() >= 0 and x.max() <= 255
    x = np.ascontiguousarray(x, dtype=np.uint8 if are_bytes else np.float32)
    if not are_bytes and not np.isfinite(x).all():
        raise InputError(f"{name} holds NaN or infinite values")
    return x


def as_labels(y: np.ndarray, x: np.ndarray, part: str) -> np.ndarray:
    if y.shape not in ((len(x),), (len(x), 1)):
        raise InputError(
            f"y_{part} has shape {y.shape} but must hold one label for each of x_{part}'s "
            f"{len(x):,} examples (class numbers, not one-hot rows)"
        )
    return y.ravel()
