"""Choosing the device that a Ray task trains on, which may not be the GPU that it asked for."""

import socket
from functools import cache

import torch

from fedsweep.errors import InputError
from fedsweep.federation.selftest import disagreement
from fedsweep.training.hardware import Hardware, driver_problem


def claim_hardware(gpu_fraction: float) -> Hardware:
    """Return the hardware for a task that asked for this fraction of a GPU.

    It is the CPU if the fraction is 0 or the node has no GPU. An ``InputError`` is raised for a GPU
    that PyTorch cannot use, or that gets the wrong answers in a self-test.
    """
    problem = _gpu_problem(gpu_fraction) if gpu_fraction else None
    if problem:
        raise InputError(
            f"on {socket.gethostname()}, {problem}. For CPUs, set resources.gpus_per_task to 0"
        )
    return Hardware.claim(gpu_fraction)


def fallback_note(gpu_fraction: float, hardware: Hardware) -> str:
    """Return a message for the user if a task asked for a GPU and got the CPU, or else ""."""
    if not gpu_fraction or hardware.device.type != "cpu":
        return ""
    return (
        f"Shards asked for a GPU, but PyTorch finds none on {socket.gethostname()}, so they train "
        "on its CPU. To use all of its cores, set resources.gpus_per_task to 0."
    )


@cache
def _gpu_problem(gpu_fraction: float) -> str | None:
    """Return why this node's GPU must not be used, or None if it is sound or there is none."""
    from ray._private.accelerators import NvidiaGPUAcceleratorManager

    if torch.cuda.is_available():
        built_for = torch.cuda.get_arch_list()
        problem = driver_problem(torch.cuda.get_device_capability(), built_for)
        return problem or disagreement(Hardware.claim(gpu_fraction))
    if NvidiaGPUAcceleratorManager.get_current_node_num_accelerators():
        return (
            f"torch {torch.__version__} (CUDA {torch.version.cuda}) cannot use the GPU; install a "
            "torch build that suits its driver"
        )
    return None
