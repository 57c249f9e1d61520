"""How long a sweep's shards will take on the nodes that are running."""

import contextlib
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fedsweep.runner.capacity import describe, suitable_nodes
from fedsweep.runner.shards import Shard
from fedsweep.runner.study import Run, Study

if TYPE_CHECKING:
    from fedsweep.runner.timing import Cost


@dataclass(frozen=True)
class TimedNodes:
    """``count`` nodes, each with room for ``slots`` shards. ``costs`` are by ``Study.cost_key``."""

    name: str
    count: int
    slots: int
    start_seconds: float
    costs: dict[Hashable, "Cost"]


def time_nodes(
    study: Study, layout: list[Shard], request: dict[str, Any], say: Callable[[str], None]
) -> list[TimedNodes]:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from fedsweep.runner.timing import NodeTimer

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
        kinds.append(TimedNodes(name, count, slots, timer.start_seconds, costs))
    return kinds


def slot_seconds(study: Study, runs: list[Run], kind: TimedNodes) -> float:
    return sum(kind.costs[study.cost_key(run)].seconds for run in runs)


def shard_ends(
    study: Study, layout: list[Shard], kinds: list[TimedNodes], new_workers: bool
) -> list[float]:
    """When shards end, in order, if each goes to the slot that is free first."""
    slots = [
        (0.0, number) for number, kind in enumerate(kinds) for _ in range(kind.count * kind.slots)
    ]
    ends = []
    for shard in layout:
        free, number = heapq.heappop(slots)
        start = kinds[number].start_seconds if new_workers or not free else 0
        ends.append(free + start + slot_seconds(study, shard.runs, kinds[number]))
        heapq.heappush(slots, (ends[-1], number))
    return sorted(ends)
