"""Finds reasons to look twice at a vertical payout before paying it."""

from collections.abc import Iterator

import numpy as np

from fedsweep.errors import counted
from fedsweep.games.division import Division, divide
from fedsweep.games.money import budget_moved
from fedsweep.metrics import title
from fedsweep.tables.options import Option, as_flag
from fedsweep.vertical.claims import Gains
from fedsweep.vertical.config import PayoutConfig
from fedsweep.vertical.parties import VerticalData
from fedsweep.vertical.trials import Trials

_FEW_TEST_ROWS = 20
_THRESHOLDED_METRICS = ("f1", "accuracy", "balanced_accuracy")
_RARELY_PREDICTED = 0.25
"""A class that is predicted at under this fraction of its true rate shows the threshold at work."""
_MOVED_BY_THRESHOLD = 0.15
"""The fraction of the budget that the decision threshold must move to be worth a warning."""
_PERFECT_SCORE = 0.9999


def reference_metric(data: VerticalData) -> str:
    """Return "r2" for regression or else "auc", which depend on no threshold and no scale.

    This is the default metric, and is also measured beside any other one that is paid on.
    """
    return "r2" if data.labels.regression else "auc"


def refuse_perfect_parties(data: VerticalData, trials: Trials) -> None:
    """Refuse a party whose columns predict the label perfectly, unless the user vouches for one.

    Several columns can give the label away together, though none does alone.

    ``trials`` holds the test scores of the coalitions' models. The user vouches for a column by
    naming it in ``--keep-columns``.
    """
    scores = trials.scores[reference_metric(data)].mean(axis=0)
    for party, (name, columns) in enumerate(data.parties.items()):
        perfect = scores[0] < _PERFECT_SCORE < scores[trials.coalitions.index(1 << party)]
        if perfect and not data.log.vouched & {column.name for column in columns}:
            remedy = as_flag(Option("keep_columns", repr(columns[0].name)))
            data.log.add("perfect party", party=name, label=data.labels.name, remedy=remedy)
    data.log.stop_if_in_doubt()


def payout_warnings(
    config: PayoutConfig, data: VerticalData, trials: Trials, metric: str
) -> Iterator[str]:
    """Yield warnings if the decision threshold decides the payout, or if claims are unreliable.

    A party's claim is how much its columns alone improve the label holder's score. ``trials`` holds
    the coalitions' test scores, and ``metric`` is the one that is paid on.
    """
    gains = trials.gains(metric)
    yield from _threshold_warnings(config, data, trials, metric)
    yield from _claim_warnings(data, gains)
    yield from _test_size_warnings(data, gains)


def _threshold_warnings(
    config: PayoutConfig, data: VerticalData, trials: Trials, metric: str
) -> Iterator[str]:
    """Yield a warning, with the payout by AUC, if some models hardly ever predict one class.

    The payout by ``metric`` then depends more on the decision threshold than on the data.
    ``trials`` holds the test scores of the coalitions' models.
    """
    names = list(data.parties)
    paid = _divide_budget(config, trials.gains(metric))
    by_auc = _divide_budget(config, trials.gains(reference_metric(data)))
    # A model can rank rows well and still put nearly all on one side of a probability of 0.5.
    active_f1_is_zero = metric == "f1" and not trials.scores["f1"][:, 0].any()
    neglects_a_class = (
        metric in _THRESHOLDED_METRICS and trials.min_predicted_class_ratio < _RARELY_PREDICTED
    )
    if active_f1_is_zero or (
        neglects_a_class and _fraction_moved(paid, by_auc) >= _MOVED_BY_THRESHOLD
    ):
        yield (
            "The decision threshold, more than the data, decides this payout: some of the models "
            f"hardly ever predict one class. By {title(metric)}: {_list_payments(names, paid)}. "
            f"With --metric auc, which has no threshold: {_list_payments(names, by_auc)}."
        )


def _claim_warnings(data: VerticalData, gains: Gains) -> Iterator[str]:
    """Yield a warning for each party whose claim is not significantly above zero.

    A party's claim is how much its columns alone improve the label holder's test score.
    """
    upper_bounds = gains.interval(gains.claims)[:, 1]
    for name, like_noise, upper in zip(data.parties, gains.like_noise, upper_bounds, strict=True):
        if like_noise and upper < 0:
            yield f"{name!r} makes the active party's model worse."
        elif like_noise:
            yield f"The claim of {name!r} can't be told from noise, so it is discounted."


def _test_size_warnings(data: VerticalData, gains: Gains) -> Iterator[str]:
    """Yield a warning if a train/test split has under 20 test rows, or under 20 of a class.

    ``data`` has the labels, and ``gains`` is used only for its ratio of test rows to training rows.
    """
    rarest_count = np.unique(data.labels.strata, return_counts=True)[1].min()
    test_rows = rarest_count * gains.test_ratio / (1 + gains.test_ratio)
    if test_rows < _FEW_TEST_ROWS:
        rows = counted(max(1, round(test_rows)), "row")
        of_class = {1: "", 2: " of the rarer class"}.get(
            data.labels.outputs, " of the rarest class"
        )
        yield f"Each split tests on only about {rows}{of_class}."


def _divide_budget(config: PayoutConfig, gains: Gains) -> Division:
    """Divide the mean gain and the budget among the claims, by the config's bankruptcy rule.

    The gain is what all passive parties together add to the score, and a claim is what one adds
    alone. A bankruptcy rule, such as the Talmud rule, divides a total among claims that may exceed
    it.
    """
    return divide(gains.estate, gains.paid_claims, config.rule, config.budget)


def _fraction_moved(one: Division, other: Division) -> float:
    """Return the fraction of a budget that changes hands between two ways of dividing it.

    ``one`` and ``other`` each have a share for every passive party. What is left for the label's
    holder counts as a share too.
    """
    # What the active party keeps is a share too.
    before = np.append(one.shares, 1 - one.shares.sum())
    after = np.append(other.shares, 1 - other.shares.sum())
    return float(budget_moved(before, after))


def _list_payments(names: list[str], division: Division) -> str:
    """Return what each party is paid as text, such as "bank 600.00; shop 400.00".

    ``division`` has the payments in the order of ``names``. Without a budget, its shares are given
    instead, as in "bank 60.0%; shop 40.0%".
    """
    if division.amounts:
        payments = [f"{amount:,}" for amount in division.amounts]
    else:
        payments = [f"{share:.1%}" for share in division.shares]
    return "; ".join(f"{name} {payment}" for name, payment in zip(names, payments, strict=True))
