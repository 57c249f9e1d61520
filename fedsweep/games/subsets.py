"""This module sums over every coalition without building the coalitions × players matrix."""

import numpy as np


def subset_sums(numbers: np.ndarray) -> np.ndarray:
    """Return the sum of the members' numbers for each of the 2^n coalitions, in bit-mask order.

    ``numbers`` has one entry for each player. Time and memory are O(2^n).
    """
    sums = np.zeros(2 ** len(numbers), dtype=numbers.dtype)
    for player, number in enumerate(numbers):
        np.add(sums[: 2**player], number, out=sums[2**player : 2 ** (player + 1)])
    return sums
