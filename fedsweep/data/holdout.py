"""Split off a test set from data that comes without one."""

import numpy as np

from fedsweep.errors import InputError
from fedsweep.seeds import generator

TEST_SHARE = 0.2
"""The fraction of the examples that is held out for testing, by default."""


def hold_out(
    labels: np.ndarray, share: float = TEST_SHARE, seed: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted indices of the training rows and of the test rows of a stratified split.

    The test set takes a random ``share`` of each class, but never all of a class. Without a
    ``seed``, the split is the same every time.
    """
    rng = generator("holdout") if seed is None else generator("holdout", seed)
    rows = rng.permutation(len(labels))
    rows = rows[np.argsort(labels[rows], kind="stable")]
    _, class_sizes = np.unique(labels, return_counts=True)
    test_rows_by_class = []
    for class_rows in np.split(rows, np.cumsum(class_sizes)[:-1]):
        count = min(round(share * len(class_rows)), len(class_rows) - 1)
        test_rows_by_class.append(class_rows[:count])
    test_rows = np.concatenate(test_rows_by_class)
    if not len(test_rows):
        raise InputError(f"{len(labels)} examples are too few to hold {share:.0%} out for testing")
    return np.setdiff1d(rows, test_rows), np.sort(test_rows)
