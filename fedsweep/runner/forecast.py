"""Estimating how long a sweep's shards will take on the nodes that are running."""

import contextlib
import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fedsweep.runner.capacity import describe_resources, slots_on, suitable_nodes
from fedsweep.runner.shards import Shard
from fedsweep.runner.study import Run, Study

if TYPE_CHECKING:
    from fedsweep.runner.timing import Cost


@dataclass(frozen=True)
class TimedNodes:
    """The measured speed of one kind of node in a cluster.

    Attributes:
        name: The node's resources in words, such as "8 CPU and 1 GPU (V100)".
        count: How many such nodes are running.
        slots: How many shards each of them can run at once.
        start_seconds: How long a new worker takes to be ready.
        costs: The cost of one run, for each value of ``Study.cost_key``.
        memory: The most bytes that one worker is expected to take, or None if that is unknown.
    """

    name: str
    count: int
    slots: int
    start_seconds: float
    costs: dict[Hashable, "Cost"]
    memory: int | None = None


def time_nodes(
    study: Study, layout: list[Shard], request: dict[str, Any], say: Callable[[str], None]
) -> list[TimedNodes]:
    """Time samples of a sweep's runs on one node of each kind, and return each kind's speed.

    ``study`` is the parsed config, and ``layout`` its runs, divided into shards (batches for one
    Ray task). ``request`` is such a task's Ray options, and ``say`` shows a message to the user.
    """
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from fedsweep.runner.timing import NodeTimer

    shards_by_cost = _group_by_cost(study, layout)
    kinds_of_run = "kinds" if len(shards_by_cost) > 1 else "kind"
    nodes = suitable_nodes(request, say)
    names = {node_id: describe_resources(resources) for node_id, resources in nodes.items()}
    timed = []
    for name, count in Counter(names.values()).items():
        node_id = next(node_id for node_id in nodes if names[node_id] == name)
        slots = slots_on(nodes[node_id], request)
        say(f"Trying {len(shards_by_cost)} {kinds_of_run} of run on a node with {name}.")
        pinned = {"scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}
        timer = NodeTimer(study, request | pinned, min(slots, len(layout)), say)
        with contextlib.closing(timer):
            costs = {key: timer.cost(shards) for key, shards in shards_by_cost.items()}
        timed.append(TimedNodes(name, count, slots, timer.start_seconds, costs, timer.memory))
    return timed


def _group_by_cost(study: Study, layout: list[Shard]) -> dict[Hashable, list[Shard]]:
    """Group runs that take about the same time, so that each group needs timing only once.

    ``layout`` is all the shards (batches of runs), and ``study.cost_key`` gives a run's group. The
    result maps each such key to the shards that have runs in that group, cut down to those runs.
    """
    shards_by_cost: dict[Hashable, list[Shard]] = defaultdict(list)
    for shard in layout:
        runs_by_cost: dict[Hashable, list[Run]] = defaultdict(list)
        for run in shard.runs:
            runs_by_cost[study.cost_key(run)].append(run)
        for key, runs in runs_by_cost.items():
            shards_by_cost[key].append(Shard(shard.name, runs))
    return shards_by_cost


def slot_seconds(study: Study, runs: list[Run], kind: TimedNodes) -> float:
    """Return the estimated seconds that one worker on this kind of node needs for all the runs.

    ``kind`` holds the measured seconds per run for each group of similar runs, and ``study``, the
    parsed config, says which group a run is in.
    """
    return sum(kind.costs[study.cost_key(run)].seconds for run in runs)


def shard_ends(
    study: Study, layout: list[Shard], kinds: list[TimedNodes], new_workers: bool
) -> list[float]:
    """Return the estimated seconds until each shard (batch of runs) finishes, sorted.

    ``layout`` lists the shards of ``study``, the parsed config. ``kinds`` gives the number and
    measured speed of each kind of node. A node has a slot for each shard that it can run at once,
    and each shard is taken to go to the slot that is free first.

    With ``new_workers``, every shard waits for a worker to start. Otherwise only each slot's first
    shard does.
    """
    # The heap has an item for each slot: when it is next free, and the index of its kind of node.
    slots = [
        (0.0, index) for index, kind in enumerate(kinds) for _ in range(kind.count * kind.slots)
    ]
    ends = []
    for shard in layout:
        free_at, index = heapq.heappop(slots)
        kind = kinds[index]
        start_seconds = kind.start_seconds if new_workers or free_at == 0 else 0
        end = free_at + start_seconds + slot_seconds(study, shard.runs, kind)
        ends.append(end)
        heapq.heappush(slots, (end, index))
    return sorted(ends)
