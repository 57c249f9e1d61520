"""Computing the runs that a sweep's folder lacks.

This code runs in Ray's driver, which is the only process that writes. It stores each result in the
folder first, and then logs it to MLflow.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import polars as pl

from fedsweep.progress import Bars
from fedsweep.results.record import Record
from fedsweep.runner.capacity import memory_request, resource_request
from fedsweep.runner.cluster import connected
from fedsweep.runner.shards import Shard, asks_for_gpus, plan_frame, shards
from fedsweep.runner.study import Run, Study
from fedsweep.tracking.logger import BackgroundLogger
from fedsweep.tracking.store import Store

_OUTCOME_SCHEMA = dict.fromkeys(("run_id", "status", "file", "error"), pl.String)


def write_plan(
    study: Study, record: Record, plan: pl.DataFrame, without: set[str] | None = None
) -> None:
    """Write the table of planned runs ``plan``, and their config, into the sweep folder ``record``.

    ``study`` holds the parsed config, and any notes from reading its data are saved too.
    ``without`` names sections of the config to leave out.
    """
    manifest = {
        "kind": study.kind,
        "name": study.config.name,
        "config": study.config.model_dump(mode="json", exclude_none=True, exclude=without),
        "config_folder": str(study.folder),
    }
    if remarks := study.remarks():
        manifest["read"] = remarks
    record.write_plan(manifest, plan)


class Work:
    """A study's runs, divided into shards, with methods to compute those that have no result yet.

    Args:
        study: The parsed config.
        runs: All of the study's runs, with their ids.
        record: The sweep's folder.
        only: If given, no run is computed unless its id is in this set.

    Attributes:
        layout: The shards, which together hold all the runs.
        plan: A row for each run, as the folder stores it.
        missing: The ids of the runs to compute.
        damaged: The folder's result files that fail their checksum.
    """

    def __init__(
        self, study: Study, runs: list[Run], record: Record, only: set[str] | None = None
    ) -> None:
        """Divide ``runs`` into batches, and find those with no result in the folder ``record``.

        ``study`` is the parsed config that the runs come from. If ``only`` is given, just the runs
        with those ids will be computed.
        """
        self.study = study
        self.runs = runs
        self.record = record
        self._divide_into_shards(on_gpu=asks_for_gpus(study))
        scan = record.scan(self.plan)
        self.damaged = scan.damaged
        without_result = set(scan.runs.filter(pl.col("file").is_null())["run_id"])
        if study.saves_models:  # A run that was stored without its model is trained again.
            without_result |= set(scan.runs.filter(status="done")["run_id"]) - record.saved_models()
        self._logger: BackgroundLogger | None = None
        self.missing = without_result if only is None else without_result & only

    def _divide_into_shards(self, on_gpu: bool) -> None:
        """Divide the runs into shards (batches for one Ray task) of a size for GPUs or for CPUs.

        This sets ``layout`` to the list of shards, and ``plan`` to the table with a row per run.
        """
        self.layout = shards(self.study, self.runs, on_gpu)
        self.plan = plan_frame(self.study, self.runs, self.layout)

    def write_plan(self) -> None:
        """Write the table of planned runs and the config into the sweep's folder.

        Result files that fail their checksum are first moved to damaged/.
        """
        self.record.tidy(self.damaged)
        self.damaged = []
        write_plan(self.study, self.record, self.plan)

    def execute(
        self,
        store: Store,
        address: str | None,
        bars: Bars,
        stack: contextlib.ExitStack,
        imports: Sequence[str] = (),
    ) -> BackgroundLogger:
        """Connect to Ray, compute and store the missing runs, and queue all runs for MLflow.

        Args:
            store: The MLflow store to log to.
            address: The Ray cluster to join, or None to start a private Ray.
            bars: Shows the progress.
            stack: Logging is abandoned when this closes.
            imports: Modules to import while a private Ray starts.

        Returns:
            The logger, which may still be catching up. Call its ``finish`` to wait for that.
        """
        with (
            connected(address, self.study.modules(), imports) as private,
            contextlib.closing(self.computed(bool(address), private, bars)) as batches,
        ):
            not_missing = next(batches)
            mlflow_bar = bars.add("Runs in MLflow", len(self.runs))
            logger = BackgroundLogger(store, lambda count: bars.update(mlflow_bar, completed=count))
            stack.callback(logger.abandon)
            self._logger = logger
            for runs in chain([not_missing], batches):
                logger.add(runs)
        return logger

    def computed(
        self, joined: bool, private: bool, bars: Bars, title: str | None = None
    ) -> Generator[pl.DataFrame, None, None]:
        """Compute and store the missing runs on the connected Ray, and yield them as they finish.

        The missing runs are those with no stored result. Each frame has a row per run, with its
        settings and status, as in ``Record.scan().runs``. The first holds the runs that were not
        missing, and comes as soon as the work has been handed out.

        Args:
            joined: Whether the user named a cluster, which may be able to add nodes.
            private: Whether Ray was started for this work alone.
            bars: Shows the progress.
            title: The progress bar's title, in place of "Rounds" or "Steps".
        """
        from fedsweep.runner.scheduler import Scheduler

        study = self.study
        request = resource_request(study.config.resources, study.uses_gpu, joined, bars.say_once)
        request |= memory_request(request, study.worker_memory(self.runs))
        on_gpu = bool(request["num_gpus"])
        # A cluster's GPUs are used even if the config does not mention them.
        if on_gpu != asks_for_gpus(study):
            self._divide_into_shards(on_gpu)
            self.write_plan()
        to_do = self._missing_shards()

        default_title = "Rounds" if study.uses_gpu else "Steps"
        bar = bars.add(title or default_title, sum(shard.steps for shard in to_do))
        scheduler = Scheduler(
            study,
            self.record,
            request,
            partial(bars.update, bar),
            bars,
            private,
            self._show_running,
        )
        scheduler.start(to_do)
        scanned = self.record.scan().runs
        yield scanned.filter(~pl.col("run_id").is_in(self.missing))
        with contextlib.closing(scheduler.outcomes()) as outcomes:
            yield from _store_outcomes(self.record, scanned, to_do, outcomes)

    def _show_running(self, rows: pl.DataFrame) -> None:
        """Queue the results so far of running runs for MLflow, if this work is being logged."""
        if self._logger is not None:
            added = [column for column in rows.columns if column not in self.plan.columns]
            self._logger.add_running(self.plan.join(rows.select("run_id", *added), on="run_id"))

    def _missing_shards(self) -> list[Shard]:
        """Return the shards (batches of runs), each with only the runs still to be computed.

        A shard that has no such run is left out.
        """
        reduced = [
            Shard(shard.name, [run for run in shard.runs if run.run_id in self.missing])
            for shard in self.layout
        ]
        return [shard for shard in reduced if shard.runs]


def _store_outcomes(
    record: Record, scanned: pl.DataFrame, to_do: list[Shard], outcomes: Iterator[Any]
) -> Iterator[pl.DataFrame]:
    """Save results and failures as they arrive, and yield each batch of runs with its new status.

    ``outcomes`` are pairs of a shard (a batch of runs), or part of one, and its ``ShardResult``.
    They are written to the sweep folder ``record``.

    ``scanned`` is the table of all planned runs, and each frame yielded has a shard's rows of it
    with new ``status``, ``file`` and ``error`` columns. ``to_do`` lists the shards being computed.
    A shard's checkpoint is deleted once all its runs there have an outcome.
    """
    plan_by_shard = scanned.drop("status", "file", "error").partition_by("shard", as_dict=True)
    runs_left = Counter({shard.name: len(shard.runs) for shard in to_do})
    errors_by_shard: dict[str, dict[str, str]] = defaultdict(dict)
    for shard, outcome in outcomes:
        rows: list[Any] = [
            (run_id, "failed", None, cause) for run_id, cause in outcome.errors.items()
        ]
        for run_id, content in outcome.models.items():
            record.write_model(run_id, content)
        if outcome.rows is not None:
            file = record.write_results(shard.name, outcome.rows).name
            for run_id, status in outcome.rows.select("run_id", "status").rows():
                rows.append((run_id, status, file, None))
        errors_by_shard[shard.name] |= outcome.errors
        record.write_failures(shard.name, errors_by_shard[shard.name])
        runs_left[shard.name] -= len(shard.runs)
        if not runs_left[shard.name]:
            record.checkpoint(shard.name).unlink(missing_ok=True)
        statuses = pl.DataFrame(rows, _OUTCOME_SCHEMA, orient="row")
        yield plan_by_shard[(shard.name,)].join(statuses, on="run_id")
