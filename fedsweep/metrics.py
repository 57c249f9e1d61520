"""The metrics that score a model's predictions, such as accuracy, AUC and R².

Every metric scores several models at once, and returns one score for each model.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from fedsweep.errors import InputError, unknown_name_error


class _ClassCounts(NamedTuple):
    """The counts of examples from which accuracy and F1 follow."""

    correct: np.ndarray
    """How many examples of each class each model got right, (models, classes)."""
    predicted: np.ndarray
    """How often each model predicted each class, (models, classes)."""
    examples: np.ndarray
    """How many examples each class has, (classes,)."""


class _Rankings(NamedTuple):
    """The examples by falling score for a class. Each array is (models, classes, ranks)."""

    in_class: np.ndarray
    """Whether the example at each rank belongs to the class."""
    higher: np.ndarray
    """How many examples score higher than the example at each rank."""
    at_least_as_high: np.ndarray
    """How many examples score at least as high, counting the example itself."""


@dataclass
class Predictions:
    """Several models' outputs on the same examples, with the examples' true labels.

    Attributes:
        outputs: The logits, (models, examples, classes). A regression has one output per example.
        labels: Each example's class index or numeric label, (examples,).
        positive: In a task with two classes, the index of the class to be detected.
        regression: Whether the labels are numbers to predict, and not classes.
        scale: A regression's errors are divided by this before they are squared for the loss.
    """

    outputs: np.ndarray
    labels: np.ndarray
    positive: int = 1
    regression: bool = False
    scale: float = 1.0

    @property
    def classes(self) -> int:
        """The number of classes, which is 1 for a regression."""
        return self.outputs.shape[2]

    @cached_property
    def errors(self) -> np.ndarray:
        """A regression's predictions less the labels, (models, examples)."""
        return self.outputs[..., 0].astype(float) - self.labels

    @cached_property
    def log_probabilities(self) -> np.ndarray:
        """The log-softmax of the outputs, (models, examples, classes)."""
        shifted = self.outputs.astype(float) - self.outputs.max(axis=2, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=2, keepdims=True))

    @cached_property
    def counts(self) -> _ClassCounts:
        """The counts by class from which several models' accuracy and F1 are computed.

        A model predicts the class with its largest logit. The result has three arrays: ``correct``
        and ``predicted``, both (models, classes), count each model's right predictions and all its
        predictions of each class. ``examples``, (classes,), counts the true labels.
        """
        chosen = self.outputs.argmax(axis=2)
        correct = [np.bincount(row[row == self.labels], minlength=self.classes) for row in chosen]
        predicted = [np.bincount(row, minlength=self.classes) for row in chosen]
        examples = np.bincount(self.labels, minlength=self.classes)
        return _ClassCounts(np.array(correct), np.array(predicted), examples)

    @cached_property
    def rankings(self) -> _Rankings:
        """Each model's examples sorted by falling score for a class, for AUC and average precision.

        The result has three arrays of shape (models, ranked classes, examples), in that sorted
        order. ``in_class`` says whether the example belongs to the class. ``higher`` counts the
        examples that score higher, and ``at_least_as_high`` also counts ties and the example
        itself.

        With two classes only the positive class is ranked. With more, each class that occurs is.
        """
        if self.classes == 2:
            ranked = np.array([self.positive])
            scores = self.outputs[..., ranked].astype(float) - self.outputs[..., 1 - ranked]
        else:
            ranked = np.unique(self.labels)
            scores = self.log_probabilities[..., ranked]
        # The scores are negated so that sorting puts the highest first.
        negated = np.ascontiguousarray(-scores.transpose(0, 2, 1))
        in_class = self.labels[negated.argsort()] == ranked[:, None]

        # Equal scores form a tie. Find the ranks at which a tie begins or ends, and then for each
        # example the nearest such boundary before it and the nearest after it.
        is_boundary = np.diff(np.sort(negated), prepend=np.nan, append=np.nan) != 0
        ranks = np.arange(len(self.labels) + 1)
        tie_starts = np.maximum.accumulate(is_boundary * ranks, axis=2)[..., :-1]
        boundaries_backwards = np.where(is_boundary, ranks, ranks[-1])[..., ::-1]
        tie_ends = np.minimum.accumulate(boundaries_backwards, axis=2)[..., -2::-1]
        return _Rankings(in_class, higher=tie_starts, at_least_as_high=tie_ends)


def _accuracy(predictions: Predictions) -> np.ndarray:
    """Return the fraction of the examples that each model classifies correctly."""
    return predictions.counts.correct.sum(axis=1) / len(predictions.labels)


def _loss(predictions: Predictions) -> np.ndarray:
    """Return each model's cross-entropy, or for a regression its scaled mean squared error."""
    if predictions.regression:
        return np.square(predictions.errors / predictions.scale).mean(axis=1)
    labels = predictions.labels
    return -predictions.log_probabilities[:, np.arange(len(labels)), labels].mean(axis=1)


def _balanced_accuracy(predictions: Predictions) -> np.ndarray:
    """Return each model's recall, averaged over the classes that occur in the labels."""
    correct, _, examples = predictions.counts
    occurs = examples > 0
    return (correct[:, occurs] / examples[occurs]).mean(axis=1)


def _f1(predictions: Predictions) -> np.ndarray:
    """Return each model's F1 score for the positive class, or its macro F1 for more classes.

    The macro average covers the classes that occur in the labels or in the model's predictions.
    """
    correct, predicted, examples = predictions.counts
    by_class = 2 * correct / np.maximum(predicted + examples, 1)
    if predictions.classes == 2:
        return by_class[:, predictions.positive]
    return by_class.sum(axis=1) / (predicted + examples > 0).sum(axis=1)


def _auc(predictions: Predictions) -> np.ndarray:
    """Return each model's area under the ROC curve, in which a tie counts half.

    With more than two classes, this is the mean over the classes of one against the rest.
    """
    in_class, higher, at_least_as_high = predictions.rankings
    positives = in_class.sum(axis=2)
    # The area follows from the sum of the positives' ranks. All is doubled to stay in integers.
    twice_the_pairs = 2 * positives * (len(predictions.labels) - positives)
    twice_the_ranks = (in_class * (higher + at_least_as_high)).sum(axis=2)
    return ((twice_the_pairs + positives**2 - twice_the_ranks) / twice_the_pairs).mean(axis=1)


def _average_precision(predictions: Predictions) -> np.ndarray:
    """Return each model's average precision. With more than two classes, it is their mean."""
    in_class, _, at_least_as_high = predictions.rankings
    true_positives = np.take_along_axis(in_class.cumsum(axis=2), at_least_as_high - 1, axis=2)
    precision = true_positives / at_least_as_high
    by_class = (in_class * precision).sum(axis=2) / np.maximum(in_class.sum(axis=2), 1)
    return by_class.mean(axis=1)


def _r2(predictions: Predictions) -> np.ndarray:
    """Return each model's R². If all labels are equal, it is 1 for no error and otherwise 0."""
    mean_squared_error = np.square(predictions.errors).mean(axis=1)
    if np.ptp(predictions.labels):
        return 1 - mean_squared_error / predictions.labels.var()
    return (mean_squared_error == 0).astype(float)


def _rmse(predictions: Predictions) -> np.ndarray:
    """Return each model's root mean squared error, in the label's units."""
    return np.sqrt(np.square(predictions.errors).mean(axis=1))


def _mae(predictions: Predictions) -> np.ndarray:
    """Return each model's mean absolute error, in the label's units."""
    return np.abs(predictions.errors).mean(axis=1)


@dataclass(frozen=True)
class Metric:
    """A way to score models, with the words that describe it to a reader.

    Attributes:
        title: The metric's name in print.
        meaning: A phrase that completes the sentence "<title> is ...".
        score: The function that returns a score for each model.
        labels: The kind of task whose labels the metric can score.
        lower_is_better: Whether a better model has a lower score.
    """

    title: str
    meaning: str
    score: Callable[[Predictions], np.ndarray]
    labels: Literal["classification", "regression", "any"] = "classification"
    lower_is_better: bool = False


METRICS = {
    "accuracy": Metric("accuracy", "the part of the cases that a model gets right", _accuracy),
    "loss": Metric(
        "loss", "a model's error, so lower is better", _loss, labels="any", lower_is_better=True
    ),
    "balanced_accuracy": Metric(
        "balanced accuracy", "the mean part of a class that it gets right", _balanced_accuracy
    ),
    "f1": Metric("F1", "how well a model finds cases without false alarms", _f1),
    "auc": Metric("AUC", "how often a model ranks a true case above another", _auc),
    "average_precision": Metric(
        "average precision", "how clean a model's ranking of the cases is", _average_precision
    ),
    "r2": Metric("R²", "the part of the variation that a model explains", _r2, labels="regression"),
    "rmse": Metric(
        "RMSE",
        "a typical error, so lower is better",
        _rmse,
        labels="regression",
        lower_is_better=True,
    ),
    "mae": Metric(
        "MAE", "the mean error, so lower is better", _mae, labels="regression", lower_is_better=True
    ),
}


def evaluate(names: Sequence[str], predictions: Predictions) -> np.ndarray:
    """Return each model's score on each of the named metrics, (models, metrics).

    A score that the labels leave undefined, such as the AUC on a single class, is NaN.
    """
    with np.errstate(all="ignore"):
        return np.stack([METRICS[name].score(predictions) for name in names], axis=1)


def base_rate_outputs(labels: np.ndarray, classes: int, examples: int) -> np.ndarray:
    """Return the logits of a model that knows only how often each class occurs in ``labels``.

    Their shape is (1, examples, classes), and they are the same for every example.
    """
    counts = np.bincount(labels, minlength=classes)
    return np.broadcast_to(np.log(np.maximum(counts, 1e-9)), (1, examples, classes))


def metric_name(given: object) -> str:
    """Return the standard spelling of a metric's name, or refuse a name that is unknown.

    The user may write it in any letter case, and with hyphens or spaces for underscores.
    """
    name = str(given).lower().replace("-", "_").replace(" ", "_")
    if name not in METRICS:
        raise unknown_name_error("metric", str(given), METRICS)
    return name


def is_regression(names: Sequence[str]) -> bool:
    """Return whether the named metrics are for regression. Refuse a mix with classification."""
    for_classification = [name for name in names if METRICS[name].labels == "classification"]
    for_regression = [name for name in names if METRICS[name].labels == "regression"]
    if for_classification and for_regression:
        raise InputError(
            f"{for_classification[0]} is for classification and {for_regression[0]} is for "
            "regression; choose metrics of one kind"
        )
    return bool(for_regression)


def implies_regression(metric: str | None) -> bool | None:
    """Return True for a regression metric and False for a classification metric.

    Return None if no metric is given, or if the metric suits both, as the loss does.
    """
    if not metric or METRICS[metric].labels == "any":
        return None
    return METRICS[metric].labels == "regression"


def check_positive(metric: str | None, positive: Sequence[object] | None) -> None:
    """Raise ``InputError`` if the user named a positive class but chose a regression metric.

    ``positive`` lists the label's values that count as the positive class, and ``metric`` is a name
    such as "r2". Either is None if it was not given.
    """
    if positive and implies_regression(metric):
        raise InputError(f"{metric} is for regression, which has no positive class")


def stored_metrics(asked: Sequence[str]) -> tuple[str, ...]:
    """Return the metrics that a run stores, given those that the user asked for in any order.

    Accuracy (except in a regression) and loss always come first. The rest follow alphabetically.
    """
    always_stored = ("loss",) if is_regression(asked) else ("accuracy", "loss")
    return (*always_stored, *sorted(set(asked) - set(always_stored)))


def title(name: str) -> str:
    """Return a metric's name as it is printed, such as "R²" for "r2".

    An unknown name is returned as it is, since a recorded Flower app may name its own metrics.
    """
    return METRICS[name].title if name in METRICS else name


def metric_definition(name: str) -> str:
    """Return a sentence that defines the named metric, or "" for an unknown metric.

    The sentence starts with a space, so that it can be appended to other text.
    """
    if name not in METRICS:
        return ""
    metric = METRICS[name]
    return f" {metric.title[0].upper()}{metric.title[1:]} is {metric.meaning}."


def is_fraction(name: str) -> bool:
    """Return whether a metric's scores lie between 0 and 1, and so read well as percentages."""
    return name in METRICS and METRICS[name].labels == "classification"


def score_text(metric: str, value: float) -> str:
    """Format a score as a percentage if its metric is a fraction, or else to at least 4 digits."""
    if is_fraction(metric):
        return f"{value:.1%}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.4g}"
