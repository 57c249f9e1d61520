"""The horizontal study: a grid of federations, each valued round by round."""

import contextlib
import math
import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, cast

import polars as pl

from fedsweep.clients.sites import Sites
from fedsweep.data.builtin import BUILTINS
from fedsweep.data.dataset import Dataset
from fedsweep.data.partition import Scenario, Split, deal
from fedsweep.errors import InputError, about
from fedsweep.federation.settings import RunSpec, Scoring, Strategy, Training, ValuationSettings
from fedsweep.results.axes import PLAN_SCHEMA
from fedsweep.runner.study import Executor, Run, Study
from fedsweep.seeds import generator
from fedsweep.sweep import grid
from fedsweep.sweep.cautions import cautions
from fedsweep.sweep.config import HorizontalConfig, StrategyConfig
from fedsweep.sweep.dataset_config import DatasetConfig
from fedsweep.sweep.datasets import DatasetSource, DatasetSources, check_model_suits, default_model
from fedsweep.sweep.model_files import ModelFiles, network_of
from fedsweep.sweep.usercode import UserCode, UserFunction, locate
from fedsweep.tables.notices import Log


class HorizontalStudy(Study):
    """A run's ``group`` starts with its dataset's name and the number of its point of the grid.

    It ends with its seed where that draws the clients or the test set, which a shard shares.
    """

    kind = "horizontal"
    config_type = HorizontalConfig
    uses_gpu = True
    config: HorizontalConfig

    def __init__(
        self, config: HorizontalConfig, folder: Path, sources: DatasetSources | None = None
    ) -> None:
        super().__init__(config, folder)
        self.sources = sources or DatasetSources(
            folder, config.regression, modules=self.module_folder
        )
        self.files, self._model_sources = ModelFiles(self.module_folder), dict[str, str | None]()
        self.points = [self._resolved(point) for point in grid.points(config)]

    def _resolved(self, point: grid.Point) -> grid.Point:
        """Only its loader can say whether a dataset's clients are dealt or named."""
        datasets = {n: self.sources.resolved(n, d) for n, d in point.config.datasets.items()}
        if not all(dataset.named for dataset in datasets.values()):
            point.config.check_dealing()
        return replace(point, config=point.config.model_copy(update={"datasets": datasets}))

    @property
    def plan_schema(self) -> dict[str, Any]:
        settings = {key: grid.column(v).dtype for key, v in (self.config.grid or {}).items()}
        named = {} if self.config.paid_metric == "accuracy" else {"metric": pl.String}
        return PLAN_SCHEMA | named | settings

    @cached_property
    def code(self) -> dict[str, UserCode]:
        """The imported models, strategies and measures, by import path."""
        names = {
            name
            for point in self.points
            for entry in point.config.strategies
            for name in (
                *_classes(entry.strategy()),
                point.config.training_for(entry).training().model,
                *(point.config.valuation.measures or ()),
            )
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

    def _source(self, group: Any) -> DatasetSource:
        return self.sources.open(group[0], self._entry(group))

    def _clients(self, group: Any) -> Sequence[str]:
        """Where a column names them, even counting the work must read the file."""
        if not (dataset := self._entry(group)).by:
            return dataset.names
        names = self._source(group).dataset.clients
        if self._origin(group) == "drawn":  # They differ from seed to seed, so they go by number.
            names = tuple(map(str, range(len(names))))
        with about(f"datasets.{group[0]}"):
            self.points[group[1]].config.check_clients(dataset, names)
        return names

    def _origin(self, group: Any) -> str:
        entry = self._entry(group)
        if entry.draw and cast(Sites, self._source(group).sites).draw:
            return "drawn"
        return "named" if entry.named else "dealt"

    def _valuations(
        self, config: HorizontalConfig, clients: int, read: bool
    ) -> list[ValuationSettings]:
        measures = tuple(
            (name, self.code[name].fingerprint if read and ":" in name else "")
            for name in config.valuation.measures or ()
        )
        return [
            valuation if valuation.rule == "retrain" else replace(valuation, measures=measures)
            for valuation in config.valuations(clients)
        ]

    def _runs(self, name: str, number: int, source: DatasetSource | None) -> Iterator[Run]:
        """Seed by seed, so that adding seeds leaves the earlier shards alone."""
        point, names = self.points[number], self._clients((name, number))
        config, dataset = point.config, point.config.datasets[name]
        size = len(names), dataset.rounds_at(min(config.epochs))
        methods = {
            point.title(given.title): self._method(config, entry, dataset, source, *size)
            for given, entry in zip(self.config.strategies, config.strategies, strict=True)
        }
        _refuse_twins(methods)
        valuations, augment = self._valuations(config, len(names), bool(source)), dataset.augment
        if augment is None:
            augment = name in ("cifar10", "cifar100") and (source is None or source.augmentable)
        scoring = None
        if config.stored_metrics != Scoring().metrics:
            positive = self.sources.positive(source, dataset) if source else None
            scoring = Scoring(config.stored_metrics, positive)
        varied = dataset.named if config.vary_model is None else config.vary_model
        origin = self._origin((name, number))
        drawn = origin == "drawn" or (dataset.named and not (dataset.test or dataset.loader))
        models = {
            title: repr((training.model, training.model_args, config.training_for(entry).files))
            for (title, (_, training)), entry in zip(
                methods.items(), config.strategies, strict=True
            )
        }
        splits: list[tuple[str | None, Split]] = [(s.title, s.split()) for s in config.splits]
        for trial in product(
            config.epochs,
            config.seeds,
            [None] if dataset.named else list[float | None](config.alphas or ()),
            [(None, Split())] if dataset.named else splits,
            [(scenario.title, scenario.scenario(names)) for scenario in config.scenarios],
            range(config.replicates),
        ):
            epochs, seed, alpha, (split_title, split), (scenario_title, scenario), replicate = trial
            for (title, (strategy, training)), valuation in product(methods.items(), valuations):
                axes = {
                    "dataset": name,
                    "clients": len(names),
                    "rounds": dataset.rounds_at(epochs),
                    "alpha": alpha,
                    "seed": seed,
                    "replicate": replicate,
                }
                spec = RunSpec(
                    **axes,  # type: ignore[arg-type]
                    local_epochs=1 if training.local_steps else epochs,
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
                    initial=replicate if varied and replicate else None,
                    participation=config.taking_part(len(names)),
                    standardize=False if dataset.standardize is False else None,
                )
                axes |= point.values | {
                    "local_epochs": None if config.training.local_steps else epochs,
                    "strategy": title,
                    "algorithm": strategy.name,
                    "split": split_title,
                    "scenario": scenario_title,
                    "valuation": valuation.rule,
                    "planted": scenario.client,
                    "copy_of": scenario.of,
                    "origin": origin,
                    "metric": config.paid_metric,
                }
                group = (name, number, epochs, models[title], training.precision, *[seed] * drawn)
                stored = spec.coalitions * (1 if spec.retrains else spec.rounds)
                run_id = spec.run_id if source else ""
                yield Run(axes, spec, group, trial, spec.steps, run_id, stored, strategy.imported)

    def _method(
        self,
        config: HorizontalConfig,
        entry: StrategyConfig,
        dataset: DatasetConfig,
        source: DatasetSource | None,
        clients: int,
        rounds: int,
    ) -> tuple[Strategy, Training]:
        """A strategy and its clients' training, with what depends on data and code filled in."""
        strategy, given = entry.strategy(), config.training_for(entry)
        training = given.training()
        if source is None:
            return strategy, training
        if isinstance(given.class_weights, dict):
            training = replace(training, class_weights=source.by_class(given.class_weights))
        if training.model == "auto":
            training = replace(training, model=default_model(source.shape))
        check_model_suits(training.model, source.shape)
        if dataset.standardize is False:
            source.check_integers(training.precision)
        if training.model in self.code or given.files:
            found = self._model_source(training, given.files or [], source, dataset)
            training = replace(training, source=found)
        if strategy.imported:
            from fedsweep.flower.rule import with_behaviour

            code = [self.code[name] for name in _classes(strategy)]
            for each in code:
                each.make_importable()
            fingerprint = "+".join(each.fingerprint for each in code)
            strategy = replace(strategy, source=fingerprint)
            strategy = with_behaviour(strategy, clients, rounds, training.lr)
        return strategy, training

    def _model_source(
        self, training: Training, files: list[str], source: DatasetSource, dataset: DatasetConfig
    ) -> str | None:
        standardize = dataset.standardize is not False
        key = repr((training.model, training.model_args, files, source.fingerprint, standardize))
        if key not in self._model_sources:
            named = [self.folder / Path(file).expanduser() for file in files]
            self._model_sources[key] = self.files.source_of(
                training, self.code.get(training.model), named, source.dataset, standardize
            )
            for code in self.code.values() if self.files.contents else ():
                self.files.add_code(code)
        return self._model_sources[key]

    def work(self, runs: list[Run]) -> dict[str, int]:
        """Example counts are given only where they are known without reading any data."""
        work = {"rounds": 0, "utilities": 0, "examples_trained": 0, "examples_scored": 0}
        known = True
        for run in runs:
            spec = run.spec
            games, part = 1 if spec.retrains else spec.rounds, spec.participation or spec.clients
            work["rounds"] += spec.rounds * spec.federations
            work["utilities"] += games * spec.coalitions
            entry = self._entry(run.group)
            builtin = None if entry.path or entry.loader or entry.named else BUILTINS[spec.dataset]
            train = spec.train_size or (builtin.train_size if builtin else 0)
            test = spec.test_size or (builtin.test_size if builtin else 0)
            known = known and bool(train and test)
            each = spec.local_training(1).examples(train)
            each *= spec.clients if spec.training.local_steps else 1
            # A client is in half of all coalitions.
            each *= spec.coalitions // 2 if spec.retrains else 1
            work["examples_trained"] += spec.rounds * each * part // spec.clients
            work["examples_scored"] += games * (spec.coalitions - 1) * test
        return {key: n for key, n in work.items() if known or not key.startswith("examples")}

    def cautions(self, runs: list[Run]) -> list[str]:
        return cautions(runs)

    def check(self, runs: list[Run]) -> None:
        for code in self.code.values():
            code.make_importable()
        for run in {(self.cost_key(run), run.spec.valuation): run for run in runs}.values():
            spec, dataset = run.spec, self._source(run.group).dataset
            if spec.scoring:
                dataset.subset(spec.train_size, spec.test_size).check_test_set(spec.dataset)
            if own := [name for name, _ in spec.valuation.measures if name in self.code]:
                from fedsweep.federation.measures import check_measure

                players = spec.participation or spec.clients
                with contextlib.chdir(self.files.start_of(spec.training.model)):
                    network = network_of(spec.training, dataset, spec.standardize is None)
                    for name in own:
                        check_measure(name, network, players, spec.metrics)
        by_class = (run for run in runs if run.spec.split.per_client)
        for run in {(self.cost_key(run), run.spec.split): run for run in by_class}.values():
            spec, dataset = run.spec, self._source(run.group).dataset
            with about(f"datasets.{spec.dataset}"):
                dataset = dataset.subset(spec.train_size, spec.test_size)
                deal(dataset, spec.clients, spec.alpha, spec.split, Scenario(), generator())
        for number, config in enumerate(point.config for point in self.points):
            for entry in config.strategies:
                if entry.strategy().imported:
                    from fedsweep.flower.rule import check_strategy

                    fewest = min(len(self._clients((name, number))) for name in config.datasets)
                    check_strategy(entry.strategy(), fewest)

    def datasets(self) -> dict[str, dict[str, Any]]:
        found = {}
        for name in self.config.datasets:
            dataset, (train, test) = self._source((name, 0)).dataset, self._sizes((name, 0))
            labels = {"labels": "amounts"} if dataset.regression else {"classes": dataset.classes}
            found[name] = {"train": train, "test": test, "shape": list(dataset.shape), **labels}
        return found

    def reading_changes(self, dataset: str, format: int) -> list[str]:
        return self.sources.logs.get(dataset, Log()).changes(format)

    def remarks(self) -> dict[str, Any]:
        found = {}
        varied = any(key.startswith("datasets.") for key in self.config.grid or ())
        for name, dataset in self.points[0].config.datasets.items():
            if dataset.named:
                shares = None if varied else self.sources.open(name, dataset).shares_by_rows
                log = self.sources.logs[name]
                found[name] = {"notes": log.notes, "warnings": log.warnings, "by_rows": shares}
        return found

    def cost_key(self, run: Run) -> Hashable:
        return (*cast(tuple[Any, ...], run.group)[:5], run.spec.retrains)

    def _sizes(self, group: Any) -> tuple[int, int]:
        config, dataset = self._entry(group), self._source(group).dataset
        return config.train_size or len(dataset.y_train), config.test_size or len(dataset.y_test)

    def shrunk(self, run: Run, fraction: float, steps: int) -> tuple[Run, float]:
        train, test = (math.ceil(fraction * size) for size in self._sizes(run.group))
        rounds, train = min(steps, run.spec.rounds), max(train, run.spec.clients)
        if run.spec.scoring or run.spec.named:  # Some metrics need a test set of two classes.
            labels = self.dataset(run).subset(None, test).y_test
            test = test if labels.min() < labels.max() else self._sizes(run.group)[1]
        spec = replace(run.spec, rounds=rounds, train_size=train, test_size=test)
        if steps_each := spec.training.local_steps:
            training = replace(spec.training, local_steps=math.ceil(fraction * steps_each))
            spec = replace(spec, training=training)
        if spec.split.per_client:  # A sample may have too few rows of a class.
            spec = replace(spec, split=Split())
        axes = run.axes | {"rounds": rounds}
        return replace(run, axes=axes, spec=spec, steps=spec.steps), fraction

    def modules(self) -> list[Path]:
        return sorted({path for code in self.code.values() for path in code.shipped})

    def paths(self) -> list[str]:
        found: list[Any] = []
        for config in (point.config for point in self.points):
            for dataset in config.datasets.values():
                found += [dataset.path, dataset.test, *dataset.files.values()]
                arguments = UserFunction.of(dataset.loader or "").args.values()
                found += [
                    a
                    for a in arguments
                    if isinstance(a, str) and os.access(self.folder / a, os.R_OK)
                ]
            for entry in config.strategies:
                found += config.training_for(entry).files or ()
        return list(dict.fromkeys(filter(None, found)))

    def code_files(self) -> dict[Path, Path]:
        datasets = (dataset for point in self.points for dataset in point.config.datasets.values())
        loaders = (
            locate(UserFunction.of(d.loader).name, self.module_folder) for d in datasets if d.loader
        )
        shipped = {*self.modules(), *(path for code in loaders for path in code.shipped)}
        return {self.module_folder / path.name: path for path in shipped}

    def data_for(self, group: Any) -> Dataset | Sites:
        return self._source(group).sites or self._source(group).dataset

    def dataset(self, run: Run) -> Dataset:
        data = self.data_for(run.group)
        return data.dataset(run.spec.seed) if isinstance(data, Sites) else data

    @classmethod
    def executor(cls) -> type[Executor]:
        from fedsweep.sweep.executor import FederationExecutor

        return FederationExecutor

    def executor_options(self) -> dict[str, Any]:
        return {"backend": self.config.resources.backend, "files": self.files}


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
