"""Holding the latest state of each run that is still training, until it is logged to MLflow."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from fedsweep.results.record import Record
from fedsweep.tracking.entry import MlflowRun, entries

_WAIT_SECONDS = 3
"""A run's state waits this long to be logged. One that ends meanwhile is logged only once."""


class _Waiting(NamedTuple):
    """A run's latest state, as a row of a frame, and since when the run has waited."""

    since: float
    frame: pl.DataFrame


class LiveRuns:
    """The states of running runs that MLflow has yet to get. A newer state replaces an older."""

    def __init__(self, record: Record) -> None:
        """Start with no runs, for the sweep in the folder ``record``."""
        self.record = record
        self._waiting: dict[str, _Waiting] = {}

    def add(self, frame: pl.DataFrame) -> None:
        """Keep the runs in a frame, each of whose rows has a run's settings and results so far."""
        now = time.monotonic()
        for run_id in frame["run_id"]:
            earlier = self._waiting.get(run_id)
            self._waiting[run_id] = _Waiting(earlier.since if earlier else now, frame)

    def drop(self, run_ids: Iterable[str]) -> None:
        """Forget these runs, since they have finished or failed."""
        for run_id in run_ids:
            self._waiting.pop(run_id, None)

    def take_due(self, most: int) -> Iterator[MlflowRun]:
        """Remove up to ``most`` of the runs that have waited longest, and yield what to log."""
        due_by = time.monotonic() - _WAIT_SECONDS
        due = [run_id for run_id, waiting in self._waiting.items() if waiting.since <= due_by]
        by_frame: dict[int, tuple[pl.DataFrame, list[str]]] = {}
        for run_id in due[:most]:
            frame = self._waiting.pop(run_id).frame
            by_frame.setdefault(id(frame), (frame, []))[1].append(run_id)
        for frame, run_ids in by_frame.values():
            for entry in entries(self.record, frame.filter(pl.col("run_id").is_in(run_ids))):
                yield _as_running(entry)


def _as_running(entry: MlflowRun) -> MlflowRun:
    """Return what to log of a run that has not ended, which has no total time yet."""
    return replace(
        entry,
        tags=entry.tags | {"status": "running"},
        metrics=[point for point in entry.metrics if point[0] != "seconds"],
        status="RUNNING",
        seconds=None,
    )
