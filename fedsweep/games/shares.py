"""Turning the players' values into shares that sum to one."""

from typing import Any

import numpy as np

ROUNDING = 1e-12
"""A total this small is rounding error, and must not be scaled up into a share."""


def positive_shares(values: np.ndarray) -> np.ndarray:
    """Values (..., partners) as shares of the positive ones. With none positive, all are zero."""
    kept = values.clip(min=0)
    return kept / np.maximum(kept.sum(axis=-1, keepdims=True), ROUNDING)


def to_shares(raw: np.ndarray, negatives: str, among: Any = True) -> np.ndarray:
    """Totals (..., clients) as shares that sum to one, and are finite and never sign-flipped.

    With none positive, they are equal ``among`` the clients that took part.
    """
    kept = np.where(raw > ROUNDING, raw, 0.0)
    if negatives == "raw":
        positive = raw.sum(-1, keepdims=True) > ROUNDING + 1e-9 * np.abs(raw).sum(-1, keepdims=True)
        kept = np.where(positive, raw, kept)
    kept = kept + (kept.sum(-1, keepdims=True) == 0) * among
    return kept / kept.sum(-1, keepdims=True)
