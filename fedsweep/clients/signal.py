"""Tests whether the partners' features say anything about their labels."""

import math
from statistics import NormalDist

import numpy as np

from fedsweep.clients.ridge import Ridge
from fedsweep.games.shares import ROUNDING

LEVEL = 0.025
"""The largest p-value that is paid on. It is half of 5%, since the p-value is an approximation."""
LEAST_P_VALUE = 1e-9
"""Statements give no smaller p-value, since the approximation means nothing so far out."""


def has_signal(p: float, gain: float) -> bool:
    """Return whether a gain with this p-value is clear enough to be paid for."""
    return bool(p <= LEVEL and gain > ROUNDING)


def p_value(ridge: Ridge) -> float:
    """Return the chance of as strong a pattern if the labels had nothing to do with the features.

    This is a score test of bᵀ(G + λI)⁻¹b, for all partners' b = Xᵀy and G = XᵀX. Its λ is the mean
    eigenvalue of G, so that no label chooses it. With a test set, it is a test of whether the
    model's predictions go with that set's labels.
    """
    if ridge.has_test_set:
        return _p_value_on_test_set(ridge)
    damping = 1 / (ridge.eigenvalues + ridge.eigenvalues.mean())
    statistic = damping @ np.square(ridge.moment.sum(axis=0)).sum(axis=1)
    # Without a signal, the statistic is a sum of squared normal variables with these weights.
    variances = ridge.squares.sum(axis=1) / np.maximum(ridge.counts - 1, 1)
    covariance = np.tensordot(variances, ridge.gram, 1)
    covariance += ridge.moment_noise.sum() * np.eye(len(covariance))
    by_feature = np.linalg.eigvalsh(covariance * np.sqrt(np.outer(damping, damping)))
    by_output = np.linalg.eigvalsh(ridge.label_products).clip(0)
    weights = np.outer(by_feature.clip(0), by_output / max(by_output.sum(), 1e-300))
    return _weighted_chi_square_tail(float(statistic), weights.ravel())


def _p_value_on_test_set(ridge: Ridge) -> float:
    """Return the one-sided p-value of the covariance between predictions and the test labels."""
    theta = ridge.coefficients
    fitted = (ridge.scoring_gram @ theta * theta).sum(axis=0)
    outputs = len(fitted)
    # The indicators of classes sum to one, and so count as one fewer than they are.
    variance = fitted @ ridge.scoring_squares * outputs / max(outputs - 1, 1)
    if variance <= 0:
        return 1.0
    z = np.vdot(theta, ridge.scoring_moment) / math.sqrt(variance / max(ridge.test_count - 1, 1))
    return NormalDist().cdf(-z)


def _weighted_chi_square_tail(statistic: float, weights: np.ndarray) -> float:
    """Return the chance that Σ weight × normal² exceeds ``statistic``.

    The sum is matched to a χ² in three moments, whose tail is Wilson and Hilferty's.
    """
    first, second, third = (float(np.sum(weights**power)) for power in (1, 2, 3))
    if third <= 0:
        return 1.0
    freedom = second**3 / third**2
    chi_square = max(0, freedom + (statistic - first) * math.sqrt(freedom / second))
    variance = 2 / (9 * freedom)
    z = ((chi_square / freedom) ** (1 / 3) - 1 + variance) / math.sqrt(variance)
    return NormalDist().cdf(-z)
