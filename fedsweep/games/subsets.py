"""Sums over every coalition, without the coalitions × players matrix."""

import numpy as np


def subset_sums(amounts: np.ndarray) -> np.ndarray:
    """The total of ``amounts`` in each coalition, in bit-mask order. O(2^n) time and memory."""
    sums = np.zeros(2 ** len(amounts), dtype=amounts.dtype)
    for player, amount in enumerate(amounts):
        np.add(sums[: 2**player], amount, out=sums[2**player : 2 ** (player + 1)])
    return sums
