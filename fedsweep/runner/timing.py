"""Measuring what a run costs on one node.

Ever larger samples of the run are timed, with all of the node's workers busy at once, until the
time for the whole run can be extrapolated.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import polars as pl
import ray

from fedsweep.errors import InputError, explain, headline
from fedsweep.runner.attempts import add_memory_advice
from fedsweep.runner.shards import Shard
from fedsweep.runner.study import Executor, Run, Study
from fedsweep.runner.task import hide_unassigned_gpus
from fedsweep.runner.worker import ShardWork

_ENOUGH_SECONDS = 0.7
"""Once a sample takes this much longer than the one before it, the growth can be extrapolated."""
_FRACTIONS = (1 / 256, 1 / 64, 1 / 16, 1 / 4, 1.0)
"""The sizes of the samples, as fractions of the work in a step."""
_SAMPLE_STEPS = 2
"""The fewest steps that tell the time for a run's first step from the time for a later one."""

_Sample = list[list[Run]]
"""What one worker is timed on: batches of runs, of which each is computed together."""


@dataclass(frozen=True)
class Cost:
    """The estimated ``seconds`` of one worker for one run, and a small sample's result ``rows``."""

    seconds: float
    rows: pl.DataFrame


class Timing(NamedTuple):
    """The seconds per run for its first step and for each later step, with the runs' results."""

    first_step: float
    later_step: float
    rows: pl.DataFrame

    def seconds_for(self, steps: int) -> float:
        """Return the estimated seconds for a run of ``steps`` steps, such as training rounds.

        That is the measured time of a first step, plus that of a later step for each of the rest.
        """
        return self.first_step + self.later_step * (steps - 1)


class _Measurement(NamedTuple):
    """What the timing of one size of sample showed."""

    size: float
    """The fraction of a step's work that the sample did."""
    run_seconds: float
    """The time for a run with all its steps at that size."""
    sample_seconds: float
    """The time that the sample itself took."""


class Stopwatch:
    """A Ray actor that takes the place of a shard's task, and times runs."""

    def load(
        self, study: type[Study], shard: list[Run], data: Any, gpus: float, options: dict[str, Any]
    ) -> tuple[bool, tuple[str, ...], int | None]:
        """Build the executor (the object that computes runs), as a worker does at its start.

        ``study`` is the class that supplies the executor, ``shard`` is a batch of runs, and
        ``data`` is their data. ``gpus`` is the fraction of a GPU to use, and ``options`` are
        further keywords for the executor.

        Return whether it advances all the runs in one call, its messages for the user, and the most
        bytes that it expects to take.
        """
        hide_unassigned_gpus()

        def make_executor(runs: list[Run]) -> Executor:
            """Return a new executor for these runs, on the data that was loaded."""
            return study.executor()([run.spec for run in runs], data, gpus, **options)

        self.make_executor = make_executor
        executor = make_executor(shard)
        batches = ShardWork(executor, shard, checkpoint=None).batches()
        memory = max(executor.expected_memory(batch) or 0 for batch in batches)
        return executor.stacks_trials(), executor.notes, memory or None

    def time(self, batches: _Sample) -> Timing:
        """Compute each batch (a list of runs) here, and return how long their steps took.

        A step is one unit of a run, such as a training round. The result has the mean seconds per
        run for the ``first_step`` and for each ``later_step``, and the runs' results as the frame
        ``rows``. An ``OSError`` is raised if a run fails.
        """
        first_steps = 0.0
        later_steps = 0.0
        results = []
        for runs in batches:
            work = ShardWork(self.make_executor(runs), runs, checkpoint=None)
            began = time.perf_counter()
            step_ends = [time.perf_counter() for _ in work.steps()]
            if work.errors:
                cause = next(iter(work.errors.values()))
                raise OSError(f"a run fails: {headline(add_memory_advice(cause))}")
            results.append(work.executor.results(list(work.states.values())))
            first_steps += step_ends[0] - began
            later_steps += (time.perf_counter() - step_ends[0]) / max(1, len(step_ends) - 1)
        run_count = sum(map(len, batches))
        rows = pl.concat(results, how="diagonal")
        return Timing(first_steps / run_count, later_steps / run_count, rows)


class NodeTimer:
    """Times a study's runs on one node, with several Ray actors working at once.

    Args:
        study: The study whose runs are timed.
        options: Each actor's Ray options, which must pin it to the node.
        slots: The number of actors.
        say: Shows a message to the user.

    Attributes:
        start_seconds: How long a new worker takes to be ready. The first call of ``cost`` sets it.
        memory: The most bytes that a worker expects to take for the runs timed so far, if known.
    """

    def __init__(
        self, study: Study, options: dict[str, Any], slots: int, say: Callable[[str], None]
    ) -> None:
        """Start ``slots`` Ray actors that will time the runs of the parsed config ``study``.

        ``options`` are each actor's Ray options, which must pin it to the node. ``say`` shows a
        message to the user.
        """
        self.study = study
        self.gpus = options["num_gpus"]
        self.say = say
        self.actors: list[Any] = [ray.remote(**options)(Stopwatch).remote() for _ in range(slots)]
        self.start_seconds = 0.0
        self.memory: int | None = None

    def close(self) -> None:
        """Kill the Ray actors that were started to time runs, which frees their CPUs and GPUs."""
        for actor in self.actors:
            ray.kill(actor)

    def cost(self, shards: list[Shard]) -> Cost:
        """Time shortened runs on this node, and return the estimated seconds for one full run.

        ``shards`` are batches of runs that all take about the same time. The result also holds the
        result rows of a small sample.
        """
        stacks_trials = self._load_actors(shards[0])
        samples = list(_choose_samples(shards, stacks_trials, len(self.actors)))
        # This first sample's time is not used, because it also compiles kernels and checks the GPU.
        warm_up = self._time_samples(samples, _FRACTIONS[0], _SAMPLE_STEPS)
        return Cost(self._estimate_seconds(shards[0].runs[0], samples), warm_up.rows)

    def _load_actors(self, shard: Shard) -> bool:
        """Have every timing actor load the data and prepare to compute ``shard``, a batch of runs.

        Return whether they advance all of the batch's runs in a single call, and not a few at a
        time. The first call also measures how long a worker takes to start.
        """
        began = time.perf_counter()
        data = ray.put(self.study.data_for(shard.runs[0].group))
        options = self.study.executor_options()
        calls = [
            actor.load.remote(type(self.study), shard.runs, data, self.gpus, options)
            for actor in self.actors
        ]
        _, unfinished = ray.wait(calls, num_returns=len(calls), timeout=120)
        if unfinished:
            self.say("Still waiting for a node: the cluster may be busy.")
        stacks_trials, notes, memory = self._wait_for_results(calls)[0]
        if memory:
            self.memory = max(memory, self.memory or 0)
        if not self.start_seconds:
            self.start_seconds = time.perf_counter() - began
        for note in notes:
            self.say(note)
        return stacks_trials

    def _estimate_seconds(self, run: Run, samples: list[_Sample]) -> float:
        """Return the estimated seconds that ``run`` takes at full size.

        ``samples`` has the batches of similar runs that each actor is timed on. They are timed with
        ever more of the work in each step, until the full time is measured or can be extrapolated.
        """
        # Several fractions may round to the same size, which is then timed only once.
        fraction_by_size = {}
        for fraction in _FRACTIONS:
            _, size = self.study.shrunk(run, fraction, _SAMPLE_STEPS)
            fraction_by_size[size] = fraction
        runs_per_sample = sum(map(len, samples[0]))

        previous = None
        for size, fraction in fraction_by_size.items():
            timing = self._time_samples(samples, fraction, _SAMPLE_STEPS)
            sample_seconds = (timing.first_step + timing.later_step) * runs_per_sample
            current = _Measurement(size, timing.seconds_for(run.steps), sample_seconds)
            if size < 1 and previous is not None:
                growth = current.sample_seconds - previous.sample_seconds
                if growth > _ENOUGH_SECONDS:
                    return _extrapolate_to_full_size(previous, current)
            previous = current

        # The steps were timed at full size. If they are quick, more of them give a steadier figure.
        affordable_steps = int(2 * _ENOUGH_SECONDS / (timing.later_step * runs_per_sample))
        steps = min(run.steps, affordable_steps)
        if steps > _SAMPLE_STEPS:
            timing = self._time_samples(samples, 1.0, steps)
        return timing.seconds_for(run.steps)

    def _time_samples(self, samples: list[_Sample], fraction: float, steps: int) -> Timing:
        """Time shortened runs on all actors at once, and return the mean seconds per step of a run.

        ``samples`` has the batches of runs for each actor. Every run is cut to at most ``steps``
        steps, each with about this ``fraction`` of the work. The result has the times for a first
        step and for a later one, and the first actor's result rows.
        """
        calls = []
        for actor, sample in zip(self.actors, samples, strict=True):
            shrunk = [
                [self.study.shrunk(run, fraction, steps)[0] for run in batch] for batch in sample
            ]
            calls.append(actor.time.remote(shrunk))
        timings = self._wait_for_results(calls)
        return Timing(
            first_step=fmean(timing.first_step for timing in timings),
            later_step=fmean(timing.later_step for timing in timings),
            rows=timings[0].rows,
        )

    def _wait_for_results(self, calls: list[Any]) -> list[Any]:
        """Return the results of actors' calls. Raise a failure as ``InputError`` or ``OSError``."""
        try:
            return list(ray.get(calls, timeout=self.study.config.resources.timeout_s))
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError | OSError):
                raise error.cause from None
            raise OSError(add_memory_advice(explain(error.cause))) from None
        except ray.exceptions.ActorDiedError:
            raise OSError(
                add_memory_advice("WorkerCrashedError: the worker's process died")
            ) from None
        except ray.exceptions.RayError as error:
            raise OSError(add_memory_advice(f"{type(error).__name__}: {error}")) from None


def _extrapolate_to_full_size(smaller: _Measurement, larger: _Measurement) -> float:
    """Estimate a full run's seconds by linear extrapolation from two timings of reduced runs.

    Each timing has a ``size``, the fraction of the full work that it did, and the run's seconds at
    that size. The line through both is read at size 1.
    """
    growth = larger.run_seconds - smaller.run_seconds
    return larger.run_seconds + growth * (1 - larger.size) / (larger.size - smaller.size)


def _choose_samples(shards: list[Shard], stacks_trials: bool, count: int) -> Iterator[_Sample]:
    """Yield a sample of runs to time for each of ``count`` workers, as a list of batches.

    Each sample is built around one trial, and the trials are spaced evenly. A trial is a set of
    runs that share work, such as those that differ only in strategy.

    A sample has a batch for each of the ``shards`` (the sweep's real batches) that holds runs of
    its trial. The batch is the whole shard if ``stacks_trials`` says that a shard's runs are
    computed all at once, and otherwise only that trial's runs.
    """
    trials = list(dict.fromkeys(run.trial for shard in shards for run in shard.runs))
    for slot in range(count):
        trial = trials[slot * len(trials) // count]
        sample = []
        for shard in shards:
            runs_of_trial = [run for run in shard.runs if run.trial == trial]
            if runs_of_trial:
                sample.append(shard.runs if stacks_trials else runs_of_trial)
        yield sample
