"""Turns what a Flower app's evaluation function returns into the columns of a game."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from fedsweep.errors import InputError
from fedsweep.metrics import METRICS
from fedsweep.results.axes import PLAN_SCHEMA, is_grid_key
from fedsweep.results.federations import RESERVED_METRIC_NAMES, StoredMetric

MOST_METRICS = 100
_TAKEN = {*RESERVED_METRIC_NAMES, *PLAN_SCHEMA, "status", "shard", "file", "error", "metric"}
_AN_ERROR = re.compile(
    r"(?i)loss|err|perplexity|(?<![a-z])(r?mse|mae|mape|nll|ppl|[wc]er)(?![a-z])"
)


def stored_name(key: str) -> str:
    """Return the column name for the user's metric ``key``: itself, or else ``metric_KEY``.

    The prefix is added if fedsweep's exported tables already have such a column, as with
    ``status``, or if polars would read the name as a pattern.
    """
    return f"metric_{key}" if key in _TAKEN or is_grid_key(key) or key[:1] in "^*" else key


@dataclass
class Scores:
    """The metrics that an app's evaluation function has returned so far, in ``keys``.

    ``required`` has the keys of the main score and of the loss. Any other metric is NaN where it is
    absent. ``lower_is_better`` lists the metrics that are errors. If it is None, their names
    decide.
    """

    required: tuple[str, str]
    lower_is_better: Collection[str] | None
    keys: list[str] = field(default_factory=list)

    @property
    def decisive(self) -> slice:
        """The slice of a row of scores that holds the main metric and the loss.

        The main metric is accuracy by default. These two must be finite, and other metrics need not
        be.
        """
        return slice(len(set(self.required)))

    def learn(self, returned: Any) -> dict[str, StoredMetric]:
        """Add any new numeric metrics to ``keys``, and return a description of every metric.

        ``returned`` is the dict that the user's evaluation function returned. The result maps each
        metric's stored name to its aliases and to whether lower is better.
        """
        self.row(returned)  # This refuses an evaluation that lacks a required metric.
        numbers = [key for key, value in dict(returned).items() if _is_number(value)]
        self.keys = list(dict.fromkeys([*self.required, *self.keys, *numbers]))[:MOST_METRICS]
        return {
            stored_name(str(key)): StoredMetric(
                self._is_lower_better(key), aliases=self._aliases(key)
            )
            for key in self.keys
        }

    def _aliases(self, key: str) -> list[str]:
        """Return which of the names ``accuracy`` and ``loss`` should also refer to metric ``key``.

        The user's main metric gets the first and the user's loss the second, unless a metric
        already has that name.
        """
        return [
            alias
            for alias, required in zip(("accuracy", "loss"), self.required, strict=True)
            if required == key and alias not in self.keys
        ]

    def row(self, returned: Mapping[str, Any]) -> tuple[float, ...]:
        """Turn the dict that the user's evaluation function ``returned`` into a tuple of floats.

        There is one for each metric in ``self.keys``, in that order, and NaN for any that is
        missing or not a number. If the main metric (such as accuracy) or the loss is missing, this
        raises ``InputError``.
        """
        try:
            given = {key: float(returned[key]) for key in self.required}
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"evaluate_fn must return the numbers {self.required[0]!r} and "
                f"{self.required[1]!r} in every round, but returned {returned!s:.200}; name yours "
                "with accuracy_key and loss_key"
            ) from error
        others = (given.get(key, returned.get(key)) for key in self.keys)
        return tuple(float(value) if _is_number(value) else np.nan for value in others)  # type: ignore[arg-type]

    def _is_lower_better(self, key: str) -> bool:
        """Return whether lower values of a metric are better."""
        if key == self.required[1] or (key in METRICS and METRICS[key].lower_is_better):
            return True
        if self.lower_is_better is not None:
            return key in self.lower_is_better
        return key != self.required[0] and bool(_AN_ERROR.search(str(key)))


def _is_number(value: Any) -> bool:
    """Return whether a value is a Python number, or a NumPy or PyTorch scalar."""
    return isinstance(value.item() if getattr(value, "ndim", None) == 0 else value, Real)
