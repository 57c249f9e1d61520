"""What a Flower app's evaluation returns, as the columns of a game."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from fedsweep.errors import InputError
from fedsweep.metrics import METRICS
from fedsweep.results.axes import PLAN_SCHEMA, is_setting
from fedsweep.results.federations import RESERVED, StoredMetric

MOST_METRICS = 100
_TAKEN = {*RESERVED, *PLAN_SCHEMA, "status", "shard", "file", "error", "metric"}
_AN_ERROR = re.compile(
    r"(?i)loss|err|perplexity|(?<![a-z])(r?mse|mae|mape|nll|ppl|[wc]er)(?![a-z])"
)


def stored_name(key: str) -> str:
    """A metric's own name, unless an exported table has a column of that name already."""
    return f"metric_{key}" if key in _TAKEN or is_setting(key) or key[:1] in "^*" else key


@dataclass
class Scores:
    """The main score's key and the loss's are ``required``. Any other is NaN if absent."""

    required: tuple[str, str]
    lower_is_better: Collection[str] | None
    keys: list[str] = field(default_factory=list)

    @property
    def decisive(self) -> slice:
        """The columns that must be finite."""
        return slice(len(set(self.required)))

    def learn(self, returned: Any) -> dict[str, StoredMetric]:
        """Add a column for each new number, and describe all columns."""
        self.row(returned)
        numbers = [key for key, value in dict(returned).items() if _is_number(value)]
        self.keys = list(dict.fromkeys([*self.required, *self.keys, *numbers]))[:MOST_METRICS]
        aliases = dict(zip(("accuracy", "loss"), self.required, strict=True))
        return {
            stored_name(str(key)): StoredMetric(
                self._is_lower_better(key),
                aliases=[
                    name for name in aliases if aliases[name] == key and name not in self.keys
                ],
            )
            for key in self.keys
        }

    def row(self, returned: Mapping[str, Any]) -> tuple[float, ...]:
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
        if key == self.required[1] or (key in METRICS and METRICS[key].lower_is_better):
            return True
        if self.lower_is_better is not None:
            return key in self.lower_is_better
        return key != self.required[0] and bool(_AN_ERROR.search(str(key)))


def _is_number(value: Any) -> bool:
    """Whether this is a Python number, or a NumPy or PyTorch scalar."""
    return isinstance(value.item() if getattr(value, "ndim", None) == 0 else value, Real)
