"""Every metric against scikit-learn."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics as sk
from sklearn.dummy import DummyClassifier, DummyRegressor

from fedsweep import InputError
from fedsweep.data.dataset import Dataset
from fedsweep.metrics import METRICS, Predictions, evaluate, stored_metrics

OF_CLASSES = [name for name, metric in METRICS.items() if metric.labels != "regression"]
OF_AMOUNTS = [name for name, metric in METRICS.items() if metric.labels != "classification"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def by_scikit_learn(probabilities, labels, positive=1):
    classes, chosen = probabilities.shape[1], probabilities.argmax(1)
    ranked = [positive] if classes == 2 else np.unique(labels)
    average = {"pos_label": positive} if classes == 2 else {"average": "macro"}
    return {
        "accuracy": sk.accuracy_score(labels, chosen),
        "loss": sk.log_loss(labels, probabilities, labels=range(classes)),
        "balanced_accuracy": sk.balanced_accuracy_score(labels, chosen),
        "f1": sk.f1_score(labels, chosen, zero_division=0, **average),
        "auc": np.mean([sk.roc_auc_score(labels == k, probabilities[:, k]) for k in ranked]),
        "average_precision": np.mean(
            [sk.average_precision_score(labels == k, probabilities[:, k]) for k in ranked]
        ),
    }


@pytest.mark.parametrize("kind", ["plain", "ties", "constant", "a class missing", "one class"])
@pytest.mark.parametrize(("classes", "positive"), [(2, 1), (2, 0), (3, 1), (7, 1)])
def test_classes(kind, classes, positive):
    rng = np.random.default_rng(classes)
    labels = rng.choice(classes, 200, p=softmax(-np.arange(classes) / 2))
    labels = {"a class missing": labels % (classes - 1), "one class": labels * 0 + 1}.get(
        kind, labels
    )
    outputs = rng.normal(size=(3, 200, classes)) + np.eye(classes)[labels]
    outputs = {"ties": outputs[:, rng.integers(5, size=200)], "constant": outputs * 0}.get(
        kind, outputs
    )
    found = evaluate(OF_CLASSES, Predictions(outputs, labels, positive))
    for ours, model in zip(found, outputs, strict=True):
        wanted = by_scikit_learn(softmax(model, axis=1), labels, positive)
        assert dict(zip(OF_CLASSES, ours, strict=True)) == pytest.approx(wanted, nan_ok=True)


def test_several_classes_are_ranked_one_against_the_rest():
    rng = np.random.default_rng(0)
    outputs, labels = rng.normal(size=(1, 90, 4)), np.arange(90) % 4
    wanted = sk.roc_auc_score(labels, softmax(outputs[0], axis=1), multi_class="ovr")
    assert evaluate(["auc"], Predictions(outputs, labels))[0, 0] == pytest.approx(wanted)


def test_confident_outputs_keep_their_order():
    outputs = np.array([[[0, 800], [0, 900], [0, -900]]], np.float32)
    assert evaluate(["auc", "loss"], Predictions(outputs, np.array([0, 1, 0]))).tolist() == [
        [1, pytest.approx(800 / 3)]
    ]


@pytest.mark.parametrize("spread", [1e4, 0])
def test_amounts(spread):
    rng = np.random.default_rng(0)
    labels = 1e6 + spread * rng.normal(size=50)
    outputs = np.stack([labels, labels + 3e3 * rng.normal(size=50)])
    found = evaluate(OF_AMOUNTS, Predictions(outputs[..., None], labels, regression=True, scale=10))
    for ours, model in zip(found, outputs, strict=True):
        assert dict(zip(OF_AMOUNTS, ours, strict=True)) == pytest.approx(
            {
                "loss": sk.mean_squared_error(labels, model) / 100,
                "r2": sk.r2_score(labels, model),
                "rmse": sk.root_mean_squared_error(labels, model),
                "mae": sk.mean_absolute_error(labels, model),
            }
        )


@pytest.mark.parametrize("classes", [1, 2, 4])
def test_the_base_rate_is_that_of_a_dummy(classes):
    rng = np.random.default_rng(0)
    train, test = rng.binomial(max(classes - 1, 1), 0.3, (2, 300))
    dataset = Dataset(train[:, None], train, test[:, None], test, classes, regression=classes == 1)
    if classes == 1:
        wanted = {"r2": DummyRegressor().fit(train, train).score(test, test)}
    else:
        wanted = by_scikit_learn(DummyClassifier().fit(train, train).predict_proba(test), test)
    assert dataset.scores(None, list(wanted), 1)[0] == pytest.approx(list(wanted.values()))


def test_what_is_stored():
    assert stored_metrics(["loss"]) == stored_metrics([]) == ("accuracy", "loss")
    assert stored_metrics(["f1", "auc"]) == ("accuracy", "loss", "auc", "f1")
    assert stored_metrics(["rmse"]) == ("loss", "rmse")
    with pytest.raises(InputError, match="f1 is for classification and r2 is for regression"):
        stored_metrics(["r2", "f1"])
