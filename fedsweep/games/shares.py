"""This module turns the players' values into shares that sum to one."""

from typing import Any

import numpy as np

ROUNDING = 1e-12
"""A total this small is rounding error, and must not be scaled up into a share."""


def positive_shares(values: np.ndarray) -> np.ndarray:
    """Return each value's share of the sum of the positive values, along the last axis.

    A negative value gets a share of zero. If no value is positive, all the shares are zero.
    """
    kept = values.clip(min=0)
    return kept / np.maximum(kept.sum(axis=-1, keepdims=True), ROUNDING)


def to_shares(raw: np.ndarray, negatives: str, among: Any = True) -> np.ndarray:
    """Convert the clients' total values (..., clients) to finite shares that sum to one.

    Args:
        raw: The totals. If none is positive, the clients that took part get equal shares.
        negatives: With ``"raw"``, negative totals give negative shares, provided that the sum is
            clearly positive, so that dividing by it flips no sign. Otherwise they count as zero.
        among: A boolean mask of the clients that took part. The default is all of them.
    """
    kept = np.where(raw > ROUNDING, raw, 0.0)
    if negatives == "raw":
        positive = raw.sum(-1, keepdims=True) > ROUNDING + 1e-9 * np.abs(raw).sum(-1, keepdims=True)
        kept = np.where(positive, raw, kept)
    none_positive = kept.sum(-1, keepdims=True) == 0
    kept = kept + none_positive * among
    return kept / kept.sum(-1, keepdims=True)
