"""Choose the back end that a model runs on, and give the user the reason."""

import contextlib

from fedsweep.data.dataset import Dataset
from fedsweep.data.resident import ResidentData
from fedsweep.errors import explain, unknown_name_error
from fedsweep.seeds import seeded
from fedsweep.training.backends.base import Backend
from fedsweep.training.backends.cuda.backend import CudaKernels
from fedsweep.training.backends.cuda.card import Card
from fedsweep.training.backends.cuda.trial import Trial, Workload
from fedsweep.training.backends.cuda.verdict import settle, verdict_on
from fedsweep.training.backends.operators.backend import Operators
from fedsweep.training.backends.tracing import Layer, trace
from fedsweep.training.hardware import Hardware
from fedsweep.training.network import Network

BACKENDS = ("auto", "kernels", "plain")


def choose_backend(
    network: Network,
    data: ResidentData,
    hardware: Hardware,
    wanted: str = "auto",
    precision: str = "float32",
    workload: Workload | None = None,
) -> Backend:
    """Return a back end of fused kernels if they can run this model, or else the PyTorch back end.

    The back end's ``reason`` explains the choice.

    Args:
        network: The model's architecture.
        data: The dataset, on the device.
        hardware: The device and its memory.
        wanted: ``plain`` always gives the PyTorch back end. ``kernels`` and ``auto`` prefer the
            fused kernels, but on a GPU ``auto`` also requires that they are the faster.
        precision: ``float32``, ``tf32`` or ``bf16``.
        workload: The size of a round on which ``auto`` compares speeds. With None it does not.
    """
    if wanted not in BACKENDS:
        raise unknown_name_error("back end", wanted, BACKENDS)
    card = Card.of(hardware.device)
    backend = None
    verdict = None
    if wanted == "plain":
        reason = "resources.backend is plain"
    elif precision == "bf16":
        reason = "the fused kernels do not compute in bf16"
    elif card is None and hardware.device.type != "cpu":
        reason = "the fused kernels are for CPUs and NVIDIA cards"
    elif isinstance(layers := _layers_or_reason(network), str):
        reason = f"the fused kernels do not cover it: {layers}"
    elif card is None:
        backend, reason = _try_cpu_kernels(network, data, hardware, layers)
    else:
        timed = workload if wanted == "auto" else None
        trial = Trial.of(
            network, layers, data.dataset, data.augment, hardware, card, precision, timed
        )
        backend, reason, verdict = _try_cuda_kernels(trial, data)
    if backend is None:
        backend = Operators(network, data, hardware, precision)
    backend.reason = reason
    backend.verdict = verdict
    return backend


def try_card_first(
    network: Network,
    dataset: Dataset,
    augment: bool,
    hardware: Hardware,
    wanted: str,
    precision: str,
    workload: Workload,
) -> None:
    """Run the trial of the CUDA kernels that ``choose_backend`` will need, if it will need one.

    This touches nothing on the card, so that the trial's process can have the card to itself.
    """
    card = Card.of(hardware.device)
    if card is None or wanted == "plain" or precision == "bf16":
        return
    layers = _layers_or_reason(network)
    if not isinstance(layers, str):
        timed = workload if wanted == "auto" else None
        with contextlib.suppress(Exception):  # choose_backend will meet it again, and explain it.
            settle(Trial.of(network, layers, dataset, augment, hardware, card, precision, timed))


def _layers_or_reason(network: Network) -> tuple[Layer, ...] | str:
    """Return the network's layers, or a text that says why the fused kernels cannot run it."""
    try:
        with seeded(0):
            return trace(network.module(), network.shape)
    except Exception as reason:  # A model that cannot be traced still runs on the PyTorch back end.
        return str(reason)


def _try_cpu_kernels(
    network: Network, data: ResidentData, hardware: Hardware, layers: tuple[Layer, ...]
) -> tuple[Backend | None, str]:
    """Return (back end, reason): a trainer that uses compiled CPU kernels, and why.

    The back end trains and scores ``network`` on ``data``, with kernels that Numba compiles for its
    ``layers``. It is None if Numba is missing or disabled. The reason is a phrase for the user,
    such as "they cover all its layers (AVX2)".
    """
    try:
        from fedsweep.training.backends.cpu.compiler import INSTRUCTIONS, JIT_DISABLED
    except ImportError as error:
        return None, f"the fused kernels need Numba: {error}"
    if JIT_DISABLED:
        return None, "the fused kernels need Numba: NUMBA_DISABLE_JIT is set"
    from fedsweep.training.backends.cpu.backend import CpuKernels

    reason = f"they cover all its layers ({INSTRUCTIONS})"
    return CpuKernels(network, data, hardware, layers), reason


def _try_cuda_kernels(trial: Trial, data: ResidentData) -> tuple[Backend | None, str, str]:
    """Test the CUDA kernels, and return (back end, reason for the user, test's outcome).

    ``trial`` describes the model and the GPU on which the kernels are compared with PyTorch's own
    operators. The back end works on ``data``, and is None unless the outcome is ``passed``.
    """
    try:
        outcome, detail = verdict_on(trial)
        if outcome == "passed":
            kernels = CudaKernels(trial.network, data, trial.hardware, trial.layers, trial.card)
            return kernels, f"they passed their trial on {trial.card.name}: {detail}", outcome
    except Exception as error:  # Such as a PyTorch without cuda.bindings. The sweep must go on.
        outcome = "unavailable"
        detail = explain(error)
    reason = f"the CUDA kernels are not used on {trial.card.name} ({outcome}): {detail}"
    return None, reason, outcome
