"""What the active party makes of summed scores: one per row, or with several classes one each."""

from abc import ABC, abstractmethod

import numpy as np
from scipy.special import expit, softmax


class LinearModelLoss(ABC):
    """The loss on the training ``labels``. ``intercept`` is the best score without any column."""

    intercept: np.ndarray
    targets: np.ndarray

    @abstractmethod
    def residuals(self, scores: np.ndarray) -> np.ndarray:
        """The loss's gradient in the scores: prediction minus label."""

    @abstractmethod
    def curvature(self, residuals: np.ndarray, change: np.ndarray) -> float:
        """Its second derivative along a ``change`` of the scores that gave these residuals."""

    @abstractmethod
    def outputs(self, scores: np.ndarray) -> np.ndarray:
        """Rows × outputs, as the metrics take them."""


class Logistic(LinearModelLoss):
    def __init__(self, labels: np.ndarray) -> None:
        self.targets = labels.astype(float)
        self.intercept = np.log(self.targets.mean() / (1 - self.targets.mean()))

    def residuals(self, scores: np.ndarray) -> np.ndarray:
        return expit(scores) - self.targets

    def curvature(self, residuals: np.ndarray, change: np.ndarray) -> float:
        doubt = np.abs(residuals)
        return (doubt * (1 - doubt)) @ change**2

    def outputs(self, scores: np.ndarray) -> np.ndarray:
        return np.column_stack([np.zeros(len(scores)), scores])


class Softmax(LinearModelLoss):
    def __init__(self, labels: np.ndarray, classes: int) -> None:
        self.targets = (labels == np.arange(classes)[:, None]).astype(float)
        # A split by groups can leave a class out of training.
        self.intercept = np.log(np.maximum(self.targets.mean(axis=1, keepdims=True), 1e-12))

    def residuals(self, scores: np.ndarray) -> np.ndarray:
        return softmax(scores, axis=0) - self.targets

    def curvature(self, residuals: np.ndarray, change: np.ndarray) -> float:
        weighted = (residuals + self.targets) * change
        return np.vdot(weighted, change) - np.square(weighted.sum(axis=0)).sum()

    def outputs(self, scores: np.ndarray) -> np.ndarray:
        return scores.T


class Squares(LinearModelLoss):
    """Half the squared error, on standardised amounts. Their scale does not change the optimum."""

    def __init__(self, labels: np.ndarray) -> None:
        self.mean, self.scale = labels.mean(), labels.std() or 1.0
        self.targets, self.intercept = (labels - self.mean) / self.scale, np.zeros(())

    def residuals(self, scores: np.ndarray) -> np.ndarray:
        return scores - self.targets

    def curvature(self, residuals: np.ndarray, change: np.ndarray) -> float:
        return change @ change

    def outputs(self, scores: np.ndarray) -> np.ndarray:
        return (self.mean + self.scale * scores)[:, None]


def loss_for(labels: np.ndarray, outputs: int) -> LinearModelLoss:
    if outputs > 2:
        return Softmax(labels, outputs)
    return Logistic(labels) if outputs == 2 else Squares(labels)
