"""This module tests by sign flips whether two strategies' shares differ, with Holm's correction.

The noise floor is no threshold: paired strategies share their batch noise, so a real effect can lie
below it. What tells an effect from noise is that it repeats. If two strategies were alike, each
replicate's vector of share differences would be as likely with its sign reversed. So we measure how
well a trial's replicates agree, pool that over trials, and compare with reversals of signs.
"""

import numpy as np

from fedsweep.games.coalitions import all_coalitions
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
        flips: How many random reversals of signs the observed agreement is compared with. If no
            more than that exist, all are tried, and the p-value is exact.
    """
    # Each trial counts alike, so that one wild trial cannot decide or drown the rest.
    scale = np.sqrt(np.square(differences).sum(axis=(1, 2), keepdims=True))
    unit = (differences / np.maximum(scale, ROUNDING)).astype(np.float32)
    trials, replicates = unit.shape[:2]
    if 2 ** (trials * (replicates - 1)) <= flips + 1:
        agreement = _agreement(unit, _every_reversal(trials, replicates))
    else:
        rng = generator("sign flips")
        agreement = np.zeros(flips + 1)
        for start in range(0, trials, 64):
            block = unit[start : start + 64]
            signs = rng.integers(2, size=(*block.shape[:2], flips + 1), dtype=np.int8) * 2 - 1
            signs[:, :, 0] = 1
            agreement += _agreement(block, signs)
    # The first set of signs reverses nothing, so it gives the observed agreement.
    return float(np.mean(agreement >= agreement[0] * (1 - 1e-5)))


def _every_reversal(trials: int, replicates: int) -> np.ndarray:
    """Return every set of signs (trials × replicates × sets) that keeps each first replicate's.

    Reversing all of a trial's replicates changes no agreement, so these are all that matter.
    """
    reversed_signs = all_coalitions(trials * (replicates - 1))
    signs = np.ones((trials, replicates, len(reversed_signs)), dtype=np.int8)
    signs[:, 1:][reversed_signs.T.reshape(signs[:, 1:].shape)] = -1
    return signs


def _agreement(differences: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Return for each set of signs the squared length of the replicates' sum, added over trials."""
    sums = differences.transpose(0, 2, 1) @ signs.astype(np.float32)
    by_set = sums.reshape(-1, signs.shape[2])
    return np.einsum("ij,ij->j", by_set, by_set)


def holm(p_values: list[float]) -> list[float]:
    """Return p-values adjusted for multiple tests by Holm's method, in their original order."""
    order = np.argsort(p_values)
    scaled = np.array(p_values)[order] * np.arange(len(order), 0, -1)
    return list(np.minimum(1, np.maximum.accumulate(scaled))[order.argsort()].tolist())
