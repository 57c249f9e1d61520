"""This module decides whether runs that are valued by rounds improved the model enough to pay.

Games by round have no test rows to resample. But a Flower app's evaluation function may return its
number of test examples, and that bounds how large a gain chance can make.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedsweep.games.game import Game, Scale
from fedsweep.games.shares import ROUNDING
from fedsweep.metrics import score_text, title
from fedsweep.sweep.valuation.values import first_and_last_scores

_COUNT_NAMES = ("num-examples", "num_examples")
"""The names under which an evaluation function may return its number of test examples."""
_STANDARD_ERRORS = 1.645
"""Chance exceeds this many standard errors in 5% of cases."""
_SCORES_OF_GUESSING = {"auc": 0.5, "r2": 0.0}
"""What guessing scores in these metrics, whatever the labels."""

RunsGames = Sequence[Sequence[Game]]
"""The games of each of several runs on the same clients."""


class GainTest(NamedTuple):
    """The metric and the number of test examples by which a gain is told from chance."""

    metric: str
    lower_is_better: bool
    chance: float | None
    """The metric's score for guessing, if that is known."""
    test_examples: int | None
    """None if the runs do not say, in which case any gain counts."""

    @classmethod
    def of(cls, runs: RunsGames, paid_on: str, main_metric: str) -> "GainTest":
        """Return the test for runs whose clients are valued by the metric ``paid_on``.

        A loss falls even without any signal, as a model unlearns its random start. So where
        clients are paid on an error, the runs' ``main_metric``, such as accuracy, is tested.
        """
        scales = runs[0][0].scales
        metric = main_metric if scales[paid_on].lower_is_better else paid_on
        lower_is_better, chance = scales[metric]
        return cls(metric, lower_is_better, chance, _test_examples(runs))

    def why_no_gain(self, runs: RunsGames) -> str | None:
        """Return a phrase that says why the runs' mean gain is not paid for, or None if it is.

        An example is "the model got no better. Its accuracy went from 52.0% to 51.0%".
        """
        metric = self.metric
        sign = Scale(self.lower_is_better).sign
        before, after = np.mean([first_and_last_scores(games, metric) for games in runs], axis=0)
        change = (
            f"{title(metric)} went from {score_text(metric, before)} to {score_text(metric, after)}"
        )
        if sign * (after - before) <= ROUNDING:
            return f"the model got no better. Its {change}"
        if self.chance is not None and sign * (after - self.chance) <= ROUNDING:
            guess = score_text(metric, self.chance)
            return f"the model got no better than guessing, which scores {guess}. Its {change}"
        if self.test_examples is None:
            return None
        # Replicates share their test examples, so having more of them does not narrow the margin.
        baseline = before
        chance = _SCORES_OF_GUESSING.get(metric, self.chance)
        if chance is not None and sign * (chance - before) > 0:
            baseline = chance
            change += f", and guessing scores {score_text(metric, chance)}"
        if sign * (after - baseline) > _STANDARD_ERRORS * self._standard_error(baseline, after):
            return None
        return (
            f"the model's gain cannot be told from chance on {self.test_examples:,} test examples. "
            f"Its {change}"
        )

    def _standard_error(self, one: float, other: float) -> float:
        """Return a cautious standard error for the difference between two models' scores."""
        assert self.test_examples is not None
        if self.metric == "r2":
            return _error_of_losses(1 - one, 1 - other, self.test_examples)
        if self.lower_is_better or not 0 <= min(one, other) <= max(one, other) <= 100:
            return _error_of_losses(one, other, self.test_examples)
        whole = 1 if max(one, other) <= 1 else 100  # An app may give its accuracy in percent.
        # Only the examples on which the models disagree add variance, as in McNemar's test. Those
        # can be no more than the two get right, and no more than the two get wrong.
        right = (one + other) / whole
        return whole * math.sqrt(min(right, 2 - right) / self.test_examples)


def _error_of_losses(one: float, other: float, examples: int) -> float:
    """Return the standard error of the difference between two mean losses on so many examples.

    The losses are taken to be independent, and to vary as the squares of normal errors do.
    """
    return math.sqrt(2 * (one**2 + other**2) / examples)


def _test_examples(runs: RunsGames) -> int | None:
    """Return the fewest test examples that any run's last round was scored on, if any run says."""
    counts = []
    for games in runs:
        scores = games[-1].scores
        counts += [scores[name][-1, 0] for name in _COUNT_NAMES if name in scores]
    return min((int(count) for count in counts if 1 <= count < math.inf), default=None)
