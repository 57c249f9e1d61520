"""The vertical study: datasets × numbers of passive parties × seeds that deal out the columns."""

import io
import json
import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import polars as pl

from fedsweep.errors import InputError, about
from fedsweep.progress import Bars
from fedsweep.results.provenance import provenance
from fedsweep.runner.study import Executor, Run, Study
from fedsweep.seeds import digest
from fedsweep.vertical.config import Method
from fedsweep.vertical.study.config import TableConfig, VerticalConfig
from fedsweep.vertical.study.experiment import deal, experiment_coalitions
from fedsweep.vertical.study.pool import Pool, load_pool, synthetic_pool
from fedsweep.vertical.study.stored import PLAN_SCHEMA, to_frame
from fedsweep.vertical.trials import run_trials

RESULTS_VERSION = 1
"""Raise this when the same settings would give other scores."""


@dataclass(frozen=True)
class Spec:
    """All that decides a run's scores. The metric does not, since every metric is stored."""

    dataset: str
    data: str
    parties: int
    seed: int
    method: Method

    @property
    def settings(self) -> dict[str, Any]:
        return {**vars(self), "method": self.method.model_dump()}

    @property
    def run_id(self) -> str:
        return digest("vertical", RESULTS_VERSION, self.settings)[:16]


class VerticalExecutor(Executor):
    """A run is one step, from its ``Spec`` to its stored row."""

    def __init__(self, specs: list[Spec], data: Pool, gpu_fraction: float) -> None:
        self.pool = data

    def start(self, spec: Spec) -> Spec:
        return spec

    def advance(self, states: list[Spec]) -> list[pl.DataFrame]:
        return [self._run(spec) for spec in states]

    def remaining(self, state: Spec | pl.DataFrame) -> int:
        return int(isinstance(state, Spec))

    def results(self, states: list[pl.DataFrame]) -> pl.DataFrame:
        return pl.concat(states)

    def dump(self, states: dict[str, Spec | pl.DataFrame]) -> bytes:
        buffer = io.BytesIO()
        pl.concat(row for row in states.values() if not isinstance(row, Spec)).write_parquet(buffer)
        return buffer.getvalue()

    def load(self, checkpoint: bytes) -> dict[str, pl.DataFrame]:
        return {row["run_id"][0]: row for row in pl.read_parquet(checkpoint).iter_slices(1)}

    def _run(self, spec: Spec) -> pl.DataFrame:
        data = deal(self.pool, spec.parties, spec.seed)
        coalitions = experiment_coalitions(spec.parties, spec.method.retrain)
        trials = run_trials(data, spec.method, spec.seed, coalitions)
        return to_frame(spec.run_id, json.dumps(spec.settings), provenance("cpu"), data, trials)


class VerticalStudy(Study):
    kind = "vertical"
    config_type = VerticalConfig
    config: VerticalConfig

    @property
    def plan_schema(self) -> dict[str, Any]:
        return PLAN_SCHEMA

    @cached_property
    def pools(self) -> dict[str, Pool]:
        pools = {}
        for name, dataset in self.config.datasets.items():
            with about(f"datasets.{name}"):
                pools[name] = self._pool(dataset)
        return pools

    def _pool(self, dataset: TableConfig) -> Pool:
        if dataset.path is None:
            pool = synthetic_pool(**dataset.synthetic)
        else:
            path = self.folder / Path(dataset.path).expanduser()
            pool = load_pool(path, dataset.label, dataset.ignore, dataset)
            bars = Bars()
            for line in pool.log.for_terminal():
                bars.say(line)
        if len(pool.columns) <= (most := max(self.config.parties)):
            raise InputError(
                f"its {len(pool.columns)} columns cannot go round an active party and {most} "
                "passive ones"
            )
        return pool

    def grid(self) -> list[Run]:
        return self._runs(dict.fromkeys(self.config.datasets, ""))

    def identified(self) -> list[Run]:
        return self._runs({name: pool.fingerprint for name, pool in self.pools.items()})

    def _runs(self, fingerprints: dict[str, str]) -> list[Run]:
        config, method, runs = self.config, self.config.method, []
        for name, seed, parties in product(fingerprints, config.seeds, config.parties):
            spec = Spec(name, fingerprints[name], parties, seed, method)
            axes = {"dataset": name, "parties": parties, "seed": seed, "metric": config.metric}
            runs.append(Run(axes, spec, name, (seed, parties), run_id=spec.data and spec.run_id))
        return runs

    def work(self, runs: list[Run]) -> dict[str, int]:
        config = self.config
        sizes = {n: len(experiment_coalitions(n, config.retrain)) for n in config.parties}
        return {"trainings": config.repeats * sum(sizes[run.spec.parties] for run in runs)}

    def datasets(self) -> dict[str, dict[str, Any]]:
        return {
            name: {"rows": len(pool.labels.values), "columns": len(pool.columns)}
            | {"label": pool.labels.name}
            for name, pool in self.pools.items()
        }

    def reading_changes(self, dataset: str, format: int) -> list[str]:
        return self.pools[dataset].log.changes(format)

    def shrunk(self, run: Run, fraction: float, steps: int) -> tuple[Run, float]:
        method = run.spec.method
        fewer = method.model_copy(update={"repeats": math.ceil(fraction * method.repeats)})
        return replace(run, spec=replace(run.spec, method=fewer)), fewer.repeats / method.repeats

    def cost_key(self, run: Run) -> tuple[str, int]:
        return run.spec.dataset, run.spec.parties

    def data_for(self, group: str) -> Pool:
        return self.pools[group]

    @classmethod
    def executor(cls) -> type[Executor]:
        return VerticalExecutor
