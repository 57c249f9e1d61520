"""Trains vertical logistic and ridge regression, simulating the protocol without encryption.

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
from fedsweep.vertical.losses import LinearModelLoss, LogisticLoss

_TOLERANCE = 1e-7
"""Training stops once the norm of the gradient, per training row, is this small."""
_MAX_ROUNDS = 20_000
_MAX_LINE_SEARCH_STEPS = 60

# The active party cannot hold a vector in weight space, so it keeps two arrays that stand for one:
# a sum of residuals a, which gives the vector as Xᵀa, and the partial scores X Xᵀa. They are
# stacked along a first axis. The inner product of two vectors is one's a times the other's scores.
_RESIDUALS = 0
_SCORES = 1


class Party:
    """One holder of columns in a simulated federation. Its features and weights never leave it."""

    def __init__(self, columns: list[Column], train: np.ndarray, test: np.ndarray) -> None:
        """Encode the ``train`` and ``test`` rows as features, scaled by the training rows."""
        matrix = encode(columns, train, np.concatenate([train, test]))
        self._train = np.ascontiguousarray(matrix[:, : len(train)])
        self._test = matrix[:, len(train) :].copy()
        self._weights = np.zeros(len(matrix))

    def gradient_scores(self, residuals: np.ndarray) -> np.ndarray:
        """Return X Xᵀ r, the training rows' scores if this party's gradient were its weights.

        X is this party's training features and r is ``residuals``, the predictions minus the
        labels. So Xᵀr is the loss's gradient in this party's weights, which it does not disclose.
        """
        return (self._train @ residuals.T).T @ self._train

    def set_weights(self, residuals: np.ndarray) -> None:
        """Set this party's final weights to Xᵀa, given a weighted sum a of earlier residuals.

        X is this party's training features, and a is passed as ``residuals``.
        """
        self._weights = (self._train @ residuals.T).T

    def test_scores(self) -> np.ndarray:
        """Return this party's part of the model's scores: (test rows,) or (classes, test rows)."""
        return self._weights @ self._test


class Fit(NamedTuple):
    """What the active party keeps of a training: the intercept, and how many rounds it took."""

    intercept: np.ndarray
    rounds: int


def fit(labels: np.ndarray | LinearModelLoss, parties: Sequence[Party], c: float = 1.0) -> Fit:
    """Train a linear model on the parties' columns, and leave each party with its own weights.

    This is the active party's side of training, and its own columns are one of the ``parties``.
    ``labels`` is a loss, or an array of 0 and 1 for logistic regression. ``c`` is the inverse
    strength of the L2 penalty.
    """
    loss = labels if isinstance(labels, LinearModelLoss) else LogisticLoss(labels)
    penalty = 1 / c
    shape = loss.targets.shape
    weights, direction, previous_gradient = np.zeros((3, 2, *shape))
    intercept = loss.intercept
    intercept_direction, previous_intercept_gradient = np.zeros((2, *intercept.shape))
    previous_squared_norm = np.inf
    residuals = loss.residuals(weights[_SCORES] + intercept)

    for rounds in range(1, _MAX_ROUNDS + 1):
        gradient = _gather_gradient(parties, residuals, weights, penalty)
        intercept_gradient = residuals.sum(axis=-1).reshape(intercept.shape)
        squared_norm = _inner(gradient, gradient) + np.vdot(intercept_gradient, intercept_gradient)
        if squared_norm <= (_TOLERANCE * shape[-1]) ** 2:
            for party in parties:
                party.set_weights(weights[_RESIDUALS])
            return Fit(intercept, rounds)

        # This is Polak–Ribière's β, and the search starts afresh where it would be negative.
        numerator = (
            squared_norm
            - _inner(gradient, previous_gradient)
            - np.vdot(intercept_gradient, previous_intercept_gradient)
        )
        beta = max(0, numerator / previous_squared_norm)
        direction = beta * direction - gradient
        intercept_direction = beta * intercept_direction - intercept_gradient

        step, residuals = _line_search(
            loss,
            residuals,
            scores=weights[_SCORES] + intercept,
            change=direction[_SCORES] + intercept_direction,
            slope=penalty * _inner(weights, direction),
            curvature=penalty * _inner(direction, direction),
        )
        weights += step * direction
        intercept = intercept + step * intercept_direction
        previous_gradient = gradient
        previous_intercept_gradient = intercept_gradient
        previous_squared_norm = squared_norm
    raise InputError(f"training did not converge in {_MAX_ROUNDS:,} rounds; lower --c")


def _gather_gradient(
    parties: Sequence[Party], residuals: np.ndarray, weights: np.ndarray, penalty: float
) -> np.ndarray:
    """Send the residuals to every party, and return the penalised loss's gradient in the weights.

    Like ``weights``, the result is a sum of residuals stacked on the partial scores that it gives.

    A weight vector w = Xᵀa is thus held as the pair (a, Xw), so that no party reveals its own
    weights. ``penalty`` is the strength of the L2 penalty.
    """
    gradient = penalty * weights
    gradient[_RESIDUALS] += residuals
    for party in parties:
        gradient[_SCORES] += party.gradient_scores(residuals)
    return gradient


def _inner(one: np.ndarray, other: np.ndarray) -> float:
    """Return the inner product of two weight vectors that are held as residuals and scores.

    For the features X, a vector w = Xᵀa is held as a stack of the residuals a and the scores Xw.
    The inner product is then one's residuals times the other's scores.
    """
    return np.vdot(one[_RESIDUALS], other[_SCORES])


def _line_search(
    loss: LinearModelLoss,
    residuals: np.ndarray,
    scores: np.ndarray,
    change: np.ndarray,
    slope: float,
    curvature: float,
) -> tuple[float, np.ndarray]:
    """Return the step along ``change`` that minimises the penalised loss, and the residuals there.

    This is Newton's method, which falls back on bisection when it leaves the bracket. ``slope`` and
    ``curvature`` are the L2 penalty's first and second derivatives at step 0.

    ``scores`` are the linear model's raw outputs on the training rows, and a step moves them to
    ``scores + step * change``. ``residuals`` are the predictions minus the labels at step 0.
    """
    step = 0.0
    low, high = -np.inf, np.inf
    initial_derivative = np.vdot(residuals, change) + slope
    derivative = initial_derivative
    for _ in range(_MAX_LINE_SEARCH_STEPS):
        if derivative < 0:
            low = step
        else:
            high = step
        step -= derivative / (loss.curvature(residuals, change) + curvature)
        if not low <= step <= high:
            step = (low + high) / 2
        residuals = loss.residuals(scores + step * change)
        derivative = np.vdot(residuals, change) + slope + step * curvature
        if abs(derivative) <= 0.01 * abs(initial_derivative):
            break
    return step, residuals
