"""Whether a model runs on the fused kernels or on PyTorch's plain operators, and why."""

from dataclasses import dataclass

import torch

from fedsweep.errors import unknown
from fedsweep.federation.kernels.tracing import Layer, trace
from fedsweep.federation.network import Network

BACKENDS = ("auto", "plain")


@dataclass(frozen=True)
class Backend:
    """``name`` is ``kernels`` or ``plain``. Only the kernels have ``layers``."""

    name: str
    reason: str
    layers: tuple[Layer, ...] = ()

    def __str__(self) -> str:
        path = "fused kernels" if self.layers else "plain PyTorch operators"
        return f"{path}, since {self.reason}"


def choose_backend(
    wanted: str, network: Network, device: torch.device, dtype: torch.dtype
) -> Backend:
    """``wanted`` is ``auto`` or ``plain``."""
    if wanted not in BACKENDS:
        raise unknown("back end", wanted, BACKENDS)
    if wanted == "plain":
        return Backend("plain", "resources.backend is plain")
    if device.type != "cpu":
        return Backend("plain", "the fused kernels are for CPUs")
    if dtype != torch.float32:
        return Backend("plain", "the fused kernels do not compute in bf16")
    try:
        with torch.random.fork_rng(devices=[]):
            layers = trace(network.module(), network.shape)
    except Exception as reason:  # What cannot be followed still runs on the operators.
        return Backend("plain", f"the fused kernels do not cover it: {reason}")
    try:
        from fedsweep.federation.kernels.compiler import INSTRUCTIONS, SWITCHED_OFF
    except ImportError as error:
        return Backend("plain", f"the fused kernels need Numba: {error}")
    if SWITCHED_OFF:
        return Backend("plain", "the fused kernels need Numba: NUMBA_DISABLE_JIT is set")
    return Backend("kernels", f"they cover all its layers ({INSTRUCTIONS})", layers)
