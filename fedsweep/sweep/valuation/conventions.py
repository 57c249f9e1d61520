"""Conventions are the choices that turn a stored game into shares. None needs retraining."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from fedsweep.errors import InputError, unknown_name_error
from fedsweep.games.concepts import CONCEPTS, Concept, Rule, custom_concept, import_rule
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
"""For each convention, its possible values and what each means.

The ``utility`` is not listed, since it can be any metric that the runs have stored.
"""

PAYOUT_OPTIONS = ("utility", "empty", "weights", "negatives", "concept")
"""The conventions that a payout takes. It never rescales rounds, as values must sum to the gain."""
DIRECTION_OPTIONS = {"utility": "loss", "weights": "uniform", "negatives": "clip"}
"""The conventions of the direction rule, which cannot be changed."""


def shapley_options(options: Mapping[str, Any]) -> list[str]:
    """Return the names of those given ``options`` that the direction rule cannot follow."""
    names = ("utility", "empty", "weights", "concept", "round_scale")
    return [name for name in names if options.get(name) not in (None, DIRECTION_OPTIONS.get(name))]


@dataclass(frozen=True)
class Conventions:
    """The choices by which the stored scores of coalitions become the clients' shares.

    ``utility`` is the metric that scores a coalition, and ``CHOICES`` explains most other fields.
    ``halting_round`` is the last round that counts. Without one, a study fits a halting round to
    each strategy, and a payout counts all rounds. If the user wrote the solution ``concept``, then
    ``rule`` is its function.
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
        """Return the conventions that ``options`` ask for, and refuse unknown or conflicting ones.

        An option that is None keeps its default, and ``utility`` is the default metric. A concept
        that is given as "module:function" is imported.

        The conventions are the choices that turn coalitions' scores into shares, such as the
        metric, the rounds' weights and the solution concept.
        """
        given = {key: value for key, value in options.items() if value is not None}
        known = ["utility", *CHOICES, "halting_round"]
        if isinstance(given.get("concept"), list | tuple):
            raise InputError("a payout follows one concept; a report can compare several")
        custom = _custom_concept_fields(given.get("concept"))
        for key, value in given.items():
            if key not in known:
                raise unknown_name_error("option", key, known)
            if key in custom:
                continue
            if key in CHOICES and value not in CHOICES[key]:
                raise unknown_name_error(key, str(value), CHOICES[key])
        conventions = cls(**{"utility": utility, **given, **custom})
        halting = conventions.halting_round
        if halting is not None and (int(halting) != halting or halting < 1):
            raise InputError(f"the halting round counts from 1, so it cannot be {halting}")
        metric = METRICS.get(conventions.utility)
        conflict = conventions.conflict(lower_is_better=bool(metric and metric.lower_is_better))
        if conflict:
            raise InputError(conflict)
        return conventions

    @classmethod
    def of_payout(cls, record: Record, options: Mapping[str, Any]) -> "Conventions":
        """Return the conventions of a payout, which ignore the config's ``report`` section.

        The conventions are the choices that turn coalitions' scores into shares, such as the
        metric, the rounds' weights and the solution concept. They come from ``options``.
        ``record``, the sweep's folder of stored results, gives only the default metric.
        """
        return replace(cls.parse(options, paid_metric(record.plan())), round_scale="none")

    @property
    def solver(self) -> Concept:
        """The solution concept, built in or custom, that turns a game into values."""
        return CONCEPTS.get(self.concept) or custom_concept(self.concept, cast(Rule, self.rule))

    def solve(self, utilities: np.ndarray) -> np.ndarray:
        """Return n players' values (..., n), given the utilities of all coalitions (..., 2^n)."""
        return self.solver.solve(utilities, omit_empty=self.empty == "omit")

    @property
    def solution_key(self) -> object:
        """A cache key, which is equal for conventions that solve each round's game alike.

        It holds the metric, the treatment of the empty coalition and the solution concept, which
        are the choices that decide a round's values.
        """
        return self.utility, self.empty, self.concept, self.rule

    def with_concept(self, concept: str) -> "Conventions":
        """Return a copy of these valuation options with another solution concept.

        ``concept`` names the rule that turns coalitions' scores into clients' values, such as
        "shapley" or "banzhaf".
        """
        return replace(self, concept=concept)

    def conflict(self, lower_is_better: bool) -> str | None:
        """Return why the choices cannot be combined, given the metric's direction, or None.

        The choices are this object's fields, which say how scores become shares. For example, the
        empty coalition cannot score zero under a metric where lower is better.
        """
        if lower_is_better and self.empty == "zero":
            name = self.utility
            return f"a {title(name)} of zero is a perfect model; with {name}, use empty chance"
        if not self.solver.linear and self.empty == "omit":
            return f"the {self.concept} is no sum with a term to omit; with it, use empty previous"
        if not self.solver.by_round and self.round_scale != "none":
            return f"the {self.concept} gives no values by round to rescale; use round_scale none"
        return None

    def meanings(self, lower_is_better: bool, retrained: bool = False) -> list[str]:
        """Return a line for each convention in use, with its value and what that means.

        With ``retrained``, the lines describe one game of retrained models instead of rounds.

        The conventions are the choices that turn coalitions' scores into shares, such as the
        metric, the rounds' weights and the solution concept. ``lower_is_better`` is the metric's
        direction.
        """
        utility = f"its model's test {title(self.utility)}"
        if lower_is_better:
            utility = f"minus {utility}"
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
        texts = {"utility": f"a coalition is worth {utility}"} | texts
        return [f"{key} = {getattr(self, key)}: {text}" for key, text in texts.items()]


def _custom_concept_fields(concept: Any) -> dict[str, Any]:
    """Return the fields that describe a user's own solution concept, or {} for a built-in one.

    A solution concept turns coalitions' scores into clients' values. The user's is a function, or a
    "module:function" that is imported here. The dict has its name as ``concept`` and the function
    as ``rule``.
    """
    if callable(concept):
        name = getattr(concept, "__name__", type(concept).__name__)
        return {"concept": f"{getattr(concept, '__module__', '')}:{name}", "rule": concept}
    if ":" in str(concept):
        return {"concept": concept, "rule": import_rule(concept)}
    return {}


def refuse_custom_concept(options: dict[str, Any]) -> dict[str, Any]:
    """Return a config's report options unchanged, unless they name a custom solution concept."""
    # A sweep's folder may be shared, and reading it must run no code.
    if ":" in str(options.get("concept")):
        raise InputError("a config cannot name a concept of your own; give it with --concept")
    return options


def stored_report_options(record: Record) -> dict[str, Any]:
    """Return the options in the ``report`` section of a stored sweep's config.

    ``record`` is the sweep's folder of results. Options that name a user's own code are refused.
    """
    return refuse_custom_concept(dict(record.manifest.get("config", {}).get("report", {})))
