"""Logging runs to MLflow so that each is there exactly once, however often logging is tried."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path

from fedsweep.results.outputs import own_files
from fedsweep.seeds import digest
from fedsweep.tracking.entry import MlflowRun
from fedsweep.tracking.experiment import LoggedRun
from fedsweep.tracking.store import Store

_ID_TAG = "fedsweep.run_id"
_VERSION_TAG = "fedsweep.version"
_REPORT_TAG = "fedsweep.report"
_BATCH_SIZE = 128


class Mirror:
    """The writer of a sweep folder's runs to its MLflow experiment. A folder has one at a time.

    Each logged run is tagged with its id and a version of its content. A run that is still open was
    interrupted, and one with another version is out of date. Either is deleted and logged again,
    since MLflow cannot change a parameter. Opening a mirror also deletes any duplicate runs.

    Attributes:
        experiment: The MLflow experiment.
        has_view: Whether the experiment's saved view has been written since the mirror was opened.
        has_report: Whether the experiment held a complete report when the mirror was opened.
    """

    def __init__(self, store: Store) -> None:
        """Open the sweep's MLflow experiment in ``store``, and note which runs it has already.

        If a run was logged more than once, the further copies are deleted.
        """
        self.experiment = store.experiment()
        self.has_view = False
        # Open runs are sorted last, so that of two duplicates the complete one is kept.
        runs = sorted(self.experiment.runs(), key=lambda run: run.status == "RUNNING")
        self.has_report = any(_REPORT_TAG in run.tags and run.status == "FINISHED" for run in runs)
        self._already_logged: dict[str, LoggedRun] = {}
        for run in runs:
            if _ID_TAG not in run.tags:
                continue
            run_id = run.tags[_ID_TAG]
            if run_id in self._already_logged:
                self.experiment.delete(run.mlflow_id)
            else:
                self._already_logged[run_id] = run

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
                if stale := self._already_logged.pop(entry.run_id, None):
                    self.experiment.delete(stale.mlflow_id)
            self.experiment.add([_tagged(entry, versions[entry.run_id]) for entry in batch])
            yield len(batch)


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

    The text of its ``findings`` becomes that run's description. Any earlier report is deleted.
    """
    experiment = store.experiment()
    for earlier in experiment.runs(_REPORT_TAG):
        experiment.delete(earlier.mlflow_id)
    # The description is Markdown, in which indented lines are shown verbatim.
    description = "\n".join(f"    {line}" for line in findings.splitlines())
    tags = {_REPORT_TAG: "true", "mlflow.note.content": description[:4000]}
    entry = MlflowRun(run_id="", name="report", params={}, tags=tags)
    experiment.add_files(entry, folder, list(own_files(folder)))
