"""Defines the losses that the active party computes from the sum of all parties' partial scores.

Scores are a linear model's raw outputs. They have the shape (rows,), or (classes, rows) where there
are more than two classes.
"""

from abc import ABC, abstractmethod

import numpy as np
from scipy.special import expit, softmax


class LinearModelLoss(ABC):
    """A linear model's loss on its training labels, as a function of the model's raw scores."""

    intercept: np.ndarray
    """The constant score that fits the labels best, without any column."""
    targets: np.ndarray
    """The labels as numbers, in the shape of the scores."""

    @abstractmethod
    def residuals(self, scores: np.ndarray) -> np.ndarray:
        """Return the loss's gradient with respect to the scores: prediction minus label."""

    @abstractmethod
    def curvature(self, residuals: np.ndarray, change: np.ndarray) -> float:
        """Return the loss's second derivative along a ``change`` of the scores.

        It is taken at the scores that gave these ``residuals``.
        """

    @abstractmethod
    def outputs(self, scores: np.ndarray) -> np.ndarray:
        """Return the logits or predicted numbers that metrics take, as (rows, outputs)."""


class LogisticLoss(LinearModelLoss):
    """The cross-entropy for two classes, where a row's score is the log-odds of class 1."""

    def __init__(self, labels: np.ndarray) -> None:
        """Keep the training labels, which are 0 or 1."""
        self.targets = labels.astype(float)
        self.intercept = np.log(self.targets.mean() / (1 - self.targets.mean()))

    def residuals(self, scores: np.ndarray) -> np.ndarray:
        """Return each row's predicted probability of class 1, minus its label."""
        return expit(scores) - self.targets

    def curvature(self, residuals: np.ndarray, change: np.ndarray) -> float:
        """Return the loss's second derivative along ``change``, which is Σ p(1 − p) × change²."""
        wrong_class_probability = np.abs(residuals)
        return (wrong_class_probability * (1 - wrong_class_probability)) @ change**2

    def outputs(self, scores: np.ndarray) -> np.ndarray:
        """Return both classes' logits as (rows, 2), with those of class 0 fixed at zero."""
        return np.column_stack([np.zeros(len(scores)), scores])


class SoftmaxLoss(LinearModelLoss):
    """The cross-entropy for more than two classes, whose scores are logits (classes, rows)."""

    def __init__(self, labels: np.ndarray, classes: int) -> None:
        """Keep the training labels, which count from 0, as one-hot columns."""
        self.targets = (labels == np.arange(classes)[:, None]).astype(float)
        # A split by groups can leave a class out of training.
        self.intercept = np.log(np.maximum(self.targets.mean(axis=1, keepdims=True), 1e-12))

    def residuals(self, scores: np.ndarray) -> np.ndarray:
        """Return the predicted probabilities minus the one-hot labels, as (classes, rows)."""
        return softmax(scores, axis=0) - self.targets

    def curvature(self, residuals: np.ndarray, change: np.ndarray) -> float:
        """Return the loss's second derivative along a ``change`` of the logits."""
        probabilities = residuals + self.targets
        weighted = probabilities * change
        return np.vdot(weighted, change) - np.square(weighted.sum(axis=0)).sum()

    def outputs(self, scores: np.ndarray) -> np.ndarray:
        """Return the logits as (rows, classes)."""
        return scores.T


class SquaredLoss(LinearModelLoss):
    """Half the squared error on a standardised numeric label."""

    def __init__(self, labels: np.ndarray) -> None:
        """Standardise the training labels. Their scale does not change the optimum."""
        self.mean = labels.mean()
        self.scale = labels.std() or 1.0
        self.targets = (labels - self.mean) / self.scale
        self.intercept = np.zeros(())

    def residuals(self, scores: np.ndarray) -> np.ndarray:
        """Return each row's prediction minus its label, both standardised."""
        return scores - self.targets

    def curvature(self, residuals: np.ndarray, change: np.ndarray) -> float:
        """Return the loss's second derivative along ``change``, which is its squared length."""
        return change @ change

    def outputs(self, scores: np.ndarray) -> np.ndarray:
        """Return the predictions in the label's own units, as (rows, 1)."""
        return (self.mean + self.scale * scores)[:, None]


def loss_for(labels: np.ndarray, outputs: int) -> LinearModelLoss:
    """Return the loss for training labels. ``outputs`` counts classes, and is 1 for regression."""
    if outputs > 2:
        return SoftmaxLoss(labels, outputs)
    return LogisticLoss(labels) if outputs == 2 else SquaredLoss(labels)
