"""Describes the device that trains, how much work it takes at once, and how it rounds."""

import contextlib
import ctypes
import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from fedsweep.training.network import Network

_CUDA_CONTEXT = 600 * 2**20
"""The bytes of a GPU's memory that each process spends on its CUDA context."""
_CPU_SCORING = 3 * 2**22
"""How many numbers a CPU holds at once while scoring, so that they stay in its cache."""
_CPU_MODULE_BATCH = 2**25
"""The same for a single module, counted as ``floats_per_example`` counts. It holds only a layer or
two of those at a time."""
MIN_STEPS_FOR_GRAPH = 32
"""With fewer steps than this, capturing a CUDA graph costs more time than it saves."""


@dataclass(frozen=True)
class Hardware:
    """A CPU or a GPU, with the bytes of ``memory`` that a task may use on a GPU.

    Without ``memory``, work is sized for a CPU's cache.
    """

    device: torch.device
    memory: int | None = None

    @classmethod
    def find(cls, gpu_fraction: float) -> "Hardware":
        """Return what ``claim`` would, without making a CUDA context or setting any limit."""
        if not gpu_fraction or not torch.cuda.is_available():
            return cls(torch.device("cpu"))
        total = torch.cuda.get_device_properties(0).total_memory
        return cls(torch.device("cuda"), usable_memory(total, gpu_fraction))

    @classmethod
    def claim(cls, gpu_fraction: float) -> "Hardware":
        """Choose this process's device, and return it with the bytes of memory that it may use.

        The process is limited to ``gpu_fraction``, from 0 to 1, of the first GPU's memory. If that
        is 0 or there is no GPU, the result is the CPU, with no limit.
        """
        hardware = cls.find(gpu_fraction)
        if hardware.memory is None:
            _keep_freed_memory()
        else:
            total = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(hardware.memory / total)
        return hardware

    @property
    def name(self) -> str:
        """The GPU's product name, or ``cpu``."""
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu"

    def halved(self) -> "Hardware":
        """Return this device with half the memory budget, to try again after running out.

        A CPU is returned unchanged.
        """
        if self.memory is None:
            return self
        torch.cuda.empty_cache()
        return Hardware(self.device, max(self.memory // 2, 2**26))

    def lanes(self, network: Network, batch_size: int) -> int:
        """Return how many models of this architecture to train side by side on this device.

        On a GPU that is as many as fit in half the memory at this ``batch_size``, from 1 to 1,024.
        On a CPU it is the network's own ``cpu_lanes``, which is sized for the cache.
        """
        if self.memory is None:
            return network.cpu_lanes
        floats = batch_size * network.floats_per_example() + 7 * network.size
        # Half the memory is left for data and finished jobs.
        return max(1, min(1024, self.memory // 2 // (4 * floats)))

    def scoring_chunk(self, network: Network, models: int) -> tuple[int, int]:
        """Return (models, test examples): how many of each to evaluate in one forward pass.

        ``models`` is the number of models to evaluate in all, and ``network`` is their
        architecture. The sizes are chosen to fit a GPU's memory or a CPU's cache.
        """
        floats = _CPU_SCORING if self.memory is None else min(self.memory // 12, 2**30)
        pairs = max(1, floats // network.floats_per_example())
        examples = max(min(pairs, 64), pairs // models)
        return max(1, pairs // examples), examples

    def module_batch(self, floats_per_example: int, weights: int) -> int:
        """Return how many examples a single module of so many ``weights`` should score at once."""
        if self.memory is not None:
            return max(1, min(self.memory // 4, 2**31) // floats_per_example)
        # Every pass reads all the weights, so a large model needs a larger batch to repay that.
        floats = min(max(_CPU_MODULE_BATCH, 16 * weights), 8 * _CPU_MODULE_BATCH)
        return max(4, floats // floats_per_example)


def _keep_freed_memory() -> None:
    """Tell glibc to keep freed memory for reuse, and not to hand it back to the system."""
    # By default it hands large blocks back at once, and every step would page-fault them in again.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold = -1  # M_TRIM_THRESHOLD in malloc.h
        most_mapped_blocks = -4  # M_MMAP_MAX. Such a block is always handed back when it is freed.
        ctypes.CDLL(None).mallopt(trim_threshold, 2**29)
        ctypes.CDLL(None).mallopt(most_mapped_blocks, 0)


def usable_memory(total: int, fraction: float) -> int:
    """Return the bytes in a fraction of a GPU's ``total``, less the process's CUDA context."""
    return max(int(total * fraction) - _CUDA_CONTEXT, 2**28)


def driver_problem(capability: tuple[int, int], built_for: list[str]) -> str | None:
    """Return a message if a build of PyTorch cannot drive a GPU, or else None.

    ``capability`` is the GPU's compute capability, and ``built_for`` lists the build's
    architectures, such as ``sm_80``.
    """
    if torch.version.hip:  # ROCm names architectures its own way, and has its own overrides.
        return None
    card = capability[0] * 10 + capability[1]
    for architecture in built_for:
        kind, _, number = architecture.partition("_")
        built = int(number.rstrip("af"))
        if built <= card and (kind == "compute" or built // 10 == capability[0]):
            return None
    return (
        f"torch {torch.__version__} is built for {', '.join(built_for) or 'no GPU'} and cannot "
        f"drive this card (sm_{card}). For a V100, install torch's CUDA 12.6 build, or "
        "torch==2.10.0 with torchvision==0.25.0"
    )


def activations(precision: str) -> torch.dtype:
    """Return the data type in which a network computes its activations.

    That is bfloat16 if ``precision`` is ``bf16``, and float32 if it is ``float32`` or ``tf32``.
    """
    return torch.bfloat16 if precision == "bf16" else torch.float32


@contextlib.contextmanager
def arithmetic(precision: str) -> Iterator[None]:
    """Set PyTorch up for repeatable results within a ``with`` block, and then restore it.

    A GPU may use TF32 unless ``precision`` is ``float32``. The CPU uses one thread, since with a
    second its rounding would depend on how many models are computed together. cuDNN is made
    deterministic, since by default it may sum in any order, and may choose its algorithms by timing
    them.
    """
    # Reading the older ``allow_tf32`` raises once a program has used these.
    switches: Any = torch.backends
    on_gpu = "ieee" if precision == "float32" else "tf32"
    on_card = switches.cuda.matmul, switches.cudnn.conv, switches.cudnn.rnn
    on_host = switches.mkldnn.matmul, switches.mkldnn.conv, switches.mkldnn.rnn
    wanted = [
        *((operator, "fp32_precision", on_gpu) for operator in on_card),
        *((operator, "fp32_precision", "ieee") for operator in on_host),
        (switches.cudnn, "deterministic", True),
        (switches.cudnn, "benchmark", False),
    ]
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in wanted]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    for setting in wanted:
        setattr(*setting)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(False)
        for setting in before:
            setattr(*setting)


@cache
def _side_stream() -> torch.cuda.Stream:
    """Return the CUDA stream on which steps are warmed up before they are captured."""
    # It is always the same one, since cuBLAS keeps a workspace for every stream that it has seen.
    return torch.cuda.Stream()


def captured(step: Callable[[], None], rewind: Callable[[], None]) -> Callable[[], None]:
    """Capture ``step`` as a CUDA graph, and return a function that replays the graph.

    Warming up really runs ``step``, so ``rewind`` must undo its effects.
    """
    side = _side_stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(2):
            step()
            rewind()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay
