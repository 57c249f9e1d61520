"""The horizontal study's config. docs/configuration.md describes every key."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from fedsweep.analysis.conventions import MAX_PRENUCLEOLUS, Conventions
from fedsweep.data.builtin import BUILTINS
from fedsweep.data.partition import Scenario, Split
from fedsweep.errors import InputError, unknown
from fedsweep.federation.catalogue import builtin
from fedsweep.federation.settings import Strategy
from fedsweep.seeds import digest
from fedsweep.sweep.search import TuneConfig
from fedsweep.sweep.study import MAX_RUNS, Name, Seeds, SweepConfig
from fedsweep.sweep.tables import TableOptions
from fedsweep.yamlfile import Section

MAX_CLIENTS = 200
MAX_ROUNDS = 100_000
MAX_UTILITIES = 5_000_000
"""Coalitions that one run may store, over all its rounds."""

_OneOrMany = BeforeValidator(lambda given: given if isinstance(given, list) else [given])
_Lower = BeforeValidator(lambda given: given.lower() if isinstance(given, str) else given)
_Some = Field(min_length=1)


def _named(key: str) -> Any:
    """Let an entry with nothing but its ``key`` be written as a bare word."""
    return BeforeValidator(lambda given: {key: given} if isinstance(given, str) else given)


class DatasetConfig(Section):
    clients: int = Field(ge=2)
    rounds: int | None = Field(default=None, ge=1)
    total_epochs: int | None = Field(default=None, ge=1)
    path: str | None = Field(default=None, min_length=1)
    label: Name | None = None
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
    optimizer: Annotated[Literal["adam", "sgd"], _Lower] | None = None
    lr: float | None = Field(default=None, gt=0)
    momentum: float | None = Field(default=None, ge=0, lt=1)
    batch_size: int | None = Field(default=None, ge=1, le=8192)
    precision: Annotated[Literal["float32", "tf32", "bf16"], _Lower] | None = None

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
    method: Annotated[Literal["regression", "permutation", "gtg"], _Lower] = "regression"
    rule: Annotated[list[Literal["own", "neutral"]], _OneOrMany, _Some] = ["own"]


class ReportConfig(Section):
    """What the report and exported tables use where no option is given."""

    utility: Annotated[str, _Lower] | None = None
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
    report: ReportConfig | None = None
    modules: str | None = None
    tune: TuneConfig | None = None

    @field_validator("training")
    @classmethod
    def _complete(cls, training: TrainingConfig) -> TrainingConfig:
        return training.over(_DEFAULT_TRAINING)

    def training_for(self, strategy: StrategyConfig) -> TrainingConfig:
        return strategy.training.over(self.training) if strategy.training else self.training

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        axes: dict[str, list[Any]] = {
            "datasets": list(self.datasets),
            "alphas": self.alphas,
            "seeds": self.seeds,
            "local_epochs": self.local_epochs,
            "strategies": [strategy.title for strategy in self.strategies],
            "splits": [split.title for split in self.splits],
            "scenarios": [scenario.scenario() for scenario in self.scenarios],
            "valuation.rule": self.valuation.rule,
        }
        runs = self.replicates * math.prod(map(len, axes.values()))
        if runs > MAX_RUNS:
            raise InputError(f"the grid has {runs:,} runs; the limit is {MAX_RUNS:,}")
        for key, values in axes.items():
            if (twice := _repeated(values)) is not None:
                hint = "; give each a label of its own" if key == "strategies" else ""
                raise InputError(f"{key} lists {twice!r} twice{hint}")
        for name, dataset in self.datasets.items():
            try:
                self._check_dataset(name, dataset)
            except InputError as error:
                raise InputError(f"datasets.{name}: {error}") from None
        return self

    def _check_dataset(self, name: str, dataset: DatasetConfig) -> None:
        if dataset.path is None and name not in BUILTINS:
            raise InputError(f"{unknown('dataset', name, BUILTINS)}; or give it a path")
        coalitions = min(2**dataset.clients, self.valuation.budget)
        if coalitions < 2**dataset.clients:
            from fedsweep.games.estimators import check_budget

            check_budget(self.valuation.method, dataset.clients, self.valuation.budget)
        concept = self.report and self.report.concept
        if concept not in (None, "shapley") and coalitions < 2**dataset.clients:
            raise InputError(f"its games are sampled, so report.concept cannot be {concept}")
        if concept == "prenucleolus" and dataset.clients > MAX_PRENUCLEOLUS:
            raise InputError(f"the prenucleolus is limited to {MAX_PRENUCLEOLUS} clients")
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


def _repeated(values: Iterable[Hashable]) -> Hashable | None:
    return next((value for value, count in Counter(values).items() if count > 1), None)
