"""Dividing a grid into shards."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import polars as pl

from fedsweep.runner.study import Run, Study
from fedsweep.seeds import digest

_LARGEST_ON_GPU, _LARGEST_ON_CPU = 256, 128
_MOST_STORED = 2**22
"""Values in one shard's result, which bounds its worker's memory."""


@dataclass(frozen=True)
class Shard:
    name: str
    runs: list[Run]

    @property
    def steps(self) -> int:
        return sum(run.steps for run in self.runs)


def asks_for_gpus(study: Study) -> bool:
    resources = study.config.resources
    if resources.gpus_per_task is None:
        return study.uses_gpu and resources.accelerator is not None
    return study.uses_gpu and bool(resources.gpus_per_task)


def shards(study: Study, runs: list[Run], on_gpu: bool) -> list[Shard]:
    """The same grid always gives the same shards, so a resumed shard finds its checkpoint.

    A GPU needs many runs at once to be full. A CPU gains only from those that share work, so there
    a sweep is cut finer, to keep all cores busy to the end.
    """
    groups: dict[Hashable, list[Run]] = defaultdict(list)
    for run in runs:
        groups[run.group].append(run)
    found = []
    for group in groups.values():
        size = study.config.resources.runs_per_shard or _size(group, len(runs), on_gpu)
        for start in range(0, len(group), size):
            part = group[start : start + size]
            found.append(Shard(digest([run.run_id for run in part])[:8], part))
    return found


def _size(group: list[Run], total: int, on_gpu: bool) -> int:
    trial = max(Counter(run.trial for run in group).values())
    quarter = math.ceil(total / 4)
    most = min(quarter, _LARGEST_ON_GPU if on_gpu else _LARGEST_ON_CPU)
    most = max(1, min(most, _MOST_STORED // group[0].stored))
    if most < trial:
        return most
    trials = most // trial if on_gpu else max(1, min(most, total // 32) // trial)
    pieces = math.ceil(len(group) / trial / trials)
    return math.ceil(len(group) / trial / pieces) * trial


def plan_frame(study: Study, runs: list[Run], layout: list[Shard]) -> pl.DataFrame:
    """The plan as it is stored, in grid order."""
    shard_of = {run.run_id: shard.name for shard in layout for run in shard.runs}
    columns = {name: [run.axes[name] for run in runs] for name in study.plan_schema}
    return pl.DataFrame(
        {"run_id": [run.run_id for run in runs], "shard": [shard_of[run.run_id] for run in runs]}
    ).hstack(pl.DataFrame(columns, study.plan_schema))
