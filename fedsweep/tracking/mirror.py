"""Logging runs to MLflow so that each is there exactly once, however often logging is tried."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fedsweep.results.outputs import own_files
from fedsweep.seeds import digest
from fedsweep.tracking.annotations import REPORT_TAG, merged, users_annotations, with_findings
from fedsweep.tracking.entry import MlflowRun
from fedsweep.tracking.experiment import LoggedRun
from fedsweep.tracking.store import Store

_ID_TAG = "fedsweep.run_id"
_VERSION_TAG = "fedsweep.version"
_BATCH_SIZE = 128


class _OpenRun(NamedTuple):
    """A run that is in MLflow while it trains."""

    mlflow_id: str
    last_steps: dict[str, int]
    """For each metric, the latest step that has been logged."""

    def without_logged(self, entry: MlflowRun) -> MlflowRun:
        """Return an entry of this run without the points that MLflow has, and note the others.

        A run that is retried repeats its earlier rounds exactly, so those are not logged again.
        """
        new = [point for point in entry.metrics if point[2] > self.last_steps.get(point[0], -1)]
        self.last_steps.update((name, step) for name, _, step in new)
        return replace(entry, metrics=new)


class Mirror:
    """The writer of a sweep folder's runs to its MLflow experiment. A folder has one at a time.

    Each logged run is tagged with its id and a version of its content. One with another version is
    out of date, and is deleted and logged again, since MLflow cannot change a parameter. A run that
    is still training stays open, and keeps its MLflow id when it ends. Opening a mirror deletes any
    duplicates, and the folder's runs that an interrupted writer left open.

    The notes and tags that a user gave a run pass to the one that replaces it. So a stopped run
    that has any is marked as KILLED, and is not deleted until then.

    Attributes:
        experiment: The MLflow experiment.
        has_view: Whether the experiment's saved view has been written since the mirror was opened.
        has_report: Whether the experiment held a complete report when the mirror was opened.
    """

    def __init__(self, store: Store) -> None:
        """Open the sweep's MLflow experiment in ``store``, and note which runs it has already.

        If a run was logged more than once, the further copies are deleted.
        """
        self._store = store
        self.experiment = store.experiment()
        self.has_view = False
        self._open: dict[str, _OpenRun] = {}
        # Open runs are sorted last, so that of two duplicates the complete one is kept.
        runs = sorted(self.experiment.runs(), key=lambda run: run.status == "RUNNING")
        self.has_report = any(REPORT_TAG in run.tags and run.status == "FINISHED" for run in runs)
        self._already_logged: dict[str, LoggedRun] = {}
        # In a shared store, an open run that this folder has not planned is another sweep's.
        any_open = any(run.status == "RUNNING" for run in runs)
        planned = set(store.record.plan()["run_id"]) if any_open else set()
        for run in runs:
            if _ID_TAG not in run.tags:
                continue
            run_id = run.tags[_ID_TAG]
            was_interrupted = run.status == "RUNNING" and (store.own or run_id in planned)
            if run_id in self._already_logged:
                self.experiment.delete(run.mlflow_id)
            elif was_interrupted:
                self._retire(run_id, run.mlflow_id)
            else:
                self._already_logged[run_id] = run

    def _retire(self, run_id: str, mlflow_id: str) -> None:
        """Delete an open run that has stopped training, or end it if the user has annotated it."""
        if users_annotations(self.experiment.tags_of(mlflow_id)):
            self.experiment.update({mlflow_id: MlflowRun(run_id, "", {}, status="KILLED")})
            self._already_logged[run_id] = LoggedRun(mlflow_id, "KILLED", {})
        else:
            self.experiment.delete(mlflow_id)

    def has(self, run_id: str, version: str) -> bool:
        """Return whether MLflow has a complete, up-to-date copy of the run with this fedsweep id.

        The answer is from the list of runs that was fetched when this object was created.
        ``version`` is a hash of the run's present settings and status, from ``version_of``.
        MLflow's copy is up to date if it is tagged with the same hash.
        """
        run = self._already_logged.get(run_id)
        return run is not None and run.status != "RUNNING" and run.tags.get(_VERSION_TAG) == version

    def log(self, entries: Iterable[MlflowRun], versions: Mapping[str, str]) -> Iterator[int]:
        """Log runs to MLflow in batches, replacing earlier copies, and yield each batch's size.

        ``versions`` gives, by run id, the hash of settings and status that the run is tagged with,
        so that an outdated copy can be recognised later. No run may be passed to the same object
        twice.
        """
        entries = iter(entries)
        while batch := list(islice(entries, _BATCH_SIZE)):
            for entry in batch:
                # A run that fails or diverges must not keep the shares that it had on the way.
                if entry.tags.get("status") != "done" and entry.run_id in self._open:
                    self._retire(entry.run_id, self._open.pop(entry.run_id).mlflow_id)
            self._write([_tagged(entry, versions[entry.run_id]) for entry in batch])
            self._store.refresh_statistics()
            yield len(batch)

    def log_running(self, entries: Iterable[MlflowRun]) -> None:
        """Log the results so far of runs that are still training, and leave those runs open."""
        batch = [_tagged(entry, version="") for entry in entries]
        if batch:
            self._store.mark("runs", "some are open")  # So that a later command tidies up.
            self._write(batch)

    def delete_open_runs(self) -> None:
        """Delete the runs that are still open, since their training has been stopped."""
        while self._open:
            run_id, run = self._open.popitem()
            self._retire(run_id, run.mlflow_id)

    def _write(self, entries: list[MlflowRun]) -> None:
        """Add each entry to its open run, or else log it as a new run in place of any earlier."""
        updates = {}
        new = []
        replaced = []
        for entry in entries:
            if run := self._open.get(entry.run_id):
                updates[run.mlflow_id] = run.without_logged(entry)
            elif stale := self._already_logged.pop(entry.run_id, None):
                annotations = users_annotations(self.experiment.tags_of(stale.mlflow_id))
                new.append(replace(entry, tags=annotations | entry.tags))
                replaced.append(stale.mlflow_id)
            else:
                new.append(entry)
        if updates:
            self.experiment.update(updates)
        for entry, mlflow_id in zip(new, self.experiment.add(new) if new else (), strict=True):
            if entry.status == "RUNNING":
                last_steps = {name: step for name, _, step in entry.metrics}
                self._open[entry.run_id] = _OpenRun(mlflow_id, last_steps)
        for mlflow_id in replaced:
            self.experiment.delete(mlflow_id)
        for entry in entries:
            if entry.status != "RUNNING":
                self._open.pop(entry.run_id, None)


def _tagged(entry: MlflowRun, version: str) -> MlflowRun:
    """Return a copy of a run that has its id and its version among its tags.

    ``version`` is a hash of the run's settings and status, by which an outdated copy in MLflow is
    recognised.
    """
    return replace(entry, tags={**entry.tags, _ID_TAG: entry.run_id, _VERSION_TAG: version})


def version_of(row: dict[str, object]) -> str:
    """Return a short hash of a run's settings and status, to tell if MLflow's copy is outdated.

    ``row`` is the run's row in ``Record.scan().runs``, the table of planned runs with their status.
    The hash changes if what MLflow shows of the run would change.
    """
    # What MLflow shows of a run follows from these columns, so its results need not be read.
    shown = {key: value for key, value in row.items() if key not in ("shard", "file", "origin")}
    return digest(shown)[:16]


def attach_report(store: Store, folder: Path, findings: str) -> None:
    """Log the report in ``folder`` as the artifacts of an MLflow run that is named "report".

    The text of its ``findings`` goes into that run's description. It replaces any earlier report,
    and takes over the notes and tags that the user gave that.
    """
    experiment = store.experiment()
    earlier = experiment.runs(REPORT_TAG)
    annotations = merged([users_annotations(experiment.tags_of(run.mlflow_id)) for run in earlier])
    tags = with_findings(annotations, findings) | {REPORT_TAG: "true"}
    files = {name: folder / name for name in own_files(folder)}
    experiment.add([MlflowRun(run_id="", name="report", params={}, tags=tags, files=files)])
    # The earlier report goes last, so that an interruption loses no notes.
    for run in earlier:
        experiment.delete(run.mlflow_id)
