"""The horizontal study: a grid of federations, each valued round by round."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import polars as pl

from fedsweep.data.builtin import BUILTINS
from fedsweep.data.dataset import Dataset
from fedsweep.errors import InputError
from fedsweep.federation.settings import RunSpec, Scoring, Strategy, Training
from fedsweep.results.axes import PLAN_SCHEMA
from fedsweep.runner.study import Executor, Run, Study
from fedsweep.studies.horizontal import grid
from fedsweep.studies.horizontal.config import DatasetConfig, HorizontalConfig, StrategyConfig
from fedsweep.studies.horizontal.datasets import Source, Sources
from fedsweep.studies.horizontal.usercode import UserCode, locate


class HorizontalStudy(Study):
    """A run's ``group`` starts with its dataset's name and the number of its point of the grid."""

    kind = "horizontal"
    config_type = HorizontalConfig
    uses_gpu = True
    config: HorizontalConfig

    def __init__(self, config: HorizontalConfig, folder: Path) -> None:
        super().__init__(config, folder)
        self.points, self.sources = grid.points(config), Sources(folder, config.amounts)

    @property
    def plan_schema(self) -> dict[str, Any]:
        settings = {key: grid.column(v).dtype for key, v in (self.config.grid or {}).items()}
        named = {} if self.config.paid_metric == "accuracy" else {"metric": pl.String}
        return PLAN_SCHEMA | named | settings

    @cached_property
    def code(self) -> dict[str, UserCode]:
        """The imported models and strategies, by import path."""
        names = {
            name
            for point in self.points
            for entry in point.config.strategies
            for name in (*_classes(entry.strategy()), point.config.training_for(entry).model or "")
        }
        return {name: locate(name, self.module_folder) for name in names if ":" in name}

    @property
    def module_folder(self) -> Path:
        return self.folder / Path(self.config.modules or "").expanduser()

    def grid(self) -> list[Run]:
        return self._all_runs(read=False)

    def identified(self) -> list[Run]:
        return self._all_runs(read=True)

    def _all_runs(self, read: bool) -> list[Run]:
        runs = [
            run
            for place in product(self.config.datasets, range(len(self.points)))
            for run in self._runs(*place, self._source(place) if read else None)
        ]
        if len(self.points) == 1:
            return runs
        identities = [run.run_id or (run.spec.run_id, repr(self._entry(run.group))) for run in runs]
        varied = [key for key, values in (self.config.grid or {}).items() if len(values) > 1]
        return grid.distinct(list(zip(identities, runs, strict=True)), varied)

    def _entry(self, group: Any) -> DatasetConfig:
        return self.points[group[1]].config.datasets[group[0]]

    def _source(self, group: Any) -> Source:
        return self.sources.open(group[0], self._entry(group))

    def _runs(self, name: str, number: int, source: Source | None) -> Iterator[Run]:
        """Seed by seed, so that adding seeds leaves the earlier shards alone."""
        point = self.points[number]
        config, dataset = point.config, point.config.datasets[name]
        methods = {
            point.title(given.title): self._method(config, entry, source)
            for given, entry in zip(self.config.strategies, config.strategies, strict=True)
        }
        _refuse_twins(methods)
        valuations, augment = config.valuations(dataset), dataset.augment
        if augment is None:
            augment = name in ("cifar10", "cifar100") and (source is None or source.augmentable)
        scoring = None
        if config.stored_metrics != Scoring().metrics:
            positive = self.sources.positive(source, dataset.positive) if source else None
            scoring = Scoring(config.stored_metrics, positive)
        for trial in product(
            config.local_epochs,
            config.seeds,
            config.alphas,
            [(split.title, split.split()) for split in config.splits],
            [(scenario.title, scenario.scenario()) for scenario in config.scenarios],
            range(config.replicates),
        ):
            epochs, seed, alpha, (split_title, split), (scenario_title, scenario), replicate = trial
            for (title, (strategy, training)), valuation in product(methods.items(), valuations):
                axes = {
                    "dataset": name,
                    "clients": dataset.clients,
                    "rounds": dataset.rounds_at(epochs),
                    "alpha": alpha,
                    "seed": seed,
                    "local_epochs": epochs,
                    "replicate": replicate,
                }
                spec = RunSpec(
                    **axes,  # type: ignore[arg-type]
                    strategy=strategy,
                    paired=config.paired,
                    training=training,
                    valuation=valuation,
                    split=split,
                    scenario=scenario,
                    data=source.fingerprint if source else "",
                    train_size=dataset.train_size,
                    test_size=dataset.test_size,
                    augment=augment,
                    scoring=scoring,
                )
                axes |= point.values | {
                    "strategy": title,
                    "algorithm": strategy.name,
                    "split": split_title,
                    "scenario": scenario_title,
                    "valuation": valuation.rule,
                    "planted": scenario.client,
                    "copy_of": scenario.of,
                    "metric": config.paid_metric,
                }
                group = (name, number, epochs, training.model, training.precision)
                stored = spec.rounds * (valuation.budget or 2**spec.clients)
                run_id = spec.run_id if source else ""
                yield Run(axes, spec, group, trial, spec.rounds, run_id, stored, strategy.imported)

    def _method(
        self, config: HorizontalConfig, entry: StrategyConfig, source: Source | None
    ) -> tuple[Strategy, Training]:
        """A strategy and its clients' training, with what depends on data and code filled in."""
        strategy, given = entry.strategy(), config.training_for(entry)
        training = given.training()
        if source is None:
            return strategy, training
        if isinstance(given.class_weights, dict):
            training = replace(training, class_weights=source.by_class(given.class_weights))
        if training.model == "auto":
            tiny = len(source.shape) < 3 or min(source.shape[1:]) < 16
            training = replace(training, model="mlp" if tiny else "lenet")
        if training.model == "lenet" and len(source.shape) != 3:
            raise InputError("lenet needs images, and a dataset is a table; use model: mlp")
        if training.model in self.code:
            training = replace(training, source=self.code[training.model].fingerprint)
        if strategy.imported:
            fingerprints = (self.code[name].fingerprint for name in _classes(strategy))
            strategy = replace(strategy, source="+".join(fingerprints))
        return strategy, training

    def work(self, runs: list[Run]) -> dict[str, int]:
        """Example counts are given only where they are known without reading any data."""
        work = {"rounds": 0, "utilities": 0, "examples_trained": 0, "examples_scored": 0}
        known = True
        for run in runs:
            spec = run.spec
            coalitions = spec.valuation.budget or 2**spec.clients
            work["rounds"] += spec.rounds
            work["utilities"] += spec.rounds * coalitions
            builtin = None if self._entry(run.group).path else BUILTINS[spec.dataset]
            train = spec.train_size or (builtin.train_size if builtin else 0)
            test = spec.test_size or (builtin.test_size if builtin else 0)
            known = known and bool(train and test)
            work["examples_trained"] += spec.rounds * spec.local_epochs * train
            work["examples_scored"] += spec.rounds * (coalitions - 1) * test
        return {key: n for key, n in work.items() if known or not key.startswith("examples")}

    def check(self, runs: list[Run]) -> None:
        for code in self.code.values():
            code.make_importable()
        for group, spec in {run.group: run.spec for run in runs}.items():
            dataset = self.data_for(group)
            if spec.scoring:
                dataset.subset(spec.train_size, spec.test_size).check_test_set(spec.dataset)
            if spec.training.model in self.code:
                from fedsweep.federation.models import build_network

                build_network(spec.training.model, dataset.shape, dataset.classes)
        for config in (point.config for point in self.points):
            for entry in config.strategies:
                if entry.strategy().imported:
                    from fedsweep.flower.rule import check_strategy

                    fewest = min(dataset.clients for dataset in config.datasets.values())
                    check_strategy(entry.strategy(), fewest)

    def datasets(self) -> dict[str, dict[str, Any]]:
        found = {}
        for name in self.config.datasets:
            dataset, (train, test) = self.data_for((name, 0)), self._sizes((name, 0))
            labels = {"labels": "amounts"} if dataset.amounts else {"classes": dataset.classes}
            found[name] = {"train": train, "test": test, "shape": list(dataset.shape), **labels}
        return found

    def reading_changes(self, dataset: str) -> list[str]:
        return self.sources.changes.get(dataset, [])

    def _sizes(self, group: Any) -> tuple[int, int]:
        config, dataset = self._entry(group), self.data_for(group)
        return config.train_size or len(dataset.y_train), config.test_size or len(dataset.y_test)

    def shrunk(self, run: Run, fraction: float, steps: int) -> tuple[Run, float]:
        train, test = (math.ceil(fraction * size) for size in self._sizes(run.group))
        rounds, train = min(steps, run.steps), max(train, run.spec.clients)
        if run.spec.scoring:  # Some metrics have no value on a test set of one class.
            labels = self.data_for(run.group).subset(None, test).y_test
            test = test if labels.min() < labels.max() else self._sizes(run.group)[1]
        spec = replace(run.spec, rounds=rounds, train_size=train, test_size=test)
        return replace(run, axes=run.axes | {"rounds": rounds}, spec=spec, steps=rounds), fraction

    def modules(self) -> list[Path]:
        return sorted({path for code in self.code.values() for path in code.shipped})

    def data_for(self, group: Any) -> Dataset:
        return self._source(group).dataset

    @classmethod
    def executor(cls) -> type[Executor]:
        from fedsweep.studies.horizontal.executor import FederationExecutor

        return FederationExecutor

    def executor_options(self) -> dict[str, Any]:
        return {"backend": self.config.resources.backend}


def _classes(strategy: Strategy) -> Iterator[str]:
    """A strategy's import path, and those of any that it wraps and that are not Flower's own."""
    yield strategy.name
    inner = strategy.inner
    while inner:
        path = inner.name if ":" in inner.name else ":".join(inner.name.rsplit(".", 1))
        if ":" in path and not path.startswith("flwr."):
            yield path
        inner = inner.inner


def _refuse_twins(methods: dict[str, tuple[Strategy, Training]]) -> None:
    seen: dict[str, str] = {}
    for title, (strategy, training) in methods.items():
        twin = seen.setdefault(
            repr((strategy.name, sorted(strategy.args.items()), training)), title
        )
        if twin != title:
            raise InputError(
                f"the strategies {twin!r} and {title!r} have the same settings, so they would be "
                "the same runs; use `replicates` to repeat a strategy"
            )
