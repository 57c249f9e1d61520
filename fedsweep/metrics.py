"""The named scores of a model's predictions, for sweeps, recordings and vertical payouts alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedsweep.errors import InputError, unknown


@dataclass
class Predictions:
    """Several models' ``outputs`` (models × examples × classes) on examples with these ``labels``.

    Of two classes, ``positive`` is the one to be found. A ``regression`` has one output, and its
    loss is in units of ``scale``.
    """

    outputs: np.ndarray
    labels: np.ndarray
    positive: int = 1
    regression: bool = False
    scale: float = 1.0

    @property
    def classes(self) -> int:
        return self.outputs.shape[2]

    @cached_property
    def errors(self) -> np.ndarray:
        return self.outputs[..., 0].astype(float) - self.labels

    @cached_property
    def log_probabilities(self) -> np.ndarray:
        shifted = self.outputs.astype(float) - self.outputs.max(2, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(2, keepdims=True))

    @cached_property
    def counts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """By model and class, the hits and the predictions; and by class, the examples."""
        chosen = self.outputs.argmax(2)
        hits = [np.bincount(row[row == self.labels], minlength=self.classes) for row in chosen]
        predicted = [np.bincount(row, minlength=self.classes) for row in chosen]
        return np.array(hits), np.array(predicted), np.bincount(self.labels, minlength=self.classes)

    @cached_property
    def rankings(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The examples by falling score, for the positive class or else for each that occurs.

        Each (models × those classes × examples): which are of that class, how many score higher,
        and how many at least as high.
        """
        if self.classes == 2:
            ranked = np.array([self.positive])
            scores = self.outputs[..., ranked].astype(float) - self.outputs[..., 1 - ranked]
        else:
            scores = self.log_probabilities[..., (ranked := np.unique(self.labels))]
        scores = np.ascontiguousarray(-scores.transpose(0, 2, 1))
        own = self.labels[scores.argsort()] == ranked[:, None]
        # The places at which a run of equal scores begins or ends.
        edges = np.diff(np.sort(scores), prepend=np.nan, append=np.nan) != 0
        places = np.arange(len(self.labels) + 1)
        above = np.maximum.accumulate(edges * places, axis=2)[..., :-1]
        upto = np.minimum.accumulate(np.where(edges, places, places[-1])[..., ::-1], axis=2)
        return own, above, upto[..., -2::-1]


def _accuracy(p: Predictions) -> np.ndarray:
    return p.counts[0].sum(1) / len(p.labels)


def _loss(p: Predictions) -> np.ndarray:
    if p.regression:
        return np.square(p.errors / p.scale).mean(1)
    return -p.log_probabilities[:, np.arange(len(p.labels)), p.labels].mean(1)


def _balanced_accuracy(p: Predictions) -> np.ndarray:
    hits, _, examples = p.counts
    return (hits[:, examples > 0] / examples[examples > 0]).mean(1)


def _f1(p: Predictions) -> np.ndarray:
    hits, predicted, examples = p.counts
    each = 2 * hits / np.maximum(predicted + examples, 1)
    return (
        each[:, p.positive] if p.classes == 2 else each.sum(1) / (predicted + examples > 0).sum(1)
    )


def _auc(p: Predictions) -> np.ndarray:
    """The area under the ROC curve, from the sum of ranks. A tie counts half."""
    own, above, upto = p.rankings
    count = own.sum(2)
    pairs = 2 * count * (len(p.labels) - count)
    return ((pairs + count**2 - (own * (above + upto)).sum(2)) / pairs).mean(1)


def _average_precision(p: Predictions) -> np.ndarray:
    own, _, upto = p.rankings
    precision = np.take_along_axis(own.cumsum(2), upto - 1, 2) / upto
    return ((own * precision).sum(2) / np.maximum(own.sum(2), 1)).mean(1)


def _r2(p: Predictions) -> np.ndarray:
    error = np.square(p.errors).mean(1)
    return 1 - error / p.labels.var() if np.ptp(p.labels) else (error == 0).astype(float)


@dataclass(frozen=True)
class Metric:
    """``labels`` is what it scores: ``classes``, ``amounts`` or ``any``."""

    title: str
    meaning: str
    score: Callable[[Predictions], np.ndarray]
    labels: str = "classes"
    lower_is_better: bool = False


METRICS = {
    "accuracy": Metric("accuracy", "the part of the cases that a model gets right", _accuracy),
    "loss": Metric(
        "loss", "a model's error, so lower is better", _loss, "any", lower_is_better=True
    ),
    "balanced_accuracy": Metric(
        "balanced accuracy",
        "the mean part of a class that it gets right",
        _balanced_accuracy,
    ),
    "f1": Metric("F1", "how well a model finds cases without false alarms", _f1),
    "auc": Metric("AUC", "how often a model ranks a true case above another", _auc),
    "average_precision": Metric(
        "average precision", "how clean a model's ranking of the cases is", _average_precision
    ),
    "r2": Metric("R²", "the part of the variation that a model explains", _r2, "amounts"),
    "rmse": Metric(
        "RMSE",
        "a typical error, so lower is better",
        lambda p: np.sqrt(np.square(p.errors).mean(1)),
        "amounts",
        True,
    ),
    "mae": Metric(
        "MAE",
        "the mean error, so lower is better",
        lambda p: np.abs(p.errors).mean(1),
        "amounts",
        True,
    ),
}


def evaluate(names: Sequence[str], predictions: Predictions) -> np.ndarray:
    """Scores (models × names). One that these labels leave undefined is NaN."""
    with np.errstate(all="ignore"):
        return np.stack([METRICS[name].score(predictions) for name in names], axis=1)


def base_rate_outputs(labels: np.ndarray, classes: int, examples: int) -> np.ndarray:
    """The outputs of one model that knows only how often each of these classes occurs."""
    counts = np.bincount(labels, minlength=classes)
    return np.broadcast_to(np.log(np.maximum(counts, 1e-9)), (1, examples, classes))


def metric_name(given: object) -> str:
    name = str(given).lower().replace("-", "_").replace(" ", "_")
    if name not in METRICS:
        raise unknown("metric", str(given), METRICS)
    return name


def is_regression(names: Sequence[str]) -> bool:
    """Whether these metrics are for amounts rather than classes."""
    first = {METRICS[name].labels: name for name in reversed(names)}
    if "amounts" in first and "classes" in first:
        raise InputError(f"{first['classes']} scores classes, but {first['amounts']} amounts")
    return "amounts" in first


def labels_are_amounts(metric: str | None) -> bool | None:
    """What a metric says of the labels. None if there is no metric, or if it scores any labels."""
    return {"amounts": True, "classes": False}.get(METRICS[metric or "loss"].labels)


def check_positive(metric: str | None, positive: Sequence[object] | None) -> None:
    """Refuse positive classes beside a metric for regression."""
    if positive and labels_are_amounts(metric):
        raise InputError(f"{metric} scores amounts, which have no positive class")


def stored_metrics(asked: Sequence[str]) -> tuple[str, ...]:
    """What a run stores when these are asked for, in whatever order."""
    always = ("loss",) if is_regression(asked) else ("accuracy", "loss")
    return (*always, *sorted(set(asked) - set(always)))


def title(name: str) -> str:
    """A metric in print. A recording's may have any name."""
    return METRICS[name].title if name in METRICS else name


def explained(name: str) -> str:
    """A sentence that says what it is, or nothing."""
    known = METRICS.get(name)
    return f" {known.title[0].upper()}{known.title[1:]} is {known.meaning}." if known else ""


def is_fraction(name: str) -> bool:
    """Whether it reads well as a percentage."""
    return name in METRICS and METRICS[name].labels == "classes"


def score_text(metric: str, value: float) -> str:
    if is_fraction(metric):
        return f"{value:.1%}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.4g}"
