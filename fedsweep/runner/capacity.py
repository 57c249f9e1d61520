"""Choosing the resources that a task asks Ray for, and checking that some node can provide them.

Ray itself would wait for ever with a request that no node can meet.
"""

import contextlib
import math
import re
import sys
import time
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

from fedsweep.errors import InputError
from fedsweep.runner.exclusive_cards import WHOLE_CARDS_NOTE, any_exclusive_card
from fedsweep.runner.study import Resources
from fedsweep.yamlfile import read_yaml

_DEFAULT_GPU_FRACTION = 0.25
_ACCELERATOR_PREFIX = "accelerator_type:"
"""Starts the name of the Ray resource that says which model of GPU a node has."""
_AUTOSCALER_SECONDS = 45


def resource_request(
    resources: Resources, uses_gpu: bool, joined: bool, say: Callable[[str], None] = print
) -> dict[str, Any]:
    """Return the ``ray.remote`` options for a shard's task, or refuse what no node can provide.

    A shard is a batch of runs that one Ray task computes. The options are ``num_cpus``,
    ``num_gpus`` and perhaps ``accelerator_type``.

    Args:
        resources: The config's ``resources`` section.
        uses_gpu: Whether this kind of study can use a GPU.
        joined: Whether the cluster already existed, in which case it may be able to add nodes.
        say: Shows a message to the user.
    """
    nodes = list(_live_nodes().values())
    if joined:
        nodes += _startable_nodes()
    gpus = _gpus_per_task(resources, nodes, say) if uses_gpu else 0
    gpu_nodes = [node_id for node_id, node in _live_nodes().items() if node.get("GPU")]
    if 0 < gpus < 1 and any_exclusive_card(gpu_nodes):
        say(WHOLE_CARDS_NOTE)
        gpus = 1
    request: dict[str, Any] = {"num_cpus": resources.cpus_per_task, "num_gpus": gpus}
    if gpus and resources.accelerator:
        request["accelerator_type"] = resources.accelerator
    if _fits_any(request, nodes) or (joined and _autoscaler_can_provide(request)):
        return request
    offers = "; ".join(sorted({describe_resources(node) for node in nodes}))
    raise InputError(
        f"each shard asks for {describe_resources(required_resources(request))}, which no node has "
        f"or can be started with. The cluster offers: {offers}. Change the config's resources; to "
        "run on CPUs, --set resources.gpus_per_task=0"
    )


def memory_request(request: dict[str, Any], need: int) -> dict[str, int]:
    """Return the Ray option that keeps a node from running more tasks than its memory holds.

    ``need`` is one task's bytes, and ``request`` has its other options. The result is empty if all
    the running nodes have room for as many tasks as they have cores for, or if tasks use GPUs.
    """
    nodes = [node for node in _live_nodes().values() if _fits(request, node) and "memory" in node]
    if request["num_gpus"] or all(
        need * slots_on(node, request) <= node["memory"] for node in nodes
    ):
        return {}
    # Ray would wait for ever for more than any node has. A worker says if the run cannot fit.
    return {"memory": int(min(need, max(node["memory"] for node in nodes)))}


def slots_on(node: dict[str, float], request: dict[str, Any]) -> int:
    """Return how many tasks with these Ray options can run at once on a node of these resources."""
    slots = math.floor(node["CPU"] / request["num_cpus"])
    if request["num_gpus"]:
        slots = min(slots, int(node["GPU"]) * math.floor(1 / request["num_gpus"]))
    if "memory" in request:
        slots = min(slots, int(node["memory"] // request["memory"]))
    return slots


def memory_here() -> tuple[int, int]:
    """Return the bytes that are this Ray task's share of its node's free memory, and all of that.

    Outside a Ray worker there is no limit.
    """
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return sys.maxsize, sys.maxsize
    context = ray.get_runtime_context()
    if context.get_task_id() is None and context.get_actor_id() is None:
        return sys.maxsize, sys.maxsize
    assigned = context.get_assigned_resources()
    node = _resources_of(context.get_node_id())
    by_cores = node["memory"] * assigned.get("CPU", 1) / node["CPU"]
    # Ray sets aside part of the free memory for objects. Half of that is left to it and the driver.
    whole = node["memory"] + node.get("object_store_memory", 0) / 2
    return int(max(by_cores, assigned.get("memory", 0))), int(whole)


@cache
def _resources_of(node_id: str) -> dict[str, float]:
    """Return a running node's resources, asking the cluster only once."""
    return _live_nodes()[node_id]


def _gpus_per_task(
    resources: Resources, nodes: list[dict[str, float]], say: Callable[[str], None]
) -> float:
    """Return the fraction of a GPU that each Ray task should ask for.

    It is the config's ``resources.gpus_per_task`` if that is set. Otherwise it is 0.25 if the
    config names a model of GPU or any of the ``nodes`` (each a dict of its resources) has a GPU,
    and 0 if not. Apple's chips always give 0, and ``say`` tells the user so.
    """
    configured = resources.gpus_per_task
    gpu_nodes = [node for node in nodes if node.get("GPU")]
    if configured != 0 and gpu_nodes and all(map(_has_apple_chip, gpu_nodes)):
        say("Ray counts this Apple chip as a GPU. fedsweep trains on all of its CPU cores instead.")
        return 0
    if configured is not None:
        return configured
    return _DEFAULT_GPU_FRACTION if resources.accelerator or gpu_nodes else 0


def required_resources(request: dict[str, Any]) -> dict[str, float]:
    """Convert a task's ``ray.remote`` options into the resources that a node must have for it.

    For example, ``{"num_cpus": 1, "num_gpus": 0.25}`` gives ``{"CPU": 1, "GPU": 0.25}``. An
    ``accelerator_type`` of "V100" adds ``"accelerator_type:V100": 0.001``.
    """
    quantities = {"CPU": request["num_cpus"], "GPU": request["num_gpus"]}
    if "memory" in request:
        quantities["memory"] = request["memory"]
    if accelerator := request.get("accelerator_type"):
        quantities[_ACCELERATOR_PREFIX + accelerator] = 0.001  # What Ray itself asks for.
    return quantities


def _has_apple_chip(node: dict[str, float]) -> bool:
    """Return whether a node's GPU is Apple's (M1, M2-Pro and so on), not NVIDIA's M10 or M60."""
    return any(re.fullmatch(rf"{_ACCELERATOR_PREFIX}(Apple-)?M\d(-\w+)?", name) for name in node)


def _fits(request: dict[str, Any], node: dict[str, float]) -> bool:
    """Return whether a node's total resources are enough for a task with these Ray options."""
    return all(
        node.get(name, 0) >= quantity for name, quantity in required_resources(request).items()
    )


def _fits_any(request: dict[str, Any], nodes: Iterable[dict[str, float]]) -> bool:
    """Return whether any of the nodes has enough resources for a task with these Ray options."""
    return any(_fits(request, node) for node in nodes)


def suitable_nodes(
    request: dict[str, Any], say: Callable[[str], None]
) -> dict[str, dict[str, float]]:
    """Return the resources, by node id, of the running nodes that can take a task's ``request``.

    If there is no such node, have the cluster start one and wait for it.

    ``request`` is the task's ``ray.remote`` options, and ``say`` shows a message to the user.
    """
    import ray

    while True:
        nodes = {node_id: node for node_id, node in _live_nodes().items() if _fits(request, node)}
        if nodes:
            return nodes
        say("Waiting for the cluster to start a suitable node.")
        # An empty task with the same request makes the autoscaler start a node.
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(ray.remote(**request)(lambda: None).remote())


def _live_nodes() -> dict[str, dict[str, float]]:
    """Return the resources of each running node of the cluster, by node id."""
    import ray

    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def _startable_nodes() -> list[dict[str, float]]:
    """Return the resources (CPUs, GPUs) of each type of node that Ray's autoscaler could start.

    They are read from the cluster config that ``ray up`` left on the head node.
    """
    path = Path("~/ray_bootstrap_config.yaml").expanduser()
    if not path.is_file():
        return []
    node_types = read_yaml(path).get("available_node_types", {})
    return [
        node_type.get("resources", {})
        for node_type in node_types.values()
        if node_type.get("max_workers", 1)
    ]


def _autoscaler_can_provide(request: dict[str, Any]) -> bool:
    """Return whether the cluster's autoscaler starts a node for a task with these Ray options."""
    import ray
    from ray._raylet import GcsClient  # type: ignore[attr-defined]
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.core.generated import autoscaler_pb2

    if not is_autoscaler_v2(fetch_from_server=True):
        return False
    reply_type = autoscaler_pb2.GetClusterStatusReply  # type: ignore[attr-defined]
    gcs = GcsClient(ray.get_runtime_context().gcs_address)
    bundle = {name: quantity for name, quantity in required_resources(request).items() if quantity}
    # An autoscaler does not say what it could start, so submit an empty task and watch it react.
    probe = ray.remote(**request)(lambda: None).remote()
    try:
        for _ in range(_AUTOSCALER_SECONDS):
            time.sleep(1)
            state = reply_type.FromString(gcs.get_cluster_status()).autoscaling_state
            refusals = state.infeasible_resource_requests
            if any(dict(refusal.resources_bundle) == bundle for refusal in refusals):
                return False
            starting = state.pending_instance_requests or state.pending_instances
            if starting or _fits_any(request, _live_nodes().values()):
                return True
        return False
    finally:
        ray.cancel(probe)


def describe_resources(resources: dict[str, float]) -> str:
    """Return a node's or a task's resources as text, such as "8 CPU and 1 GPU (V100)"."""
    text = f"{resources.get('CPU', 0):g} CPU and {resources.get('GPU', 0):g} GPU"
    for name in resources:
        if name.startswith(_ACCELERATOR_PREFIX):
            text += f" ({name.removeprefix(_ACCELERATOR_PREFIX)})"
    return text
