"""Computing a sweep's missing runs. The driver alone writes: first the record, then MLflow."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import polars as pl

from fedsweep.progress import Bars
from fedsweep.results.record import Record
from fedsweep.runner.capacity import resource_request
from fedsweep.runner.cluster import connected
from fedsweep.runner.shards import Shard, asks_for_gpus, plan_frame, shards
from fedsweep.runner.study import Run, Study
from fedsweep.tracking.logger import BackgroundLogger
from fedsweep.tracking.store import Store


def write_plan(
    study: Study, record: Record, plan: pl.DataFrame, without: set[str] | None = None
) -> None:
    """The manifest holds the study's config, but for the sections in ``without``."""
    manifest = {
        "kind": study.kind,
        "name": study.config.name,
        "config": study.config.model_dump(mode="json", exclude_none=True, exclude=without),
        "config_folder": str(study.folder),
    }
    record.write_plan(manifest | ({"read": read} if (read := study.remarks()) else {}), plan)


class Work:
    """A study's runs divided into shards, and which of them, or of ``only`` those, are missing."""

    def __init__(
        self, study: Study, runs: list[Run], record: Record, only: set[str] | None = None
    ) -> None:
        self.study, self.runs, self.record = study, runs, record
        self._lay_out(asks_for_gpus(study))
        scan = record.scan(self.plan)
        self.damaged = scan.damaged
        unstored = set(scan.runs.filter(pl.col("file").is_null())["run_id"])
        self.missing = unstored if only is None else unstored & only

    def _lay_out(self, on_gpu: bool) -> None:
        self.layout = shards(self.study, self.runs, on_gpu)
        self.plan = plan_frame(self.study, self.runs, self.layout)

    def write_plan(self) -> None:
        """Make this the folder's plan, and set damaged results aside."""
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
        """Compute, store and log the missing runs. MLflow may still be catching up on return."""
        with (
            connected(address, self.study.modules(), imports) as private,
            contextlib.closing(self.computed(bool(address), private, bars)) as work,
        ):
            earlier = next(work)
            logging = bars.add("Runs in MLflow", len(self.runs))
            logger = BackgroundLogger(store, lambda n: bars.update(logging, completed=n))
            stack.callback(logger.abandon)
            for finished in chain([earlier], work):
                logger.add(finished)
        return logger

    def computed(
        self, joined: bool, private: bool, bars: Bars, title: str | None = None
    ) -> Generator[pl.DataFrame, None, None]:
        """Compute and store the missing runs on the connected Ray, and yield them as scanned.

        The runs that were not missing come first, as soon as the work has been handed out.
        """
        from fedsweep.runner.scheduler import Scheduler

        study, record, missing = self.study, self.record, self.missing
        request = resource_request(study.config.resources, study.uses_gpu, joined, bars.say_once)
        if bool(request["num_gpus"]) != asks_for_gpus(study):  # The cluster has some unasked.
            self._lay_out(on_gpu=bool(request["num_gpus"]))
            self.write_plan()
        todo = [
            Shard(s.name, [run for run in s.runs if run.run_id in missing]) for s in self.layout
        ]
        todo = [shard for shard in todo if shard.runs]

        bar = bars.add(
            title or ("Rounds" if study.uses_gpu else "Steps"), sum(s.steps for s in todo)
        )
        scheduler = Scheduler(study, record, request, partial(bars.update, bar), bars, private)
        scheduler.start(todo)
        scanned = record.scan().runs
        yield scanned.filter(~pl.col("run_id").is_in(missing))
        with contextlib.closing(scheduler.outcomes()) as outcomes:
            yield from _store(record, scanned, todo, outcomes)


def _store(
    record: Record, scanned: pl.DataFrame, todo: list[Shard], outcomes: Iterator[Any]
) -> Iterator[pl.DataFrame]:
    """Write each outcome, and yield its runs as a scan would now show them."""
    planned = scanned.drop("status", "file", "error").partition_by("shard", as_dict=True)
    left = Counter({shard.name: len(shard.runs) for shard in todo})
    errors: dict[str, dict[str, str]] = defaultdict(dict)
    for shard, outcome in outcomes:
        rows: list[Any] = [(run, "failed", None, why) for run, why in outcome.errors.items()]
        if outcome.rows is not None:
            file = record.write_results(shard.name, outcome.rows).name
            rows += [(*row, file, None) for row in outcome.rows.select("run_id", "status").rows()]
        errors[shard.name] |= outcome.errors
        record.write_failures(shard.name, errors[shard.name])
        left[shard.name] -= len(shard.runs)
        if not left[shard.name]:
            record.checkpoint(shard.name).unlink(missing_ok=True)
        schema = dict.fromkeys(("run_id", "status", "file", "error"), pl.String)
        yield planned[shard.name,].join(pl.DataFrame(rows, schema, orient="row"), on="run_id")
