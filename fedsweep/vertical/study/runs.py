"""Plans and computes the vertical study's runs.

There is a run for each dataset, each number of passive parties, and each seed, which decides how
the columns are partitioned among the parties.
"""

import io
import json
import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import polars as pl

from fedsweep.errors import InputError, errors_about
from fedsweep.progress import Bars
from fedsweep.results.provenance import provenance
from fedsweep.runner.study import Executor, Run, Study
from fedsweep.seeds import digest
from fedsweep.vertical.config import Method
from fedsweep.vertical.study.config import TableConfig, VerticalConfig
from fedsweep.vertical.study.experiment import experiment_coalitions, partition_columns
from fedsweep.vertical.study.pool import Pool, load_pool, synthetic_pool
from fedsweep.vertical.study.stored import PLAN_SCHEMA, to_frame
from fedsweep.vertical.trials import run_trials

RESULTS_VERSION = 1
"""Raise this when the same settings would give other scores."""


@dataclass(frozen=True)
class Spec:
    """The settings that decide a vertical run's scores.

    ``data`` is a hash of the dataset's content. The metric is not here, since every one is stored.
    """

    dataset: str
    data: str
    parties: int
    seed: int
    method: Method

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that decide a run's scores, as a dict that can be saved as JSON.

        The keys are "dataset" (its name), "data" (a hash of its content), "parties" (their number),
        "seed" and "method" (how models are trained and tested).
        """
        return {**vars(self), "method": self.method.model_dump()}

    @property
    def run_id(self) -> str:
        """A hash of the settings and the results version, which names the run."""
        return digest("vertical", RESULTS_VERSION, self.settings)[:16]


class VerticalExecutor(Executor):
    """Computes vertical runs in a worker.

    A run takes one step, so its state is first its ``Spec`` and then its row of results.
    """

    def __init__(self, specs: list[Spec], data: Pool, gpu_fraction: float) -> None:
        """Prepare a worker to compute vertical federations on ``data``, the dataset they share.

        ``specs`` (the runs' settings) and ``gpu_fraction`` are not used. They are there because
        every kind of executor is created with them.
        """
        self.pool = data

    def start(self, spec: Spec) -> Spec:
        """Return a run's state before training, which is just its settings."""
        return spec

    def advance(self, states: list[Spec]) -> list[pl.DataFrame]:
        """Train and score a whole vertical federation for each of the run settings in ``states``.

        Return a one-row table for each, with the test scores of all its coalitions.
        """
        return [self._compute_run(spec) for spec in states]

    def remaining(self, state: Spec | pl.DataFrame) -> int:
        """Return the number of steps that a run has left, which is 1 or 0.

        A run is computed in one step. Its ``state`` is its settings (a ``Spec``) before that, and
        its table of results afterwards.
        """
        return 1 if isinstance(state, Spec) else 0

    def results(self, states: list[pl.DataFrame]) -> pl.DataFrame:
        """Stack the finished runs' rows into one table."""
        return pl.concat(states)

    def dump(self, states: dict[str, Spec | pl.DataFrame]) -> bytes:
        """Return a checkpoint of the finished runs, as the bytes of a Parquet file.

        ``states`` maps each run's id to its one-row table of results, or to its settings (a
        ``Spec``) if it is not computed yet. The latter are left out.
        """
        buffer = io.BytesIO()
        pl.concat(row for row in states.values() if not isinstance(row, Spec)).write_parquet(buffer)
        return buffer.getvalue()

    def load(self, checkpoint: bytes) -> dict[str, pl.DataFrame]:
        """Return the finished runs' rows in a checkpoint, by run id."""
        return {row["run_id"][0]: row for row in pl.read_parquet(checkpoint).iter_slices(1)}

    def _compute_run(self, spec: Spec) -> pl.DataFrame:
        """Train one vertical federation, and return its coalitions' test scores as a one-row table.

        The dataset's columns are divided at random among the parties, by the seed and number of
        parties in ``spec``. A model is then trained for each needed coalition on every train/test
        split.
        """
        data = partition_columns(self.pool, spec.parties, spec.seed)
        coalitions = experiment_coalitions(spec.parties, spec.method.retrain)
        trials = run_trials(data, spec.method, spec.seed, coalitions)
        return to_frame(spec.run_id, json.dumps(spec.settings), provenance("cpu"), data, trials)


class VerticalStudy(Study):
    """A sweep of vertical federations over datasets, numbers of passive parties, and seeds."""

    kind = "vertical"
    config_type = VerticalConfig
    config: VerticalConfig

    @property
    def plan_schema(self) -> dict[str, Any]:
        """The polars column types of the table that lists a sweep's planned runs, by column name.

        The columns are "dataset", "parties" (their number), "seed" and "metric".
        """
        return PLAN_SCHEMA

    @cached_property
    def pools(self) -> dict[str, Pool]:
        """Each dataset's labels and columns by its name, which are read on first use."""
        pools = {}
        for name, dataset in self.config.datasets.items():
            with errors_about(f"datasets.{name}"):
                pools[name] = self._load_dataset(dataset)
        return pools

    def _load_dataset(self, dataset: TableConfig) -> Pool:
        """Read or generate a dataset, and refuse it unless every party can have a column."""
        if dataset.path is None:
            pool = synthetic_pool(**dataset.synthetic)
        else:
            path = self.folder / Path(dataset.path).expanduser()
            pool = load_pool(path, dataset.label, dataset.ignore, dataset)
            bars = Bars()
            for line in pool.log.for_terminal():
                bars.say(line)
        most_parties = max(self.config.parties)
        if len(pool.columns) <= most_parties:
            raise InputError(
                f"its {len(pool.columns)} columns cannot be partitioned among an active party and "
                f"{most_parties} passive ones"
            )
        return pool

    def grid(self) -> list[Run]:
        """List the sweep's runs, one for each dataset, seed and number of parties, with empty ids.

        A run's id depends on a hash of its dataset, so leaving it empty means that no data are
        read.
        """
        return self._plan_runs(dict.fromkeys(self.config.datasets, ""))

    def identified(self) -> list[Run]:
        """List the sweep's runs, one for each dataset, seed and number of parties, with their ids.

        An id is a hash of the run's settings and of its dataset's content, so this reads the
        datasets.
        """
        return self._plan_runs({name: pool.fingerprint for name, pool in self.pools.items()})

    def _plan_runs(self, fingerprints: dict[str, str]) -> list[Run]:
        """List a run for each combination of the sweep's datasets, seeds and numbers of parties.

        ``fingerprints`` maps each dataset's name to a hash of its content, which goes into the
        runs' ids. A dataset whose hash is "" gets runs with empty ids.
        """
        config = self.config
        method = config.method
        runs = []
        for name, seed, parties in product(fingerprints, config.seeds, config.parties):
            spec = Spec(name, fingerprints[name], parties, seed, method)
            axes = {"dataset": name, "parties": parties, "seed": seed, "metric": config.metric}
            run_id = spec.run_id if spec.data else ""
            runs.append(Run(axes, spec, group=name, trial=(seed, parties), run_id=run_id))
        return runs

    def work(self, runs: list[Run]) -> dict[str, int]:
        """Return how many models these runs train in all, under the key ``trainings``."""
        config = self.config
        coalitions = {n: len(experiment_coalitions(n, config.retrain)) for n in config.parties}
        return {"trainings": config.repeats * sum(coalitions[run.spec.parties] for run in runs)}

    def datasets(self) -> dict[str, dict[str, Any]]:
        """Return each dataset's numbers of rows and columns, and the name of its label."""
        return {
            name: {
                "rows": len(pool.labels.values),
                "columns": len(pool.columns),
                "label": pool.labels.name,
            }
            for name, pool in self.pools.items()
        }

    def reading_changes(self, dataset: str, format: int) -> list[str]:
        """Return why a dataset's file may be parsed differently now than for older stored runs.

        ``format`` is the version of the storage format that those runs have.
        """
        return self.pools[dataset].log.changes(format)

    def shrunk(self, run: Run, fraction: float, steps: int) -> tuple[Run, float]:
        """Return a shorter copy of a run for timing it, and the fraction of the work that it keeps.

        The copy has about ``fraction`` of the train/test splits, rounded up. ``steps`` is not used.
        """
        method = run.spec.method
        fewer = method.model_copy(update={"repeats": math.ceil(fraction * method.repeats)})
        return replace(run, spec=replace(run.spec, method=fewer)), fewer.repeats / method.repeats

    def cost_key(self, run: Run) -> tuple[str, int]:
        """Return a run's dataset and number of parties, which decide how long it takes."""
        return run.spec.dataset, run.spec.parties

    def data_for(self, group: str) -> Pool:
        """Return the dataset of this name, to be sent to the workers that compute its runs."""
        return self.pools[group]

    @classmethod
    def executor(cls) -> type[Executor]:
        """Return the class that computes this study's runs in a worker."""
        return VerticalExecutor
