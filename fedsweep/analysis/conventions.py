"""The choices between a stored game and a share. None of them needs retraining."""

from dataclasses import dataclass, fields
from typing import Any

from fedsweep.errors import InputError, unknown
from fedsweep.results.record import Record

CHOICES = {
    "utility": ("accuracy", "loss"),
    "empty": ("previous", "zero", "chance", "omit"),
    "weights": ("linear", "uniform"),
    "negatives": ("clip", "raw"),
    "concept": ("shapley", "banzhaf", "leave-one-out", "prenucleolus"),
}

MAX_PRENUCLEOLUS = 12
"""Clients."""

MEANINGS = {
    "accuracy": "a coalition is worth its model's test accuracy",
    "loss": "a coalition is worth minus its model's test loss",
    "previous": "the empty coalition is worth what the model before the round is",
    "zero": "the empty coalition is worth zero",
    "chance": "the empty coalition is worth what guessing is",
    "omit": "what a client adds to the empty coalition is left out of its value",
    "linear": "of R rounds, the first has weight R/R, the next (R − 1)/R, and the last 1/R",
    "uniform": "every round has weight 1",
    "clip": "a negative total counts as zero; if none is positive, shares are equal",
    "raw": "negative totals stay, unless the totals' sum is not positive: then they are clipped",
    "shapley": "each round is solved by the Shapley value",
    "banzhaf": "each round is solved by the Banzhaf value",
    "leave-one-out": "a client gets what the grand coalition loses without it",
    "prenucleolus": "the round-weighted game is solved by its prenucleolus",
}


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
    def parse(cls, options: dict[str, Any]) -> "Conventions":
        given = {key: value for key, value in options.items() if value is not None}
        known = [field.name for field in fields(cls)]
        for key, value in given.items():
            if key not in known:
                raise unknown("option", key, known)
            if key in CHOICES and value not in CHOICES[key]:
                raise unknown(key, str(value), CHOICES[key])
        conventions = cls(**given)
        halting = conventions.halting_round
        if halting is not None and (int(halting) != halting or halting < 1):
            raise InputError(f"the halting round counts from 1, so it cannot be {halting}")
        if conventions.conflict:
            raise InputError(conventions.conflict)
        return conventions

    @classmethod
    def of(cls, record: Record, options: dict[str, Any]) -> "Conventions":
        """Those of a sweep's report: the options given, and otherwise its config's."""
        given = {key: value for key, value in options.items() if value is not None}
        return cls.parse(configured(record) | given)

    @property
    def conflict(self) -> str | None:
        if (self.utility, self.empty) == ("loss", "zero"):
            return "a loss of zero is a perfect model; with loss, use empty chance"
        if (self.concept, self.empty) == ("prenucleolus", "omit"):
            return "the prenucleolus is no sum with a term to omit; with it, use empty previous"
        return None

    @property
    def coherent(self) -> bool:
        return self.conflict is None

    def meanings(self) -> dict[str, str]:
        return {f"{key} = {getattr(self, key)}": MEANINGS[getattr(self, key)] for key in CHOICES}


def configured(record: Record) -> dict[str, Any]:
    """The ``report`` section of the sweep's config."""
    return dict(record.manifest.get("config", {}).get("report", {}))
