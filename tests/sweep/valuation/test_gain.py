"""Whether a gain can be told from chance, given the number of test examples."""

import numpy as np
import pytest

from fedsweep.games.coalitions import all_coalitions
from fedsweep.games.game import Game, Scale
from fedsweep.sweep.valuation.gain import GainTest


def why_not_paid(metric, before, after, examples, chance=None):
    scores = {metric: [before, after], "num-examples": [examples] * 2}
    scales = {metric: Scale(metric == "mse", chance)}
    runs = [
        [Game(all_coalitions(1), {key: np.array([row]) for key, row in scores.items()}, scales)]
    ]
    return GainTest.of(runs, metric, metric).why_no_gain(runs)


@pytest.mark.parametrize("agreement", [0.0, 0.5, 0.9])
def test_two_guessing_classifiers_pass_at_most_one_time_in_twenty(agreement):
    rng = np.random.default_rng(0)
    first = rng.random((2000, 300)) < 0.5
    second = first == (rng.random(first.shape) < agreement)
    pairs = zip(first.mean(axis=1), second.mean(axis=1), strict=True)
    assert np.mean([why_not_paid("accuracy", *pair, 300) is None for pair in pairs]) < 0.06


def test_two_equally_bad_regressions_pass_at_most_one_time_in_twenty():
    errors = np.square(np.random.default_rng(0).normal(size=(2000, 2, 300))).mean(axis=2)
    assert np.mean([why_not_paid("mse", *pair, 300) is None for pair in errors]) < 0.06


@pytest.mark.parametrize(
    ("scores", "is_paid"),
    [
        (("accuracy", 0.5, 0.65, 200), True),
        (("accuracy", 50.0, 65.0, 200), True),
        (("accuracy", 50.0, 55.0, 200), False),
        (("accuracy", 0.5, 0.55, 5000), True),
        (("accuracy", 0.95, 0.99, 200), True),
        (("accuracy", 0.2, 0.55, 200, 0.5), False),
        (("auc", 0.3, 0.53, 200), False),
        (("r2", -3.0, 0.01, 200), False),
        (("r2", -3.0, 0.4, 200), True),
        (("mse", 9.0, 4.0, 200), True),
        (("accuracy", 0.5, 0.51, np.nan), True),
    ],
)
def test_worked_cases(scores, is_paid):
    assert (why_not_paid(*scores) is None) == is_paid
