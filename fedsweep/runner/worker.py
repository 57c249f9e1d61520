"""Computing one shard in a worker process, as a stream of events that ends with its outcome."""

import contextlib
import gc
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, groupby
from typing import Any

import polars as pl

from fedsweep.errors import InputError, explain
from fedsweep.runner.study import Executor, Run, Study

_HEARTBEAT_SECONDS = 0.5
_SNAPSHOT_SECONDS = 4
"""How often a shard sends its runs' results so far."""
_SNAPSHOT_COST = 1 / 30
"""It sends them less often if that would take more than this fraction of its time."""
_SHARDS_BEGUN = count()
"""Counts the shards that this process has begun."""


@dataclass(frozen=True)
class Progress:
    """An event with the shard's total ``steps`` so far, and perhaps a checkpoint to resume from."""

    steps: int
    checkpoint: bytes | None = None


@dataclass(frozen=True)
class Snapshot:
    """An event with the results so far of the runs that have advanced since the last such event."""

    rows: pl.DataFrame


@dataclass(frozen=True)
class Note:
    """An event with a message for the user, which is shown once however many shards send it."""

    text: str


@dataclass(frozen=True)
class ShardResult:
    """A shard's last event: its finished runs' ``rows``, and each failure's cause by run id."""

    rows: pl.DataFrame | None
    errors: dict[str, str]
    models: dict[str, bytes] = field(default_factory=dict)
    """The files of the final models by run id, if they are to be saved."""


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
    save_models: bool = False,
    **options: Any,
) -> Iterator[Progress | Snapshot | Note | ShardResult | Refusal | Crash]:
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
        save_models: Whether the result should carry the runs' final models.
        **options: Further keyword arguments for the executor.
    """
    yield Progress(0)
    try:
        with _pausing_gc_for_first_shard():
            executor = study.executor()([run.spec for run in runs], data, gpu_fraction, **options)
        for note in executor.notes:
            if note:
                yield Note(note)
        yield from ShardWork(executor, runs, checkpoint).events(checkpoint_seconds, save_models)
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
        self._remaining_in_snapshots: dict[str, int] = {}
        if checkpoint:
            # Starting afresh gives the same results, so an unreadable checkpoint only costs time.
            with contextlib.suppress(Exception):
                self.states = executor.load(checkpoint)

    def events(
        self, checkpoint_seconds: float, save_models: bool = False
    ) -> Iterator[Progress | Snapshot | ShardResult]:
        """Compute this worker's batch of runs, yielding ``Progress`` events and then the result.

        A ``Progress`` has the number of steps, such as training rounds, done so far. It also
        carries a checkpoint of the runs' states once ``checkpoint_seconds`` have passed without
        one. A ``Snapshot`` comes as the first runs start, and then every few seconds. The final
        ``ShardResult`` has a frame of the finished runs' results, the failed runs' errors by run
        id, and with ``save_models`` the final models.
        """
        last_event = last_checkpoint = snapshot_due = step_began = time.monotonic()
        for is_step in self._starts_and_steps():
            now = time.monotonic()
            # The next chance may be a whole step away, and is not waited for if that is too late.
            if now + (now - step_began) >= snapshot_due:
                yield from self._snapshot()
                cost = time.monotonic() - now
                snapshot_due = now + max(_SNAPSHOT_SECONDS, cost / _SNAPSHOT_COST)
            if not is_step:
                continue
            step_began = time.monotonic()
            if now - last_checkpoint >= checkpoint_seconds:
                yield Progress(self.steps_done(), self.executor.dump(self.states))
                last_event = last_checkpoint = time.monotonic()
            elif now - last_event >= _HEARTBEAT_SECONDS:
                yield Progress(self.steps_done())
                last_event = now
        finished = [run.run_id for run in self.runs if run.run_id not in self.errors]
        states = [self.states[run_id] for run_id in finished]
        rows = self.executor.results(states) if finished else None
        files = map(self.executor.final_model, states) if save_models else ()
        models = {run_id: file for run_id, file in zip(finished, files, strict=False) if file}
        yield ShardResult(rows, self.errors, models)

    def _snapshot(self) -> Iterator[Snapshot]:
        """Yield the results so far of the runs that started or advanced since the last call."""
        remaining = {
            run.run_id: self.executor.remaining(self.states[run.run_id])
            for run in self.runs
            if run.run_id in self.states and run.run_id not in self.errors
        }
        sent = self._remaining_in_snapshots
        changed = [
            self.states[run_id] for run_id in remaining if remaining[run_id] != sent.get(run_id)
        ]
        self._remaining_in_snapshots = remaining
        rows = self.executor.results_so_far(changed) if changed else None
        if rows is not None:
            yield Snapshot(rows)

    def steps_done(self) -> int:
        """Return how many steps, such as training rounds, this batch's runs have done in all."""
        started = (run for run in self.runs if run.run_id in self.states)
        return sum(run.steps - self.executor.remaining(self.states[run.run_id]) for run in started)

    def steps(self) -> Iterator[None]:
        """Compute this worker's runs to their end, and yield None after every step."""
        return (None for is_step in self._starts_and_steps() if is_step)

    def batches(self) -> list[list[Run]]:
        """Return the groups of runs that advance together: those that share work and fit."""
        together = [self.runs]
        if not self.executor.stacks_trials():
            together = [list(runs) for _, runs in groupby(self.runs, lambda run: run.trial)]
        return [batch for runs in together for batch in self.executor.divide(runs)]

    def _starts_and_steps(self) -> Iterator[bool]:
        """Compute the runs, and yield True after each step, and False at other news of the runs.

        A step is one unit of work, such as a training round, for a batch of runs. A batch that
        raises an error is halved and tried again, until the run at fault is found and its error is
        stored in ``self.errors``. The runs' latest states are kept in ``self.states``. An error
        that leaves the process unusable is raised.
        """
        batches = self.batches()
        while batches:
            batch = batches.pop(0)
            try:
                for run in batch:
                    if run.run_id not in self.states:
                        self.states[run.run_id] = self.executor.start(run.spec)
                yield False
                while unfinished := self._unfinished(batch):
                    yield from self._advance_one_step(unfinished)
                    yield True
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

    def _advance_one_step(self, runs: list[Run]) -> Iterator[bool]:
        """Do one more step, such as a training round, of these runs, and keep their new states.

        While a long step goes on, False is yielded whenever some of the runs have done theirs.
        """
        paused = time.monotonic()
        advanced = self.executor.advance([self.states[run.run_id] for run in runs])
        for run, state in zip(runs, advanced, strict=True):
            self.states[run.run_id] = state
            if time.monotonic() - paused >= _SNAPSHOT_SECONDS / 2:
                yield False
                paused = time.monotonic()

    def _unfinished(self, runs: list[Run]) -> list[Run]:
        """Return those of these started runs that have steps left."""
        return [run for run in runs if self.executor.remaining(self.states[run.run_id])]
