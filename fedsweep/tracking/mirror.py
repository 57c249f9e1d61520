"""Writing entries to MLflow so that each run is there exactly once, however often it is tried."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path

from fedsweep.results.outputs import own_files
from fedsweep.seeds import digest
from fedsweep.tracking.entry import MlflowRun
from fedsweep.tracking.experiment import Logged
from fedsweep.tracking.store import Store

_ID, _VERSION, _REPORT = "fedsweep.run_id", "fedsweep.version", "fedsweep.report"
_AT_ONCE = 128


class Mirror:
    """A folder's one writer to its experiment.

    A run carries its id and a ``version`` of its content. One that is still open was interrupted;
    one of another version is out of date. Either is replaced, since MLflow cannot change a
    parameter.
    """

    def __init__(self, store: Store) -> None:
        self.experiment, self.has_view = store.experiment(), False
        self._logged: dict[str, Logged] = {}
        runs = sorted(self.experiment.runs(), key=lambda run: run.status == "RUNNING")
        self.has_report = any(_REPORT in run.tags and run.status == "FINISHED" for run in runs)
        for run in runs:
            if _ID in run.tags and self._logged.setdefault(run.tags[_ID], run) is not run:
                self.experiment.delete(run.mlflow_id)

    def has(self, run_id: str, version: str) -> bool:
        """Whether the run was there, whole and of this version, when the experiment was opened."""
        run = self._logged.get(run_id)
        return run is not None and run.status != "RUNNING" and run.tags.get(_VERSION) == version

    def log(self, entries: Iterable[MlflowRun], versions: Mapping[str, str]) -> Iterator[int]:
        """Log runs that have not been logged since it was opened. Yields how many more are done."""
        entries = iter(entries)
        while batch := list(islice(entries, _AT_ONCE)):
            for entry in batch:
                if stale := self._logged.pop(entry.run_id, None):
                    self.experiment.delete(stale.mlflow_id)
            self.experiment.add(
                [
                    replace(e, tags={**e.tags, _ID: e.run_id, _VERSION: versions[e.run_id]})
                    for e in batch
                ]
            )
            yield len(batch)


def version_of(row: dict[str, object]) -> str:
    """What MLflow shows of a scanned run follows from these, without reading its results."""
    shown = {key: value for key, value in row.items() if key not in ("shard", "file", "origin")}
    return digest(shown)[:16]


def attach_report(store: Store, folder: Path, findings: str) -> None:
    """Keep the report as the artifacts of a run named ``report``, and its findings as its note."""
    experiment = store.experiment()
    for earlier in experiment.runs(_REPORT):
        experiment.delete(earlier.mlflow_id)
    note = "\n".join(f"    {line}" for line in findings.splitlines())  # Markdown for "verbatim".
    tags = {_REPORT: "true", "mlflow.note.content": note[:4000]}
    experiment.add_files(MlflowRun("", "report", {}, tags), folder, list(own_files(folder)))
