"""Runs the missing runs of a sweep, logs them to MLflow, and writes the report."""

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
from fedsweep.errors import InputError, unknown_name_error
from fedsweep.pages.result import with_notebook_display
from fedsweep.progress import Bars
from fedsweep.results.outputs import check_outputs
from fedsweep.results.record import Record
from fedsweep.results.saved_report import PAGE
from fedsweep.runner.configs import parse_study, read_study
from fedsweep.runner.driver import Work
from fedsweep.runner.shards import Shard, plan_frame
from fedsweep.runner.study import Run, Study
from fedsweep.tracking.address import resolve_address, trust_address
from fedsweep.tracking.store import Store
from fedsweep.trust import trust

_REPORT_IMPORTS = ("scipy.stats", "pandas", "fontTools.subset")
"""The report's slowest imports, which are made while Ray starts. Unlike matplotlib, they do not
look at HOME, which is Ray's own at that time."""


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
    open_store = partial(_open_trusted_store, record)
    return _run_missing(study, study.identified(), record, address, report, open_store)


def _open_trusted_store(record: Record) -> Store:
    """Open a sweep's MLflow store, and remember its address as one that the user trusts."""
    # The address in a config that the user runs is one that they have chosen.
    trust_address(record)
    return Store(record)


def default_folder(config: Config, study: Study, suffix: str = "") -> Path:
    """Return the folder for a sweep's results when the user names none: ``sweeps/NAME``.

    If ``config`` is a file's path, NAME is the file's name without its extension. If it is a dict,
    NAME is the sweep's name in ``study``, the parsed config, with hyphens for unsafe characters.
    ``suffix``, such as "-search", is appended.
    """
    if isinstance(config, Mapping):
        stem = re.sub(r"[^\w-]+", "-", study.config.name)
    else:
        stem = Path(str(config)).stem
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
    """Compute the failed and missing runs of the sweep in ``folder``, and return its status.

    ``shard`` is the name of one batch of runs, as ``status`` shows it, and limits the work to that
    batch. ``overrides`` change the config that the folder holds, for example to add seeds; finished
    runs are reused. ``address`` is the Ray cluster to join, ``report`` says whether to write the
    report, and ``tracking_uri`` is the MLflow address to log to.

    The result is as in ``run``: a dict of counts of runs by status, any failures, and the report's
    path and summary. This trusts the folder: it imports the modules that the folder names, and
    unpickles its checkpoints.
    """
    record = Record.open(folder)
    manifest = record.manifest
    plan = record.plan()
    if "config" not in manifest:
        raise InputError(f"{folder} holds a recorded federation or a search, not a sweep to rerun")
    if shard is not None and shard not in plan["shard"]:
        raise unknown_name_error("shard", shard, plan["shard"].unique(maintain_order=True).head(20))
    if shard is not None and overrides:
        raise InputError("--set lays the shards out anew, so it cannot be given with --shard")
    overrides = dict(overrides or {})
    study = _stored_study(record, overrides)
    runs = study.identified()
    if not overrides:
        _check_unchanged(study, runs, record)
    elif not {run.run_id for run in runs} & set(plan["run_id"]):
        # Nothing would be reused. Unless the overrides are why, the user must hear of it.
        unmodified = _stored_study(record, {})
        _check_unchanged(unmodified, unmodified.identified(), record)
    overrides_tracking = "tracking" in overrides or "tracking.uri" in overrides
    if overrides_tracking and study.config.tracking.uri and not tracking_uri:
        tracking_uri = resolve_address(study.config.tracking.uri, study.folder)
    only = None if shard is None else set(plan.filter(shard=shard)["run_id"])
    store = Store(record, tracking_uri, allow_untrusted_server=True)
    trust(record.folder)
    return _run_missing(study, runs, record, address, report, lambda: store, only)


def _stored_study(record: Record, overrides: Mapping[str, Any]) -> Study:
    """Parse the config that a sweep's folder holds, with ``overrides`` applied by dotted key.

    ``record`` is the sweep's folder of results. The result is a ``Study``, which holds the parsed
    config and lists its runs.
    """
    content = {"kind": record.kind, **record.manifest["config"]}
    study = parse_study(content, record.config_folder, record.folder / "sweep.json", overrides)
    record.check_usable(study.kind)
    return study


def _check_unchanged(study: Study, runs: list[Run], record: Record) -> None:
    """Raise ``InputError`` unless ``runs`` are exactly those that the sweep folder has planned.

    ``runs`` were just listed from ``study``, the config in the folder ``record``. They differ from
    the stored table of runs if the data or code has changed, or if a file is damaged.
    """
    plan = record.plan()
    if {run.run_id for run in runs} != set(plan["run_id"]):
        notes = "".join(f"\n{note}" for note in _explain_changed_datasets(study, runs, record))
        raise InputError(
            "the sweep's data or code has changed since it was planned, so no result would be "
            f"reused; `fedsweep run` its config to start on the new version{notes}"
        )
    expected = plan_frame(study, runs, [Shard("", runs)])
    if not expected.drop("shard").equals(plan.drop("shard")):
        raise InputError(
            f"sweep.json and plan.parquet in {record.folder} disagree, so one is damaged; "
            "`fedsweep run` the config again, which keeps every result"
        )


def _explain_changed_datasets(study: Study, runs: list[Run], record: Record) -> Iterator[str]:
    """Yield a note for each dataset whose content is not what the stored runs were trained on.

    ``runs`` are the runs of the parsed config ``study``, with hashes of the present data. The
    stored runs are in the sweep folder ``record``. A note tells the user why that dataset's runs
    start afresh.
    """
    try:
        stored = record.scan().runs.drop_nulls("file")
    except InputError:  # The plan is damaged, and is about to be replaced.
        return
    fingerprints: dict[str, set[str]] = {}
    for run in runs:
        fingerprints.setdefault(run.spec.dataset, set()).add(run.spec.data)
    for (name,), stored_runs in stored.group_by("dataset", maintain_order=True):
        first = next(record.read(stored_runs.head(1), lambda column: column == "settings"))
        if name not in fingerprints:
            continue
        if json.loads(first["settings"][0]).get("data") in fingerprints[name]:
            continue
        changes = study.reading_changes(name, record.manifest["format"])
        if changes:
            cause = "this version of fedsweep reads it differently."
        else:
            cause = "its file, or how it is to be read, has changed."
        details = "".join(f"\n  {change}" for change in changes)
        yield (
            f"datasets.{name} starts afresh, because {cause} Its stored runs "
            f"({len(stored_runs):,}) stay in shards/, and count again once it reads as it "
            f"did.{details}"
        )


def _run_missing(
    study: Study,
    runs: list[Run],
    record: Record,
    address: str | None,
    report: bool,
    open_store: Callable[[], Store],
    only: set[str] | None = None,
) -> RunResult:
    """Compute and store the runs that a folder lacks, log them, and return the sweep's status.

    ``runs`` are all the runs of the parsed config ``study``, and ``record`` is the sweep's folder.
    ``address`` is the Ray cluster to join, or None to start Ray here. ``open_store`` is called once
    the table of planned runs is written, and returns the MLflow store. ``only`` limits the work to
    the runs with these ids. With ``report``, the report is brought up to date too.
    """
    if report:
        check_outputs(record.folder / "report", [PAGE])
    with contextlib.ExitStack() as stack:
        work, bars = _lock_and_plan(study, runs, record, only, stack)
        store = open_store()
        bars.say(store.note)
        stack.enter_context(store.lock(wait=True))

        logger = None
        if work.missing:
            logger = work.execute(store, address, bars, stack, _REPORT_IMPORTS if report else ())
        # The logging thread goes on while the report is written.
        written = reporting.refresh_report(record) if report else None
        if logger is None:
            logged = mirroring.sync_if_behind(store, bars)
        else:
            logger.finish()
            logged = mirroring.conclude_background_logging(store, logger.error, bars)
        if written and logged:
            mirroring.try_to_attach_report(store, bars)
    return with_notebook_display(cast(RunResult, {**status_of(record), **(written or {})}))


def _lock_and_plan(
    study: Study,
    runs: list[Run],
    record: Record,
    only: set[str] | None,
    stack: contextlib.ExitStack,
) -> tuple[Work, Bars]:
    """Lock a sweep's folder, check the runs that it lacks, and write the table of planned runs.

    ``runs`` are all the runs of the parsed config ``study``, and ``record`` is the folder.
    ``only``, if given, limits the work to these run ids. The user is told how many runs there are
    to do.

    Return the object that computes those runs, and the progress display. The lock and the display
    last until ``stack`` closes.
    """
    # Locking creates the folder, and a new one must appear only once the input has been checked.
    folder_existed = record.exists()
    if folder_existed:
        stack.enter_context(record.lock())
    work = Work(study, runs, record, only)
    missing = work.missing
    if missing:
        study.check([run for run in runs if run.run_id in missing])
    if not folder_existed:
        stack.enter_context(record.lock())

    bars = stack.enter_context(Bars())
    for path in work.damaged:
        bars.say(f"{path} is damaged: it moves to damaged/ and its runs are run again.")
    if folder_existed and missing:
        for note in _explain_changed_datasets(study, runs, record):
            bars.say(note)
    work.write_plan()
    bars.say(f"{study.config.name}: {len(runs):,} runs, {len(missing):,} to do.")
    if not any(record.folder.glob("checkpoints/*")):
        trust(record.folder)
    return work, bars
