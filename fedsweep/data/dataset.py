"""Hold a labelled dataset in the layout that training reads, and check a user's arrays for it."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fedsweep.errors import InputError
from fedsweep.metrics import Predictions, base_rate_outputs, evaluate
from fedsweep.seeds import generator

if TYPE_CHECKING:
    from fedsweep.tables.encoding import Feature

MAX_CLASSES = 10_000
MAX_REGRESSION_ROWS = 2**24
"""In regression the CPU kernels hold a row's index as a float32, which is exact up to this."""


@dataclass(frozen=True)
class Dataset:
    """A training set and a test set, for classification or regression.

    Attributes:
        x_train: The training examples, (N, channels, height, width) or (N, features). They are
            uint8 or float32.
        y_train: Their labels, (N,). Classes are numbered from 0.
        x_test: The test examples.
        y_test: Their labels.
        classes: The number of classes, or 1 for regression. A model has this many outputs.
        names: The name of each class.
        clients: The clients' names, if the examples come from named clients.
        owners: For named clients, the index of each training row's client.
        test_groups: A number for each test row. Rows with the same number are one person's.
        sided: Whether class 1 is known to be the positive class.
        regression: Whether the labels are numbers to predict.
        test_owners: The index of each test row's client. If it is given, models are scored within
            each client's test rows, so that knowing a client's base rate earns nothing. Rows that
            have −1 here are not scored.
        integers: Whether the examples were given as rows of integers, such as token ids.
        features: If the examples come from a table, how each feature was made from its columns.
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
    regression: bool = False
    test_owners: np.ndarray | None = None
    integers: bool = False
    features: "tuple[Feature, ...]" = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one example."""
        return self.x_train.shape[1:]

    @cached_property
    def channel_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The training set's mean and standard deviation in each channel, shaped to broadcast.

        A table's channels are its columns. One that is constant gets a deviation of 1.
        """
        examples = self.x_train
        other_axes = (0, *range(2, examples.ndim))
        mean = examples.mean(other_axes, dtype=np.float64, keepdims=True)
        # Working in pieces avoids a floating-point copy of the whole dataset.
        pieces = np.array_split(examples, examples.size // 2**20 + 1)
        squares = sum(np.square(piece - mean).sum(other_axes, keepdims=True) for piece in pieces)
        deviation = np.sqrt(squares * examples.shape[1] / examples.size)
        return mean[0], np.where(deviation > 0, deviation, 1)[0]

    @cached_property
    def label_moments(self) -> tuple[float, float]:
        """The mean and standard deviation of the training labels. A deviation of 0 is given as 1.

        A regression model learns labels that are standardised by these.
        """
        return float(self.y_train.mean()), float(self.y_train.std()) or 1.0

    def class_weights(self, setting: str | tuple[float, ...]) -> np.ndarray:
        """Return each class's weight in the loss.

        ``setting`` is either those weights, or ``balanced`` for weights that are inversely
        proportional to the classes' sizes in the training set.
        """
        if setting != "balanced":
            return np.array(setting)
        counts = np.bincount(self.y_train, minlength=self.classes)
        return counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)

    def scores(
        self,
        outputs: np.ndarray | None,
        metrics: Sequence[str],
        positive: int | None,
        rows: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return the test scores of some models' outputs, (models, metrics).

        Args:
            outputs: The outputs on the whole test set, (models, examples, classes). None stands for
                one model that always predicts the training set's class frequencies or mean label.
            metrics: The names of the metrics.
            positive: The positive class, for metrics of binary classification.
            rows: The indices of the test rows to score on, or None for all of them.
        """
        _, deviation = self.label_moments

        def score(outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
            """Return the scores, (models, metrics), on one set of rows."""
            predictions = Predictions(outputs, labels, positive or 0, self.regression, deviation)
            return evaluate(metrics, predictions)

        outputs = self._outputs_to_score(outputs)
        if rows is None:
            if self.test_owners is None:
                return score(outputs, self.y_test)
            rows = np.arange(len(self.y_test))
        groups = [(outputs[:, group], self.y_test[group]) for group in self._split_by_client(rows)]
        if self.regression and self.test_owners is not None:
            groups = [_centre_and_pool(groups)]
        scores = [score(group_outputs, labels) for group_outputs, labels in groups]
        weights = [1] if len(groups) == 1 else [_weight_of_client(y) for _, y in groups]
        return np.average(scores, axis=0, weights=weights)

    def _outputs_to_score(self, outputs: np.ndarray | None) -> np.ndarray:
        """Return models' test outputs, (models, examples, outputs), in the form that metrics take.

        For regression, standardised outputs are converted back to the labels' units. If ``outputs``
        is None, the result is that of one baseline model, which always predicts the training set's
        class frequencies or mean label.
        """
        if self.regression:
            mean, deviation = self.label_moments
            if outputs is None:
                return np.full((1, len(self.y_test), 1), mean)
            return mean + deviation * outputs.astype(float)
        if outputs is None:
            return base_rate_outputs(self.y_train, self.classes, len(self.y_test))
        return outputs

    def _split_by_client(self, rows: np.ndarray) -> list[np.ndarray]:
        """Split the indices of test rows into an array for each client, to be scored separately.

        A client whose labels among ``rows`` are all equal is left out. All the rows form one array
        if no client is left, or if the dataset does not say which client each test row belongs to.
        """
        if self.test_owners is None:
            return [rows]
        groups = []
        for client in range(len(self.clients)):
            group = rows[self.test_owners[rows] == client]
            if len(group) and _varies(self.y_test[group]):
                groups.append(group)
        return groups or [rows]

    def can_be_scored(self) -> bool:
        """Return whether the test set has at least two different labels, as metrics need.

        If models are scored within each client's test rows, some one client must have two.
        """
        owners = np.zeros(len(self.y_test)) if self.test_owners is None else self.test_owners
        return any(_varies(self.y_test[owners == owner]) for owner in set(owners) - {-1})

    def resample(self, seed: int) -> np.ndarray:
        """Return the row indices of a bootstrap sample of the test set.

        One person's rows are drawn together. The sample has at least two different labels, provided
        that the test set has.
        """
        rng = np.random.default_rng(seed)
        rows = np.arange(len(self.y_test))
        group_of_row = rows if self.test_groups is None else np.unique_inverse(self.test_groups)[1]
        group_count = group_of_row.max() + 1
        while True:
            times_drawn = rng.multinomial(group_count, np.full(group_count, 1 / group_count))
            sample = rows.repeat(times_drawn[group_of_row])
            if _varies(self.y_test[sample]) or not _varies(self.y_test):
                return sample

    def check_test_set(self, name: str) -> None:
        """Refuse a test set whose rows all have one label. The error calls the dataset ``name``."""
        if self.y_test.min() == self.y_test.max():
            raise InputError(
                f"datasets.{name}: all {len(self.y_test):,} test rows have the same label, on "
                "which the metrics mean nothing; use a larger test set"
            )

    def fingerprint(self) -> str:
        """Return a hash of the examples and labels, whatever file format they were read from."""
        return fingerprint([self.x_train, self.y_train, self.x_test, self.y_test])

    def subset(self, train_size: int | None, test_size: int | None) -> "Dataset":
        """Return a dataset with a fixed random sample of so many rows. A size of None keeps all."""
        # The sample is random, so that a file that is sorted by class still yields every class.
        train_rows: np.ndarray | slice = slice(None)
        test_rows: np.ndarray | slice = slice(None)
        if train_size is not None:
            shuffled = generator("subset", "train_size").permutation(len(self.y_train))
            train_rows = np.sort(self._with_each_client_first(shuffled)[:train_size])
        if test_size is not None:
            shuffled = generator("subset", "test_size").permutation(len(self.y_test))
            test_rows = np.sort(shuffled[:test_size])
        return self._select(train_rows, test_rows)

    def held_out(self, fraction: float) -> "Dataset":
        """Return a dataset for validation, whose test set is a fixed fraction of the training set.

        Those rows leave the training set, in which every named client keeps at least one row. The
        real test set is dropped.
        """
        rows = generator("validation").permutation(len(self.y_train))
        # Move one row of each client to the end, where it is not held out.
        rows = self._with_each_client_first(rows[::-1])[::-1]
        count = min(max(1, round(fraction * len(rows))), len(rows) - len(self.clients))
        validation_rows, train_rows = np.split(rows, [count])
        tested_on_train = replace(
            self,
            x_test=self.x_train,
            y_test=self.y_train,
            test_groups=None,
            test_owners=None if self.test_owners is None else self.owners,
        )
        return tested_on_train._select(train_rows, validation_rows)

    def _with_each_client_first(self, rows: np.ndarray) -> np.ndarray:
        """Return the training rows reordered, with the first row of each named client in front.

        Taking only the leading rows of the result then leaves no client without a row.
        """
        if self.owners is None:
            return rows
        firsts = np.unique(self.owners[rows], return_index=True)[1]
        return np.concatenate([rows[firsts], np.delete(rows, firsts)])

    def _select(self, train: np.ndarray | slice, test: np.ndarray | slice) -> "Dataset":
        """Return a dataset with only these training rows and these test rows."""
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


def _weight_of_client(labels: np.ndarray) -> float:
    """Return the weight of the score on one client's test rows, given their classes.

    Its rarer classes limit how much that score can tell. So the weight is the number of rows times
    Σ p(1 − p) over the classes' rates p.
    """
    rates = np.bincount(labels) / len(labels)
    return float(len(labels) * rates @ (1 - rates))


def _varies(labels: np.ndarray) -> bool:
    """Return whether the labels are not all equal."""
    return bool(np.ptp(labels))


def _centre_and_pool(groups: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Centre each group's regression predictions and labels on zero, and concatenate the groups.

    A group is a pair of predictions, with models on axis 0 and examples on axis 1, and the
    examples' labels. Each model's mean prediction and the mean label are subtracted within the
    group. Returns one such pair for all the examples.
    """
    centred_outputs = [outputs - outputs.mean(axis=1, keepdims=True) for outputs, _ in groups]
    centred_labels = [labels - labels.mean() for _, labels in groups]
    return np.hstack(centred_outputs), np.hstack(centred_labels)


def fingerprint(arrays: Iterable[np.ndarray]) -> str:
    """Return the SHA-256 hash of the arrays' types, shapes and contents, in hexadecimal."""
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
    """Check a user's examples and labels, and return them as a dataset in the standard layout.

    For classification the labels may be any whole numbers, or text.

    Raises:
        InputError: If the arrays cannot be trained on. The message says why.
    """
    integers = are_integer_rows(x_train)
    x_train = as_examples(x_train, "x_train")
    x_test = as_examples(x_test, "x_test")
    y_train = as_labels(y_train, x_train, "train")
    y_test = as_labels(y_test, x_test, "test")
    if x_train.shape[1:] != x_test.shape[1:]:
        raise InputError(
            f"x_train's examples have shape {x_train.shape[1:]} but x_test's {x_test.shape[1:]}"
        )
    if x_train.dtype != x_test.dtype:
        raise InputError("one of x_train and x_test holds bytes (0 to 255) and the other does not")
    if regression:
        y_train = as_numeric_labels(y_train, "train")
        y_test = as_numeric_labels(y_test, "test")
        return Dataset(
            x_train, y_train, x_test, y_test, classes=1, regression=True, integers=integers
        )
    y_train, y_test, names = _number_classes(y_train, y_test)
    return Dataset(
        x_train, y_train, x_test, y_test, classes=len(names), names=names, integers=integers
    )


def _number_classes(
    y_train: np.ndarray, y_test: np.ndarray
) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """Return the training and test labels as class numbers from 0, and the sorted class names."""
    labels = np.concatenate([y_train, y_test])
    if not are_classes(labels):
        raise InputError(
            "y_train and y_test must hold class labels, but have fractions or NaN; for regression, "
            "set metrics: [r2]"
        )
    names, numbers = np.unique(labels, return_inverse=True)
    y_train, y_test = np.split(numbers.astype(np.int64), [len(y_train)])
    if y_train.min() == y_train.max():
        raise InputError("y_train has only one class; classification needs at least two")
    if not np.isin(y_test, y_train).any():
        raise InputError("y_train and y_test have no label in common")
    if len(names) > MAX_CLASSES:
        raise InputError(f"the labels have {len(names):,} classes; the limit is {MAX_CLASSES:,}")
    if names.dtype.kind == "f":
        names = names.astype(int)  # The class 3.0 is named "3".
    return y_train, y_test, tuple(names.astype(str).tolist())


def are_integer_rows(x: np.ndarray) -> bool:
    """Return whether the examples are rows of integers, (N, features), as token ids are."""
    return x.ndim == 2 and x.dtype.kind in "iu"


def are_classes(y: np.ndarray) -> bool:
    """Return whether the labels could name classes, which floats can only if all are whole."""
    return y.dtype.kind != "f" or bool((np.isfinite(y) & (y == y.round())).all())


def as_numeric_labels(y: np.ndarray, part: str) -> np.ndarray:
    """Check the labels of a regression, and return them as floats. ``part`` is train or test."""
    if y.dtype.kind not in "buif" or not np.isfinite(y).all():
        raise InputError(f"the metrics are for regression, so y_{part} must hold finite numbers")
    if part == "train" and y.min() == y.max():
        raise InputError("y_train has one value throughout")
    if len(y) > MAX_REGRESSION_ROWS:
        raise InputError(
            f"y_{part} has {len(y):,} labels; the limit for regression is {MAX_REGRESSION_ROWS:,}"
        )
    return y.astype(float)


def as_examples(x: np.ndarray, name: str) -> np.ndarray:
    """Check a user's examples, and return them as (N, channels, height, width) or (N, features).

    Images of integers from 0 to 255 become uint8, and everything else float32. ``name`` is what
    error messages call the array.
    """
    if x.dtype.kind not in "buif" or x.ndim not in (2, 3, 4) or x.size == 0:
        raise InputError(
            f"{name} must hold numbers shaped (N, H, W), (N, H, W, C), (N, C, H, W) or "
            f"(N, features), not {x.dtype} {x.shape}"
        )
    if x.ndim == 3:
        x = x[:, None]
    elif x.ndim == 4 and x.shape[3] <= x.shape[1]:  # The shorter axis is taken for the channels.
        x = x.transpose(0, 3, 1, 2)
    are_bytes = x.dtype.kind != "f" and x.ndim == 4 and x.min() >= 0 and x.max() <= 255
    x = np.ascontiguousarray(x, dtype=np.uint8 if are_bytes else np.float32)
    if not are_bytes and not np.isfinite(x).all():
        raise InputError(f"{name} holds NaN or infinite values")
    return x


def as_labels(y: np.ndarray, x: np.ndarray, part: str) -> np.ndarray:
    """Check that there is one label for each example of ``x``, and return the labels as (N,).

    Error messages call the arrays ``x_<part>`` and ``y_<part>``.
    """
    if y.shape not in ((len(x),), (len(x), 1)):
        raise InputError(
            f"y_{part} has shape {y.shape} but must hold one label for each of x_{part}'s "
            f"{len(x):,} examples (class numbers, not one-hot rows)"
        )
    return y.ravel()
