"""Running what a sweep lacks."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

from fedsweep.api import mirroring, reporting
from fedsweep.api.reading import status_of
from fedsweep.api.types import Config, RunResult
from fedsweep.errors import InputError, unknown
from fedsweep.pages.result import shown
from fedsweep.progress import Bars
from fedsweep.results.outputs import check_outputs
from fedsweep.results.record import Record
from fedsweep.results.saved_report import PAGE
from fedsweep.runner.configs import parse_study, read_study
from fedsweep.runner.driver import Work
from fedsweep.runner.shards import Shard, plan_frame
from fedsweep.runner.study import Run, Study
from fedsweep.tracking.address import resolved, trust_address
from fedsweep.tracking.store import Store
from fedsweep.trust import trust

_FOR_THE_REPORT = ("scipy.stats", "pandas", "fontTools.subset")
"""The slowest of its imports, which are made while Ray starts. Unlike matplotlib, they do not look
at HOME, which is Ray's own at that time."""


def run(
    config: Config,
    out: str | Path | None = None,
    *,
    address: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    report: bool = True,
) -> RunResult:
    """Run a config's missing runs into the folder ``out``, log them, and write the report.

    ``config`` is a YAML file or a dict. ``out`` defaults to ``sweeps/`` and the file's name, or the
    dict's ``name``. Without ``address``, Ray starts on this machine. ``overrides`` replace config
    values by dotted key. Returns what ``status`` does, with the ``report``'s path and its
    ``summary`` if there is one. Failed runs raise nothing.
    """
    study = read_study(config, overrides)
    record = Record(default_folder(config, study) if out is None else out)
    record.check_usable(study.kind)
    if record.exists() and "config" not in record.manifest:
        raise InputError(f"{record.folder} holds a recorded federation; choose another --out")
    return _drive(study, study.identified(), record, address, report, partial(_own_store, record))


def _own_store(record: Record) -> Store:
    """The address in a config that the user runs is one that they have chosen."""
    trust_address(record)
    return Store(record)


def default_folder(config: Config, study: Study, suffix: str = "") -> Path:
    named = isinstance(config, Mapping)
    stem = re.sub(r"[^\w-]+", "-", study.config.name) if named else Path(str(config)).stem
    return Path("sweeps") / f"{stem}{suffix}"


def rerun(
    folder: str | Path,
    shard: str | None = None,
    *,
    address: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    report: bool = True,
    tracking_uri: str | None = None,
) -> RunResult:
    """Run a sweep's failed and missing runs again, or only those of one shard. See ``run``.

    ``overrides`` change the config that the folder holds, as to add seeds; finished runs are
    reused. This trusts the folder: it imports the modules that it names, and unpickles its
    checkpoints.
    """
    record = Record.open(folder)
    manifest, plan = record.manifest, record.plan()
    if "config" not in manifest:
        raise InputError(f"{folder} holds a recorded federation or a search, not a sweep to rerun")
    if shard is not None and shard not in plan["shard"]:
        raise unknown("shard", shard, plan["shard"].unique(maintain_order=True).head(20))
    if shard is not None and overrides:
        raise InputError("--set lays the shards out anew, so it cannot be given with --shard")
    overrides = dict(overrides or {})
    study = _stored_study(record, overrides)
    runs = study.identified()
    if not overrides:
        _check_unchanged(study, runs, record)
    elif not {run.run_id for run in runs} & set(plan["run_id"]):
        # Nothing would be reused. Unless the overrides are why, the user must hear of it.
        _check_unchanged(own := _stored_study(record, {}), own.identified(), record)
    if (uri := study.config.tracking.uri) and {"tracking", "tracking.uri"} & overrides.keys():
        tracking_uri = tracking_uri or resolved(uri, study.folder)
    only = None if shard is None else set(plan.filter(shard=shard)["run_id"])
    store = Store(record, tracking_uri, allow_untrusted_server=True)
    trust(record.folder)
    return _drive(study, runs, record, address, report, lambda: store, only)


def _stored_study(record: Record, overrides: Mapping[str, Any]) -> Study:
    content = {"kind": record.kind, **record.manifest["config"]}
    study = parse_study(content, record.config_folder, record.folder / "sweep.json", overrides)
    record.check_usable(study.kind)
    return study


def _check_unchanged(study: Study, runs: list[Run], record: Record) -> None:
    plan = record.plan()
    if {run.run_id for run in runs} != set(plan["run_id"]):
        raise InputError(
            "the sweep's data or code has changed since it was planned, so no result would be "
            "reused; `fedsweep run` its config to start on the new version"
            + "".join(f"\n{reason}" for reason in _why_afresh(study, runs, record))
        )
    if not plan_frame(study, runs, [Shard("", runs)]).drop("shard").equals(plan.drop("shard")):
        raise InputError(
            f"sweep.json and plan.parquet in {record.folder} disagree, so one is damaged; "
            "`fedsweep run` the config again, which keeps every result"
        )


def _why_afresh(study: Study, runs: list[Run], record: Record) -> Iterator[str]:
    """For each dataset whose content is not what the folder's runs were trained on."""
    try:
        stored = record.scan().runs.drop_nulls("file")
    except InputError:  # A damaged plan, which is about to be replaced.
        return
    contents: dict[str, set[str]] = {}
    for run in runs:
        contents.setdefault(run.spec.dataset, set()).add(run.spec.data)
    for (name,), own in stored.group_by("dataset", maintain_order=True):
        rows = next(record.read(own.head(1), lambda column: column == "settings"))
        if name in contents and json.loads(rows["settings"][0]).get("data") not in contents[name]:
            changes = study.reading_changes(name, record.manifest["format"])
            cause = "its file, or how it is to be read, has changed."
            if changes:
                cause = "this version of fedsweep reads it differently."
            yield (
                f"datasets.{name} starts afresh, because {cause} Its stored runs ({len(own):,}) "
                "stay in shards/, and count again once it reads as it did."
                + "".join(f"\n  {change}" for change in changes)
            )


def _drive(
    study: Study,
    runs: list[Run],
    record: Record,
    address: str | None,
    report: bool,
    open_store: Callable[[], Store],
    only: set[str] | None = None,
) -> RunResult:
    if report:
        check_outputs(record.folder / "report", [PAGE])
    with contextlib.ExitStack() as stack:
        # A new folder appears only once the input has passed its checks.
        if existing := record.exists():
            stack.enter_context(record.lock())
        work = Work(study, runs, record, only)
        if missing := work.missing:
            study.check([run for run in runs if run.run_id in missing])
        if not existing:
            stack.enter_context(record.lock())
        bars = stack.enter_context(Bars())
        for path in work.damaged:
            bars.say(f"{path} is damaged: it moves to damaged/ and its runs are run again.")
        for reason in _why_afresh(study, runs, record) if existing and missing else ():
            bars.say(reason)
        work.write_plan()
        bars.say(f"{study.config.name}: {len(runs):,} runs, {len(missing):,} to do.")
        if not any(record.folder.glob("checkpoints/*")):
            trust(record.folder)

        store = open_store()
        bars.say(store.note)
        stack.enter_context(store.lock(wait=True))
        if missing:
            logger = work.execute(store, address, bars, stack, _FOR_THE_REPORT if report else ())
        written = reporting.refresh_report(record) if report else None
        if missing:
            logger.finish()
            logged = mirroring.note_logging(store, logger.error, bars)
        else:
            logged = mirroring.sync_if_behind(store, bars)
        if written and logged:
            mirroring.try_to_attach(store, bars)
    return shown(cast(RunResult, {**status_of(record), **(written or {})}))
