"""This module tests by sign flips whether two strategies' shares differ, with Holm's correction.

The noise floor is no threshold: paired strategies share their batch noise, so a real effect can lie
below it. What tells an effect from noise is that it repeats. If two strategies were alike, each
replicate's vector of share differences would be as likely with its sign reversed. So we measure how
well a trial's replicates agree, pool that over trials, and compare with random reversals.
"""

import numpy as np

from fedsweep.games.shares import ROUNDING
from fedsweep.seeds import generator

LEVEL = 0.05
"""The chance of calling any pair different when none is."""


def too_few_replicates(repeats: int, tests: int) -> bool:
    """Return whether a sign-flip test has too few replicates for any outcome to be significant.

    ``repeats`` counts the runs that repeat an earlier one on the same clients, and ``tests`` the
    pairs of strategies compared. The level is 5%, corrected for that many tests.
    """
    return 0.5**repeats * tests > LEVEL


def sign_flip_p(differences: np.ndarray, flips: int = 9999) -> float:
    """Return the p-value for the hypothesis that two strategies give the same shares.

    Args:
        differences: One strategy's shares less the other's (trials × replicates × clients), with
            zeros where a run is missing.
        flips: How many random reversals of signs the observed agreement is compared with.
    """
    # Each trial counts alike, so that one wild trial cannot decide or drown the rest.
    scale = np.sqrt(np.square(differences).sum(axis=(1, 2), keepdims=True))
    unit = (differences / np.maximum(scale, ROUNDING)).astype(np.float32)
    rng = generator("sign flips")
    agreement = np.zeros(flips + 1)
    for start in range(0, len(unit), 64):
        block = unit[start : start + 64]
        signs = rng.integers(2, size=(*block.shape[:2], flips + 1), dtype=np.int8) * 2 - 1
        signs[:, :, 0] = 1  # The first column is the observed data, with nothing reversed.
        sums = (block.transpose(0, 2, 1) @ signs.astype(np.float32)).reshape(-1, flips + 1)
        agreement += np.einsum("ij,ij->j", sums, sums)
    return float(np.mean(agreement >= agreement[0] * (1 - 1e-5)))


def holm(p_values: list[float]) -> list[float]:
    """Return p-values adjusted for multiple tests by Holm's method, in their original order."""
    order = np.argsort(p_values)
    scaled = np.array(p_values)[order] * np.arange(len(order), 0, -1)
    return list(np.minimum(1, np.maximum.accumulate(scaled))[order.argsort()].tolist())
