"""The choices between a stored game and a share. None of them needs retraining."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from fedsweep.errors import InputError, unknown
from fedsweep.games.concepts import CONCEPTS, Concept, Rule, import_rule, own_concept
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
        "clip": "a negative total counts as zero",
        "raw": (
            "negative totals stay, unless the totals' sum is not positive: then they are clipped"
        ),
    },
    "round_scale": {
        "none": "each round's values are used as they are",
        "unit": (
            "each round's values are shifted so that none is negative, and scaled to sum to 1"
        ),
    },
    "concept": {name: concept.meaning for name, concept in CONCEPTS.items()},
}
"""Each choice with its meaning. The ``utility`` is any metric that the runs have stored."""

OPTIONS = ("utility", "empty", "weights", "negatives", "concept")
"""What a payout can be asked for. Its values must sum to the gain, so it never rescales rounds."""


@dataclass(frozen=True)
class Conventions:
    """Without a ``halting_round``, a study uses each strategy's R and a payout all rounds.

    Where the ``concept`` is the user's own, ``rule`` is its function.
    """

    utility: str = "accuracy"
    empty: str = "previous"
    weights: str = "linear"
    negatives: str = "clip"
    concept: str = "shapley"
    halting_round: int | None = None
    rule: Rule | None = None
    round_scale: str = "none"

    @classmethod
    def parse(cls, options: Mapping[str, Any], utility: str = "accuracy") -> "Conventions":
        given = {key: value for key, value in options.items() if value is not None}
        known, own = ["utility", *CHOICES, "halting_round"], _own_rule(given.get("concept"))
        for key, value in given.items():
            if key not in known:
                raise unknown("option", key, known)
            if key in own:
                continue
            if key in CHOICES and value not in CHOICES[key]:
                raise unknown(key, str(value), CHOICES[key])
        conventions = cls(**{"utility": utility, **given, **own})
        halting = conventions.halting_round
        if halting is not None and (int(halting) != halting or halting < 1):
            raise InputError(f"the halting round counts from 1, so it cannot be {halting}")
        known_metric = METRICS.get(conventions.utility)
        if conflict := conventions.conflict(bool(known_metric and known_metric.lower_is_better)):
            raise InputError(conflict)
        return conventions

    @classmethod
    def of(cls, record: Record, options: Mapping[str, Any]) -> "Conventions":
        """The conventions of a sweep's report: the options given, and otherwise its config's."""
        given = {key: value for key, value in options.items() if value is not None}
        return cls.parse(configured(record) | given, paid_metric(record.plan()))

    @classmethod
    def of_payout(cls, record: Record, options: Mapping[str, Any]) -> "Conventions":
        """The conventions of a payout with these options. A config does not change them."""
        return replace(cls.parse(options, paid_metric(record.plan())), round_scale="none")

    @property
    def solver(self) -> Concept:
        return CONCEPTS.get(self.concept) or own_concept(self.concept, cast(Rule, self.rule))

    def solve(self, worths: np.ndarray) -> np.ndarray:
        """The values (..., n) of exact games (..., 2^n)."""
        return self.solver.solve(worths, omit_empty=self.empty == "omit")

    @property
    def solution_key(self) -> object:
        """Equal for conventions that give the same values by round."""
        return self.utility, self.empty, self.concept, self.rule

    def named(self, concept: str) -> "Conventions":
        return replace(self, concept=concept)

    def conflict(self, lower_is_better: bool) -> str | None:
        if lower_is_better and self.empty == "zero":
            name = self.utility
            return f"a {title(name)} of zero is a perfect model; with {name}, use empty chance"
        if not self.solver.linear and self.empty == "omit":
            return f"the {self.concept} is no sum with a term to omit; with it, use empty previous"
        if not self.solver.by_round and self.round_scale != "none":
            return f"the {self.concept} gives no values by round to rescale; use round_scale none"
        return None

    def meanings(self, lower_is_better: bool, retrained: bool = False) -> list[str]:
        """A line for each convention, with its value and what that means."""
        worth = f"{'minus ' * lower_is_better}its model's test {title(self.utility)}"
        texts = {key: choices.get(getattr(self, key), "") for key, choices in CHOICES.items()}
        texts["concept"] = self.solver.meaning
        if self.round_scale == "none":
            del texts["round_scale"]
        if retrained:
            del texts["weights"]
            texts["concept"] = re.sub(
                "each round|the round-weighted game", "the game", texts["concept"]
            )
            texts["empty"] = texts["empty"].replace("the model before the round", "the base rate")
        texts = {"utility": f"a coalition is worth {worth}"} | texts
        return [f"{key} = {getattr(self, key)}: {text}" for key, text in texts.items()]


def _own_rule(concept: Any) -> dict[str, Any]:
    if callable(concept):
        name = getattr(concept, "__name__", type(concept).__name__)
        return {"concept": f"{getattr(concept, '__module__', '')}:{name}", "rule": concept}
    return {"concept": concept, "rule": import_rule(concept)} if ":" in str(concept) else {}


def without_code(options: dict[str, Any]) -> dict[str, Any]:
    """Refuse a config's own concept: its folder may be shared, and reading it must run no code."""
    if ":" in str(options.get("concept")):
        raise InputError("a config cannot name a concept of your own; give it with --concept")
    return options


def configured(record: Record) -> dict[str, Any]:
    """The ``report`` section of the sweep's config."""
    return without_code(dict(record.manifest.get("config", {}).get("report", {})))
