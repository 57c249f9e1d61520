"""Running shards as Ray tasks, through lost nodes, dead workers and hangs.

Ray's own retries would restart a shard from nothing, so they are off: the scheduler submits a shard
again with its latest checkpoint.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

import ray
from ray import exceptions

from fedsweep.errors import InputError
from fedsweep.results.record import Record, write_atomically
from fedsweep.sweep.planning import Shard
from fedsweep.sweep.study import Study
from fedsweep.sweep.worker import Note, Outcome, Progress, Refusal, run_shard

_QUEUED = 64
"""Shards submitted beyond those running: enough for an autoscaler to see the demand."""
_PATIENCE_SECONDS = 120


@dataclass
class _Task:
    """One try at a shard, or at a part of one. ``heard`` is None while it waits for a slot."""

    shard: Shard
    retries: int
    whole: bool = True
    steps: int = 0
    heard: float | None = None


class Scheduler:
    def __init__(
        self,
        study: Study,
        record: Record,
        request: dict[str, Any],
        advance: Callable[[int], None],
        say: Callable[[str], None],
    ) -> None:
        """``request`` holds Ray's resource options. ``advance`` is told of steps won or lost."""
        self.study, self.record, self.advance, self.say = study, record, advance, say
        self.resources, self.gpus = study.config.resources, request["num_gpus"]
        # Without max_calls=0 Ray would start a new process for every GPU task.
        self.remote = ray.remote(max_calls=0, max_retries=0, **request)(run_shard)
        self.waiting: deque[_Task] = deque()
        self.running: dict[Any, _Task] = {}
        self.cargo: dict[int, Any] = {}
        self.said: set[Note] = set()

    def start(self, shards: list[Shard]) -> None:
        self.waiting += (_Task(shard, self.resources.retries) for shard in shards)
        self._submit()

    def outcomes(self) -> Generator[tuple[Shard, Outcome], None, None]:
        """Yield each shard's outcome as it comes; in several parts, if it had to be split."""
        busy = time.monotonic()
        try:
            while self.waiting or self.running:
                self._submit()
                ready, _ = ray.wait(list(self.running), timeout=1)
                for stream in ready:
                    yield from self._receive(stream)
                yield from self._stop_hung()
                if ready or any(task.heard for task in self.running.values()):
                    busy = time.monotonic()
                elif time.monotonic() - busy > _PATIENCE_SECONDS:
                    self.say("Waiting for the cluster to free or start a suitable node.")
                    busy = time.monotonic()
        finally:
            for stream in self.running:
                ray.cancel(stream, force=True)

    def _submit(self) -> None:
        queued = sum(task.heard is None for task in self.running.values())
        for _ in range(min(len(self.waiting), _QUEUED - queued)):
            task = self.waiting.popleft()
            cargo = self.study.cargo(task.shard.runs[0].group)
            if id(cargo) not in self.cargo:
                self.cargo[id(cargo)] = cargo, ray.put(cargo)
            saved = self.record.checkpoint(task.shard.name)
            stream = self.remote.remote(
                type(self.study),
                task.shard.runs,
                self.cargo[id(cargo)][1],
                saved.read_bytes() if saved.exists() else None,
                self.gpus,
                self.resources.checkpoint_s,
                **self.study.executor_options(),
            )
            self.running[stream] = task

    def _receive(self, stream: Any) -> Iterator[tuple[Shard, Outcome]]:
        task = self.running[stream]
        try:
            event = ray.get(next(stream))
        except (exceptions.NodeDiedError, exceptions.ObjectLostError):
            self.say(f"Shard {task.shard.name} lost its node and resumes on another.")
            self._requeue(stream, task.retries)
            return
        except exceptions.RayTaskError as error:
            yield from self._failed(stream, f"{type(error.cause).__name__}: {error.cause}")
            return
        except exceptions.RayError as error:
            yield from self._failed(stream, f"{type(error).__name__}: {error}")
            return
        if isinstance(event, Refusal):
            raise InputError(event.cause)
        if isinstance(event, Note):
            if event not in self.said:
                self.said.add(event)
                self.say(event.text)
            return
        if isinstance(event, Progress):
            task.heard = time.monotonic()
            self._count(task, event.steps)
            if event.checkpoint and task.whole:
                write_atomically(self.record.checkpoint(task.shard.name), event.checkpoint)
            return
        del self.running[stream]
        self._count(task, task.shard.steps)
        yield task.shard, event

    def _stop_hung(self) -> Iterator[tuple[Shard, Outcome]]:
        limit = self.resources.timeout_s
        for stream, task in list(self.running.items()):
            silent = task.heard is not None and time.monotonic() - task.heard > limit
            # Its news may only be waiting for a driver that was busy.
            if silent and not ray.wait([stream], timeout=0)[0]:
                cause = f"timed out: no progress for {limit:g} s (resources.timeout_s)"
                yield from self._failed(stream, cause)

    def _failed(self, stream: Any, cause: str) -> Iterator[tuple[Shard, Outcome]]:
        """Retry; then try its runs apart, once, so that one that kills its worker fails alone."""
        task = self.running[stream]
        self.say(f"Shard {task.shard.name}: {cause.splitlines()[0]}")
        if task.retries:
            self._requeue(stream, task.retries - 1)
            return
        self._drop(stream)
        runs = task.shard.runs
        if task.whole and len(runs) > 1:
            # A trial's runs differ by strategy, the likeliest thing to set a bad run apart.
            width = sum(run.trial == runs[0].trial for run in runs)
            width = width if width > 1 else min(len(runs), 8)
            parts = (Shard(task.shard.name, runs[start::width]) for start in range(width))
            self.waiting.extendleft(_Task(part, 0, whole=False) for part in parts)
            return
        self._count(task, task.shard.steps)
        yield task.shard, Outcome(None, {run.run_id: cause for run in runs})

    def _requeue(self, stream: Any, retries: int) -> None:
        task = self._drop(stream)
        self.waiting.appendleft(_Task(task.shard, retries, task.whole))

    def _drop(self, stream: Any) -> _Task:
        ray.cancel(stream, force=True)
        task = self.running.pop(stream)
        self._count(task, 0)
        return task

    def _count(self, task: _Task, steps: int) -> None:
        self.advance(steps - task.steps)
        task.steps = steps
