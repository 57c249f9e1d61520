"""One shard at work: a stream of events that ends with its outcome."""

import contextlib
import gc
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, groupby
from typing import Any

import polars as pl

from fedsweep.errors import InputError, explain
from fedsweep.runner.study import Executor, Run, Study

_HEARTBEAT_SECONDS = 0.5
_SHARDS_BEGUN = count()


@dataclass(frozen=True)
class Progress:
    """``steps`` are all that the shard has behind it; a ``checkpoint`` lets it resume from here."""

    steps: int
    checkpoint: bytes | None = None


@dataclass(frozen=True)
class Note:
    """Something for the user to read, once however many shards say it."""

    text: str


@dataclass(frozen=True)
class ShardResult:
    """The finished runs' rows, and the cause for each run that failed."""

    rows: pl.DataFrame | None
    errors: dict[str, str]


@dataclass(frozen=True)
class Refusal:
    """This node cannot run the sweep at all."""

    cause: str


@dataclass(frozen=True)
class Crash:
    """The shard must go on in another process."""

    cause: str


def run_shard(
    study: type[Study],
    runs: list[Run],
    data: Any,
    checkpoint: bytes | None,
    gpu_fraction: float,
    checkpoint_seconds: float,
    **options: Any,
) -> Iterator[Progress | Note | ShardResult | Refusal | Crash]:
    yield Progress(0)
    try:
        with _importing():
            executor = study.executor()([run.spec for run in runs], data, gpu_fraction, **options)
        yield from map(Note, filter(None, executor.notes))
        yield from ShardWork(executor, runs, checkpoint).events(checkpoint_seconds)
    except InputError as error:
        yield Refusal(str(error))
    except Exception as error:
        yield Crash(full_cause(error))


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """A worker's first executor imports PyTorch and Numba. Searching their objects for cycles would
    take a third of that time, and more at every later collection.
    """
    first = not next(_SHARDS_BEGUN)
    if first:
        gc.disable()
    try:
        yield
    finally:
        if first:
            gc.freeze()
            gc.enable()


def full_cause(error: Exception) -> str:
    return f"{explain(error)}\n{''.join(traceback.format_exception(error))}"


class ShardWork:
    """Advances runs in groups. A group that raises is halved until the run at fault is alone."""

    def __init__(self, executor: Executor, runs: list[Run], checkpoint: bytes | None) -> None:
        self.executor, self.runs = executor, runs
        self.states: dict[str, Any] = {}
        self.errors: dict[str, str] = {}
        # Starting afresh gives the same results, so an unreadable checkpoint only costs time.
        with contextlib.suppress(Exception):
            self.states = executor.load(checkpoint) if checkpoint else {}

    def events(self, checkpoint_seconds: float) -> Iterator[Progress | ShardResult]:
        beat = saved = time.monotonic()
        for _ in self.steps():
            now = time.monotonic()
            if now - saved >= checkpoint_seconds:
                yield Progress(self.steps_done(), self.executor.dump(self.states))
                beat = saved = time.monotonic()
            elif now - beat >= _HEARTBEAT_SECONDS:
                yield Progress(self.steps_done())
                beat = now
        finished = [self.states[run.run_id] for run in self.runs if run.run_id not in self.errors]
        yield ShardResult(self.executor.results(finished) if finished else None, self.errors)

    def steps_done(self) -> int:
        started = (run for run in self.runs if run.run_id in self.states)
        return sum(run.steps - self.executor.remaining(self.states[run.run_id]) for run in started)

    def steps(self) -> Iterator[None]:
        groups = [self.runs]
        if not self.executor.stacks_trials():
            groups = [list(runs) for _, runs in groupby(self.runs, lambda run: run.trial)]
        while groups:
            group = groups.pop(0)
            try:
                while self._advance(group):
                    yield
                continue
            except Exception as error:  # A user's model or strategy can raise anything.
                if self.executor.needs_new_process(error):
                    raise
                cause, failure = full_cause(error), error.with_traceback(None)
            # Outside the handler, so that the failed step's tensors are free again.
            retry = self.executor.recover(failure)
            if len(group) > 1:
                groups[:0] = group[: len(group) // 2], group[len(group) // 2 :]
            elif retry:
                groups.insert(0, group)
            else:
                self.errors[group[0].run_id] = cause

    def _advance(self, group: list[Run]) -> bool:
        for run in group:
            if run.run_id not in self.states:
                self.states[run.run_id] = self.executor.start(run.spec)
        going = [run.run_id for run in group if self.executor.remaining(self.states[run.run_id])]
        if going:
            after = self.executor.advance([self.states[run_id] for run_id in going])
            self.states.update(zip(going, after, strict=True))
        return bool(going)
