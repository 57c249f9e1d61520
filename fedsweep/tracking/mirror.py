"""Writing entries to MLflow so that each run is there exactly once, however often it is tried."""

import time
from pathlib import Path
from typing import NamedTuple

from mlflow.entities import Metric, Param

from fedsweep.results.outputs import own_files
from fedsweep.seeds import digest
from fedsweep.tracking.entry import Entry, mlflow_key
from fedsweep.tracking.store import Store

_ID, _VERSION, _REPORT = "fedsweep.run_id", "fedsweep.version", "fedsweep.report"
_PAGE = 1000


class _Logged(NamedTuple):
    mlflow_id: str
    version: str | None
    closed: bool


class Mirror:
    """The one writer to a sweep's experiment.

    A run is created with its id and a ``version`` of its content, filled, and closed last. One that
    is still open was interrupted; one of another version is out of date. Either is replaced, since
    MLflow cannot change a parameter.
    """

    def __init__(self, store: Store) -> None:
        self.client = store.client()
        self.experiment = store.experiment(self.client)
        self._logged: dict[str, _Logged] = {}
        self.has_report = self.has_view = False
        token, twins = None, []
        while True:
            page = self.client.search_runs([self.experiment], max_results=_PAGE, page_token=token)
            for run in page:
                self.has_report |= _REPORT in run.data.tags and run.info.status == "FINISHED"
                run_id, version = run.data.tags.get(_ID), run.data.tags.get(_VERSION)
                if run_id is not None:
                    logged = _Logged(run.info.run_id, version, run.info.status != "RUNNING")
                    if self._logged.setdefault(run_id, logged).mlflow_id != logged.mlflow_id:
                        twins.append(logged.mlflow_id)
            if not (token := page.token):
                break
        for twin in twins:  # Only now, because a page is an offset.
            self.client.delete_run(twin)

    def has(self, run_id: str, version: str) -> bool:
        logged = self._logged.get(run_id)
        return logged is not None and logged.closed and logged.version == version

    def log(self, entry: Entry, version: str) -> None:
        if stale := self._logged.pop(entry.run_id, None):
            self.client.delete_run(stale.mlflow_id)
        tags = {**entry.tags, _ID: entry.run_id, _VERSION: version}
        if entry.error:
            tags["error"] = entry.error[:4000]
        # MLflow shows the time between a run's start and its end, so that is set to its cost.
        end = round(1000 * time.time())
        start = end - round(1000 * (entry.seconds or 0))
        run = self.client.create_run(self.experiment, start, tags, entry.name[:250]).info
        self.client.log_batch(
            run.run_id,
            metrics=[
                Metric(mlflow_key(key), value, run.start_time, step)
                for key, value, step in entry.metrics
            ],
            params=[Param(mlflow_key(key), value) for key, value in entry.params.items()],
        )
        self.client.set_terminated(run.run_id, "FAILED" if entry.error else "FINISHED", end)
        self._logged[entry.run_id] = _Logged(run.run_id, version, True)


def version_of(row: dict[str, object]) -> str:
    """What MLflow shows of a scanned run follows from these, without reading its results."""
    shown = {key: value for key, value in row.items() if key not in ("shard", "file", "origin")}
    return digest(shown)[:16]


def attach_report(store: Store, folder: Path, findings: str) -> None:
    """Keep the report as the artifacts of a run named ``report``, and its findings as its note."""
    client = store.client()
    experiment = store.experiment(client)
    for earlier in client.search_runs([experiment], f"tags.`{_REPORT}` = 'true'"):
        client.delete_run(earlier.info.run_id)
    note = "\n".join(f"    {line}" for line in findings.splitlines())  # Markdown for "verbatim".
    tags = {_REPORT: "true", "mlflow.note.content": note[:4000]}
    run = client.create_run(experiment, tags=tags, run_name="report").info
    if not store.may_write_to(run.artifact_uri, run.run_id):
        raise PermissionError(f"it wants the report written to {run.artifact_uri!r}")
    for name in own_files(folder):
        client.log_artifact(run.run_id, str(folder / name), name.rpartition("/")[0] or None)
    client.set_terminated(run.run_id)
