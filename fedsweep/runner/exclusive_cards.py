"""Finds NVIDIA cards in EXCLUSIVE_PROCESS mode, which only one process can use at a time.

That mode is common under SLURM. Several workers cannot share such a card.
"""

import contextlib
import subprocess
from collections.abc import Iterable

WHOLE_CARDS_NOTE = (
    "A GPU is in EXCLUSIVE_PROCESS mode, so each shard gets a whole GPU, whatever "
    "resources.gpus_per_task says."
)
_SECONDS_TO_ANSWER = 30


def has_exclusive_card() -> bool:
    """Return whether ``nvidia-smi`` shows a card on this node that takes only one process."""
    query = ["nvidia-smi", "--query-gpu=compute_mode", "--format=csv,noheader"]
    try:
        modes = subprocess.run(query, capture_output=True, timeout=_SECONDS_TO_ANSWER).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    return b"exclusive_process" in modes.lower()


def any_exclusive_card(node_ids: Iterable[str]) -> bool:
    """Return whether any of these Ray nodes has such a card. One that does not answer has none."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task = ray.remote(num_cpus=0, max_retries=0)(has_exclusive_card)
    pins = [NodeAffinitySchedulingStrategy(node_id, soft=False) for node_id in node_ids]
    for answer in [task.options(scheduling_strategy=pin).remote() for pin in pins]:
        with contextlib.suppress(ray.exceptions.RayError):
            if ray.get(answer, timeout=2 * _SECONDS_TO_ANSWER):
                return True
    return False
