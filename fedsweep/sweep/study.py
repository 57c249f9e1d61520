"""Plans a horizontal sweep: turns its config into runs, and gives the runner what they need."""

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

from fedsweep.clients.by_rows import RowFindings
from fedsweep.clients.sites import Sites
from fedsweep.data.builtin import BUILTINS
from fedsweep.data.dataset import Dataset
from fedsweep.data.partition import Split
from fedsweep.data.scenarios import Scenario
from fedsweep.errors import InputError, errors_about
from fedsweep.federation.memory import PROCESS_BYTES, least_bytes
from fedsweep.federation.settings import RunSpec, Scoring, Strategy, Training, ValuationSettings
from fedsweep.results.axes import PLAN_SCHEMA
from fedsweep.runner.study import Executor, Run, Study
from fedsweep.sweep import grid
from fedsweep.sweep.cautions import cautions
from fedsweep.sweep.config import HorizontalConfig, StrategyConfig
from fedsweep.sweep.dataset_config import DatasetConfig
from fedsweep.sweep.dataset_runs import DatasetRuns, Methods
from fedsweep.sweep.datasets import DatasetSource, DatasetSources, check_model_suits, default_model
from fedsweep.sweep.model_files import ModelFiles, network_of
from fedsweep.sweep.usercode import UserCode, UserFunction, locate
from fedsweep.tables.notices import Log
from fedsweep.training.builtin_models import MODELS, ModelSize


class HorizontalStudy(Study):
    """A sweep of horizontal federations, planned from its config.

    A run's ``group`` starts with its dataset's name and the number of its point of the grid.
    Methods that take a ``group`` need only those two. The group ends with the run's seed where that
    draws the clients or the test set, which a shard shares.
    """

    kind = "horizontal"
    config_type = HorizontalConfig
    uses_gpu = True
    config: HorizontalConfig

    def __init__(
        self, config: HorizontalConfig, folder: Path, sources: DatasetSources | None = None
    ) -> None:
        """Make a config for each combination of values in its ``grid``, and call any data loaders.

        Relative paths start at ``folder``. ``sources`` may hold datasets already read.
        """
        super().__init__(config, folder)
        self.sources = sources or DatasetSources(
            folder, config.regression, modules=self.module_folder
        )
        self.files = ModelFiles(self.module_folder)
        self._inspected_models: dict[str, tuple[str | None, ModelSize | None]] = {}
        self.points = [self._resolve_loaders(point) for point in grid.points(config)]

    def _resolve_loaders(self, point: grid.Point) -> grid.Point:
        """Return a point of the grid, adjusted for whether its loaders name the clients.

        A point is the config at one combination of the varied settings, and a loader is a user's
        function that returns a dataset. If it names each example's client, a number of ``clients``
        becomes how many of those to draw.
        """
        datasets = {n: self.sources.resolved(n, d) for n, d in point.config.datasets.items()}
        if not all(dataset.named for dataset in datasets.values()):
            point.config.check_alphas_given()
        return replace(point, config=point.config.model_copy(update={"datasets": datasets}))

    @property
    def plan_schema(self) -> dict[str, Any]:
        """The plan's columns and their types, including one for each key of the grid.

        The plan is the table that has a row for each of the sweep's runs. The grid is the config's
        section that varies further settings.
        """
        settings = {key: grid.column(v).dtype for key, v in (self.config.grid or {}).items()}
        metric = {} if self.config.paid_metric == "accuracy" else {"metric": pl.String}
        return PLAN_SCHEMA | metric | settings

    @cached_property
    def code(self) -> dict[str, UserCode]:
        """The code of the imported models, strategies, measures and scenarios, by import path."""
        names: set[str] = set()
        for point in self.points:
            names.update(point.config.valuation.measures or ())
            names.update(entry.kind for entry in point.config.scenarios)
            for entry in point.config.strategies:
                names.update(_import_paths(entry.strategy()))
                names.add(point.config.training_for(entry).training().model)
        return {name: locate(name, self.module_folder) for name in names if ":" in name}

    @property
    def module_folder(self) -> Path:
        """The folder in which the user's modules are looked for first."""
        return self.folder / Path(self.config.modules or "").expanduser()

    def grid(self) -> list[Run]:
        """Return the sweep's planned runs, one for each combination of settings, without ids.

        An id is a hash that needs the user's data and code. Here a dataset is read only if one of
        its columns names the clients, or if the size of the models to be saved depends on it.
        """
        runs = self._all_runs(read=False)
        if self.saves_models and any(run.spec.model_size is None for run in runs):
            return self._all_runs(read=True)
        return runs

    def identified(self) -> list[Run]:
        """Return the sweep's planned runs, one for each combination of settings, with their ids.

        An id is a hash of a run's settings, data and code, so this reads the user's files.
        """
        return self._all_runs(read=True)

    def _all_runs(self, read: bool) -> list[Run]:
        """Return every distinct run. With ``read``, the data is read and the runs have ids."""
        runs: list[Run] = []
        for name, number in product(self.config.datasets, range(len(self.points))):
            source = self._source((name, number)) if read else None
            runs += self._dataset_runs(name, number, source).runs()
        if len(self.points) == 1:
            return runs
        # Before the data is read, the dataset's config stands in for its fingerprint.
        identities = [
            run.run_id or (run.spec.run_id, repr(self._dataset_config(run.group))) for run in runs
        ]
        varied = [key for key, values in (self.config.grid or {}).items() if len(values) > 1]
        return grid.distinct(list(zip(identities, runs, strict=True)), varied)

    def _dataset_config(self, group: Any) -> DatasetConfig:
        """Return the config of a group's dataset, at the group's point of the grid.

        ``group`` is a tuple that starts with the dataset's name and the index of a combination of
        the values in the config's ``grid``.
        """
        return self.points[group[1]].config.datasets[group[0]]

    def _source(self, group: Any) -> DatasetSource:
        """Return a group's dataset, reading it on first use.

        ``group`` is a tuple that starts with the dataset's name and the index of a combination of
        the values in the config's ``grid``.
        """
        return self.sources.open(group[0], self._dataset_config(group))

    def _client_names(self, group: Any) -> Sequence[str]:
        """Return the names of a group's clients. Where a column names them, this reads the file.

        ``group`` is a tuple that starts with the dataset's name and the index of a combination of
        the values in the config's ``grid``.
        """
        dataset = self._dataset_config(group)
        if not dataset.by:
            return dataset.names
        names = self._source(group).dataset.clients
        if self._origin(group) == "drawn":  # They differ from seed to seed, so they go by number.
            names = tuple(map(str, range(len(names))))
        with errors_about(f"datasets.{group[0]}"):
            self.points[group[1]].config.check_clients(dataset, names)
        return names

    def _origin(self, group: Any) -> str:
        """Return where a group's clients come from, in the words of the plan's ``origin`` column.

        They are ``named`` by the dataset, ``drawn`` from the named ones for each seed, or ``dealt``
        by a random partition.

        ``group`` is a tuple that starts with the dataset's name and the index of a combination of
        the values in the config's ``grid``.
        """
        entry = self._dataset_config(group)
        if entry.draw and cast(Sites, self._source(group).sites).draw:
            return "drawn"
        return "named" if entry.named else "dealt"

    def _valuations(
        self, config: HorizontalConfig, clients: int, read: bool
    ) -> list[ValuationSettings]:
        """Return each rule's valuation settings, with the measures added unless the rule retrains.

        With ``read``, a user's measure carries the fingerprint of its code.

        A valuation rule says how a coalition's model is made: by the run's own strategy, by plain
        averaging ("neutral"), or by retraining. The measures are further per-round scores of
        contribution, such as cosine similarity. ``clients`` is the number of clients.
        """
        measures = tuple(
            (name, self.code[name].fingerprint if read and ":" in name else "")
            for name in config.valuation.measures or ()
        )
        return [
            valuation if valuation.rule == "retrain" else replace(valuation, measures=measures)
            for valuation in config.valuations(clients)
        ]

    def _dataset_runs(self, name: str, number: int, source: DatasetSource | None) -> DatasetRuns:
        """Work out what the runs on a dataset share at point ``number`` of the grid.

        ``source`` is None if the data is not to be read.

        The grid is the config's section that lists values to try for any further settings, and a
        point is one combination of them. The result holds the clients' names, the strategies and
        the valuation settings for the dataset ``name``.
        """
        point = self.points[number]
        config = point.config
        dataset = config.datasets[name]
        names = self._client_names((name, number))
        rounds = dataset.rounds_at(min(config.epochs))
        methods: Methods = {}
        model_keys = {}
        model_sizes = {}
        for listed, entry in zip(self.config.strategies, config.strategies, strict=True):
            title = point.title(listed.title)
            strategy, training, size = self._strategy_and_training(
                config, entry, dataset, source, len(names), rounds
            )
            methods[title] = strategy, training
            model_sizes[title] = size or _builtin_model_size(training.model, name, dataset, source)
            files = config.training_for(entry).files
            model_keys[title] = repr((training.model, training.model_args, files))
        _refuse_identical_strategies(methods)
        valuations = self._valuations(config, len(names), read=source is not None)
        augment = dataset.augment
        if augment is None:
            augment = name in ("cifar10", "cifar100") and (source is None or source.augmentable)
        scoring = None
        # A run with no ``scoring`` counts accuracy and loss over all test rows at once, so it
        # could not score within clients.
        if config.stored_metrics != Scoring().metrics or dataset.within:
            positive = self.sources.positive(source, dataset) if source else None
            scoring = Scoring(config.stored_metrics, positive)
        return DatasetRuns(
            name=name,
            point_number=number,
            point=point,
            client_names=names,
            origin=self._origin((name, number)),
            fingerprint=source.fingerprint if source else None,
            methods=methods,
            model_keys=model_keys,
            model_sizes=model_sizes,
            valuations=valuations,
            scenarios=[
                (entry.title, self._with_fingerprint(entry.scenario(names), source))
                for entry in config.scenarios
            ],
            augment=augment,
            scoring=scoring,
        )

    def _with_fingerprint(self, scenario: Scenario, source: DatasetSource | None) -> Scenario:
        """Return a scenario with the fingerprint of a user's function, once the data is read."""
        if source is None or ":" not in scenario.kind:
            return scenario
        return replace(scenario, source=self.code[scenario.kind].fingerprint)

    def _strategy_and_training(
        self,
        config: HorizontalConfig,
        entry: StrategyConfig,
        dataset: DatasetConfig,
        source: DatasetSource | None,
        clients: int,
        rounds: int,
    ) -> tuple[Strategy, Training, ModelSize | None]:
        """Return a config entry's strategy, its clients' training, and a user's model's size.

        Given a ``source``, what depends on the data and on the user's code is filled in: the model,
        the class weights and the fingerprints.

        ``source`` is the ``dataset`` once it has been read. The numbers of ``clients`` and
        ``rounds`` are used to find how an imported Flower strategy treats its clients.
        """
        strategy = entry.strategy()
        given = config.training_for(entry)
        training = given.training()
        size = None
        if source is None:
            return strategy, training, size
        if isinstance(given.class_weights, dict):
            training = replace(training, class_weights=source.by_class(given.class_weights))
        if training.model == "auto":
            training = replace(training, model=default_model(source.shape))
        check_model_suits(training.model, source.shape)
        if dataset.standardize is False:
            source.check_integers(training.precision)
        if training.model in self.code or given.files:
            fingerprint, size = self._inspect_model(training, given.files or [], source, dataset)
            training = replace(training, source=fingerprint)
        if strategy.imported:
            strategy = self._inspect_imported(strategy, clients, rounds, training.lr)
        return strategy, training, size

    def _inspect_imported(
        self, strategy: Strategy, clients: int, rounds: int, lr: float
    ) -> Strategy:
        """Return a Flower strategy, marked with its code's hash and how it treats its clients.

        The strategy is tried out with this many ``clients`` and ``rounds``, and with ``lr`` as the
        clients' learning rate.
        """
        from fedsweep.flower.rule import with_behaviour

        classes = [self.code[path] for path in _import_paths(strategy)]
        for code in classes:
            code.make_importable()
        fingerprint = "+".join(code.fingerprint for code in classes)
        return with_behaviour(replace(strategy, source=fingerprint), clients, rounds, lr)

    def _inspect_model(
        self, training: Training, files: list[str], source: DatasetSource, dataset: DatasetConfig
    ) -> tuple[str | None, ModelSize | None]:
        """Return the fingerprint of a model's code and files, and its size. Each is built once."""
        standardize = dataset.standardize is not False
        key = repr((training.model, training.model_args, files, source.fingerprint, standardize))
        if key not in self._inspected_models:
            named = [self.folder / Path(file).expanduser() for file in files]
            self._inspected_models[key] = self.files.source_of(
                training, self.code.get(training.model), named, source.dataset, standardize
            )
            if self.files.contents:
                for code in self.code.values():
                    self.files.add_code(code)
        return self._inspected_models[key]

    @property
    def saves_models(self) -> bool:
        """Whether the config asks for each run's final model to be kept."""
        return bool(self.config.save_models)

    def worker_memory(self, runs: list[Run]) -> int:
        """Return the bytes that a CPU's worker needs for the largest of these runs."""
        # One run stands for all that have its model, clients and strategy.
        kinds = {(self.cost_key(run), run.spec.strategy.name): run.spec for run in runs}
        return PROCESS_BYTES + least_bytes(list(kinds.values()))

    def work(self, runs: list[Run]) -> dict[str, int]:
        """Count the runs' rounds and utilities, and the examples that they train on and score.

        Examples are counted only if every dataset's size is known without reading any data.

        A utility is the score of one coalition's model. The keys are "rounds", "utilities",
        "examples_trained" and "examples_scored". If models are saved, "saved_model_bytes" is the
        disk space that they take.
        """
        work = {"rounds": 0, "utilities": 0}
        examples = {"examples_trained": 0, "examples_scored": 0}
        sizes_known = True
        for run in runs:
            spec = run.spec
            games = 1 if spec.retrains else spec.rounds
            work["rounds"] += spec.rounds * spec.federations
            work["utilities"] += games * spec.coalitions
            train, test = self._sizes_without_reading(run)
            sizes_known = sizes_known and bool(train and test)
            examples["examples_trained"] += _examples_trained(spec, train)
            examples["examples_scored"] += games * max(1, spec.coalitions - 1) * test
        if self.saves_models:
            sizes = (run.spec.model_size for run in runs)
            work["saved_model_bytes"] = sum(
                4 * (size.weights + size.frozen) + 8192 for size in sizes
            )
        return work | examples if sizes_known else work

    def _sizes_without_reading(self, run: Run) -> tuple[int, int]:
        """Return a run's numbers of training and test rows, or 0 where only a file can tell."""
        spec = run.spec
        entry = self._dataset_config(run.group)
        if entry.path or entry.loader or entry.named:
            return spec.train_size or 0, spec.test_size or 0
        builtin = BUILTINS[spec.dataset]
        return spec.train_size or builtin.train_size, spec.test_size or builtin.test_size

    def cautions(self, runs: list[Run]) -> list[str]:
        """Return warnings for the user about planned runs that cannot compare strategies well.

        They say that two strategies are equivalent, or that runs are repeated too seldom to tell a
        strategy's effect from chance.
        """
        return cautions(runs)

    def check(self, runs: list[Run]) -> None:
        """Try out the test sets, measures, clients and Flower strategies, before Ray starts."""
        for code in self.code.values():
            code.make_importable()
        # One run stands for all that have the same data, model and valuation, or the same clients.
        by_valuation = {(self.cost_key(run), run.spec.valuation): run for run in runs}
        for run in by_valuation.values():
            self._check_scoring(run)
        by_clients = {(self.cost_key(run), run.spec.split, run.spec.scenario): run for run in runs}
        for run in by_clients.values():
            if run.spec.split.per_client or run.spec.scenario.table_entry.changes_examples:
                self._check_clients(run)
        self._check_imported_strategies()

    def _check_scoring(self, run: Run) -> None:
        """Refuse a test set that cannot give a run's metrics, and a user's measure that fails.

        A measure is a function that scores each client's contribution in a round. It is tried once
        here.
        """
        spec = run.spec
        dataset = self._source(run.group).dataset
        if spec.scoring:
            dataset.subset(spec.train_size, spec.test_size).check_test_set(spec.dataset)
        users_measures = [name for name, _ in spec.valuation.measures if name in self.code]
        if users_measures:
            from fedsweep.federation.measures import check_measure

            players = spec.participation or spec.clients
            with contextlib.chdir(self.files.start_of(spec.training.model)):
                network = network_of(spec.training, dataset, spec.standardize is None)
                for name in users_measures:
                    check_measure(name, network, players, spec.metrics)

    def _check_clients(self, run: Run) -> None:
        """Make a run's clients once, to refuse a split or a scenario that its data cannot serve."""
        from fedsweep.federation.clients import clients_of

        spec = run.spec
        dataset = self._source(run.group).dataset
        with errors_about(f"datasets.{spec.dataset}"):
            if spec.scenario.scale and dataset.integers and spec.standardize is False:
                raise InputError("its examples are ids, to which feature_noise cannot add noise")
            clients_of(spec, dataset.subset(spec.train_size, spec.test_size))

    def _check_imported_strategies(self) -> None:
        """Try a round of each Flower strategy, with the fewest clients that any dataset has."""
        for number, point in enumerate(self.points):
            for entry in point.config.strategies:
                if entry.strategy().imported:
                    from fedsweep.flower.rule import check_strategy

                    names = point.config.datasets
                    fewest = min(len(self._client_names((name, number))) for name in names)
                    check_strategy(entry.strategy(), fewest)

    def datasets(self) -> dict[str, dict[str, Any]]:
        """Return a description of each dataset by its name, for ``fedsweep check`` to show.

        Each is a dict of the numbers of "train" and "test" rows, the "shape" of one example, and
        the number of "classes". For regression, ``"labels": "amounts"`` replaces the last.
        """
        descriptions = {}
        for name in self.config.datasets:
            dataset = self._source((name, 0)).dataset
            train, test = self._sizes((name, 0))
            labels = {"labels": "amounts"} if dataset.regression else {"classes": dataset.classes}
            descriptions[name] = {
                "train": train,
                "test": test,
                "shape": list(dataset.shape),
                **labels,
            }
        return descriptions

    def reading_changes(self, dataset: str, format: int) -> list[str]:
        """Return notes on why a dataset's file may be parsed differently now than for earlier runs.

        ``dataset`` is its name, and ``format`` is the version number of the format in which those
        runs were stored.
        """
        return self.sources.logs.get(dataset, Log()).changes(format)

    def remarks(self) -> dict[str, Any]:
        """Return facts about each dataset that names its own clients, by the dataset's name.

        Each is a dict of the "notes" and "warnings" from reading it, "by_rows" (the shares that
        ``fedsweep value`` gives the clients from their rows without training, or None), and
        "random_labels" (the clients whose labels look random, if there are any).
        """
        remarks: dict[str, dict[str, Any]] = {}
        varied = any(key.startswith("datasets.") for key in self.config.grid or ())
        for name, dataset in self.points[0].config.datasets.items():
            if dataset.named:
                found = RowFindings() if varied else self.sources.open(name, dataset).by_rows
                log = self.sources.logs[name]
                remarks[name] = {
                    "notes": log.notes,
                    "warnings": log.warnings,
                    "by_rows": found.shares,
                }
                if found.random_labels:
                    remarks[name]["random_labels"] = found.random_labels
        return remarks

    def cost_key(self, run: Run) -> Hashable:
        """Return a key that is equal for runs that are timed together, whatever their seeds.

        Such runs have the same dataset, model and amount of local training, so timing one estimates
        the cost of all.
        """
        return (*cast(tuple[Any, ...], run.group)[:5], run.spec.retrains)

    def _sizes(self, group: Any) -> tuple[int, int]:
        """Return the numbers of training and test rows that a group's runs use.

        ``group`` is a tuple that starts with the dataset's name and the index of a combination of
        the values in the config's ``grid``.
        """
        config = self._dataset_config(group)
        dataset = self._source(group).dataset
        return config.train_size or len(dataset.y_train), config.test_size or len(dataset.y_test)

    def shrunk(self, run: Run, fraction: float, steps: int) -> tuple[Run, float]:
        """Return a small version of a run for timing, together with ``fraction``.

        The small run has at most ``steps`` rounds, and about ``fraction`` of the rows and local
        steps.
        """
        train, test = (math.ceil(fraction * size) for size in self._sizes(run.group))
        train = max(train, run.spec.clients)
        rounds = min(steps, run.spec.rounds)
        if run.spec.scoring or run.spec.named:  # Some metrics need a test set of two classes.
            labels = self.dataset(run).subset(None, test).y_test
            test = test if labels.min() < labels.max() else self._sizes(run.group)[1]
        spec = replace(run.spec, rounds=rounds, train_size=train, test_size=test)
        if spec.training.local_steps:
            local_steps = math.ceil(fraction * spec.training.local_steps)
            spec = replace(spec, training=replace(spec.training, local_steps=local_steps))
        if spec.split.per_client:  # A sample may have too few rows of a class.
            spec = replace(spec, split=Split())
        axes = run.axes | {"rounds": rounds}
        return replace(run, axes=axes, spec=spec, steps=spec.steps), fraction

    def modules(self) -> list[Path]:
        """Return the user's Python files and packages that workers must be able to import."""
        return sorted({path for code in self.code.values() for path in code.shipped})

    def paths(self) -> list[str]:
        """Return the files and folders of data that the config names, as it spells them."""
        paths: list[Any] = []
        for point in self.points:
            for dataset in point.config.datasets.values():
                paths += [dataset.path, dataset.test, *dataset.files.values()]
                # Any argument of a loader that names something readable counts as a path.
                for argument in UserFunction.of(dataset.loader or "").args.values():
                    if isinstance(argument, str) and os.access(self.folder / argument, os.R_OK):
                        paths.append(argument)
            for entry in point.config.strategies:
                paths += point.config.training_for(entry).files or ()
        return list(dict.fromkeys(path for path in paths if path))

    def code_files(self) -> dict[Path, Path]:
        """Return the user's Python modules and packages that the sweep needs, loaders included.

        A loader is a function that returns a dataset. Each key is the path where the config expects
        the code, in ``module_folder``, and its value is the path where the code now lies.
        """
        shipped = set(self.modules())
        for point in self.points:
            for dataset in point.config.datasets.values():
                if dataset.loader:
                    loader = UserFunction.of(dataset.loader)
                    shipped.update(locate(loader.name, self.module_folder).shipped)
        return {self.module_folder / path.name: path for path in shipped}

    def data_for(self, group: Any) -> Dataset | Sites:
        """Return the data that workers need for a group of runs on one dataset.

        ``group`` is a tuple that starts with the dataset's name and the index of a combination of
        the values in the config's ``grid``. If the dataset names its clients, the result is
        ``Sites``, which holds examples with the client that owns each.
        """
        return self._source(group).sites or self._source(group).dataset

    def dataset(self, run: Run) -> Dataset:
        """Return a run's whole dataset, with the clients and the test set that its seed draws."""
        data = self.data_for(run.group)
        return data.dataset(run.spec.seed) if isinstance(data, Sites) else data

    @classmethod
    def executor(cls) -> type[Executor]:
        """Return the class that runs a shard. Importing it loads PyTorch.

        A shard is the batch of runs that one Ray task executes.
        """
        from fedsweep.sweep.executor import FederationExecutor

        return FederationExecutor

    def executor_options(self) -> dict[str, Any]:
        """Return extra keyword arguments for the class that trains the runs on a worker.

        "backend" is the config's choice of the implementation that trains the models, and "files"
        holds the files that the user's models read.
        """
        return {"backend": self.config.resources.backend, "files": self.files}


def _builtin_model_size(
    model: str, name: str, dataset: DatasetConfig, source: DatasetSource | None
) -> ModelSize | None:
    """Return a built-in model's size on the dataset ``name``, or None if it is not known yet."""
    is_builtin = not (dataset.path or dataset.loader or dataset.named)
    facts = source or (BUILTINS[name] if is_builtin else None)
    if facts is None or ":" in model:
        return None
    return MODELS[default_model(facts.shape) if model == "auto" else model].size(
        facts.shape, facts.classes
    )


def _examples_trained(spec: RunSpec, training_rows: int) -> int:
    """Return about how many examples, with repeats, a run trains on over all its rounds."""
    per_round = spec.local_training(1).examples(training_rows)
    if spec.training.local_steps:  # Every client takes that many steps.
        per_round *= spec.clients
    if spec.retrains:  # A client is in half of all coalitions.
        per_round *= spec.coalitions // 2
    taking_part = spec.participation or spec.clients
    return spec.rounds * per_round * taking_part // spec.clients


def _import_paths(strategy: Strategy) -> Iterator[str]:
    """Yield a strategy's name, and the import paths of any that it wraps, except Flower's own."""
    yield strategy.name
    inner = strategy.inner
    while inner:
        path = inner.name if ":" in inner.name else ":".join(inner.name.rsplit(".", 1))
        if ":" in path and not path.startswith("flwr."):
            yield path
        inner = inner.inner


def _refuse_identical_strategies(methods: Methods) -> None:
    """Refuse two strategies that differ only in their titles, as their runs would be the same."""
    first_titles: dict[str, str] = {}
    for title, (strategy, training) in methods.items():
        key = repr((strategy.name, sorted(strategy.args.items()), training))
        first = first_titles.setdefault(key, title)
        if first != title:
            raise InputError(
                f"the strategies {first!r} and {title!r} have the same settings, so they would be "
                "the same runs; use `replicates` to repeat a strategy"
            )
