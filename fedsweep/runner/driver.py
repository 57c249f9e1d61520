"""Computing a sweep's missing runs. The driver alone writes: first the record, then MLflow."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import polars as pl

from fedsweep.progress import Bars
from fedsweep.results.record import Record
from fedsweep.runner.capacity import resource_request
from fedsweep.runner.cluster import connected
from fedsweep.runner.shards import Shard, asks_for_gpus, plan_frame, shards
from fedsweep.runner.study import Run, Study
from fedsweep.tracking.store import Store

if TYPE_CHECKING:
    from fedsweep.tracking.logger import BackgroundLogger, Describe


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


def execute(
    study: Study,
    runs: list[Run],
    layout: list[Shard],
    missing: set[str],
    store: Store,
    describe: "Describe",
    address: str | None,
    bars: Bars,
    stack: contextlib.ExitStack,
) -> "BackgroundLogger":
    """Compute and store the missing runs. MLflow may still be catching up on return."""
    with connected(address, study.modules()) as private:
        work = computed(study, runs, layout, missing, store.record, bool(address), private, bars)
        with contextlib.closing(work):
            earlier = next(work)
            # Importing MLflow takes seconds, which the workers spend starting.
            from fedsweep.tracking.logger import BackgroundLogger

            logging = bars.add("Runs in MLflow", len(runs))
            logger = BackgroundLogger(store, describe, lambda n: bars.update(logging, completed=n))
            stack.callback(logger.abandon)
            for finished in chain([earlier], work):
                logger.add(finished)
    return logger


def computed(
    study: Study,
    runs: list[Run],
    layout: list[Shard],
    missing: set[str],
    record: Record,
    joined: bool,
    private: bool,
    bars: Bars,
    title: str | None = None,
) -> Generator[pl.DataFrame, None, None]:
    """Compute and store the missing runs on the Ray that is connected, and yield them as scanned.

    The runs that were not missing come first, as soon as the work has been handed out.
    """
    from fedsweep.runner.scheduler import Scheduler

    request = resource_request(study.config.resources, study.uses_gpu, joined, bars.say_once)
    if bool(request["num_gpus"]) != asks_for_gpus(study):  # The cluster has some unasked.
        layout = shards(study, runs, on_gpu=bool(request["num_gpus"]))
        write_plan(study, record, plan_frame(study, runs, layout))
    todo = [Shard(s.name, [run for run in s.runs if run.run_id in missing]) for s in layout]
    todo = [shard for shard in todo if shard.runs]

    work = bars.add(title or ("Rounds" if study.uses_gpu else "Steps"), sum(s.steps for s in todo))
    scheduler = Scheduler(study, record, request, partial(bars.update, work), bars, private)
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
