"""Scores within clients agree with scikit-learn's on each client's rows."""

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, balanced_accuracy_score

from fedsweep.data.dataset import Dataset


@pytest.mark.parametrize("classes", [2, 3, 5])
def test_clients_scores_are_weighted_by_how_mixed_their_labels_are(classes):
    rng = np.random.default_rng(classes)
    owners = np.repeat([0, 1, 2], [200, 100, 50])
    labels = rng.integers(classes, size=350)
    labels[200:270] = labels[300:] = 0  # The second client has mostly one label, and the third all.
    outputs = rng.normal(size=(1, 350, classes)) + np.eye(classes)[labels]
    x = np.zeros((350, 1), np.float32)
    dataset = Dataset(x, labels, x, labels, classes, clients=tuple("abc"), test_owners=owners)

    scores, weights = [], []
    for client in 0, 1:
        truth, chosen = labels[owners == client], outputs[0, owners == client].argmax(axis=1)
        scores.append([accuracy_score(truth, chosen), balanced_accuracy_score(truth, chosen)])
        weights.append(len(truth) * np.mean(truth[:, None] != truth))
    (found,) = dataset.scores(outputs, ["accuracy", "balanced_accuracy"], 1)
    assert found == pytest.approx(np.average(scores, axis=0, weights=weights))
