"""The horizontal study: a grid of federations, each valued round by round."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import polars as pl

from fedsweep.data.builtin import BUILTINS
from fedsweep.data.dataset import Dataset
from fedsweep.errors import InputError
from fedsweep.federation.settings import RunSpec, Strategy, Training, Valuation
from fedsweep.results.horizontal import PLAN_SCHEMA
from fedsweep.results.record import Record, Survey
from fedsweep.sweep.config import HorizontalConfig, StrategyConfig
from fedsweep.sweep.datasets import Source, open_source
from fedsweep.sweep.study import Executor, Report, Run, Study
from fedsweep.sweep.usercode import UserCode, locate
from fedsweep.tracking.entry import Entry


class HorizontalStudy(Study):
    kind = "horizontal"
    config_type = HorizontalConfig
    plan_schema = PLAN_SCHEMA
    tables = ("runs", "clients", "utilities", "shapley", "contributions", "distances", "noise")
    uses_gpu = True
    config: HorizontalConfig

    @cached_property
    def sources(self) -> dict[str, Source]:
        datasets = self.config.datasets.items()
        return {name: open_source(name, config, self.folder) for name, config in datasets}

    @cached_property
    def code(self) -> dict[str, UserCode]:
        """The imported models and strategies, by import path."""
        strategies = self.config.strategies
        names = {name for entry in strategies for name in _classes(entry.strategy())}
        names |= {self.config.training_for(entry).model or "" for entry in strategies}
        return {name: locate(name, self.module_folder) for name in names if ":" in name}

    @property
    def module_folder(self) -> Path:
        return self.folder / Path(self.config.modules or "").expanduser()

    def grid(self) -> list[Run]:
        return [run for name in self.config.datasets for run in self._runs(name, None)]

    def identified(self) -> list[Run]:
        return [run for name, source in self.sources.items() for run in self._runs(name, source)]

    def _runs(self, name: str, source: Source | None) -> Iterator[Run]:
        """A dataset's runs, seed by seed, so that adding seeds leaves the earlier shards alone."""
        config, dataset = self.config, self.config.datasets[name]
        methods = {s.title: self._method(s, source) for s in config.strategies}
        _refuse_twins(methods)
        exact = 2**dataset.clients <= config.valuation.budget
        played = (
            Valuation() if exact else Valuation(config.valuation.method, config.valuation.budget)
        )
        valuations = [replace(played, rule=rule) for rule in config.valuation.rule]
        augment = dataset.augment
        if augment is None:
            augment = name in ("cifar10", "cifar100") and (source is None or source.augmentable)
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
                )
                axes |= {
                    "strategy": title,
                    "algorithm": strategy.name,
                    "split": split_title,
                    "scenario": scenario_title,
                    "valuation": valuation.rule,
                    "planted": scenario.client,
                    "copy_of": scenario.of,
                }
                group = (name, epochs, training.model, training.precision)
                stored = spec.rounds * (valuation.budget or 2**spec.clients)
                run_id = spec.run_id if source else ""
                yield Run(axes, spec, group, trial, spec.rounds, run_id, stored, strategy.imported)

    def _method(self, entry: StrategyConfig, source: Source | None) -> tuple[Strategy, Training]:
        """A strategy and its clients' training, with what depends on data and code filled in."""
        strategy = entry.strategy()
        training = Training(**self.config.training_for(entry).model_dump())
        if training.optimizer != "sgd":
            training = replace(training, momentum=None)
        if source is None:
            return strategy, training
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
        for spec in (run.spec for run in runs):
            coalitions = spec.valuation.budget or 2**spec.clients
            work["rounds"] += spec.rounds
            work["utilities"] += spec.rounds * coalitions
            builtin = None if self.config.datasets[spec.dataset].path else BUILTINS[spec.dataset]
            train = spec.train_size or (builtin.train_size if builtin else 0)
            test = spec.test_size or (builtin.test_size if builtin else 0)
            known = known and bool(train and test)
            work["examples_trained"] += spec.rounds * spec.local_epochs * train
            work["examples_scored"] += spec.rounds * (coalitions - 1) * test
        return {key: n for key, n in work.items() if known or not key.startswith("examples")}

    def check(self, runs: list[Run]) -> None:
        for code in self.code.values():
            code.make_importable()
        for name in dict.fromkeys(run.spec.dataset for run in runs):
            specs = [run.spec for run in runs if run.spec.dataset == name]
            dataset = self.dataset(name)
            for model in {spec.training.model for spec in specs} & self.code.keys():
                from fedsweep.federation.models import build_network

                build_network(model, dataset.shape, dataset.classes)
        for entry in self.config.strategies:
            if entry.strategy().imported:
                from fedsweep.flower.rule import check_strategy

                fewest = min(dataset.clients for dataset in self.config.datasets.values())
                check_strategy(entry.strategy(), fewest)

    def dataset(self, name: str) -> Dataset:
        return self.sources[name].dataset

    def datasets(self) -> dict[str, dict[str, Any]]:
        return {
            name: dict(zip(("train", "test"), self._sizes(name), strict=True))
            | {"shape": list(source.shape), "classes": source.dataset.classes}
            for name, source in self.sources.items()
        }

    def _sizes(self, name: str) -> tuple[int, int]:
        config, dataset = self.config.datasets[name], self.dataset(name)
        return config.train_size or len(dataset.y_train), config.test_size or len(dataset.y_test)

    def shrunk(self, run: Run, fraction: float, steps: int) -> tuple[Run, float]:
        train, test = (math.ceil(fraction * size) for size in self._sizes(run.spec.dataset))
        rounds, train = min(steps, run.steps), max(train, run.spec.clients)
        spec = replace(run.spec, rounds=rounds, train_size=train, test_size=test)
        return replace(run, axes=run.axes | {"rounds": rounds}, spec=spec, steps=rounds), fraction

    def modules(self) -> list[Path]:
        return sorted({path for code in self.code.values() for path in code.shipped})

    def cargo(self, group: Any) -> Dataset:
        return self.dataset(group[0])

    @classmethod
    def executor(cls) -> type[Executor]:
        from fedsweep.sweep.executor import FederationExecutor

        return FederationExecutor

    def executor_options(self) -> dict[str, Any]:
        return {"backend": self.config.resources.backend}

    @classmethod
    def entries(cls, frame: pl.DataFrame) -> Iterable[Entry]:
        from fedsweep.tracking.horizontal import entries

        return entries(frame)

    @classmethod
    def export(
        cls, record: Record, survey: Survey, table: str, options: dict[str, Any]
    ) -> Iterator[pl.DataFrame]:
        from fedsweep.analysis.conventions import Conventions
        from fedsweep.analysis.exports import export

        return export(record, survey, table, Conventions.of(record, options))

    @classmethod
    def report(
        cls, record: Record, survey: Survey, options: dict[str, Any], out: Path | None
    ) -> Report:
        from fedsweep.analysis.conventions import Conventions
        from fedsweep.analysis.report import write_report

        return Report(*write_report(record, survey, Conventions.of(record, options), out))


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
