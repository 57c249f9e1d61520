"""The choices between a stored game and a share. None of them needs retraining."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from fedsweep.errors import InputError, unknown
from fedsweep.games.concepts import CONCEPTS, Concept
from fedsweep.metrics import METRICS, title
from fedsweep.results.axes import paid_metric
from fedsweep.results.record import Record

CHOICES = {
    "empty": {
        "previous": "the empty coalition is worth what the model before the round is",
        "zero": "the empty coalition is worth zero",
        "chance": "the empty coalition is worth what guessing is",
        "omit": "what a client adds to the empty coalition is left out of its value",
    },
    "weights": {
        "linear": "of R rounds, the first has weight R/R, the next (R − 1)/R, and the last 1/R",
        "uniform": "every round has weight 1",
    },
    "negatives": {
        "clip": "a negative total counts as zero; if none is positive, shares are equal",
        "raw": (
            "negative totals stay, unless the totals' sum is not positive: then they are clipped"
        ),
    },
    "concept": {name: concept.meaning for name, concept in CONCEPTS.items()},
}
"""Each choice with its meaning. The ``utility`` is any metric that the runs have stored."""

OPTIONS = ("utility", *CHOICES)


@dataclass(frozen=True)
class Conventions:
    """Without a ``halting_round``, a study uses each strategy's R and a payout all rounds."""

    utility: str = "accuracy"
    empty: str = "previous"
    weights: str = "linear"
    negatives: str = "clip"
    concept: str = "shapley"
    halting_round: int | None = None

    @classmethod
    def parse(cls, options: Mapping[str, Any], utility: str = "accuracy") -> "Conventions":
        given = {key: value for key, value in options.items() if value is not None}
        known = [field.name for field in fields(cls)]
        for key, value in given.items():
            if key not in known:
                raise unknown("option", key, known)
            if key in CHOICES and value not in CHOICES[key]:
                raise unknown(key, str(value), CHOICES[key])
        conventions = cls(**{"utility": utility, **given})
        halting = conventions.halting_round
        if halting is not None and (int(halting) != halting or halting < 1):
            raise InputError(f"the halting round counts from 1, so it cannot be {halting}")
        known_metric = METRICS.get(conventions.utility)
        if conflict := conventions.conflict(bool(known_metric and known_metric.lower_is_better)):
            raise InputError(conflict)
        return conventions

    @classmethod
    def of(cls, record: Record, options: Mapping[str, Any]) -> "Conventions":
        """Those of a sweep's report: the options given, and otherwise its config's."""
        given = {key: value for key, value in options.items() if value is not None}
        return cls.parse(configured(record) | given, paid_metric(record.plan()))

    @property
    def solver(self) -> Concept:
        return CONCEPTS[self.concept]

    def conflict(self, lower_is_better: bool) -> str | None:
        if lower_is_better and self.empty == "zero":
            name = self.utility
            return f"a {title(name)} of zero is a perfect model; with {name}, use empty chance"
        if not self.solver.linear and self.empty == "omit":
            return f"the {self.concept} is no sum with a term to omit; with it, use empty previous"
        return None

    def meanings(self, lower_is_better: bool) -> dict[str, str]:
        worth = f"{'minus ' * lower_is_better}its model's test {title(self.utility)}"
        return {f"utility = {self.utility}": f"a coalition is worth {worth}"} | {
            f"{key} = {getattr(self, key)}": choices[getattr(self, key)]
            for key, choices in CHOICES.items()
        }


def configured(record: Record) -> dict[str, Any]:
    """The ``report`` section of the sweep's config."""
    return dict(record.manifest.get("config", {}).get("report", {}))
