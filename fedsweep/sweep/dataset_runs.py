"""Lists the runs on one dataset: one for each combination of the values on a sweep's axes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from fedsweep.data.partition import Split
from fedsweep.data.scenarios import Scenario
from fedsweep.federation.memory import most_runs_in_shard
from fedsweep.federation.settings import RunSpec, Scoring, Strategy, Training, ValuationSettings
from fedsweep.runner.study import Run
from fedsweep.sweep import grid
from fedsweep.sweep.dataset_config import DatasetConfig
from fedsweep.training.builtin_models import ModelSize

Methods = dict[str, tuple[Strategy, Training]]
"""By a strategy's title, the strategy and its clients' training."""


@dataclass(frozen=True)
class DatasetRuns:
    """What all runs on one dataset have in common, at one point of the grid.

    The grid is the config's section that lists values to try for any further settings, and a point
    is one combination of them.
    """

    name: str
    point_number: int
    point: grid.Point
    client_names: Sequence[str]
    origin: str
    """Where the clients come from: ``named``, ``drawn`` or ``dealt``, as the plan stores it."""
    fingerprint: str | None
    """The fingerprint of the dataset's content, or None if it has not been read."""
    methods: Methods
    model_keys: dict[str, str]
    """By a strategy's title, a text that is equal for strategies that train the same model."""
    model_sizes: dict[str, ModelSize | None]
    """By a strategy's title, its model's size, or None if only reading the data would tell."""
    valuations: list[ValuationSettings]
    scenarios: list[tuple[str, Scenario]]
    """Each scenario with its title."""
    augment: bool
    scoring: Scoring | None

    @property
    def dataset(self) -> DatasetConfig:
        """The dataset's entry in the config."""
        return self.point.config.datasets[self.name]

    def runs(self) -> Iterator[Run]:
        """Yield every planned run on this dataset, seed by seed.

        Runs are batched into Ray tasks in this order, so adding seeds leaves the earlier batches
        alone.
        """
        config = self.point.config
        alphas: Sequence[float | None] = [None]
        splits: list[tuple[str | None, Split]] = [(None, Split())]
        if not self.dataset.named:
            alphas = config.alphas or []
            splits = [(entry.title, entry.split()) for entry in config.splits]
        replicates = range(config.replicates)
        # A trial has a value on each axis but the strategy and the valuation. Its runs share work.
        trials = product(config.epochs, config.seeds, alphas, splits, self.scenarios, replicates)
        for trial in trials:
            for title, valuation in product(self.methods, self.valuations):
                yield self._run(trial, title, valuation)

    def _run(self, trial: tuple[Any, ...], title: str, valuation: ValuationSettings) -> Run:
        """Return one planned run, with its settings, its id and its row in the table of runs.

        ``trial`` is (local epochs, seed, Dirichlet α, (title, partition), (title, corruption
        scenario), replicate). ``title`` is the strategy's label, and ``valuation`` says how
        coalitions are scored.
        """
        config = self.point.config
        epochs, seed, alpha, (split_title, _), (scenario_title, scenario), replicate = trial
        spec = self._spec(trial, title, valuation)
        axes = {
            "dataset": self.name,
            "clients": spec.clients,
            "rounds": spec.rounds,
            "alpha": alpha,
            "seed": seed,
            "replicate": replicate,
            **self.point.values,
            "local_epochs": None if config.training.local_steps else epochs,
            "strategy": title,
            "algorithm": spec.strategy.name,
            "split": split_title,
            "scenario": scenario_title,
            "valuation": valuation.rule,
            "planted": list(scenario.clients) or None,
            "copy_of": scenario.of,
            "origin": self.origin,
            "metric": config.paid_metric,
        }
        group = [
            self.name,
            self.point_number,
            epochs,
            self.model_keys[title],
            spec.training.precision,
        ]
        # A shard holds the examples that its scenarios change, so one seed's must be enough.
        if self._seed_draws_data or scenario.table_entry.changes_examples:
            group.append(seed)
        games = 1 if spec.retrains else spec.rounds
        saves_models = bool(config.save_models)
        return Run(
            axes=axes,
            spec=spec,
            group=tuple(group),
            trial=trial,
            steps=spec.steps,
            run_id="" if self.fingerprint is None else spec.run_id,
            stored=games * max(1, spec.coalitions),
            most_in_shard=most_runs_in_shard(spec, len(self.valuations), saves_models),
            pickles_code=spec.strategy.imported,
        )

    def _spec(self, trial: tuple[Any, ...], title: str, valuation: ValuationSettings) -> RunSpec:
        """Return the complete settings from which one run is trained and valued.

        ``trial`` is (local epochs, seed, Dirichlet α, (title, partition), (title, corruption
        scenario), replicate). ``title`` is the strategy's label, and ``valuation`` says how
        coalitions are scored.
        """
        config = self.point.config
        dataset = self.dataset
        epochs, seed, alpha, (_, split), (_, scenario), replicate = trial
        strategy, training = self.methods[title]
        vary_model = dataset.named if config.vary_model is None else config.vary_model
        return RunSpec(
            dataset=self.name,
            clients=len(self.client_names),
            rounds=dataset.rounds_at(epochs),
            alpha=alpha,
            seed=seed,
            local_epochs=1 if training.local_steps else epochs,
            strategy=strategy,
            replicate=replicate,
            paired=config.paired,
            training=training,
            valuation=valuation,
            split=split,
            scenario=scenario,
            data=self.fingerprint or "",
            train_size=dataset.train_size,
            test_size=dataset.test_size,
            augment=self.augment,
            scoring=self.scoring,
            initial=replicate if vary_model and replicate else None,
            participation=config.taking_part(len(self.client_names)),
            standardize=False if dataset.standardize is False else None,
            model_size=self.model_sizes[title],
        )

    @cached_property
    def _seed_draws_data(self) -> bool:
        """Whether the seed decides which clients or which test rows a run has.

        If so, runs with different seeds have different data, and cannot be batched in one Ray task.
        """
        dataset = self.dataset
        return self.origin == "drawn" or (dataset.named and not (dataset.test or dataset.loader))
