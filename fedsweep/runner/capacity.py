"""What a task asks of Ray, and whether any node could ever give it: Ray would wait for ever."""

import contextlib
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from fedsweep.errors import InputError
from fedsweep.runner.study import Resources
from fedsweep.yamlfile import read_yaml

_DEFAULT_GPU_FRACTION = 0.25
_ACCELERATOR = "accelerator_type:"
_AUTOSCALER_SECONDS = 45


def resource_request(
    resources: Resources, uses_gpu: bool, joined: bool, say: Callable[[str], None] = print
) -> dict[str, Any]:
    """A task's Ray options. A cluster that was ``joined``, not started here, may grow."""
    nodes = [*_live_nodes().values()] + (_node_types() if joined else [])
    gpus = resources.gpus_per_task if uses_gpu else 0
    with_gpu = [node for node in nodes if node.get("GPU")]
    if gpus != 0 and with_gpu and all(map(_is_apple, with_gpu)):
        say("Ray counts this Apple chip as a GPU. fedsweep trains on all of its CPU cores instead.")
        gpus = 0
    if gpus is None:
        offered = resources.accelerator or any(node.get("GPU") for node in nodes)
        gpus = _DEFAULT_GPU_FRACTION if offered else 0
    request: dict[str, Any] = {"num_cpus": resources.cpus_per_task, "num_gpus": gpus}
    if gpus and resources.accelerator:
        request["accelerator_type"] = resources.accelerator
    if not _fits(request, nodes) and not (joined and _autoscaler_obliges(request)):
        raise InputError(
            f"each shard asks for {describe(needs(request))}, which no node has or can be started "
            f"with. The cluster offers: {'; '.join(sorted(set(map(describe, nodes))))}. Change "
            "the config's resources; to run on CPUs, --set resources.gpus_per_task=0"
        )
    return request


def needs(request: dict[str, Any]) -> dict[str, float]:
    """A request as amounts of a node's resources."""
    card = request.get("accelerator_type")
    counts = {"CPU": request["num_cpus"], "GPU": request["num_gpus"]}
    return counts | ({_ACCELERATOR + card: 0.001} if card else {})


def _is_apple(node: dict[str, float]) -> bool:
    """Whether the chip is Apple's: M1, M2-Pro and so on, but not NVIDIA's M10 or M60."""
    return any(re.fullmatch(rf"{_ACCELERATOR}(Apple-)?M\d(-\w+)?", name) for name in node)


def _fits(request: dict[str, Any], nodes: Iterable[dict[str, float]]) -> bool:
    wanted = needs(request).items()
    return any(all(node.get(name, 0) >= amount for name, amount in wanted) for node in nodes)


def suitable_nodes(
    request: dict[str, Any], say: Callable[[str], None]
) -> dict[str, dict[str, float]]:
    """The resources of the running nodes that can take a task. With none, one is started."""
    import ray

    while not (found := {k: node for k, node in _live_nodes().items() if _fits(request, [node])}):
        say("Waiting for the cluster to start a suitable node.")
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(ray.remote(**request)(lambda: None).remote())
    return found


def _live_nodes() -> dict[str, dict[str, float]]:
    import ray

    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def _node_types() -> list[dict[str, float]]:
    """The kinds of worker in the config that ``ray up`` leaves on its head."""
    path = Path("~/ray_bootstrap_config.yaml").expanduser()
    kinds = read_yaml(path).get("available_node_types", {}) if path.is_file() else {}
    return [kind.get("resources", {}) for kind in kinds.values() if kind.get("max_workers", 1)]


def _autoscaler_obliges(request: dict[str, Any]) -> bool:
    """Ask with an empty task, since an autoscaler does not say what it could start."""
    import ray
    from ray._raylet import GcsClient  # type: ignore[attr-defined]
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.core.generated import autoscaler_pb2

    if not is_autoscaler_v2(fetch_from_server=True):
        return False
    reply = autoscaler_pb2.GetClusterStatusReply  # type: ignore[attr-defined]
    gcs = GcsClient(ray.get_runtime_context().gcs_address)
    probe = ray.remote(**request)(lambda: None).remote()
    try:
        for _ in range(_AUTOSCALER_SECONDS):
            time.sleep(1)
            state = reply.FromString(gcs.get_cluster_status()).autoscaling_state
            refused = (dict(r.resources_bundle) for r in state.infeasible_resource_requests)
            if any(bundle == {k: v for k, v in needs(request).items() if v} for bundle in refused):
                return False
            starting = state.pending_instance_requests or state.pending_instances
            if starting or _fits(request, _live_nodes().values()):
                return True
        return False
    finally:
        ray.cancel(probe)


def describe(resources: dict[str, float]) -> str:
    counts = [f"{resources.get(name, 0):g} {name}" for name in ("CPU", "GPU")]
    cards = [name.removeprefix(_ACCELERATOR) for name in resources if name.startswith(_ACCELERATOR)]
    return " and ".join(counts) + "".join(f" ({card})" for card in cards)
