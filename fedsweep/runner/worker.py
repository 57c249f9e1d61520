"""Computing one shard in a worker process, as a stream of events that ends with its outcome."""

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
"""Counts the shards that this process has begun."""


@dataclass(frozen=True)
class Progress:
    """An event with the shard's total ``steps`` so far, and perhaps a checkpoint to resume from."""

    steps: int
    checkpoint: bytes | None = None


@dataclass(frozen=True)
class Note:
    """An event with a message for the user, which is shown once however many shards send it."""

    text: str


@dataclass(frozen=True)
class ShardResult:
    """A shard's last event: its finished runs' ``rows``, and each failure's cause by run id."""

    rows: pl.DataFrame | None
    errors: dict[str, str]


@dataclass(frozen=True)
class Refusal:
    """An event that says why this node cannot run the sweep at all. It stops the whole sweep."""

    cause: str


@dataclass(frozen=True)
class Crash:
    """An event that says why this process cannot go on. The shard may be retried in another."""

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
    """Compute a shard's runs, and yield events that end in a result, a refusal or a crash.

    A shard is the batch of runs that one Ray task computes. A refusal says that the sweep cannot
    run at all, and a crash that this process cannot go on.

    Args:
        study: The class of study, which supplies the executor, the object that computes runs.
        runs: The shard's runs.
        data: What ``Study.data_for`` returned for the runs' group.
        checkpoint: The saved states to resume from, or None to start afresh.
        gpu_fraction: The fraction of a GPU that the task asked for, or 0 for the CPU.
        checkpoint_seconds: The least time between two checkpoints.
        **options: Further keyword arguments for the executor.
    """
    yield Progress(0)
    try:
        with _pausing_gc_for_first_shard():
            executor = study.executor()([run.spec for run in runs], data, gpu_fraction, **options)
        for note in executor.notes:
            if note:
                yield Note(note)
        yield from ShardWork(executor, runs, checkpoint).events(checkpoint_seconds)
    except InputError as error:
        yield Refusal(str(error))
    except Exception as error:
        yield Crash(full_cause(error))


@contextlib.contextmanager
def _pausing_gc_for_first_shard() -> Iterator[None]:
    """Pause garbage collection inside the block and then call ``gc.freeze``, once per process.

    The block prepares a shard (a batch of runs), and for a worker's first shard that imports
    PyTorch and Numba. Searching their objects for cycles would take a third of that time, and more
    at every later collection.
    """
    is_first = next(_SHARDS_BEGUN) == 0
    if is_first:
        gc.disable()
    try:
        yield
    finally:
        if is_first:
            gc.freeze()
            gc.enable()


def full_cause(error: Exception) -> str:
    """Return the text to store for a failure: a short explanation, then the full traceback."""
    return f"{explain(error)}\n{''.join(traceback.format_exception(error))}"


class ShardWork:
    """Advances a shard's runs in batches, and halves a batch that raises to find the run at fault.

    Attributes:
        states: The latest state of each run that has started, by run id.
        errors: The cause of each run's failure, by run id.
    """

    def __init__(self, executor: Executor, runs: list[Run], checkpoint: bytes | None) -> None:
        """Prepare to compute ``runs`` with ``executor``, which advances them step by step.

        The runs resume from the states saved in ``checkpoint``. If that is None or unreadable, they
        start afresh.
        """
        self.executor = executor
        self.runs = runs
        self.states: dict[str, Any] = {}
        self.errors: dict[str, str] = {}
        if checkpoint:
            # Starting afresh gives the same results, so an unreadable checkpoint only costs time.
            with contextlib.suppress(Exception):
                self.states = executor.load(checkpoint)

    def events(self, checkpoint_seconds: float) -> Iterator[Progress | ShardResult]:
        """Compute this worker's batch of runs, yielding ``Progress`` events and then the result.

        A ``Progress`` has the number of steps, such as training rounds, done so far. It also
        carries a checkpoint of the runs' states once ``checkpoint_seconds`` have passed without
        one. The final ``ShardResult`` has a frame of the finished runs' results, and the failed
        runs' errors by run id.
        """
        last_event = last_checkpoint = time.monotonic()
        for _ in self.steps():
            now = time.monotonic()
            if now - last_checkpoint >= checkpoint_seconds:
                yield Progress(self.steps_done(), self.executor.dump(self.states))
                last_event = last_checkpoint = time.monotonic()
            elif now - last_event >= _HEARTBEAT_SECONDS:
                yield Progress(self.steps_done())
                last_event = now
        finished = [self.states[run.run_id] for run in self.runs if run.run_id not in self.errors]
        rows = self.executor.results(finished) if finished else None
        yield ShardResult(rows, self.errors)

    def steps_done(self) -> int:
        """Return how many steps, such as training rounds, this batch's runs have done in all."""
        started = (run for run in self.runs if run.run_id in self.states)
        return sum(run.steps - self.executor.remaining(self.states[run.run_id]) for run in started)

    def steps(self) -> Iterator[None]:
        """Compute this worker's runs to their end, and yield None after every step.

        A step is one unit of work, such as a training round, for a batch of runs. A batch that
        raises an error is halved and tried again, until the run at fault is found and its error is
        stored in ``self.errors``. The runs' latest states are kept in ``self.states``. An error
        that leaves the process unusable is raised.
        """
        if self.executor.stacks_trials():
            batches = [self.runs]
        else:
            batches = [list(runs) for _, runs in groupby(self.runs, lambda run: run.trial)]
        while batches:
            batch = batches.pop(0)
            try:
                while self._advance_one_step(batch):
                    yield
                continue
            except Exception as error:  # A user's model or strategy can raise anything.
                if self.executor.needs_new_process(error):
                    raise
                cause = full_cause(error)
                failure = error.with_traceback(None)
            # This is outside the handler, so that the failed step's tensors are free again.
            worth_retrying = self.executor.recover(failure)
            if len(batch) > 1:
                middle = len(batch) // 2
                batches = [batch[:middle], batch[middle:], *batches]
            elif worth_retrying:
                batches.insert(0, batch)
            else:
                self.errors[batch[0].run_id] = cause

    def _advance_one_step(self, batch: list[Run]) -> bool:
        """Do one more step, such as a training round, of every unfinished run in ``batch``.

        Runs that have not begun are started first, and the new states go into ``self.states``.
        Return False if all the runs had finished already, and otherwise True.
        """
        for run in batch:
            if run.run_id not in self.states:
                self.states[run.run_id] = self.executor.start(run.spec)
        unfinished = [
            run.run_id for run in batch if self.executor.remaining(self.states[run.run_id])
        ]
        if not unfinished:
            return False
        advanced = self.executor.advance([self.states[run_id] for run_id in unfinished])
        self.states.update(zip(unfinished, advanced, strict=True))
        return True
