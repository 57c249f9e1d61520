"""The horizontal study's config. docs/configuration.md describes every key."""

import math
from operator import attrgetter
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from fedsweep.analysis.conventions import Conventions
from fedsweep.data.builtin import BUILTINS
from fedsweep.data.partition import Scenario, Split
from fedsweep.errors import InputError, about, unknown
from fedsweep.federation.catalogue import builtin
from fedsweep.federation.settings import Strategy, Training, Valuation
from fedsweep.games.concepts import CONCEPTS
from fedsweep.metrics import is_fraction, metric_name, score_amounts, stored_metrics
from fedsweep.results.axes import AXES, GRID_SECTIONS, is_setting
from fedsweep.runner.study import Name, Seeds, SweepConfig, check_axes
from fedsweep.seeds import digest
from fedsweep.studies.horizontal.search import TuneConfig
from fedsweep.studies.horizontal.tables import TableOptions
from fedsweep.yamlfile import Section, listed

MAX_CLIENTS = 200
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


class DatasetConfig(Section):
    clients: int = Field(ge=2)
    rounds: int | None = Field(default=None, ge=1)
    total_epochs: int | None = Field(default=None, ge=1)
    path: str | None = Field(default=None, min_length=1)
    label: Name | None = None
    positive: Name | bool | None = None
    ignore: Annotated[list[Name], _OneOrMany] | None = None
    table: TableOptions | None = None
    image_size: int | None = Field(default=None, ge=4, le=1024)
    train_size: int | None = Field(default=None, ge=1)
    test_size: int | None = Field(default=None, ge=1)
    augment: bool | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.clients > MAX_CLIENTS:
            raise InputError(f"clients is {self.clients:,}; the limit is {MAX_CLIENTS}")
        if (self.rounds is None) == (self.total_epochs is None):
            raise InputError("give either rounds or total_epochs, and not both")
        if (self.label or self.ignore or self.table) and not (self.path and self.label):
            raise InputError("a table needs both its path and its label column")
        if self.image_size and (self.label or not self.path):
            raise InputError("image_size applies only to a folder of image files")
        return self

    def rounds_at(self, local_epochs: int) -> int:
        return self.rounds or (self.total_epochs or 0) // local_epochs


class TrainingConfig(Section):
    """Keys left out of a strategy's own ``training`` come from the sweep's."""

    model: str | None = None
    optimizer: Literal["adam", "adamw", "sgd"] | None = None
    lr: float | None = Field(default=None, gt=0)
    momentum: float | None = Field(default=None, ge=0, lt=1)
    batch_size: int | None = Field(default=None, ge=1, le=8192)
    precision: Literal["float32", "tf32", "bf16"] | None = None
    weight_decay: float | None = Field(default=None, ge=0)
    class_weights: Annotated[str, _Lower] | dict[Name, float] | None = None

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
    def _known_model(cls, model: str | None) -> str | None:
        if model is None or ":" in model:
            return model
        if model.lower() not in ("auto", "lenet", "mlp"):
            raise unknown("model", model, ("auto", "lenet", "mlp", "my_module:factory"))
        return model.lower()

    def over(self, base: "TrainingConfig") -> "TrainingConfig":
        return base.model_copy(update=self.model_dump(exclude_none=True))

    def training(self) -> Training:
        """Without what makes no difference. Weights by name still need the dataset's classes."""
        weights, decay = self.class_weights, self.weight_decay
        if isinstance(weights, dict):
            weights = tuple(sorted(weights.items()))  # type: ignore[assignment]
        if decay is None and self.optimizer == "adamw":
            decay = 0.01
        settled: dict[str, Any] = {
            "momentum": self.momentum if self.optimizer == "sgd" else None,
            "weight_decay": decay or None,
            "class_weights": None if weights == "none" else weights,
        }
        return Training(**self.model_dump() | settled)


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
    rule: Annotated[list[Literal["own", "neutral"]], _OneOrMany, _Some] = ["own"]


class ReportConfig(Section):
    """What the report and exported tables use where no option is given."""

    utility: Annotated[str, BeforeValidator(metric_name)] | None = None
    empty: Annotated[str, _Lower] | None = None
    weights: Annotated[str, _Lower] | None = None
    negatives: Annotated[str, _Lower] | None = None
    concept: Annotated[str, _Lower] | None = None
    halting_round: int | None = None

    @model_validator(mode="after")
    def _valid(self) -> Self:
        Conventions.parse(self.model_dump())
        return self


class SplitConfig(Section):
    kind: Literal["size", "label", "explicit"] = "explicit"
    sizes: list[Annotated[float, Field(gt=0)]] | None = None

    @model_validator(mode="after")
    def _sizes_if_explicit(self) -> Self:
        if (self.kind == "explicit") != bool(self.sizes):
            raise InputError("a split is `size`, `label` or {sizes: [one number per client]}")
        return self

    def split(self) -> Split:
        return Split(self.kind, tuple(self.sizes or ()))

    @property
    def title(self) -> str:
        return f"sizes {':'.join(f'{size:g}' for size in self.sizes)}" if self.sizes else self.kind


class ScenarioConfig(Section):
    kind: Literal["clean", "label_noise", "free_rider", "duplicate"]
    client: int | None = Field(default=None, ge=0)
    rate: float | None = Field(default=None, gt=0, le=1)
    of: int | None = Field(default=None, ge=0)

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        for key, kinds in (
            ("client", ("label_noise", "free_rider", "duplicate")),
            ("rate", ("label_noise",)),
            ("of", ("duplicate",)),
        ):
            if getattr(self, key) is not None and self.kind not in kinds:
                raise InputError(f"{key} does not apply to {self.kind}")
        if self.of is not None and self.of == (self.client or 0):
            raise InputError("a client cannot be a duplicate of itself")
        return self

    def scenario(self) -> Scenario:
        if self.kind == "clean":
            return Scenario()
        client = self.client or 0
        rate = (self.rate or 0.5) if self.kind == "label_noise" else None
        of = (
            (int(client == 0) if self.of is None else self.of) if self.kind == "duplicate" else None
        )
        return Scenario(self.kind, client, rate, of)

    @property
    def title(self) -> str:
        given = self.model_dump(exclude_none=True, exclude={"kind"})
        return " ".join([self.kind, *(f"{key}={value:g}" for key, value in given.items())])


class HorizontalConfig(SweepConfig):
    datasets: Annotated[dict[Name, DatasetConfig], _Some]
    alphas: Annotated[list[Annotated[float, Field(gt=0, le=1e9)]], _OneOrMany, _Some]
    seeds: Seeds
    local_epochs: Annotated[list[Annotated[int, Field(ge=1, le=1000)]], _OneOrMany, _Some]
    strategies: Annotated[list[Annotated[StrategyConfig, _named("name")]], _OneOrMany, _Some]
    replicates: int = Field(default=1, ge=1, le=100)
    paired: bool = True
    splits: Annotated[list[Annotated[SplitConfig, _named("kind")]], _OneOrMany, _Some] = [
        SplitConfig(kind="size")
    ]
    scenarios: Annotated[list[Annotated[ScenarioConfig, _named("kind")]], _OneOrMany, _Some] = [
        ScenarioConfig(kind="clean")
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
    def paid_metric(self) -> str:
        return self.metrics[0] if self.metrics else "accuracy"

    @property
    def stored_metrics(self) -> tuple[str, ...]:
        return stored_metrics(self.metrics or ())

    @property
    def amounts(self) -> bool:
        return score_amounts(self.metrics or ())

    def valuations(self, dataset: DatasetConfig) -> list[Valuation]:
        method, budget, paid = self.valuation.method, self.valuation.budget, self.paid_metric
        if 2**dataset.clients <= budget:
            return [Valuation(rule=rule) for rule in self.valuation.rule]
        # GTG's tolerance suits a score from 0 to 1.
        guided = method == "gtg" and paid != "accuracy" and is_fraction(paid)
        guide = paid if guided else None
        return [Valuation(method, budget, rule, guide) for rule in self.valuation.rule]

    @field_validator("grid")
    @classmethod
    def _settings_of_runs(cls, grid: dict[str, list[Any]] | None) -> Any:
        for key in grid or {}:
            if key in {axis.key for axis in AXES}:
                raise InputError(f"{key} is an axis already, so give its values outside the grid")
            if not is_setting(key):
                raise InputError(
                    f"{key} is no setting of a run; an axis is paired, or a key within "
                    f"{', '.join(GRID_SECTIONS)}, such as training.lr"
                )
        if (count := math.prod(map(len, (grid or {}).values()))) > MAX_POINTS:
            raise InputError(f"it has {count:,} combinations; the limit is {MAX_POINTS:,}")
        return grid

    def _axis_values(self, key: str) -> list[Any]:
        """What tells an axis's values apart."""
        given = attrgetter(key)(self)
        if key == "scenarios":
            return [scenario.scenario() for scenario in given]
        values = range(given) if isinstance(given, int) else given
        return [value.title if isinstance(value, Section) else value for value in values]  # type: ignore[attr-defined]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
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
        if self.amounts and any(given not in (None, "none") for given in weights):
            raise InputError("the metrics score amounts, which have no class_weights")
        for name, dataset in self.datasets.items():
            with about(f"datasets.{name}"):
                self._check_dataset(name, dataset)
        return self

    def _check_dataset(self, name: str, dataset: DatasetConfig) -> None:
        if dataset.path is None and name not in BUILTINS:
            raise InputError(f"{unknown('dataset', name, BUILTINS)}; or give it a path")
        if dataset.path is None and self.amounts:
            raise InputError("its labels are classes, but the metrics score amounts")
        coalitions = min(2**dataset.clients, self.valuation.budget)
        if coalitions < 2**dataset.clients:
            from fedsweep.games.estimators import check_budget

            check_budget(self.valuation.method, dataset.clients, self.valuation.budget)
        concept = CONCEPTS[chosen := (self.report and self.report.concept) or "shapley"]
        if not concept.estimated and coalitions < 2**dataset.clients:
            raise InputError(f"its games are sampled, so report.concept cannot be {chosen}")
        if dataset.clients > (concept.most_clients or MAX_CLIENTS):
            raise InputError(f"the {chosen} is limited to {concept.most_clients} clients")
        for epochs in self.local_epochs:
            if dataset.total_epochs and dataset.total_epochs % epochs:
                raise InputError(
                    f"total_epochs {dataset.total_epochs} is not divisible by local_epochs {epochs}"
                )
            rounds = dataset.rounds_at(epochs)
            if rounds > MAX_ROUNDS or rounds * coalitions > MAX_UTILITIES:
                raise InputError(
                    f"a run has {rounds:,} rounds of {coalitions:,} coalitions; the limits are "
                    f"{MAX_ROUNDS:,} rounds and {MAX_UTILITIES:,} coalitions in all"
                )
        for split in self.splits:
            if split.sizes and len(split.sizes) != dataset.clients:
                raise InputError(f"it has {dataset.clients} clients, but a split is {split.title}")
        for scenario in self.scenarios:
            if max(scenario.client or 0, scenario.of or 0) >= dataset.clients:
                raise InputError(
                    f"its clients are 0 to {dataset.clients - 1}, but not so in {scenario.title!r}"
                )
