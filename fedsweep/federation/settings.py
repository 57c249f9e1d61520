"""The settings that decide one federation's result, and the seeds and run id that they give."""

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
from fedsweep.data.partition import Split
from fedsweep.data.scenarios import Scenario
from fedsweep.games.direction import DIRECTION, FIRST_LEFT_OUT
from fedsweep.seeds import derive, digest
from fedsweep.training.algorithm import Algorithm, LocalTraining
from fedsweep.training.builtin_models import ModelSize

RESULTS_VERSION = 1
"""Raise it when the same settings would give other numbers, so that no stale run is reused."""

_RETRAINED_CLIENTS = 256
"""About how many local trainings one step of retraining holds. This bounds its memory."""
_RETRAINED_WEIGHTS = 2**28
"""The same bound for a large model, as the number of weights in all the copies that it holds."""


@dataclass(frozen=True)
class Strategy:
    """A built-in strategy with all of its arguments, or a Flower class by its import path."""

    name: str
    args: dict[str, Any] = field(default_factory=dict)
    source: str | None = None
    """A fingerprint of an imported class's code."""
    samples: bool | None = None
    """Whether an imported class leaves some clients out of a round."""
    instructs: bool | None = None
    """Whether an imported class sends its clients settings that change their training."""

    @classmethod
    def from_entry(cls, entry: Mapping[str, Any]) -> "Strategy":
        """Return the description of an aggregation strategy from a dict, without checking it.

        The key ``name`` gives the strategy, and all other keys are its arguments, as in ``{"name":
        "FedProx", "proximal_mu": 0.1}``.
        """
        args = {key: value for key, value in entry.items() if key != "name"}
        return cls(str(entry.get("name")), args)

    @property
    def imported(self) -> bool:
        """Whether this is a Flower class, named as ``module:Class``, and not built in."""
        return ":" in self.name

    @property
    def inner(self) -> "Strategy | None":
        """The aggregation strategy that this one wraps, or None if it wraps none.

        Flower's differential privacy strategies are such wrappers. The wrapped one is given as a
        dict in the argument ``strategy``.
        """
        wrapped = self.args.get("strategy")
        return Strategy.from_entry(wrapped) if isinstance(wrapped, dict) else None

    @property
    def table_entry(self) -> BuiltinStrategy | None:
        """What fedsweep knows about this built-in strategy, or None for a Flower class.

        This is its entry in ``STRATEGIES``, which gives its aggregation function and the arguments
        that it accepts, among other things.
        """
        return STRATEGIES.get(self.name)

    def simplest(self) -> "Strategy":
        """Return plain FedAvg if this strategy's arguments reduce it to that, and else itself.

        FedProx with a ``proximal_mu`` of 0 is an example.
        """
        return Strategy(NEUTRAL_STRATEGY) if reduces_to_neutral(self.name, self.args) else self


@dataclass(frozen=True)
class Training:
    """The settings of the clients' local training.

    ``momentum`` is SGD's. ``source`` is a fingerprint of a user's model and its files.
    ``class_weights`` is ``balanced``, or a weight for each class. ``local_steps`` takes the place
    of a run's local epochs. A ``schedule`` changes the learning rate from round to round.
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
        """Return the factor by which the learning rate is scaled in round ``number``, from 1.

        Under the ``cosine`` schedule it falls from 1 towards 0 over ``rounds`` rounds. Otherwise it
        is multiplied by ``schedule_rate`` every ``schedule_every`` rounds, and is 1 if no rate is
        set.
        """
        if self.schedule == "cosine":
            return (1 + math.cos(math.pi * (number - 1) / rounds)) / 2
        decays = (number - 1) // (self.schedule_every or 1)
        return (self.schedule_rate or 1.0) ** decays


@dataclass(frozen=True)
class ValuationSettings:
    """Which coalitions a run scores, and how their models are built.

    ``method`` is ``exact``, an estimator with a ``budget`` of coalitions, or ``none`` to train
    only. GTG truncates its walks by the metric ``guide``, or else by the first that is stored.

    With the ``rule`` ``own``, the run's strategy builds the coalitions' models. With ``neutral``,
    FedAvg does. With ``retrain``, each coalition trains a federation of its own. The rule
    ``direction`` chooses the models to score itself, so it has no method or budget. The rule
    ``none`` goes with the method of that name.

    ``measures`` score the clients' updates directly. Each is a name, with a fingerprint of its code
    if it is the user's.
    """

    method: str = "exact"
    budget: int | None = None
    rule: str = "own"
    guide: str | None = None
    measures: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Scoring:
    """The metrics that a run stores, and the number of the positive class in a binary task."""

    metrics: tuple[str, ...] = ("accuracy", "loss")
    positive: int | None = None


@dataclass(frozen=True)
class RunSpec:
    """All the settings of one simulated federation. Their hash is the run's id.

    ``data`` is a fingerprint of the dataset's content. ``alpha`` is the partition's Dirichlet
    concentration, or None if the dataset names its clients. ``initial`` selects, by number, another
    initial model than the seed's own. ``participation`` is how many clients train in a round, if
    not all do. With ``paired``, all strategies train on the same batches. ``model_size`` follows
    from the other settings, and so is no part of the id.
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
    model_size: ModelSize | None = field(default=None, compare=False)

    @property
    def named(self) -> bool:
        """Whether the dataset itself says which client holds each row.

        If not, the rows are partitioned among the clients at random.
        """
        return self.alpha is None

    @property
    def retrains(self) -> bool:
        """Whether coalitions are valued by training a federation for each."""
        return self.valuation.rule == "retrain"

    @property
    def keeps_last_update(self) -> bool:
        """Whether a round needs to know how the previous one changed the global model."""
        return self.valuation.rule == DIRECTION or self.scenario.table_entry.needs_last_update

    @property
    def coalitions(self) -> int:
        """The most coalitions (subsets of clients) that the run scores for one set of values.

        That is the user's budget, or else all 2ⁿ subsets of the n clients that take part. The count
        is for each round, or for the whole run if each coalition is retrained from scratch. The
        direction rule stores n + 4 scores a round.
        """
        players = self.clients if self.retrains else self.participation or self.clients
        if self.valuation.rule == DIRECTION:
            return FIRST_LEFT_OUT + players
        if self.valuation.method == "none":
            return 0
        return self.valuation.budget or int(2**players)

    @property
    def side_by_side(self) -> int:
        """How many coalitions train at once, when each is retrained as its own federation."""
        most = _RETRAINED_CLIENTS // self.clients
        if self.model_size:
            most = min(
                most, _RETRAINED_WEIGHTS // ((2 * self.clients + 6) * self.model_size.weights)
            )
        return max(1, most)

    @property
    def federations(self) -> int:
        """The most separate federated trainings that this run needs.

        It is 1, unless the run values clients by retraining. Each non-empty coalition is then
        trained from scratch, and so is each client on half its rows if the dataset names its
        clients.
        """
        if not self.retrains:
            return 1
        # The empty coalition is not trained. Each named client is also trained on half its rows.
        halves = self.clients if self.named else 0
        return self.coalitions - 1 + halves

    @property
    def steps(self) -> int:
        """The most calls of ``Engine.advance``, which trains one round, that the run needs.

        This is usually the number of rounds. A run that retrains each coalition of clients from
        scratch does so in groups, and needs that many calls for each group.
        """
        return self.rounds * math.ceil(self.federations / self.side_by_side)

    @property
    def metrics(self) -> tuple[str, ...]:
        """The names of the test metrics that the run stores, by default accuracy and loss."""
        return (self.scoring or Scoring()).metrics

    @property
    def algorithm(self) -> Algorithm:
        """The optimiser and its settings that the clients use in the first round."""
        return self.local_training(1).algorithm

    def local_training(self, number: int, sent: Mapping[str, Any] | None = None) -> LocalTraining:
        """Return a client's optimiser settings and its epochs or steps, for round ``number``.

        Rounds count from 1, and the learning rate follows the run's schedule. ``sent`` holds any
        settings that a Flower strategy sent the client, such as ``{"lr": 0.01, "local_epochs":
        2}``. They override the run's.
        """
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
        """The run's fields as a dict by name, such as ``dataset``, ``rounds`` and ``training``.

        Nested dataclasses become dicts too. Values that are None or an empty tuple are left out.
        The run's id is a hash of this dict, so a setting added later must be None wherever it
        reproduces the earlier behaviour, in order that existing runs keep their ids.
        """
        given = _without_unset(
            {
                setting.name: getattr(self, setting.name)
                for setting in fields(self)
                if setting.compare
            }
        )
        return {
            name: _without_unset(vars(value)) if hasattr(value, "__dataclass_fields__") else value
            for name, value in given.items()
        }

    @cached_property
    def run_id(self) -> str:
        """The run's id: 16 hexadecimal digits of a hash of its settings."""
        return digest(RESULTS_VERSION, self.settings)[:16]

    @property
    def draws(self) -> tuple[str, float, int]:
        """The dataset's name, the Dirichlet α (or 0) and the seed, as a tuple.

        All of the run's random seeds are derived from these three.
        """
        return self.dataset, float(self.alpha or 0), self.seed

    def seed_for(self, purpose: str, *more: object) -> int:
        """Return the run's random seed for a purpose, such as ``"split"``, and any further keys."""
        return derive(purpose, *self.draws, *more)

    @property
    def model_seed(self) -> int:
        """The seed of the initial model's weights."""
        return self.seed_for("model", self.initial) if self.initial else self.seed_for("model")

    def batch_seed(self, round_number: int, client: int) -> int:
        """Return the seed of a client's batch order and augmentation in one round."""
        strategy = None if self.paired else (self.strategy.name, self.strategy.args)
        return self.seed_for("batches", self.replicate, round_number, client, strategy)

    @cached_property
    def clients_key(self) -> str:
        """A text that is equal for runs whose clients hold the same rows of one dataset."""
        return repr((self.draws, self.clients, self.split, self.scenario))

    @cached_property
    def origin(self) -> str:
        """A hash that is equal for runs with the same clients, initial model and local training."""
        ignored = ["strategy", "valuation", "replicate", "paired"]
        if self.training.schedule != "cosine":  # Only this schedule depends on the last round.
            ignored.append("rounds")
        return digest({key: value for key, value in self.settings.items() if key not in ignored})

    @cached_property
    def trajectory(self) -> str:
        """A hash that is equal for runs whose global models are the same in every round."""
        return digest(self.origin, vars(self.strategy.simplest()), self.batch_seed(0, 0))


def _without_unset(values: dict[str, Any]) -> dict[str, Any]:
    """Return the settings without those that are None or an empty tuple."""
    return {name: value for name, value in values.items() if value is not None and value != ()}
