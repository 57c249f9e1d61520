"""Running what a sweep lacks. The driver alone writes: first the record, then MLflow."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from fedsweep.errors import InputError, unknown
from fedsweep.results.record import Record
from fedsweep.results.status import status_of
from fedsweep.sweep import outputs
from fedsweep.sweep.capacity import resource_request
from fedsweep.sweep.cluster import connected
from fedsweep.sweep.kinds import parse_study, read_study
from fedsweep.sweep.planning import Shard, asks_for_gpus, plan_frame, shards
from fedsweep.sweep.progress import Bars
from fedsweep.sweep.study import Run, Study
from fedsweep.tracking.address import trust_address
from fedsweep.tracking.store import Store
from fedsweep.trust import trust

if TYPE_CHECKING:
    from fedsweep.tracking.follower import Follower


def run(
    config: str | Path,
    out: str | Path | None = None,
    *,
    address: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    report: bool = True,
) -> dict[str, Any]:
    """Run a config's missing runs into the folder ``out``, log them, and write the report.

    ``out`` defaults to ``sweeps/<config's file name>``. Without ``address``, Ray starts on this
    machine. ``overrides`` replace config values by dotted key. Returns what ``status`` does, with
    the ``report``'s path and its ``summary`` if there is one. Failed runs raise nothing.
    """
    study = read_study(config, overrides)
    record = Record(default_folder(config) if out is None else out)
    if record.exists() and (kind := record.manifest["kind"]) != study.kind:
        raise InputError(f"{record.folder} holds a {kind} study; choose another --out")
    if record.exists() and "config" not in record.manifest:
        raise InputError(f"{record.folder} holds a recorded federation; choose another --out")
    if (record.folder / "report").exists() and not (record.folder / "shards").exists():
        raise InputError(f"{record.folder} has a report folder of its own; choose another --out")
    return _drive(study, study.identified(), record, address, report, partial(_own_store, record))


def _own_store(record: Record) -> Store:
    """The address in a config that the user runs is one that they have chosen."""
    trust_address(record)
    return Store(record)


def default_folder(config: str | Path) -> Path:
    return Path("sweeps") / Path(config).stem


def rerun(
    folder: str | Path,
    shard: str | None = None,
    *,
    address: str | None = None,
    report: bool = True,
    tracking_uri: str | None = None,
) -> dict[str, Any]:
    """Run a sweep's failed and missing runs again, or only those of one shard. See ``run``.

    This trusts the folder: it imports the modules that it names, and unpickles its checkpoints.
    """
    record = Record.open(folder)
    manifest, plan = record.manifest, record.plan()
    if "config" not in manifest:
        raise InputError(f"{folder} holds a recorded federation or a search, not a sweep to rerun")
    if shard is not None and shard not in plan["shard"]:
        raise unknown("shard", shard, plan["shard"].unique(maintain_order=True).head(20))
    content = {"kind": manifest["kind"], **manifest["config"]}
    study = parse_study(content, record.config_folder, record.folder / "sweep.json")
    runs = study.identified()
    if {run.run_id for run in runs} != set(plan["run_id"]):
        raise InputError(
            "the sweep's data or code has changed since it was planned, so no result would be "
            "reused; `fedsweep run` its config to start on the new version"
        )
    if not plan_frame(study, runs, [Shard("", runs)]).drop("shard").equals(plan.drop("shard")):
        raise InputError(
            f"sweep.json and plan.parquet in {folder} disagree, so one is damaged; `fedsweep run` "
            "the config again, which keeps every result"
        )
    only = None if shard is None else set(plan.filter(shard=shard)["run_id"])
    store = Store(record, tracking_uri, strangers=True)
    trust(record.folder)
    return _drive(study, runs, record, address, report, lambda: store, only)


def _drive(
    study: Study,
    runs: list[Run],
    record: Record,
    address: str | None,
    report: bool,
    open_store: Callable[[], Store],
    only: set[str] | None = None,
) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        # A new folder appears only once the input has passed its checks.
        if existing := record.exists():
            stack.enter_context(record.lock())
        layout = shards(study, runs, asks_for_gpus(study))
        plan = plan_frame(study, runs, layout)
        survey = record.survey(plan)
        missing = set(survey.runs.filter(pl.col("file").is_null())["run_id"])
        missing = missing if only is None else missing & only
        if missing:
            study.check([run for run in runs if run.run_id in missing])
        if not existing:
            stack.enter_context(record.lock())
        bars = stack.enter_context(Bars())
        for path in survey.damaged:
            bars.say(f"{path} is damaged: it moves to damaged/ and its runs are run again.")
        record.tidy(survey.damaged)
        _write_plan(study, record, plan)
        bars.say(f"{study.config.name}: {len(runs):,} runs, {len(missing):,} to do.")
        if not any(record.folder.glob("checkpoints/*")):
            trust(record.folder)

        store = open_store()
        bars.say(store.note)
        stack.enter_context(store.lock(wait=True))
        if missing:
            follower = _execute(study, runs, layout, missing, store, address, bars, stack)
        written = outputs.refresh_report(record) if report else None
        if missing:
            follower.finish()
            logged = outputs.settle(store, follower.error, bars)
        else:
            logged = outputs.sync_if_behind(store, bars)
        if written and logged:
            outputs.try_to_attach(store, bars)
    extra = {"report": str(written.page), "summary": written.summary} if written else {}
    return status_of(record) | extra


def _write_plan(study: Study, record: Record, plan: pl.DataFrame) -> None:
    manifest = {
        "kind": study.kind,
        "name": study.config.name,
        "config": study.config.model_dump(mode="json", exclude_none=True),
        "config_folder": str(study.folder),
    }
    record.write_plan(manifest, plan)


def _execute(
    study: Study,
    runs: list[Run],
    layout: list[Shard],
    missing: set[str],
    store: Store,
    address: str | None,
    bars: Bars,
    stack: contextlib.ExitStack,
) -> "Follower":
    """Compute and store the missing runs. MLflow may still be catching up on return."""
    record = store.record
    with connected(address, study.modules()) as private:
        from fedsweep.sweep.scheduler import Scheduler

        request = resource_request(study.config.resources, study.uses_gpu, bool(address), bars.say)
        if bool(request["num_gpus"]) != asks_for_gpus(study):  # The cluster has some unasked.
            layout = shards(study, runs, on_gpu=bool(request["num_gpus"]))
            _write_plan(study, record, plan_frame(study, runs, layout))
        todo = [Shard(s.name, [run for run in s.runs if run.run_id in missing]) for s in layout]
        todo = [shard for shard in todo if shard.runs]

        work = bars.add("Rounds" if study.uses_gpu else "Steps", sum(s.steps for s in todo))
        scheduler = Scheduler(study, record, request, partial(bars.update, work), bars.say, private)
        scheduler.start(todo)

        # Importing MLflow takes seconds, which the workers spend starting.
        from fedsweep.tracking.follower import Follower

        logging = bars.add("Runs in MLflow", len(runs))
        follower = Follower(store, study.entries, lambda n: bars.update(logging, completed=n))
        stack.callback(follower.abandon)
        surveyed = record.survey().runs
        follower.add(surveyed.filter(~pl.col("run_id").is_in(missing)))
        with contextlib.closing(scheduler.outcomes()) as outcomes:
            for finished in _store(record, surveyed, todo, outcomes):
                follower.add(finished)
    return follower


def _store(
    record: Record, surveyed: pl.DataFrame, todo: list[Shard], outcomes: Iterator[Any]
) -> Iterator[pl.DataFrame]:
    """Write each outcome, and yield its runs as a survey would now show them."""
    planned = surveyed.drop("status", "file", "error").partition_by("shard", as_dict=True)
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
