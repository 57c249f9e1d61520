"""Logging the runs that MLflow lacks, either at once or in the background while a sweep runs."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import polars as pl

from fedsweep.results.axes import run_title
from fedsweep.results.record import Record
from fedsweep.signals import wait_until
from fedsweep.tracking.entry import MlflowRun, as_params, entries
from fedsweep.tracking.live import LiveRuns
from fedsweep.tracking.mirror import Mirror, version_of
from fedsweep.tracking.store import Store
from fedsweep.tracking.view import save_view

_RETRY_SECONDS = 20
_POLL_SECONDS = 0.5
_MOST_RUNNING_AT_ONCE = 256
"""So many running runs are brought up to date before finished ones get their turn again."""
_NOT_PARAMS = ("shard", "status", "file", "error")
"""The columns of a scan that are not logged as a failed run's parameters."""


def catch_up(store: Store, mirror: Mirror, runs: pl.DataFrame) -> Iterator[int]:
    """Log the finished and failed runs that MLflow lacks, or has in an outdated version.

    ``store`` is the MLflow server or database that the sweep is logged to. ``mirror`` writes to it,
    and knows which runs it has. ``runs`` are rows of ``Record.scan().runs``, the table of planned
    runs with their status.

    The work is done as the generator is consumed. It first yields the number of runs that were
    already up to date, and then each logged batch's size.
    """
    runs = runs.filter(pl.col("status") != "pending")
    models = store.record.saved_models()
    versions = {
        row["run_id"]: version_of(row | {"model": True} if row["run_id"] in models else row)
        for row in runs.iter_rows(named=True)
    }
    missing = [run_id for run_id, version in versions.items() if not mirror.has(run_id, version)]
    yield len(versions) - len(missing)

    runs = runs.filter(pl.col("run_id").is_in(missing))
    failed = map(_failed_run_entry, runs.filter(status="failed").to_dicts())
    yield from mirror.log(failed, versions)

    stored = (
        _with_model(entry, store.record) if entry.run_id in models else entry
        for frame in store.record.read(runs)
        for entry in entries(store.record, frame)
    )
    first = next(stored, None)
    if first is not None:
        if not mirror.has_view:
            save_view(mirror.experiment, store.record, first)
            mirror.has_view = True
        yield from mirror.log(chain([first], stored), versions)


def _with_model(entry: MlflowRun, record: Record) -> MlflowRun:
    """Return a run with its saved model as an artifact, and that file's place as a tag."""
    path = record.model_path(entry.run_id)
    tags = entry.tags | {"model": path.relative_to(record.folder).as_posix()}
    return replace(entry, tags=tags, files={f"model/{path.name}": path})


def _failed_run_entry(row: dict[str, object]) -> MlflowRun:
    """Return what to log to MLflow for a failed run: its settings, and its error as a tag.

    ``row`` is the run's row in the table of planned runs, with its ``status`` and ``error``.
    """
    settings = {column: value for column, value in row.items() if column not in _NOT_PARAMS}
    return MlflowRun(
        run_id=str(row["run_id"]),
        name=f"failed {run_title(row)}",
        params=as_params(settings),
        tags={"status": "failed", "shard": str(row["shard"]), "error": str(row["error"])[:4000]},
        status="FAILED",
    )


class _Running(NamedTuple):
    """An item of the logger's queue: the settings and the results so far of some running runs."""

    frame: pl.DataFrame


class BackgroundLogger:
    """Logs runs to MLflow on its own thread, so that a slow or dead MLflow holds up no training.

    Attributes:
        store: The MLflow store to log to.
        progress: Called, on that thread, with the number of runs that are up to date so far.
        error: Why MLflow is behind. It is None only once every run has been logged.
    """

    def __init__(self, store: Store, progress: Callable[[int], None]) -> None:
        """Start the thread that logs queued runs to the MLflow server or database ``store``.

        The thread calls ``progress`` with the number of runs that are up to date so far.
        """
        self.store = store
        self.progress = progress
        self.error: Exception | None = RuntimeError("logging stopped before its end")
        # None in the queue means that no more runs will come.
        self._queue: queue.SimpleQueue[pl.DataFrame | _Running | None] = queue.SimpleQueue()
        self._abandoned = threading.Event()
        self._mirror: Mirror | None = None
        self._has_early_view = False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def add(self, runs: pl.DataFrame) -> None:
        """Queue runs to be logged to MLflow on the background thread, and return at once.

        ``runs`` are rows of ``Record.scan().runs``, the table of planned runs with their status.
        """
        self._queue.put(runs)

    def add_running(self, frame: pl.DataFrame) -> None:
        """Queue the settings and the results so far of runs that are still training."""
        self._queue.put(_Running(frame))

    def finish(self) -> None:
        """Wait until every queued run has been logged, or a last attempt to do so has failed."""
        self._queue.put(None)
        wait_until(lambda: not self._thread.is_alive())

    def abandon(self) -> None:
        """Stop logging after the current batch of runs, and wait up to five seconds for that."""
        self._abandoned.set()
        self._queue.put(None)
        self._thread.join(timeout=5)

    def _take_queued(self) -> list[pl.DataFrame | _Running | None]:
        """Remove and return all items in the queue, after waiting a moment if it is empty."""
        items = []
        with contextlib.suppress(queue.Empty):
            for _ in range(max(1, self._queue.qsize())):
                items.append(self._queue.get(timeout=_POLL_SECONDS))
        return items

    def _work(self) -> None:
        """Log runs until the queue ends, and then leave none of them open in MLflow."""
        self._log_queued_runs()
        if self._mirror is not None:
            with contextlib.suppress(Exception):  # The next writer deletes whatever stays open.
                self._mirror.delete_open_runs()

    def _log_queued_runs(self) -> None:
        """Log runs from the queue until it ends. After an error, keep them and try again later."""
        live = LiveRuns(self.store.record)
        backlog: list[pl.DataFrame] = []
        logged_before_backlog = 0
        retry_at = 0.0
        queue_ended = False
        while not queue_ended:
            for item in self._take_queued():
                if item is None:
                    queue_ended = True
                elif isinstance(item, _Running):
                    live.add(item.frame)
                else:
                    live.drop(item["run_id"])
                    backlog.append(item)
            too_soon_to_retry = not queue_ended and time.monotonic() < retry_at
            if self._abandoned.is_set() or too_soon_to_retry:
                continue
            try:
                mirror = self._mirror = self._mirror or Mirror(self.store)
                if backlog:
                    logged = logged_before_backlog
                    for count in catch_up(self.store, mirror, pl.concat(backlog, how="diagonal")):
                        logged += count
                        self.progress(logged)
                        if self._abandoned.is_set():
                            return
                    logged_before_backlog = logged
                    backlog = []
                if queue_ended:
                    self.error = None
                else:
                    self._log_running(mirror, list(live.take_due(_MOST_RUNNING_AT_ONCE)))
            except Exception as error:  # Whatever went wrong, the stored results are unharmed.
                self.error = error
                self._mirror = None  # A new mirror finds out which runs did arrive.
                retry_at = time.monotonic() + _RETRY_SECONDS

    def _log_running(self, mirror: Mirror, running: list[MlflowRun]) -> None:
        """Log running runs, and save the experiment's view if one can show what it will hold."""
        with_curves = [entry for entry in running if any(step for _, _, step in entry.metrics)]
        if with_curves and not self._has_early_view and not mirror.has_view:
            save_view(mirror.experiment, self.store.record, with_curves[0])
            self._has_early_view = True
        mirror.log_running(running)
