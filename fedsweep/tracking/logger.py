"""Keeping MLflow up with the record: all at once, or in the background while a sweep runs."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from itertools import chain

import polars as pl

from fedsweep.results.axes import run_title
from fedsweep.signals import wait_until
from fedsweep.tracking.entry import MlflowRun, as_params, entries
from fedsweep.tracking.mirror import Mirror, version_of
from fedsweep.tracking.store import Store
from fedsweep.tracking.view import save_view

_RETRY_SECONDS = 20


def catch_up(store: Store, mirror: Mirror, runs: pl.DataFrame) -> Iterator[int]:
    """Log the scanned runs that MLflow lacks. Yields how many more runs are now up to date."""
    runs = runs.filter(pl.col("status") != "pending")
    versions = {row["run_id"]: version_of(row) for row in runs.iter_rows(named=True)}
    wanted = [run_id for run_id, version in versions.items() if not mirror.has(run_id, version)]
    yield len(versions) - len(wanted)
    runs = runs.filter(pl.col("run_id").is_in(wanted))
    yield from mirror.log(map(_failure, runs.filter(status="failed").to_dicts()), versions)
    stored = (entry for frame in store.record.read(runs) for entry in entries(store.record, frame))
    if first := next(stored, None):
        if not mirror.has_view:
            save_view(mirror.experiment, store.record, first)
            mirror.has_view = True
        yield from mirror.log(chain([first], stored), versions)


def _failure(row: dict[str, object]) -> MlflowRun:
    axes = {k: v for k, v in row.items() if k not in ("shard", "status", "file", "error")}
    tags = {"status": "failed", "shard": str(row["shard"]), "error": str(row["error"])[:4000]}
    run_id = str(row["run_id"])
    return MlflowRun(run_id, f"failed {run_title(row)}", as_params(axes), tags, status="FAILED")


class BackgroundLogger:
    """Logs on a thread of its own, so that neither a slow MLflow nor a dead one holds up training.

    ``error`` is why MLflow is behind. It is None only once every run has been logged.
    """

    def __init__(self, store: Store, progress: Callable[[int], None]) -> None:
        self.store, self.progress = store, progress
        self.error: Exception | None = RuntimeError("logging stopped before its end")
        self._queue: queue.SimpleQueue[pl.DataFrame | None] = queue.SimpleQueue()
        self._abandoned = threading.Event()
        self._thread = threading.Thread(target=self._log, daemon=True)
        self._thread.start()

    def add(self, runs: pl.DataFrame) -> None:
        """Queue scanned runs."""
        self._queue.put(runs)

    def finish(self) -> None:
        """Wait until everything queued is logged, or has had a last try."""
        self._queue.put(None)
        wait_until(lambda: not self._thread.is_alive())

    def abandon(self) -> None:
        """Stop after the runs that are being logged."""
        self._abandoned.set()
        self._queue.put(None)
        self._thread.join(timeout=5)

    def _log(self) -> None:
        mirror, backlog, settled, retry_at, last = None, [], 0, 0.0, False
        while not last:
            queued = [self._queue.get() for _ in range(max(1, self._queue.qsize()))]
            last = any(runs is None for runs in queued)
            backlog += [runs for runs in queued if runs is not None]
            if self._abandoned.is_set() or (not last and time.monotonic() < retry_at):
                continue
            try:
                mirror = mirror or Mirror(self.store)
                if backlog:
                    done = settled
                    for count in catch_up(self.store, mirror, pl.concat(backlog, how="diagonal")):
                        self.progress(done := done + count)
                        if self._abandoned.is_set():
                            return
                    settled, backlog = done, []
                if last:
                    self.error = None
            except Exception as error:  # Whatever went wrong there, the record is unharmed.
                mirror, self.error, retry_at = None, error, time.monotonic() + _RETRY_SECONDS
