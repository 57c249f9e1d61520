"""Trying a sweep before it runs, and saying how long it will take."""

import contextlib
import heapq
import math
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from fedsweep.results.record import Record
from fedsweep.sweep.capacity import describe, resource_request, suitable_nodes
from fedsweep.sweep.cluster import connected
from fedsweep.sweep.kinds import read_study
from fedsweep.sweep.planning import Shard, plan_frame, shards
from fedsweep.sweep.progress import Bars
from fedsweep.sweep.study import Run, Study
from fedsweep.tracking.store import Store

if TYPE_CHECKING:
    from fedsweep.sweep.timing import Cost

_REPORTED, _LOGGED = 2000, 12
"""The runs with which a report and MLflow are timed."""


@dataclass(frozen=True)
class _NodeKind:
    """``count`` nodes, each with room for ``slots`` shards. ``costs`` are by ``Study.cost_key``."""

    name: str
    count: int
    slots: int
    start_seconds: float
    costs: dict[Hashable, "Cost"]


def check(
    config: str | Path, *, address: str | None = None, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Read a config's data, try its work on each kind of node, and estimate how long ``run`` takes.

    Returns ``seconds`` for the whole sweep on the nodes that are running, its ``parts``, and what
    was found of the ``datasets`` and ``nodes``. Nothing is kept but downloads and compiled kernels.
    """
    began = time.perf_counter()
    study = read_study(config, overrides)
    runs, say = study.identified(), cache(Bars().say)
    study.check(runs)
    with connected(address, study.modules()) as private:
        start = time.perf_counter() - began
        request = resource_request(study.config.resources, study.uses_gpu, bool(address), say)
        layout = shards(study, runs, on_gpu=bool(request["num_gpus"]))
        kinds = _time_nodes(study, layout, request, say)
    say("Timing MLflow and the report.")
    logging, report = _time_outputs(study, runs, kinds[0].costs)
    ends = _shard_ends(study, layout, kinds, new_workers=bool(request["num_gpus"]))
    # MLflow is written from the first result on, by the process that then writes the report. On
    # one machine that takes a core from training.
    shared = min(logging, ends[-1] - ends[0]) / kinds[0].slots
    busy = private and not request["num_gpus"] and len(layout) >= kinds[0].slots
    training = ends[-1] + shared * busy
    parts = {"start": start, "training": training, "mlflow": max(0, ends[0] + logging - training)}
    parts["report"] = report
    return {
        "name": study.config.name,
        "runs": len(runs),
        "shards": len(layout),
        "seconds": round(sum(parts.values()), 1),
        "parts": {name: round(seconds, 1) for name, seconds in parts.items()},
        "datasets": study.datasets(),
        "nodes": [
            {
                "kind": kind.name,
                "count": kind.count,
                "slots": kind.slots,
                "node_seconds": round(_work(study, runs, kind) / kind.slots, 1),
            }
            for kind in kinds
        ],
    }


def _time_nodes(
    study: Study, layout: list[Shard], request: dict[str, Any], say: Callable[[str], None]
) -> list[_NodeKind]:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from fedsweep.sweep.timing import NodeTimer

    alike: dict[Hashable, list[Shard]] = defaultdict(list)
    for shard in layout:
        for key in dict.fromkeys(map(study.cost_key, shard.runs)):
            alike[key].append(
                Shard(shard.name, [r for r in shard.runs if study.cost_key(r) == key])
            )
    nodes, kinds = suitable_nodes(request, say), []
    for name, count in Counter(map(describe, nodes.values())).items():
        node = next(node for node in nodes if describe(nodes[node]) == name)
        slots = math.floor(nodes[node]["CPU"] / request["num_cpus"])
        if request["num_gpus"]:
            slots = min(slots, int(nodes[node]["GPU"]) * math.floor(1 / request["num_gpus"]))
        say(f"Trying {len(alike)} kind{'s' * (len(alike) > 1)} of run on a node with {name}.")
        pinned = {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}
        timer = NodeTimer(study, request | pinned, min(slots, len(layout)), say)
        with contextlib.closing(timer):
            costs = {key: timer.cost(own) for key, own in alike.items()}
        kinds.append(_NodeKind(name, count, slots, timer.start_seconds, costs))
    return kinds


def _work(study: Study, runs: list[Run], kind: _NodeKind) -> float:
    return sum(kind.costs[study.cost_key(run)].seconds for run in runs)


def _shard_ends(
    study: Study, layout: list[Shard], kinds: list[_NodeKind], new_workers: bool
) -> list[float]:
    """When shards end, in order, if each goes to the slot that is free first."""
    slots = [
        (0.0, number) for number, kind in enumerate(kinds) for _ in range(kind.count * kind.slots)
    ]
    ends = []
    for shard in layout:
        free, number = heapq.heappop(slots)
        start = kinds[number].start_seconds if new_workers or not free else 0
        ends.append(free + start + _work(study, shard.runs, kinds[number]))
        heapq.heappush(slots, (ends[-1], number))
    return sorted(ends)


def _time_outputs(
    study: Study, runs: list[Run], costs: dict[Hashable, "Cost"]
) -> tuple[float, float]:
    """The seconds to log every run, and to report, from a record filled with sampled results."""
    seeds = list(dict.fromkeys(run.axes["seed"] for run in runs))[:3]
    some = [run for run in runs if run.axes["seed"] in seeds][:_REPORTED]
    rows, short = [], [study.shrunk(run, 1, 2)[0] for run in some]
    for number, run in enumerate(some):
        sample = costs[study.cost_key(run)].rows
        row = sample[number % len(sample)]
        rows.append(row.with_columns(run_id=pl.lit(run.run_id), status=pl.lit("done")))
    config = study.config.model_dump(mode="json", exclude={"report", "tracking"})
    with tempfile.TemporaryDirectory() as scratch:
        record = Record(scratch)
        manifest = {"kind": study.kind, "name": study.config.name, "config": config}
        record.write_plan(manifest, plan_frame(study, short, [Shard("sample", short)]))
        record.write_results("sample", pl.concat(rows))
        repeats = sum(run.steps for run in some) / sum(run.steps for run in short)
        logging = _time_logging(study, record, round(repeats)) * len(runs)
        began = time.perf_counter()
        study.report(record, record.survey(), {}, None)
        return logging, time.perf_counter() - began


def _time_logging(study: Study, record: Record, repeats: int) -> float:
    """The seconds for one run, whose curves are ``repeats`` times as long as those stored."""
    from fedsweep.tracking.mirror import Mirror

    mirror, (frame,) = Mirror(Store(record)), record.read(record.survey().runs.head(_LOGGED))
    clock = [time.perf_counter()]
    for entry in study.entries(frame):
        curves = [(name, y, x + 2 * k) for name, y, x in entry.metrics for k in range(repeats)]
        mirror.log(replace(entry, metrics=curves), "")
        clock.append(time.perf_counter())
        if clock[-1] - clock[0] > 2:
            break
    warm = clock[1:] if len(clock) > 2 else clock
    return (warm[-1] - warm[0]) / (len(warm) - 1)
