"""The horizontal study's config. docs/configuration.md describes every key."""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from fedsweep.clients.config import MAX_CLIENTS
from fedsweep.data.builtin import BUILTINS
from fedsweep.data.partition import CLEAN
from fedsweep.errors import InputError, about, unknown
from fedsweep.federation.catalogue import builtin
from fedsweep.federation.settings import Strategy, Training, ValuationSettings
from fedsweep.games.concepts import CONCEPTS
from fedsweep.metrics import is_fraction, is_regression, metric_name, stored_metrics
from fedsweep.results.axes import AXES, GRID_KEYS, GRID_SECTIONS, is_setting
from fedsweep.runner.study import Seeds, SweepConfig, check_axes
from fedsweep.seeds import digest
from fedsweep.sweep.dataset_config import DatasetConfig, ScenarioConfig, SplitConfig
from fedsweep.sweep.search_config import TuneConfig
from fedsweep.sweep.usercode import UserFunction
from fedsweep.sweep.valuation.conventions import Conventions, without_code
from fedsweep.training.builtin_models import MODELS
from fedsweep.yamlfile import Name, Section, listed

MAX_ROUNDS = 100_000
MAX_POINTS = 1000
"""Combinations of the values in ``grid``."""
MAX_UTILITIES = 5_000_000
"""Coalitions that one run may store, over all its rounds."""

_OneOrMany = BeforeValidator(listed)
_Lower = BeforeValidator(lambda given: given.lower() if isinstance(given, str) else given)
_Some = Field(min_length=1)


def _flat(given: Any, prefix: str = "") -> Any:
    if not isinstance(given, dict):
        return {prefix[:-1]: given} if prefix else given
    parts = (_flat(value, f"{prefix}{key}.") for key, value in given.items())
    return {key: value for part in parts for key, value in part.items()}


_Dotted = BeforeValidator(_flat)
"""Nested keys as dotted ones."""


def _named(key: str) -> Any:
    """Let an entry with nothing but its ``key`` be written as a bare word."""
    return BeforeValidator(lambda given: {key: given} if isinstance(given, str) else given)


class ScheduleConfig(Section):
    """How the clients' learning rate changes from round to round."""

    kind: Literal["constant", "exponential", "step", "cosine"]
    rate: float | None = Field(default=None, gt=0, le=1)
    every: int | None = Field(default=None, ge=1)

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        wanted = self.kind in ("exponential", "step"), self.kind == "step"
        if (bool(self.rate), bool(self.every)) != wanted:
            raise InputError(
                "a schedule is `constant`, `cosine`, {kind: exponential, rate: R} or "
                "{kind: step, rate: R, every: ROUNDS}"
            )
        return self


class TrainingConfig(Section):
    """Keys left out of a strategy's own ``training`` come from the sweep's."""

    model: str | dict[str, Any] | None = None
    files: Annotated[list[Annotated[str, _Some]], _OneOrMany] | None = None
    optimizer: Literal["adam", "adamw", "sgd"] | None = None
    lr: float | None = Field(default=None, gt=0)
    momentum: float | None = Field(default=None, ge=0, lt=1)
    batch_size: int | None = Field(default=None, ge=1, le=8192)
    precision: Literal["float32", "tf32", "bf16"] | None = None
    weight_decay: float | None = Field(default=None, ge=0)
    class_weights: Annotated[str, _Lower] | dict[Name, float] | None = None
    schedule: Annotated[ScheduleConfig, _named("kind")] | None = None
    local_steps: int | None = Field(default=None, ge=1, le=1_000_000)

    @field_validator("class_weights")
    @classmethod
    def _known_weights(cls, given: Any) -> Any:
        if isinstance(given, str) and given not in ("none", "balanced"):
            raise unknown("class_weights", given, ("none", "balanced", "{CLASS: weight}"))
        if isinstance(given, dict) and min(given.values(), default=0) <= 0:
            raise InputError("give each class a weight above 0")
        return given

    @field_validator("model")
    @classmethod
    def _known_model(cls, model: Any) -> Any:
        if model is None or ":" in (call := UserFunction.of(model)).name:
            return model
        if call.name.lower() not in ("auto", *MODELS):
            raise unknown("model", call.name, ("auto", *MODELS, "my_module:factory"))
        if call.args:
            raise InputError(f"{call.name} takes no arguments; a factory of your own can")
        return call.name.lower()

    def over(self, base: "TrainingConfig") -> "TrainingConfig":
        return base.model_copy(update={key: value for key, value in self if value is not None})

    def training(self) -> Training:
        """Without what makes no difference. Weights by name still need the dataset's classes."""
        weights, decay = self.class_weights, self.weight_decay
        if isinstance(weights, dict):
            weights = tuple(sorted(weights.items()))  # type: ignore[assignment]
        if decay is None and self.optimizer == "adamw":
            decay = 0.01
        model = UserFunction.of(self.model or "auto")
        settled: dict[str, Any] = {
            "model": model.name,
            "model_args": model.args or None,
            "momentum": self.momentum if self.optimizer == "sgd" else None,
            "weight_decay": decay or None,
            "class_weights": None if weights == "none" else weights,
        }
        if (schedule := self.schedule) and schedule.kind != "constant" and schedule.rate != 1:
            settled |= {"schedule": schedule.kind, "schedule_rate": schedule.rate}
            settled |= {"schedule_every": schedule.every}
        return Training(**self.model_dump(exclude={"files", "schedule"}) | settled)


_DEFAULT_TRAINING = TrainingConfig(
    model="auto", optimizer="adam", lr=0.001, momentum=0.9, batch_size=64, precision="float32"
)


class StrategyConfig(Section):
    """Any further keys are the strategy's own arguments."""

    model_config = ConfigDict(extra="allow")

    name: str
    label: Name | None = None
    training: TrainingConfig | None = None

    @model_validator(mode="after")
    def _valid(self) -> Self:
        try:
            digest(vars(self.strategy()))
        except TypeError as error:
            raise InputError(f"arguments must be numbers, text, lists or keys: {error}") from error
        return self

    def strategy(self) -> Strategy:
        args = dict(self.model_extra or {})
        return Strategy(self.name, args) if ":" in self.name else builtin(self.name, **args)

    @property
    def title(self) -> str:
        return self.label or self.strategy().name


class ValuationConfig(Section):
    budget: int = Field(default=1024, ge=2, le=65_536)
    method: Literal["regression", "permutation", "gtg"] = "regression"
    rule: Annotated[list[Literal["own", "neutral", "retrain"]], _OneOrMany, _Some] = ["own"]
    measures: Annotated[list[str], _OneOrMany] | None = None

    @field_validator("measures")
    @classmethod
    def _known_measures(cls, given: list[str] | None) -> list[str] | None:
        names = [name if ":" in name else name.lower() for name in given or ()]
        for name in (name for name in names if ":" not in name and name != "cosine"):
            raise unknown("measure", name, ("cosine", "my_module:function"))
        return sorted(set(names)) or None

    @model_validator(mode="after")
    def _something_to_measure(self) -> Self:
        if self.measures and self.rule == ["retrain"]:
            raise InputError("measures score the rounds of one federation; add the rule own")
        return self


class ReportConfig(Section):
    """What the report and exported tables use where no option is given."""

    utility: Annotated[str, BeforeValidator(metric_name)] | None = None
    empty: Annotated[str, _Lower] | None = None
    round_scale: Annotated[str, _Lower] | None = None
    weights: Annotated[str, _Lower] | None = None
    negatives: Annotated[str, _Lower] | None = None
    concept: Annotated[str, _Lower] | None = None
    halting_round: int | None = None

    @model_validator(mode="after")
    def _valid(self) -> Self:
        Conventions.parse(without_code(self.model_dump()))
        return self


class HorizontalConfig(SweepConfig):
    datasets: Annotated[dict[Name, DatasetConfig], _Some]
    alphas: Annotated[list[Annotated[float, Field(gt=0, le=1e9)]], _OneOrMany, _Some] | None = None
    seeds: Seeds
    local_epochs: (
        Annotated[list[Annotated[int, Field(ge=1, le=1000)]], _OneOrMany, _Some] | None
    ) = None
    strategies: Annotated[list[Annotated[StrategyConfig, _named("name")]], _OneOrMany, _Some]
    replicates: int = Field(default=1, ge=1, le=100)
    vary_model: bool | None = None
    """Whether each replicate has its own initial model. By default those of named clients do."""
    paired: bool = True
    participation: Annotated[int | float, Field(gt=0, le=MAX_CLIENTS)] | None = None
    splits: Annotated[list[Annotated[SplitConfig, _named("kind")]], _OneOrMany, _Some] = [
        SplitConfig(kind="size")
    ]
    scenarios: Annotated[list[Annotated[ScenarioConfig, _named("kind")]], _OneOrMany, _Some] = [
        ScenarioConfig(kind=CLEAN)
    ]
    training: TrainingConfig = _DEFAULT_TRAINING
    valuation: ValuationConfig = ValuationConfig()
    metrics: (
        Annotated[list[Annotated[str, BeforeValidator(metric_name)]], _OneOrMany, _Some] | None
    ) = None
    grid: Annotated[dict[str, Annotated[list[Any], _OneOrMany, _Some]], _Dotted] | None = None
    report: ReportConfig | None = None
    modules: str | None = None
    tune: TuneConfig | None = None

    @field_validator("training")
    @classmethod
    def _complete(cls, training: TrainingConfig) -> TrainingConfig:
        return training.over(_DEFAULT_TRAINING)

    def training_for(self, strategy: StrategyConfig) -> TrainingConfig:
        return strategy.training.over(self.training) if strategy.training else self.training

    @property
    def epochs(self) -> list[int]:
        """The values of ``local_epochs``, which ``training.local_steps`` makes needless."""
        return self.local_epochs or [1]

    @property
    def paid_metric(self) -> str:
        return self.metrics[0] if self.metrics else "accuracy"

    @property
    def stored_metrics(self) -> tuple[str, ...]:
        return stored_metrics(self.metrics or ())

    @property
    def regression(self) -> bool:
        return is_regression(self.metrics or ())

    def taking_part(self, clients: int) -> int | None:
        """How many of so many clients train in a round. None if all do."""
        if (given := self.participation) is None:
            return None
        if isinstance(given, float) and given <= 1:
            count = max(1, math.floor(given * clients + 0.5))
        elif given % 1 or given > clients:
            raise InputError(
                f"participation is a fraction up to 1.0, or a count of its {clients} clients, "
                f"not {given}"
            )
        else:
            count = int(given)
        return count if count < clients else None

    def valuations(self, clients: int) -> list[ValuationSettings]:
        method, budget, paid = self.valuation.method, self.valuation.budget, self.paid_metric
        # GTG's tolerance suits a score from 0 to 1.
        guide = paid if method == "gtg" and paid != "accuracy" and is_fraction(paid) else None
        found = []
        for rule in self.valuation.rule:
            players = clients if rule == "retrain" else self.taking_part(clients) or clients
            sampled = ValuationSettings(method, budget, rule, guide)
            found.append(ValuationSettings(rule=rule) if 2**players <= budget else sampled)
        return found

    @field_validator("grid")
    @classmethod
    def _settings_of_runs(cls, grid: dict[str, list[Any]] | None) -> Any:
        for key in grid or {}:
            if key in {axis.key for axis in AXES}:
                raise InputError(f"{key} is an axis already, so give its values outside the grid")
            if not is_setting(key):
                raise InputError(
                    f"{key} is no setting of a run; an axis is {', '.join(GRID_KEYS)}, or a "
                    f"key within {', '.join(GRID_SECTIONS)}, such as training.lr"
                )
        if (count := math.prod(map(len, (grid or {}).values()))) > MAX_POINTS:
            raise InputError(f"it has {count:,} combinations; the limit is {MAX_POINTS:,}")
        return grid

    def _axis_values(self, key: str) -> list[Any]:
        """What tells an axis's values apart."""
        given = attrgetter(key)(self) or [None]
        values = range(given) if isinstance(given, int) else given
        return [value.title if isinstance(value, Section) else value for value in values]  # type: ignore[attr-defined]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not all(dataset.named or dataset.loader for dataset in self.datasets.values()):
            self.check_dealing()
        self._check_local_work()
        axes = {axis.key: self._axis_values(axis.key) for axis in AXES if axis.key}
        for key, values in (self.grid or {}).items():
            axes[f"grid.{key}"] = [repr(v) if isinstance(v, dict | list) else v for v in values]
        check_axes(axes)
        stored, utility = self.stored_metrics, self.report and self.report.utility
        if utility not in (None, *stored):
            raise InputError(f"report.utility is {utility}, so add that to metrics")
        if self.report:
            Conventions.parse(self.report.model_dump(), self.paid_metric)
        weights = (self.training_for(entry).class_weights for entry in self.strategies)
        if self.regression and any(given not in (None, "none") for given in weights):
            raise InputError("the metrics score amounts, which have no class_weights")
        for name, dataset in self.datasets.items():
            with about(f"datasets.{name}"):
                self._check_dataset(name, dataset)
        return self

    def check_dealing(self) -> None:
        if self.alphas is None:
            raise InputError("the key 'alphas' is required, to deal a dataset to its clients")

    def _check_local_work(self) -> None:
        counted = self.training.local_steps or "training.local_steps" in (self.grid or {})
        if self.local_epochs is None and not counted:
            raise InputError("the key 'local_epochs' is required, or else training.local_steps")
        if self.training.local_steps and len(self.epochs) > 1:
            raise InputError("training.local_steps takes the place of local_epochs; give only one")
        if self.local_epochs is None and any(d.total_epochs for d in self.datasets.values()):
            raise InputError("without local_epochs, give each dataset rounds, not total_epochs")

    def _check_dataset(self, name: str, dataset: DatasetConfig) -> None:
        if not (dataset.path or dataset.loader or dataset.named):
            if name not in BUILTINS:
                raise InputError(
                    f"{unknown('dataset', name, BUILTINS)}; or give it a path or a loader"
                )
            if self.regression:
                raise InputError("its labels are classes, but the metrics score amounts")
        if dataset.positive and self.regression:
            raise InputError("the metrics score amounts, which have no positive class")
        for epochs in self.epochs:
            if dataset.total_epochs and dataset.total_epochs % epochs:
                raise InputError(
                    f"total_epochs {dataset.total_epochs} is not divisible by local_epochs {epochs}"
                )
        if not dataset.by:
            self.check_clients(dataset, dataset.names)

    def check_clients(self, dataset: DatasetConfig, names: Sequence[str]) -> None:
        """What depends on who a dataset's clients are, which may be known only from its file."""
        rounds = dataset.rounds_at(min(self.epochs))
        for valuation in self.valuations(len(names)):
            retrains = valuation.rule == "retrain"
            players = len(names) if retrains else self.taking_part(len(names)) or len(names)
            self._check_games(valuation, players, len(names))
            coalitions = valuation.budget or 2**players
            if rounds > MAX_ROUNDS or rounds * coalitions > MAX_UTILITIES:
                raise InputError(
                    f"a run has {rounds:,} rounds of {coalitions:,} coalitions; the limits are "
                    f"{MAX_ROUNDS:,} rounds and {MAX_UTILITIES:,} coalitions in all"
                )
        for split in () if dataset.named else self.splits:
            if split.sizes and len(split.sizes) != len(names):
                raise InputError(f"it has {len(names)} clients, but a split is {split.title}")
        check_axes({"scenarios": [scenario.scenario(names) for scenario in self.scenarios]})

    def _check_games(self, valuation: ValuationSettings, players: int, clients: int) -> None:
        concept = CONCEPTS[chosen := (self.report and self.report.concept) or "shapley"]
        if valuation.budget:
            from fedsweep.games.estimators import check_budget

            check_budget(valuation.method, players, valuation.budget)
            if not concept.estimated:
                raise InputError(f"its games are sampled, so report.concept cannot be {chosen}")
            if valuation.rule == "retrain" and valuation.method == "gtg":
                raise InputError("gtg looks at scores as it draws, so it cannot sample retraining")
        if players < clients and not concept.by_round:
            raise InputError(f"the {chosen} needs all clients in every round")
        if clients > (concept.most_clients or MAX_CLIENTS):
            raise InputError(f"the {chosen} is limited to {concept.most_clients} clients")
