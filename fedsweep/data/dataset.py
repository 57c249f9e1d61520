"""A labelled dataset in the one layout that the engine reads."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from fedsweep.errors import InputError
from fedsweep.seeds import generator

MAX_CLASSES = 10_000


@dataclass(frozen=True)
class Dataset:
    """Examples as (N, channels, height, width) or (N, features), uint8 or float32.

    Labels count from 0.
    """

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    classes: int

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one example."""
        return self.x_train.shape[1:]

    def fingerprint(self) -> str:
        """A hash of the content, whatever file format or compression it came in."""
        content = hashlib.sha256()
        for array in (self.x_train, self.y_train, self.x_test, self.y_test):
            content.update(f"{array.dtype.name}{array.shape}".encode())
            content.update(np.ascontiguousarray(array).data)
        return content.hexdigest()

    def subset(self, train_size: int | None, test_size: int | None) -> "Dataset":
        """A fixed random sample, so that a file sorted by class still yields every class."""
        train = _sample(len(self.y_train), train_size, "train_size")
        test = _sample(len(self.y_test), test_size, "test_size")
        return Dataset(
            self.x_train[train],
            self.y_train[train],
            self.x_test[test],
            self.y_test[test],
            self.classes,
        )

    def held_out(self, fraction: float) -> "Dataset":
        """Drop the test set, and put a fixed part of the training set in its place."""
        rows = generator("validation").permutation(len(self.y_train))
        held, kept = np.split(rows, [max(1, round(fraction * len(rows)))])
        return replace(
            self,
            x_train=self.x_train[kept],
            y_train=self.y_train[kept],
            x_test=self.x_train[held],
            y_test=self.y_train[held],
        )


def _sample(rows: int, wanted: int | None, key: str) -> np.ndarray | slice:
    if wanted is None:
        return slice(None)
    return np.sort(generator("subset", key).permutation(rows)[:wanted])


def from_arrays(
    x_train: np.ndarray, y_train: np.ndarray, x_test: np.ndarray, y_test: np.ndarray
) -> Dataset:
    """Check arrays as users store them. Labels may be any whole numbers, or text."""
    x_train, x_test = _examples(x_train, "x_train"), _examples(x_test, "x_test")
    y_train, y_test = _labels(y_train, x_train, "train"), _labels(y_test, x_test, "test")
    if x_train.shape[1:] != x_test.shape[1:]:
        raise InputError(
            f"x_train's examples have shape {x_train.shape[1:]} but x_test's {x_test.shape[1:]}"
        )
    if x_train.dtype != x_test.dtype:
        raise InputError("one of x_train and x_test holds bytes (0 to 255) and the other does not")
    names, labels = np.unique(np.concatenate([y_train, y_test]), return_inverse=True)
    y_train, y_test = np.split(labels.astype(np.int64), [len(y_train)])
    if y_train.min() == y_train.max():
        raise InputError("y_train has only one class; classification needs at least two")
    if not np.isin(y_test, y_train).any():
        raise InputError("y_train and y_test have no label in common")
    if len(names) > MAX_CLASSES:
        raise InputError(f"the labels have {len(names):,} classes; the limit is {MAX_CLASSES:,}")
    return Dataset(x_train, y_train, x_test, y_test, len(names))


def _examples(x: np.ndarray, name: str) -> np.ndarray:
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


def _labels(y: np.ndarray, x: np.ndarray, part: str) -> np.ndarray:
    if y.shape not in ((len(x),), (len(x), 1)):
        raise InputError(
            f"y_{part} has shape {y.shape} but must hold one label for each of x_{part}'s "
            f"{len(x):,} examples (class numbers, not one-hot rows)"
        )
    if y.dtype.kind == "f" and not (np.isfinite(y) & (y == np.round(y))).all():
        raise InputError(f"y_{part} must hold class labels, but has fractions or NaN")
    return y.ravel()
