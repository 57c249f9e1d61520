"""Scoring a binary classifier on the test rows."""

import numpy as np

METRICS = {"f1": "F1", "accuracy": "accuracy", "auc": "AUC"}
"""Each metric's key and its name in print."""


def evaluate(labels: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    """Every metric, for boolean labels of both classes. A positive score predicts True."""
    predicted = scores > 0
    negatives, positives = np.sort(scores[~labels]), np.sort(scores[labels])
    # Counting from both sides gives a tie half a point.
    beaten = sum(np.searchsorted(negatives, positives, side).sum() for side in ("left", "right"))
    return {
        "f1": float(2 * (predicted & labels).sum() / (predicted.sum() + labels.sum())),
        "accuracy": float((predicted == labels).mean()),
        "auc": float(beaten / (2 * len(positives) * len(negatives))),
    }
