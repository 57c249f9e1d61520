"""Parses and checks a horizontal sweep's config. docs/reference/config.md describes every key."""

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
from fedsweep.data.scenarios import CLEAN
from fedsweep.errors import InputError, errors_about, unknown_name_error
from fedsweep.federation.catalogue import builtin
from fedsweep.federation.settings import Strategy, Training, ValuationSettings
from fedsweep.games.concepts import CONCEPTS
from fedsweep.games.direction import DIRECTION, FIRST_LEFT_OUT
from fedsweep.metrics import is_fraction, is_regression, metric_name, stored_metrics
from fedsweep.results.axes import AXES, GRID_KEYS, GRID_SECTIONS, is_grid_key
from fedsweep.runner.study import Seeds, SweepConfig, check_axes
from fedsweep.seeds import digest
from fedsweep.sweep.dataset_config import DatasetConfig, ScenarioConfig, SplitConfig
from fedsweep.sweep.search_config import TuneConfig
from fedsweep.sweep.usercode import UserFunction
from fedsweep.sweep.valuation.conventions import refuse_custom_concept
from fedsweep.sweep.valuation.report_settings import ReportSettings
from fedsweep.training.builtin_models import MODELS
from fedsweep.yamlfile import Name, Section, as_list

MAX_ROUNDS = 100_000
MAX_POINTS = 1000
"""The most combinations that the values in ``grid`` may have."""
MAX_UTILITIES = 5_000_000
"""The most coalitions that one run may store, over all its rounds."""

_OneOrMany = BeforeValidator(as_list)
_LowerCase = BeforeValidator(lambda given: given.lower() if isinstance(given, str) else given)
_NotEmpty = Field(min_length=1)
_Word = Annotated[str, _LowerCase]
_RuleName = Literal["own", "neutral", "direction", "retrain", "none"]


def _flatten_keys(given: Any, prefix: str = "") -> Any:
    """Turn nested dicts into one dict with dotted keys, as ``{a: {b: 1}}`` into ``{"a.b": 1}``."""
    if not isinstance(given, dict):
        return {prefix[:-1]: given} if prefix else given
    flat = {}
    for key, value in given.items():
        flat.update(_flatten_keys(value, f"{prefix}{key}."))
    return flat


_Dotted = BeforeValidator(_flatten_keys)


def _bare_word_is(key: str) -> Any:
    """Return a Pydantic validator that turns a plain string into ``{key: the string}``.

    It lets a config give one word in place of a whole section. Other values pass unchanged.
    """
    return BeforeValidator(lambda given: {key: given} if isinstance(given, str) else given)


class ScheduleConfig(Section):
    """How the clients' learning rate changes from round to round."""

    kind: Literal["constant", "exponential", "step", "cosine"]
    """How the learning rate changes over the rounds."""
    rate: float | None = Field(default=None, gt=0, le=1)
    """The factor by which an exponential or a step schedule lowers the rate."""
    every: int | None = Field(default=None, ge=1)
    """The rounds between two steps of a step schedule."""

    @model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        """Refuse a schedule that lacks a key that its kind needs, or has one too many."""
        needs_rate = self.kind in ("exponential", "step")
        needs_every = self.kind == "step"
        if bool(self.rate) != needs_rate or bool(self.every) != needs_every:
            raise InputError(
                "a schedule is `constant`, `cosine`, {kind: exponential, rate: R} or "
                "{kind: step, rate: R, every: ROUNDS}"
            )
        return self


class TrainingConfig(Section):
    """A ``training`` section, which says how clients train.

    Keys that a strategy's own section leaves out come from the sweep's.
    """

    model: str | dict[str, Any] | None = None
    """A built-in model, or your own as MODULE:FACTORY."""
    norm: Annotated[Literal["batch", "group"], _LowerCase] | None = None
    """The normalisation layers of a ResNet or of cnn. Default: batch for ResNets, none for cnn."""
    files: Annotated[list[Annotated[str, _NotEmpty]], _OneOrMany] | None = None
    """Files that your own model reads, to be sent to the workers."""
    optimizer: Literal["adam", "adamw", "sgd"] | None = None
    """The clients' optimiser, which starts afresh in each round."""
    lr: float | None = Field(default=None, gt=0)
    """The clients' learning rate."""
    momentum: float | None = Field(default=None, ge=0, lt=1)
    """The momentum of sgd."""
    batch_size: int | None = Field(default=None, ge=1, le=8192)
    """The examples in one training step."""
    precision: Literal["float32", "tf32", "bf16"] | None = None
    """The arithmetic of training and scoring."""
    weight_decay: float | None = Field(default=None, ge=0)
    """As in PyTorch's optimiser. Default: 0, or 0.01 for adamw."""
    class_weights: Annotated[str, _LowerCase] | dict[Name, float] | None = None
    """The weights of the classes in the loss: none, balanced, or a weight by name."""
    schedule: Annotated[ScheduleConfig, _bare_word_is("kind")] | None = None
    """How the learning rate changes over the rounds. Default: constant."""
    local_steps: int | None = Field(default=None, ge=1, le=1_000_000)
    """The steps that every client takes in a round, in place of local_epochs."""

    @field_validator("class_weights")
    @classmethod
    def _check_class_weights(cls, given: Any) -> Any:
        """Refuse class weights other than ``none``, ``balanced`` or positive numbers by class."""
        if isinstance(given, str) and given not in ("none", "balanced"):
            raise unknown_name_error(
                "class_weights", given, ("none", "balanced", "{CLASS: weight}")
            )
        if isinstance(given, dict) and min(given.values(), default=0) <= 0:
            raise InputError("give each class a weight above 0")
        return given

    @field_validator("model")
    @classmethod
    def _check_model(cls, model: Any) -> Any:
        """Return a user's factory as it is given, or a built-in model's name in lower case."""
        if model is None:
            return None
        call = UserFunction.of(model)
        if ":" in call.name:
            return model
        if call.name.lower() not in ("auto", *MODELS):
            raise unknown_name_error("model", call.name, ("auto", *MODELS, "my_module:factory"))
        if call.args:
            raise InputError(f"{call.name} takes no arguments; a factory of your own can")
        return call.name.lower()

    def over(self, base: "TrainingConfig") -> "TrainingConfig":
        """Return ``base``, with the keys that this section sets in place of its own."""
        return base.model_copy(update={key: value for key, value in self if value is not None})

    def training(self) -> Training:
        """Return these settings as a ``Training``, leaving out those that make no difference.

        Class weights given by name stay pairs of name and weight, since numbering the classes needs
        the dataset.
        """
        weights: Any = self.class_weights
        if isinstance(weights, dict):
            weights = tuple(sorted(weights.items()))
        decay = self.weight_decay
        if decay is None and self.optimizer == "adamw":
            decay = 0.01
        model = UserFunction.of(self.model or "auto")
        settings = self.model_dump(exclude={"files", "schedule", "norm"})
        settings.update(
            model=model.name,
            model_args=model.args or self._norm_args(model.name),
            momentum=self.momentum if self.optimizer == "sgd" else None,
            weight_decay=decay or None,
            class_weights=None if weights == "none" else weights,
        )
        schedule = self.schedule
        if schedule and schedule.kind != "constant" and schedule.rate != 1:
            settings.update(
                schedule=schedule.kind, schedule_rate=schedule.rate, schedule_every=schedule.every
            )
        return Training(**settings)

    def _norm_args(self, model: str) -> dict[str, str] | None:
        """Return the argument that gives a built-in model its ``norm``, unless that is its own."""
        entry = MODELS.get(model)
        return (
            {"norm": self.norm} if self.norm and entry and self.norm != entry.default_norm else None
        )

    def check_norm(self) -> None:
        """Refuse a ``norm`` for a model that has no choice of normalisation layers."""
        model = UserFunction.of(self.model or "auto").name
        with_choice = [name for name, entry in MODELS.items() if entry.takes_norm]
        if self.norm and model not in with_choice:
            raise InputError(
                f"training.norm applies to {', '.join(with_choice)}, and not to {model}"
            )


_DEFAULT_TRAINING = TrainingConfig(
    model="auto", optimizer="adam", lr=0.001, momentum=0.9, batch_size=64, precision="float32"
)


class StrategyConfig(Section):
    """One entry of ``strategies``. Any further keys are the strategy's own arguments."""

    model_config = ConfigDict(extra="allow")

    name: str
    """A built-in strategy, or a Flower strategy as MODULE:CLASS. Further keys are its arguments."""
    label: Name | None = None
    """The strategy's name in reports. Default: its name."""
    training: TrainingConfig | None = None
    """Keys of training that differ for this strategy."""

    @model_validator(mode="after")
    def _check_arguments(self) -> Self:
        """Refuse an unknown strategy, and arguments that cannot be hashed into a run's id."""
        try:
            digest(vars(self.strategy()))
        except TypeError as error:
            raise InputError(f"arguments must be numbers, text, lists or keys: {error}") from error
        return self

    def strategy(self) -> Strategy:
        """Return the strategy. A built-in one has its arguments checked and its defaults added."""
        args = dict(self.model_extra or {})
        return Strategy(self.name, args) if ":" in self.name else builtin(self.name, **args)

    @property
    def title(self) -> str:
        """The strategy's label, or its name if it has no label."""
        return self.label or self.strategy().name


class ValuationConfig(Section):
    """The ``valuation`` section: which coalitions are scored, and how their models are built."""

    budget: int = Field(default=1024, ge=2, le=65_536)
    """The most coalitions to score in a round. If there are more, they are sampled."""
    method: Literal["regression", "permutation", "gtg"] = "regression"
    """The estimator that samples coalitions."""
    rule: Annotated[list[_RuleName], _OneOrMany, _NotEmpty] = ["own"]
    """How clients are valued. The rule none only trains."""
    measures: Annotated[list[str], _OneOrMany] | None = None
    """Further scores of the clients' updates: cosine, or MODULE:FUNCTION."""

    @field_validator("measures")
    @classmethod
    def _check_measures(cls, given: list[str] | None) -> list[str] | None:
        """Return the names of a config's extra contribution measures, sorted and without repeats.

        Each must be "cosine", in any letter case, or a user's "module:function", and any other
        raises an error. The result is None if there are none.
        """
        names = [name if ":" in name else name.lower() for name in given or ()]
        unrecognised = [name for name in names if ":" not in name and name != "cosine"]
        if unrecognised:
            raise unknown_name_error("measure", unrecognised[0], ("cosine", "my_module:function"))
        return sorted(set(names)) or None

    @model_validator(mode="after")
    def _check_measures_have_rounds(self) -> Self:
        """Refuse per-round contribution measures, such as cosine, if the only rule is "retrain".

        That rule trains a separate model for each coalition, so it has no single federation whose
        rounds could be measured.
        """
        if self.measures and self.rule == ["retrain"]:
            raise InputError("measures score the rounds of one federation; add the rule own")
        return self


class ReportConfig(Section):
    """The ``report`` section: what the report and exported tables use where no option is given."""

    utility: Annotated[str, BeforeValidator(metric_name)] | None = None
    """The stored metric to value by. Default: the first of metrics."""
    empty: Annotated[str, _LowerCase] | None = None
    """The empty coalition's utility: previous (the default), zero, chance or omit."""
    round_scale: Annotated[str, _LowerCase] | None = None
    """Whether each round's values are rescaled: none (the default) or unit."""
    weights: Annotated[str, _LowerCase] | None = None
    """The weights of the rounds: linear (the default) or uniform."""
    negatives: Annotated[str, _LowerCase] | None = None
    """What becomes of negative totals: clip (the default) or raw."""
    concept: _Word | Annotated[list[_Word], _NotEmpty] | None = None
    """The solution concepts to compare. Default: shapley."""
    halting_round: int | None = None
    """The last round that counts. Default: each strategy's best."""
    estimator_budget: Annotated[list[int], _OneOrMany] | None = None
    """Numbers of coalitions with which to try each estimator on the exact games."""

    @model_validator(mode="after")
    def _check_conventions(self) -> Self:
        """Refuse unknown conventions, without importing any code that they name.

        The conventions are the choices that turn coalitions' scores into shares, such as the
        metric, the rounds' weights and the solution concept.
        """
        self.check_conventions("accuracy")
        return self

    def check_conventions(self, metric: str) -> None:
        """Refuse conventions that are unknown or conflict, given the sweep's default metric."""
        ReportSettings.parse(refuse_custom_concept(self.model_dump()), {}, metric)


class HorizontalConfig(SweepConfig):
    """The whole config of a sweep of horizontal federations."""

    datasets: Annotated[dict[Name, DatasetConfig], _NotEmpty]
    """The datasets, by name."""
    alphas: Annotated[list[Annotated[float, Field(gt=0, le=1e9)]], _OneOrMany, _NotEmpty] | None = (
        None
    )
    """The Dirichlet concentrations by which data are partitioned. Lower is more unequal."""
    seeds: Seeds
    """A count, or a list. Each seed gives another partition and initial model."""
    local_epochs: (
        Annotated[list[Annotated[int, Field(ge=1, le=1000)]], _OneOrMany, _NotEmpty] | None
    ) = None
    """The passes of each client over its examples in a round."""
    strategies: Annotated[
        list[Annotated[StrategyConfig, _bare_word_is("name")]], _OneOrMany, _NotEmpty
    ]
    """The aggregation strategies, each a name or a section."""
    replicates: int = Field(default=1, ge=1, le=100)
    """The runs on one partition, in different batch orders. Two or more measure the noise."""
    vary_model: bool | None = None
    """Whether each replicate has its own initial model. By default those of named clients do."""
    paired: bool = True
    """Whether strategies share their batch orders and augmentation."""
    participation: Annotated[int | float, Field(gt=0, le=MAX_CLIENTS)] | None = None
    """The clients in a round, as a fraction (0.3, 1.0) or a count (5, 1). Default: all."""
    splits: Annotated[
        list[Annotated[SplitConfig, _bare_word_is("kind")]], _OneOrMany, _NotEmpty
    ] = [SplitConfig(kind="size")]
    """The ways of partitioning the examples among the clients."""
    scenarios: Annotated[
        list[Annotated[ScenarioConfig, _bare_word_is("kind")]], _OneOrMany, _NotEmpty
    ] = [ScenarioConfig(kind=CLEAN)]
    """The ways of corrupting clients on purpose."""
    training: TrainingConfig = _DEFAULT_TRAINING
    """How the clients train."""
    valuation: ValuationConfig = ValuationConfig()
    """How the clients are valued."""
    metrics: (
        Annotated[list[Annotated[str, BeforeValidator(metric_name)]], _OneOrMany, _NotEmpty] | None
    ) = None
    """The scores to store. The first is paid on. Default: accuracy."""
    grid: Annotated[dict[str, Annotated[list[Any], _OneOrMany, _NotEmpty]], _Dotted] | None = None
    """Further axes: a list of values for any setting, by its dotted key."""
    report: ReportConfig | None = None
    """The default options of the report and the exported tables."""
    save_models: bool | None = None
    """Whether to keep each run's final model. Default: false."""
    modules: str | None = None
    """The folder that holds your own code. Default: the config's folder."""
    tune: TuneConfig | None = None
    """The search that the command tune runs."""

    @field_validator("training")
    @classmethod
    def _add_training_defaults(cls, training: TrainingConfig) -> TrainingConfig:
        """Fill in the keys that the sweep's ``training`` section leaves out."""
        return training.over(_DEFAULT_TRAINING)

    def training_for(self, strategy: StrategyConfig) -> TrainingConfig:
        """Return the settings by which clients train under one aggregation strategy.

        They are the config's ``training`` section, overridden by any keys in the strategy's own.
        """
        return strategy.training.over(self.training) if strategy.training else self.training

    @property
    def epochs(self) -> list[int]:
        """The values of ``local_epochs``, or ``[1]`` if ``training.local_steps`` replaces them."""
        return self.local_epochs or [1]

    @property
    def paid_metric(self) -> str:
        """The metric that payouts use by default, which is the first that the config lists."""
        return self.metrics[0] if self.metrics else "accuracy"

    @property
    def stored_metrics(self) -> tuple[str, ...]:
        """The names of all metrics that the runs store."""
        return stored_metrics(self.metrics or ())

    @property
    def regression(self) -> bool:
        """Whether the metrics are for regression, and not for classification."""
        return is_regression(self.metrics or ())

    def taking_part(self, clients: int) -> int | None:
        """Return how many of a dataset's ``clients`` train in each round, or None if all do."""
        given = self.participation
        if given is None:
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
        """Return the valuation settings for each rule, on a dataset with this many clients.

        A game is exact if all of its coalitions fit in the budget, and is sampled otherwise. The
        direction rule scores few models, so the budget does not apply to it.

        A valuation rule says how a coalition's model is made: by the run's own strategy, by plain
        averaging ("neutral"), or by retraining. The budget is the most coalitions that may be
        scored in a round, or in a retrained run.
        """
        method = self.valuation.method
        budget = self.valuation.budget
        # GTG's tolerance suits a score from 0 to 1.
        guide = None
        if method == "gtg" and self.paid_metric != "accuracy" and is_fraction(self.paid_metric):
            guide = self.paid_metric
        valuations = []
        for rule in self.valuation.rule:
            if rule == "none":
                valuations.append(ValuationSettings(method="none", rule=rule))
            elif rule == DIRECTION or 2 ** self._players(rule, clients) <= budget:
                valuations.append(ValuationSettings(rule=rule))
            else:
                valuations.append(ValuationSettings(method, budget, rule, guide))
        return valuations

    def _players(self, rule: str, clients: int) -> int:
        """Return how many of the ``clients`` are players in one cooperative game.

        All are if the valuation ``rule`` is "retrain", which trains a model for each coalition.
        Otherwise each round is a game, among the clients that take part in it.
        """
        if rule == "retrain":
            return clients
        return self.taking_part(clients) or clients

    @field_validator("grid")
    @classmethod
    def _check_grid(cls, grid: dict[str, list[Any]] | None) -> Any:
        """Return the config's ``grid`` of further settings and their values, if it is valid.

        It is refused if it has too many combinations, or if a key is no setting of a run or is one
        that the config varies elsewhere, such as ``seeds``.
        """
        for key in grid or {}:
            if key in {axis.key for axis in AXES}:
                raise InputError(f"{key} is an axis already, so give its values outside the grid")
            if not is_grid_key(key):
                raise InputError(
                    f"{key} is no setting of a run; an axis is {', '.join(GRID_KEYS)}, or a "
                    f"key within {', '.join(GRID_SECTIONS)}, such as training.lr"
                )
        count = math.prod(len(values) for values in (grid or {}).values())
        if count > MAX_POINTS:
            raise InputError(f"it has {count:,} combinations; the limit is {MAX_POINTS:,}")
        return grid

    def _axis_values(self, key: str) -> list[Any]:
        """Return the values that the sweep tries for the setting with this config key.

        A count, such as that of ``replicates``, becomes the numbers below it. An entry with keys of
        its own, such as a strategy, is given by its title.
        """
        given = attrgetter(key)(self) or [None]
        values = range(given) if isinstance(given, int) else given
        return [value.title if isinstance(value, Section) else value for value in values]  # type: ignore[attr-defined]

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        """Refuse keys that are valid by themselves, but conflict with each other."""
        if not all(dataset.named or dataset.loader for dataset in self.datasets.values()):
            self.check_alphas_given()
        self._check_local_work()
        self._check_axes()
        self._check_metrics()
        for entry in self.strategies:
            self.training_for(entry).check_norm()
        for name, dataset in self.datasets.items():
            with errors_about(f"datasets.{name}"):
                self._check_dataset(name, dataset)
        return self

    def _check_axes(self) -> None:
        """Refuse a sweep that has too many runs, or that lists a value of an axis twice.

        An axis is a setting that the sweep can vary, such as the seed or the strategy.
        """
        axes = {axis.key: self._axis_values(axis.key) for axis in AXES if axis.key}
        for key, values in (self.grid or {}).items():
            axes[f"grid.{key}"] = [repr(v) if isinstance(v, dict | list) else v for v in values]
        check_axes(axes)

    def _check_metrics(self) -> None:
        """Refuse report settings and class weights that do not suit the config's metrics."""
        stored = self.stored_metrics
        if self.report:
            if self.report.utility not in (None, *stored):
                raise InputError(f"report.utility is {self.report.utility}, so add that to metrics")
            self.report.check_conventions(self.paid_metric)
        weights = (self.training_for(entry).class_weights for entry in self.strategies)
        if self.regression and any(given not in (None, "none") for given in weights):
            raise InputError("the metrics are for regression, which has no class_weights")

    def check_alphas_given(self) -> None:
        """Refuse a config without ``alphas``. Call this if any dataset must be partitioned.

        The alphas are the Dirichlet concentrations by which a dataset is partitioned among the
        clients.
        """
        if self.alphas is None:
            raise InputError(
                "the key 'alphas' is required, to partition a dataset among its clients"
            )

    def _check_local_work(self) -> None:
        """Refuse a config that does not say how long clients train, or says so in two ways."""
        counts_steps = self.training.local_steps or "training.local_steps" in (self.grid or {})
        if self.local_epochs is None and not counts_steps:
            raise InputError("the key 'local_epochs' is required, or else training.local_steps")
        if self.training.local_steps and len(self.epochs) > 1:
            raise InputError("training.local_steps takes the place of local_epochs; give only one")
        if self.local_epochs is None and any(d.total_epochs for d in self.datasets.values()):
            raise InputError("without local_epochs, give each dataset rounds, not total_epochs")

    def _check_dataset(self, name: str, dataset: DatasetConfig) -> None:
        """Refuse an unknown dataset, or one whose keys conflict with the rest of the config."""
        if not (dataset.path or dataset.loader or dataset.named):
            if name not in BUILTINS:
                raise InputError(
                    f"{unknown_name_error('dataset', name, BUILTINS)}; "
                    "or give it a path or a loader"
                )
            if self.regression:
                raise InputError("its labels are classes, but the metrics are for regression")
        if dataset.positive and self.regression:
            raise InputError("the metrics are for regression, which has no positive class")
        for epochs in self.epochs:
            if dataset.total_epochs and dataset.total_epochs % epochs:
                raise InputError(
                    f"total_epochs {dataset.total_epochs} is not divisible by local_epochs {epochs}"
                )
        if not dataset.by:
            self.check_clients(dataset, dataset.names)

    def check_clients(self, dataset: DatasetConfig, names: Sequence[str]) -> None:
        """Refuse games, splits and scenarios that do not suit clients with these ``names``.

        Where a column names the clients, this can be called only once the file has been read.

        For example, there may be too many coalitions to store, a partition may list another number
        of sizes, or the client to corrupt may not exist.
        """
        rounds = dataset.rounds_at(min(self.epochs))
        for valuation in self.valuations(len(names)):
            players = self._players(valuation.rule, len(names))
            if valuation.rule == "none":
                coalitions = 0
            elif valuation.rule == DIRECTION:
                coalitions = FIRST_LEFT_OUT + players
            else:
                for concept in as_list((self.report and self.report.concept) or "shapley"):
                    self._check_games(valuation, concept, players, len(names))
                coalitions = valuation.budget or 2**players
            if rounds > MAX_ROUNDS or rounds * coalitions > MAX_UTILITIES:
                raise InputError(
                    f"a run has {rounds:,} rounds of {coalitions:,} coalitions; the limits are "
                    f"{MAX_ROUNDS:,} rounds and {MAX_UTILITIES:,} coalitions in all"
                )
        if not dataset.named:
            for split in self.splits:
                if split.sizes and len(split.sizes) != len(names):
                    raise InputError(f"it has {len(names)} clients, but a split is {split.title}")
        check_axes({"scenarios": [scenario.scenario(names) for scenario in self.scenarios]})

    def _check_games(
        self, valuation: ValuationSettings, chosen: str, players: int, clients: int
    ) -> None:
        """Refuse a budget or a solution concept that cannot serve games of so many players.

        The budget is how many coalitions ``valuation`` samples, and ``chosen`` names a solution
        concept, such as the Shapley value. ``players`` counts the clients in one game, and
        ``clients`` those in the whole federation.
        """
        concept = CONCEPTS[chosen]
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
