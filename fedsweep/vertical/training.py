"""Vertical logistic and ridge regression: a simulation of the protocol, with no encryption.

The model minimises Σ loss + ‖w‖² / 2C, as scikit-learn's do, with party k's columns X_k and
weights w_k. Only two kinds of message cross, each one number per row, or per row and class:

- the active party sends residuals r, and party k answers with the partial scores X_k X_kᵀ r of its
  gradient;
- at the end it sends a weighted sum a of those residuals, party k keeps w_k = X_kᵀ a, and answers
  with its partial scores on the test rows.

That is enough for conjugate gradients. Every gradient and search direction is Xᵀ times some sum of
residuals, so their inner products are dot products of residuals with partial scores, which the
active party has. It searches along each direction without asking anyone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedsweep.errors import InputError
from fedsweep.tables.encoding import Column, encode
from fedsweep.vertical.losses import LinearModelLoss, Logistic

_TOLERANCE = 1e-7
"""On the norm of the gradient, per training row."""
_MAX_ROUNDS = 20_000


class Party:
    """One holder of columns. Its matrix, preprocessing and weights never leave it."""

    def __init__(self, columns: list[Column], train: np.ndarray, test: np.ndarray) -> None:
        matrix = encode(columns, train, np.concatenate([train, test]))
        self._train = np.ascontiguousarray(matrix[:, : len(train)])
        self._test = matrix[:, len(train) :].copy()
        self._weights = np.zeros(len(matrix))

    def gradient_scores(self, residuals: np.ndarray) -> np.ndarray:
        return (self._train @ residuals.T).T @ self._train

    def set_weights(self, residuals: np.ndarray) -> None:
        self._weights = (self._train @ residuals.T).T

    def test_scores(self) -> np.ndarray:
        return self._weights @ self._test


class Fit(NamedTuple):
    intercept: np.ndarray
    rounds: int


def fit(labels: np.ndarray | LinearModelLoss, parties: Sequence[Party], c: float = 1.0) -> Fit:
    """The active party's side of training; its own columns are one of the ``parties``.

    Bare ``labels`` are two classes.
    """
    loss = labels if isinstance(labels, LinearModelLoss) else Logistic(labels)
    penalty, shape, intercept = 1 / c, loss.targets.shape, loss.intercept
    # A vector in weight space is held as [a sum of residuals, the partial scores it gives].
    weights, direction, previous = np.zeros((3, 2, *shape))
    shift, previous_bias = np.zeros((2, *intercept.shape))
    previous_norm = np.inf
    residuals = loss.residuals(weights[1] + intercept)
    for rounds in range(1, _MAX_ROUNDS + 1):
        gradient = penalty * weights
        gradient[0] += residuals
        for party in parties:
            gradient[1] += party.gradient_scores(residuals)
        bias = residuals.sum(axis=-1).reshape(intercept.shape)
        norm = np.vdot(gradient[0], gradient[1]) + np.vdot(bias, bias)
        if norm <= (_TOLERANCE * shape[-1]) ** 2:
            for party in parties:
                party.set_weights(weights[0])
            return Fit(intercept, rounds)
        # Polak–Ribière, starting afresh where it would be negative.
        turned = norm - np.vdot(gradient[0], previous[1]) - np.vdot(bias, previous_bias)
        keep = max(0, turned / previous_norm)
        direction, shift = keep * direction - gradient, keep * shift - bias
        step, residuals = _search(
            loss,
            residuals,
            scores=weights[1] + intercept,
            change=direction[1] + shift,
            slope=penalty * np.vdot(weights[0], direction[1]),
            curvature=penalty * np.vdot(direction[0], direction[1]),
        )
        weights += step * direction
        intercept = intercept + step * shift
        previous, previous_bias, previous_norm = gradient, bias, norm
    raise InputError(f"training did not converge in {_MAX_ROUNDS:,} rounds; lower --c")


def _search(
    loss: LinearModelLoss,
    residuals: np.ndarray,
    scores: np.ndarray,
    change: np.ndarray,
    slope: float,
    curvature: float,
) -> tuple[float, np.ndarray]:
    """The step along ``change`` that minimises the loss, and the residuals there.

    Newton's method inside a bracket. ``slope`` and ``curvature`` are the penalty's at step 0.
    """
    step, low, high = 0.0, -np.inf, np.inf
    derivative = first = np.vdot(residuals, change) + slope
    for _ in range(60):
        low, high = (step, high) if derivative < 0 else (low, step)
        step -= derivative / (loss.curvature(residuals, change) + curvature)
        if not low <= step <= high:
            step = (low + high) / 2
        residuals = loss.residuals(scores + step * change)
        derivative = np.vdot(residuals, change) + slope + step * curvature
        if abs(derivative) <= 0.01 * abs(first):
            break
    return step, residuals
