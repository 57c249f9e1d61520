"""A test set for data that comes without one."""

import numpy as np

from fedsweep.errors import InputError
from fedsweep.seeds import generator

TEST_SHARE = 0.2


def hold_out(
    labels: np.ndarray, share: float = TEST_SHARE, seed: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Training and test rows: a random ``share`` of each class, but never all of it."""
    rng = generator("holdout") if seed is None else generator("holdout", seed)
    rows = rng.permutation(len(labels))
    rows = rows[np.argsort(labels[rows], kind="stable")]
    classes = np.split(rows, np.cumsum(np.unique(labels, return_counts=True)[1])[:-1])
    test = np.concatenate([own[: min(round(share * len(own)), len(own) - 1)] for own in classes])
    if not len(test):
        raise InputError(f"{len(labels)} examples are too few to hold {share:.0%} out for testing")
    return np.setdiff1d(rows, test), np.sort(test)
