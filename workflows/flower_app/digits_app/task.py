"""Softmax regression on scikit-learn's digits, shared unevenly among three sites."""

import numpy as np
from sklearn.datasets import load_digits

SITES = {"north": slice(0, 900), "south": slice(900, 1300), "island": slice(1300, None)}


def load(site: str | None) -> tuple[np.ndarray, np.ndarray]:
    """A site's training images, or with None the server's test images."""
    images, labels = load_digits(return_X_y=True)
    inputs = np.column_stack([images / 16, np.ones(len(images))])
    test = np.arange(len(labels)) % 5 == 0
    if site is None:
        return inputs[test], labels[test]
    return inputs[~test][SITES[site]], labels[~test][SITES[site]]


def initial() -> np.ndarray:
    return np.zeros((65, 10))


def _probabilities(weights: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    logits = inputs @ weights
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def fit(weights: np.ndarray, inputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """One epoch of gradient descent."""
    for start in range(0, len(labels), 32):
        x, y = inputs[start : start + 32], np.eye(10)[labels[start : start + 32]]
        weights = weights - 0.3 * x.T @ (_probabilities(weights, x) - y) / len(x)
    return weights


def score(weights: np.ndarray, inputs: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Accuracy and cross-entropy."""
    predicted = _probabilities(weights, inputs)
    loss = -np.log(predicted[np.arange(len(labels)), labels]).mean()
    return float((predicted.argmax(1) == labels).mean()), float(loss)
