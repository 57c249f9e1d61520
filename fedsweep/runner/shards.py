"""Dividing a study's runs into shards, which are the batches that one Ray task computes."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import polars as pl

from fedsweep.runner.study import Run, Study
from fedsweep.seeds import digest

_MOST_RUNS_ON_GPU = 256
_MOST_RUNS_ON_CPU = 128
_MOST_STORED_VALUES = 2**22
"""The most values in one shard's result, which bounds its worker's memory."""


@dataclass(frozen=True)
class Shard:
    """A named batch of runs that one Ray task computes together."""

    name: str
    runs: list[Run]

    @property
    def steps(self) -> int:
        """The total number of steps, such as training rounds, in all the runs of this batch."""
        return sum(run.steps for run in self.runs)


def asks_for_gpus(study: Study) -> bool:
    """Return whether a config asks for GPUs or names a model of GPU, and its runs can use one.

    ``study`` holds the parsed config.
    """
    resources = study.config.resources
    if resources.gpus_per_task is None:
        return study.uses_gpu and resources.accelerator is not None
    return study.uses_gpu and bool(resources.gpus_per_task)


def shards(study: Study, runs: list[Run], on_gpu: bool) -> list[Shard]:
    """Divide runs into shards, which are the named batches that one Ray task computes together.

    All runs of a shard have the same ``Run.group``, and so use the same data. A shard's size is set
    by the config in ``study``, or else suits a GPU or a CPU, as ``on_gpu`` says.

    The same runs always give the same shards and names, so a resumed shard finds its checkpoint.
    """
    groups: dict[Hashable, list[Run]] = defaultdict(list)
    for run in runs:
        groups[run.group].append(run)
    layout = []
    for group in groups.values():
        size = study.config.resources.runs_per_shard or _shard_size(group, len(runs), on_gpu)
        for start in range(0, len(group), size):
            part = group[start : start + size]
            name = digest([run.run_id for run in part])[:8]
            layout.append(Shard(name, part))
    return layout


def _shard_size(group: list[Run], total_runs: int, on_gpu: bool) -> int:
    """Return how many runs to put in each shard, which is the batch that one Ray task computes.

    ``group`` is the runs to divide, which all use the same data, and ``total_runs`` counts the
    whole sweep's runs. Shards are larger ``on_gpu``. Where it can, the size keeps together the runs
    of one trial, which are those that share work.
    """
    runs_per_trial = max(Counter(run.trial for run in group).values())
    most_runs = min(
        math.ceil(total_runs / 4),
        _MOST_RUNS_ON_GPU if on_gpu else _MOST_RUNS_ON_CPU,
        _MOST_STORED_VALUES // group[0].stored,
        group[0].most_in_shard or total_runs,
    )
    most_runs = max(1, most_runs)
    if most_runs < runs_per_trial:
        return most_runs
    # A GPU needs many runs at once to be full. A CPU gains only from runs that share work, so there
    # a sweep is cut finer, to keep all cores busy to the end.
    if on_gpu:
        most_trials = most_runs // runs_per_trial
    else:
        most_trials = max(1, min(most_runs, total_runs // 32) // runs_per_trial)
    # Spread the trials evenly over the fewest shards that can hold them.
    trials = len(group) / runs_per_trial
    shard_count = math.ceil(trials / most_trials)
    return math.ceil(trials / shard_count) * runs_per_trial


def plan_frame(study: Study, runs: list[Run], layout: list[Shard]) -> pl.DataFrame:
    """Return the table of planned runs, with each run's id, shard and settings, in their order.

    ``layout`` is the shards, which are the named batches that the runs are computed in. ``study``,
    the parsed config, says which settings get a column.
    """
    shard_of = {run.run_id: shard.name for shard in layout for run in shard.runs}
    run_ids = [run.run_id for run in runs]
    ids = pl.DataFrame({"run_id": run_ids, "shard": [shard_of[run_id] for run_id in run_ids]})
    axes = {name: [run.axes[name] for run in runs] for name in study.plan_schema}
    return ids.hstack(pl.DataFrame(axes, study.plan_schema))
