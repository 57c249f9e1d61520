"""Running shards as Ray tasks, and recovering from lost nodes, dead workers and hangs.

Ray's own retries would restart a shard from nothing, so they are off: the scheduler submits a shard
again with its latest checkpoint.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl
import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedsweep.errors import InputError, headline
from fedsweep.progress import Bars
from fedsweep.results.record import Record
from fedsweep.runner.attempts import MOST_LOSSES, Attempt, add_memory_advice
from fedsweep.runner.checkpoints import Checkpoints
from fedsweep.runner.exclusive_cards import WHOLE_CARDS_NOTE
from fedsweep.runner.shards import Shard
from fedsweep.runner.study import Study
from fedsweep.runner.task import NeedsWholeCard, Printed, Started, last_output, shard_task
from fedsweep.runner.worker import Crash, Note, Progress, Refusal, ShardResult, Snapshot

_MOST_QUEUED = 64
"""Shards submitted beyond those running: enough for an autoscaler to see the demand."""
_PATIENCE_SECONDS = 120
"""How long to wait for any worker to start, or for a node to answer about a dead worker."""
_SHUTDOWN_SECONDS = 15
"""A node that is being preempted may outlive its workers by this long."""

_Outcomes = Iterator[tuple[Shard, ShardResult]]


@dataclass
class _Task:
    """What the scheduler knows about an attempt that it has submitted to Ray.

    Attributes:
        attempt: The shard and its history.
        started: Where the task runs, or None while it is still queued.
        last_heard: When the task was submitted or last sent an event, by ``time.monotonic``.
        steps: The steps that it has added to the progress bar.
        cause_of_death: If this is set, the worker has died and its node is being probed.
    """

    attempt: Attempt
    started: Started | None = None
    last_heard: float = field(default_factory=time.monotonic)
    steps: int = 0
    cause_of_death: str | None = None


class Scheduler:
    """Submits shards to Ray, saves their checkpoints, and retries those that go wrong.

    Args:
        study: The study that the shards belong to.
        record: The sweep's folder, for checkpoints and workers' logs.
        request: The Ray options that ask for a task's resources.
        advance: Called with each change in the steps done, which is negative if work was lost.
        bars: Shows messages to the user.
        private: Whether this Ray runs nothing else. A long wait for a worker is then an error.
        watch: Called with the results so far of runs that are still being computed.
    """

    def __init__(
        self,
        study: Study,
        record: Record,
        request: dict[str, Any],
        advance: Callable[[int], None],
        bars: Bars,
        private: bool = False,
        watch: Callable[[pl.DataFrame], None] = lambda rows: None,
    ) -> None:
        """Prepare to run the shards (batches of runs) of the parsed config ``study`` as Ray tasks.

        ``record`` is the sweep's folder, for checkpoints and logs, and ``request`` is each task's
        Ray options. ``advance`` is called with each change in the number of steps done, and
        ``bars`` shows messages. ``private`` says that this Ray runs nothing else, so a long wait
        for a worker is an error. ``watch`` is called with running runs' results so far.
        """
        self.study = study
        self.record = record
        self.advance = advance
        self.say = bars.say
        self.say_once = bars.say_once
        self.private = private
        self.watch = watch
        self.resources = study.config.resources
        self.gpus = request["num_gpus"]
        self.checkpoints = Checkpoints(record, self.say_once)
        # A process keeps the first GPU that it sees, so each GPU task gets a new process. For Ray,
        # 0 calls means no limit.
        max_calls = 1 if self.gpus > 0 else 0
        self.shard_task = ray.remote(max_calls=max_calls, max_retries=0, **request)(shard_task)
        self.probe_task = ray.remote(num_cpus=0, max_retries=0)(last_output)
        self.waiting: deque[Attempt] = deque()
        self.suspects: deque[Attempt] = deque()
        # A task's handle is its stream of events, or the reference to a probe's answer.
        self.tasks_by_handle: dict[Any, _Task] = {}
        # Each value is kept beside its Ray reference, so that its id is not reused.
        self.shared_by_id: dict[int, tuple[Any, Any]] = {}

    def start(self, shards: list[Shard]) -> None:
        """Queue shards, and submit the first of them to Ray without waiting for results.

        A shard is a batch of runs that one Ray task computes.
        """
        self.waiting.extend(Attempt(shard, self.resources.retries) for shard in shards)
        self._submit_waiting()

    def outcomes(self) -> Generator[tuple[Shard, ShardResult], None, None]:
        """Yield each shard with its result as it finishes, in several parts if it had to be split.

        Closing the generator cancels the tasks that are still running.

        A shard is a batch of runs that one Ray task computes. Its result holds the finished runs'
        rows and the failed runs' errors. A shard that keeps crashing is split, to isolate the run
        at fault.
        """
        last_busy = time.monotonic()
        try:
            while self.waiting or self.suspects or self.tasks_by_handle:
                self._submit_waiting()
                ready, _ = ray.wait(list(self.tasks_by_handle), timeout=1)
                for handle in ready:
                    yield from self._receive(handle)
                yield from self._stop_hung_tasks()
                if ready or any(task.started for task in self.tasks_by_handle.values()):
                    last_busy = time.monotonic()
                elif time.monotonic() - last_busy > _PATIENCE_SECONDS:
                    if self.private:
                        raise TimeoutError(f"Ray started no worker within {_PATIENCE_SECONDS} s")
                    self.say("Waiting for the cluster to free or start a suitable node.")
                    last_busy = time.monotonic()
        finally:
            for handle in self.tasks_by_handle:
                ray.cancel(handle, force=True)

    def _submit_waiting(self) -> None:
        """Submit waiting batches of runs to Ray, until 64 tasks are queued or none is left.

        Batches that are suspected of killing their nodes wait apart, and one of them is submitted
        only if no other suspect is under way.
        """
        if self.suspects and not any(
            task.attempt.suspect for task in self.tasks_by_handle.values()
        ):
            self._submit(self.suspects.popleft())
        queued = sum(task.started is None for task in self.tasks_by_handle.values())
        for _ in range(min(len(self.waiting), _MOST_QUEUED - queued)):
            self._submit(self.waiting.popleft())

    def _submit(self, attempt: Attempt) -> None:
        """Start a Ray task that tries a batch of runs, with their data and latest checkpoint."""
        shard = attempt.shard
        data = self._shared_reference(self.study.data_for(shard.runs[0].group))
        checkpoint = self.checkpoints.read(shard)
        options = {
            name: self._shared_reference(value)
            for name, value in self.study.executor_options().items()
        }
        stream = self.shard_task.options(num_gpus=self.gpus).remote(
            type(self.study),
            shard.runs,
            data,
            checkpoint,
            self.gpus,
            self.resources.checkpoint_s,
            self.study.saves_models,
            **options,
        )
        self.tasks_by_handle[stream] = _Task(attempt)

    def _shared_reference(self, value: Any) -> Any:
        """Put a value in Ray's object store unless it is there already, and return its reference.

        All tasks then share that reference, so the value is sent to each node only once.
        """
        if id(value) not in self.shared_by_id:
            self.shared_by_id[id(value)] = (value, ray.put(value))
        _, reference = self.shared_by_id[id(value)]
        return reference

    def _receive(self, handle: Any) -> _Outcomes:
        """Read and act on the next message from a Ray task that ``ray.wait`` found ready.

        ``handle`` is either a worker's stream of events, or the reference of a probe, which is a
        small task that tests whether a dead worker's node is alive. Nothing is yielded unless the
        task's runs have now finished or failed for good. Each item yielded is a pair of a shard
        (the batch of runs in one Ray task) and its ``ShardResult``, which holds the finished runs'
        rows and the failed runs' errors.
        """
        task = self.tasks_by_handle[handle]
        if task.cause_of_death is not None:
            yield from self._handle_probe_answer(handle, task.cause_of_death)
            return
        try:
            event = ray.get(next(handle))
        except (exceptions.NodeDiedError, exceptions.ObjectLostError):
            yield from self._handle_lost_node(self._cancel(handle))
            return
        except exceptions.RayTaskError as error:
            event = Crash(f"{type(error.cause).__name__}: {error.cause}")
        except exceptions.WorkerCrashedError:
            event = Crash("WorkerCrashedError: the worker's process died")
        except exceptions.RayError as error:
            event = Crash(f"{type(error).__name__}: {error}")
        task.last_heard = time.monotonic()
        yield from self._handle_event(handle, event)

    def _handle_event(self, stream: Any, event: Any) -> _Outcomes:
        """Act on one ``event`` from the Ray task whose generator is ``stream``.

        An event reports the task's start, its progress and checkpoint, a message, printed output, a
        crash or its result. One that says that the sweep cannot run at all raises ``InputError``.

        Nothing is yielded unless the task's runs have now finished or failed for good. Each item
        yielded is a pair of a shard (the batch of runs in one Ray task) and its ``ShardResult``,
        which holds the finished runs' rows and the failed runs' errors.
        """
        task = self.tasks_by_handle[stream]
        shard = task.attempt.shard
        match event:
            case Started():
                task.started = event
            case NeedsWholeCard():
                self.say_once(WHOLE_CARDS_NOTE)
                self.gpus = 1
                self.waiting.appendleft(self.tasks_by_handle.pop(stream).attempt)
            case Refusal(cause):
                raise InputError(cause)
            case Note(text):
                self.say_once(text)
            case Snapshot(rows):
                self.watch(rows)
            case Printed(text):
                self._save_output(shard, text)
            case Crash(cause):
                yield from self._handle_dead_worker(stream, cause)
            case Progress(steps, checkpoint):
                self._set_steps(task, steps)
                if checkpoint and task.attempt.whole:
                    self.checkpoints.write(shard, checkpoint)
                    task.attempt = replace(task.attempt, losses=0)
            case ShardResult(errors=errors):
                del self.tasks_by_handle[stream]
                self._set_steps(task, shard.steps)
                with_advice = {run_id: add_memory_advice(cause) for run_id, cause in errors.items()}
                yield shard, replace(event, errors=with_advice)

    def _stop_hung_tasks(self) -> _Outcomes:
        """Cancel the Ray tasks that have been silent for too long, and handle them as crashes.

        Nothing is yielded unless a task's runs have now failed for good. Each item yielded is a
        pair of a shard (the batch of runs in one Ray task) and its ``ShardResult``, which holds the
        finished runs' rows and the failed runs' errors.
        """
        for handle, task in list(self.tasks_by_handle.items()):
            limit = _PATIENCE_SECONDS if task.cause_of_death else self.resources.timeout_s
            if task.started is None or time.monotonic() - task.last_heard <= limit:
                continue
            # The task's next event may only be waiting for a driver that was busy.
            ready, _ = ray.wait([handle], timeout=0)
            if not ready:
                cause = f"timed out: no progress for {limit:g} s (resources.timeout_s)"
                yield from self._handle_dead_worker(handle, cause, delay=0)

    def _handle_dead_worker(
        self, handle: Any, cause: str, delay: float = _SHUTDOWN_SECONDS
    ) -> _Outcomes:
        """Cancel a crashed or hung task, and test whether its node survives ``delay`` more seconds.

        ``handle`` identifies the task, and ``cause`` is the error's text. The test is a probe: a
        small task that is pinned to that node. Preemption kills workers before their node, so the
        task's shard (its batch of runs) is not blamed just yet.

        It counts as a failure at once only if the task never started, or if the probe itself is
        what hung. If no retry is left then, the shard is yielded with a result that marks its runs
        as failed.
        """
        task = self._cancel(handle)
        if task.started is None or task.cause_of_death:
            yield from self._handle_failure(task, task.cause_of_death or cause)
            return
        node = task.started.node
        if node == ray.get_runtime_context().get_node_id():
            delay = 0  # The driver's own node has plainly survived.
        pinned_probe = self.probe_task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)
        )
        probe = pinned_probe.remote(task.started.log, delay)
        self.tasks_by_handle[probe] = _Task(task.attempt, task.started, cause_of_death=cause)

    def _handle_probe_answer(self, probe: Any, cause: str) -> _Outcomes:
        """Decide whether a worker died alone or with its node, and retry its runs accordingly.

        ``probe`` is the reference of a small task that was sent to that node. If it answered, the
        worker's shard (its batch of runs) failed with the error ``cause``. Otherwise the node was
        lost. If no retry is left, the shard is yielded with a result that marks its runs as failed.
        """
        task = self.tasks_by_handle.pop(probe)
        try:
            self._save_output(task.attempt.shard, ray.get(probe))
        except exceptions.OutOfMemoryError:  # The node is there, though still short of memory.
            pass
        except exceptions.RayError:
            yield from self._handle_lost_node(task)
            return
        yield from self._handle_failure(task, cause)

    def _handle_failure(self, task: _Task, cause: str) -> _Outcomes:
        """Show the error ``cause`` that stopped a task's shard (batch of runs), and queue a retry.

        If the shard can be neither retried nor split, yield it with a result that marks all its
        runs as failed.
        """
        self.say(f"Shard {task.attempt.shard.name}: {headline(cause)}")
        yield from self._retry_or_give_up(
            task, task.attempt.after_failure(), add_memory_advice(cause)
        )

    def _handle_lost_node(self, task: _Task) -> _Outcomes:
        """Tell the user that a task's node has died, and queue its shard (batch of runs) to resume.

        If too many nodes have died under the shard and it cannot be split, yield it with a result
        that marks all its runs as failed.
        """
        next_attempts = task.attempt.after_loss()
        resumes = " and resumes" if next_attempts else ""
        self.say(f"Shard {task.attempt.shard.name} lost its node{resumes}.")
        cause = (
            f"its node was lost {MOST_LOSSES} times or more with no checkpoint between. Either it "
            "takes its node down, as by using all memory, or resources.checkpoint_s is too long"
        )
        yield from self._retry_or_give_up(task, next_attempts, cause)

    def _retry_or_give_up(self, task: _Task, next_attempts: list[Attempt], cause: str) -> _Outcomes:
        """Put the ``next_attempts`` at a failed task's runs at the front of the queue.

        If there are none, give up: yield the task's shard (its batch of runs) with a result in
        which every run has failed with the error ``cause``.
        """
        for attempt in next_attempts:
            queue = self.suspects if attempt.suspect else self.waiting
            queue.appendleft(attempt)
        if not next_attempts:
            shard = task.attempt.shard
            self._set_steps(task, shard.steps)
            yield shard, ShardResult(None, {run.run_id: cause for run in shard.runs})

    def _cancel(self, handle: Any) -> _Task:
        """Kill a Ray task, stop tracking it, and take its steps back off the progress bar.

        ``handle`` is the task's generator of events or its object reference. Return the scheduler's
        entry for the task, which has the batch of runs that it was computing and the node that it
        ran on.
        """
        ray.cancel(handle, force=True)
        task = self.tasks_by_handle.pop(handle)
        self._set_steps(task, 0)
        return task

    def _set_steps(self, task: _Task, steps: int) -> None:
        """Set the number of steps that a task has done, and move the progress bar to match."""
        self.advance(steps - task.steps)
        task.steps = steps

    def _save_output(self, shard: Shard, text: bytes) -> None:
        """Append what a worker printed to its shard's log, and tell the user once where that is.

        A shard is a batch of runs that one Ray task computes. Each has its own log file in the
        sweep's folder.
        """
        if text:
            path = self.record.append_log(shard.name, text)
            self.say_once(f"What workers print is kept in {path.parent}, a file for each shard.")
