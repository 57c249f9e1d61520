"""Everything that decides one federation's result, and the seeds and name that follow from it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal

from fedsweep.builtin_strategies import (
    NEUTRAL_STRATEGY,
    STRATEGIES,
    BuiltinStrategy,
    reduces_to_neutral,
)
from fedsweep.data.partition import Scenario, Split
from fedsweep.seeds import derive, digest
from fedsweep.training.algorithm import Algorithm, LocalTraining

RESULTS_VERSION = 1
"""Raise it when the same settings would give other numbers, so that no stale run is reused."""

_RETRAINED_CLIENTS = 256
"""About so many local trainings are in one step of retraining, which bounds its memory."""


@dataclass(frozen=True)
class Strategy:
    """A built-in strategy with every argument spelt out, or a Flower class by import path."""

    name: str
    args: dict[str, Any] = field(default_factory=dict)
    source: str | None = None
    """A fingerprint of an imported class's code."""
    samples: bool | None = None
    """Whether an imported class leaves some clients out of a round."""
    instructs: bool | None = None
    """Whether an imported class sends its clients settings that change their training."""

    @property
    def imported(self) -> bool:
        return ":" in self.name

    @property
    def inner(self) -> "Strategy | None":
        """The strategy that this one wraps."""
        if not isinstance(given := self.args.get("strategy"), dict):
            return None
        return Strategy(str(given.get("name")), {k: v for k, v in given.items() if k != "name"})

    @property
    def table_entry(self) -> BuiltinStrategy | None:
        """The strategy's entry in the table of built-in strategies, or None if it is imported."""
        return STRATEGIES.get(self.name)

    def simplest(self) -> "Strategy":
        """Return FedAvg if the arguments make this strategy exactly that, and otherwise itself."""
        return Strategy(NEUTRAL_STRATEGY) if reduces_to_neutral(self.name, self.args) else self


@dataclass(frozen=True)
class Training:
    """How a client trains. ``momentum`` is SGD's; ``source`` fingerprints an imported model.

    ``class_weights`` is ``balanced``, or a weight for each class. ``local_steps`` take the place of
    a run's local epochs. A ``schedule`` changes the learning rate from round to round.
    """

    model: str = "lenet"
    optimizer: str = "adam"
    lr: float = 0.001
    batch_size: int = 64
    momentum: float | None = None
    precision: str = "float32"
    source: str | None = None
    weight_decay: float | None = None
    class_weights: str | tuple[float, ...] | None = None
    local_steps: int | None = None
    schedule: str | None = None
    schedule_rate: float | None = None
    schedule_every: int | None = None
    model_args: dict[str, Any] | None = None

    def rate_factor(self, number: int, rounds: int) -> float:
        """The part of ``lr`` that clients use in the round of this number, from 1."""
        if self.schedule == "cosine":
            return (1 + math.cos(math.pi * (number - 1) / rounds)) / 2
        return (self.schedule_rate or 1.0) ** ((number - 1) // (self.schedule_every or 1))


@dataclass(frozen=True)
class ValuationSettings:
    """``method`` is ``exact``, an estimator with a ``budget``, or ``none`` to train only.

    With ``rule`` ``neutral``, FedAvg builds the coalitions' models instead of the run's strategy.
    With ``retrain``, each coalition trains a federation of its own. GTG truncates its walks by the
    metric ``guide``, or else by the first that is stored. ``measures`` score the clients' updates:
    each is a name, and a fingerprint of its code if it is the user's.
    """

    method: str = "exact"
    budget: int | None = None
    rule: str = "own"
    guide: str | None = None
    measures: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Scoring:
    """The stored metrics, and which of two classes they take as positive."""

    metrics: tuple[str, ...] = ("accuracy", "loss")
    positive: int | None = None


@dataclass(frozen=True)
class RunSpec:
    """One federation. ``data`` fingerprints the dataset's content.

    Named clients are not dealt, so they have no ``alpha``. ``initial`` numbers another initial
    model than the seed's own. ``participation`` is how many clients train in a round, if not all.
    """

    dataset: str
    clients: int
    rounds: int
    alpha: float | None
    seed: int
    local_epochs: int
    strategy: Strategy
    replicate: int = 0
    paired: bool = True
    training: Training = Training()
    valuation: ValuationSettings = ValuationSettings()
    split: Split = field(default_factory=Split)
    scenario: Scenario = field(default_factory=Scenario)
    data: str = ""
    train_size: int | None = None
    test_size: int | None = None
    augment: bool = False
    scoring: Scoring | None = None
    initial: int | None = None
    participation: int | None = None
    standardize: Literal[False] | None = None

    @property
    def named(self) -> bool:
        return self.alpha is None

    @property
    def retrains(self) -> bool:
        return self.valuation.rule == "retrain"

    @property
    def coalitions(self) -> int:
        """The most that one game has."""
        players = self.clients if self.retrains else self.participation or self.clients
        return self.valuation.budget or int(2**players)

    @property
    def side_by_side(self) -> int:
        """How many coalitions are retrained at a time."""
        return max(1, _RETRAINED_CLIENTS // self.clients)

    @property
    def federations(self) -> int:
        """The most that are trained. Retraining also trains half of each named client alone."""
        return self.coalitions - 1 + self.clients * self.named if self.retrains else 1

    @property
    def steps(self) -> int:
        """The most times that the run is advanced."""
        return self.rounds * -(-self.federations // self.side_by_side)

    @property
    def metrics(self) -> tuple[str, ...]:
        return (self.scoring or Scoring()).metrics

    @property
    def algorithm(self) -> Algorithm:
        """What the clients run in the first round."""
        return self.local_training(1).algorithm

    def local_training(self, number: int, sent: Mapping[str, Any] | None = None) -> LocalTraining:
        """A client's work in a round: the training settings, or those that its strategy sent."""
        given = vars(self.training) | {"proximal_mu": self.strategy.args.get("proximal_mu", 0.0)}
        given |= sent or {}
        algorithm = Algorithm(
            optimizer=given["optimizer"],
            lr=given["lr"] * self.training.rate_factor(number, self.rounds),
            batch_size=given["batch_size"],
            momentum=given["momentum"] or 0.0,
            weight_decay=given["weight_decay"] or 0.0,
            proximal_mu=float(given["proximal_mu"]),
            class_weights=given["class_weights"],
        )
        if "local_epochs" in given:
            return LocalTraining(algorithm, given["local_epochs"])
        return LocalTraining(algorithm, self.local_epochs, given["local_steps"])

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The settings as plain data, without those that do not apply (None).

        A setting added later must be None wherever it reproduces the earlier behaviour, so that
        existing runs keep their names.
        """
        given = _given({each.name: getattr(self, each.name) for each in fields(self)})
        return {
            name: _given(vars(value)) if hasattr(value, "__dataclass_fields__") else value
            for name, value in given.items()
        }

    @cached_property
    def run_id(self) -> str:
        return digest(RESULTS_VERSION, self.settings)[:16]

    @property
    def draws(self) -> tuple[str, float, int]:
        """What every random draw depends on."""
        return self.dataset, float(self.alpha or 0), self.seed

    def seed_for(self, purpose: str, *more: object) -> int:
        return derive(purpose, *self.draws, *more)

    @property
    def model_seed(self) -> int:
        return self.seed_for("model", self.initial) if self.initial else self.seed_for("model")

    def batch_seed(self, round_number: int, client: int) -> int:
        """The seed of a client's batch order and augmentation in one round."""
        own = None if self.paired else (self.strategy.name, self.strategy.args)
        return self.seed_for("batches", self.replicate, round_number, client, own)

    @cached_property
    def origin(self) -> str:
        """Equal for runs that hold the same clients and initial model, and train them alike."""
        ignored = ["strategy", "valuation", "replicate", "paired"]
        ignored += ["rounds"] * (self.training.schedule != "cosine")
        return digest({key: value for key, value in self.settings.items() if key not in ignored})

    @cached_property
    def trajectory(self) -> str:
        """Equal for runs whose global models are the same in every round."""
        return digest(self.origin, vars(self.strategy.simplest()), self.batch_seed(0, 0))


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None and value != ()}
