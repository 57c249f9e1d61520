"""Running shards as Ray tasks, through lost nodes, dead workers and hangs.

Ray's own retries would restart a shard from nothing, so they are off: the scheduler submits a shard
again with its latest checkpoint.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedsweep.errors import InputError, headline
from fedsweep.progress import Bars
from fedsweep.results.record import Record
from fedsweep.runner.attempts import MOST_LOSSES, Attempt, advised
from fedsweep.runner.checkpoints import Checkpoints
from fedsweep.runner.shards import Shard
from fedsweep.runner.study import Study
from fedsweep.runner.task import Printed, Started, last_output, shard_task
from fedsweep.runner.worker import Crash, Note, Progress, Refusal, ShardResult

_QUEUED = 64
"""Shards submitted beyond those running: enough for an autoscaler to see the demand."""
_PATIENCE_SECONDS = 120
_SHUTDOWN_SECONDS = 15
"""A node that is being preempted may outlive its workers by this long."""

_Outcomes = Iterator[tuple[Shard, ShardResult]]


@dataclass
class _Task:
    """An attempt under way. With a ``cause`` it has died, and its node is being asked about it."""

    attempt: Attempt
    started: Started | None = None
    heard: float = field(default_factory=time.monotonic)
    steps: int = 0
    cause: str | None = None


class Scheduler:
    def __init__(
        self,
        study: Study,
        record: Record,
        request: dict[str, Any],
        advance: Callable[[int], None],
        bars: Bars,
        private: bool = False,
    ) -> None:
        """``request`` holds Ray's resource options. ``advance`` is told of steps won or lost.

        A ``private`` Ray runs nothing else, so there is nothing to wait for in it.
        """
        self.study, self.record, self.advance = study, record, advance
        self.say, self.say_once = bars.say, bars.say_once
        self.resources, self.gpus = study.config.resources, request["num_gpus"]
        # A process keeps the first card that it sees, so each GPU task gets a new one.
        self.remote = ray.remote(max_calls=int(self.gpus > 0), max_retries=0, **request)(shard_task)
        self.ask_node = ray.remote(num_cpus=0, max_retries=0)(last_output)
        self.checkpoints, self.private = Checkpoints(record, self.say_once), private
        self.waiting: deque[Attempt] = deque()
        self.suspects: deque[Attempt] = deque()
        self.running: dict[Any, _Task] = {}
        self.sent: dict[int, Any] = {}

    def start(self, shards: list[Shard]) -> None:
        self.waiting += (Attempt(shard, self.resources.retries) for shard in shards)
        self._submit()

    def outcomes(self) -> Generator[tuple[Shard, ShardResult], None, None]:
        """Yield each shard's outcome as it comes; in several parts, if it had to be split."""
        busy = time.monotonic()
        try:
            while self.waiting or self.suspects or self.running:
                self._submit()
                ready, _ = ray.wait(list(self.running), timeout=1)
                for stream in ready:
                    yield from self._receive(stream)
                yield from self._stop_hung()
                if ready or any(task.started for task in self.running.values()):
                    busy = time.monotonic()
                elif time.monotonic() - busy > _PATIENCE_SECONDS:
                    if self.private:
                        raise TimeoutError(f"Ray started no worker within {_PATIENCE_SECONDS} s")
                    self.say("Waiting for the cluster to free or start a suitable node.")
                    busy = time.monotonic()
        finally:
            for stream in self.running:
                ray.cancel(stream, force=True)

    def _submit(self) -> None:
        if self.suspects and not any(task.attempt.suspect for task in self.running.values()):
            self._launch(self.suspects.popleft())
        queued = sum(task.started is None for task in self.running.values())
        for _ in range(min(len(self.waiting), _QUEUED - queued)):
            self._launch(self.waiting.popleft())

    def _launch(self, attempt: Attempt) -> None:
        stream = self.remote.remote(
            type(self.study),
            attempt.shard.runs,
            self._stored(self.study.data_for(attempt.shard.runs[0].group)),
            self.checkpoints.read(attempt.shard),
            self.gpus,
            self.resources.checkpoint_s,
            **{key: self._stored(value) for key, value in self.study.executor_options().items()},
        )
        self.running[stream] = _Task(attempt)

    def _stored(self, value: Any) -> Any:
        """A reference, through which Ray sends a value to each node once."""
        if id(value) not in self.sent:
            self.sent[id(value)] = value, ray.put(value)
        return self.sent[id(value)][1]

    def _receive(self, stream: Any) -> _Outcomes:
        task = self.running[stream]
        if task.cause is not None:
            yield from self._verdict(stream, task.cause)
            return
        try:
            event = ray.get(next(stream))
        except (exceptions.NodeDiedError, exceptions.ObjectLostError):
            yield from self._lost(self._drop(stream))
            return
        except exceptions.RayTaskError as error:
            event = Crash(f"{type(error.cause).__name__}: {error.cause}")
        except exceptions.WorkerCrashedError:
            event = Crash("WorkerCrashedError: the worker's process died")
        except exceptions.RayError as error:
            event = Crash(f"{type(error).__name__}: {error}")
        task.heard, shard = time.monotonic(), task.attempt.shard
        match event:
            case Started():
                task.started = event
            case Refusal(cause):
                raise InputError(cause)
            case Note(text):
                self.say_once(text)
            case Printed(text):
                self._log(shard, text)
            case Crash(cause):
                yield from self._died(stream, cause)
            case Progress(steps, checkpoint):
                self._count(task, steps)
                if checkpoint and task.attempt.whole:
                    self.checkpoints.write(shard, checkpoint)
                    task.attempt = replace(task.attempt, losses=0)
            case ShardResult(rows, errors):
                del self.running[stream]
                self._count(task, shard.steps)
                yield shard, ShardResult(rows, {run: advised(why) for run, why in errors.items()})

    def _stop_hung(self) -> _Outcomes:
        for stream, task in list(self.running.items()):
            limit = _PATIENCE_SECONDS if task.cause else self.resources.timeout_s
            silent = task.started is not None and time.monotonic() - task.heard > limit
            # Its news may only be waiting for a driver that was busy.
            if silent and not ray.wait([stream], timeout=0)[0]:
                cause = f"timed out: no progress for {limit:g} s (resources.timeout_s)"
                yield from self._died(stream, cause, delay=0)

    def _died(self, stream: Any, cause: str, delay: float = _SHUTDOWN_SECONDS) -> _Outcomes:
        """Preemption kills workers before their node, so the shard is not blamed just yet."""
        task = self._drop(stream)
        if task.started is None or task.cause:
            yield from self._failed(task, task.cause or cause)
            return
        node, here = task.started.node, ray.get_runtime_context().get_node_id()
        pinned = self.ask_node.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)
        )
        question = pinned.remote(task.started.log, 0 if node == here else delay)
        self.running[question] = _Task(task.attempt, task.started, cause=cause)

    def _verdict(self, question: Any, cause: str) -> _Outcomes:
        task = self.running.pop(question)
        try:
            self._log(task.attempt.shard, ray.get(question))
        except exceptions.OutOfMemoryError:  # The node is there, though still short of memory.
            pass
        except exceptions.RayError:
            yield from self._lost(task)
            return
        yield from self._failed(task, cause)

    def _failed(self, task: _Task, cause: str) -> _Outcomes:
        self.say(f"Shard {task.attempt.shard.name}: {headline(cause)}")
        yield from self._go_on(task, task.attempt.after_failure(), advised(cause))

    def _lost(self, task: _Task) -> _Outcomes:
        following = task.attempt.after_loss()
        self.say(f"Shard {task.attempt.shard.name} lost its node{' and resumes' * any(following)}.")
        cause = (
            f"its node was lost {MOST_LOSSES} times or more with no checkpoint between. Either it "
            "takes its node down, as by using all memory, or resources.checkpoint_s is too long"
        )
        yield from self._go_on(task, following, cause)

    def _go_on(self, task: _Task, following: list[Attempt], cause: str) -> _Outcomes:
        for attempt in following:
            (self.suspects if attempt.suspect else self.waiting).appendleft(attempt)
        if not following:
            shard = task.attempt.shard
            self._count(task, shard.steps)
            yield shard, ShardResult(None, {run.run_id: cause for run in shard.runs})

    def _drop(self, stream: Any) -> _Task:
        ray.cancel(stream, force=True)
        task = self.running.pop(stream)
        self._count(task, 0)
        return task

    def _count(self, task: _Task, steps: int) -> None:
        self.advance(steps - task.steps)
        task.steps = steps

    def _log(self, shard: Shard, text: bytes) -> None:
        if text:
            path = self.record.append_log(shard.name, text)
            self.say_once(f"What workers print is kept in {path.parent}, a file for each shard.")
