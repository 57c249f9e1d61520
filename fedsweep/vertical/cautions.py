"""Reasons to look twice at a payout before paying it."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from fedsweep.errors import counted
from fedsweep.games.division import Division, divide
from fedsweep.games.money import budget_moved
from fedsweep.metrics import title
from fedsweep.vertical.claims import Gains
from fedsweep.vertical.config import PayoutConfig
from fedsweep.vertical.parties import VerticalData
from fedsweep.vertical.trials import Trials, needed_coalitions, run_trials

COPY_CORRELATION = 0.95
_FEW_TEST_ROWS = 20
_THRESHOLDED = ("f1", "accuracy", "balanced_accuracy")
_RARELY_PREDICTED = 0.25
"""A class that is predicted at under this fraction of its true rate shows the threshold at work."""
_MOVED_BY_THRESHOLD, _MOVED_BY_DUPLICATES = 0.15, 0.05
"""Fractions of the budget."""


def copies(likeness: np.ndarray) -> list[tuple[int, int]]:
    pairs = combinations(range(len(likeness)), 2)
    return [pair for pair in pairs if likeness[pair] >= COPY_CORRELATION]


def check_metric(data: VerticalData) -> str:
    """The metric without a threshold or a scale, which is measured beside the one that is paid."""
    return "r2" if data.labels.regression else "auc"


def warnings(
    config: PayoutConfig, data: VerticalData, trials: Trials, metric: str
) -> Iterator[str]:
    """First the choices that would give other amounts, and then doubts about the claims."""
    names = list(data.parties)

    def division(trials: Trials, metric: str) -> Division:
        gains = trials.gains(metric)
        return divide(gains.estate, gains.mean_claims, config.rule, config.budget)

    paid, by_auc = division(trials, metric), division(trials, check_metric(data))
    if (whole := data.with_duplicates) is not None:
        again = run_trials(
            whole, config, config.seed, needed_coalitions(len(names)), None, [metric]
        )
        if _moved(paid, kept := division(again, metric)) >= _MOVED_BY_DUPLICATES:
            yield (
                f"Dropping {len(whole.labels.values) - len(data.labels.values):,} repeated rows "
                f"changes the payout. Without them: {_money(names, paid)}. If they are different "
                f"people with equal values, pass --keep-duplicates, which gives: "
                f"{_money(names, kept)}."
            )
    # A model can rank rows well and still put nearly all on one side of a probability of 0.5.
    blind = metric == "f1" and not trials.scores["f1"][:, 0].any()
    rare = metric in _THRESHOLDED and trials.min_predicted_class_ratio < _RARELY_PREDICTED
    if blind or (rare and _moved(paid, by_auc) >= _MOVED_BY_THRESHOLD):
        yield (
            "The decision threshold, more than the data, decides this payout: some of the models "
            f"hardly ever predict one class. By {title(metric)}: {_money(names, paid)}. With "
            f"--metric auc, which has no threshold: {_money(names, by_auc)}."
        )
    yield from _doubts(data, trials, trials.gains(metric))


def _doubts(data: VerticalData, trials: Trials, gains: Gains) -> Iterator[str]:
    names, labels = list(data.parties), data.labels
    if len(gains.estates) < 2:
        yield "One split gives no intervals and no test against noise; raise --repeats to pay."
    if gains.estate > 0 and gains.interval(gains.estates)[0] <= 0:
        yield "The estate can't be told from noise: the parties together may add nothing."
    highs = gains.interval(gains.claims)[:, 1]
    for name, doubtful, high in zip(names, gains.like_noise, highs, strict=True):
        if doubtful and high < 0:
            yield f"{name!r} makes the active party's model worse."
        elif doubtful:
            yield f"The claim of {name!r} can't be told from noise."
    for first, second in copies(trials.likeness):
        yield (
            f"{names[first]!r} and {names[second]!r} look like copies: their partial scores "
            f"correlate at {trials.likeness[first, second]:.3f}. Each is paid, so together they "
            "can take more than one would."
        )
    fit = trials.scores[check_metric(data)].mean(axis=0)
    for party, name in enumerate(names):
        if fit[0] < 0.9999 < fit[trials.coalitions.index(1 << party)]:
            yield f"{name!r} predicts the label perfectly. Does one of its columns give it away?"
    rarest = np.unique(labels.strata, return_counts=True)[1].min()
    if (tested := rarest * gains.test_ratio / (1 + gains.test_ratio)) < _FEW_TEST_ROWS:
        of = {1: "", 2: " of the rarer class"}.get(labels.outputs, " of the rarest class")
        yield f"Each split tests on only about {counted(max(1, round(tested)), 'row')}{of}."


def _moved(one: Division, other: Division) -> float:
    """What the active party keeps is a share too."""
    return float(budget_moved(*(np.append(d.shares, 1 - d.shares.sum()) for d in (one, other))))


def _money(names: list[str], division: Division) -> str:
    if division.amounts:
        return "; ".join(f"{n} {a:,}" for n, a in zip(names, division.amounts, strict=True))
    return "; ".join(f"{n} {s:.1%}" for n, s in zip(names, division.shares, strict=True))
